"""What a `melt` function computes, in plain torch: slow, and meant to be obviously right."""

import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..dialects import sizes
from ..dialects.graph import Graph, Node, Tagged, Value
from ..dialects.sizes import Shape, Size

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
}
_ATOMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.minimum,
    "max": torch.maximum,
}
_PYTHON_MODULES = ("operator", "math", "builtins", "torch")


def _seeded(seed: int, stream: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(hash((seed, stream)))
    return torch.rand(shape, dtype=dtype, generator=generator)


def evaluate(
    graph: Graph,
    arguments: Sequence[Any],
    constants: Mapping[str, Tensor],
    *,
    symbols: Mapping[str, int] | None = None,
    random: Random = _seeded,
) -> list[Any]:
    """Run `graph`, which must be trusted, and overwrite the arguments that it stores to.

    `symbols` gives the sizes that the arguments do not, as for the body of a fusion.
    `random(seed, stream, shape, dtype)` stands for `melt.random`.
    """
    tensors = [x for x in (*arguments, *constants.values()) if isinstance(x, Tensor)]
    device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
    with torch.no_grad():
        return Interpreter(constants, dict(symbols or {}), random, device).run(graph, arguments)


def function(name: str) -> Callable[..., Tensor]:
    """A row of `table.FUNCTIONS`."""
    return _FUNCTIONS.get(name) or getattr(torch, name)


def _dtype(value: Value) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, value.dtype.torch)
    return dtype


