"""Merges materialised values into loop nests, and keeps the graph of nests and calls acyclic."""

from collections import defaultdict
from dataclasses import dataclass, field

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Size
from ..analysis import aliases, effects, layout, ordering
from ..analysis.costs import CostModel
from ..analysis.iteration_space import IterationSpace, Refusal
from ..analysis.layout import Runs
from . import materialised, products

RECENT_READERS = 6  # how many earlier readers of a tensor a new nest tries to join

Access = tuple[Runs, Size] | None  # the runs and the offset with which a nest reads a tensor


@dataclass(eq=False)
class Member:
    """A materialised value in a group. It runs once for each row if `numel` is not the group's."""

    node: Node
    numel: Size
    instructions: int  # for each element
    reads: dict[Value, set[Access]]


@dataclass(eq=False)
class Group:
    """The members of one loop nest, or one host operation. Without a `space` it stays alone."""

    nodes: list[Node]
    position: int
    members: list[Member] = field(default_factory=list)
    space: IterationSpace | None = None
    instructions: int = 0
    last_wait: int = -1  # the position of the last wait for a collective that it needs
    is_sent: bool = False  # it computes the operand of a collective
    needs_tiles: bool = False  # its large operands disagree in layout
    stretch: int = 0  # how many calls and products the function has, up to its last node
    before: set["Group"] = field(default_factory=set)
    refusals: dict[str, None] = field(default_factory=dict)

    @property
    def has_product(self) -> bool:
        return any(isinstance(node, ops.Bilinear) for node in self.nodes)

    @property
    def sources(self) -> list[Value]:
        """What it reads from memory."""
        own = {value for node in self.nodes for value in node.outputs}
        read = (value for member in self.members for value in member.reads)
        return [value for value in dict.fromkeys(read) if value not in own]


