import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from ..dialects import dtypes, ops, serialize, sizes
from ..dialects.graph import Graph, Node, Value
from ..dialects.machines import Cpu
from ..dialects.machines.cpus import LINE_BYTES
from ..dialects.sizes import Size
from .analysis import peak
from .base import Pass


@dataclass(frozen=True)
class PlanRuns(Pass):
    """Move allocation out from between a CPU's kernels, so that one native call can run them.

    It needs planned memory. A *run* is a stretch of kernels with no other work between them. What
    outlives it is allocated before it, and what it inherits is freed after it. Its temporaries lie
    in one *arena*, where those that are not alive together share a place.

        %a = "melt.empty"()                 %arena = "melt.empty"()
        %t = "melt.fusion"(%x, %a)          %b = "melt.empty"()
        "melt.free"(%x)             ->      %a = "melt.empty"(%arena) {offset = 0}
        %b = "melt.empty"()                 %t = "melt.fusion"(%x, %a)
        %y = "melt.fusion"(%t, %b)          %y = "melt.fusion"(%t, %b)
        "melt.free"(%t, %a)                 "melt.free"(%t, %a)
                                            "melt.free"(%x, %arena)

    That holds memory for longer, so a stretch is cut in two until it fits under the peak that the
    step has anyway. Unless it is to be `exact`, as a memory budget needs, a step of static sizes
    may pass that by 256 KiB, and one with no backward by a half.
    """

    name = "plan-runs"
    exact: bool = False

    def run(self, module: ir.Operation) -> None:
        functions = list(serialize.functions(module))
        graphs = [serialize.read(function) for function in functions]
        curves = peak.timeline(*graphs)
        most = max(map(max, curves), default=0)
        is_training = any(graph.name == "backward" for graph in graphs)
        for function, graph, curve in zip(functions, graphs, curves, strict=True):
            machine = graph.target.machine
            is_planned = any(node.offset is not None for node in graph.all(ops.Empty))
            if not isinstance(machine, Cpu) or is_planned or len(graph.all(ops.Fusion)) < 2:
                continue
            if graph.name == "prepare":
                continue
            limit = max(curve) if graph.branch else most
            if not self.exact:
                limit += 0 if is_training else limit // 2
                limit += 0 if graph.hints else machine.run_slack_bytes
            graph.nodes = list(_Planner(graph, machine, curve, limit).nodes())
            serialize.replace(function, graph)


@dataclass
class _Run:
    nodes: list[Node]
    outliving: list[ops.Empty] = field(default_factory=list)
    slots: list[Size] = field(default_factory=list)  # the bytes of each place in the arena
    temporaries: dict[Value, int] = field(default_factory=dict)  # the slot of each buffer


