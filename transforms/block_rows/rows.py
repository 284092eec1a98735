"""Which axes of a tensor count its rows, and how each operation carries them to its neighbours.

%z = contract %x, %w         2048x32000       rows along axis 0
%r = reshape %z              4x512x32000      along axes 0 and 1
%s = view %r                 4x511x32000      the same, but for the last row of each sequence
%m = reduce %s, axis 2       4x511x1          as before
%t = reduce %s, axes 0, 1    1x1x32000        none: it *accumulates* over all rows
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.graph import Node, Value
from ...dialects.sizes import Shape

_MERGED = ("sum", "max", "min", "softmax")  # the reductions whose parts a loop can combine


class Slice(NamedTuple):
    """A tensor has only some of the rows. All of them have this `shape`."""

    shape: Shape
    starts: Shape
    lengths: Shape


class Rows(NamedTuple):
    axes: tuple[int, ...]  # slowest first; none has size 1
    only: Slice | None = None

    def of(self, value: Value) -> Shape:
        return tuple(value.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Step:
    """A node as it runs on one block. What has no rows is read whole, or else accumulates."""

    node: Node
    operands: tuple[Rows | None, ...]
    result: Rows | None


def from_operand(node: Node, position: int, rows: Rows) -> Step | None:
    """None if a block of that operand is not enough for the node."""
    result: Rows | None = rows
    match node:
        case ops.Contract():
            if position < 2 and rows.axes == (node.lhs.rank - 1 - position,):  # the inner axis
                sides = (replace_axes(rows, node.lhs.rank - 1 - side) for side in (0, 1))
                return None if node.addend else Step(node, tuple(sides), None)
        case ops.Reduce() if set(rows.axes) <= set(node.axes):
            return Step(node, (rows,), None) if node.kind in _MERGED else None
        case ops.Reshape():
            result = _reshaped(rows, node.input, node.output)
        case ops.Gather() if position == 0 and is_looked_up(node, rows):
            return Step(node, (rows, *(None for _ in node.indices)), None)
        case ops.Scatter():
            result = rows if position == 0 else _in_operand(node, node.source, rows)
        case ops.Indexed() if position == 0:
            result = _in_space(node, node.output, rows)
            return result and Step(node, (rows, *(result for _ in node.inputs[1:])), result)
    step = result and from_result(node, result)
    return step if step and step.operands[position] == rows else None


def from_result(node: Node, rows: Rows) -> Step | None:
    """None if the node cannot give one block of its result alone."""
    alike = Step(node, (rows,) * len(node.inputs), rows)
    match node:
        case ops.Contract():
            return _product(node, rows)
        case ops.Reduce() | ops.Scan():
            return alike if set(rows.axes).isdisjoint(node.axes) else None
        case ops.Concat():
            return None if node.axis in rows.axes else alike
        case ops.Reshape():
            operand = _reshaped(rows, node.output, node.input)
            return operand and Step(node, (operand,), rows)
        case ops.Scatter() if is_looked_up(node, rows) and node.combine == "add":
            return Step(node, (rows, *(None for _ in node.inputs[1:])), rows)
        case ops.Scatter():
            source = _in_space(node, node.source, rows)
            return source and Step(node, (rows, *(source for _ in node.inputs[1:])), rows)
        case ops.Indexed():
            operand = _in_operand(node, node.output, rows)
            is_whole = isinstance(node, ops.Gather) and not _mentions(node.map, rows.axes)
            return (
                replace(alike, operands=(operand, *alike.operands[1:]))
                if operand or is_whole
                else None
            )
    # A row that a slice leaves out is computed all the same, and must not raise.
    return alike if node.traits.is_pointwise and not (node.may_fail and rows.only) else None


def replace_axes(rows: Rows, *axes: int) -> Rows:
    return rows._replace(axes=axes)


def is_looked_up(node: ops.Indexed, rows: Rows) -> bool:
    """Whether an index tensor says which row of the first operand is meant."""
    name = sizes.as_symbol(node.map[rows.axes[0]]) or ""
    return len(rows.axes) == 1 and rows.only is None and name.startswith("i")


def _product(node: ops.Contract, rows: Rows) -> Step | None:
    rank = node.output.rank
    if rows.axes == (rank - 2,):
        operands = [rows, None]
    elif rows.axes == (rank - 1,):
        operands = [None, rows]
    elif max(rows.axes) < rank - 2:
        operands = [rows, rows]
    else:
        return None
    for addend in node.addend:
        axes = [axis - rank + addend.rank for axis in rows.axes]
        varies = [axis >= 0 and addend.shape[axis] != 1 for axis in axes]
        if any(varies) and not all(varies):
            return None
        operands.append(replace_axes(rows, *axes) if all(varies) else None)
    return Step(node, tuple(operands), rows)


def _reshaped(rows: Rows, known: Value, other: Value) -> Rows | None:
    """The rows must be neighbouring axes, and stay apart from the others."""
    first, last = rows.axes[0], rows.axes[-1]
    if rows.axes != tuple(a for a in range(first, last + 1) if known.shape[a] != 1):
        return None
    before = [sizes.product(other.shape[:axis]) for axis in range(other.rank + 1)]
    start, stop = sizes.product(known.shape[:first]), sizes.product(known.shape[: last + 1])
    if start not in before or stop not in before:
        return None
    axes = range(before.index(start), before.index(stop))
    found = tuple(axis for axis in axes if other.shape[axis] != 1)
    return replace_axes(rows, *found) if found else None


def _mentions(entries: Shape, axes: tuple[int, ...]) -> bool:
    return not sizes.symbols(*entries).isdisjoint(f"d{axis}" for axis in axes)


def _shifts(node: ops.Indexed, space: Value) -> dict[int, tuple[int, sizes.Size]]:
    """For each axis of the operand whose index is `d + shift`, the axis of `d` and the shift."""
    every = tuple(range(space.rank))
    return {
        axis: (source, entry - d)
        for axis, entry in enumerate(node.map)
        for source, d in enumerate(sizes.dims(space.rank))
        if not _mentions((entry - d,), every)
    }


def _may_pair(node: ops.Indexed, operand: Rows, space: Rows) -> bool:
    """Another axis may depend on the row too, as in a diagonal, if the rows are plain ones."""
    others = tuple(entry for axis, entry in enumerate(node.map) if axis not in operand.axes)
    if len(set(space.axes)) < len(space.axes):
        return False
    return not _mentions(others, space.axes) or (len(space.axes) == 1 and not space.only)


def _in_space(node: ops.Indexed, space: Value, rows: Rows) -> Rows | None:
    """From the rows of the first operand to those of `space`, whose index is d0, d1, ..."""
    shifts = _shifts(node, space)
    if not shifts.keys() >= set(rows.axes):
        return None
    axes, starts = zip(*(shifts[axis] for axis in rows.axes), strict=True)
    known, other, found = rows.of(node.inputs[0]), Rows(axes).of(space), None
    if known == other and not any(starts):
        found = replace_axes(rows, *axes)
    elif isinstance(node, ops.View):
        found = _sliced(rows, axes, Slice(known, starts, other))
    elif isinstance(node, ops.Pad):
        found = _unsliced(rows, axes, Slice(other, _negated(starts), known))
    return found if found and _may_pair(node, rows, found) else None


def _in_operand(node: ops.Indexed, space: Value, rows: Rows) -> Rows | None:
    pairs = reversed(_shifts(node, space).items())
    shifts = {source: (axis, shift) for axis, (source, shift) in pairs}
    if not shifts.keys() >= set(rows.axes):
        return None
    axes, starts = zip(*(shifts[axis] for axis in rows.axes), strict=True)
    known, other, found = rows.of(space), Rows(axes).of(node.inputs[0]), None
    if known == other and not any(starts):
        found = replace_axes(rows, *axes)
    elif isinstance(node, ops.View):
        found = _unsliced(rows, axes, Slice(other, starts, known))
    elif isinstance(node, ops.Pad):
        found = _sliced(rows, axes, Slice(known, _negated(starts), other))
    return found if found and _may_pair(node, found, rows) else None


def _negated(starts: Shape) -> Shape:
    return tuple(-start for start in starts)


def _sliced(whole: Rows, axes: tuple[int, ...], only: Slice) -> Rows | None:
    is_inside = all(
        sizes.is_nonnegative(start) and sizes.is_nonnegative(size - start - length)
        for size, start, length in zip(*only, strict=True)
    )
    return Rows(axes, only) if is_inside and not whole.only and 1 not in only.lengths else None


def _unsliced(part: Rows, axes: tuple[int, ...], only: Slice) -> Rows | None:
    return Rows(axes) if part.only == only else None
