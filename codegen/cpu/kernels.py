"""Builds the functions of a CPU kernel: its entry, its team of threads, and one for each nest.

A kernel is `i64 kernel(i64 *arguments)`. The arguments are the number of threads, the address of
each operand, and the sizes. It returns 0, or the code of a device error. One that draws also takes
the addresses of the generator's state before and after.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from ...dialects import ops, sizes
from ...dialects.dtypes import I32, I64
from ...dialects.machines import Cpu
from ...dialects.target import Target
from ..emitter import casts, control
from ..emitter.lanes import Emitter, Lanes
from ..emitter.scope import Scope
from ..nests.kernel import Kernel
from ..nests.nest import Nest
from ..schedules import KernelSchedule, NestSchedule, apply_all
from . import twister
from .loops import NestLoops
from .memory import CpuMemory
from .schedule import CpuSchedule, Tiled, Vectorised
from .tiles import TiledLoops

# What builds the code of each class of schedule.
_BUILDERS: dict[type[NestSchedule], Callable[[Scope, CpuMemory, Any], NestLoops]] = {
    Vectorised: NestLoops,
    Tiled: TiledLoops,
}
_ADD, _MONOTONIC = 1, 2  # as `llvm.atomicrmw` numbers them


class CpuKernels:
    """Adds kernels to a module. A nest that several kernels contain is built once."""

    schedule_type = CpuSchedule

    def __init__(self, module: ir.Operation, target: Target, machine: Cpu) -> None:
        self.body, self.target, self.machine = module.regions[0].blocks[0], target, machine
        self.i32, self.i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        self.pointer = control.pointer_type()
        self.functions: dict[tuple[Any, NestSchedule], str] = {}  # by the key of their nest
        self.is_declared = False

    def _declare(self) -> None:
        if self.is_declared:
            return
        self.is_declared = True
        team = ir.FunctionType.get([self.pointer], [])
        declared = {
            op.attributes["sym_name"].value for op in self.body if "sym_name" in op.attributes
        }
        for name, signature in {
            "GOMP_parallel": ([team, self.pointer, self.i32, self.i32], []),
            "omp_get_thread_num": ([], [self.i32]),
            "omp_get_num_threads": ([], [self.i32]),
            "aligned_alloc": ([self.i64, self.i64], [self.pointer]),
            "free": ([self.pointer], []),
        }.items():
            if name not in declared:
                func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(self.body))

    @contextlib.contextmanager
    def _function(
        self, name: str, inputs: Sequence[ir.Type], results: Sequence[ir.Type] = ()
    ) -> Iterator[tuple[Emitter, list[ir.Value]]]:
        function = func.FuncOp(name, (inputs, results), ip=ir.InsertionPoint(self.body))
        function.attributes["melt.kernel"] = ir.UnitAttr.get()
        block = function.add_entry_block()
        with ir.InsertionPoint(block):
            yield Emitter(self.target, block), list(block.arguments)
            if not results:
                func.ReturnOp([])

    def add(self, launch: ops.Launch, kernel: Kernel, schedule: KernelSchedule) -> None:
        """Build the kernel that `launch` names."""
        assert isinstance(schedule, CpuSchedule)
        name, nests = launch.kernel, apply_all("nests", schedule.nests, kernel.nests)
        schedule.verify(self.machine)
        self._declare()
        functions = []
        for number, (nest, own) in enumerate(zip(nests, schedule.nests, strict=True)):
            key = kernel.wirings[number].key, own
            if key not in self.functions:
                self.functions[key] = f"{name}.nest{number}"
                self._nest(self.functions[key], nest, own)
            functions.append(self.functions[key])
        self._share(name, kernel, functions)
        self._team(name, schedule.shares)

        def is_large(memory: CpuMemory, word: Callable[[int], Lanes]) -> Lanes:
            known = {s: word(1 + kernel.operands + i) for i, s in enumerate(kernel.symbols)}
            work = sum(map(_work, nests), start=0)
            scope = Scope(memory.emit, nests[0], memory, known)
            return scope.first(work, I64) >= schedule.parallel_work

        self._entry(name, is_large)

    def add_draw(self, name: str, is_mask: bool) -> None:
        """Build the kernel `name`. It takes its result, a count and, for a mask, a threshold."""
        self._declare()
        with self._function(f"{name}.share", [self.pointer, self.i64, self.i64]) as (emit, given):
            frame, *team = given
            arguments = self._word(emit, frame, 1, self.pointer)
            states = 4 if is_mask else 3
            out, before, after = (
                self._word(emit, arguments, i, self.pointer) for i in (1, states, states + 1)
            )
            count = emit.wrap(self._word(emit, arguments, 2, self.i64), I64)
            threshold = (
                emit.wrap(self._word(emit, arguments, 3, self.i64), I64) if is_mask else None
            )
            share = twister.Twister(CpuMemory(emit, {}, frame), out, count, threshold)
            share.build(before, after, *(emit.wrap(x, I64) for x in team))
        self._team(name, 1)
        self._entry(
            name, lambda _, word: twister.words_for(word(2), is_mask) >= self.machine.parallel_words
        )

    def _nest(self, name: str, nest: Nest, schedule: NestSchedule) -> None:
        types = [self.pointer] * (len(nest.buffers) + 1) + [self.i64] * (len(nest.symbols) + 2)
        with self._function(name, types) as (emit, arguments):
            flag, *pointers = arguments[: len(nest.buffers) + 1]
            thread, threads, *given = (
                emit.wrap(x, I64) for x in arguments[len(nest.buffers) + 1 :]
            )
            memory = CpuMemory(emit, dict(zip(nest.buffers, pointers, strict=True)), flag)
            scope = Scope(emit, nest, memory, dict(zip(nest.symbols, given, strict=True)))
            _BUILDERS[type(schedule)](scope, memory, schedule).build(thread, threads)

    def _word(self, emit: Emitter, base: ir.Value, position: int, type_: ir.Type) -> ir.Value:
        address = control.element_pointer(base, self.i64, emit.constant(position, I64))
        return emit.op("llvm.load", [type_], [address], control.aligned(emit, 1)).result

    def _share(self, name: str, kernel: Kernel, functions: Sequence[str]) -> None:
        """One share of every nest. The frame is the error flag, the arguments and a counter."""
        with self._function(f"{name}.share", [self.pointer, self.i64, self.i64]) as (emit, given):
            frame, *team = given
            arguments = self._word(emit, frame, 1, self.pointer)
            symbols = kernel.symbols
            for nest, wiring, function in zip(kernel.nests, kernel.wirings, functions, strict=True):
                pointers = [
                    self._word(emit, arguments, 1 + i, self.pointer) for i in wiring.operands
                ]
                places = (1 + kernel.operands + symbols.index(symbol) for symbol in nest.symbols)
                known = [self._word(emit, arguments, place, self.i64) for place in places]
                control.call(emit, function, [frame, *pointers, *team, *known])

    def _team(self, name: str, shares: int) -> None:
        """With several `shares` for each thread, whichever is free takes the next one.

        A core that wakes late, or that another process slows down, then holds up no other.
        """
        with self._function(f"{name}.team", [self.pointer]) as (emit, (frame,)):
            asked = (
                control.call(emit, f"omp_get_{what}", [], self.i32)
                for what in ("thread_num", "num_threads")
            )
            thread, threads = (casts.cast(emit.wrap(call.result, I32), I64) for call in asked)
            if shares == 1:
                control.call(emit, f"{name}.share", [frame, thread.ir, threads.ir])
                return
            count = threads * shares
            taken = control.element_pointer(frame, self.i64, emit.constant(2, I64))

            def run(number: Lanes) -> list[Lanes]:
                control.call(emit, f"{name}.share", [frame, number.ir, count.ir])
                return [threads + _increment(emit, taken)]

            def turn(_: Lanes, state: list[Lanes]) -> list[Lanes]:
                return emit.patch(state[0] < count, state, lambda: run(state[0]))

            control.loop(emit, I64, (emit.constant(0, I64), count, 1), turn, [thread])

    def _entry(
        self, name: str, is_large: Callable[[CpuMemory, Callable[[int], Lanes]], Lanes]
    ) -> None:
        """`is_large` reads the arguments by position, and says if the work repays threads."""
        with self._function(name, [self.pointer], [self.i64]) as (emit, (arguments,)):
            memory = CpuMemory(emit, {}, arguments)
            frame, zero, one = memory.stack(24), emit.constant(0, I64), emit.constant(1, I64)
            memory.write(frame, zero)
            memory.write(memory.address(frame, I64, emit.constant(2, I64)), zero)
            emit.op("llvm.store", [], [arguments, memory.address(frame, I64, one)])

            def word(position: int) -> Lanes:
                return emit.wrap(self._word(emit, arguments, position, self.i64), I64)

            # All the threads or one: libgomp would end those that a smaller team leaves out.
            is_parallel = (word(0) > 1) & is_large(memory, word)
            with control.when(is_parallel):
                team = func.ConstantOp(
                    ir.FunctionType.get([self.pointer], []), f"{name}.team"
                ).result
                counts = [casts.cast(word(0), I32).ir, emit.constant(0, I32).ir]
                control.call(emit, "GOMP_parallel", [team, frame, *counts])
            with control.when(~is_parallel):
                control.call(emit, f"{name}.share", [frame, zero.ir, one.ir])
            func.ReturnOp([self._word(emit, frame, 0, self.i64)])


def _increment(emit: Emitter, counter: ir.Value) -> Lanes:
    """Atomically. Returns the value before."""
    kinds = {"bin_op": _ADD, "ordering": _MONOTONIC}
    attrs = {key: ir.IntegerAttr.get(emit.type(I64), kind) for key, kind in kinds.items()}
    op = emit.op("llvm.atomicrmw", [emit.type(I64)], [counter, emit.constant(1, I64).ir], attrs)
    return emit.wrap(op.result, I64)


def _work(nest: Nest) -> sizes.Size:
    """What `parallel_work` counts: half a unit for an instruction, and four for an access."""
    accesses = sum(scalar.kind == "load" for scalar in nest.scalars()) + len(nest.stores)
    return nest.volume() * (4 * accesses + sum(scalar.cost for scalar in nest.scalars()) // 2)
