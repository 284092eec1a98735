"""Turns the body of a fusion into a loop nest."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from ...dialects import ops, sizes
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node
from ...dialects.machines import Machine
from ...dialects.sizes import Size
from ...transforms.analysis import layout
from ...transforms.analysis.iteration_space import Bands, IterationSpace, Refusal
from . import attention, convolutions, products
from .builder import NestBuilder, finished
from .nest import FILTER_AXES, POSITIONS, Axis, Nest, Role


def build_nest(body: Graph, in_place: Sequence[int], start: Size = 0) -> Nest:
    """The nest that computes `body.outputs`, which share an iteration space.

    Its buffers are the body's arguments and then its results. An *anchor* is a node that is stored,
    reduces or multiplies. A concatenation writes its pieces from `start` on.
    """
    nodes = dict.fromkeys(value.node for value in body.outputs)
    if None in nodes or len(set(body.outputs)) < len(body.outputs):
        raise Diagnostic("a fusion must compute each result that it yields, once", body.loc)
    _check_size_names(body)
    looping = ops.Reduce, ops.Scan, ops.Scatter, ops.Bilinear
    anchors = [node for node in body.nodes if node in nodes or isinstance(node, looping)]
    first = anchors[0]
    try:
        if body.target.is_gpu and body.all(ops.Scan):
            raise Refusal("'melt.scan' needs a CPU target")
        if body.target.is_gpu and any(
            x.combine not in ("set", "add") for x in body.all(ops.Scatter)
        ):
            raise Refusal("a GPU's scatter only sets and adds")
        if found := body.all(ops.Attention):
            return attention.build_nest(body, in_place, found[0])
        if any(isinstance(node, ops.Scatter) or is_uneven(node) for node in anchors):
            if len(anchors) > 1 or not isinstance(first, ops.Scatter) or first.base.node:
                raise Refusal("a scatter or an uneven concatenation has loops of its own")
            return NestBuilder(body, in_place, _scatter_axes(body, first)).scatter(first)
        shapes = {n: n.parts[0].shape if isinstance(n, ops.Concat) else None for n in anchors}
        spaces = [IterationSpace.of(body, node, shape) for node, shape in shapes.items()]
        spaces.sort(key=lambda space: space.rows is None)
        space = functools.reduce(lambda a, b: a.join(body, b), spaces)
        if body.all(ops.Windowed):
            return convolutions.build_nest(body, in_place, space, anchors)
        if space.product:
            return products.build_nest(body, in_place, space, anchors)
        return _refined(body, in_place, space, anchors, start)
    except Refusal as refusal:
        raise Diagnostic(f"no schedule accepts this fusion: {refusal}", body.loc) from None


def _check_size_names(body: Graph) -> None:
    """Only IR that is written by hand can have a size that would be mistaken for an index."""
    taken = r"[vx]\d+|part|piece"
    if any(isinstance(node, ops.Bilinear | ops.Attention) for node in body.nodes):
        taken = "|".join([taken, r"[mnkp]|b\d+", *POSITIONS, *FILTER_AXES])
    given = sizes.symbols(*(size for x in body.inputs for size in x.type_sizes))
    for name in sorted(given.union(*(node.symbols for node in body.nodes))):
        if re.fullmatch(taken, name):
            raise Diagnostic(f"the size '{name}' has the name of a kernel's loop", body.loc)


def is_uneven(node: Node | None) -> bool:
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
    start: Size,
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
        nest = NestBuilder(body, in_place, axes).results(space, anchors, start)
        if (found := _divided_axis(nest, machine)) is None:
            break
        position, outer, inner = found
        loops[position : position + 1] = [(outer, loops[position][1]), (inner, loops[position][1])]
    piece = None
    if found := _pieced_axis(nest, machine):
        position, count, inner = found
        piece = Axis("piece", count, "parallel")
        axes[position : position + 1] = [piece, replace(axes[position], extent=inner)]
    elif turns := _turns(nest, machine):
        count, piece = turns, Axis("piece", turns, "parallel")
        axes[-1:] = [replace(axes[-1], extent=axes[-1].extent // count), piece]
    if piece:
        builder = NestBuilder(body, in_place, axes)
        for number in range(count):
            builder.unrolled[piece] = number
            nest = builder.results(space, anchors, start)
    return finished(nest)


def _pieced_axis(nest: Nest, machine: Machine) -> tuple[int, int, int] | None:
    """An axis that the bounds of pads and concatenations cut into a few equal pieces.

    If each point computes all the pieces, no bound is left to test and they share their loads:
    `x + cat(x[32:], x[:32])` becomes 32 points that read two elements and write two.
    """
    if nest.reductions or nest.scans or nest.packs_bits:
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


def _turns(nest: Nest, machine: Machine) -> int | None:
    """How many pieces take turns along the last axis, as two do in `stack([a, b], -1).flatten()`.

    Likewise, each point then computes them all.
    """
    last = nest.axes[-1]
    if nest.reductions or nest.scans or nest.packs_bits:
        return None
    for scalar in nest.scalars():
        for atom in sizes.atoms(scalar.exprs[0]) if scalar.kind == "within" else ():
            count = (
                atom.args[1] if atom.fn == "%" and atom.args[0] == sizes.symbol(last.name) else 0
            )
            is_few = isinstance(count, int) and 1 < count <= machine.most_unrolled_pieces
            if is_few and isinstance(count, int) and sizes.exact_div(last.extent, count):
                return count
    return None


def _divided_axis(nest: Nest, machine: Machine) -> tuple[int, Size, Size] | None:
    positions: dict[Size, int] = {sizes.symbol(axis.name): i for i, axis in enumerate(nest.axes)}
    indices = {axis.name for axis in nest.axes} | nest.lookups.keys()
    for expr in nest.expressions():
        for atom in sizes.atoms(expr):
            if atom.fn in ("//", "%") and (position := positions.get(atom.args[0])) is not None:
                if nest.keeps(nest.axes[position]):
                    continue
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
