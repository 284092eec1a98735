"""Says how one element of a tensor inside a fusion is computed: views become index arithmetic."""

from collections.abc import Callable, Generator
from typing import Any

from ...dialects import dtypes, ops, sizes
from ...dialects.dtypes import BOOL, DType
from ...dialects.graph import Value
from ...dialects.sizes import Shape, Size
from ...transforms.analysis.iteration_space import Refusal
from .nest import Buffer, Scalar, ScalarKind

Request = tuple[Value, Shape, Scalar | None]  # a tensor, an index into it, and a guard
Steps = Generator[Request, Scalar, Scalar]


class Elements:
    """Each rule is a generator that yields the elements it needs, so depth costs no stack."""

    def __init__(
        self,
        buffers: dict[Value, Buffer],
        ranges: dict[str, Size],
        finished: Callable[[Value, Shape], Scalar],
    ) -> None:
        """`finished` gives an element of a reduction or a product, which has loops of its own."""
        self.buffers, self.ranges, self.finished = buffers, dict(ranges), finished
        self.lookups: dict[str, Scalar] = {}
        self.bound: dict[Value, Value | Scalar] = {}  # what the arguments of an inner block are
        self._scalars: dict[tuple[Any, ...], Scalar] = {}
        self._known: dict[Request, Scalar] = {}

    def at(self, value: Value, index: Shape) -> Scalar:
        element: Scalar = self.run(self._element(value, index, None))
        return element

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
        kind: ScalarKind,
        dtype: DType,
        *args: Scalar,
        exprs: tuple[Size, ...] = (),
        data: Any = None,
        guard: Scalar | None = None,
        cost: int = 1,
    ) -> Scalar:
        key = (kind, dtype, args, exprs, repr(data) if kind == "constant" else data, guard)
        if key not in self._scalars:
            names = sorted(sizes.symbols(*exprs) & self.lookups.keys())
            needs = (*args, *([guard] if guard else []), *(self.lookups[name] for name in names))
            self._scalars[key] = Scalar(kind, dtype, args, exprs, data, guard, cost, needs)
        return self._scalars[key]

    def _element(self, value: Value, index: Shape, guard: Scalar | None) -> Steps:
        node, dtype = value.node, value.dtype
        match node:
            case None if value in self.bound:
                bound = self.bound[value]
                return bound if isinstance(bound, Scalar) else (yield bound, index, guard)
            case None:
                offset = sizes.flatten(index, value.strides, self.ranges)
                buffer = self.buffers[value]
                return self.scalar("load", dtype, exprs=(offset,), data=buffer, guard=guard)
            case ops.Reduce() | ops.Scan() | ops.Bilinear():
                return self.finished(value, index)
            case ops.Constant():
                return self._constant(node.value, dtype)
            case ops.Iota():
                expr = self._at(node.expr, index)
                return self.scalar("index", dtype, exprs=(expr,), cost=node.cost)
            case ops.UnpackBits():
                if node.input.node:
                    raise Refusal("packed bits must come from memory")
                buffer = self.buffers[node.input]
                return self.scalar("bit", dtype, exprs=index, data=buffer, guard=guard)
            case ops.PackBits():
                raise Refusal("the producer's result is complete only when its kernel ends")
            case ops.Cast() | ops.Bitcast():
                kind: ScalarKind = "cast" if isinstance(node, ops.Cast) else "bitcast"
                return self.scalar(kind, dtype, (yield node.input, index, guard), cost=node.cost)
            case ops.Place():
                return (yield node.input, index, guard)
            case ops.View():
                return (yield node.input, tuple(self._at(e, index) for e in node.map), guard)
            case ops.Reshape():
                inner = sizes.unflatten(self._flat(value, index), node.input.shape, self.ranges)
                return (yield node.input, inner, guard)
            case ops.Random():
                seed, where = (yield node.seed, (), None), (self._flat(value, index), node.stream)
                return self.scalar("random", dtype, seed, exprs=where, cost=node.cost)
            case ops.Philox():
                state = []
                for field in range(5):
                    state.append((yield node.state, (field,), None))
                exprs = (self._at(node.position, index),)
                return self.scalar("philox", dtype, *state, exprs=exprs, cost=node.cost)
            case ops.Elementwise():
                return (yield from self._elementwise(node, index, guard))
            case ops.Pad():
                return (yield from self._pad(node, index, guard))
            case ops.Concat():
                return (yield from self._concat(node, index, guard))
            case ops.Gather():
                return (yield from self._gather(node, index, guard))
        raise Refusal(f"'melt.{node.op}' cannot be computed an element at a time")

    def _flat(self, value: Value, index: Shape) -> Size:
        return sizes.flatten(index, sizes.row_major(value.shape), self.ranges)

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
        if condition is None:
            return a
        return self.scalar("elementwise", a.dtype, condition, a, b, data="where")

    def _elementwise(self, node: ops.Elementwise, index: Shape, guard: Scalar | None) -> Steps:
        dtype, args = node.output.dtype, []
        for operand in node.arguments:
            args.append((yield operand, index, guard))
        may_run_on = node.fn == "recurrence"  # for as many steps as it is told
        guard = guard if may_run_on or dtype.kind in node.function.raises_on else None
        return self.scalar("elementwise", dtype, *args, data=node.fn, guard=guard, cost=node.cost)

    def _pad(self, node: ops.Pad, index: Shape, guard: Scalar | None) -> Steps:
        source, inside = node.input, None
        entries = tuple(self._at(entry, index) for entry in node.map)
        fill = self._constant(node.value, source.dtype)
        for entry, size in zip(entries, source.shape, strict=True):
            if self._is_outside(entry, size):
                return fill
            inside = self._both(inside, self._within(entry, size))
        element = yield source, entries, self._both(guard, inside)
        return self._choose(inside, element, fill)

    def _concat(self, node: ops.Concat, index: Shape, guard: Scalar | None) -> Steps:
        axis, result = node.axis, None
        entry = index[axis]
        for piece in node.parts:
            size = piece.shape[axis]
            if not self._is_outside(entry, size):
                inside = self._within(entry, size)
                shifted = (*index[:axis], entry, *index[axis + 1 :])
                element = yield piece, shifted, self._both(guard, inside)
                result = self._choose(inside, element, result) if result else element
            entry -= size
        return result or self._constant(0, node.output.dtype)

    def look_up(
        self, node: ops.Gather | ops.Scatter, index: Shape, guard: Scalar | None
    ) -> Generator[Request, Scalar, Shape]:
        """Where the map of a gather or scatter points, its index tensors read and checked."""
        entries = []
        for entry, size in zip(node.map, node.inputs[0].shape, strict=True):
            name = sizes.as_symbol(entry) or ""
            if not (name.startswith("i") and name[1:].isdigit()):
                entries.append(self._at(entry, index))
                continue
            raw = yield node.indices[int(name[1:])], index, guard
            checked = self.scalar("checked", dtypes.I64, raw, exprs=(size,), guard=guard, cost=4)
            known = (key for key, scalar in self.lookups.items() if scalar is checked)
            lookup = next(known, f"x{len(self.lookups)}")
            self.lookups[lookup], self.ranges[lookup] = checked, size
            entries.append(sizes.symbol(lookup))
        return tuple(entries)

    def _gather(self, node: ops.Gather, index: Shape, guard: Scalar | None) -> Steps:
        source = node.source
        entries = yield from self.look_up(node, index, guard)
        if not sizes.is_nonnegative(source.numel - 1):  # even the 0 of a bad index is outside
            guard = self._both(guard, self.scalar("within", BOOL, exprs=(0, source.numel)))
        return (yield source, entries, guard)
