"""Checks attention's operands and lays out its result, where ATen cannot be asked to."""

from typing import Any

import torch
from torch import Tensor

from ...torch_internals import dynamo


def empty_result(dropout_p: float, is_grouped: bool, *operands: Any) -> Tensor:
    query, key, value, mask = operands
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        raise TypeError("attention needs a query, key and value of one floating-point dtype")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attention cannot take a mask of {mask.dtype} for {query.dtype}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"attention's dropout_p is {dropout_p}, not from 0 to 1")
    shapes = [list(x.shape) for x in (query, key, value)]
    fits = query.size(-1) == key.size(-1) and key.size(-2) == value.size(-2)
    if is_grouped:
        for shape in shapes[1:]:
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
    is_tracked = any(x is not None and x.requires_grad for x in operands)
    return result.requires_grad_(is_tracked and torch.is_grad_enabled())


def _order(tensor: Tensor) -> list[int]:
    """Its axes from the slowest, as the example has them, which installs no guard."""
    strides = [n if isinstance(n, int) else dynamo.hint_of(n) or 0 for n in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
