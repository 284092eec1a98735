"""Describes each matrix product of a compiled function, for its report."""

from collections.abc import Iterable, Iterator

from ..codegen.cpu.kernel_schedule import CpuSchedule
from ..codegen.cpu.products.schedule import Blocked
from ..codegen.schedules import fields
from ..dialects import dtypes, ops, sizes, table
from ..dialects.graph import Graph, Node, Tagged, Value
from ..pipelines.plans import source_of
from ..transforms.analysis import ordering
from .report import Product

# For each operator of ATen, the position of its left operand. The right one follows.
_OPERATORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
}
# What the work is called that a product's own operator brings.
_OWN_WORK = {"add": "bias", "mul": "scale"}


def generated(graph: Graph, fusion: ops.Fusion, kernel: str) -> Iterator[Product]:
    body = fusion.body
    if not (products := body.all(ops.Contract)):
        return
    assert fusion.schedule is not None
    (schedule,) = fields.from_data(CpuSchedule, fusion.schedule, CpuSchedule.kinds).nests
    assert isinstance(schedule, Blocked)
    factors = dict.fromkeys(factor for node in products for factor in enumerate(node.inputs))
    placements = {x: own.placement for x, own in zip(factors, schedule.packing, strict=True)}
    users = body.users()

    def readers(node: Node) -> list[Node]:
        return [user for y in node.outputs for user in users[y]]

    for node in products:
        before, after = body.needed(node.inputs), ordering.reachable(readers(node), readers)
        yield Product(
            op=op_of(node),
            phase=graph.name,
            source=source_of(node.loc),
            dtype=node.lhs.dtype.torch,
            shape=plain_shape((*node.batch, *node.extents)),
            flops=graph.estimate(node.flops),
            kernel=kernel,
            prologue=_names((x for x in body.nodes if x in before), node),
            epilogue=_names((x for x in body.nodes if x in after), node),
            schedule=_in_words(node, schedule, placements[0, node.lhs], placements[1, node.rhs]),
        )


def _names(nodes: Iterable[Node], product: Node) -> tuple[str, ...]:
    names = []
    for node in nodes:
        if node.role == "view" or isinstance(node, ops.Constant | ops.Contract | ops.Place):
            continue
        if op_of(node) != op_of(product):
            names.append(op_of(node))
        elif isinstance(node, ops.Elementwise):
            names.append(_OWN_WORK.get(node.fn, node.fn))
        else:
            names.append(node.op)
    return tuple(filter(None, dict.fromkeys(names)))


def _in_words(node: ops.Contract, schedule: Blocked, lhs: str, rhs: str) -> str:
    rows, columns = schedule.tile
    kind = "dot tile" if node.dot else "swapped tile" if schedule.swapped else "tile"
    words = [f"{kind} {rows}x{columns}", f"blocks {schedule.depth}x{schedule.columns}"]
    if node.partial:
        words.append(f"{node.output.shape[0]} parts")
    return ", ".join([*words, f"lhs {lhs}", f"rhs {rhs}"])


def is_product(target: str) -> bool:
    return target.startswith("aten.") and target.split(".")[1] in _OPERATORS


def called(graph: Graph, call: ops.Call) -> Product:
    name = call.target.split(".")[1]
    lhs, rhs = (call.inputs[x.value] for x in call.args[_OPERATORS[name] :][:2])
    columns = rhs.shape[0 if name.startswith("_weight") else -1] if rhs.rank > 1 else 1
    sides = (*lhs.shape, columns)
    shape = sides if lhs.rank > 1 else (1, *sides)
    return Product(
        op=op_of(call) or name,
        phase=graph.name,
        source=source_of(call.loc),
        dtype=lhs.dtype.torch,
        shape=plain_shape(shape),
        flops=0 if call.kwargs.get("alpha") == 0 else 2 * graph.estimate(sizes.product(shape)),
        reason=call.reason or _why_no_rule(graph, call, lhs),
    )


def _why_no_rule(graph: Graph, call: ops.Call, lhs: Value) -> str:
    """`plan-products` gives its own reasons. These are for a product that never came to it."""
    is_integer = table.INTEGER_PRODUCT.removesuffix("default") in call.target
    if not (lhs.dtype.is_float or (is_integer and lhs.dtype is dtypes.I8)):
        return f"no kernel multiplies {lhs.dtype.torch} matrices"
    if graph.target.is_gpu:
        return "no GPU kernel multiplies matrices"
    alpha, beta = (call.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if isinstance(alpha, Tagged) or isinstance(beta, Tagged):
        return "its alpha or beta is not a constant"
    if alpha == 0:
        return "with alpha=0, only the library knows whether a NaN counts"
    return "no rule takes this operator with these operands"


def op_of(node: Node) -> str:
    """The ATen operator that it comes from."""
    return getattr(node.loc, "name_str", "")


def plain_shape(shape: sizes.Shape) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in shape)