class _Planner:
    """`curve` has the bytes that are held on entry and at each node."""

    def __init__(self, graph: Graph, machine: Cpu, curve: list[int], limit: int) -> None:
        self.graph, self.machine, self.curve, self.limit = graph, machine, curve, limit
        self.buffers = graph.buffers()
        self.ends: dict[Value, int] = {}  # the last step that names each buffer
        for step, node in enumerate(graph.nodes):
            self.ends.update((self.buffers[x], step) for x in (*node.inputs, *node.outputs))
        self.ends.update((self.buffers[x], len(graph.nodes)) for x in graph.outputs)

    def nodes(self) -> Iterator[Node]:
        nodes = self.graph.nodes
        for may_join, group in itertools.groupby(range(len(nodes)), lambda i: _may_join(nodes[i])):
            steps = list(group)
            if may_join:
                yield from self._stretch(range(steps[0], steps[-1] + 1))
            else:
                yield from (nodes[step] for step in steps)

    def _stretch(self, steps: range) -> Iterator[Node]:
        nodes = self.graph.nodes
        kernels = [step for step in steps if isinstance(nodes[step], ops.Fusion)]
        if len(kernels) < 2:
            yield from nodes[steps.start : steps.stop]
            return
        run = self._lay_out(steps)
        if self._fits(run, steps.start):
            yield from self._rewritten(run)
            return
        quarter = len(kernels) // 4
        middle = kernels[quarter : len(kernels) - quarter - 1]
        cut = min((self._after_frees(step) for step in middle), key=self.curve.__getitem__)
        yield from self._stretch(range(steps.start, cut))
        yield from self._stretch(range(cut, steps.stop))

    def _after_frees(self, kernel: int) -> int:
        step = kernel + 1
        while isinstance(self.graph.nodes[step], ops.Free):
            step += 1
        return step

    def _lay_out(self, steps: range) -> _Run:
        run, idle = _Run(self.graph.nodes[steps.start : steps.stop]), list[int]()
        for step, node in zip(steps, run.nodes, strict=True):
            if isinstance(node, ops.Empty) and not node.reused:
                size = _bytes(node.output)  # which may be negative for a tensor with no elements
                if self.ends[node.output] < steps.stop and sizes.is_nonnegative(size):
                    run.temporaries[node.output] = self._take(run.slots, idle, size)
                else:
                    run.outliving.append(node)
            for buffer in dict.fromkeys(self.buffers[x] for x in node.inputs):
                if buffer in run.temporaries and self.ends[buffer] == step:
                    idle.append(run.temporaries[buffer])
        return run

    def _take(self, slots: list[Size], idle: list[int], size: Size) -> int:
        """The tightest slot that is idle, or else the largest, which grows. The last is cached."""
        known, estimate = list(reversed(idle)), self.graph.estimate
        fitting = [slot for slot in known if sizes.is_nonnegative(slots[slot] - size)]
        smaller = [slot for slot in known if sizes.is_nonnegative(size - slots[slot])]
        if fitting:
            slot = min(fitting, key=lambda slot: estimate(slots[slot]))
        elif smaller:
            slot = max(smaller, key=lambda slot: estimate(slots[slot]))
            slots[slot] = size
        else:
            slots.append(size)
            return len(slots) - 1
        idle.remove(slot)
        return slot

    def _fits(self, run: _Run, start: int) -> bool:
        arena = self.graph.estimate(_offsets(run.slots)[-1])
        outliving = sum(self.graph.estimate(_bytes(node.output)) for node in run.outliving)
        is_small = arena <= self.machine.most_arena_bytes
        return is_small and self.curve[start] + arena + outliving <= self.limit

    def _rewritten(self, run: _Run) -> Iterator[Node]:
        *offsets, total = _offsets(run.slots)
        loc, freed = run.nodes[0].loc, list[Value]()
        arena = ops.Empty([], [Value((total,), dtypes.U8)], loc)
        if run.temporaries:
            yield arena
        yield from run.outliving
        hoisted = set[Node](run.outliving)
        for node in (node for node in run.nodes if node not in hoisted):
            if isinstance(node, ops.Free):
                freed += (x for x in node.inputs if self.buffers[x] not in run.temporaries)
                node.inputs = [x for x in node.inputs if self.buffers[x] in run.temporaries]
            elif isinstance(node, ops.Empty) and node.output in run.temporaries:
                node.inputs, node.offset = [arena.output], offsets[run.temporaries[node.output]]
            if node.inputs or node.outputs:
                yield node
        if run.temporaries:
            freed.append(arena.output)
        if freed:
            yield ops.Free(freed, [], run.nodes[-1].loc)


def _may_join(node: Node) -> bool:
    return isinstance(node, ops.Fusion | ops.Alias | ops.Empty | ops.Free | ops.Global | ops.Size)


def _bytes(value: Value) -> Size:
    return value.span * value.dtype.bytes


def _offsets(slots: Sequence[Size]) -> list[Size]:
    """Each slot starts a cache line. The last entry is the end of all."""
    padded = (sizes.ceildiv(size, LINE_BYTES) * LINE_BYTES for size in slots)
    return list(itertools.accumulate(padded, initial=0))
