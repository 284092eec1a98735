"""Lays a weight out in the panels that the pass `pack-weights` has chosen, and back.

With the packing `(0, 48, 1)`, a 100x64 matrix becomes 3x64x48: its first axis is cut into panels of
48, and padded with zeros. With a group of 2 it becomes 3x32x48x2.
"""

from collections.abc import Sequence

import torch

Packing = Sequence[int]  # the axis, the width and the group


def shape_of(shape: Sequence[int], packing: Packing | None) -> list[int]:
    if packing is None:
        return list(shape)
    axis, width, group = packing
    others, panels = [n for i, n in enumerate(shape) if i != axis], -(-shape[axis] // width)
    return [panels, *others, width] if group == 1 else [panels, others[0] // group, width, group]


def pack(tensor: torch.Tensor, packing: Packing) -> torch.Tensor:
    packed = torch.zeros(shape_of(tensor.shape, packing), dtype=tensor.dtype, device=tensor.device)
    for panels, lines in _parts(packed, tensor.detach(), packing):
        panels.copy_(lines)
    return packed


def unpack(
    packed: torch.Tensor, packing: Packing, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=packed.dtype, device=packed.device)
    for panels, lines in _parts(packed, tensor, packing):
        lines.copy_(panels)
    return tensor


def _parts(
    packed: torch.Tensor, tensor: torch.Tensor, packing: Packing
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same elements in both: those of the whole panels, and those of the last."""
    axis, width, group = packing
    panels, lines = packed.movedim(-1 if group == 1 else 2, 1), tensor.movedim(axis, 0)
    if group > 1:
        lines = torch.unflatten(lines, 1, (-1, group))
    whole, rest = divmod(len(lines), width)
    found = [(panels[:whole], torch.unflatten(lines[: whole * width], 0, (whole, width)))]
    return [*found, (panels[whole, :rest], lines[whole * width :])] if rest else found
