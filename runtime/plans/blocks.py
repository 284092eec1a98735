"""Runs a function on one block of rows after another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import pages

# A shape, a type, the axis of its rows, and the number that it starts from if it has no such axis.
Result = tuple[Sequence[int], torch.dtype, int, float]


def for_blocks(
    body: Callable[[list[Any]], Any],
    rows: int,
    block_rows: int,
    arguments: list[Any],
    described: Sequence[Result],
    *,
    device: torch.device,
) -> list[Tensor]:
    """The body takes the block's number from 1, its rows, the arguments, and what it overwrites."""
    results = []
    for shape, dtype, axis, initial in described:
        results.append(x := torch.empty(shape, dtype=dtype, device=device))
        if device.type == "cpu" and x.nbytes >= pages.WORTHWHILE:
            pages.prefer_large(x)
        if axis < 0:
            x.fill_(initial)
    for number, start in enumerate(range(0, rows, block_rows), 1):
        count = min(block_rows, rows - start)
        pairs = zip(results, described, strict=True)
        blocks = (x if axis < 0 else x.narrow(axis, start, count) for x, (_, _, axis, _) in pairs)
        body([number, count, *arguments, *blocks])
    return results
