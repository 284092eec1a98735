"""Says how one element of a tensor inside a fusion is computed: views become index arithmetic."""

from collections.abc import Callable, Generator
from typing import Any

from ...dialects import dtypes, sizes, table
from ...dialects.dtypes import BOOL, DType
from ...dialects.graph import Node, Value
from ...dialects.sizes import Shape, Size
from ...transforms.analysis.iteration_space import Refusal
from .nest import Buffer, Scalar

Request = tuple[Value, Shape, Scalar | None]  # a tensor, an index into it, and a guard
Steps = Generator[Request, Scalar, Scalar]


class Elements:
    """Each rule is a generator that yields the elements it needs, so depth costs no stack."""

    def __init__(
        self,
        buffers: dict[Value, Buffer],
        ranges: dict[str, Size],
        reduced: Callable[[Value, Shape], Scalar],
    ) -> None:
        self.buffers, self.ranges, self.reduced = buffers, dict(ranges), reduced
        self.lookups: dict[str, Scalar] = {}
        self._scalars: dict[tuple[Any, ...], Scalar] = {}
        self._known: dict[Request, Scalar] = {}

    def at(self, value: Value, index: Shape) -> Scalar:
        element: Scalar = self.run(self._ask((value, index, None)))
        return element

    def _ask(self, request: Request) -> Steps:
        return (yield request)

    def run(self, steps: Generator[Request, Scalar, Any]) -> Any:
        stack: list[tuple[Request | None, Generator[Request, Scalar, Any]]] = [(None, steps)]
        answer: Any = None
        while stack:
            try:
                request = stack[-1][1].send(answer)
            except StopIteration as finished:
                answer = finished.value
                if (asked := stack.pop()[0]) is not None:
                    self._known[asked] = answer
                continue
            if (answer := self._known.get(request)) is None:
                stack.append((request, self._element(*request)))
        return answer

    def scalar(
        self,
        op: str,
        dtype: DType,
        *args: Scalar,
        exprs: tuple[Size, ...] = (),
        data: Any = None,
        guard: Scalar | None = None,
        cost: int = 1,
    ) -> Scalar:
        key = (op, dtype, args, exprs, repr(data) if op == "constant" else data, guard)
        if key not in self._scalars:
            names = sorted(sizes.symbols(*exprs) & self.lookups.keys())
            needs = (*args, *([guard] if guard else []), *(self.lookups[name] for name in names))
            self._scalars[key] = Scalar(op, dtype, args, exprs, data, guard, cost, needs)
        return self._scalars[key]

    def _element(self, value: Value, index: Shape, guard: Scalar | None) -> Steps:
        node, dtype = value.node, value.dtype
        if node is None:
            offset = flatten(index, value.strides, self.ranges)
            return self.scalar(
                "load", dtype, exprs=(offset,), data=self.buffers[value], guard=guard
            )
        if node.op == "reduce":
            return self.reduced(value, index)
        if node.op == "constant":
            return self._constant(node.attrs["value"], dtype)
        if node.op == "iota":
            expr = self._at(node.attrs["expr"], index)
            return self.scalar("index", dtype, exprs=(expr,), cost=node.cost)
        if node.op == "unpack_bits":
            if node.inputs[0].node:
                raise Refusal("packed bits must come from memory")
            buffer = self.buffers[node.inputs[0]]
            return self.scalar("bit", dtype, exprs=index, data=buffer, guard=guard)
        if node.op == "pack_bits":
            raise Refusal("the producer's result is complete only when its kernel ends")
        if node.op in _RULES:
            return (yield from _RULES[node.op](self, node, index, guard))
        args = []
        for operand in node.inputs:
            args.append((yield operand, index, guard))
        fn = node.attrs.get("fn")
        may_fail = fn and dtype.kind in table.FUNCTIONS[fn].raises_on
        guard = guard if may_fail else None
        return self.scalar(node.op, dtype, *args, data=fn, guard=guard, cost=node.cost)

    def _constant(self, value: Any, dtype: DType) -> Scalar:
        return self.scalar("constant", dtype, data=value, cost=0)

    def _at(self, expr: Size, index: Shape) -> Size:
        return sizes.substitute(expr, {f"d{a}": i for a, i in enumerate(index)}, self.ranges)

    def _both(self, a: Scalar | None, b: Scalar | None) -> Scalar | None:
        return self.scalar("elementwise", BOOL, a, b, data="and") if a and b else a or b

    def _within(self, entry: Size, size: Size) -> Scalar | None:
        if sizes.is_below(entry, size, self.ranges):
            return None
        return self.scalar("within", BOOL, exprs=(entry, size))

    def _is_outside(self, entry: Size, size: Size) -> bool:
        return any(sizes.is_nonnegative(gap, self.ranges) for gap in (-1 - entry, entry - size))

    def _choose(self, condition: Scalar | None, a: Scalar, b: Scalar) -> Scalar:
        return (
            self.scalar("elementwise", a.dtype, condition, a, b, data="where") if condition else a
        )

    def _place(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        return (yield node.inputs[0], index, guard)

    def _view(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        return (yield node.inputs[0], tuple(self._at(e, index) for e in node.attrs["map"]), guard)

    def _reshape(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        position = flatten(index, sizes.row_major(node.output.shape), self.ranges)
        source = node.inputs[0]
        return (yield source, sizes.unflatten(position, source.shape, self.ranges), guard)

    def _random(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        seed = yield node.inputs[0], (), None
        position = flatten(index, sizes.row_major(node.output.shape), self.ranges)
        exprs = position, node.attrs["stream"]
        return self.scalar("random", node.output.dtype, seed, exprs=exprs, cost=node.cost)

    def _pad(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        source, inside = node.inputs[0], None
        entries = tuple(self._at(entry, index) for entry in node.attrs["map"])
        fill = self._constant(node.attrs["value"], source.dtype)
        for entry, size in zip(entries, source.shape, strict=True):
            if self._is_outside(entry, size):
                return fill
            inside = self._both(inside, self._within(entry, size))
        element = yield source, entries, self._both(guard, inside)
        return self._choose(inside, element, fill)

    def _concat(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        axis, result = node.attrs["axis"], None
        entry = index[axis]
        for piece in node.inputs:
            size = piece.shape[axis]
            if not self._is_outside(entry, size):
                inside = self._within(entry, size)
                shifted = (*index[:axis], entry, *index[axis + 1 :])
                element = yield piece, shifted, self._both(guard, inside)
                result = self._choose(inside, element, result) if result else element
            entry -= size
        return result or self._constant(0, node.output.dtype)

    def look_up(
        self, node: Node, tensors: list[Value], index: Shape, guard: Scalar | None
    ) -> Generator[Request, Scalar, Shape]:
        """Where the map of a gather or scatter points, its index tensors read and checked."""
        entries = []
        for entry, size in zip(node.attrs["map"], node.inputs[0].shape, strict=True):
            name = sizes.as_symbol(entry) or ""
            if not (name.startswith("i") and name[1:].isdigit()):
                entries.append(self._at(entry, index))
                continue
            raw = yield tensors[int(name[1:])], index, guard
            checked = self.scalar("checked", dtypes.I64, raw, exprs=(size,), guard=guard, cost=4)
            known = (key for key, scalar in self.lookups.items() if scalar is checked)
            lookup = next(known, f"x{len(self.lookups)}")
            self.lookups[lookup], self.ranges[lookup] = checked, size
            entries.append(sizes.symbol(lookup))
        return tuple(entries)

    def _gather(self, node: Node, index: Shape, guard: Scalar | None) -> Steps:
        source = node.inputs[0]
        entries = yield from self.look_up(node, node.inputs[1:], index, guard)
        if not sizes.is_nonnegative(source.numel - 1):  # even the 0 of a bad index is outside
            guard = self._both(guard, self.scalar("within", BOOL, exprs=(0, source.numel)))
        return (yield source, entries, guard)


_RULES: dict[str, Callable[[Elements, Node, Shape, Scalar | None], Steps]] = {
    "place": Elements._place,
    "view": Elements._view,
    "reshape": Elements._reshape,
    "random": Elements._random,
    "pad": Elements._pad,
    "concat": Elements._concat,
    "gather": Elements._gather,
}


def flatten(index: Shape, strides: Shape, ranges: sizes.Ranges) -> Size:
    """The offset of `index`, with (x // n)*n + x % n put back together as x."""
    offset = sizes.dot(index, strides)
    while True:
        parts = sizes.coefficients(offset, ranges)
        for part, scale in parts.items():
            if (atom := sizes.as_atom(part)) and atom.fn == "%":
                x, n = atom.args
                quotient = sizes.floordiv(x, n, ranges)
                if quotient != 1 and parts.get(quotient) == scale * n:
                    offset += (x - quotient * n - part) * scale
                    break
        else:
            return offset
