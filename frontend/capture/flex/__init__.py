"""`flex_attention`, written out in ordinary operators, which autograd differentiates.

    softmax(where(mask_mod(b, h, i, j), score_mod(q @ k.mT * scale, b, h, i, j), -inf)) @ v

As in eager, only the `mask_mod` of a block mask counts, and not its lists of blocks.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...torch_internals import flex
from . import mods

Results = tuple[Tensor, Tensor | None, Tensor | None]
_Backend = TypeVar("_Backend", bound=Callable[..., Any])


def trains_on_cpu(backend: _Backend) -> _Backend:
    """Marks a backend of ours. For any other, torch refuses such a call while Dynamo traces it."""
    flex.take_over(backend, attention)
    return backend


def writing_out() -> contextlib.AbstractContextManager[None]:
    """Have this thread run `attention` in the place of torch's operator."""
    return flex.diverted(attention)


def attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Results:
    """Stands for the higher-order operator, which other devices and tensor subclasses keep."""
    is_subclass = any(hasattr(x, "__tensor_flatten__") for x in (query, key, value))
    if is_subclass or (device := query.device.type) not in ("cpu", "cuda"):
        return flex.run_operator(query, key, value, *rest, **named)
    if torch.is_autocast_enabled(device):
        query, key, value = map(_autocast, (query, key, value))
    with torch.autocast(device, enabled=False):
        return _written_out(query, key, value, *rest, **named)


def _autocast(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.to(torch.get_autocast_dtype(x.device.type))


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Mapping[str, Any],
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> Results:
    """The result, and each row's log-sum-exp and maximum in base 2 if they are asked for."""
    if key.size(0) != query.size(0) and key.size(0) != 1:
        raise RuntimeError(
            f"Bq and Bkv must broadcast. Got Bq={query.size(0)} and Bkv={key.size(0)}"
        )
    wide = torch.float64 if query.dtype is torch.float64 else torch.float32
    key, value = key.to(wide), value.to(query.dtype).to(wide)
    if (group := query.size(1) // key.size(1)) != 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)

    if key.requires_grad:  # the product's gradient would lie transposed, unlike eager's
        key = key.view_as(key)
        key.register_hook(lambda x: x if x is None else x.contiguous())  # type: ignore[no-untyped-call]
    scores = query.to(wide) @ key.mT * scale
    shape = scores.shape
    ranges = [torch.arange(size, device=query.device) for size in shape]
    is_seen = mods.apply(block_mask[-1], ranges, None, mask_mod_other_buffers)
    scores = mods.apply(score_mod, ranges, scores, score_mod_other_buffers).to(wide)
    scores = torch.where(is_seen, scores, -math.inf)
    scores = scores.expand(shape)  # a `score_mod` need not read the score
    weights = torch.ops.aten._safe_softmax(scores, -1)
    result, has_lse = weights @ value, kernel_options.get("OUTPUT_LOGSUMEXP")
    return (
        flex.in_stride_order(result.to(query.dtype), query.stride()),
        _LogSumExp.apply(scores, weights) / math.log(2) if has_lse else None,  # type: ignore[no-untyped-call]
        scores.detach().amax(-1) / math.log(2) if kernel_options.get("OUTPUT_MAX") else None,
    )


class _LogSumExp(torch.autograd.Function):
    """Its gradient is the softmax, which is at hand, and is zeros in a row that sees nothing."""

    generate_vmap_rule = True

    @staticmethod
    def forward(scores: Tensor, weights: Tensor) -> Tensor:
        return scores.logsumexp(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient.unsqueeze(-1), None
