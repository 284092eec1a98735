"""What becomes of a write whose operands have elements in common, as far as eager looks.

Eager compares the first and last addresses of views without gaps, and lets any others pass. What it
then computes depends on the order of its loop, so such a graph is left to it. One that comes to
overlap so only at later sizes raises.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...dialects import sizes, torch_ir
from ...dialects.sizes import Size
from ...dialects.torch_ir import Op, Unsupported, Var
from .eager import Eager

Tensors = Mapping[Var, Eager]
Hints = Mapping[str, int]  # the sizes that tracing saw

INDEXED = ("index_", "_index_put", "scatter", "put_", "masked_scatter")  # how their names start
_OVERLAP = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to"
    " a single memory location. Please clone() the tensor before performing the operation."
)
_LATE_OVERLAP = (
    "remelt: at these sizes a write reads memory that it also writes, so that eager's result would"
    " depend on the order of its loop; clone() what it reads"
)


def is_sequential(tensors: Tensors, op: Op) -> bool:
    """Whether a step of a foreach operator touches memory that another step writes."""
    steps: dict[Eager, set[int]] = {}
    for arg in op.args:
        for i, var in enumerate(torch_ir.vars_in(arg)):
            places = [i] if type(arg) is tuple else range(len(op.args[0]))
            steps.setdefault(tensors[var].root, set()).update(places)
    return any(len(steps[tensors[var].root]) > 1 for var in op.operands_at(op.writes))


def assertions(tensors: Tensors, op: Op, targets: Sequence[Eager], hints: Hints) -> Iterator[Op]:
    """What must hold at run time for `op` to write `targets`. Raises if it is not ours to say."""
    for target in targets:
        if target.var.overlaps_itself and op.base_name not in ("fill_", "zero_"):
            message = f"cannot compile '{op.name}' on a tensor whose elements share memory"
            raise Unsupported(message, op.loc)
        if target.parent and target.root.var.overlaps_itself:
            message = "cannot write to a part of an argument whose elements share memory"
            raise Unsupported(message, op.loc)
    if op.base_name.startswith("_foreach_"):  # no step touches what another writes
        lists = [arg for arg in op.args if type(arg) is tuple]
        for i, target in enumerate(targets):
            yield from _of_operands(tensors, op, target, tuple(arg[i] for arg in lists), hints)
        return
    for a, b in itertools.combinations(targets, 2):
        if a.root is b.root and _collide(a.var, b.var):
            message = f"'{op.name}' writes to two operands that share memory"
            raise Unsupported(message, op.loc)
    read = tuple(arg for i, arg in enumerate(op.args) if i not in op.writes)
    for target in targets:
        yield from _of_operands(tensors, op, target, read, hints)


def _of_operands(
    tensors: Tensors, op: Op, target: Eager, operands: tuple[Any, ...], hints: Hints
) -> Iterator[Op]:
    """Eager's pointwise operators raise if they read a part of what they write.

    What any other does then is its own affair, so it is left to eager, but for an `out=` that
    is an operand element for element.
    """
    is_pointwise = op.pointwise or op.base_name.startswith(("copy_", "_foreach_"))
    may_be_alike = bool(op.pure) and not op.base_name.startswith((*INDEXED, "cat"))
    for read in (tensors[var] for var in torch_ir.vars_in(operands)):
        if read.root is not target.root or (read is target and is_pointwise):
            continue
        has_gaps = target.var.order is None or read.var.order is None
        if has_gaps and not (may_be_alike and _lead(read.var, target.var) == 0):
            margin = _indifference(target.var, read.var, is_pointwise, hints)
            if sizes.estimate(margin, hints) < 0:
                raise Unsupported(f"'{op.name}' reads memory that it writes", op.loc)
            if not sizes.is_nonnegative(margin):
                yield _assertion(op, sizes.maximum(margin + 1, 0), _LATE_OVERLAP)
        passes = _compatibility(target.var, read.var)
        if is_pointwise and not sizes.is_nonnegative(passes - 1):
            yield _assertion(op, passes, _OVERLAP)
        elif not is_pointwise and read.var.shape:
            is_alike = passes != 0 and may_be_alike
            if _collide(target.var, read.var) and not is_alike:
                raise Unsupported(f"'{op.name}' reads memory that it writes", op.loc)


def _assertion(op: Op, passes: Size, message: str) -> Op:
    check = op.related("aten._assert_scalar.default", (passes, message), [], "phase")
    return check.clone(effects="ordered")


def _lead(a: Var, b: Var) -> Size | None:
    """By how many bytes each element of `a` lies after that of `b`, if that is the same for all."""

    def layout(var: Var) -> list[tuple[int, Size, Size]]:
        axes = enumerate(zip(var.shape[::-1], var.strides[::-1], strict=True))
        return [(axis, n, step) for axis, (n, step) in axes if n != 1]

    is_alike = a.dtype.bytes == b.dtype.bytes and layout(a) == layout(b)
    return a.bytes[0] - b.bytes[0] if is_alike else None


@dataclass(frozen=True)
class _Footprint:
    """The bytes of a view: where they start, and the length and stride of each axis."""

    start: Size
    axes: tuple[tuple[Size, Size], ...]

    @staticmethod
    def of(var: Var) -> "_Footprint":
        width = var.dtype.bytes
        pairs = zip(var.shape, var.strides, strict=True)
        axes = [(n, step * width) for n, step in pairs if n != 1 and step != 0]
        return _Footprint(var.bytes[0], (*axes, (width, 1)))

    @property
    def end(self) -> Size:
        return sum(((n - 1) * step for n, step in self.axes), self.start + 1)

    def modulo(self, period: Size) -> "_Footprint":
        """Its bytes, each moved by whole periods to as near the start of the memory as is known."""
        kept = tuple((n, step) for n, step in self.axes if sizes.exact_div(step, period) is None)
        is_near = isinstance(self.start, int) and not isinstance(period, int)
        return _Footprint(self.start if is_near else sizes.mod(self.start, period), kept)

    def clearance(self, other: "_Footprint", hints: Hints) -> Size:
        """Where it is zero or more, they have no byte in common.

        The left and the right half of a matrix interleave, but not modulo a row. The period is one
        that tells them apart at the traced sizes.
        """
        gap = sizes.maximum(other.start - self.end, self.start - other.end)
        if sizes.estimate(gap, hints) >= 0:
            return gap
        for period in dict.fromkeys(step for _, step in (*self.axes, *other.axes) if step != 1):
            a, b = self.modulo(period), other.modulo(period)
            room = period - sizes.maximum(a.end, b.end) + sizes.minimum(a.start, b.start)
            if sizes.estimate(room, hints) >= 0:
                within = a.clearance(b, hints)
                if sizes.estimate(within, hints) >= 0:
                    return sizes.maximum(gap, sizes.minimum(room, within))
        return gap


def _indifference(target: Var, read: Var, is_pointwise: bool, hints: Hints) -> Size:
    """Where it is zero or more, the order of eager's loop does not matter.

    They are empty or apart then, or each element is read before the loop gets to write it.
    """
    found = _Footprint.of(target).clearance(_Footprint.of(read), hints)
    for var in (target, read):
        found = sizes.maximum(found, -sizes.product(var.shape))
    lead = _lead(read, target)
    return sizes.maximum(found, lead) if is_pointwise and lead is not None else found


def _common_bytes(a: Var, b: Var) -> Size:
    """Zero or less if they are apart."""
    (a_start, a_end), (b_start, b_end) = a.bytes, b.bytes
    if sizes.is_nonnegative(b_start - a_end) or sizes.is_nonnegative(a_start - b_end):
        return 0
    return sizes.minimum(a_end, b_end) - sizes.maximum(a_start, b_start)


def _collide(a: Var, b: Var) -> bool:
    """Whether they are known to have an element in common."""
    if 0 in a.shape or 0 in b.shape:
        return False
    is_gapless = a.order is not None and b.order is not None
    return a.bytes[0] == b.bytes[0] or (
        is_gapless and sizes.is_nonnegative(_common_bytes(a, b) - 1)
    )


def _compatibility(a: Var, b: Var) -> Size:
    """Zero where they overlap other than element for element, and otherwise positive."""
    if 0 in a.shape or 0 in b.shape or a.order is None or b.order is None:
        return 1
    shift = sum((sizes.maximum(x - y, y - x) for x, y in zip(a.bytes, b.bytes, strict=True)), 0)
    if a.shape == b.shape and a.order != b.order:
        shift += 1  # the same bytes hold other elements
    return sizes.maximum(1 - sizes.minimum(_common_bytes(a, b), shift), 0)
