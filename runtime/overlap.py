"""Whether tensors share elements. It reads only their addresses and layouts."""

from collections.abc import Container, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import snapshots


def span(x: torch.Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if x.is_contiguous():  # as an empty tensor is
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


def find_clash(
    tensors: Sequence[torch.Tensor], spans: Sequence[int], written: Container[int]
) -> tuple[int, int] | None:
    """The positions of a `written` tensor and of another that shares an element with it.

    This sweeps up the addresses. `seen` are the tensors since the last gap, which end by `reached`.
    """
    starts = list(map(snapshots.address, tensors))
    reached, seen = 0, list[int]()
    for i in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[i] >= reached:
            seen = []
        for j in seen:
            if (i in written or j in written) and _share_elements(tensors[i], tensors[j]):
                return (i, j) if i in written else (j, i)
        seen.append(i)
        reached = max(reached, starts[i] + spans[i])
    return None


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
