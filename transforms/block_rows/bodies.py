"""Builds the function that a loop calls for each block.

It takes the block's number and its length, the other sizes, what it reads, and its results. It is
given all rows of what it reads, and only the block's of a result that has rows. In a block, the
first axis of the rows has all of them, and any further one has size 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...dialects import dtypes, ops, sizes
from ...dialects.builder import Builder
from ...dialects.dtypes import DType
from ...dialects.function_attributes import BLOCK, BLOCK_ROWS
from ...dialects.graph import Graph, Node, Value
from ...dialects.schema import Number
from ...dialects.sizes import Shape, Size
from ..plan_products import why_library
from .chains import Chain, Loop
from .rows import Rows, Step, is_looked_up


class Result(NamedTuple):
    """What the loop gives for an `exit`. If that has no rows, it starts out full of `initial`."""

    exit: Value
    value: Value
    rows: Rows | None
    initial: Number = 0


def merged(shape: Shape, rows: Rows, count: Size) -> Shape:
    """With `count` rows along their first axis."""
    extents = dict.fromkeys(rows.axes, 1) | {rows.axes[0]: count}
    return tuple(extents.get(axis, size) for axis, size in enumerate(shape))


class Body:
    def __init__(self, chain: Chain, loop: Loop, block_rows: int, name: str) -> None:
        outer = chain.graph
        self.rows = chain.rows
        is_even = sizes.exact_div(chain.rows, block_rows) is not None
        self.count: Size = block_rows if is_even else BLOCK_ROWS
        self.start = (BLOCK - 1) * block_rows
        shared = ("target", "vector_bits", "threads", "deterministic", "budget_hints")
        attrs = {key: data for key, data in outer.attrs.items() if key in shared}
        self.graph = graph = Graph(name, attrs=attrs, loc=chain.product.loc)
        blocks = -(-outer.estimate(chain.rows) // block_rows)
        graph.hints = outer.hints | {str(BLOCK): blocks, str(BLOCK_ROWS): block_rows}
        graph.branch, graph.rows, graph.block_rows = True, chain.rows, block_rows
        self.b = Builder(graph)
        self.given: dict[Value, Value] = {}  # the argument for each outer value
        self.blocks: dict[tuple[Value, Rows | None], Value] = {}
        self.results: list[Result] = []
        self.destinations: list[Value] = []
        self.stores: list[Node] = []
        own, exits = set(loop.own), set(loop.exits)
        for step in loop.steps:
            self.b.loc = step.node.loc
            self.b.marks = {"may_fail": None} if step.node.may_fail and step in own else {}
            self._emit(step, step in exits)
        graph.nodes += self.stores  # last, since nothing that may fail can move past one
        tensors = [*self.given.values(), *self.destinations]
        used = sizes.symbols(*(size for x in tensors for size in x.type_sizes))
        used = used.union(*(node.symbols for node in graph.nodes)) - {str(BLOCK), str(BLOCK_ROWS)}
        self.sizes = [sizes.symbol(symbol) for symbol in sorted(used)]
        numbers = (Value((), dtypes.OBJECT, expr=n) for n in (BLOCK, BLOCK_ROWS, *self.sizes))
        graph.inputs = [*numbers, *tensors]
        graph.prune()

    def _emit(self, step: Step, is_exit: bool) -> None:
        node, rows = step.node, step.result
        pairs = zip(node.inputs, step.operands, strict=True)
        operands = [self._block(value, own) for value, own in pairs]
        if rows is None:
            self._accumulate(step, operands)
            return
        for old, new in zip(node.outputs, self._computed(step, rows, operands), strict=True):
            self.blocks[old, rows] = new
            if is_exit:
                whole = Value(merged(old.shape, rows, self.rows), old.dtype)
                self._store(self._destination(Result(old, whole, rows)), new)

    def _whole(self, value: Value) -> Value:
        """What takes no memory is repeated here, so that it need not be stored for the call."""
        path = []
        while value.node and (value.node.role == "view" or isinstance(value.node, ops.UnpackBits)):
            path.append(value.node)
            value = value.node.inputs[0]
        if isinstance(value.node, ops.Constant | ops.Iota):
            (x,) = self.b.copy(value.node, [])
        else:
            is_held = value.node is None or value.node.role in ("memory", "host")
            x = self.given.setdefault(
                value, value.like() if is_held else Value(value.shape, value.dtype)
            )
        for node in reversed(path):
            (x,) = self.b.copy(node, [x])
        return x

    def _block(self, value: Value, rows: Rows | None) -> Value:
        if (value, rows) in self.blocks:
            return self.blocks[value, rows]
        if rows is None:
            return self._whole(value)
        shape, index = merged(value.shape, rows, self.count), list(sizes.dims(value.rank))
        row = self.start + index[rows.axes[0]]
        if rows.only:  # the nearest row stands in for one that is left out
            triples = zip(self._index(row, rows.only.shape), *rows.only[1:], strict=True)
            inside = [sizes.minimum(sizes.maximum(i - start, 0), n - 1) for i, start, n in triples]
            row = sizes.dot(inside, sizes.row_major(rows.only.lengths))
        for axis, entry in zip(rows.axes, self._index(row, rows.of(value)), strict=True):
            index[axis] = entry
        return self.b.view(self._whole(value), shape, index)

    def _index(self, row: Size, shape: Shape) -> Shape:
        return sizes.unflatten(row, shape, {})

    def _masked(self, x: Value, rows: Rows, other: Number) -> Value:
        """With `other` in the rows that a slice leaves out."""
        if rows.only is None:
            return x
        b, row = self.b, self.start + sizes.dims(x.rank)[rows.axes[0]]
        shape = merged((1,) * x.rank, rows, self.count)
        inside = b.constant(True, shape, dtypes.BOOL)
        for i, start, length in zip(self._index(row, rows.only.shape), *rows.only[1:], strict=True):
            is_within = _is_below(b, b.iota(i - start, shape), b.iota(length, shape))
            inside = b.elementwise("and", inside, is_within)
        return b.elementwise("where", b.broadcast(inside, x.shape), x, other)

    def _computed(self, step: Step, rows: Rows, operands: list[Value]) -> Sequence[Value]:
        b, node, first = self.b, step.node, step.operands[0]
        shape = merged(node.output.shape, rows, self.count)
        match node:
            case ops.Reshape():
                return [b.reshape(operands[0], shape)]
            case ops.View():
                return [b.view(operands[0], shape, self._map(node, first, rows))]
            case ops.Pad():
                assert first is not None
                x = operands[0] if rows.only else self._masked(operands[0], first, node.value)
                return [b.pad(x, shape, self._map(node, first, rows), node.value)]
            case ops.Gather():
                return [_gather(b, operands[0], operands[1:], self._map(node, first, rows))]
            case ops.Scatter():
                base, source, *indices = operands
                if step.operands[1] is None:
                    source = b.elementwise("where", self._localise(node, rows, indices), source, 0)
                index = self._map(node, rows, step.operands[1])
                return [b.scatter(base, source, indices, index, node.combine)]
        results = [Value(merged(x.shape, rows, self.count), x.dtype) for x in node.outputs]
        return self._like(node, operands, results)

    def _map(self, node: ops.Indexed, operand: Rows | None, space: Rows | None) -> Shape:
        """The blocks of both sides have the same rows, whatever shift lies between the tensors."""
        if not (operand and space):
            return node.map
        row = sizes.symbol(f"d{space.axes[0]}")
        index = [sizes.substitute(entry, {str(row): self.start + row}) for entry in node.map]
        for axis in operand.axes:
            index[axis] = row if axis == operand.axes[0] else 0
        return tuple(index)

    def _like(self, node: Node, operands: list[Value], results: list[Value]) -> list[Value]:
        own = {key: data for key, data in node.attrs.items() if key not in Node.attributes}
        return self.b.add(node.of(operands, results, own))

    def _localise(self, node: ops.Indexed, rows: Rows, indices: list[Value]) -> Value:
        """Make the index of the row one within the block. Gives where the block has that row."""
        assert is_looked_up(node, rows)
        b, which = self.b, int(str(node.map[rows.axes[0]])[1:])
        every, shape = b.iota(sizes.symbol("d0"), (self.rows,)), indices[which].shape
        checked = b.gather(every, [indices[which]], [sizes.symbol("i0")])
        row = b.elementwise("sub", checked, b.iota(self.start, shape))
        is_here = _is_below(b, row, b.iota(self.count, shape))
        indices[which] = b.elementwise("where", is_here, row, 0)
        return is_here

    def _accumulate(self, step: Step, operands: list[Value]) -> None:
        b, node, rows = self.b, step.node, step.operands[0]
        assert rows is not None
        dtype, shape = node.output.dtype, node.output.shape
        match node:
            case ops.Gather():
                source, *indices = operands
                is_here = self._localise(node, rows, indices)
                total = self._destination(Result(node.output, Value(shape, dtype), None))
                found = b.gather(source, indices, node.map)
                self._store(total, b.elementwise("where", is_here, found, total))
            case ops.Contract():
                pairs = zip(operands, filter(None, step.operands), strict=True)
                factors = [self._masked(x, own, 0) for x, own in pairs]
                wide = node.accumulator
                total = self._destination(Result(node.output, Value(shape, wide), None))
                if why_library(self.graph, node) and dtype is not wide:  # which it would not widen
                    part = b.cast(self._like(node, factors, [Value(shape, dtype)])[0], wide)
                    self._store(total, b.elementwise("add", total, part))
                else:
                    product = ops.Contract([*factors, total], [total.like()], alpha=node.alpha)
                    self._store(total, b.add(product)[0])
            case ops.Reduce():
                nothing = _identity(node.kind, dtype)
                parts = b.reduce(node.kind, self._masked(operands[0], rows, nothing), node.axes)
                starts = zip(node.outputs, (nothing, 0), strict=False)
                totals = [
                    self._destination(Result(x, Value(shape, dtype), None, n)) for x, n in starts
                ]
                for total, x in zip(totals, _combined(b, node.kind, totals, parts), strict=True):
                    self._store(total, x)

    def _destination(self, result: Result) -> Value:
        whole = result.value
        shape = merged(whole.shape, result.rows, self.count) if result.rows else whole.shape
        self.results.append(result)
        self.destinations.append(Value(shape, whole.dtype, whole.strides))
        return self.destinations[-1]

    def _store(self, destination: Value, value: Value) -> None:
        self.stores.append(ops.Store([destination, value], [], self.b.loc))


def _gather(b: Builder, x: Value, indices: list[Value], index: Shape) -> Value:
    """Picking one element of each row becomes a reduction, which joins the sweeps over that row.

    As a kernel of its own it would keep the block alive, where its gradient could overwrite it.
    """
    pick, shape = sizes.symbol("i0"), indices[0].shape
    axis = index.index(pick) if pick in index else -1
    is_plain = axis >= 0 and all(
        (entry, size) in ((d, own), (0, 1)) and size == own
        for a, (entry, d, size, own) in enumerate(
            zip(index, sizes.dims(x.rank), shape, x.shape, strict=False)
        )
        if a != axis
    )
    if not (is_plain and len(shape) == x.rank and shape[axis] == 1 and len(indices) == 1):
        return b.gather(x, indices, index)
    every = b.iota(sizes.symbol("d0"), (x.shape[axis],), dtypes.I32)
    wanted = b.broadcast(b.gather(every, indices, [pick]), x.shape)
    is_wanted = b.elementwise("eq", b.iota(sizes.dims(x.rank)[axis], x.shape, dtypes.I32), wanted)
    return b.reduce("max", b.elementwise("where", is_wanted, x, _identity("max", x.dtype)), [axis])[
        0
    ]


def _is_below(b: Builder, x: Value, limit: Value) -> Value:
    return b.elementwise("and", b.elementwise("ge", x, 0), b.elementwise("lt", x, limit))


def _identity(kind: str, dtype: DType) -> Number:
    if kind == "sum":
        return 0
    if dtype.is_float:
        return math.inf if kind == "min" else -math.inf
    return dtype.highest if kind == "min" else dtype.lowest


def _combined(b: Builder, kind: str, totals: list[Value], parts: list[Value]) -> list[Value]:
    fn = {"sum": "add", "min": "minimum"}.get(kind, "maximum")
    first = b.elementwise(fn, totals[0], parts[0])
    if kind != "softmax":
        return [first]

    def rescaled(peak: Value, total: Value) -> Value:
        scaled = b.elementwise(
            "mul", total, b.elementwise("exp", b.elementwise("sub", peak, first))
        )
        return b.elementwise("where", b.elementwise("eq", peak, -math.inf), 0, scaled)

    return [first, b.elementwise("add", rescaled(*totals), rescaled(*parts))]
