"""Keeps a tensor's elements for the backward while the caller is free to change them.

Torch's copy-on-write does that without a copy, until someone asks for a pointer to write through.
So whatever only reads an argument must ask for its `address`, and not for its `data_ptr`.
"""

from collections.abc import Sequence

import torch

# Before torch had the former, a reader paid for a copy.
ADDRESS = "const_data_ptr" if hasattr(torch.Tensor, "const_data_ptr") else "data_ptr"
address = getattr(torch.Tensor, ADDRESS)


def take(x: torch.Tensor) -> torch.Tensor:
    """A tensor like `x`, which no write to `x` reaches."""
    return torch._lazy_clone(x) if _can_share(x) else copy(x, x.stride())


def _can_share(x: torch.Tensor) -> bool:
    """Whether torch would notice each write, and then copy little besides `x`.

    NumPy, a mapped file and another process write to memory without asking. Torch marks such a
    storage as not resizable, or as shared.
    """
    storage = x.untyped_storage()
    is_torchs = storage.resizable() and not (x.is_cpu and storage.is_shared())
    return is_torchs and storage.nbytes() <= 2 * x.nbytes


def copy(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with other strides, of which some may be 0."""
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct].copy_(tensor[distinct])
    return result
