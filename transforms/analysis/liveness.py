"""When values and their memory are needed. With 1 MiB in each tensor:

    step                            live range    MiB that are live
    0     %a = call %x              %a: 0 to 2    1
    1     %r = alias %a                           1
    2     %b = fusion %r            %b: 2 to 4    2
    3     %c = call %b              %c: 3 to 3    2
          return %b

A use of an alias is a use of its base. A collective has the memory of its result from its start
on, and needs its operand until its wait. Once memory is planned, a range ends before its last free.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from . import aliases


def last_uses(
    nodes: Sequence[Node],
    results: Iterable[Value],
    is_inlined: Callable[[Value], bool] = lambda value: False,
) -> dict[Value, int]:
    """The last step that uses each SSA value; for the `results`, the one after the last node.

    An inlined value is computed where it is used, so its operands are needed until then.
    """
    last = dict.fromkeys(results, len(nodes))
    for step, node in reversed(list(enumerate(nodes))):
        until = max([step, *(last.get(x, step) for x in node.outputs if is_inlined(x))])
        for value in node.inputs:
            last[value] = max(last.get(value, 0), until)
    return last


def uses(node: Node) -> list[Value]:
    """The values whose memory it needs. A store does not need the elements that it replaces."""
    if isinstance(node, ops.Wait):
        return [] if node.start.collective.is_in_place else [node.start.input]
    if isinstance(node, ops.Store):
        return [node.value]
    return [] if isinstance(node, ops.Alias) else node.inputs


def definitions(graph: Graph) -> dict[Node, list[Value]]:
    """For each node, the values whose memory is needed from there on."""
    found = {n: [] if isinstance(n, ops.Alias | ops.Wait) else n.outputs for n in graph.nodes}
    for start, wait in ops.waits(graph).items():
        found[start] = [*start.outputs, wait.output]
    return found


def live_bytes(ranges: Iterable[tuple[int, int, int]], steps: int) -> list[int]:
    """The total at each step, from the first step, the last step and the bytes of each range."""
    changes = [0] * (steps + 1)
    for first, last, size in ranges:
        if first <= last:
            changes[first] += size
            changes[min(last + 1, steps)] -= size
    return list(itertools.accumulate(changes[:steps]))


@dataclass
class LiveRange:
    first: int
    last: int  # -1 for an argument that nothing needs
    is_private: bool  # nothing outside the function can see it, so it may be overwritten once dead
    is_returned: bool = False
    users: list[Node] = field(default_factory=list)


class Liveness:
    """The live range of each buffer of a fused function. Index it by any value in the buffer."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.buffers = graph, graph.buffers()
        self.ranges = {value: LiveRange(0, -1, is_private=False) for value in graph.inputs}
        end = len(graph.nodes)
        for step, (node, defined) in enumerate(definitions(graph).items()):
            may_capture = aliases.may_capture(node)
            for value in defined:
                is_private = not may_capture and not isinstance(node, ops.Global)
                if isinstance(node, ops.Call) and "scaled_dot_product" in node.target:
                    is_private &= value is node.output  # the others may be absent, or on the host
                self.ranges.setdefault(self.buffers[value], LiveRange(step, step, is_private))
            for value in uses(node):
                live = self[value]
                live.last = step - 1 if isinstance(node, ops.Free) else step
                live.users.append(node)
                if may_capture:
                    live.is_private = False
                    if aliases.is_foreign(value, *node.outputs):
                        live.last = end
            if isinstance(node, ops.Wait):
                self[node.output].last = step
        for value in graph.outputs:
            self[value].is_returned = True
            if self.buffers[value].node:  # a returned argument is to show what is stored into it
                self[value].last = end

    def __getitem__(self, value: Value) -> LiveRange:
        return self.ranges[self.buffers[value]]

    def bytes(self) -> list[int]:
        """Those that are live at each step and then at the return, without the arguments."""
        own = ((r.first, r.last, self.graph.bytes(x)) for x, r in self.ranges.items() if x.node)
        return live_bytes(own, len(self.graph.nodes) + 1)


class LiveSet:
    """Follows the live bytes while a scheduler runs the nodes in an order of its own.

    They start at 0, and fall when an argument dies too: a backward frees what was saved for it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.bytes, self.defined = graph, 0, definitions(graph)
        self.used = {node: set(map(aliases.base, uses(node))) for node in graph.nodes}
        kept = (*graph.outputs, *(store.argument for store in graph.all(ops.Store)))
        self.users_left = Counter(itertools.chain(map(aliases.base, kept), *self.used.values()))

    def during(self, node: Node) -> int:
        return self.bytes + sum(map(self.graph.bytes, self.defined[node]))

    def run(self, node: Node) -> int:
        """Returns the bytes that were live while it ran."""
        self.bytes = during = self.during(node)
        self.users_left.subtract(self.used[node])
        self.bytes -= sum(self.graph.bytes(x) for x in self.used[node] if not self.users_left[x])
        return during
