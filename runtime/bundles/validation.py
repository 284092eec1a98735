"""Validates a bundle's arguments in full, once the quick tests of `signature` find something amiss.

Each function may find that all is well, and return.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import overlap, snapshots, torch_internals

Sizes = tuple[int, ...]


def require_rank(value: Any, wanted: int, name: str) -> None:
    """Raise unless `value` is a tensor whose sizes and memory can be asked for."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"'{name}' is a {type(value).__name__}, but the bundle takes a tensor")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"'{name}' is a {type(value).__name__}, which kernels cannot read")
    if value.layout != torch.strided or value.is_nested or not torch_internals.has_storage(value):
        raise TypeError(f"'{name}' is sparse, nested or under a torch.func transform")
    if value.dim() != wanted:
        raise ValueError(
            f"'{name}' has the shape {list(value.shape)}, but the bundle takes {wanted} axes"
        )


def conformed(
    value: Any, shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device, name: str
) -> Any:
    """An argument as kernels read it: itself, or a copy with those strides."""
    require_rank(value, len(shape), name)
    is_alike = (value.dtype, value.device, value.shape) == (dtype, device, shape)
    if is_alike and value.numel() and value.untyped_storage().nbytes():
        differs = value.is_neg() or value.is_conj() or _has_other_strides(value, strides)
        if differs and _are_distinct(shape, strides):
            value = snapshots.copy(value, strides)
    require_tensor(value, shape, strides, dtype, device, name)
    return value


def _has_other_strides(value: torch.Tensor, strides: Sizes) -> bool:
    axes = zip(value.shape, value.stride(), strides, strict=True)
    return any(n > 1 and a != b for n, a, b in axes)


def _are_distinct(shape: Sizes, strides: Sizes) -> bool:
    """Whether each element has a place of its own."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


def require_tensor(
    value: Any, shape: Sizes, strides: Sizes, dtype: torch.dtype, device: torch.device, name: str
) -> None:
    require_rank(value, len(shape), name)
    if value.dtype is not dtype:
        raise TypeError(f"'{name}' has the dtype {value.dtype}, but the bundle takes {dtype}")
    if value.device != device:
        raise ValueError(f"'{name}' is on the device {value.device}, but must be on {device}")
    if value.shape != shape:
        raise ValueError(
            f"'{name}' has the shape {list(value.shape)}, but the bundle takes {list(shape)}"
        )
    if 0 in shape:
        return
    if _has_other_strides(value, strides):
        raise ValueError(
            f"'{name}' has the strides {list(value.stride())}, but the bundle takes "
            f"{list(strides)}: lay it out like the example that was exported"
        )
    if value.is_neg() or value.is_conj():
        raise ValueError(f"'{name}' is a lazily negated or conjugated view: clone it")
    if not value.untyped_storage().nbytes() or not snapshots.address(value):
        raise ValueError(f"'{name}' has no memory behind it")


def require_tied(
    first: Any, other: Any, name: str, other_name: str, is_written: bool, is_trained: bool
) -> None:
    """The code reads only `first`. A copy can stand for `other` unless the two would part."""
    if isinstance(first, torch.Tensor) and isinstance(other, torch.Tensor):
        is_alike = (first.dtype, first.device) == (other.dtype, other.device)
        is_constant = not is_written and not (is_trained and torch.is_grad_enabled())
        if is_alike and (first.is_set_to(other) or (is_constant and first.equal(other))):
            return
    raise ValueError(
        f"'{name}' and '{other_name}' were one tensor when the bundle was exported, but are now "
        "two: assign the same one to both"
    )


def require_no_tangents(tensors: Sequence[torch.Tensor], names: Sequence[str]) -> None:
    for x, name in zip(tensors, names, strict=True):
        if forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise RuntimeError(
                f"'{name}' has a tangent, but a bundle has no forward-mode derivative"
            )


def require_writable(value: torch.Tensor, name: str, is_differentiated: bool) -> None:
    """Refuse, as eager does, a write that autograd could not follow."""
    if value.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"the bundle overwrites '{name}', which was made in inference mode")
    if torch.is_grad_enabled() and value.requires_grad:
        if not is_differentiated and not value.is_leaf:
            raise RuntimeError(
                f"the bundle overwrites '{name}', which requires a gradient, and has no backward "
                "for that: call it under torch.no_grad()"
            )
        base = torch_internals.base_of(value)
        if is_differentiated and (value if base is None else base).is_leaf:
            raise RuntimeError(f"the bundle overwrites '{name}', a leaf that requires a gradient")


def require_apart(
    tensors: Sequence[torch.Tensor],
    spans: Sequence[int],
    names: Sequence[str],
    watch: overlap.Watch,
) -> None:
    if pair := watch.find_clash(tensors, spans):
        raise ValueError(
            f"the bundle overwrites '{names[pair[0]]}', which shares memory with "
            f"'{names[pair[1]]}': clone one of them"
        )
