"""The memory in which CPU kernels pack the operands of products.

Each calling thread keeps one workspace, as large as the most that a kernel of its has needed, so
that its pages stay mapped and cached. No kernel reads there what an earlier launch has left.
"""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Mapping
from typing import Any

from ..plans.pages import LARGE_PAGE

_ALIGNMENT = 64  # of each thread's share, whose vectors are aligned
_MOST_BYTES = 1 << 26  # for each thread; no schedule may ask for more
# Linux's numbers, which not every build of Python has names for.
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18


class Workspace:
    """`size` bytes from `address` on, which are valid for as long as this object lives."""

    def __init__(self, size: int) -> None:
        self.size = size + -size % LARGE_PAGE
        self.memory = mmap.mmap(-1, self.size + LARGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.address = start + -start % LARGE_PAGE
        # Small pages lie anywhere in the second cache, where parts of a block then evict others.
        # Large pages that a forked child shared would be split by the next write.
        for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):  # it is only advice
                self.memory.madvise(advice)


class _PerThread(threading.local):
    workspace: Workspace | None = None


_own = _PerThread()


def bytes_for_each_thread(step: Mapping[str, Any]) -> int:
    """What a launch step asks for. It may come from a file."""
    size = step.get("workspace", 0)
    if type(size) is not int or not 0 <= size <= _MOST_BYTES or size % _ALIGNMENT:
        raise ValueError(
            f"the workspace of kernel '{step['kernel']}' is {size!r}, not a multiple of "
            f"{_ALIGNMENT} bytes up to {_MOST_BYTES}"
        )
    return size


def borrow(size: int) -> Workspace:
    workspace = _own.workspace
    if workspace is None or workspace.size < size:
        workspace = _own.workspace = Workspace(size)
    return workspace
