"""Torch's decompositions for the long tail of operators. The common ones are expanded by
`convert-torch-to-melt`, which is quicker than tracing them and knows what kernels do best."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ....runtime.torch_internals import OpOverload, schema_of
from ...torch_internals import dispatcher, tracing
from . import encoder_layer, int4, result_strides

_NAMES = """
    addr binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag channel_shuffle count_nonzero cudnn_batch_norm
    cudnn_batch_norm_backward _batch_norm_no_update batch_norm_backward
    diag_embed dist eye glu glu_backward isin linalg_cross linspace logspace
    log_sigmoid_forward log_sigmoid_backward multi_margin_loss
    native_channel_shuffle pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward
    rot90 soft_margin_loss soft_margin_loss_backward trace _unsafe_masked_index
    _unsafe_masked_index_put_accumulate _weight_norm_interface
"""


@functools.cache
def table() -> dict[OpOverload, Callable[..., Any]]:
    found = dispatcher.decompositions_of([getattr(torch.ops.aten, name) for name in _NAMES.split()])
    pure = {
        op: decomposition
        for op, decomposition in found.items()
        if isinstance(op, OpOverload) and not schema_of(op).is_mutable
    }
    pure[torch.ops.aten._transformer_encoder_layer_fwd.default] = encoder_layer.written_out
    pure[torch.ops.aten._weight_int4pack_mm_for_cpu.default] = int4.written_out
    if torch.__version__ >= "2.14":
        pure[torch.ops.aten.softshrink.default] = _softshrink
    return result_strides.corrected(pure)


def _softshrink(x: torch.Tensor, limit: Any = 0.5) -> Any:
    """From torch 2.14 on, eager first rounds the limit to a 16-bit operand's type."""
    if x.dtype not in (torch.float16, torch.bfloat16) or type(limit) not in (int, float):
        return NotImplemented  # which has the operator itself traced
    with tracing.untraced():
        rounded = torch.tensor(limit, dtype=x.dtype, device="cpu").item()
    is_changed = rounded != limit and 0 <= limit <= torch.finfo(x.dtype).max  # else eager raises
    return torch.ops.aten.softshrink.default(x, rounded) if is_changed else NotImplemented
