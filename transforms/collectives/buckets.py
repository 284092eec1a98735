"""Which collectives share a message, or *bucket*, and in what order the messages go.

The answer is a function of the collectives' numbers, their dependences, and the sizes of payloads
that are the same on all ranks. Where such a size is symbolic, the answer is that for the traced
size, and comes with the assumptions under which it stays the same.
"""

from collections.abc import Hashable, Sequence

from ...dialects import sizes
from ...dialects.graph import Graph
from ...dialects.ops import Collective
from ...dialects.sizes import Shape, Size
from ..analysis import ordering


def choose(graph: Graph, collectives: Sequence[Collective]) -> tuple[list[list[Collective]], Shape]:
    """The buckets, and the sizes that they assume not to be negative.

    A bucket takes small collectives with one signature until one of its results is needed.
    """
    machine, buckets, assumptions = graph.target.machine, list[list[Collective]](), list[Size]()

    def is_at_most(size: Size, limit: Size) -> bool:
        holds = graph.estimate(limit - size) >= 0
        fact = limit - size if holds else size - limit - 1
        if not sizes.is_nonnegative(fact):
            assumptions.append(fact)
        return holds

    filling: dict[Hashable, list[Collective]] = {}
    candidates = _with_partners(collectives)
    for node in collectives:
        needs = set(node.needs)
        filling = {
            signature: members
            for signature, members in filling.items()
            if needs.isdisjoint(member.number for member in members)
        }
        size = _bytes(node)
        is_known = node in candidates and sizes.symbols(size) <= graph.hints.keys()
        if not (is_known and is_at_most(1, size) and is_at_most(size, machine.bucket_member_bytes)):
            buckets.append([node])
            continue
        members = filling.get(_signature(node), [])
        has_room = 0 < len(members) < machine.most_bucket_members
        if not (has_room and is_at_most(sum(map(_bytes, members), size), machine.bucket_bytes)):
            members = filling[_signature(node)] = []
            buckets.append(members)
        members.append(node)
    present = {node.number for node in collectives}
    buckets.sort(key=lambda members: _turn(members, present))
    return buckets, tuple(dict.fromkeys(assumptions))


def _signature(node: Collective) -> Hashable:
    return node.kind, node.group, node.reduction, node.root, node.output.dtype.name


def _bytes(node: Collective) -> Size:
    whole = node.output if node.kind == "all_gather" else node.input
    return whole.numel * whole.dtype.bytes


def _with_partners(collectives: Sequence[Collective]) -> set[Collective]:
    """Those that are independent of another with their signature. Only their sizes matter."""
    dag = ordering.Dag[int]()
    earlier: dict[Hashable, list[Collective]] = {}
    found: set[Collective] = set()
    for node in collectives:
        dag.add(node.number, (number for number in node.needs if number in dag.bits))
        if node.collective.is_even:
            alike = earlier.setdefault(_signature(node), [])
            if partners := [x for x in alike if not dag.precedes(x.number, node.number)]:
                found.update(partners, [node])
            alike.append(node)
    return found


def _turn(members: list[Collective], present: set[int]) -> int:
    """Fetches that need nothing go when the first is due; others, when the last is ready."""
    is_free = all(present.isdisjoint(member.needs) for member in members)
    is_fetch = members[0].reduction is None
    return members[0].number if is_fetch and is_free else members[-1].number
