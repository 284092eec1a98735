"""Builds the functions of a CPU kernel: its entry, a thread's share, and one for each nest.

A kernel is `i64 kernel(i64 *arguments, i64 *run)`. The arguments are the number of threads, the
address of each operand, and the sizes. One that draws also takes the addresses of the generator's
state before and after, and one that multiplies matrices that of a workspace for all its threads.
`run` is null unless it is part of one: see `teams`. It returns 0, or the code of a device error.
"""

from collections.abc import Callable
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from ...dialects import ops, sizes
from ...dialects.dtypes import I64, U8
from ...dialects.machines import Cpu
from ...dialects.target import Target
from ..emitter import control
from ..emitter.pointers import Pointer
from ..emitter.scope import Scope
from ..nests.kernel import Kernel
from ..nests.nest import Nest
from ..schedules import KernelSchedule, NestSchedule, apply_all, fields
from . import twister
from .accesses.memory import CpuMemory
from .attention import loops as attention_loops
from .attention import workspace as attention_workspace
from .attention.schedule import Attending
from .column_scans import ColumnScanLoops
from .convolutions import workspace as convolution_workspace
from .convolutions.forward import Forward
from .convolutions.gradient import FilterGradient
from .convolutions.schedule import Convolving
from .functions import Functions
from .interior_loops import InteriorLoops
from .kernel_schedule import CpuSchedule
from .loops import NestLoops
from .products.loops import ProductLoops
from .products.schedule import Blocked
from .products.workspace import Workspace
from .schedule import Tiled, Vectorised
from .staging.loops import StagedLoops, StagedMemory
from .staging.schedule import Staged
from .teams import ARGUMENTS, Teams, Work
from .tiles import TiledLoops

# What builds the code of each class of schedule.
_BUILDERS: dict[type[NestSchedule], Callable[[Scope, Any, Any], NestLoops]] = {
    Vectorised: NestLoops,
    Tiled: TiledLoops,
    Staged: StagedLoops,
}