class Interpreter:
    def __init__(
        self,
        constants: Mapping[str, Tensor],
        symbols: dict[str, int],
        random: Random,
        device: torch.device,
    ) -> None:
        self.constants, self.symbols, self.random, self.device = constants, symbols, random, device

    def run(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(graph.inputs, arguments, strict=True))
        self.bind(graph.inputs, arguments)
        stores = []
        for node in graph.nodes:
            operands = [values[value] for value in node.inputs]
            if node.op == "store":
                stores.append((operands[0], operands[1].clone()))
            elif node.body is not None:
                results = self.run(node.body, operands[: len(node.body.inputs)])
                values.update(
                    zip(node.outputs, map(self.lay_out, results, node.outputs), strict=True)
                )
            else:
                values.update(zip(node.outputs, self.step(node, operands), strict=True))
        for argument, value in stores:
            argument.copy_(value)
        return [values[value] for value in graph.outputs]

    def step(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        found = getattr(self, f"_{node.op}")(node, *operands)
        return found if isinstance(found, list) else [found]

    def bind(self, values: Sequence[Value], actual: Sequence[Any]) -> None:
        for value, data in zip(values, actual, strict=True):
            numbers = [data]
            if value.is_tensor:
                numbers = [*data.shape, *(data.stride() if data.layout == torch.strided else ())]
            for size, number in zip(value.type_sizes, numbers, strict=False):
                if name := sizes.as_symbol(size):
                    self.symbols.setdefault(name, number)

    def size(self, size: Size) -> int:
        return sizes.estimate(size, {name: self.symbols[name] for name in sizes.symbols(size)})

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def index(self, size: Size, shape: Shape, indices: Sequence[Tensor] = ()) -> Tensor:
        """`size` at each position of `shape`, before it is broadcast to that."""
        lengths = self.shape(shape)
        named: dict[str, Any] = {f"i{k}": index.long() for k, index in enumerate(indices)}
        for axis, n in enumerate(lengths):
            named[f"d{axis}"] = torch.arange(n, device=self.device).view(
                n, *[1] * (len(shape) - axis - 1)
            )

        def compute(size: Size) -> Tensor:
            total = torch.zeros((), dtype=torch.int64, device=self.device)
            for monomial, term in sizes.terms(size).items():
                factors = (
                    _ATOMS[atom.fn](*map(compute, atom.args))
                    if atom.fn
                    else named.get(atom, self.symbols.get(atom))
                    for atom in monomial
                )
                total = total + functools.reduce(operator.mul, factors, term)
            return total

        return compute(size) if 0 not in lengths else compute(0).expand(lengths)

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

    def lay_out(self, x: Tensor, value: Value, fresh: bool = False) -> Tensor:
        strides = self.shape(value.strides)
        if x.layout != torch.strided or (x.stride() == strides and not fresh):
            return x
        return _copy(x, strides)

    def fill(self, node: Node) -> Tensor:
        wide = torch.float64 if node.output.dtype.is_float else _dtype(node.output)
        return torch.tensor(node.attrs["value"], dtype=wide, device=self.device).to(
            _dtype(node.output)
        )

    def _constant(self, node: Node) -> Tensor:
        return self.fill(node).expand(self.shape(node.output.shape))

    def _iota(self, node: Node) -> Tensor:
        index = self.index(node.attrs["expr"], node.output.shape)
        return index.to(_dtype(node.output)).expand(self.shape(node.output.shape))

    def _elementwise(self, node: Node, *operands: Tensor) -> Tensor:
        return function(node.attrs["fn"])(*operands)

    def _cast(self, node: Node, x: Tensor) -> Tensor:
        return x.to(_dtype(node.output))

    def _bitcast(self, node: Node, x: Tensor) -> Tensor:
        return x.view(_dtype(node.output))

    def _random(self, node: Node, seed: Tensor) -> Tensor:
        shape, dtype = self.shape(node.output.shape), _dtype(node.output)
        return self.random(int(seed), node.attrs["stream"], shape, dtype).to(self.device)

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
        return (rows.long() << torch.arange(8, device=x.device)).sum(1).to(torch.uint8)

    def _unpack_bits(self, node: Node, x: Tensor) -> Tensor:
        bits = x[:, None].long() >> torch.arange(8, device=x.device) & 1
        return bits.flatten()[: self.size(node.output.numel)].bool()

    def _place(self, node: Node, x: Tensor) -> Tensor:
        return self.lay_out(x, node.output, fresh="owner" in node.attrs)

    def _alias(self, node: Node, x: Tensor) -> Tensor:
        offset = x.storage_offset() + self.size(node.attrs["offset"])
        return x.as_strided(self.shape(node.output.shape), self.shape(node.output.strides), offset)

    def _global(self, node: Node) -> Tensor:
        return self.constants[node.attrs["key"]]

    def _size(self, node: Node) -> int:
        return self.size(node.output.type_sizes[0])

    def _call(self, node: Node, *given: Any) -> list[Any]:
        operands, writes = list(given), node.attrs.get("writes", ())
        for i in writes:
            operands[i] = self.lay_out(operands[i], node.inputs[i], fresh=True)
        args = self.decode(node.attrs["args"], operands)
        kwargs = {k: self.decode(v, operands) for k, v in node.attrs.get("kwargs", {}).items()}
        results = pytree.tree_leaves(_resolve(node.attrs["target"])(*args, **kwargs))
        kept = node.attrs.get("results", range(len(node.outputs) - len(writes)))
        results = [results[i] for i in kept] + [operands[i] for i in writes]
        self.bind(node.outputs, results)
        pairs = zip(results, node.outputs, strict=True)
        return [self.lay_out(x, value) if value.is_tensor else x for x, value in pairs]

    def decode(self, data: Any, operands: Sequence[Any]) -> Any:
        match data:
            case Tagged("operand", position):
                return operands[position]
            case Tagged("size", text):
                return self.size(sizes.parse(text))
            case Tagged("device", name):
                return self.device if name == "target" else torch.device(name)
            case Tagged("complex", parts):
                return complex(*parts)
            case Tagged(_, name):
                return getattr(torch, name)
            case tuple():
                return [self.decode(item, operands) for item in data]
        return data


def _copy(x: Tensor, strides: Sequence[int]) -> Tensor:
    result = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once].copy_(x[once])
    return result


def _resolve(target: str) -> Any:
    if target == "remelt.scalar":
        return lambda x, dtype, device: torch.as_tensor(x, dtype=dtype, device=device)
    if target == "remelt.copy":
        return _copy
    module, _, name = target.partition(".")
    if module in _PYTHON_MODULES and "." not in name:
        return getattr(importlib.import_module(module), name)
    return operator.attrgetter(target)(torch.ops)


def reduce(kind: str, x: Tensor, axes: Sequence[int]) -> list[Tensor]:
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    rows = (
        x[..., None].movedim(tuple(axes), tuple(range(-len(axes), 0))).flatten(x.dim() - len(axes))
    )
    if kind == "welford":
        count = torch.full(rows.shape[:-1], rows.shape[-1], device=x.device)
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
