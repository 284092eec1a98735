import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..dialects import dtypes, ops, sizes, table
from ..dialects.builder import Builder, rewrite
from ..dialects.diagnostics import OptionError
from ..dialects.dtypes import DType
from ..dialects.graph import Graph, Node, Tagged, Value
from ..dialects.machines import Cpu
from ..dialects.ops.products import CHAIN_BYTES
from ..dialects.sizes import Shape
from . import decoding_products
from .analysis import layout
from .base import GraphPass

# A sum of K terms in chains of n has an error like sqrt(n + K/n), which is least at n = sqrt(K).
# Ending a chain costs as much as two steps of it, so shorter ones than this would show in the time.
_SHORTEST_CHAIN = 128
_LONGEST_CHAIN = 1024  # a block of each operand must hold a whole one


@dataclass(frozen=True)
class PlanProducts(GraphPass):
    """Hand each matrix product to the library, or else fix the order in which a kernel adds it up.

    It needs layouts. The library gets a product where the machine model says that it wins, which on
    a GPU is always, but for a few rows by quantised weights: those become sums. `library=true`
    gives it all of them, for a comparison.

        %y = "melt.contract"(%x, %w, %bias)
    becomes
        %y = "melt.call"(%bias, %x, %w) {target = "aten.addmm.default", reason = "..."}
    or else
        %p = "melt.contract"(%x, %w) {chain = 128}
        %y = "melt.elementwise"(%p, %wide_bias) {fn = "add"}

    A product with a few rows or columns, whose large operand is contiguous along the inner axis,
    becomes a `dot` one. One with a long inner axis and a small result is split into a `partial` one
    and a sum. Only shapes and layouts decide this, and it is done before `partition`, so a
    recomputed product has the forward's bits. `fuse` plans a product that comes to it unplanned.
    """

    name = "plan-products"
    library: bool = False

    def transform(self, graph: Graph) -> Graph:
        def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if not isinstance(node, ops.Contract) or node.chain is not None:
                return None
            product = node.clone(inputs)
            if reason := "it was asked for" if self.library else why_library(graph, product):
                return [_call(b, product, reason)]
            return [_generate(b, product)]

        is_planned = all(node.chain is not None for node in graph.all(ops.Contract))
        return graph if is_planned else rewrite(graph, rule)


def why_library(graph: Graph, node: ops.Contract) -> str | None:
    machine, dtype = graph.target.machine, node.lhs.dtype
    if not isinstance(machine, Cpu):
        return None if decoding_products.suits(graph, node) else "a GPU's library is faster"
    is_wide = node.output.dtype.is_float and node.output.dtype is not dtype
    fills_units = min(map(graph.estimate, node.extents)) >= machine.smallest_matrix_side
    if dtype.name in machine.matrix_unit_types and fills_units and not is_wide:
        return f"the library has this processor's matrix units for {dtype}"
    return None


def _call(b: Builder, node: ops.Contract, reason: str) -> Value:
    lhs, rhs, result = node.lhs, node.rhs, node.output
    is_integer = lhs.dtype is dtypes.I8
    if is_integer and (node.batch or node.addend or node.alpha != 1):
        raise OptionError("the library multiplies only two bare matrices of i8", b.loc)
    if not is_integer:
        lhs, rhs = b.cast(lhs, result.dtype), b.cast(rhs, result.dtype)
    operands = [*node.addend, lhs, rhs]
    factors = {"alpha": node.alpha, "beta": node.beta}
    if not node.addend and node.alpha != 1:
        operands.insert(0, b.constant(0, (), result.dtype))
        factors["beta"] = 0
    shape = result.shape
    if len(node.batch) > 1:
        count = sizes.product(node.batch)
        shape = (count, *shape[-2:])
        whole = [*(b.broadcast(x, result.shape) for x in operands[:-2]), lhs, rhs]
        operands = [b.reshape(x, (count, *x.shape[-2:])) for x in whole]
    placed = [b.place(x, _library_strides(b.graph, x)) for x in operands]
    if is_integer:
        target = table.INTEGER_PRODUCT
    elif len(placed) == 2:
        target = "aten.bmm.default" if node.batch else "aten.mm.default"
    else:
        target = "aten.baddbmm.default" if node.batch else "aten.addmm.default"
    args = tuple(Tagged("operand", i) for i in range(len(placed)))
    call = ops.Call(placed, [Value(shape, result.dtype)], target=target, args=args, reason=reason)
    call.attention_reason = node.reason
    if kwargs := {name: factor for name, factor in factors.items() if factor != 1}:
        call.kwargs = kwargs
    return b.reshape(b.add(call)[0], result.shape)