def form_groups(graph: Graph) -> list[Group]:
    """The nests and host operations of a graph whose places are resolved, in running order."""
    return _Grouper(graph).run()


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.machine, self.costs = graph, graph.target.machine, CostModel(graph)
        self.recipes = materialised.choose(graph)
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        self.rank = {value: i for i, value in enumerate(values)}
        self.dag = ordering.Dag[Group]()
        self.group_of: dict[Node, Group] = {}
        self.readers = defaultdict[Value, list[Node]](list)  # for which it is a large operand

    def run(self) -> list[Group]:
        graph, hidden = self.graph, self.graph.size_sources()
        running = (n for n in graph.nodes if n in self.recipes or not materialised.may_inline(n))
        bound = effects.predecessors(running, self._reads)
        sending = (*graph.all(ops.Start), *graph.all(ops.Bucket))
        sent = {aliases.base(value).node for node in sending for value in node.inputs}
        revealed: set[Value] = set()  # what has revealed a size, which any later nest may inline
        touching = defaultdict[Value, list[Node]](list)  # what has read each base so far
        stretch = 0
        for position, node in enumerate(graph.nodes):
            revealed.update(hidden.get(node, ()))
            if node not in bound:
                continue
            group = self.group_of[node] = Group([node], position, is_sent=node in sent)
            if isinstance(node, ops.Call | ops.Bilinear | ops.Attention):
                stretch += 1
            group.stretch = stretch
            if node in self.recipes:
                self._make_nest(group)
            operands = group.sources if group.members else node.inputs
            earlier = [*bound[node], *(value.node for value in (*operands, *revealed))]
            if isinstance(node, ops.Scatter):  # it is to write over its base
                earlier += (node.base.node, *touching.pop(aliases.base(node.base), ()))
            if not isinstance(node, ops.Alias):
                for value in operands:
                    touching[aliases.base(value)].append(node)
            self.dag.add(group, (self.group_of[other] for other in earlier if other))
            group.before = self.dag.before[group]
            group.last_wait = position if isinstance(node, ops.Wait) else _last_wait(group)
            if group.members:
                self._grow(group)
        groups = sorted(set(self.group_of.values()), key=lambda group: group.position)
        return ordering.sort(groups, self.dag.after)

    def _reads(self, node: Node) -> list[Value]:
        if node not in self.recipes:
            return effects.operands_read(node)
        sources = [source for source, _ in self.recipes[node].reads]
        return [node.base, *sources] if isinstance(node, ops.Scatter) else sources

    def _make_nest(self, group: Group) -> None:
        (node,) = group.nodes
        recipe, (shape, order) = self.recipes[node], layout.iteration(self.graph, node)
        stays_alone = isinstance(node, ops.Scatter | ops.Attention)
        if isinstance(node, ops.Concat):
            shape, stays_alone = node.parts[0].shape, len({x.shape for x in node.parts}) > 1
        space = IterationSpace.of(self.graph, node, shape)
        reads: dict[Value, set[Access]] = {}
        for source, where in sorted(recipe.reads, key=lambda read: self.rank[read[0]]):
            reads.setdefault(source, set()).add(where and (where.flat(order), where.offset))
        group.members, group.instructions = (
            [Member(node, space.numel, recipe.instructions, reads)],
            recipe.instructions,
        )
        group.needs_tiles = materialised.needs_tiles(self.graph, node, recipe)
        if not stays_alone and space.numel != 0:
            group.space = space

    def _grow(self, group: Group) -> None:
        """Merge a new nest with its producers, then with other readers of its larger operands."""
        graph, (member,) = self.graph, group.members
        sources = sorted(member.reads, key=lambda source: -graph.bytes(source))
        makers = [source.node for source in sources if source.node]
        # The last product comes first, since an earlier one would have to wait for it.
        makers.sort(key=lambda n: -self.group_of[n].stretch if self.group_of[n].has_product else 0)
        candidates = [(node, True) for node in makers if not group.has_product]
        for source in sources:
            is_large = 4 * graph.estimate(source.numel) >= graph.estimate(member.numel)
            if is_large or group.has_product:
                earlier = self.readers[source]
                candidates += [(node, False) for node in reversed(earlier[-RECENT_READERS:])]
                earlier.append(member.node)
        for node, is_producer in candidates:
            other = self.group_of[node]
            if other is group or not other.members:
                continue
            if not is_producer and other.has_product != group.has_product:
                continue
            try:
                other.space = self._joint_space(other, group)
            except Refusal as refusal:
                if is_producer:
                    group.refusals[str(refusal)] = None
                continue
            self._merge(other, group)
            group = other

    def _joint_space(self, a: Group, b: Group) -> IterationSpace:
        if any(isinstance(group.nodes[0], ops.Attention) for group in (a, b)):
            raise Refusal("attention has loops of its own")
        if a.space is None or b.space is None:
            raise Refusal("a scatter or an uneven concatenation has loops of its own")
        for first, second in ((a, b), (b, a)):
            if self.dag.has_detour(first, second):
                raise Refusal("other work must run between them")
            if first.is_sent and first.last_wait < second.last_wait:
                raise Refusal("a collective could not start until another has ended")
        space = a.space.join(self.graph, b.space)
        is_too_long = a.instructions + b.instructions > self.machine.most_nest_instructions
        if is_too_long or len({*a.sources, *b.sources}) > self.machine.most_nest_operands:
            raise Refusal("the kernel would be too large")
        if (a.needs_tiles or b.needs_tiles) and (space.rows or space.splits):
            raise Refusal("a reduction would have to gather an operand")
        if space.product:
            self._check_product(space, a, b)
        elif self._time(space, a, b) > self._time(a.space, a) + self._time(b.space, b):
            raise Refusal("its loops would leave lanes idle, and be slower than two kernels")
        for producers, consumers in ((a, b), (b, a)):
            made = {value: m for m in producers.members for value in m.node.outputs}
            for consumer in consumers.members:
                for value in consumer.reads.keys() & made.keys():
                    _check_edge(self.graph, space, made[value], consumer, consumer.reads[value])
        return space

    def _time(self, space: IterationSpace, *groups: Group) -> float:
        """Of one nest for all their members, as if it stored each."""
        members = [member for group in groups for member in group.members]
        work = sum(self.graph.estimate(member.numel) * member.instructions for member in members)
        values = {x for member in members for x in (*member.reads, *member.node.outputs)}
        return self.costs.nest_time(space, work, values) + self.machine.nest_cost

    def _check_product(self, space: IterationSpace, a: Group, b: Group) -> None:
        if a.has_product and b.has_product:
            products.check_siblings(self.graph, a.nodes, b.nodes)
        host, guest = min(
            (a, b), (b, a), key=lambda pair: (not pair[0].has_product, pair[0].position)
        )
        if any(other.stretch > host.stretch for other in guest.before - {host}):
            raise Refusal("the product would have to wait, and keep its operands meanwhile")
        products.check_reductions(space, guest.nodes)
        reads = (pair for member in guest.members for pair in member.reads.items())
        accesses = ((x, access[0]) for x, found in reads for access in found if access)
        products.check_epilogue(self.graph, space, accesses)

    def _merge(self, kept: Group, gone: Group) -> None:
        # A product stays where it is, and other work moves to the last place that it had.
        anchors = [group for group in (kept, gone) if group.has_product]
        places = [group.position for group in anchors or (kept, gone)]
        kept.position = min(places) if anchors else max(places)
        kept.stretch = max(group.stretch for group in anchors or (kept, gone))
        self.group_of.update(dict.fromkeys(gone.nodes, kept))
        kept.nodes += gone.nodes
        kept.members += gone.members
        kept.instructions += gone.instructions
        kept.last_wait = max(kept.last_wait, _last_wait(gone))
        kept.is_sent |= gone.is_sent
        kept.needs_tiles |= gone.needs_tiles
        kept.refusals |= gone.refusals
        self.dag.merge(kept, gone)


def _last_wait(group: Group) -> int:
    return max((other.last_wait for other in group.before), default=-1)


def _check_edge(
    graph: Graph, space: IterationSpace, producer: Member, consumer: Member, accesses: set[Access]
) -> None:
    if not materialised.is_readable(graph, producer.node):
        raise Refusal("the producer's result is complete only when its kernel ends")
    if isinstance(consumer.node, ops.Bilinear):
        raise Refusal("a product reads each element of its operands many times")
    is_row_value = isinstance(producer.node, ops.Reduce) or producer.numel != space.numel
    expected = layout.coalesce([(consumer.numel, 1)])
    if consumer.numel == space.numel and is_row_value:
        expected = space.row_broadcast
    elif consumer.numel != space.numel and not is_row_value:
        raise Refusal("the consumer reads only some of the producer's elements")
    if accesses != {(expected, 0)}:
        raise Refusal("the consumer reads the producer's elements in another order")


def stored_values(graph: Graph, groups: list[Group]) -> set[Value]:
    """The values that have to be in memory."""
    stored = {*graph.inputs, *graph.outputs}
    for group in groups:
        stored.update(group.sources)
        read = {value for member in group.members for value in member.reads}
        for node in group.nodes:
            if not group.members:
                stored.update(node.inputs, node.outputs)
            elif isinstance(node, ops.Scatter):
                stored.update([node.base], node.outputs if node.may_fail else ())
            elif node.may_fail and node.output not in read:  # a kernel computes only what it stores
                stored.add(node.output)
            elif isinstance(node, ops.Reduce) and node.partial:  # it accumulates there
                stored.update(node.outputs)
    return stored
