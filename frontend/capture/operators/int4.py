"""Writes out `_weight_int4pack_mm_for_cpu`, so that its dequantisation is a product's prologue.

ATen's layout depends on the instructions that it was dispatched to. The weight's rows are in
blocks, and a block has each column's nibbles together. With AVX2 or AVX-512 a byte holds a row of
the block's first half, and in its high bits one of the second. Otherwise, and in a last block that
is shorter, it holds two neighbours.
"""

from typing import Any

import torch
from torch import Tensor

_BLOCK_ROWS = {"AVX512": 64, "AVX2": 32, "DEFAULT": 32}
_TWO_TO_THE_23 = 0x4B000000
_GROUPS = (32, 64, 128, 256)


def written_out(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Any:
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in _BLOCK_ROWS or not _is_valid(x, packed, group, scales_and_zeros):
        return NotImplemented  # which has the operator itself traced
    rows, inner, block = int(packed.shape[0]), x.shape[1], _BLOCK_ROWS[capability]
    whole, results = rows // block * block, []
    for start, stop in ((0, whole), (whole, rows)):
        if start < stop:
            size = min(block, stop - start)
            blocks = packed[start:stop].view(-1, inner, size // 2)
            nibbles = _nibbles(blocks, has_halves=size == block and capability != "DEFAULT")
            scale, zero = scales_and_zeros[:, None, start:stop].float().unbind(3)
            weights = torch.addcmul(zero, nibbles.view(-1, group, stop - start), scale)
            results.append(x.float() @ weights.flatten(0, 1))
    return torch.cat(results, 1).to(x.dtype)


def _nibbles(blocks: Tensor, has_halves: bool) -> Tensor:
    """As floats from -8 to 7, with the weight's rows along the last axis.

    Below the bits of 2^23, a nibble counts in ones. That saves the conversion of an integer.
    """
    count, inner, half = blocks.shape
    rows = torch.arange(2 * count * half, dtype=torch.int32, device=blocks.device)
    doubled = blocks.transpose(0, 1).unsqueeze(2 if has_halves else 3)
    doubled = doubled.expand(inner, count, *((2, half) if has_halves else (half, 2)))
    is_high = (rows & (half if has_halves else 1)) != 0
    bits = doubled.flatten(1).int() >> is_high.int() * 4 & 15 | _TWO_TO_THE_23
    return bits.view(torch.float32) - (2.0**23 + 8)


def _is_valid(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> bool:
    """ATen is to refuse anything else."""
    tensors = x, packed, scales_and_zeros
    if [each.dim() for each in tensors] != [2, 2, 3] or group not in _GROUPS:
        return False
    rows, inner = packed.shape[0], x.shape[1]
    is_typed = x.dtype is scales_and_zeros.dtype and x.dtype.itemsize <= 4
    is_shaped = inner == 2 * packed.shape[1] and inner % group == 0 and rows % 16 == 0 < rows
    return bool(
        (is_typed and x.is_floating_point() and packed.dtype is torch.uint8)
        and (is_shaped and scales_and_zeros.shape == (inner // group, rows, 2))
        and all(each.is_contiguous() and not each.requires_grad for each in tensors)
    )
