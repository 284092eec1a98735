"""Notices arguments that overlap otherwise than they did when their graph was traced.

Dynamo does not guard that, and it matters once the graph overwrites one of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...runtime import overlap, snapshots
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
    written = {position for position, i in enumerate(inputs) if i in overwritten}
    if not written or len(inputs) < 2:
        return function
    sizes = (n for value in inputs.values() for n in (*value["shape"], *value["strides"]))
    is_static = all(type(n) is int for n in sizes)
    known: list[int] = []  # the spans, if they never change
    passed: Any = None  # the last arguments that were found to be apart

    def guarded(arguments: list[Any]) -> list[Any]:
        nonlocal known, passed
        tensors = [arguments[i] for i in inputs]
        places: list[Any] = list(map(snapshots.address, tensors))
        if not is_static:
            places += [(x.shape, x.stride()) for x in tensors]
        if places != passed:
            spans = known or list(map(overlap.span, tensors))
            if overlap.find_clash(tensors, spans, written):
                raise Overlap
            known, passed = spans if is_static else [], places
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
