"""Finds the arguments of a joint graph that may change before its backward runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx


def positions(graph: fx.Graph, primals: Sequence[fx.Node]) -> tuple[int, ...]:
    """Those that AOTAutograd's wrappers overwrite, and those whose clones eager saves.

    A program that clones what its backward needs, as MoCo does its queue, means to overwrite it.
    """
    late = (x for x in graph.nodes if x.meta.get("partitioner_tag", "").endswith("backward"))
    read = {_storage(x) for node in late for x in node.all_input_nodes}
    clones = graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    cloned = {_storage(x.args[0]) for x in clones if _is_the_users(x) and _storage(x) in read}
    marked = (x.meta.get("is_overwritten") or _storage(x) in cloned for x in primals)
    return tuple(i for i, is_marked in enumerate(marked) if is_marked)


def _is_the_users(clone: fx.Node) -> bool:
    """Rather than what `contiguous`, `reshape` or an idle dropout traces to."""
    if not (stack := clone.meta.get("source_fn_stack")):  # an export has none
        return clone.kwargs.get("memory_format") in (None, torch.preserve_format)
    return stack[-1][1] in ("clone", torch.clone)


def _storage(node: Any) -> Any:
    x = node.meta.get("val")
    return x.untyped_storage() if isinstance(x, torch.Tensor) else None
