"""Turns the body of a fusion into loop nests."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...dialects import ops, sizes
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Machine
from ...dialects.sizes import Shape, Size
from ...transforms.analysis import layout
from ...transforms.analysis.iteration_space import Bands, IterationSpace, Refusal
from .elements import Elements, flatten
from .nest import PART, Axis, Buffer, Nest, Reduction, Role, Scalar, Store


def build_nests(body: Graph, in_place: Sequence[int]) -> list[Nest]:
    """The nests that compute `body.outputs`, which share an iteration space.

    Only a concatenation of uneven pieces takes more than one. Their buffers are the body's
    arguments and then its results. An *anchor* is a node that is stored, or that reduces.
    """
    nodes = dict.fromkeys(value.node for value in body.outputs)
    if None in nodes or len(set(body.outputs)) < len(body.outputs):
        raise Diagnostic("a fusion must compute each result that it yields, once", body.loc)
    anchors = [n for n in body.nodes if n in nodes or isinstance(n, ops.Reduce | ops.Scatter)]
    first = anchors[0]
    try:
        if any(isinstance(node, ops.Scatter) or _is_uneven(node) for node in anchors):
            if len(anchors) > 1 or (isinstance(first, ops.Scatter) and first.base.node):
                raise Refusal("a scatter or an uneven concatenation has loops of its own")
            if isinstance(first, ops.Scatter):
                return [_NestBuilder(body, in_place, _scatter_axes(body, first)).scatter(first)]
            own = (IterationSpace.of(body, first, piece.shape) for piece in first.inputs)
            return [_refined(body, in_place, space, anchors, i) for i, space in enumerate(own)]
        shapes = {n: n.parts[0].shape if isinstance(n, ops.Concat) else None for n in anchors}
        spaces = [IterationSpace.of(body, node, shape) for node, shape in shapes.items()]
        spaces.sort(key=lambda space: space.rows is None)
        space = functools.reduce(lambda a, b: a.join(body, b), spaces)
        return [_refined(body, in_place, space, anchors, None)]
    except Refusal as refusal:
        raise Diagnostic(f"no schedule accepts this fusion: {refusal}", body.loc) from None


def _is_uneven(node: Node) -> bool:
    return isinstance(node, ops.Concat) and len({piece.shape for piece in node.parts}) > 1


def _in_reduced_band(extents: list[Size], bands: Bands | None) -> list[bool]:
    """Which of the loops `extents` lie in a reduced band."""
    if bands is None:
        return [False] * len(extents)
    pending, reduced = list(bands), []
    covered: Size = 1
    for extent in extents:
        reduced.append(pending[0][1])
        covered *= extent
        if covered == pending[0][0]:
            del pending[0]
            covered = 1
    return reduced


def _refined(
    body: Graph,
    in_place: Sequence[int],
    space: IterationSpace,
    anchors: list[Node],
    only: int | None,
) -> Nest:
    """Build the nest, splitting axes until no reshape needs to divide an index."""
    machine = body.target.machine
    extents = space.extents(body)
    in_row = _in_reduced_band(extents, space.rows)
    in_split = _in_reduced_band(extents, space.split.bands if space.split else None)
    loops: list[tuple[Size, Role]] = [
        (extent, "row" if row else "split" if split else "parallel")
        for extent, row, split in zip(extents, in_row, in_split, strict=True)
    ] or [(1, "parallel")]
    while True:
        axes = [Axis(f"v{i}", extent, role) for i, (extent, role) in enumerate(loops)]
        nest = _NestBuilder(body, in_place, axes).results(space, anchors, only)
        if (found := _divided_axis(nest, machine)) is None:
            break
        position, outer, inner = found
        loops[position : position + 1] = [(outer, loops[position][1]), (inner, loops[position][1])]
    if found := _pieced_axis(nest, machine):
        position, count, inner = found
        piece = Axis("piece", count, "parallel")
        axes[position : position + 1] = [piece, replace(axes[position], extent=inner)]
        builder = _NestBuilder(body, in_place, axes)
        for number in range(count):
            builder.unrolled[piece] = number
            nest = builder.results(space, anchors, only)
    return _finished(nest)


def _pieced_axis(nest: Nest, machine: Machine) -> tuple[int, int, int] | None:
    """An axis that the bounds of pads and concatenations cut into a few equal pieces.

    If each point computes all the pieces, no bound is left to test and they share their loads:
    `x + cat(x[32:], x[:32])` becomes 32 points that read two elements and write two.
    """
    if nest.reductions or nest.packs_bits:
        return None
    bounds = [scalar.exprs for scalar in nest.scalars() if scalar.kind == "within"]
    for position, axis in enumerate(nest.axes):
        found = [(entry - sizes.symbol(axis.name), size) for entry, size in bounds]
        cuts = [n for pair in found if all(type(n) is int for n in pair) for n in pair]
        if cuts and isinstance(axis.extent, int):
            inner = math.gcd(axis.extent, *cuts)  # type: ignore[arg-type]
            is_long = position < len(nest.axes) - 1 or inner >= 2 * machine.shortest_vector_loop
            if is_long and 1 < axis.extent // inner <= machine.most_unrolled_pieces:
                return position, axis.extent // inner, inner
    return None


def _divided_axis(nest: Nest, machine: Machine) -> tuple[int, Size, Size] | None:
    positions: dict[Size, int] = {sizes.symbol(axis.name): i for i, axis in enumerate(nest.axes)}
    indices = {axis.name for axis in nest.axes} | nest.lookups.keys()
    for expr in nest.expressions():
        for atom in sizes.atoms(expr):
            if atom.fn in ("//", "%") and (position := positions.get(atom.args[0])) is not None:
                inner = atom.args[1]
                outer = sizes.exact_div(nest.axes[position].extent, inner)
                is_even = not nest.packs_bits or sizes.exact_div(inner, 8) is not None
                is_long = position < len(nest.axes) - 1 or (
                    is_even and nest.estimate(inner) >= machine.shortest_vector_loop
                )
                if outer not in (None, 0, 1) and is_long and not sizes.symbols(inner) & indices:
                    return position, outer or 0, inner
    return None


def _scatter_axes(body: Graph, node: ops.Scatter) -> list[Axis]:
    """Along an axis that alone decides one entry of the map, writes cannot collide."""
    shape, order = layout.iteration(body, node)
    indices = sizes.dim_ranges(shape).keys()
    apart = {
        name
        for entry in node.map
        for name in indices
        if sizes.symbols(entry) & indices == {name} and sizes.slope(entry, name) not in (0, None)
    }
    axes = [
        Axis(f"v{axis}", shape[axis], "parallel" if f"d{axis}" in apart else "split")
        for axis in order
        if shape[axis] != 1
    ]
    return axes or [Axis("v0", 1, "parallel")]


class _NestBuilder:
    def __init__(self, body: Graph, in_place: Sequence[int], axes: list[Axis]) -> None:
        self.body, self.axes = body, axes
        self.ranges = {axis.name: axis.extent for axis in axes}
        self.buffers = {x: Buffer(f"in{i}", x.dtype, x.span) for i, x in enumerate(body.inputs)}
        for i, y in enumerate(body.outputs):
            self.buffers[y] = Buffer(f"out{i}", y.dtype, y.span, i in in_place)
        self.elements = Elements(self.buffers, self.ranges, self._reduced)
        self.reductions: dict[Node, Reduction] = {}
        self.stores: list[Store] = []
        self.unrolled: dict[Axis, int] = {}  # axes that are no loop, and where we are along them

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
                entries[own], covered = entries[own] + at * covered, covered * axis.extent
        return tuple(entries[axis] for axis in range(len(shape)))

    def _offset(self, value: Value, index: Shape) -> Size:
        return flatten(index, value.strides, self.elements.ranges)

    def _store(self, value: Value, index: Shape, element: Scalar, per_row: bool) -> None:
        self.stores.append(Store(self.buffers[value], self._offset(value, index), element, per_row))

    def results(self, space: IterationSpace, anchors: list[Node], only: int | None) -> Nest:
        """`only` is the one piece of an uneven concatenation that this nest writes."""
        for node in anchors:
            if isinstance(node, ops.Reduce):
                self._reduce(node)
            elif isinstance(node, ops.Concat):
                self._concat(node, space, only)
            elif isinstance(node, ops.PackBits):
                index = self._index(node, node.input.shape, False)
                self._store(node.output, index, self.elements.at(node.input, index), False)
                self.stores[-1].combine = "bit"
            else:
                per_row = node.output.numel != space.numel
                index = self._index(node, node.output.shape, per_row)
                self._store(node.output, index, self.elements.at(node.output, index), per_row)
        return self._nest(space.split.parts if space.split else 1)

    def _concat(self, node: ops.Concat, space: IterationSpace, only: int | None) -> None:
        per_row = node.parts[only or 0].numel != space.numel
        index = self._index(node, node.parts[only or 0].shape, per_row)
        shifted = list(index)
        for number, piece in enumerate(node.parts):
            if only in (None, number):
                self._store(node.output, tuple(shifted), self.elements.at(piece, index), per_row)
            shifted[node.axis] += piece.shape[node.axis]

    def _reduce(self, node: ops.Reduce) -> None:
        index = self._index(node, node.input.shape, False)
        reduction = Reduction(node.kind, self.elements.at(node.input, index))
        self.reductions[node] = reduction
        kept = tuple(0 if axis in node.axes else i for axis, i in enumerate(index))
        for value in node.outputs:
            if node.partial:
                if value not in self.buffers:
                    raise Refusal("every result of a partial reduction must be stored")
                offset = self._offset(value, (sizes.symbol(PART), *kept))
                reduction.partials.append((self.buffers[value], offset))
            elif value in self.buffers:
                self._store(value, kept, self._reduced(value, kept), True)

    def _reduced(self, value: Value, index: Shape) -> Scalar:
        node = value.node
        assert isinstance(node, ops.Reduce)
        if node.partial:
            raise Refusal("the producer's result is complete only when its kernel ends")
        own = self._index(node, value.shape, True)
        if index != own and not self._agree(index, own):
            raise Refusal("the consumer reads the producer's elements in another order")
        data = self.reductions[node], node.outputs.index(value)
        return self.elements.scalar("reduced", value.dtype, data=data, cost=0)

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
        return _finished(self._nest())


def _finished(nest: Nest) -> Nest:
    """Merge the axes that every expression treats as one, and say what each scalar depends on.

    A load or a store is named by its buffer, and any other scalar by what it computes. The first
    `exp` is "exp", and the next are "exp.1", "exp.2" and so on.
    """
    for position in reversed(range(len(nest.axes) - 1)):
        outer, inner = nest.axes[position : position + 2]
        contiguous = (_are_contiguous(expr, outer, inner) for expr in nest.expressions())
        if outer.role == inner.role and all(contiguous):
            _drop(nest, outer)
            merged = replace(inner, extent=outer.extent * inner.extent)
            nest.axes[position : position + 2] = [merged]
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
        if scalar.kind == "reduced":
            scalar.axes, scalar.stage = outside_row, scalar.data[0].input.stage + 1
    return nest


def _are_contiguous(expr: Size, outer: Axis, inner: Axis) -> bool:
    slow, fast = sizes.slope(expr, outer.name), sizes.slope(expr, inner.name)
    return slow is not None and fast is not None and slow == fast * inner.extent


def _drop(nest: Nest, axis: Axis) -> None:
    def without(expr: Size) -> Size:
        return expr - sizes.symbol(axis.name) * (sizes.slope(expr, axis.name) or 0)

    for scalar in nest.scalars():
        scalar.exprs = tuple(map(without, scalar.exprs))
    for store in nest.stores:
        store.offset = without(store.offset)
    for reduction in nest.reductions:
        reduction.partials = [(buffer, without(offset)) for buffer, offset in reduction.partials]
