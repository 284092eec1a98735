"""The loop nests of a whole fusion, which run side by side in one kernel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Value
from ...dialects.sizes import Size
from . import from_fusion
from .nest import Nest

# Choosing schedules and lowering both need each nest, and building it twice would be slow.
_BUILT: dict[str, list[Nest]] = {}
_MOST_BUILT = 1024


class Wiring(NamedTuple):
    key: tuple[str, int]  # equal for equal nests
    operands: tuple[int, ...]  # for each buffer of the nest, its position in the launch


@dataclass(frozen=True)
class Kernel:
    nests: tuple[Nest, ...]
    wirings: tuple[Wiring, ...]  # one for each nest; equal fusions have equal ones
    operands: int  # how many the launch has
    streams: dict[str, Size]  # the random stream that each of these size symbols stands for
    hints: dict[str, int]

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
    nests, wirings = [], []
    for number in dict.fromkeys(numbers):
        results = [i for i, own in enumerate(numbers) if own == number]
        part = _part(graph, fusion, [body.outputs[i] for i in results])
        in_place = [k for k, i in enumerate(results) if i in fusion.in_place]
        operands = (*map(body.inputs.index, part.inputs), *(len(body.inputs) + i for i in results))
        fingerprint = _fingerprint(part, in_place)
        for position, nest in enumerate(_nests(part, in_place, fingerprint)):
            nests.append(nest)
            wirings.append(Wiring((fingerprint, position), operands))
    return Kernel(tuple(nests), tuple(wirings), len(fusion.inputs), streams, graph.hints)


def _nests(part: Graph, in_place: Sequence[int], fingerprint: str) -> list[Nest]:
    if (found := _BUILT.get(fingerprint)) is None:
        if len(_BUILT) >= _MOST_BUILT:
            _BUILT.clear()
        found = _BUILT[fingerprint] = from_fusion.build_nests(part, in_place)
    return found


def _streams_as_sizes(body: Graph) -> dict[str, Size]:
    """Have the launch say which random streams to use, so that layers can share a kernel."""
    names: dict[Size, str] = {}
    for node in body.nodes:
        if isinstance(node, ops.Random):
            name = names.setdefault(node.stream, f"stream{len(names)}")
            node.stream = sizes.symbol(name)
    return {name: stream for stream, name in names.items()}


def _part(graph: Graph, fusion: ops.Fusion, outputs: list[Value]) -> Graph:
    """What a fusion's body needs for some of its results."""
    needed = fusion.body.needed(outputs)
    nodes = [node for node in fusion.body.nodes if node in needed]
    inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.node is None)
    return Graph("", list(inputs), nodes, outputs, graph.attrs, loc=fusion.loc)


def _fingerprint(part: Graph, in_place: Sequence[int]) -> str:
    """All that its nests depend on."""
    text = repr((_structure(part), in_place, part.target))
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