def _library_strides(graph: Graph, x: Value) -> Shape:
    """Those that it has already, if the library can take them without a copy."""
    _, where = layout.under_views(x)
    order = list(range(x.rank))
    if x.rank >= 2 and layout.fastest_axis(graph, x) == x.rank - 2:  # a copy need not transpose
        order[-2:] = reversed(order[-2:])
    dense = sizes.dense_strides(x.shape, order)
    if where is None or any(len(runs) > 1 for runs in where.axes):
        return dense
    pairs = zip(where.axes, dense, strict=True)
    strides = tuple(runs[0][1] if runs else stride for runs, stride in pairs)
    is_matrix = 1 in strides[-2:] and 0 not in strides[-2:]
    return strides if is_matrix and all(sizes.is_nonnegative(n) for n in strides) else dense


def _generate(b: Builder, node: ops.Contract) -> Value:
    machine, total, shape = b.graph.target.machine, node.accumulator, node.output.shape
    if isinstance(machine, Cpu):
        lhs, rhs = (_readable(b, x, machine) for x in (node.lhs, node.rhs))
        if shape[-1] == 1 and shape[-2] != 1:  # a column lies as a row does, which fills vectors
            turned = [*range(lhs.rank - 2), lhs.rank - 1, lhs.rank - 2]
            lhs, rhs = b.permute(rhs, turned), b.permute(lhs, turned)
        y = b.reshape(_sums(b, lhs, rhs, total, node.reason), shape)
    else:
        y = decoding_products.sums(b, node)
    y = b.elementwise("mul", y, node.alpha)
    for x in node.addend:
        scaled = b.elementwise("mul", b.cast(b.broadcast(x, shape), total), node.beta)
        y = b.elementwise("add", y, scaled)
    return b.cast(y, node.output.dtype)


def _sums(b: Builder, lhs: Value, rhs: Value, total: DType, reason: str) -> Value:
    shape, machine = (*lhs.shape[:-1], rhs.shape[-1]), b.graph.target.machine
    assert isinstance(machine, Cpu)
    node = ops.Contract([lhs, rhs], [Value(shape, total)], reason=reason)
    rows, inner, columns = map(b.graph.estimate, node.extents)
    few, lanes = min(rows, columns), machine.vector_bits // total.bits
    large, inner_axis = (lhs, lhs.rank - 1) if rows > columns else (rhs, rhs.rank - 2)
    is_along = rows == columns == 1 or layout.fastest_axis(b.graph, large) == inner_axis
    # Adding up the lanes of each sum must cost less than transposing the large operand would.
    node.dot = is_along and few <= max(lanes // 2, 2) and 2 * inner >= few * lanes
    parts = _parts(b.graph, node, machine)
    node.chain = _chain(node, -(-inner // parts), lanes if node.dot else 1)
    if parts == 1:
        return b.add(node)[0]
    node = node.clone(node.inputs, [Value((parts, *shape), total)])
    node.partial = True
    return b.reduce("sum", b.add(node)[0], [0])[0]


def _readable(b: Builder, x: Value, machine: Cpu) -> Value:
    """A copy, if a reshape has cut the operand's contiguous runs into less than whole vectors."""
    tensor, where = layout.under_views(x)
    if any(tensor is b.graph.inputs[position] for position, *_ in b.graph.packings or ()):
        return x
    if where is not None:
        axis = layout.fastest_axis(b.graph, x)
        runs = where.axes[axis] if axis >= x.rank - 2 else ()
        if len(runs) < 2 or sizes.exact_div(runs[-1][0], machine.lanes) is not None:
            return x
    return b.place(x, sizes.row_major(x.shape))


def _parts(graph: Graph, node: ops.Contract, machine: Cpu) -> int:
    """Into how many parts the inner axis is cut, so that a small result fills the machine."""
    rows, inner, columns = map(graph.estimate, node.extents)
    batch, side = graph.estimate(sizes.product(node.batch)), machine.product_share_side
    if min(rows, columns) > side // 2:
        shares = -(-rows // side) * -(-columns // side)
    else:  # the short side is soon packed, so shares may be thin
        shares = -(-max(rows, columns) // (side // 4))
    if batch * inner * (rows + 16) * (columns + 16) < machine.smallest_split_product:
        return 1
    wanted = machine.enough_product_shares // max(batch * shares, 1)
    return max(min(wanted, inner // machine.shortest_product_part), 1)


def _chain(node: ops.Contract, inner: int, lanes: int) -> int:
    """Chains of nearly equal length. Narrow operands have errors that dwarf those of the sum."""
    size = node.lhs.dtype.bytes
    steps = max(_SHORTEST_CHAIN * max(4 // size, 1), math.isqrt(inner // lanes))
    length, whole = min(steps, _LONGEST_CHAIN) * lanes, CHAIN_BYTES // size
    if isinstance(node.lhs.shape[-1], int):
        length = -(-inner // max(-(-inner // length), 1))
    return max(-(-length // whole), 1) * whole
