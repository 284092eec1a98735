"""Merges roots into kernels, keeping the graph of kernels and host operations acyclic."""

from dataclasses import dataclass, field

from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Size
from ..analysis import effects, layout, ordering
from ..analysis.iteration_space import IterationSpace, Refusal
from ..analysis.layout import Runs
from . import materialised

MAX_COST = 1500  # instructions in one kernel's body
MAX_OPERANDS = 48
RECENT_READERS = 6  # how many earlier readers of a tensor a root tries to join

Walk = tuple[Runs, Size] | None  # the runs and offset with which a root walks a tensor


@dataclass(eq=False)
class Member:
    """A root in a group. It runs once for each row if its `numel` is not the group's."""

    node: Node
    numel: Size
    reads: dict[Value, set[Walk]]


@dataclass(eq=False)
class Group:
    """The roots of one loop nest, or else one host operation. No `domain`: it merges with none."""

    nodes: list[Node]
    position: int
    members: list[Member] = field(default_factory=list)
    domain: IterationSpace | None = None
    cost: int = 0
    bits: int = 0  # one for each node
    ancestors: int = 0  # the bits of all that must run before it
    epoch: int = -1  # the position of the last wait that it needs
    is_sent: bool = False  # it computes the operand of a collective
    before: dict["Group", None] = field(default_factory=dict)
    after: dict["Group", None] = field(default_factory=dict)
    refusals: dict[str, None] = field(default_factory=dict)

    @property
    def sources(self) -> list[Value]:
        """What it reads from memory."""
        own = {value for node in self.nodes for value in node.outputs}
        read = (value for member in self.members for value in member.reads)
        return [value for value in dict.fromkeys(read) if value not in own]


def form_groups(graph: Graph) -> list[Group]:
    """The kernels and host operations of a graph whose places are resolved, in running order."""
    recipes, hidden = materialised.find_roots(graph), graph.size_sources()
    rank = {
        v: i for i, v in enumerate([*graph.inputs, *(v for n in graph.nodes for v in n.outputs)])
    }
    group_of: dict[Node, Group] = {}
    readers: dict[Value, list[Node]] = {}
    touching: dict[Value, list[Node]] = {}  # what has read each tensor's memory so far
    running = (n for n in graph.nodes if n in recipes or n.role not in ("view", "compute"))
    bound = effects.predecessors(running, lambda node: _reads(node, recipes))
    revealed: list[Value] = []
    sending = (node for node in graph.nodes if node.op in ("start", "bucket"))
    sent = {layout.under_aliases(value).node for node in sending for value in node.inputs}
    for position, node in enumerate(graph.nodes):
        revealed += (value for value in hidden.get(node, ()) if value not in revealed)
        if node not in recipes and node.role in ("view", "compute"):
            continue
        group = Group([node], position, bits=1 << len(group_of), is_sent=node in sent)
        group.epoch = position if node.op == "wait" else -1
        needs: list[Value | Node] = [*node.inputs]
        if node in recipes:
            _describe(graph, group, recipes[node], rank)
            needs = [*group.sources, *node.inputs[: node.op == "scatter"]]
        read = [x for x in (group.sources if group.members else node.inputs) if node.op != "alias"]
        if node.op == "scatter":  # it is to write over its base
            needs += touching.pop(layout.under_aliases(node.inputs[0]), ())
        for value in read:
            touching.setdefault(layout.under_aliases(value), []).append(node)
        for need in (*needs, *bound[node], *revealed):
            if producer := need if isinstance(need, Node) else need.node:
                _link(group_of[producer], group)
        group_of[node] = group
        if group.members:
            _grow(graph, group, group_of, readers)
    groups = sorted(set(group_of.values()), key=lambda group: group.position)
    return ordering.sort(groups, {group: group.after for group in groups})


def _reads(node: Node, recipes: dict[Node, materialised.Recipe]) -> list[Value]:
    if node not in recipes:
        return effects.operands_read(node)
    base = node.inputs[:1] if node.op == "scatter" else []
    return [*base, *(source for source, _ in recipes[node].reads)]


def _describe(
    graph: Graph, group: Group, recipe: materialised.Recipe, rank: dict[Value, int]
) -> None:
    node = group.nodes[0]
    shape, order = layout.iteration(graph, node)
    is_even = len({piece.shape for piece in node.inputs}) == 1
    if node.op == "concat":
        shape = node.inputs[0].shape
    domain = IterationSpace.of(graph, node, shape)
    reads: dict[Value, set[Walk]] = {}
    for source, where in sorted(recipe.reads, key=lambda read: rank[read[0]]):
        reads.setdefault(source, set()).add(where and (where.flat(order), where.offset))
    group.members, group.cost = [Member(node, domain.numel, reads)], recipe.cost
    if node.op != "scatter" and (node.op != "concat" or is_even) and domain.numel != 0:
        group.domain = domain


