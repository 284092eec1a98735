"""Decides what a product computes while it packs an operand, and what it had better read.

A large product packs an operand many times, and one that lies well in memory not at all. So work
that is cheap in any other kernel may still cost more here than a tensor in memory does.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from ..analysis import layout
from ..analysis.layout import Layout

Read = tuple[Value, Layout | None]


class _Use(NamedTuple):
    passes: int  # how often the product goes through the operand
    is_direct: bool  # it would read the operand where it lies, if that were in memory


class Prologues:
    """`note` must be given each materialised node, in order."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.machine = graph, graph.target.machine
        self.uses = defaultdict[Value, list[_Use]](list)  # by the value under the operand's views
        self.finished: set[Value] = set()  # what products and their epilogues compute
        self.continuations = _continuations(graph)
        for node in graph.all(ops.Contract):
            self._add_uses(node)
        for convolution in graph.all(ops.Windowed):
            self._add_windowed_uses(convolution)
        self.captured: set[Value] = set()  # by attention, in which each is as large as the scores
        for attention in graph.all(ops.Attention):
            self.captured.update(layout.under_views(x)[0] for x in attention.captured)
            for operand in (*(x for pair in attention.pairs for x in pair), *attention.rows):
                self.uses[layout.under_views(operand)[0]].append(_Use(2, is_direct=False))

    def _add_uses(self, node: ops.Contract) -> None:
        graph, machine = self.graph, self.machine
        if not isinstance(machine, Cpu):
            return
        rows, _, columns = map(graph.estimate, node.extents)
        is_skinny = rows <= machine.few_product_rows
        lhs_passes = 1 if is_skinny else -(-columns // machine.usual_block[1])
        for operand, inner_axis, passes, is_left in (
            (node.lhs, node.lhs.rank - 1, lhs_passes, not is_skinny),
            (node.rhs, node.rhs.rank - 2, -(-rows // machine.usual_block[0]), is_skinny),
        ):
            is_direct = is_left and layout.fastest_axis(graph, operand) == inner_axis
            self.uses[layout.under_views(operand)[0]].append(_Use(passes, is_direct))

    def _add_windowed_uses(self, node: ops.Windowed) -> None:
        """An image is packed for each block of the columns, and a gradient for each of channels."""
        machine, (_, columns, channels, *_) = self.machine, node.filter_shape
        assert isinstance(machine, Cpu)
        counts = (columns, channels if isinstance(node, ops.Correlate) else columns)
        for operand, count in zip(node.inputs, counts, strict=False):
            passes = -(-count // machine.usual_channels)
            if (
                node.is_depthwise and operand is node.image
            ):  # each column has a copy of its channels
                passes = columns
            self.uses[layout.under_views(operand)[0]].append(_Use(passes, is_direct=False))

    def note(self, node: Node, reads: Iterable[Read]) -> None:
        sources = [source for source, _ in reads]
        is_epilogue = node.traits.is_pointwise and not self.finished.isdisjoint(sources)
        if is_epilogue or isinstance(node, ops.Bilinear):
            self.finished.add(node.output)
        if isinstance(node, ops.Reduce) and node.partial and node.kind == "welford":
            self.finished.difference_update(sources)  # what normalises them needs a later kernel

    def suits(self, value: Value, instructions: int, reads: Iterable[Read]) -> bool:
        """Whether the products that read `value`, if any, had better compute it from `reads`."""
        graph, machine, reads = self.graph, self.machine, list(reads)
        if value in self.captured and instructions > 2 * machine.cheap_instructions:
            return False
        if not isinstance(machine, Cpu):
            # Tiles are copied as they lie. A row's statistic would be computed in every step.
            is_statistic = value in self.captured and value.dtype.is_float and bool(reads)
            is_costly = is_statistic and instructions > machine.trivial_instructions
            return value not in self.uses and not is_costly
        if value not in self.uses:
            return True
        numel = graph.estimate(value.numel)
        large = [(x, where) for x, where in reads if 4 * graph.estimate(x.numel) >= numel]
        if any(x in self.finished for x, _ in large):  # an epilogue has that at hand
            return False
        if len({where.contiguous_axes for _, where in large if where}) > 1:
            return False  # some would have to be gathered
        fetched = sum(map(graph.bytes, {x for x, _ in reads}))
        if 3 * fetched <= 2 * graph.bytes(value):  # quantised weights, say: a copy would dwarf them
            return instructions <= 4 * machine.cheap_instructions
        each = instructions + machine.reading_cost * max(len(large) - 1, 0)
        packing = machine.packing_cost - machine.reading_cost
        inlined = sum(
            use.passes * (each + (packing if use.is_direct else 0)) for use in self.uses[value]
        )
        stored = each + 2 * machine.packing_cost + machine.launch_cost / max(numel, 1)
        return instructions <= machine.cheap_instructions and inlined <= stored


def _continuations(graph: Graph) -> set[Value]:
    """The results of products, and each value that is all that becomes of such a one.

    Computing those in the epilogue costs no memory, and spares each reader a prologue.
    """
    users, found = graph.users(), set[Value]()
    for node in graph.nodes:
        is_turned = isinstance(node, ops.View) and node.input.made_by(ops.Convolve)
        if isinstance(node, ops.Bilinear):
            found.add(node.output)
        elif node.traits.is_pointwise or isinstance(node, ops.Reshape) or is_turned:
            ending = (x for x in node.inputs if x in found and len(users[x]) == 1)
            if any(node.output.dtype.bytes <= x.dtype.bytes for x in ending):
                found.add(node.output)
    return found
