"""Fills a nest whose axes are chosen with the stores and reductions of a fusion's body."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...dialects import ops, sizes
from ...dialects.dtypes import F64
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape, Size
from ...transforms.analysis import layout
from ...transforms.analysis.iteration_space import IterationSpace, Refusal
from .elements import Elements
from .nest import PART, Axis, Buffer, Nest, Reduction, Scalar, Store


class NestBuilder:
    def __init__(self, body: Graph, in_place: Sequence[int], axes: list[Axis]) -> None:
        self.body, self.axes = body, axes
        self.ranges = {axis.name: axis.extent for axis in axes}
        self.buffers = {x: Buffer(f"in{i}", x.dtype, x.span) for i, x in enumerate(body.inputs)}
        for i, y in enumerate(body.outputs):
            self.buffers[y] = Buffer(f"out{i}", y.dtype, y.span, i in in_place)
        self.elements = Elements(self.buffers, self.ranges, self._finished)
        self.reductions: dict[Node, Reduction] = {}
        self.stores: list[Store] = []
        self.unrolled: dict[Axis, int] = {}  # axes that are no loop, and where we are along them
        self.is_reversed = any(scan.reverse for scan in body.all(ops.Scan))  # the row's loop is

    def _nest(self, parts: Size = 1) -> Nest:
        inner = (value.numel for node in self.body.nodes for value in node.outputs)
        extremes = [*(buffer.span for buffer in self.buffers.values()), *inner]
        return Nest(
            [axis for axis in self.axes if axis not in self.unrolled],
            list(self.buffers.values()),
            self.stores,
            list(self.reductions.values()),
            self.elements.lookups,
            parts,
            self.body.hints,
            list(dict.fromkeys(extremes)),
        )

    def _index(self, node: Node, shape: Shape, per_row: bool) -> Shape:
        """The element of `shape` that the nest is at, visiting it in the order of `node`."""
        axes = [axis for axis in self.axes if not (per_row and axis.role == "row")]
        entries: dict[int, Size] = {}
        for own in reversed(layout.iteration(self.body, node)[1]):  # each takes some of the loops
            covered: Size = 1
            entries[own] = 0
            while axes and covered != shape[own]:
                axis = axes.pop()
                at = self.unrolled.get(axis, 0 if axis.extent == 1 else sizes.symbol(axis.name))
                if self.is_reversed and axis.role == "row":
                    at = axis.extent - 1 - at
                entries[own], covered = entries[own] + at * covered, covered * axis.extent
        return tuple(entries[axis] for axis in range(len(shape)))

    def _offset(self, value: Value, index: Shape) -> Size:
        return sizes.flatten(index, value.strides, self.elements.ranges)

    def _store(self, value: Value, index: Shape, element: Scalar, per_row: bool) -> None:
        self.stores.append(Store(self.buffers[value], self._offset(value, index), element, per_row))

    def results(self, space: IterationSpace, anchors: list[Node], start: Size = 0) -> Nest:
        for node in anchors:
            if isinstance(node, ops.Reduce):
                self._reduce(node)
            elif isinstance(node, ops.Scan) and node.output not in self.buffers:
                continue
            elif isinstance(node, ops.Concat):
                self._concat(node, space, start)
            elif isinstance(node, ops.PackBits):
                index = self._index(node, node.input.shape, False)
                self._store(node.output, index, self.elements.at(node.input, index), False)
                self.stores[-1].combine = "bit"
            else:
                per_row = node.output.numel != space.numel
                index = self._index(node, node.output.shape, per_row)
                self._store(node.output, index, self.elements.at(node.output, index), per_row)
        nest = self._nest(space.split.parts if space.split else 1)
        for node, reduction in self.reductions.items():
            if splits := IterationSpace.of(self.body, node).splits:
                (own,) = splits
                reduction.may_be_guest = own.may_be_guest
                if own != space.split:
                    nest.guests[reduction] = own.parts
        return nest

    def _concat(self, node: ops.Concat, space: IterationSpace, start: Size) -> None:
        per_row = node.parts[0].numel != space.numel
        index = self._index(node, node.parts[0].shape, per_row)
        shifted = list(index)
        shifted[node.axis] += start
        for piece in node.parts:
            self._store(node.output, tuple(shifted), self.elements.at(piece, index), per_row)
            shifted[node.axis] += piece.shape[node.axis]

    def _reduce(self, node: ops.Reduce) -> None:
        index = self._index(node, node.input.shape, False)
        reduction = Reduction(node.kind, self.elements.at(node.input, index), is_fixed=node.fixed)
        self.reductions[node] = reduction
        kept = tuple(0 if axis in node.axes else i for axis, i in enumerate(index))
        for value in node.outputs:
            if node.partial:
                if value not in self.buffers:
                    raise Refusal("every result of a partial reduction must be stored")
                offset = self._offset(value, (sizes.symbol(PART), *kept))
                reduction.partials.append((self.buffers[value], offset))
            elif value in self.buffers:
                self._store(value, kept, self._finished(value, kept), True)

    def _finished(self, value: Value, index: Shape) -> Scalar:
        node = value.node
        if isinstance(node, ops.Scan):
            return self._scanned(node, index)
        assert isinstance(node, ops.Reduce)
        if node.partial:
            raise Refusal("the producer's result is complete only when its kernel ends")
        own = self._index(node, value.shape, True)
        if index != own and not self._agree(index, own):
            raise Refusal("the consumer reads the producer's elements in another order")
        data = self.reductions[node], node.outputs.index(value)
        return self.elements.scalar("reduced", value.dtype, data=data, cost=0)

    def _scanned(self, node: ops.Scan, index: Shape) -> Scalar:
        own, dtype = self._index(node, node.input.shape, False), node.input.dtype
        if index != own and not self._agree(index, own):
            raise Refusal("the consumer reads the producer's elements in another order")
        total, x = F64 if dtype.is_float else dtype, self.elements.at(node.input, own)
        x = x if dtype is total else self.elements.scalar("cast", total, x)
        x = self.elements.scalar("scan", total, x, data=node.kind, cost=node.cost)
        return x if dtype is total else self.elements.scalar("cast", dtype, x)

    def _agree(self, left: Shape, right: Shape) -> bool:
        """The fuser's proof may be beyond the simplifier, so try the far end of each axis."""
        ends = {name: max(self.body.estimate(n) - 1, 0) for name, n in self.ranges.items()}
        points = [ends, *(dict.fromkeys(ends, 0) | {name: end} for name, end in ends.items())]
        return all(
            sizes.estimate(a - b, self.body.hints | point) == 0
            for point in points
            for a, b in zip(left, right, strict=True)
        )

    def scatter(self, node: ops.Scatter) -> Nest:
        source = node.source
        index = tuple(0 if n == 1 else sizes.symbol(f"v{a}") for a, n in enumerate(source.shape))
        target = self.elements.run(self.elements.look_up(node, index, None))
        self._store(node.output, target, self.elements.at(source, index), False)
        self.stores[0].combine = node.combine
        return finished(self._nest())