class CpuKernels:
    """Adds kernels to a module. A nest that several kernels contain is built once."""

    schedule_type = CpuSchedule

    def __init__(self, module: ir.Operation, target: Target, machine: Cpu) -> None:
        self.machine, self.functions = machine, Functions(module, target)
        self.teams = Teams(self.functions)
        self.nests: dict[tuple[Any, NestSchedule], str] = {}  # their functions, by their keys

    def add(self, launch: ops.Launch, kernel: Kernel, schedule: KernelSchedule) -> None:
        """Build the kernel that `launch` names."""
        assert isinstance(schedule, CpuSchedule)
        name, nests = launch.kernel, apply_all("nests", schedule.nests, kernel.nests)
        schedule.verify(self.machine)
        with fields.inside("nests[0]"):
            launch.workspace = workspace_bytes(nests[0], schedule.nests[0], self.machine)
        places = {symbol: 1 + kernel.operands + i for i, symbol in enumerate(kernel.symbols)}

        def workspaces(arguments: Pointer) -> Pointer:
            return arguments.at(1 + kernel.operands + len(places)).follow(U8)

        functions = [
            self._nest(f"{name}.nest{number}", nest, kernel.wirings[number].key, own)
            for number, (nest, own) in enumerate(zip(nests, schedule.nests, strict=True))
        ]
        with self.functions.define_brief(f"{name}.share", 1, 2) as ((frame,), team):
            arguments = frame.at(ARGUMENTS).follow(I64)
            for nest, wiring, function in zip(nests, kernel.wirings, functions, strict=True):
                pointers = [arguments.at(1 + i).follow(U8) for i in wiring.operands]
                known = [arguments.at(places[symbol]).read() for symbol in nest.symbols]
                if nest.factors:
                    pointers.append(workspaces(arguments))
                control.call(function, [frame, *pointers, *team, *known])

        def work(arguments: Pointer) -> Work:
            known = {symbol: arguments.at(place).read() for symbol, place in places.items()}
            scope = Scope(arguments.emit, nests[0], CpuMemory({}, arguments), known)
            is_large = scope.first(sum(map(_work, nests), start=0), I64) >= schedule.parallel_work
            lent = workspaces(arguments) if launch.workspace else arguments
            return Work(f"{name}.share", schedule.shares, is_large, lent, launch.workspace)

        self._entry(name, work)

    def add_draw(self, name: str, is_mask: bool) -> None:
        """Build the kernel `name`. It takes its result, a count and, for a mask, a threshold."""
        with self.functions.define(f"{name}.share", 1, 2) as ((frame,), team):
            arguments, states = frame.at(ARGUMENTS).follow(I64), 4 if is_mask else 3
            out, before, after = (arguments.at(i).follow(U8) for i in (1, states, states + 1))
            count, threshold = arguments.at(2).read(), arguments.at(3).read() if is_mask else None
            twister.Twister(out, count, threshold).build(before, after, *team)

        def work(arguments: Pointer) -> Work:
            words = twister.words_for(arguments.at(2).read(), is_mask)
            return Work(f"{name}.share", 1, words >= self.machine.parallel_words, arguments, 0)

        self._entry(name, work)

    def _nest(self, name: str, nest: Nest, key: Any, schedule: NestSchedule) -> str:
        """The name of a function that runs one share of the nest: `name`, if none does yet."""
        if self.nests.setdefault((key, schedule), name) != name:
            return self.nests[key, schedule]
        has_workspace = bool(nest.factors)
        counts = 1 + len(nest.buffers) + has_workspace, 2 + len(nest.symbols)
        with self.functions.define(name, *counts) as ((frame, *addresses), (share, shares, *given)):
            pointers = {b: x.view(b.dtype) for b, x in zip(nest.buffers, addresses, strict=False)}
            known = dict(zip(nest.symbols, given, strict=False))
            memory = (StagedMemory if isinstance(schedule, Staged) else CpuMemory)(pointers, frame)
            scope = Scope(frame.emit, nest, memory, known)
            team = share, shares
            if isinstance(schedule, Attending):
                attention_loops.build(scope, schedule, self.functions, addresses[-1], team)
            elif isinstance(schedule, Convolving):
                loops = (
                    FilterGradient if nest.convolution and nest.convolution.is_gradient else Forward
                )
                loops(scope, schedule, self.functions, addresses[-1], team).build()
            elif isinstance(schedule, Blocked):
                ProductLoops(scope, schedule, self.functions, addresses[-1], team).build()
            elif isinstance(schedule, Vectorised) and schedule.scanned_columns:
                ColumnScanLoops(scope, memory, schedule).build(share, shares)
            elif isinstance(schedule, Vectorised) and schedule.margins:
                InteriorLoops(scope, memory, schedule).build(share, shares)
            else:
                _BUILDERS[type(schedule)](scope, memory, schedule).build(share, shares)
        return name

    def _entry(self, name: str, work: Callable[[Pointer], Work]) -> None:
        with self.functions.define_brief(name, 2, 0, [self.functions.i64]) as ((arguments, run), _):
            func.ReturnOp([self.teams.launch(arguments, run, work(arguments))])


def workspace_bytes(nest: Nest, schedule: NestSchedule, machine: Cpu) -> int:
    """What the launch lends each thread."""
    if isinstance(schedule, Attending):
        return attention_workspace.Workspace(nest, schedule, machine).size
    if isinstance(schedule, Convolving):
        return convolution_workspace.Workspace(nest, schedule, machine).size
    return Workspace(nest, schedule, machine).size if isinstance(schedule, Blocked) else 0


def _work(nest: Nest) -> sizes.Size:
    """What `parallel_work` counts: half a unit for an instruction, and four for an access."""
    accesses = sum(scalar.kind == "load" for scalar in nest.scalars()) + len(nest.stores)
    each: sizes.Size = 4 * accesses + sum(scalar.cost for scalar in nest.scalars()) // 2
    if nest.attention:
        depths = (lhs.axes[-1].extent for lhs, _ in nest.attention.scores)
        return nest.volume() * (each + sum(depths, start=0))  # its sums take about as long again
    if own := nest.convolution:
        positions = sizes.product(window.positions for window in own.windows)
        terms = own.groups * own.columns * own.channels * own.taps
        packing = sum(map(_work, own.factors), start=0)
        return nest.volume() * each + (positions * terms + packing) // 4
    if nest.products is None:
        return nest.volume() * each
    each += len(nest.products.pairs) * nest.products.inner // 4  # nothing stalls a multiply-add
    return nest.volume() * each + sum(map(_work, nest.products.factors), start=0) // 4
