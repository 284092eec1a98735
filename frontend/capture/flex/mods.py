"""Applies a *mod*, a `score_mod` or a `mask_mod`, to all scores at once.

A mod is written for one score and its coordinates (b, h, i, j), all scalars. Eager maps it with
`vmap`, which leaves reshapes and transposes among the operators. Here each scalar is a tensor of
four axes, with size 1 along those that it does not depend on, so a mod becomes plain broadcasting:

    slopes[h] * (i - j)     [1, H, 1, 1] * ([1, 1, Lq, 1] - [1, 1, 1, Lk])

Only a mod that does more than index tensors and compute on scalars goes through `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime.torch_internals import pytree
from ...torch_internals import dynamo, fake_tensors

aten = torch.ops.aten

_RANK = 4
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")
# These are pointwise, though ATen has no such tag on an operator of the name.
_UNTAGGED = {
    *("to", "type_as", "bool", "int", "long", "half", "bfloat16", "float", "double", "detach"),
    *("contiguous", "floor_divide", "zeros_like", "ones_like", "full_like"),
}
_POINTWISE_ON_TWO_TENSORS = ("max", "min", "masked_fill")


class _NeedsVmap(Exception):
    """The mod does something that broadcasting cannot."""


def apply(
    mod: Callable[..., Any], ranges: list[Tensor], scores: Tensor | None, captured: Sequence[Any]
) -> Tensor:
    """`ranges` are the coordinates along each axis. A `mask_mod` takes no `scores`."""
    scalars = [_Scalar(_along(axis, x), axis) for axis, x in enumerate(ranges)]
    if scores is not None:
        scalars.insert(0, _Scalar(scores))
    try:
        with _Indexing():
            return _spread(mod(*scalars, *captured))  # type: ignore[no-any-return]
    except _NeedsVmap:
        return _vmapped(mod, ranges, scores, captured)


def _along(axis: int, x: Tensor) -> Tensor:
    return x.view([x.size(0) if each == axis else 1 for each in range(_RANK)])


def _vmapped(
    mod: Callable[..., Any], ranges: list[Tensor], scores: Tensor | None, captured: Sequence[Any]
) -> Tensor:
    def mapped(*scalars: Tensor) -> Any:
        with _Indexing():
            return mod(*scalars, *captured)

    first = [] if scores is None else [scores]
    function: Callable[..., Tensor] = mapped
    for axis in reversed(range(_RANK)):
        coordinates = [0 if each == axis else None for each in range(_RANK)]
        function = torch.vmap(function, in_dims=(*(0 for _ in first), *coordinates))
    return function(*first, *ranges)


class _Mapped:
    """Stands for a tensor that differs from score to score."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_pointwise(function, (args, kwargs)):
            raise _NeedsVmap
        return _broadcast(function, *args, **(kwargs or {}))

    def _refuse(self, *_: Any) -> Any:
        raise _NeedsVmap

    __getattr__ = __getitem__ = __matmul__ = __rmatmul__ = __len__ = __bool__ = _refuse


class _Scalar(_Mapped):
    def __init__(self, spread: Tensor, axis: int | None = None) -> None:
        self.spread = spread  # its value at each score
        self.axis = axis  # if it is the coordinate along one
        self.is_grad_enabled = torch.is_grad_enabled()

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "new_ones", "new_zeros", "new_full"):
            return getattr(self.spread, name)
        if not callable(method := getattr(Tensor, name)):
            raise _NeedsVmap
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)


class _Row(_Mapped):
    """`table[h]`, which is never gathered: only `table[h][i]` is."""

    def __init__(self, table: Tensor, indices: Sequence[Any]) -> None:
        self.table, self.indices = table, indices

    def __getitem__(self, index: Any) -> Any:
        return _index(self.table, [*self.indices, *_listed(index)])


def _define_operators() -> None:
    def operator(name: str) -> Callable[..., _Scalar]:
        return lambda *operands: _broadcast(getattr(Tensor, name), *operands)

    def in_place(name: str) -> Callable[..., _Scalar]:
        def update(x: _Scalar, other: Any) -> _Scalar:
            x.spread, x.axis = operator(name)(x, other).spread.to(x.spread.dtype), None
            return x

        return update

    for name in (*_ARITHMETIC, *_BITWISE):
        setattr(_Mapped, f"__r{name}__", operator(f"__r{name}__"))
        setattr(_Mapped, f"__i{name}__", in_place(f"__{name}__"))
    for name in (*_ARITHMETIC, *_BITWISE, *_OTHER_OPERATORS):
        setattr(_Mapped, f"__{name}__", operator(f"__{name}__"))


