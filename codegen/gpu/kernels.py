"""Builds the functions of a GPU kernel.

A kernel's parameters are the address of each operand, that of the error flag, and the sizes, all
of 64 bits. Its grid and its blocks have one dimension, and each nest takes a range of the blocks.

A kernel may assume aligned operands and convenient sizes. It then has a *general variant*,
`<name>_general`, which assumes nothing. Its `melt.launch` lists the assumptions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir

from ...dialects import ops, sizes
from ...dialects.dtypes import I32, I64
from ...dialects.machines import Gpu
from ...dialects.sizes import Shape, Size
from ...dialects.target import Target
from ..emitter import control
from ..emitter.lanes import Emitter
from ..emitter.pointers import Pointer, pointer_type
from ..emitter.scope import Scope
from ..nests.kernel import Kernel
from ..nests.nest import Nest
from ..schedules import KernelSchedule, NestSchedule, apply_all
from ..schedules.fields import FieldError, require
from . import attention, pointwise, teams
from .accesses import Assumptions
from .attention.schedule import Attending
from .block import Block
from .kernel_schedule import GpuSchedule
from .memory import GpuMemory
from .schedule import Blockwise, Flat, Teams, Tiled

# What builds the code of each class of schedule.
_BUILDERS: dict[type[NestSchedule], Callable[[Scope, Block, Any], None]] = {
    Flat: pointwise.build_flat,
    Tiled: pointwise.build_tiled,
    Teams: lambda scope, block, schedule: teams.TeamLoops(scope, block, schedule).build(),
    Attending: attention.build,
}
GLOBAL_SPACE = 1
Scheduled = list[tuple[Nest, Blockwise]]


class GpuKernels:
    """Adds kernels to a `gpu.module`, which it makes with the first of them."""

    schedule_type = GpuSchedule

    def __init__(self, module: ir.Operation, target: Target, machine: Gpu) -> None:
        self.module, self.target, self.machine = module, target, machine

    @functools.cached_property
    def _body(self) -> ir.Block:
        outer = self.module.regions[0].blocks[0]
        count = sum(op.operation.name == "gpu.module" for op in outer)
        attrs = {"sym_name": ir.StringAttr.get(f"kernels{count or ''}")}
        with ir.InsertionPoint(outer):
            unit = ir.Operation.create("gpu.module", attributes=attrs, regions=1)
        with ir.InsertionPoint(body := unit.regions[0].blocks.append()):
            Block.declare()
        return body

    def add(self, launch: ops.Launch, kernel: Kernel, schedule: KernelSchedule) -> None:
        """Build the kernel that `launch` names, and tell `launch` its shapes and assumptions."""
        usual = _verified("nests", schedule.nests, kernel)
        general = _verified("general", schedule.general, kernel) if schedule.general else []
        for number, (nest, own) in enumerate(general or usual):  # what serves every launch
            if (field := own.assuming_field(nest)) is None:
                continue
            assumes = "assumes something of the launch"
            if general:
                raise FieldError(f"general[{number}].{field}", f"{assumes}, which it must not")
            raise FieldError("general", f"is missing, but 'nests[{number}].{field}' {assumes}")

        name, assumed = launch.kernel, Assumptions()
        launch.shape = self._variant(name, kernel, usual, assumed)
        self._verify_shape("nests", kernel, launch.shape)
        aligned = {
            operand
            for nest, wiring in zip(kernel.nests, kernel.wirings, strict=True)
            for buffer, operand in zip(nest.buffers, wiring.operands, strict=True)
            if buffer in assumed.aligned
        }
        if aligned or assumed.zeros or any(isinstance(own, Teams) and own.keep for _, own in usual):
            launch.general = self._variant(f"{name}_general", kernel, general, Assumptions())
            launch.aligned, launch.zeros = tuple(sorted(aligned)), tuple(assumed.zeros)
            self._verify_shape("general", kernel, launch.general)

    def _verify_shape(self, field: str, kernel: Kernel, shape: Shape) -> None:
        """At the sizes that were traced."""
        blocks, _, shared = (sizes.estimate(n, kernel.hints) for n in shape)
        if shared > self.machine.shared_bytes:
            most = f"a block may have {self.machine.shared_bytes}"
            raise FieldError(field, f"needs {shared} bytes of shared memory, but {most}")
        if blocks >= 2**31:
            raise FieldError(field, f"needs {blocks} blocks, which is more than a grid may have")

    def _variant(
        self, name: str, kernel: Kernel, scheduled: Scheduled, assumed: Assumptions
    ) -> Shape:
        """Build one function, and return the shape of its launch."""
        for nest, schedule in scheduled:
            assumed.assume_zero(schedule.zeros(nest))
        operands, symbols, threads = kernel.operands, kernel.symbols, scheduled[0][1].threads
        entry = self._function(name, operands + 1, len(symbols), threads)
        if isinstance(scheduled[0][1], Attending):  # or ptxas might spill, to fit more blocks
            entry.owner.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(
                ir.IntegerType.get_signless(32), 1
            )
        first: Size = 0
        shared: Size = 0
        with ir.InsertionPoint(entry):
            emit, arguments = Emitter(self.target, entry), list(entry.arguments)
            given = arguments[operands + 1 :]
            known = {s: emit.wrap(x, I64) for s, x in zip(symbols, given, strict=True)}
            for (nest, schedule), wiring in zip(scheduled, kernel.wirings, strict=True):
                pairs = zip(nest.buffers, wiring.operands, strict=True)
                pointers = {b: Pointer(emit, arguments[i], b.dtype) for b, i in pairs}
                flag = Pointer(emit, arguments[operands], I32)
                memory = GpuMemory(pointers, flag, assumed, " or ".join(kernel.fallible) or name)
                scope, mapping = Scope(emit, nest, memory, known), schedule.mapping(nest)
                block = Block(scope, mapping, scope.first(first, I32))
                with control.when(block.is_among(mapping.blocks) if len(scheduled) > 1 else None):
                    _BUILDERS[type(schedule)](scope, block, schedule)
                first, shared = first + mapping.blocks, sizes.maximum(shared, block.shared_bytes)
            emit.op("gpu.return", [], [])
        return first, threads, shared

    def _function(self, name: str, pointers: int, integers: int, threads: int) -> ir.Block:
        types = [pointer_type(GLOBAL_SPACE)] * pointers
        types += [ir.IntegerType.get_signless(64)] * integers
        attrs = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            "kernel": ir.UnitAttr.get(),
            "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
        }
        with ir.InsertionPoint(self._body):
            function = ir.Operation.create("gpu.func", attributes=attrs, regions=1)
        return function.regions[0].blocks.append(*types)


def _verified(field: str, schedules: Sequence[Any], kernel: Kernel) -> Scheduled:
    """The nests of one variant, each with its schedule."""
    nests = apply_all(field, schedules, kernel.nests)
    first = schedules[0].threads
    for number, threads in enumerate(own.threads for own in schedules):
        require(threads == first, f"{field}[{number}].threads", threads, f"the first has {first}")
    return list(zip(nests, schedules, strict=True))
