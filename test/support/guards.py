"""Puts guard bytes around every buffer that a kernel is given, whoever allocated it.

Each launch runs on copies of its operands' storages, which are then copied back. A guard byte is
0xFF, so one that is read shows as NaN in any float, and one that is written is noticed. A product's
workspace has guards too, and is full of such bytes at first.
"""

import contextlib
import ctypes
import mmap
from types import SimpleNamespace
from unittest import mock

import torch

from remelt.runtime.launchers import workspaces
from remelt.runtime.plans import plan

GUARD = 1024  # bytes, which is more than the widest vector or tile row
FILL = 0xFF

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Copy:
    """A `fence` replaces the guard "before" or "after" by a page that ends the process if read."""

    def __init__(self, storage, fence):
        self.original, page = _bytes(storage), mmap.PAGESIZE
        size = len(self.original)
        room = -(-(size + 3 * GUARD) // page) * page
        memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
        for start in (0, page + room):
            assert _protect(memory.data_ptr() + start, page, 0) == 0
        inside = memory[page:-page].fill_(FILL)
        as_aligned = GUARD + storage.data_ptr() % GUARD
        start = {None: as_aligned, "before": 0, "after": room - size}[fence]
        self.before, self.data, self.after = inside.split([start, size, room - start - size])
        self.data.copy_(self.original)

    def relocate(self, x):
        start = self.data.storage_offset() // x.itemsize + x.storage_offset()
        return x.new_empty(0).set_(self.data.untyped_storage(), start, x.shape, x.stride())


class _Kernels:
    takes_tensors = True

    def __init__(self, kernels, fence):
        self._kernels, self._fence = kernels, fence

    def __getattr__(self, name):
        return getattr(self._kernels, name)

    def launcher(self, step):
        launch, count = self._kernels.launcher(step), len(step["operands"])

        def guarded(context, *arguments):
            copies, moved = {}, []
            for x in arguments[:count]:
                storage = x.untyped_storage()
                if storage.data_ptr() not in copies:
                    copies[storage.data_ptr()] = _Copy(storage, self._fence)
                moved.append(copies[storage.data_ptr()].relocate(x.detach()))
            operands = moved if self._kernels.takes_tensors else [x.data_ptr() for x in moved]

            def borrow(size):
                unset = torch.full((size,), FILL, dtype=torch.uint8)
                copies["workspace"] = _Copy(unset.untyped_storage(), self._fence)
                return SimpleNamespace(address=copies["workspace"].data.data_ptr())

            with mock.patch.object(workspaces, "borrow", borrow):
                launch(context, *operands, *arguments[count:])
            for copy in copies.values():
                for side in ("before", "after"):
                    is_intact = (getattr(copy, side) == FILL).all()
                    assert is_intact, f"kernel '{step['kernel']}' wrote {side} a buffer"
                copy.original.copy_(copy.data)

        return guarded


@contextlib.contextmanager
def guarded(fence=None):
    """For the programs that are loaded meanwhile."""
    build = plan.build

    def guarding(data, kernels, *rest, **named):
        return build(data, _Kernels(kernels, fence), *rest, **named)

    with mock.patch.object(plan, "build", guarding):
        yield
