import re
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from ..dialects import machines, ops, serialize, sizes
from ..dialects.diagnostics import Diagnostic, OptionError
from ..dialects.graph import Graph
from ..dialects.sizes import Size
from ..dialects.target import Target
from ..transforms.base import Pass
from . import choose_schedules
from .cpu.kernels import CpuKernels
from .gpu.kernels import GpuKernels
from .nests.kernel import Kernel, kernel_of
from .nests.nest import Nest
from .schedules import INDEX_MARGIN, KernelSchedule, NestSchedule, fields


@dataclass(frozen=True)
class LowerKernels(Pass):
    """Generate the code of each fusion and draw for the function's target, and launch it instead.

    It needs planned memory. It obeys each fusion's schedule, or names the field that it cannot
    obey. A fusion without one gets what `choose-schedules` would give it with this `index-width`.
    Equal fusions with equal schedules share a kernel. With 32-bit indices, the launch lists the
    sizes that must be checked.

        %y = "melt.fusion"(%x, %destination) ({ ... }) {schedule = {...}}
    becomes
        %y = "melt.launch"(%x, %destination) {kernel = "pointwise_gelu_0", sizes = []}
    """

    name = "lower-kernels"
    index_width: int | None = None

    def run(self, module: ir.Operation) -> None:
        choose_schedules.check_index_width(self.index_width, module.location)
        lowerings: dict[Target, _Lowering] = {}
        body = module.regions[0].blocks[0]
        names = {op.attributes["sym_name"].value for op in body if "sym_name" in op.attributes}
        for function in serialize.functions(module):
            graph = serialize.read(function)
            target, has_several = graph.target, len(graph.all(ops.Fusion)) > 1
            if target not in lowerings:
                lowerings[target] = _Lowering(module, target, self.index_width, names)
            for position, node in enumerate(graph.nodes):
                with node.loc or function.location:
                    if isinstance(node, ops.Fusion):
                        graph.nodes[position] = lowerings[target].launch(graph, node)
                    elif isinstance(node, ops.Draw):
                        graph.nodes[position] = lowerings[target].draw(node)
            kernels = lowerings[target].kernels
            if isinstance(kernels, CpuKernels) and has_several:
                with function.location:
                    kernels.teams.add_runner()
            serialize.replace(function, graph)


class _Lowering:
    """Adds the kernels for one target to a module, whose symbols have the `names`."""

    def __init__(
        self, module: ir.Operation, target: Target, index_width: int | None, names: set[str]
    ) -> None:
        for dialect in ("arith", "cf", "gpu", "llvm", "math", "nvvm", "scf", "vector"):
            module.context.dialects[dialect]  # loads it; using a type of one that is not is a crash
        self.target, self.index_width, self.names = target, index_width, names
        machine = target.machine
        self.kernels: CpuKernels | GpuKernels
        if isinstance(machine, machines.Gpu):
            self.kernels = GpuKernels(module, target, machine)
        else:
            self.kernels = CpuKernels(module, target, machine)
        self.launches: dict[tuple[Any, ...], ops.Launch] = {}  # without operands or results
        self.draws: dict[str, str] = {}  # the kernels of masks and of words

    def draw(self, node: ops.Draw) -> ops.Launch:
        if not isinstance(self.kernels, CpuKernels):
            raise Diagnostic("'melt.draw' needs a CPU target", node.loc)
        if not node.destinations:
            raise Diagnostic("a draw has no destination: run 'plan-memory' first", node.loc)
        stem = "draw_words" if node.threshold is None else "draw_mask"
        if stem not in self.draws:
            self.draws[stem] = self._unused(stem)
            self.kernels.add_draw(self.draws[stem], is_mask=node.threshold is not None)
        given = (node.count,) if node.threshold is None else (node.count, node.threshold)
        name = self.draws[stem]
        launch = ops.Launch(node.inputs, node.outputs, node.loc, kernel=name, sizes=given)
        launch.schedules, launch.effects = ("draw",), "random"
        return launch

    def launch(self, graph: Graph, fusion: ops.Fusion) -> ops.Launch:
        kernel = kernel_of(graph, fusion)
        identity = kernel.operands, kernel.wirings, kernel.fallible, repr(fusion.schedule)
        if identity not in self.launches:
            try:
                self.launches[identity] = self._build(fusion, kernel)
            except fields.FieldError as error:
                message = f"schedule field '{error.path}' {error.problem}"
                raise Diagnostic(message, fusion.loc) from None
        launch = self.launches[identity].clone(fusion.inputs, fusion.outputs)
        launch.loc = fusion.loc
        launch.sizes = tuple(sizes.substitute(size, kernel.streams) for size in launch.sizes)
        return launch

    def _schedule(self, fusion: ops.Fusion, kernel: Kernel) -> KernelSchedule:
        if fusion.schedule is None:
            return choose_schedules.choose(kernel, self.target, self.index_width, fusion.loc)
        cls = self.kernels.schedule_type
        schedule: KernelSchedule = fields.from_data(cls, fusion.schedule, cls.kinds)
        for each in (*schedule.nests, *schedule.general):
            if self.index_width not in (None, each.index_width):
                said = f"the schedule says {each.index_width}"
                raise OptionError(f"index width is {self.index_width}, but {said}", fusion.loc)
        return schedule

    def _build(self, fusion: ops.Fusion, kernel: Kernel) -> ops.Launch:
        schedule = self._schedule(fusion, kernel)
        kinds = list(map(_reported_kind, kernel.nests, schedule.nests))
        name = self._name(fusion, kinds[0] if len(kinds) == 1 else "horizontal")
        launch = ops.Launch([], [], kernel=name, sizes=tuple(map(sizes.symbol, kernel.symbols)))
        self.kernels.add(launch, kernel, schedule)
        launch.schedules, launch.limits = tuple(dict.fromkeys(kinds)), _limits(kernel, schedule)
        return launch

    def _name(self, fusion: ops.Fusion, kind: str) -> str:
        places = (node.loc for node in fusion.body.nodes if node.role != "view")
        sources = dict.fromkeys(loc.name_str for loc in places if isinstance(loc, ir.NameLoc))
        words = re.findall("[A-Za-z0-9]+", "_".join([kind, *list(sources)[-3:]]))
        return self._unused("_".join(w for w in words if w != "native")[:60])

    def _unused(self, stem: str) -> str:
        number = len(self.launches)
        while f"{stem}_{number}" in self.names:
            number += 1
        self.names.add(f"{stem}_{number}")
        return f"{stem}_{number}"


def _reported_kind(nest: Nest, schedule: NestSchedule) -> str:
    """Staging is a way to run any kind of work. For pointwise work, it comes to a transpose."""
    if schedule.kind == "staged":
        return "transpose" if nest.kind == "pointwise" else nest.kind
    return nest.kind if nest.kind == "scatter" else schedule.kind


def _limits(kernel: Kernel, schedule: KernelSchedule) -> tuple[Size, ...]:
    """The dynamic sizes that must stay below 2^31."""
    limits: dict[Size, None] = {}
    for variant in (schedule.nests, schedule.general):
        for nest, each in zip(kernel.nests, variant, strict=False):
            if each.index_width == 32:
                dynamic = (n for n in each.extremes(nest) if not isinstance(n, int))
                limits.update((n + INDEX_MARGIN, None) for n in dynamic)
    return tuple(limits)
