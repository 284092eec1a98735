"""Notices arguments that overlap otherwise than they did when their graph was traced.

Dynamo does not guard that, and it matters once the graph overwrites one of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...runtime import overlap
from ...runtime.plans.plan import Data, Function
from ...runtime.torch_internals import storage_identity
from ..torch_internals import dynamo


class Overlap(Exception):
    """Raised before the compiled graph has done anything, so the call can still run in eager."""


def refuse_overlap(function: Function, plan: Data, later: Sequence[int]) -> Function:
    """`function`, which runs `plan`, for as long as what it overwrites has its memory to itself.

    Its caller overwrites the arguments at the positions `later`.
    """
    inputs = {i: value for i, value in enumerate(plan["inputs"]) if "dtype" in value}
    overwritten = {*plan["overwritten"], *later}
    used = {*overwritten, *plan["outputs"]}
    for step in plan["steps"]:
        used.update(step.get("operands", ()), (step[key] for key in ("of", "base") if key in step))
    inputs = {i: value for i, value in inputs.items() if i in used}
    written = {position for position, i in enumerate(inputs) if i in overwritten}
    if not written or len(inputs) < 2:
        return function
    sizes = (n for value in inputs.values() for n in (*value["shape"], *value["strides"]))
    is_static = all(type(n) is int for n in sizes)
    known: list[int] = []  # the spans, if they never change
    watch = overlap.Watch(written)

    def guarded(arguments: list[Any]) -> list[Any]:
        nonlocal known
        tensors = [arguments[i] for i in inputs]
        spans = known or list(map(overlap.span, tensors))
        if watch.find_clash(tensors, spans):
            raise Overlap
        known = spans if is_static else []
        del tensors
        return function(arguments)

    return guarded


def pin_sharing(function: Callable[..., Any], traced: Sequence[Any]) -> Callable[..., Any]:
    """For a graph that reaches overlapping arguments through one base, at the traced offsets."""
    expected = sharing(traced)

    def guarded(*arguments: Any) -> Any:
        if sharing(arguments) != expected:
            raise Overlap
        return function(*arguments)

    return guarded


def sharing(arguments: Sequence[Any]) -> list[list[tuple[int, int]]]:
    """For each storage that several arguments have, their positions and offsets."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for position, x in enumerate(arguments):
        if dynamo.is_plain(x):
            offset = x.storage_offset()
            if isinstance(offset, torch.SymInt):
                offset = dynamo.hint_of(offset)
            groups.setdefault(storage_identity(x), []).append((position, offset))
    return [group for group in groups.values() if len(group) > 1]