def _link(first: Group, second: Group) -> None:
    first.after[second] = second.before[first] = None
    second.ancestors |= first.ancestors | first.bits
    second.epoch = max(second.epoch, first.epoch)


def _grow(
    graph: Graph, group: Group, group_of: dict[Node, Group], readers: dict[Value, list[Node]]
) -> None:
    """Merge a new root with its producers, then with other readers of its larger operands."""
    (member,) = group.members
    sources = sorted(member.reads, key=lambda source: -graph.bytes(source))
    candidates = [(source.node, True) for source in sources if source.node]
    for source in sources:
        if 4 * graph.estimate(source.numel) >= graph.estimate(member.numel):
            earlier = readers.setdefault(source, [])
            candidates += [(node, False) for node in reversed(earlier[-RECENT_READERS:])]
            earlier.append(member.node)
    for node, is_producer in candidates:
        other = group_of[node]
        if other is group or not other.members:
            continue
        try:
            domain = _joint_domain(graph, other, group)
        except Refusal as refusal:
            if is_producer:
                group.refusals[str(refusal)] = None
            continue
        group_of.update(dict.fromkeys(group.nodes, other))
        _absorb(other, group, domain)
        group = other


def _joint_domain(graph: Graph, a: Group, b: Group) -> IterationSpace:
    if a.domain is None or b.domain is None:
        raise Refusal("a scatter or an uneven concatenation has loops of its own")
    for first, second in ((a, b), (b, a)):
        if any(p is not first and p.ancestors & first.bits for p in second.before):
            raise Refusal("other work must run between them")
        if first.is_sent and first.epoch < second.epoch:
            raise Refusal("a collective could not start until another has ended")
    domain = a.domain.join(graph, b.domain)
    if a.cost + b.cost > MAX_COST or len({*a.sources, *b.sources}) > MAX_OPERANDS:
        raise Refusal("the kernel would be too large")
    for producers, consumers in ((a, b), (b, a)):
        made = {value: m for m in producers.members for value in m.node.outputs}
        for consumer in consumers.members:
            for value in consumer.reads.keys() & made.keys():
                _check_edge(graph, domain, made[value], consumer, consumer.reads[value])
    return domain


def _check_edge(
    graph: Graph, domain: IterationSpace, producer: Member, consumer: Member, walks: set[Walk]
) -> None:
    if not materialised.is_readable(graph, producer.node):
        raise Refusal("the producer's result is complete only when its kernel ends")
    is_row_value = producer.node.op == "reduce" or producer.numel != domain.numel
    expected = layout.coalesce([(consumer.numel, 1)])
    if consumer.numel == domain.numel and is_row_value:
        expected = domain.row_broadcast
    elif consumer.numel != domain.numel and not is_row_value:
        raise Refusal("the consumer reads only some of the producer's elements")
    if walks != {(expected, 0)}:
        raise Refusal("the consumer reads the producer's elements in another order")


def _absorb(kept: Group, gone: Group, domain: IterationSpace) -> None:
    kept.nodes += gone.nodes
    kept.members += gone.members
    kept.domain, kept.cost = domain, kept.cost + gone.cost
    kept.position = max(kept.position, gone.position)
    kept.is_sent |= gone.is_sent
    kept.refusals |= gone.refusals
    kept.bits |= gone.bits
    for earlier in gone.before:
        del earlier.after[gone]
        if earlier is not kept:
            _link(earlier, kept)
    for later in gone.after:
        del later.before[gone]
        if later is not kept:
            kept.after[later] = later.before[kept] = None
    kept.ancestors &= ~kept.bits
    inherited, pending = kept.ancestors | kept.bits, list(kept.after)
    while pending:
        later = pending.pop()
        if inherited & ~later.ancestors:
            later.ancestors |= inherited
            pending += later.after


def stored_values(graph: Graph, groups: list[Group]) -> set[Value]:
    """The values that have to be in memory."""
    stored = {*graph.inputs, *graph.outputs}
    for group in groups:
        stored.update(group.sources)
        read = {value for member in group.members for value in member.reads}
        for node in group.nodes:
            if not group.members:
                stored.update(node.inputs, node.outputs)
            elif node.op == "scatter":
                stored.update(node.inputs[:1], node.outputs if node.may_fail else ())
            elif node.may_fail and node.output not in read:  # a kernel computes only what it stores
                stored.add(node.output)
            elif "partial" in node.attrs:  # it accumulates there
                stored.update(node.outputs)
    return stored
