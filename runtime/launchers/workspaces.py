"""The memory in which CPU kernels pack the operands of products.

Each calling thread keeps one workspace, as large as the most that a kernel of its has needed, so
that its pages stay mapped and cached. No kernel reads there what an earlier launch has left.
"""

import contextlib
import ctypes
import mmap
import threading

from ..plans.pages import LARGE_PAGE


class Workspace:
    """`size` bytes from `address` on, which are valid for as long as this object lives."""

    def __init__(self, size: int) -> None:
        self.size = size + -size % LARGE_PAGE
        self.memory = mmap.mmap(-1, self.size + LARGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.address = start + -start % LARGE_PAGE
        # Small pages lie anywhere in the second cache, where parts of a block then evict others.
        with contextlib.suppress(OSError):  # it is only advice
            self.memory.madvise(mmap.MADV_HUGEPAGE)


class _PerThread(threading.local):
    workspace: Workspace | None = None


_own = _PerThread()


def borrow(size: int) -> Workspace:
    workspace = _own.workspace
    if workspace is None or workspace.size < size:
        workspace = _own.workspace = Workspace(size)
    return workspace
