"""Keeps operators from being decomposed unfaithfully while a graph is traced.

Torch's Python dispatcher decomposes some before any table of decompositions is asked. Its resizing
picks other pixels than eager's, rounds bytes otherwise, and makes NaN of an infinity. Eager code
does not go through that dispatcher, and any other tracer still gets torch's kernels.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_RESIZING = (
    *(f"upsample_nearest{n}d" for n in (1, 2, 3)),
    *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_AUTOGRAD, _COMPOSITE = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd

_is_keeping = contextvars.ContextVar("is keeping operators whole", default=False)


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """For what this thread traces meanwhile."""
    _install()
    token = _is_keeping.set(True)
    try:
        yield
    finally:
        _is_keeping.reset(token)


@functools.cache
def _install() -> None:
    _keep_whole(aten.softshrink.default)  # which would round its number to 16 bits
    for key in (_AUTOGRAD, _COMPOSITE):
        _divert(aten.dropout.default, key, _dropout)
    one_hot = aten.one_hot.default.py_kernels[_COMPOSITE]
    _divert(aten.one_hot.default, _COMPOSITE, lambda *a, **k: one_hot(*a, **k).contiguous())
    for overload in ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out"):
        _divert(getattr(aten.linalg_matrix_rank, overload), _COMPOSITE, _rank_into)
    for name in _RESIZING:
        packet = getattr(aten, name)
        op, backward = packet.default, getattr(aten, f"{name}_backward").default
        _keep_whole(op)
        for key in (_AUTOGRAD, _COMPOSITE):
            _divert(packet.vec, key, functools.partial(_resize, op))
        if DispatchKey.Meta not in backward.py_kernels:
            _divert(backward, DispatchKey.Meta, _gradient)


def _keep_whole(op: OpOverload) -> None:
    if _AUTOGRAD in op.py_kernels:
        _divert(op, _AUTOGRAD, functools.partial(op._op_dk, _AUTOGRAD))
    if _COMPOSITE in op.py_kernels:
        _divert(op, _COMPOSITE, lambda *_, **__: NotImplemented)


def _divert(op: OpOverload, key: DispatchKey, ours: Callable[..., Any]) -> None:
    theirs = op.py_kernels.get(key) or functools.partial(op._op_dk, key)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return (ours if _is_keeping.get() else theirs)(*args, **kwargs)

    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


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
    size = upsample_compute_output_size(x.shape, size, scales)  # type: ignore[no-untyped-call]
    return op(x, size, *align_corners, *(scales or ()))


def _gradient(grad: torch.Tensor, new: Any, old: Sequence[int], *_: Any, **__: Any) -> torch.Tensor:
    """The shape function of a backward, which in ATen also needs static sizes."""
    layout = suggest_memory_format(grad)
    return torch.empty(old, dtype=grad.dtype, device=grad.device, memory_format=layout)
