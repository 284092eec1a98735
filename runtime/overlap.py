"""Whether tensors share elements. It reads only their addresses and layouts."""

import bisect
from collections.abc import Container, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import snapshots

_FEW = 16  # tensors, which are sorted as quickly as they are compared


def span(x: torch.Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if x.is_contiguous():  # as an empty tensor is
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


def find_clash(
    tensors: Sequence[torch.Tensor], spans: Sequence[int], written: Container[int]
) -> tuple[int, int] | None:
    """The positions of a `written` tensor and of another that shares an element with it."""
    pairs = _meetings(list(map(snapshots.address, tensors)), spans, written)
    return next(((i, j) for i, j in pairs if _share_elements(tensors[i], tensors[j])), None)


def _meetings(
    starts: list[int], spans: Sequence[int], written: Container[int]
) -> Iterator[tuple[int, int]]:
    """Each written tensor with the others whose range of addresses may meet its own.

    This sweeps up the addresses. `seen` are the tensors since the last gap, which end by `reached`.
    """
    reached, seen = 0, list[int]()
    for i in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[i] >= reached:
            seen = []
        for j in seen:
            if i in written or j in written:
                yield (i, j) if i in written else (j, i)
        seen.append(i)
        reached = max(reached, starts[i] + spans[i])


class Watch:
    """Repeats `find_clash` for one call after another, in which few of the tensors have moved.

    The *settled* ones were apart when they were last compared, and lie where they did then. A call
    has to look only at the others. Tensors whose ranges meet never settle if one is written.
    """

    def __init__(self, written: Container[int]) -> None:
        self.written = written
        # The last addresses and spans, the positions that moved, and the ranges of all others.
        self.state: tuple[list[int], Sequence[int], list[int], list[int]] | None = None

    def find_clash(
        self, tensors: Sequence[torch.Tensor], spans: Sequence[int]
    ) -> tuple[int, int] | None:
        starts = list(map(snapshots.address, tensors))
        if self.state is None or len(starts) < _FEW:
            moving: list[int] = []
        else:
            old_starts, old_spans, moving, bounds = self.state
            expected, own = old_starts.copy(), list(old_spans)
            for i in moving:
                expected[i], own[i] = starts[i], spans[i]
            are_settled = expected == starts and own == list(spans)
            if are_settled and _are_clear(moving, starts, spans, bounds):
                return None
            pairs = enumerate(zip(expected, starts, own, spans, strict=True))
            moving = moving + [i for i, (a, b, m, n) in pairs if a != b or m != n]
        if next(_meetings(starts, spans, self.written), None):
            return find_clash(tensors, spans, self.written)
        if len(starts) >= _FEW:
            moving = moving if 8 * len(moving) <= len(starts) else []
            self.state = starts, spans, moving, _bounds(starts, spans, set(moving))
        return None


def _are_clear(
    moving: list[int], starts: list[int], spans: Sequence[int], bounds: list[int]
) -> bool:
    """Whether they meet neither the settled tensors nor one another."""
    reached = 0
    for start, span in sorted((starts[i], spans[i]) for i in moving):
        gap = bisect.bisect_right(bounds, start)
        is_in_gap = gap % 2 == 0 and (gap == len(bounds) or start + span <= bounds[gap])
        if start < reached or not is_in_gap:
            return False
        reached = start + span
    return True


def _bounds(starts: list[int], spans: Sequence[int], moving: set[int]) -> list[int]:
    """Where the ranges that the others cover start and end, in turn."""
    bounds: list[int] = []
    for start, span in sorted((x, spans[i]) for i, x in enumerate(starts) if i not in moving):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(bounds[-1], start + span)
        else:
            bounds += start, start + span
    return bounds


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so that two blocks of one matrix's columns are apart."""

    def outline(x: torch.Tensor) -> Any:
        interface = {
            "version": 3,
            "data": (snapshots.address(x), True),
            "typestr": f"|V{x.itemsize}",
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.itemsize for stride in x.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if not a.numel() or not b.numel() or a.device != b.device:
        return False
    # This gives up, and says yes, if the search takes longer.
    return bool(np.may_share_memory(outline(a), outline(b), max_work=10_000))  # type: ignore[arg-type]
