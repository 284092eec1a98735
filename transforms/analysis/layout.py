"""Where the elements of a view lie in the memory of the tensor under it.

Take a row-major 8x3x4 tensor, permuted to 3x8x4 and reshaped to 3x32. Its second axis has no
single stride, but it is two *runs* of (extent, stride): (8, 12) and then (4, 1). Runs follow a
tensor through any permutation, broadcast and reshape, and most slices.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape, Size

Runs = tuple[tuple[Size, Size], ...]
Order = tuple[int, ...]  # axes, slowest first


def coalesce(runs: Iterable[tuple[Size, Size]]) -> Runs:
    merged: list[tuple[Size, Size]] = []
    for extent, stride in runs:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)


class Layout(NamedTuple):
    axes: tuple[Runs, ...]
    offset: Size = 0

    @staticmethod
    def of(value: Value) -> "Layout":
        pairs = zip(value.shape, value.strides, strict=True)
        return Layout(tuple(() if pair[0] == 1 else (pair,) for pair in pairs))

    def through(self, view: Node) -> "Layout | None":
        """The layout of a view or reshape of this tensor, unless runs cannot express it."""
        if isinstance(view, ops.View):
            return self.view(view.map, view.output.shape)
        return self.reshape(view.output.shape)

    def view(self, index: Sequence[Size], shape: Shape) -> "Layout | None":
        names = {d: axis for axis, d in enumerate(sizes.dims(len(shape)))}
        strides: list[Size] = [0] * len(shape)
        whole: dict[int, Runs] = {}
        offset = self.offset
        for entry, runs in zip(index, self.axes, strict=True):
            if entry == 0 or all(stride == 0 for _, stride in runs):
                continue
            if len(runs) > 1:
                axis = names.get(entry, -1)
                if axis < 0 or axis in whole or shape[axis] != sizes.product(n for n, _ in runs):
                    return None
                whole[axis] = runs
                continue
            is_plain = entry in names
            parts = {entry: 1} if is_plain else sizes.coefficients(entry, sizes.dim_ranges(shape))
            for part, coefficient in parts.items():
                if part == 1:
                    offset += coefficient * runs[0][1]
                elif part in names:
                    strides[names[part]] += coefficient * runs[0][1]
                else:
                    return None
        if any(strides[axis] != 0 for axis in whole):
            return None
        single = [() if n == 1 else ((n, s),) for n, s in zip(shape, strides, strict=True)]
        return Layout(tuple(whole.get(axis, runs) for axis, runs in enumerate(single)), offset)

    def reshape(self, shape: Shape) -> "Layout | None":
        pending = list(self.flat(range(len(self.axes))))
        axes: list[Runs] = []
        for size in reversed(shape):
            taken: list[tuple[Size, Size]] = []
            while size != 1:
                if not pending:
                    return None
                extent, stride = pending.pop()
                if (rest := sizes.exact_div(size, extent)) is not None and size != 0:
                    taken.append((extent, stride))
                    size = rest
                elif (rest := sizes.exact_div(extent, size)) is not None:
                    taken.append((size, stride))
                    pending.append((rest, stride * size))
                    size = 1
                else:
                    return None
            axes.append(tuple(reversed(taken)))
        return Layout(tuple(reversed(axes)), self.offset)

    def flat(self, order: Iterable[int]) -> Runs:
        """The runs that one meets in visiting all elements with the axes nested in `order`."""
        return coalesce(run for axis in order for run in self.axes[axis])

    def matches(self, value: Value) -> bool:
        """Whether the strides of `value` describe this layout."""
        return self.axes == Layout.of(value).axes

    @property
    def contiguous_axes(self) -> tuple[bool, ...]:
        """For each axis, whether neighbours along it are neighbours in memory."""
        return tuple(bool(runs) and runs[-1][1] == 1 for runs in self.axes)

    @property
    def distinct(self) -> Size:
        """How many different elements it reaches, if it does not overlap itself."""
        return sizes.product(n for runs in self.axes for n, stride in runs if stride != 0)


def order_of(graph: Graph, strides: Shape, shape: Shape) -> Order:
    """Axes by falling stride. An axis that does not move in memory stays where it is."""
    steps = [abs(graph.estimate(s)) if n != 1 else 0 for s, n in zip(strides, shape, strict=True)]
    moving = iter(sorted((a for a, step in enumerate(steps) if step), key=lambda a: -steps[a]))
    return tuple(next(moving) if step else axis for axis, step in enumerate(steps))


def is_dense(graph: Graph, value: Value) -> bool:
    """Whether its elements fill their span exactly once."""
    runs = Layout.of(value).flat(order_of(graph, value.strides, value.shape))
    return runs in ((), ((value.numel, 1),))


def under_views(value: Value) -> tuple[Value, Layout | None]:
    """The tensor under a chain of views, and where `value` lies in it."""
    chain = []
    while value.node and value.node.role == "view":
        chain.append(value.node)
        value = value.node.inputs[0]
    layout: Layout | None = Layout.of(value)
    for view in reversed(chain):
        layout = layout and layout.through(view)
    return value, layout


def fastest_axis(graph: Graph, value: Value) -> int:
    """The axis along which its elements lie closest, in the tensor under its views."""
    _, where = under_views(value)
    axes = enumerate(where.axes if where else ())
    steps = {axis: abs(graph.estimate(runs[-1][1])) for axis, runs in axes if runs}
    moving = [axis for axis in reversed(steps) if steps[axis]]
    return min(moving, key=steps.__getitem__, default=value.rank - 1)


def iteration(graph: Graph, node: Node) -> tuple[Shape, Order]:
    """The elements that a node visits, and how it nests their axes."""
    if isinstance(node, ops.HasLoopOrder):
        shape = node.iterated.shape
        if node.order or node.role == "root":
            return shape, node.order or tuple(range(len(shape)))
    return node.output.shape, order_of(graph, node.output.strides, node.output.shape)
