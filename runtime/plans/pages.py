"""Asks Linux for large pages under large results.

glibc returns a large block to the system when it is freed, so each step touches new pages. At
4 KiB apiece, their faults take longer than the kernel that fills them.
"""

import ctypes
import mmap

import torch

LARGE_PAGE = 2 << 20
WORTHWHILE = 2 * LARGE_PAGE  # bytes; then at least one whole large page lies inside

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def prefer_large(tensor: torch.Tensor) -> None:
    """It is only advice, so a refusal is no error. No page reaches beyond the tensor."""
    start = tensor.data_ptr()
    first, end = -start % LARGE_PAGE + start, start + tensor.untyped_storage().nbytes()
    if hasattr(mmap, "MADV_HUGEPAGE") and (length := (end - first) // LARGE_PAGE * LARGE_PAGE) > 0:
        _madvise(first, length, mmap.MADV_HUGEPAGE)
