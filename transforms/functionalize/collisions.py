"""What becomes of a write whose operands have elements in common, as far as eager looks.

Eager compares the first and last addresses of views without gaps, and lets any others pass.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...dialects import sizes, torch_graph
from ...dialects.sizes import Size
from ...dialects.torch_graph import Op, Unsupported, Var
from .eager import Eager

Tensors = Mapping[Var, Eager]

INDEXED = ("index_", "_index_put", "scatter", "put_", "masked_scatter")  # how their names start
_OVERLAP = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to"
    " a single memory location. Please clone() the tensor before performing the operation."
)


def is_sequential(tensors: Tensors, op: Op) -> bool:
    """Whether a step of a foreach operator touches memory that another step writes."""
    steps: dict[Eager, set[int]] = {}
    for arg in op.args:
        for i, var in enumerate(torch_graph.vars_in(arg)):
            places = [i] if type(arg) is tuple else range(len(op.args[0]))
            steps.setdefault(tensors[var].root, set()).update(places)
    return any(len(steps[tensors[var].root]) > 1 for var in op.operands_at("writes"))


def assertions(tensors: Tensors, op: Op, targets: Sequence[Eager]) -> Iterator[Op]:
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
            yield from _of_operands(tensors, op, target, tuple(arg[i] for arg in lists))
        return
    for a, b in itertools.combinations(targets, 2):
        if a.root is b.root and _collide(a.var, b.var):
            message = f"'{op.name}' writes to two operands that share memory"
            raise Unsupported(message, op.loc)
    read = tuple(arg for i, arg in enumerate(op.args) if i not in op.attrs["writes"])
    for target in targets:
        yield from _of_operands(tensors, op, target, read)


def _of_operands(
    tensors: Tensors, op: Op, target: Eager, operands: tuple[Any, ...]
) -> Iterator[Op]:
    """Eager's pointwise operators raise if they read a part of what they write.

    What any other does then is its own affair, so it is left to eager, but for an `out=` that
    is an operand element for element.
    """
    is_pointwise = "pointwise" in op.attrs or op.base_name.startswith(("copy_", "_foreach_"))
    may_be_alike = "pure" in op.attrs and not op.base_name.startswith((*INDEXED, "cat"))
    for read in (tensors[var] for var in torch_graph.vars_in(operands)):
        if read.root is not target.root or (read is target and is_pointwise):
            continue
        passes = _compatibility(target.var, read.var)
        if is_pointwise and not sizes.is_nonnegative(passes - 1):
            attrs = {"effects": "ordered"} | {k: v for k, v in op.attrs.items() if k == "phase"}
            yield Op("aten._assert_scalar.default", (passes, _OVERLAP), [], attrs, op.loc)
        elif not is_pointwise and read.var.shape:
            is_alike = passes != 0 and may_be_alike
            if _collide(target.var, read.var) and not is_alike:
                raise Unsupported(f"'{op.name}' reads memory that it writes", op.loc)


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
    is_permuted = a.shape == b.shape and a.order != b.order
    return sizes.maximum(1 - sizes.minimum(_common_bytes(a, b), shift + is_permuted), 0)
