"""Reads `dynamic_shapes` as `torch.export` does."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection

from ...runtime.torch_internals import pytree
from ..torch_internals import exporting
from ..torch_internals.fake_tensors import UNBOUNDED


@dataclass(frozen=True)
class Free:
    """A size that is `scale * n + offset`, for an `n` from `low` to `high` that is now `hint`."""

    name: str | None  # of `n`, if other sizes may share it
    hint: int
    low: int
    high: Any
    scale: int = 1
    offset: int = 0
    is_optional: bool = False  # the program may fix it, as `Dim.AUTO` allows


def free_axes(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], dynamic_shapes: Any
) -> list[dict[int, Free]] | None:
    """The free axes of each of the arguments' leaves. An integer has the one axis 0."""
    if inspect.isbuiltin(fn):
        fn = _any_arguments
        if isinstance(dynamic_shapes, tuple | list):
            dynamic_shapes = (tuple(dynamic_shapes),)
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        collection: Any = dynamic_shapes
        dynamic_shapes = collection.dynamic_shapes(fn, tuple(args), kwargs)
    if not dynamic_shapes:
        return None
    signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    named = signature.bind_partial(*args).arguments | kwargs
    specs = exporting.shapes_of_leaves(named, dynamic_shapes)
    pairs = zip(pytree.tree_leaves((args, kwargs)), specs, strict=True)
    found = [_axes(example, spec) for example, spec in pairs]
    hints: dict[str, int] = {}
    for free in (free for axes in found for free in axes.values()):
        if free.name and hints.setdefault(free.name, free.hint) != free.hint:
            raise ValueError(
                f"the dimension '{free.name}' is both {hints[free.name]} and {free.hint} in the "
                "examples"
            )
    return found


def _any_arguments(*args: Any) -> None:
    """Has the signature that a builtin lacks."""


def _axes(example: Any, spec: Any) -> dict[int, Free]:
    if spec is None:
        return {}
    shape, spec = (
        (example.shape, spec) if isinstance(example, torch.Tensor) else ([example], [spec])
    )
    axes = {}
    for axis, dim in spec.items() if isinstance(spec, dict) else enumerate(spec):
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"dynamic_shapes names axis {axis} of the shape {list(shape)}")
        if free := _free(dim, shape[axis]):
            axes[axis % len(shape)] = free
    return axes


def _free(dim: Any, size: int) -> Free | None:
    dim = exporting.plain_dim(dim)
    if dim is None or dim == size:
        return None
    if isinstance(dim, exporting.DimHint):
        is_optional = dim.type is Dim.AUTO.type
        if dim.type is Dim.STATIC.type or (is_optional and size < 2):
            return None
        high = UNBOUNDED if dim.max is None else dim.max
        free = Free(None, size, max(dim.min or 0, 1), high, is_optional=is_optional)
    elif isinstance(dim, Dim):
        root: Any = getattr(dim, "root", dim)
        derive = getattr(dim, "fn", int)
        offset = derive(0)
        scale = derive(1) - offset
        low = max(root.min, 1, -((offset - 1) // scale))  # so that the size is at least 1
        free = Free(root.__name__, (size - offset) // scale, low, root.max, scale, offset)
    else:
        raise ValueError(f"dynamic_shapes fixes a size at {dim}, but the example's is {size}")
    if not free.low <= free.hint <= free.high or free.scale * free.hint + free.offset != size:
        raise ValueError(f"an example has the size {size}, which {dim!r} does not allow")
    return free
