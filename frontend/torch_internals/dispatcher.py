"""Torch's Python dispatcher and its decompositions, which tracing uses and eager code does not."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _decomp, _prims_common
from torch._decomp import decompositions

from ...runtime.torch_internals import OpOverload

Kernel = Callable[..., Any]
Key = torch._C.DispatchKey
COMPOSITE = Key.CompositeImplicitAutograd  # a kernel that calls other operators, before autograd

decompositions_of = _decomp.get_decompositions  # from a list of operators to a table by overloads
contiguous_strides = _prims_common.make_contiguous_strides_for  # of a shape, without a guard
memory_format_of = _prims_common.suggest_memory_format  # as ATen's kernels infer it
resized_shape: Kernel = decompositions.upsample_compute_output_size  # (shape, size, scales)

_is_diverting = contextvars.ContextVar("is diverting operators", default=False)


@contextlib.contextmanager
def diverting() -> Iterator[None]:
    """Put each `divert` into effect, for this thread."""
    token = _is_diverting.set(True)
    try:
        yield
    finally:
        _is_diverting.reset(token)


def has_python_kernel(op: OpOverload, key: Key) -> bool:
    return key in op.py_kernels


def cpp_kernel(op: OpOverload, key: Key) -> Kernel:
    return functools.partial(op._op_dk, key)


def kernel(op: OpOverload, key: Key) -> Kernel:
    """The one that tracing would run."""
    return op.py_kernels.get(key) or cpp_kernel(op, key)


def divert(op: OpOverload, key: Key, ours: Kernel) -> None:
    """Run `ours` in the kernel's place while `diverting`. Any other tracer still gets torch's."""
    theirs = kernel(op, key)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (ours if _is_diverting.get() else theirs)(*args, **kwargs)

    op.py_kernels[key] = choose
    op._dispatch_cache.clear()
