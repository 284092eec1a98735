"""Keeps some operators, chiefly those that resize, as eager has them while a graph is traced.

Torch's Python dispatcher decomposes them before any table of decompositions is asked, and not
faithfully: it picks other pixels than eager, rounds bytes otherwise, and makes NaN of an infinity.
An idle dropout becomes a copy, where eager gives the very tensor.
Eager code does not go through that dispatcher, and any other tracer still gets torch's kernels.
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

_NAMES = (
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
    for name in _NAMES:
        packet = getattr(torch.ops.aten, name)
        op, backward = packet.default, getattr(torch.ops.aten, f"{name}_backward").default
        if _AUTOGRAD in op.py_kernels:
            _divert(op, _AUTOGRAD, functools.partial(op._op_dk, _AUTOGRAD))
        if _COMPOSITE in op.py_kernels:
            _divert(op, _COMPOSITE, lambda *_, **__: NotImplemented)
        for key in (_AUTOGRAD, _COMPOSITE):
            _divert(packet.vec, key, functools.partial(_resize, op))
        if DispatchKey.Meta not in backward.py_kernels:
            _divert(backward, DispatchKey.Meta, _gradient)
    dropout = torch.ops.aten.dropout.default
    for key in (_AUTOGRAD, _COMPOSITE):
        _divert(dropout, key, functools.partial(_dropout, dropout.py_kernels[key]))


def _divert(op: OpOverload, key: DispatchKey, ours: Callable[..., Any]) -> None:
    theirs = op.py_kernels.get(key) or functools.partial(op._op_dk, key)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return (ours if _is_keeping.get() else theirs)(*args, **kwargs)

    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


def _resize(op: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
    """The overload that takes either a size or scales. ATen's own needs static sizes."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)  # type: ignore[no-untyped-call]
    return op(x, size, *align_corners, *(scales or ()))


def _dropout(decomposition: Callable[..., Any], x: torch.Tensor, p: float, train: bool) -> Any:
    return decomposition(x, p, train) if train and p != 0 else x


def _gradient(grad: torch.Tensor, new: Any, old: Sequence[int], *_: Any, **__: Any) -> torch.Tensor:
    """The shape function of a backward, which in ATen also needs static sizes."""
    layout = suggest_memory_format(grad)
    return torch.empty(old, dtype=grad.dtype, device=grad.device, memory_format=layout)
