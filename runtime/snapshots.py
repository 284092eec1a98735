"""A *snapshot* keeps a tensor's elements for the backward, while the caller is free to change them.

Torch's copy-on-write does that without a copy, until someone asks for a pointer to write through.
So whatever only reads an argument must ask for its `address`, and not for its `data_ptr`.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from . import forks, torch_internals

# On a torch without `const_data_ptr`, reading a tensor that has a snapshot costs a copy.
ADDRESS = "const_data_ptr" if hasattr(torch.Tensor, "const_data_ptr") else "data_ptr"
address = getattr(torch.Tensor, ADDRESS)

_QUICK_COPY_BYTES = 1 << 14  # which take less time to copy than to share

# Torch takes no lock when a storage becomes copy-on-write, or ceases to be.
_lock = forks.RenewedLock()


def is_watched(x: torch.Tensor) -> bool:
    """Whether torch sees each write. It marks the memory of NumPy, of a file or of a process."""
    storage = x.untyped_storage()
    return storage.resizable() and not (x.is_cpu and storage.is_shared())


def can_share(x: torch.Tensor) -> bool:
    """Whether a snapshot of it needs no copy yet. A write would copy all of its storage."""
    return is_watched(x) and 0 < x.untyped_storage().nbytes() <= 2 * x.nbytes


def take(x: torch.Tensor) -> torch.Tensor:
    """A tensor like `x`, which no write to `x` reaches. Nobody may write to it."""
    if x.nbytes <= _QUICK_COPY_BYTES and x.is_contiguous():
        return x.clone()
    original = x.untyped_storage()
    size, offset = original.nbytes(), x.storage_offset()
    # A CUDA graph would go on reading the original.
    if not can_share(x) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return copy(x, x.stride())
    try:
        lease = _Lease(x, original)
    except RuntimeError:  # torch refuses the memory of some allocators, such as pinned memory
        return copy(x, x.stride())
    start = address(lease.clone) - offset * x.itemsize
    storage = torch_internals.borrowed_storage(start, x.device, size)
    storage.lease = lease
    return x.new_empty(0).set_(storage, offset, x.shape, x.stride())


class _Lease:
    """Holds a copy-on-write clone for as long as a snapshot uses its memory.

    When the last one ends, the original becomes an ordinary storage again, at no cost. Torch would
    leave it copy-on-write, and cannot give such a storage another size.
    """

    __slots__ = ("clone", "original")

    def __init__(self, x: torch.Tensor, original: Any) -> None:
        with _lock.current:
            self.original = weakref.ref(original)
            original.leases = getattr(original, "leases", 0) + 1
            self.clone: torch.Tensor | None = torch_internals.lazy_clone(x)

    def __del__(self) -> None:
        with _lock.current:
            self.clone = None
            if (original := self.original()) is not None:
                original.leases -= 1
                if not original.leases:
                    with contextlib.suppress(RuntimeError):  # it has been given another size
                        original.data_ptr()


def copy(
    tensor: torch.Tensor, strides: Sequence[int], device: torch.device | None = None
) -> torch.Tensor:
    """A copy with other strides, of which some may be 0."""
    device = device or tensor.device
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    copy_into(result, tensor)
    return result


def copy_into(target: torch.Tensor, tensor: torch.Tensor) -> None:
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct].copy_(tensor[distinct])
