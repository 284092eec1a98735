"""What each operation in a kernel gives, in plain torch on the CPU: slow, and plainly right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dialects import sizes
from ...dialects.graph import Node, Value
from ...dialects.sizes import Shape, Size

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
_EXTREMES = {
    "min": lambda a, b: torch.as_tensor(a).clamp(max=b),
    "max": lambda a, b: torch.as_tensor(a).clamp(min=b),
}


def function(name: str) -> Callable[..., Tensor]:
    """A row of `table.FUNCTIONS`."""
    return _FUNCTIONS.get(name) or getattr(torch, name)


def _dtype(value: Value) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, value.dtype.torch)
    return dtype


class Interpreter:
    """`random(seed, stream, shape, dtype)` stands for `melt.random`."""

    def __init__(self, symbols: dict[str, int], random: Random) -> None:
        self.symbols, self.random = symbols, random

    def step(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        found = getattr(self, f"_{node.op}")(node, *operands)
        return found if isinstance(found, list) else [found]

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

    def address(
        self, node: Node, x: Tensor, space: Shape, indices: Sequence[Tensor] = ()
    ) -> tuple[Tensor, Tensor]:
        """The row-major positions in `x` that the node's map gives, and which are in bounds."""
        position = self.index(0, space)
        inside = position == 0
        for entry, length in zip(node.attrs["map"], x.shape, strict=True):
            index = self.index(entry, space, indices)
            position, inside = position * length + index, inside & (index >= 0) & (index < length)
        if node.op != "pad" and not inside.all():
            raise IndexError("index out of range")
        return position.expand(self.shape(space)), inside

    def fill(self, node: Node) -> Tensor:
        wide = torch.float64 if node.output.dtype.is_float else _dtype(node.output)
        return torch.tensor(node.attrs["value"], dtype=wide).to(_dtype(node.output))

    def _constant(self, node: Node) -> Tensor:
        return self.fill(node).expand(self.shape(node.output.shape))

    def _iota(self, node: Node) -> Tensor:
        index = self.index(node.attrs["expr"], node.output.shape)
        return index.to(_dtype(node.output)).expand(self.shape(node.output.shape))

    def _elementwise(self, node: Node, *operands: Tensor) -> Tensor:
        if node.attrs["fn"] == "fmod" and operands[0].dtype is torch.uint32:  # torch has none
            return torch.fmod(*(x.long() for x in operands)).to(torch.uint32)
        return function(node.attrs["fn"])(*operands)

    def _cast(self, node: Node, x: Tensor) -> Tensor:
        return x.to(_dtype(node.output))

    def _bitcast(self, node: Node, x: Tensor) -> Tensor:
        return x.view(_dtype(node.output))

    def _random(self, node: Node, seed: Tensor) -> Tensor:
        shape, dtype = self.shape(node.output.shape), _dtype(node.output)
        return self.random(int(seed), node.attrs["stream"], shape, dtype)

    def _gather(self, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
        return x.reshape(-1)[self.address(node, x, node.output.shape, indices)[0]]

    _view = _gather

    def _reshape(self, node: Node, x: Tensor) -> Tensor:
        return x.reshape(self.shape(node.output.shape))

    def _pad(self, node: Node, x: Tensor) -> Tensor:
        position, inside = self.address(node, x, node.output.shape)
        return torch.cat([x.reshape(-1), self.fill(node)[None]])[position.where(inside, -1)]

    def _concat(self, node: Node, *parts: Tensor) -> Tensor:
        return torch.cat(parts, node.attrs["axis"])

    def _scatter(self, node: Node, base: Tensor, source: Tensor, *indices: Tensor) -> Tensor:
        position = self.address(node, base, node.inputs[1].shape, indices)[0].reshape(-1)
        adds = node.attrs["combine"] == "add"
        return base.reshape(-1).index_put((position,), source.reshape(-1), adds).view(base.shape)

    def _reduce(self, node: Node, x: Tensor) -> list[Tensor]:
        if "partial" not in node.attrs:
            return reduce(node.attrs["kind"], x, node.attrs["axes"])
        # Any division of the elements is valid: this one gives them all to the first position.
        whole = reduce(node.attrs["kind"], x, node.attrs["axes"])
        nothing = reduce(node.attrs["kind"], x[None][:0], (0, *(a + 1 for a in node.attrs["axes"])))
        others = self.size(node.output.shape[0]) - 1
        return [torch.cat([a[None], *[b] * others]) for a, b in zip(whole, nothing, strict=True)]

    def _pack_bits(self, node: Node, x: Tensor) -> Tensor:
        rows = torch.nn.functional.pad(x, (0, -len(x) % 8)).view(-1, 8)
        return (rows.long() << torch.arange(8)).sum(1).to(torch.uint8)

    def _unpack_bits(self, node: Node, x: Tensor) -> Tensor:
        bits = x[:, None].long() >> torch.arange(8) & 1
        return bits.flatten()[: self.size(node.output.numel)].bool()

    def _place(self, node: Node, x: Tensor) -> Tensor:
        return x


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
        ends: tuple[Any, Any] = (False, True)
        if x.is_floating_point():
            ends = (-torch.inf, torch.inf)
        elif x.dtype != torch.bool:
            ends = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        found = [x.new_full(shape, ends[kind == "min"])]
    return [result.to(x.dtype).reshape(shape) for result in found]
