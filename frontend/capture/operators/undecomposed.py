"""Keeps operators from being decomposed unfaithfully while a graph is traced.

Torch's Python dispatcher decomposes some before any table of decompositions is asked. Its resizing
picks other pixels than eager's, rounds bytes otherwise, and makes NaN of an infinity. Eager code
does not go through that dispatcher, and any other tracer still gets torch's kernels.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ....runtime.torch_internals import OpOverload
from ...torch_internals import dispatcher
from ...torch_internals.dispatcher import COMPOSITE, Key

aten = torch.ops.aten

_RESIZING = (
    *(f"upsample_nearest{n}d" for n in (1, 2, 3)),
    *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


@functools.cache
def install() -> None:
    """They are kept while `dispatcher.diverting`."""
    _keep_whole(aten.softshrink.default)  # which would round its number to 16 bits
    for key in (Key.Autograd, COMPOSITE):
        dispatcher.divert(aten.dropout.default, key, _dropout)
    one_hot = dispatcher.kernel(aten.one_hot.default, COMPOSITE)
    dispatcher.divert(
        aten.one_hot.default, COMPOSITE, lambda *a, **k: one_hot(*a, **k).contiguous()
    )
    for overload in ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out"):
        dispatcher.divert(getattr(aten.linalg_matrix_rank, overload), COMPOSITE, _rank_into)
    for name in _RESIZING:
        packet = getattr(aten, name)
        op, backward = packet.default, getattr(aten, f"{name}_backward").default
        _keep_whole(op)
        for key in (Key.Autograd, COMPOSITE):
            dispatcher.divert(packet.vec, key, functools.partial(_resize, op))
        if not dispatcher.has_python_kernel(backward, Key.Meta):
            dispatcher.divert(backward, Key.Meta, _gradient)


def _keep_whole(op: OpOverload) -> None:
    if dispatcher.has_python_kernel(op, Key.Autograd):
        dispatcher.divert(op, Key.Autograd, dispatcher.cpp_kernel(op, Key.Autograd))
    if dispatcher.has_python_kernel(op, COMPOSITE):
        dispatcher.divert(op, COMPOSITE, lambda *_, **__: NotImplemented)


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """An idle one returns its operand, and no copy: a later write to either is seen in both."""
    if not train or p == 0:
        return x
    return x * x.new_zeros(()) if p == 1 else torch.native_dropout(x, p, train)[0]


def _rank_into(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """While it is traced, ATen's own leaves `out` as it was."""
    return out.copy_(aten.linalg_matrix_rank(*args, **kwargs))


def _resize(op: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
    """The overload that takes either a size or scales. ATen's own needs static sizes."""
    *align_corners, scales = rest
    size = dispatcher.resized_shape(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or ()))


def _gradient(grad: torch.Tensor, new: Any, old: Sequence[int], *_: Any, **__: Any) -> torch.Tensor:
    """The shape function of a backward, which in ATen also needs static sizes."""
    layout = dispatcher.memory_format_of(grad)
    return torch.empty(old, dtype=grad.dtype, device=grad.device, memory_format=layout)
