"""On a GPU, the product of a few rows with quantised weights, as sums along the weights' rows.

    y = x @ (w.to(bf16) * scale).T        ->        y[m, n] = sum(x[m, :] * w[n, :] * scale[n])

Such a product waits for its weights. The library would need them dequantised in memory. The sums
read each packed byte once, for all rows, in one kernel with the dequantisation and what follows.

Where an element packs P weights, the inner axis is cut into P *parts*, each with one weight of each
element. Then no thread has to choose between nibbles by its position, and loads stay vectors.
"""

import functools
from collections.abc import Iterator

from ..dialects import dtypes, ops, sizes
from ..dialects.builder import Builder, constant_of
from ..dialects.graph import Graph, Value
from ..dialects.machines import Gpu
from ..dialects.sizes import Shape, Size
from .analysis import ordering

_MOST_STEPS = 64  # of a dequantisation
_MOST_PARTS = 8  # as an i32 has weights of 4 bits


class _Uneven(Exception):
    """A part would have weights from several pieces of a concatenation."""


def _operands(value: Value) -> list[Value]:
    """Those of a step of the dequantisation; none if the value is to be read as it is."""
    node = value.node
    if node is None or node.may_fail:
        return []
    is_step = node.traits.is_pointwise or node.role == "view" or isinstance(node, ops.Concat)
    return node.inputs if is_step else []


def _sources(weights: Value) -> list[Value]:
    steps = ordering.reachable([weights], _operands)
    leaves = (
        x for x in steps if not _operands(x) and not isinstance(x.node, ops.Constant | ops.Iota)
    )
    return list(leaves) if len(steps) <= _MOST_STEPS else [weights]


def suits(graph: Graph, node: ops.Contract) -> bool:
    """Whether it has few rows, and weights that take at most two thirds of their bytes."""
    machine, (rows, inner, _) = graph.target.machine, node.extents
    if not isinstance(machine, Gpu) or node.batch or not node.lhs.dtype.is_float:
        return False
    if not (isinstance(rows, int) and rows <= machine.most_decoded_rows and isinstance(inner, int)):
        return False
    sources = _sources(node.rhs)
    is_quantised = any(x.dtype.is_integer for x in sources)
    return is_quantised and 3 * sum(map(graph.bytes, sources)) <= 2 * graph.bytes(node.rhs)


def sums(b: Builder, node: ops.Contract) -> Value:
    """`lhs @ rhs`, in the type that it is summed in."""
    rows, _, columns = node.extents
    assert isinstance(rows, int)
    positions, parts = _parts(b, node.rhs)
    shape, total = parts[0].shape, node.accumulator
    parts = [b.cast(part, total) for part in parts]
    factors = [_factor(b, node.lhs, position, shape[1]) for position in positions]
    found = []
    for row in range(rows):
        terms = [b.cast(b.view(x, shape, (row, sizes.dims(2)[1])), total) for x in factors]
        added = b.elementwise("mul", terms[0], parts[0])
        for term, part in zip(terms[1:], parts[1:], strict=True):
            added = b.elementwise("fma", term, part, added)
        found.append(b.reshape(b.reduce("sum", added, [1])[0], (1, columns)))
    return b.concat(found, 0)


def _factor(b: Builder, lhs: Value, position: Size, length: Size) -> Value:
    """The columns of `lhs` for one part, side by side, since every thread reads them."""
    shape = lhs.shape[0], length
    taken = b.view(lhs, shape, (sizes.dims(2)[0], position))
    return b.place(taken, sizes.row_major(shape))


def _cuts(inner: int, count: int) -> Iterator[list[Size]]:
    """For each part, its position along the inner axis in terms of d1."""
    step = sizes.dims(2)[1]
    if 1 < count <= _MOST_PARTS and inner % count == 0:
        yield [step * count + part for part in range(count)]
        yield [step + part * (inner // count) for part in range(count)]


def _parts(b: Builder, weights: Value) -> tuple[list[Size], list[Value]]:
    """Each has a row for each column of the result."""
    inner, columns = weights.shape
    assert isinstance(inner, int)
    packed = max((x for x in _sources(weights) if x.dtype.is_integer), key=b.graph.bytes)
    count = b.graph.estimate(weights.numel) // max(b.graph.estimate(packed.numel), 1)
    column, step = sizes.dims(2)
    for positions in _cuts(inner, count):
        slicer = _Slicer(b, (columns, inner // count), packed)
        try:
            return positions, [slicer.at(weights, (position, column)) for position in positions]
        except _Uneven:
            continue
    return [step], [_Slicer(b, (columns, inner), None).at(weights, (step, column))]


class _Slicer:
    """Builds the dequantisation again for some of its elements, with the views at its sources."""

    def __init__(self, b: Builder, shape: Shape, packed: Value | None) -> None:
        self.b, self.shape, self.packed = b, shape, packed
        self.ranges = sizes.dim_ranges(shape)
        self.at = functools.cache(self._at)

    def _at(self, value: Value, index: Shape) -> Value:
        b, node = self.b, value.node
        if node is None or not _operands(value):
            offset = sizes.flatten(index, sizes.row_major(value.shape), self.ranges)
            if value is self.packed and any(atom.fn for atom in sizes.atoms(offset)):
                raise _Uneven
            return b.view(value, self.shape, index)
        match node:
            case ops.View():
                own = {f"d{axis}": entry for axis, entry in enumerate(index)}
                moved = (sizes.substitute(entry, own, self.ranges) for entry in node.map)
                return self.at(node.input, tuple(moved))
            case ops.Reshape():
                position = sizes.flatten(index, sizes.row_major(value.shape), self.ranges)
                return self.at(node.input, sizes.unflatten(position, node.input.shape, self.ranges))
            case ops.Concat():
                return self._piece(node, index)
        operands = [self.at(x, index) for x in node.inputs]
        if isinstance(node, ops.Cast) and node.input.dtype.is_integer and value.dtype.is_float:
            return b.cast(_as_float(b, operands[0]), value.dtype)
        return b.add(node.clone(operands, [Value(self.shape, value.dtype)]))[0]

    def _piece(self, node: ops.Concat, index: Shape) -> Value:
        axis, entry = node.axis, index[node.axis]
        for piece in node.parts:
            if sizes.is_below(entry, piece.shape[axis], self.ranges):
                return self.at(piece, (*index[:axis], entry, *index[axis + 1 :]))
            entry -= piece.shape[axis]
        if self.packed is not None:
            raise _Uneven
        return self.b.view(node.output, self.shape, index)


def _as_float(b: Builder, x: Value) -> Value:
    """Below the bits of 1.5 * 2^23, a small integer counts in ones.

    A GPU adds several times as fast as it converts, which would take as long as the loads.
    """
    mask = x.made_by(ops.Elementwise)
    is_masked = mask and mask.fn == "and" and 0 < (constant_of(mask.inputs[1]) or 0) < 1 << 16
    if x.dtype.bits > 16 and not is_masked:
        return x
    bits = b.elementwise("add", b.cast(x, dtypes.I32), 0x4B400000)
    return b.elementwise("sub", b.bitcast(bits, dtypes.F32), 1.5 * 2**23)
