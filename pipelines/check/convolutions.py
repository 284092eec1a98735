"""How far a correct kernel's convolution, or filter's gradient, may lie from the reference's.

The direct method is bounded as a matrix product is. Winograd's method mixes places and taps, so
there the bound takes the largest element of each channel, in place of each term's own.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...codegen.cpu.convolutions.blocks import CHAIN_STEPS
from ...dialects import ops
from .products import Bound, factor

if TYPE_CHECKING:
    from .intervals import Interval

# Some ten times the most that was measured. A strict bound would be too wide to show a fault.
_WINOGRAD_ROUNDINGS = 512
_FEWEST_CHAINED = 8  # positions of a filter's gradient, in all but the oddest boxes


def bound(
    node: ops.Windowed, image: "Interval", other: "Interval", shape: tuple[int, ...]
) -> Bound:
    """`shape` is that of the whole result."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return node.multiply(torch, a, b, shape)  # type: ignore[no-any-return]

    a, b = factor(image, flushes=False), factor(other, flushes=False)
    most = [x.size if x.radius is None else x.size + x.radius for x in (a, b)]
    reach = multiply(*most)
    spread = 0 if image.is_point and other.is_point else reach - multiply(a.size, b.size)
    roundings = _roundings(node, b.value.numel() // b.value.shape[-1])
    if node.winograd:
        roundings += _WINOGRAD_ROUNDINGS
        reach = multiply(most[0].amax((1, 2), keepdim=True).expand_as(most[0]), most[1])
        reach = reach.amax((1, 2) if isinstance(node, ops.Convolve) else (-2, -1), keepdim=True)
    limits = torch.finfo(getattr(torch, node.accumulator.torch))
    slack = reach * (roundings * limits.eps) + roundings * limits.tiny + spread

    # Whether a zero of the padding meets an infinity differs between implementations.
    bad = [x.is_unbounded | ~x.value.isfinite() for x in (a, b)]
    doubt = (reach + slack > limits.max) | bad[1].any()
    if bad[0].any():
        doubt = doubt | (multiply(bad[0].double(), torch.ones_like(b.size)) > 0)
    return Bound(multiply(a.value, b.value), slack.expand(shape), doubt)


def _roundings(node: ops.Windowed, positions: int) -> int:
    """The most that one term passes through."""
    if not isinstance(node, ops.Convolve):
        return CHAIN_STEPS + positions // _FEWEST_CHAINED + 2
    channels, *taps = node.filter_shape[2:]
    return min(node.chain, channels) * math.prod(taps) + channels // node.chain + 2
