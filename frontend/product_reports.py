"""Describes each matrix product and convolution of a compiled function, for its report."""

import math
from collections.abc import Iterable, Iterator

from ..codegen.cpu.convolutions.schedule import Convolving
from ..codegen.cpu.kernel_schedule import CpuSchedule
from ..codegen.cpu.products.schedule import Blocked
from ..codegen.schedules import NestSchedule, fields
from ..dialects import dtypes, ops, sizes, table
from ..dialects.graph import Graph, Node, Tagged, Value
from ..pipelines.plans import source_of
from ..transforms.analysis import ordering
from ..transforms.analysis.costs import CostModel
from .report import Product

# For each operator of ATen, the position of its left operand. The right one follows.
_OPERATORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 1),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
}
_CONVOLUTIONS = {"convolution": 1, "convolution_backward": 2}  # and the position of the weight
# What the work is called that a product's own operator brings.
_OWN_WORK = {"add": "bias", "mul": "scale"}


def generated(graph: Graph, fusion: ops.Fusion, kernel: str) -> Iterator[Product]:
    body = fusion.body
    if not (products := body.all(ops.Bilinear)):
        return
    assert fusion.schedule is not None
    (schedule,) = fields.from_data(CpuSchedule, fusion.schedule, CpuSchedule.kinds).nests
    users = body.users()

    def readers(node: Node) -> list[Node]:
        return [user for y in node.outputs for user in users[y]]

    for node in products:
        before, after = body.needed(node.inputs), ordering.reachable(readers(node), readers)
        if isinstance(node, ops.Contract):
            shape, words = (*node.batch, *node.extents), _product_in_words(body, node, schedule)
        else:
            assert isinstance(node, ops.Windowed)
            shape, words = _as_product(node), _convolution_in_words(node, schedule)
        yield Product(
            op=op_of(node),
            phase=graph.name,
            source=source_of(node.loc),
            dtype=node.inputs[0].dtype.torch,
            shape=plain_shape(shape),
            flops=graph.estimate(node.flops),
            kernel=kernel,
            prologue=_names((x for x in body.nodes if x in before), node),
            epilogue=_names((x for x in body.nodes if x in after), node),
            schedule=words,
        )


def _names(nodes: Iterable[Node], product: Node) -> tuple[str, ...]:
    names = []
    for node in nodes:
        if node.role == "view" or isinstance(node, ops.Constant | ops.Bilinear | ops.Place):
            continue
        if op_of(node) != op_of(product):
            names.append(op_of(node))
        elif isinstance(node, ops.Elementwise):
            names.append(_OWN_WORK.get(node.fn, node.fn))
        else:
            names.append(node.kind if isinstance(node, ops.Reduce) else node.op)
    return tuple(filter(None, dict.fromkeys(names)))


def _product_in_words(body: Graph, node: ops.Contract, schedule: NestSchedule) -> str:
    assert isinstance(schedule, Blocked)
    factors = dict.fromkeys(x for each in body.all(ops.Contract) for x in enumerate(each.inputs))
    placements = {x: own.placement for x, own in zip(factors, schedule.packing, strict=True)}
    lhs, rhs = placements[0, node.lhs], placements[1, node.rhs]
    rows, columns = schedule.tile
    kind = "dot tile" if node.dot else "swapped tile" if schedule.swapped else "tile"
    words = [f"{kind} {rows}x{columns}", f"blocks {schedule.depth}x{schedule.columns}"]
    if node.partial:
        words.append(f"{node.output.shape[0]} parts")
    return ", ".join([*words, f"lhs {lhs}", f"rhs {rhs}"])


def _as_product(node: ops.Windowed) -> sizes.Shape:
    """A matrix has a row for each position. A filter's gradient multiplies its transpose."""
    groups, columns, *terms = node.filter_shape
    positions, batch = sizes.product(node.features.shape[:-1]), (groups,) if groups > 1 else ()
    if node.is_transposed:  # each input gives a term to the outputs of all its taps
        return (
            *batch,
            sizes.product(node.image.shape[:-1]),
            terms[0],
            math.prod(terms[1:]) * columns,
        )
    if isinstance(node, ops.Convolve):
        return *batch, positions, math.prod(terms), columns
    return *batch, math.prod(terms), positions, columns


def _convolution_in_words(node: ops.Windowed, schedule: NestSchedule) -> str:
    assert isinstance(schedule, Convolving)
    method = f"Winograd {node.winograd}x{node.winograd}" if node.winograd else "direct"
    kind = " transposed" if node.is_transposed else ""
    if isinstance(node, ops.Correlate):
        kind = " filter's gradient"
    words = [
        f"{_by(node.filter_shape[3:])}{kind}",
        "depthwise" if node.is_depthwise else method,
        f"tile {_by(schedule.tile)}",
        f"box {_by(schedule.box)}",
        f"blocks {schedule.depth}x{schedule.columns}",
    ]
    if node.partial:
        words.append(f"{node.output.shape[0]} parts")
    return ", ".join(words)


def _by(sides: Iterable[int]) -> str:
    return "x".join(map(str, sides))


def is_product(target: str) -> bool:
    name = target.split(".")[1] if target.startswith("aten.") else ""
    return name in _OPERATORS or name in _CONVOLUTIONS


def _called_convolution(graph: Graph, call: ops.Call, name: str) -> Product:
    first, weight = (call.inputs[call.args[i].value] for i in (0, _CONVOLUTIONS[name]))
    features = call.output if name == "convolution" else first
    positions = sizes.product((features.shape[0], *features.shape[2:]))
    shape = positions, sizes.product(weight.shape[1:]), weight.shape[0]
    return Product(
        op=name,
        phase=graph.name,
        source=source_of(call.loc),
        dtype=first.dtype.torch,
        shape=plain_shape(shape),
        flops=CostModel(graph).flops(call),
        reason=call.reason,
    )


def called(graph: Graph, call: ops.Call) -> Product:
    name = call.target.split(".")[1]
    if name in _CONVOLUTIONS:
        return _called_convolution(graph, call, name)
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