def finished(nest: Nest) -> Nest:
    """Merge the axes that every expression treats as one, and then annotate the nest."""
    for position in reversed(range(len(nest.axes) - 1)):
        outer, inner = nest.axes[position : position + 2]
        contiguous = (_are_contiguous(expr, outer, inner) for expr in nest.expressions())
        if outer.role == inner.role and not nest.keeps(inner) and all(contiguous):
            _drop(nest, outer)
            merged = replace(inner, extent=outer.extent * inner.extent)
            nest.axes[position : position + 2] = [merged]
    return annotated(nest)


def annotated(nest: Nest) -> Nest:
    """Say what each scalar depends on, and name it.

    A load or a store is named by its buffer, and any other scalar by what it computes. The first
    `exp` is "exp", and the next are "exp.1", "exp.2" and so on.
    """
    names = {axis.name for axis in nest.axes}
    outside_row = frozenset(axis.name for axis in nest.axes if axis.role != "row")
    counts: Counter[str] = Counter()

    def numbered(stem: str) -> str:
        counts[stem] += 1
        return stem if counts[stem] == 1 else f"{stem}.{counts[stem] - 1}"

    for store in nest.stores:
        store.name = numbered(store.buffer.name)
    for scalar in nest.scalars():
        stem = scalar.data if scalar.kind == "elementwise" else scalar.kind
        scalar.name = numbered(scalar.data.name if scalar.kind in ("load", "bit") else stem)
        own = sizes.symbols(*scalar.exprs) & names
        scalar.axes = own.union(*(need.axes for need in scalar.needs))
        scalar.stage = max((need.stage for need in scalar.needs), default=0)
        if scalar.kind == "scan":  # even of what is alike along the row
            scalar.axes = frozenset(names)
        if scalar.kind == "reduced":
            scalar.axes, scalar.stage = outside_row, scalar.data[0].input.stage + 1
    return nest


def _are_contiguous(expr: Size, outer: Axis, inner: Axis) -> bool:
    """Whether a step along `outer` is like running on along `inner`, as in `3*v0 + v1//2` of 6."""
    slow, fast = sizes.slope(expr, outer.name), sizes.slope(expr, inner.name)
    if slow is None or fast is not None:
        return slow is not None and fast is not None and slow == fast * inner.extent
    further = {inner.name: sizes.symbol(inner.name) + inner.extent}
    return sizes.substitute(expr, further) == sizes.substitute(expr, {}) + slow


def _drop(nest: Nest, axis: Axis) -> None:
    def without(expr: Size) -> Size:
        return expr - sizes.symbol(axis.name) * (sizes.slope(expr, axis.name) or 0)

    for scalar in nest.scalars():
        scalar.exprs = tuple(map(without, scalar.exprs))
    for store in nest.stores:
        store.offset = without(store.offset)
    for reduction in nest.reductions:
        reduction.partials = [(buffer, without(offset)) for buffer, offset in reduction.partials]
