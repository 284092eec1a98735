"""The one operator that `nn.TransformerEncoderLayer` calls for inference, written out.

It differs from the layer's usual path: every element of a float mask that is not 0 hides its key,
and a query that sees nothing gives NaN.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK = 1  # the `mask_type` of one that has a row for each sequence


def written_out(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    is_norm_first: bool,
    eps: float,
    *rest: Any,
) -> Any:
    """`rest` has the weights and biases of two norms and two linear layers, and then the mask."""
    if x.device.type != "cpu" or x.is_nested:
        return NotImplemented  # which has the operator itself traced
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(0, 8, 2))
    mask, mask_type = (*rest[8:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        projected = F.linear(x, qkv_weight, qkv_bias).view(*x.shape[:2], 3, heads, width // heads)
        q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()
        scores = (q / math.sqrt(width // heads)) @ k.mT
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
            scores = scores.masked_fill(hidden != 0, -math.inf)
        return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if is_norm_first:
            x = block(F.layer_norm(x, (width,), weight, bias, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), weight, bias, eps)
    return x.contiguous()
