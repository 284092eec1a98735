"""The thorough checks of a program's arguments, for when the quick ones have a doubt."""

from collections.abc import Container, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from . import snapshots

PLAIN = (torch.Tensor, torch.nn.Parameter)


def rank(value: Any, wanted: int, name: str) -> None:
    """Raise unless `value` is a tensor whose sizes and memory can be asked for."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"'{name}' is a {type(value).__name__}, but the bundle takes a tensor")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"'{name}' is a {type(value).__name__}, which kernels cannot read")
    if value.layout != torch.strided or value.is_nested or not torch._C._has_storage(value):
        raise TypeError(f"'{name}' is sparse, nested or under a torch.func transform")
    if value.dim() != wanted:
        raise ValueError(
            f"'{name}' has the shape {list(value.shape)}, but the bundle takes {wanted} axes"
        )


def tensor(
    value: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    name: str,
) -> None:
    rank(value, len(shape), name)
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
    if any(n > 1 and a != b for n, a, b in zip(shape, value.stride(), strides, strict=True)):
        raise ValueError(
            f"'{name}' has the strides {list(value.stride())}, but the bundle takes "
            f"{list(strides)}: lay it out like the example that was exported"
        )
    if value.is_neg() or value.is_conj():
        raise ValueError(f"'{name}' is a lazily negated or conjugated view: clone it")
    if not value.untyped_storage().nbytes() or not snapshots.address(value):
        raise ValueError(f"'{name}' has no memory behind it")


def tied(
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


def untraced() -> None:
    """Kernels go past the dispatcher, so a tracer would record only their empty results."""
    keys = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(keys.FAKE) is not None:
        raise RuntimeError("a bundle's kernels need memory, which FakeTensorMode does not give")
    if torch._C._get_dispatch_mode(keys.PROXY) is not None or torch._C._is_tracing():
        raise RuntimeError("make_fx and torch.jit.trace cannot record a bundle's kernels")


def no_tangents(tensors: Sequence[torch.Tensor], names: Sequence[str]) -> None:
    for x, name in zip(tensors, names, strict=True):
        if forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise RuntimeError(
                f"'{name}' has a tangent, but a bundle has no forward-mode derivative"
            )


def not_an_integer(value: Any, name: str) -> None:
    raise TypeError(f"'{name}' is a {type(value).__name__}, but the bundle takes an int")


def bad_size(size: int, name: str, wanted: str) -> None:
    raise ValueError(f"{name} is {size}, but the bundle takes {wanted}")


def bad_sizes(condition: str, sizes: dict[str, int]) -> None:
    values = ", ".join(f"{name} is {size}" for name, size in sizes.items())
    raise ValueError(f"the bundle holds only where {condition}, but {values}")


def not_differentiable(name: str) -> None:
    raise ValueError(
        f"'{name}' requires a gradient, but did not when the bundle was exported: detach it, or "
        "export again"
    )


def writable(value: torch.Tensor, name: str, is_differentiated: bool) -> None:
    """Refuse, as eager does, a write that autograd could not follow."""
    if value.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"the bundle overwrites '{name}', which was made in inference mode")
    if torch.is_grad_enabled() and value.requires_grad:
        if not is_differentiated and not value.is_leaf:
            raise RuntimeError(
                f"the bundle overwrites '{name}', which requires a gradient, and has no backward "
                "for that: call it under torch.no_grad()"
            )
        if is_differentiated and (value if value._base is None else value._base).is_leaf:
            raise RuntimeError(f"the bundle overwrites '{name}', a leaf that requires a gradient")


def span(x: torch.Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if x.is_contiguous():  # as an empty tensor is
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.itemsize if x.numel() else 0


def clash(
    tensors: Sequence[torch.Tensor], spans: Sequence[int], written: Container[int]
) -> tuple[int, int] | None:
    """The positions of a `written` tensor and of another that shares an element with it."""
    starts = list(map(snapshots.address, tensors))
    reached, seen = 0, list[int]()
    for i in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[i] >= reached:
            seen = []
        for j in seen:
            if (i in written or j in written) and overlap(tensors[i], tensors[j]):
                return (i, j) if i in written else (j, i)
        seen.append(i)
        reached = max(reached, starts[i] + spans[i])
    return None


def apart(
    tensors: Sequence[torch.Tensor], spans: Sequence[int], names: Sequence[str], written: set[int]
) -> None:
    if pair := clash(tensors, spans, written):
        raise ValueError(
            f"the bundle overwrites '{names[pair[0]]}', which shares memory with "
            f"'{names[pair[1]]}': clone one of them"
        )


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so that the column halves of one matrix are apart. It reads only addresses."""

    def outline(x: torch.Tensor) -> Any:
        interface = {
            "version": 3,
            "data": (snapshots.address(x), True),
            "typestr": f"|V{x.itemsize}",
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.itemsize for stride in x.stride()),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    if not a.numel() or not b.numel() or a.device != b.device:
        return False
    # This gives up, and says yes, if the search takes longer.
    return bool(np.may_share_memory(outline(a), outline(b), max_work=10_000))  # type: ignore[arg-type]
