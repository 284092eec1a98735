"""Lets the forward form a chain's gradients, if the backward only scales them.

Where all that the tangents give to a chain passes through one number `t`, and the work after that
is linear in it, each gradient is

    g(t) = t * g(1)

and `g(1)` needs no tangent. Linearity is proved, since a custom backward may clip or round.
"""

from collections.abc import Iterable, Sequence

from ...dialects import dtypes, ops
from ...dialects.builder import Builder, constant_of, rewrite
from ...dialects.graph import Graph, Node, Value
from ..analysis import ordering
from .chains import Chain


def scale_afterwards(chain: Chain, dependent: set[Value]) -> tuple[Graph, Value] | None:
    """The new graph, and the result of the chain's product in it.

    The `dependent` values are those that the tangents reach.
    """
    found = _cone(chain, dependent)
    if found is None:
        return None
    scalar, nodes = found
    units: dict[Value, Value] = {}  # each value of the cone, for a scalar of 1
    new: dict[Value, Value] = {}

    def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node not in nodes:
            return None
        units[scalar] = b.constant(1, scalar.shape, scalar.dtype)
        operands = [units.get(old, x) for old, x in zip(node.inputs, inputs, strict=True)]
        unit = units[node.output] = b.copy(node, operands)[0]
        if node not in chain.steps:
            return None
        return [_scaled(b, unit, new[scalar]) if chain.is_exit(chain.steps[node]) else unit]

    return rewrite(chain.graph, rule, new), new[chain.product.output]


def _scaled(b: Builder, unit: Value, scalar: Value) -> Value:
    x = b.cast(unit, unit.dtype.computed_in)
    factor = b.broadcast(b.cast(b.reshape(scalar, ()), x.dtype), x.shape)
    return b.cast(b.elementwise("mul", x, factor), unit.dtype)


def _cone(chain: Chain, dependent: set[Value]) -> tuple[Value, set[Node]] | None:
    """Such a number, and the nodes between it and the chain's exits.

    It is the earliest that will do, so that as little as possible is reordered. A mean over no
    labels then has eager's gradients, though it divides by zero.
    """
    left = {node for node in chain.steps if node.output in dependent}
    if not left:
        return None
    found, nodes, frontier = None, set[Node](), set[Value]()
    for position in range(max(map(chain.survey.position.__getitem__, left)), -1, -1):
        node = chain.graph.nodes[position]
        if node not in left and frontier.isdisjoint(node.outputs):
            continue
        is_foreign_product = isinstance(node, ops.Bilinear) and node not in chain.steps
        # Loss scaling keeps gradients of f16 from underflowing, so it must come first.
        if is_foreign_product or not _is_linear(node, dependent) or node.output.dtype is dtypes.F16:
            break
        if found and _needs(chain, set(node.inputs) - dependent):
            break
        nodes.add(node)
        left.discard(node)
        frontier = (frontier - {node.output}) | dependent.intersection(node.inputs)
        if not left and len(frontier) == 1 and (scalar := next(iter(frontier))).numel == 1:
            found = scalar, nodes.copy()
    return found


def _needs(chain: Chain, values: set[Value]) -> bool:
    """Whether they follow from the chain, as a factor of the loss's own gradient may."""
    position = chain.survey.position
    first = min(map(position.__getitem__, chain.steps))

    def makers(operands: Iterable[Value]) -> list[Node]:
        return [x.node for x in operands if x.node and position[x.node] >= first]

    ancestors = ordering.reachable(makers(values), lambda node: makers(node.inputs))
    return not ancestors.isdisjoint(chain.steps)


def _is_linear(node: Node, dependent: set[Value]) -> bool:
    """In its dependent operands."""
    operands = node.inputs

    def are_terms(*values: Value) -> bool:
        return all(x in dependent or constant_of(x) == 0 for x in values)

    def are_fixed(*values: Value) -> bool:
        return dependent.isdisjoint(values)

    def are_factors(a: Value, b: Value) -> bool:
        return are_fixed(a) != are_fixed(b)

    match node:
        case ops.Elementwise(fn="add" | "sub" | "neg") | ops.Concat() | ops.View() | ops.Reshape():
            return are_terms(*operands)
        case ops.Elementwise(fn="mul" | "fma"):
            return are_factors(*operands[:2]) and are_terms(*operands[2:])
        case ops.Contract():
            return are_factors(node.lhs, node.rhs) and are_terms(*node.addend)
        case ops.Elementwise(fn="div") | ops.Gather():
            return are_fixed(*operands[1:])
        case ops.Elementwise(fn="where"):
            return are_fixed(operands[0]) and are_terms(*operands[1:])
        case ops.Scatter(combine="set" | "add"):
            return are_terms(node.base, node.source) and are_fixed(*node.indices)
        case ops.Cast():
            return node.input.dtype.is_float and node.output.dtype.is_float
        case ops.Pad():
            return node.value == 0
        case ops.Reduce():
            return node.kind == "sum"
    return False