_define_operators()


def _is_pointwise(function: Any, operands: Any) -> bool:
    module = getattr(function, "__module__", None) or "torch"  # a method has none
    name = getattr(function, "__name__", "").partition(".")[0]
    if module not in ("torch", "torch.nn.functional") and not _is_atens(function, module):
        return False
    if name in _POINTWISE_ON_TWO_TENSORS:
        return sum(isinstance(x, Tensor | _Mapped) for x in pytree.tree_leaves(operands)) == 2
    if name.startswith("__"):
        stems = (name.strip("_"), name.strip("_").removeprefix("r"))
        return any(stem in (*_ARITHMETIC, *_BITWISE, *_OTHER_OPERATORS) for stem in stems)
    return name in _UNTAGGED or (not name.endswith("_") and _is_tagged(name))


def _is_atens(function: Any, module: str) -> bool:
    return dynamo.is_private_module(module) or str(function).startswith("aten.")


def _is_tagged(name: str) -> bool:
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _broadcast(function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> _Scalar:
    args, kwargs = pytree.tree_map(_spread, (args, kwargs))
    return _Scalar(function(*args, **kwargs))


def _spread(x: Any) -> Any:
    """A captured scalar gets four axes too, or its type would count for less than the others'."""
    if isinstance(x, _Scalar):
        # Autograd is off within an `autograd.Function`, whose derivative only a tensor gets.
        if x.is_grad_enabled != torch.is_grad_enabled():
            raise _NeedsVmap
        return x.spread
    if isinstance(x, Tensor) and x.dim() == 0:
        return x.view([1] * _RANK)
    if isinstance(x, Tensor | _Row):
        raise _NeedsVmap
    return x


class _Indexing(torch.overrides.TorchFunctionMode):
    """Has `table[i]` gather. Otherwise it would read a scalar `i` into a Python number."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, indices = args[0], _listed(args[1])
            if any(isinstance(x, _Mapped) for x in indices):
                return _index(table, indices)
            if all(isinstance(x, Tensor) or type(x) is int for x in indices):
                return _gather(table, indices)
        return function(*args, **(kwargs or {}))


def _listed(index: Any) -> list[Any]:
    return list(index) if isinstance(index, tuple | list) else [index]


def _index(table: Tensor, indices: Sequence[Any]) -> _Mapped:
    if len(indices) < table.dim():
        # Copies, as the mod may go on to update an index in place.
        return _Row(
            table, [_Scalar(x.spread, x.axis) if isinstance(x, _Scalar) else x for x in indices]
        )
    spread = [_spread(x) for x in indices]
    if not all(isinstance(x, Tensor | torch.SymInt) or type(x) is int for x in spread):
        raise _NeedsVmap
    table = _without_numbers(table, spread)
    tensors = [x for x in spread if isinstance(x, Tensor)]
    axes = [x.axis for x in indices if isinstance(x, _Scalar) and x.axis is not None]
    if len(set(axes)) == len(tensors) == table.dim():
        lengths = [x.size(axis) for x, axis in zip(tensors, axes, strict=True)]
        pairs = zip(lengths, table.shape, strict=True)
        if all(fake_tensors.is_known(length <= size) for length, size in pairs):
            return _Scalar(_as_view(table, axes, lengths))
    return _Scalar(aten.index(table, tensors))


def _gather(table: Tensor, indices: Sequence[Any]) -> Tensor:
    """With indices that are the same for all scores, or else under `vmap`."""
    table, tensors = _without_numbers(table, indices), [x for x in indices if isinstance(x, Tensor)]
    return aten.index(table, tensors) if tensors else table


def _without_numbers(table: Tensor, indices: Sequence[Any]) -> Tensor:
    for axis, index in reversed(list(enumerate(indices))):
        if not isinstance(index, Tensor):
            table = table.select(axis, index)
    return table


def _as_view(table: Tensor, axes: list[int], lengths: list[int]) -> Tensor:
    """At plain coordinates, as in `bias[h, i, j]`, nothing is gathered and nothing scattered."""
    for axis, length in enumerate(lengths):
        table = table.narrow(axis, 0, length)
    table = table.permute([axes.index(axis) for axis in sorted(axes)])
    for axis in range(_RANK):
        if axis not in axes:
            table = table.unsqueeze(axis)
    return table
