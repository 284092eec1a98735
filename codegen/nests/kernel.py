"""The loop nests of a whole fusion, which run side by side in one kernel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir

from ...dialects import ops, sizes
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value, upstream
from ...dialects.sizes import Size
from . import from_fusion
from .nest import Nest

# Choosing schedules and lowering both need each nest, and building it twice would be slow.
_BUILT: dict[str, Nest] = {}
_MOST_BUILT = 1024


class Wiring(NamedTuple):
    key: str  # equal for equal nests
    operands: tuple[int, ...]  # for each buffer of the nest, its position in the launch


@dataclass(frozen=True)
class Kernel:
    nests: tuple[Nest, ...]
    wirings: tuple[Wiring, ...]  # one for each nest; equal fusions have equal ones
    operands: int  # how many the launch has
    streams: dict[str, Size]  # the random stream that each of these size symbols stands for
    hints: dict[str, int]
    fallible: tuple[str, ...]  # the operators that can fail, on a GPU, whose assertions name them

    @property
    def symbols(self) -> list[str]:
        """The sizes that the kernel is given."""
        return sorted({symbol for nest in self.nests for symbol in nest.symbols})


def kernel_of(graph: Graph, fusion: ops.Fusion) -> Kernel:
    """The fusion's body is left with symbols for its random streams, and must not be written."""
    body = fusion.body
    if not fusion.destinations:
        raise Diagnostic("a fusion has no destinations: run 'plan-memory' first", fusion.loc)
    numbers = fusion.nests or (0,) * len(body.outputs)
    streams = _streams_as_sizes(body)
    nests, wirings, parts = [], [], _Parts(graph, fusion)
    places = {x: position for position, x in enumerate(body.inputs)}
    for number in dict.fromkeys(numbers):
        results = [i for i, own in enumerate(numbers) if own == number]
        in_place = [k for k, i in enumerate(results) if i in fusion.in_place]
        for part, start in parts.giving([body.outputs[i] for i in results]):
            operands = (*map(places.__getitem__, part.inputs), *(len(places) + i for i in results))
            fingerprint = _fingerprint(part, in_place, start)
            nests.append(_nest(part, in_place, start, fingerprint))
            wirings.append(Wiring(fingerprint, operands))
    fallible = _fallible(body) if graph.target.is_gpu else ()
    return Kernel(tuple(nests), tuple(wirings), len(fusion.inputs), streams, graph.hints, fallible)


def _fallible(body: Graph) -> tuple[str, ...]:
    places = (node.loc for node in body.nodes if node.can_fail)
    return tuple(dict.fromkeys(loc.name_str for loc in places if isinstance(loc, ir.NameLoc)))


def _nest(part: Graph, in_place: Sequence[int], start: Size, fingerprint: str) -> Nest:
    if (found := _BUILT.get(fingerprint)) is None:
        if len(_BUILT) >= _MOST_BUILT:
            _BUILT.clear()
        found = _BUILT[fingerprint] = from_fusion.build_nest(part, in_place, start)
    return found


def _streams_as_sizes(body: Graph) -> dict[str, Size]:
    """Have the launch say which random streams to use, so that layers can share a kernel."""
    names: dict[Size, str] = {}
    for node in body.nodes:
        if isinstance(node, ops.Random):
            name = names.setdefault(node.stream, f"stream{len(names)}")
            node.stream = sizes.symbol(name)
    return {name: stream for stream, name in names.items()}


class _Parts:
    """Cuts from a fusion's body what one nest computes, in a time that goes by the part's size."""

    def __init__(self, graph: Graph, fusion: ops.Fusion) -> None:
        self.graph, self.loc = graph, fusion.loc
        self.positions = {node: position for position, node in enumerate(fusion.body.nodes)}

    def giving(self, outputs: list[Value]) -> Iterator[tuple[Graph, Size]]:
        """Each piece of an uneven concatenation is a part of its own, which has a start."""
        whole = outputs[0].made_by(ops.Concat)
        if len(outputs) > 1 or whole is None or not from_fusion.is_uneven(whole):
            yield self._graph(self._needed(outputs), outputs), 0
            return
        start: Size = 0
        for piece in whole.parts:
            alone = whole.clone([piece])
            yield self._graph([*self._needed([piece]), alone], alone.outputs), start
            start += piece.shape[whole.axis]

    def _needed(self, values: list[Value]) -> list[Node]:
        return sorted(upstream((x.node for x in values), {}), key=self.positions.__getitem__)

    def _graph(self, nodes: list[Node], outputs: list[Value]) -> Graph:
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.node is None)
        return Graph("", list(inputs), nodes, outputs, self.graph.attrs, loc=self.loc)


def _fingerprint(part: Graph, in_place: Sequence[int], start: Size) -> str:
    """All that its nest depends on."""
    text = repr((_structure(part), in_place, start, part.target))
    used = part.hints.keys() & re.findall(r"\w+", text) if part.hints else ()
    return text + repr([(name, part.hints[name]) for name in sorted(used)])


def _structure(graph: Graph) -> tuple[object, ...]:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    return (
        [(value.shape, value.dtype, value.strides) for value in values],
        [(node.op, node.attrs, [numbers[x] for x in node.inputs]) for node in graph.nodes],
        [_structure(node.body) for node in graph.nodes if node.body],
        [numbers.get(value) for value in graph.outputs],
    )
