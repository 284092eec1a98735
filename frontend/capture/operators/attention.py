"""Keeps attention whole while a GPU bundle is traced.

`scaled_dot_product_attention` picks a kernel for its tensors' device before tracing sees it, and
the examples may be on the CPU. These two operators stand for it, and the runtime runs them.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from ...export.isolation import for_this_thread

_NAME = "scaled_dot_product_attention"
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"

_library = torch.library.Library("remelt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    f"{_NAME}({_OPERANDS}, float dropout_p, bool is_causal, float? scale, bool enable_gqa, "
    "int[] wanted) -> (Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
_library.define(  # type: ignore[no-untyped-call]
    f"{_NAME}_backward(Tensor recording, Tensor gradient, {_OPERANDS}, Tensor result, "
    "int[] wanted) -> Tensor[]"
)
_FORWARD = torch.ops.remelt.scaled_dot_product_attention.default
_BACKWARD = torch.ops.remelt.scaled_dot_product_attention_backward.default


def _forward_shapes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    dropout_p, _, _, enable_gqa, _ = options
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        raise TypeError("attention needs a query, key and value of one floating-point dtype")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attention cannot take a mask of {mask.dtype} for {query.dtype}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"attention's dropout_p is {dropout_p}, not from 0 to 1")
    shapes = [list(x.shape) for x in (query, key, value)]
    fits = query.size(-1) == key.size(-1) and key.size(-2) == value.size(-2)
    for shape in shapes[1:] if enable_gqa else ():
        fits = fits and query.size(-3) % shape[-3] == 0
        shape[-3] = query.size(-3)
    if not fits:
        given = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"attention cannot take a query, key and value of the shapes {given}")
    batch = torch.broadcast_shapes(*(shape[:-2] for shape in shapes))  # type: ignore[no-untyped-call]
    if mask is not None:
        mask.expand(*batch, query.size(-2), key.size(-2))
    # The fused kernels lay their result out like the query. Any other result is copied.
    shape, order = [*batch, query.size(-2), value.size(-1)], _order(query)
    if len(shape) != query.dim() or order[-1] != query.dim() - 1:
        order = list(range(len(shape)))
    result = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    return result, query.new_empty(0)


def _order(tensor: Tensor) -> list[int]:
    """Its axes from the slowest, as the example has them, which installs no guard."""
    strides = [n if isinstance(n, int) else n.node.hint or 0 for n in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _backward_shapes(recording: Tensor, gradient: Tensor, *rest: Any) -> list[Tensor]:
    return [torch.empty_like(rest[i]) for i in rest[-1]]


torch.library.register_fake(_FORWARD, _forward_shapes, lib=_library)
torch.library.register_fake(_BACKWARD, _backward_shapes, lib=_library)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        result, recording = _FORWARD(*arguments)
        ctx.save_for_backward(recording, *arguments[:4], result)
        ctx.wanted = arguments[-1]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        recording, *owned = ctx.saved_tensors
        gradients = _BACKWARD(recording, gradient, *owned, ctx.wanted)
        found = dict(zip(ctx.wanted, gradients, strict=True))
        return tuple(found.get(i) for i in range(len(ctx.needs_input_grad)))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands = (query, key, value, attn_mask)
    tracked = (i for i, x in enumerate(operands) if x is not None and x.requires_grad)
    wanted = list(tracked) if torch.is_grad_enabled() else []
    return _Attention.apply(*operands, dropout_p, is_causal, scale, enable_gqa, wanted)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """Take over in the Python dispatcher, which only tracing uses.

    A torch function mode would miss the calls from within torch's own functions.
    """
    op = torch.ops.aten.scaled_dot_product_attention.default
    keys = (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA)
    attend = for_this_thread(_attend, op.decompose)
    try:
        with mock.patch.dict(op.py_kernels, dict.fromkeys(keys, attend)):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def hide_recordings(graph: fx.Graph) -> None:
    """A recording is traced as a tensor, since an operator must return one, but is an object."""
    for node in graph.find_nodes(op="call_function", target=_FORWARD):
        node.meta["val"] = (node.meta["val"][0], object())
        for user in node.users:
            if user.target is operator.getitem:
                user.meta["val"] = node.meta["val"][user.args[1]]
