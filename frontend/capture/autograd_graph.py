"""Walks the graph that autograd is about to differentiate."""

from collections.abc import Iterable
from typing import Any


def behind(starts: Iterable[Any]) -> list[Any]:
    """These nodes and all that they lead to, in an order that repeats. None is no node."""
    found: dict[Any, None] = {}
    pending = list(starts)
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            pending += (successor for successor, _ in node.next_functions)
    return list(found)
