"""The `lower-kernels` pass."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch_mlir import ir

from ..dialects import dtypes, serialize, sizes
from ..dialects.diagnostics import Diagnostic
from ..dialects.graph import Graph, Node, Value
from ..dialects.target import Target
from ..transforms.base import Pass
from .cpu import CpuKernels
from .nests import from_fusion
from .nests.loops import Nest

INDEX_MARGIN = 1 << 22  # how far past a tensor's end the index of a masked lane may lie


class Kernels(Protocol):
    def add(
        self,
        name: str,
        nests: Sequence[tuple[Nest, Sequence[int]]],
        operands: int,
        symbols: list[str],
    ) -> dict[str, Any]: ...


@dataclass(frozen=True)
class LowerKernels(Pass):
    """Generate the code of each fusion and draw for the function's target, and launch it instead.

    It needs planned memory. Equal fusions share a kernel. Indices have 32 bits if that is enough
    at the sizes that were traced, unless `index-width` says 32 or 64; the launch lists the sizes
    that must be checked for that.

        %y = "melt.fusion"(%x, %destination) ({ ... })
    becomes
        %y = "melt.launch"(%x, %destination) {kernel = "pointwise_gelu_0", sizes = []}
    """

    name = "lower-kernels"
    index_width: int | None = None

    def run(self, module: ir.Operation) -> None:
        if self.index_width not in (None, 32, 64):
            raise Diagnostic(f"index width is {self.index_width}, not 32 or 64", module.location)
        lowerings: dict[Target, _Lowering] = {}
        names = {
            op.attributes["sym_name"].value
            for op in module.regions[0].blocks[0]
            if "sym_name" in op.attributes
        }
        for function in serialize.functions(module):
            graph = serialize.read(function)
            target = Target.of(graph.attrs)
            if target not in lowerings:
                lowerings[target] = _Lowering(_kernels(module, target), self.index_width, names)
            for position, node in enumerate(graph.nodes):
                with node.loc or function.location:
                    if node.op == "fusion":
                        graph.nodes[position] = lowerings[target].launch(graph, node)
                    elif node.op == "draw":
                        graph.nodes[position] = lowerings[target].draw(node)
            serialize.replace(function, graph)


def _kernels(module: ir.Operation, target: Target) -> Kernels:
    for dialect in ("arith", "gpu", "llvm", "math", "nvvm", "scf", "vector"):
        module.context.dialects[dialect]  # loads it; using a type of one that is not is a crash
    if target.is_gpu:
        from .gpu import GpuKernels

        return GpuKernels(module, target)
    return CpuKernels(module, target)


@dataclass
class _Lowering:
    kernels: Kernels
    index_width: int | None
    names: set[str]
    nests: dict[str, list[Nest]] = field(default_factory=dict)
    launches: dict[tuple[Any, ...], dict[str, Any]] = field(default_factory=dict)
    draws: dict[bool, str] = field(default_factory=dict)  # the kernels of masks and of words

    def draw(self, node: Node) -> Node:
        if not isinstance(self.kernels, CpuKernels):
            raise Diagnostic("'melt.draw' needs a CPU target", node.loc)
        if not node.destinations:
            raise Diagnostic("a draw has no destination: run 'plan-memory' first", node.loc)
        is_mask = "threshold" in node.attrs
        if is_mask not in self.draws:
            self.draws[is_mask] = self._unused("draw_mask" if is_mask else "draw_words")
            self.kernels.add_draw(self.draws[is_mask], is_mask)
        given = tuple(node.attrs[key] for key in ("count", "threshold") if key in node.attrs)
        attrs = {"kernel": self.draws[is_mask], "sizes": given, "schedules": ("draw",)}
        return Node("launch", node.inputs, node.outputs, attrs | {"effects": "random"}, node.loc)

    def launch(self, graph: Graph, fusion: Node) -> Node:
        body = fusion.body
        assert body is not None
        if len(fusion.inputs) != len(body.inputs) + len(body.outputs) or not body.outputs:
            raise Diagnostic("a fusion has no destinations: run 'plan-memory' first", fusion.loc)
        numbers = fusion.attrs.get("nests", (0,) * len(body.outputs))
        if type(numbers) is not tuple or len(numbers) != len(body.outputs):
            raise Diagnostic("'nests' needs an entry for each result", fusion.loc)
        streams = _streams_as_sizes(body)
        wired: list[tuple[Nest, Sequence[int]]] = []
        for number in dict.fromkeys(numbers):
            results = [i for i, own in enumerate(numbers) if own == number]
            part = _part(graph, fusion, [body.outputs[i] for i in results])
            in_place = [k for k, i in enumerate(results) if i in fusion.attrs.get("in_place", ())]
            key = _fingerprint(part, in_place)
            if key not in self.nests:
                self.nests[key] = [
                    self._with_index(n, fusion) for n in from_fusion.describe(part, in_place)
                ]
            positions = (
                *map(body.inputs.index, part.inputs),
                *(len(body.inputs) + i for i in results),
            )
            wired += [(nest, positions) for nest in self.nests[key]]
        identity = len(fusion.inputs), *((id(nest), positions) for nest, positions in wired)
        if identity not in self.launches:
            self.launches[identity] = self._kernel(fusion, wired)
        attrs = self.launches[identity]
        given = tuple(sizes.substitute(size, streams) for size in attrs["sizes"])
        return Node("launch", fusion.inputs, fusion.outputs, attrs | {"sizes": given}, fusion.loc)

    def _with_index(self, nest: Nest, fusion: Node) -> Nest:
        largest = max(map(nest.estimate, nest.extremes))
        fits = largest + INDEX_MARGIN < 2**31
        if self.index_width == 32 and not fits:
            message = f"index width 32 is too narrow for a tensor that spans {largest} elements"
            raise Diagnostic(message, fusion.loc)
        # A size that depends on data is known too late to compile again for it.
        is_bounded = all(name.startswith("s") for name in sizes.symbols(*nest.extremes))
        is_narrow = self.index_width == 32 or (self.index_width is None and fits and is_bounded)
        nest.index = dtypes.I32 if is_narrow else dtypes.I64
        return nest

    def _kernel(self, fusion: Node, wired: list[tuple[Nest, Sequence[int]]]) -> dict[str, Any]:
        nests = [nest for nest, _ in wired]
        schedules = tuple(dict.fromkeys(nest.schedule for nest in nests))
        name = self._name(fusion, schedules[0] if len(nests) == 1 else "pack")
        symbols = sorted({symbol for nest in nests for symbol in nest.symbols})
        attrs = {"kernel": name, "sizes": tuple(map(sizes.symbol, symbols)), "schedules": schedules}
        extremes = (n for nest in nests if nest.index is dtypes.I32 for n in nest.extremes)
        if limits := tuple(
            dict.fromkeys(n + INDEX_MARGIN for n in extremes if not isinstance(n, int))
        ):
            attrs["limits"] = limits
        return attrs | self.kernels.add(name, wired, len(fusion.inputs), symbols)

    def _name(self, fusion: Node, schedule: str) -> str:
        assert fusion.body is not None
        places = (node.loc for node in fusion.body.nodes if node.role != "view")
        sources = dict.fromkeys(loc.name_str for loc in places if isinstance(loc, ir.NameLoc))
        words = re.findall("[A-Za-z0-9]+", "_".join([schedule, *list(sources)[-3:]]))
        return self._unused("_".join(w for w in words if w != "native")[:60])

    def _unused(self, stem: str) -> str:
        number = len(self.launches)
        while f"{stem}_{number}" in self.names:
            number += 1
        self.names.add(f"{stem}_{number}")
        return f"{stem}_{number}"


def _streams_as_sizes(body: Graph) -> dict[str, int]:
    """Have the launch say which random streams to use, so that layers can share a kernel."""
    names: dict[int, str] = {}
    for node in body.nodes:
        if node.op == "random":
            name = names.setdefault(node.attrs["stream"], f"stream{len(names)}")
            node.attrs["stream"] = sizes.symbol(name)
    return {name: stream for stream, name in names.items()}


def _part(graph: Graph, fusion: Node, outputs: list[Value]) -> Graph:
    """What a fusion's body needs for some of its results."""
    assert fusion.body is not None
    needed = fusion.body.needed(outputs)
    nodes = [node for node in fusion.body.nodes if node in needed]
    inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.node is None)
    return Graph("", list(inputs), nodes, outputs, graph.attrs, loc=fusion.loc)


def _fingerprint(part: Graph, in_place: list[int]) -> str:
    values = [*part.inputs, *(value for node in part.nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    return repr(
        (
            [(value.shape, value.dtype, value.strides) for value in values],
            [(node.op, node.attrs, [numbers[x] for x in node.inputs]) for node in part.nodes],
            [numbers.get(value) for value in part.outputs],
            in_place,
        )
    )
