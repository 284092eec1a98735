"""Interprets the operations in a kernel, in plain torch on the CPU: slow, and plainly right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dialects import sizes
from ...dialects.graph import Value
from ...dialects.sizes import Shape, Size
from . import generators

Random = Callable[[int, int, tuple[int, ...], torch.dtype], Tensor]


def _recurrence(n: Tensor, first: Tensor, *coefficients: Tensor) -> Tensor:
    a, b, c, d, e = coefficients
    n = n.trunc().where(n.abs() < 2.0**63, -1)
    earlier, term, k = torch.ones_like(first), first, 1
    while (is_running := (n > k) & ~term.isnan()).any():
        following = ((a + b * k) * term - (c + d * k) * earlier) / (1 + e * k)
        earlier, term, k = term, following.where(is_running, term), k + 1
    return term.where(n > 0, n == 0)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).to(a.dtype),
    "floordiv": functools.partial(torch.div, rounding_mode="floor"),
    "truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
    "recurrence": _recurrence,
    "probability": torch.clone,  # the kernel raises by itself
}
_NOT_ON_WORDS = ("lt", "fmod")  # which random numbers need of ui32, and torch lacks
_EXTREMES = {
    "min": lambda a, b: torch.as_tensor(a).clamp(max=b),
    "max": lambda a, b: torch.as_tensor(a).clamp(min=b),
}


def function(name: str) -> Callable[..., Tensor]:
    """A row of `table.FUNCTIONS`."""
    found: Callable[..., Tensor] = _FUNCTIONS.get(name) or getattr(torch, name)
    return functools.partial(_on_words, found) if name in _NOT_ON_WORDS else found


def _on_words(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is not torch.uint32:
        return function(a, b)
    result = function(a.long(), b.long())
    return result if result.dtype is torch.bool else result.to(torch.uint32)


def reduce(kind: str, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    rows = (
        x[..., None].movedim(tuple(axes), tuple(range(-len(axes), 0))).flatten(x.dim() - len(axes))
    )
    if kind == "welford":
        count = torch.full(rows.shape[:-1], rows.shape[-1])
        mean = rows.double().sum(-1) / count.clamp(min=1)
        found = [mean, (rows - mean[..., None]).square().sum(-1), count]
    elif kind == "softmax":
        (peak,) = reduce("max", rows, [rows.dim() - 1])
        found = [peak, (rows - peak).exp().sum(-1)]
    elif kind in ("sum", "prod"):
        found = [getattr(rows.double() if x.is_floating_point() else rows, kind)(-1)]
    elif rows.shape[-1]:
        found = [rows.amax(-1) if kind == "max" else rows.amin(-1)]
    else:
        lowest, highest = ends(x.dtype)
        found = [x.new_full(shape, highest if kind == "min" else lowest)]
    return [result.to(x.dtype).reshape(shape) for result in found]


def ends(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest value of a type."""
    if dtype.is_floating_point:
        return -torch.inf, torch.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class Interpreter:
    """What `Node.evaluate` works with. `random(seed, stream, shape, dtype)` is `melt.random`."""

    torch: Any = torch
    reduce = staticmethod(reduce)
    philox = staticmethod(generators.philox)

    def __init__(self, symbols: dict[str, int], random: Random) -> None:
        self.symbols, self.random = symbols, random

    def size(self, size: Size) -> int:
        return sizes.estimate(size, {name: self.symbols[name] for name in sizes.symbols(size)})

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def index(self, size: Size, shape: Shape, indices: Sequence[Tensor] = ()) -> Tensor:
        """`size` at each position of `shape`, before it is broadcast to that."""
        lengths = self.shape(shape)
        named: dict[str, Any] = {f"i{k}": index.long() for k, index in enumerate(indices)}
        for axis, n in enumerate(lengths):
            named[f"d{axis}"] = torch.arange(n).view(n, *[1] * (len(shape) - axis - 1))
        if 0 in lengths:
            return torch.zeros(lengths, dtype=torch.int64)
        return torch.as_tensor(sizes.evaluate(size, self.symbols | named, _EXTREMES))

    def dtype(self, value: Value) -> Any:
        return getattr(torch, value.dtype.torch)

    def scalar(self, number: float, like: Value) -> Tensor:
        wide = torch.float64 if like.dtype.is_float else self.dtype(like)
        return torch.tensor(number, dtype=wide).to(self.dtype(like))

    def apply(self, fn: str, *operands: Tensor) -> Tensor:
        return function(fn)(*operands)
