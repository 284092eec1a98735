"""Which collectives share a message, and in what order the messages go.

The answer is a function of the collectives' numbers, their dependences, and the sizes of payloads
that are the same on all ranks. Where such a size is symbolic, the answer is that for the traced
size, and comes with the assumptions under which it stays the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...dialects import sizes, table
from ...dialects.graph import Graph, Node
from ...dialects.sizes import Size
from ...dialects.target import Target

MAX_MEMBERS = 128


class _Limits(NamedTuple):
    """In bytes of the whole, unsharded tensors."""

    member: int  # beyond this, a message's latency is small beside a copy of its payload
    bucket: int


_CPU = _Limits(member=1 << 18, bucket=1 << 22)
_GPU = _Limits(member=1 << 22, bucket=1 << 25)


@dataclass
class Messages:
    buckets: list[list[Node]] = field(default_factory=list)
    assumptions: dict[Size, None] = field(default_factory=dict)  # none may be negative


def choose(graph: Graph, collectives: Sequence[Node]) -> Messages:
    """A bucket takes small collectives of one sort until one of its results is needed."""
    limits = _GPU if Target.of(graph.attrs).is_gpu else _CPU
    messages, hints = Messages(), graph.attrs.get("hints", {})

    def is_at_most(size: Size, limit: Size) -> bool:
        holds = graph.estimate(limit - size) >= 0
        fact = limit - size if holds else size - limit - 1
        if not sizes.is_nonnegative(fact):
            messages.assumptions[fact] = None
        return holds

    open_: dict[Any, list[Node]] = {}
    sociable = _with_partners(collectives)
    for node in collectives:
        needs = set(node.attrs["needs"])
        open_ = {
            sort: members
            for sort, members in open_.items()
            if needs.isdisjoint(member.attrs["number"] for member in members)
        }
        size = _bytes(node)
        is_known = node in sociable and sizes.symbols(size) <= hints.keys()
        if not (is_known and is_at_most(1, size) and is_at_most(size, limits.member)):
            messages.buckets.append([node])
            continue
        members = open_.get(_sort(node), [])
        total = sum(map(_bytes, members), start=size)
        if not (0 < len(members) < MAX_MEMBERS and is_at_most(total, limits.bucket)):
            members = open_[_sort(node)] = []
            messages.buckets.append(members)
        members.append(node)
    present = {node.attrs["number"] for node in collectives}
    messages.buckets.sort(key=lambda members: _turn(members, present))
    return messages


def _sort(node: Node) -> tuple[Any, ...]:
    shared = (node.attrs.get(key) for key in ("kind", "group", "op", "root"))
    return (*shared, node.output.dtype.name)


def _bytes(node: Node) -> Size:
    whole = node.output if node.attrs["kind"] == "all_gather" else node.inputs[0]
    return whole.numel * whole.dtype.bytes


def _with_partners(collectives: Sequence[Node]) -> set[Node]:
    """Those that are independent of another of their sort. Only their sizes matter."""
    ancestors: dict[int, int] = {}
    earlier: dict[Any, list[Node]] = {}
    found: set[Node] = set()
    for node in collectives:
        mask = 0
        for number in node.attrs["needs"]:
            mask |= ancestors.get(number, 0) | 1 << number
        ancestors[node.attrs["number"]] = mask
        if table.COLLECTIVES[node.attrs["kind"]].is_even:
            alike = earlier.setdefault(_sort(node), [])
            partners = [other for other in alike if not mask >> other.attrs["number"] & 1]
            found.update(partners, [node] * bool(partners))
            alike.append(node)
    return found


def _turn(members: list[Node], present: set[int]) -> int:
    """Fetches that need nothing go when the first is due; others, when the last is ready."""
    is_free = all(present.isdisjoint(member.attrs["needs"]) for member in members)
    is_fetch = "op" not in members[0].attrs
    number: int = members[0 if is_fetch and is_free else -1].attrs["number"]
    return number
