"""Chooses the chains that run on blocks, and the rows of a block."""

import contextlib
import enum
import itertools
from collections.abc import Iterator

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from ..analysis.costs import CostModel
from ..partition.phases import Phases
from . import loops, scaling
from .chains import Chain, Survey, Unblockable

_DWARFING = 8  # times as long as the rows of its operand, those of a product's result dwarf them
_ROW_MULTIPLE = 16  # of a block, so that each starts as aligned as the first


class Thrift(enum.IntEnum):
    """How much time may be spent to save memory."""

    FREE = 0  # none
    REPEATING = 1  # a product whose result dwarfs its operands may be repeated
    UTMOST = 2  # so may that of a wide MLP, and blocks are small


def blocked(graph: Graph, thrift: Thrift) -> list[Graph]:
    """The bodies of the new loops, and then the function, which without any is `graph` itself."""
    stem = "blocks" if graph.name in ("joint", "forward") else f"{graph.name}_blocks"
    names, bodies = (f"{stem}{number}" for number in itertools.count()), list[Graph]()
    while chains := _next_chains(graph, thrift):
        chosen = [(chain, _block_rows(chain, thrift)) for chain in chains]
        graph, found = loops.with_loops(chains[0].graph, chosen, names)
        bodies += found
    return [*bodies, graph]


def _next_chains(graph: Graph, thrift: Thrift) -> list[Chain]:
    """Some that lie apart in this graph, or else one in a graph whose gradients it has scaled."""
    products = [
        (node, axes) for node in graph.all(ops.Contract) if (axes := _axes(graph, node, thrift))
    ]
    if not products:
        return []
    phases = Phases(graph) if graph.is_joint else None
    late = set(graph.nodes) - phases.forward if phases else set()
    dependent = (
        {*phases.tangents, *(x for n in phases.backward for x in n.outputs)} if phases else set()
    )
    survey, found = Survey(graph, late), list[Chain]()
    seen, taken = set[Node](), set[int]()
    for product, axes in products:
        if product in seen or product in late:
            continue
        plain = list(_chains(survey, product, axes))
        chains = [*plain, *(other for chain in plain for other in _scaled(chain, dependent))]
        worthwhile = (chain for chain in chains if _is_worthwhile(chain, thrift))
        best = min(worthwhile, key=lambda x: (_repeated(x), _results(x)), default=None)
        if best is None:
            continue
        if best.graph is not graph:  # the next round finds the others again, in that graph
            return [best]
        seen.update(best.steps)
        span = {i for loop in best.loops for i in range(loop.first, loop.last + 1)}
        if taken.isdisjoint(span):
            taken |= span
            found.append(best)
    return found


def _axes(graph: Graph, product: ops.Contract, thrift: Thrift) -> list[int]:
    """Those of its result along which blocks might pay."""
    machine, rank = graph.target.machine, product.output.rank
    rows, inner, columns = map(graph.estimate, product.extents)
    is_free = thrift is Thrift.FREE
    smallest = machine.smallest_blocked_bytes if is_free else machine.reuse_bytes
    if graph.bytes(product.output) < smallest or not inner or product.output.dtype.is_integer:
        return []
    ratio = 2 if thrift is Thrift.UTMOST else _DWARFING
    fewest = 2 * (machine.fewest_block_rows if is_free else _ROW_MULTIPLE)
    sides = ((rank - 2, rows, columns), (rank - 1, columns, rows))
    return [axis for axis, count, width in sides if count >= fewest and width >= ratio * inner]


def _chains(survey: Survey, product: ops.Contract, axes: list[int]) -> Iterator[Chain]:
    for axis in axes:
        with contextlib.suppress(Unblockable):
            yield Chain(survey, product, axis)


def _scaled(chain: Chain, dependent: set[Value]) -> Iterator[Chain]:
    """The same chain with its gradients in the forward. A checkpoint asks not to hold those."""
    is_checkpointed = any(node.recompute for node in chain.steps)
    if not is_checkpointed and (found := scaling.scale_afterwards(chain, dependent)):
        graph, result = found
        assert isinstance(result.node, ops.Contract)
        yield from _chains(Survey(graph, Phases(graph).backward), result.node, [chain.axis])


def _wide_bytes(chain: Chain) -> int:
    """Of the products' results, which would all be in memory at once."""
    steps = (step for step in chain.steps.values() if not chain.is_exit(step))
    return sum(chain.graph.bytes(x.node.output) for x in steps if isinstance(x.node, ops.Contract))


def _results(chain: Chain) -> int:
    """The bytes of the exits, of that loop which has the most."""
    exits = ([x for step in loop.exits for x in step.node.outputs] for loop in chain.loops)
    estimate = chain.graph.estimate
    sums = (sum(estimate(x.numel) * x.dtype.computed_in.bytes for x in each) for each in exits)
    return max(sums, default=0)


def _repeated(chain: Chain) -> int:
    """The operations of the products that run more often than they would without blocks."""
    runs = [step.node for loop in chain.loops for step in loop.steps]
    products = (node for node in chain.steps if isinstance(node, ops.Contract))
    extra = ((node, runs.count(node) - 1 - (node.recompute == "must")) for node in products)
    return sum(chain.graph.estimate(node.flops) * max(count, 0) for node, count in extra)


def _is_worthwhile(chain: Chain, thrift: Thrift) -> bool:
    if not chain.loops or 2 * _results(chain) > _wide_bytes(chain):
        return False
    if thrift is not Thrift.FREE:
        return True
    costs, result = CostModel(chain.graph), chain.product.output
    blocks = chain.graph.estimate(chain.rows) / _block_rows(chain, thrift)
    is_cached = chain.graph.bytes(result) / blocks <= costs.machine.cached_block_bytes
    gain = costs.round_trip(result) if is_cached else 0
    return blocks >= 2 and _repeated(chain) * costs.machine.flop_cost <= gain


def _block_rows(chain: Chain, thrift: Thrift) -> int:
    """Each block reads the weights and updates their gradients, so it should be no smaller."""
    graph, machine, product = chain.graph, chain.graph.target.machine, chain.product
    rows = graph.estimate(chain.rows)
    cached = machine.cached_block_bytes * rows // graph.bytes(product.output)
    fewest = max(machine.fewest_block_rows, graph.estimate(product.extents[1]))
    most = max(fewest, cached)
    if thrift is Thrift.REPEATING:
        most = min(fewest, rows // 4)
    elif thrift is Thrift.UTMOST:
        most = min(fewest // 2, rows // 8)
    most = max(most // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE
    if not isinstance(chain.rows, int):
        return most
    even = -(-rows // -(-rows // most))  # so that the last block is as long as the others
    return -(-even // _ROW_MULTIPLE) * _ROW_MULTIPLE
