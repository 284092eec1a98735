"""Eager's strides, for the operators whose results tracing lays out otherwise.

Fake tensors take an operator's strides from its decomposition, which may meet the operands in
another order than the kernel does. The traced result is then copied into eager's layout, which
costs nothing once it is fused.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime.torch_internals import OpOverload
from ...torch_internals import dispatcher, tracing
from ...torch_internals.fake_tensors import is_known

aten = torch.ops.aten
Decomposition = Callable[..., Any]
# Takes the traced result, and then the operator's arguments.
_Strides = Callable[..., Sequence[int]]

_is_inside = contextvars.ContextVar("is inside a corrected operator", default=False)


def _contiguous(result: Tensor, *_: Any, **__: Any) -> Sequence[int]:
    return dispatcher.contiguous_strides(result.shape)


def _binary(result: Tensor, x: Any, y: Any, **_: Any) -> Sequence[int]:
    """Eager lays out all binary operators alike, and tracing gets a product right."""
    return torch.mul(x, y).stride()


def _ldexp(result: Tensor, x: Tensor, exponent: Tensor) -> Sequence[int]:
    """Unless it has a kernel for the types, eager multiplies by a contiguous `2**exponent`."""
    has_kernel = x.is_floating_point() and not exponent.is_floating_point()
    return result.stride() if has_kernel else _binary(result, x, exponent.contiguous())


def _image(result: Tensor, x: Tensor, *_: Any) -> Sequence[int]:
    """On the CPU it is channels-last if `x` is, and otherwise contiguous."""
    if not result.is_cpu:
        return result.stride()
    return torch.empty_like(result, memory_format=dispatcher.memory_format_of(x)).stride()


def _unique(result: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Sequence[int]:
    """Eager stacks the distinct slices, and moves that axis back to where it was."""
    axis = args[2] if len(args) > 2 else kwargs.get("dim")
    if axis is None or result.dim() != x.dim():
        return result.stride()
    return result.new_empty(result.movedim(axis, 0).shape).movedim(0, axis).stride()


_BINARY = (
    *(aten.copysign.Tensor, aten.div.Tensor_mode, aten.floor_divide.default),
    *(aten.logaddexp.default, aten.logaddexp2.default, aten.heaviside.default),
    *(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default),
    *(aten.xlogy.Tensor, aten.special_xlog1py.default, aten.complex.default, aten.polar.default),
)
_ON_IMAGES = (
    *(aten._native_batch_norm_legit.default, aten._native_batch_norm_legit.no_stats),
    *(aten._native_batch_norm_legit_no_training.default, aten._batch_norm_with_update.default),
    *(aten.native_batch_norm.default, aten.native_group_norm.default),
    *(aten.channel_shuffle.default, aten.max_unpool2d.default),
    *(aten.reflection_pad2d.default, aten.reflection_pad3d.default),
    *(aten.replication_pad2d.default, aten.replication_pad3d.default),
)
_OF_BORDERS = (
    *(aten.reflection_pad2d_backward.default, aten.reflection_pad3d_backward.default),
    *(aten.replication_pad2d_backward.default, aten.replication_pad3d_backward.default),
)
_CONTIGUOUS = (
    *(aten.pow.Scalar, aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar),
    *(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor),
)
_STRIDES: dict[OpOverload, _Strides] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_ON_IMAGES, _image),
    **dict.fromkeys(_OF_BORDERS, lambda y, grad, x, *_: _image(y, x)),
    **dict.fromkeys(_CONTIGUOUS, _contiguous),
    aten.angle.default: lambda y, x: _contiguous(y) if x.is_complex() else y.stride(),
    aten.log_sigmoid_forward.default: lambda y, x: _contiguous(y) if y.is_cpu else y.stride(),
    aten.binary_cross_entropy.default: lambda y, x, *_, **__: torch.empty_like(x).stride(),
    aten.ldexp.Tensor: _ldexp,
    aten.unique_consecutive.default: _unique,
}


def corrected(table: dict[OpOverload, Decomposition]) -> dict[OpOverload, Decomposition]:
    """`table`, with an entry for each of those operators."""
    return table | {op: _laid_out(table.get(op, op), strides) for op, strides in _STRIDES.items()}


def _laid_out(compute: Decomposition, strides_of: _Strides) -> Decomposition:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        if _is_inside.get():
            return NotImplemented  # which has the operator itself traced
        token = _is_inside.set(isinstance(compute, OpOverload))
        try:
            results = compute(*args, **kwargs)
        finally:
            _is_inside.reset(token)
        first = results if isinstance(results, Tensor) else results[0]
        if first.layout != torch.strided or first.dim() < 2:
            return results
        with tracing.untraced():
            strides = strides_of(first, *args, **kwargs)
            axes = zip(first.shape, first.stride(), strides, strict=True)
            if all(is_known(a == b) or is_known(n == 1) for n, a, b in axes):
                return results
            order = first.new_empty_strided(first.shape, strides).dim_order()
        if all(type(stride) is int for stride in strides):
            memory = first.new_empty_strided(first.shape, strides)
        else:  # the tracer has not seen these symbolic strides being computed
            memory = torch.empty_permuted(
                first.shape, order, dtype=first.dtype, device=first.device
            )
        first = aten.copy.default(memory, first)
        return first if isinstance(results, Tensor) else (first, *results[1:])

    return decomposition
