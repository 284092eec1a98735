"""Builds the functions of a CPU kernel: its entry, its team of threads, and one for each nest.

A kernel is `i64 kernel(i64 *arguments)`. The arguments are the number of threads, the address of
each operand, and the sizes. It returns 0, or the code of a device error. One that draws also takes
the addresses of the generator's state before and after.

The threads have one *frame* of three words: the error flag, the address of the arguments, and a
count of the shares that have been taken.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from ...dialects import ops, sizes
from ...dialects.dtypes import I32, I64, U8
from ...dialects.machines import Cpu
from ...dialects.target import Target
from ..emitter import casts, control
from ..emitter.lanes import Emitter, Lanes
from ..emitter.pointers import Pointer, on_stack, pointer_type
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
_ARGUMENTS, _TAKEN = 1, 2  # their places in the frame


class CpuKernels:
    """Adds kernels to a module. A nest that several kernels contain is built once."""

    schedule_type = CpuSchedule

    def __init__(self, module: ir.Operation, target: Target, machine: Cpu) -> None:
        self.module, self.target, self.machine = module, target, machine
        self.i32, self.i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        self.team_type = ir.FunctionType.get([pointer_type()], [])
        self.functions: dict[tuple[Any, NestSchedule], str] = {}  # by the key of their nest

    @functools.cached_property
    def _end(self) -> ir.InsertionPoint:
        """Where functions go, once those of the libraries are declared."""
        body, pointer = self.module.regions[0].blocks[0], pointer_type()
        declared = {op.attributes["sym_name"].value for op in body if "sym_name" in op.attributes}
        for name, signature in {
            "GOMP_parallel": ([self.team_type, pointer, self.i32, self.i32], []),
            "omp_get_thread_num": ([], [self.i32]),
            "omp_get_num_threads": ([], [self.i32]),
            "aligned_alloc": ([self.i64, self.i64], [pointer]),
            "free": ([pointer], []),
        }.items():
            if name not in declared:
                func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(body))
        return ir.InsertionPoint(body)

    @contextlib.contextmanager
    def _function(
        self, name: str, pointers: int, integers: int, results: Sequence[ir.Type] = ()
    ) -> Iterator[tuple[list[Pointer], list[Lanes]]]:
        """Gives its parameters: first the addresses of words, and then the integers."""
        types = [pointer_type()] * pointers + [self.i64] * integers
        function = func.FuncOp(name, (types, results), ip=self._end)
        function.attributes["melt.kernel"] = ir.UnitAttr.get()
        block = function.add_entry_block()
        with ir.InsertionPoint(block):
            emit, given = Emitter(self.target, block), list(block.arguments)
            addresses = [Pointer(emit, x, I64) for x in given[:pointers]]
            yield addresses, [emit.wrap(x, I64) for x in given[pointers:]]
            if not results:
                func.ReturnOp([])

    def add(self, launch: ops.Launch, kernel: Kernel, schedule: KernelSchedule) -> None:
        """Build the kernel that `launch` names."""
        assert isinstance(schedule, CpuSchedule)
        name, nests = launch.kernel, apply_all("nests", schedule.nests, kernel.nests)
        schedule.verify(self.machine)
        places = {symbol: 1 + kernel.operands + i for i, symbol in enumerate(kernel.symbols)}
        functions = [
            self._nest(f"{name}.nest{number}", nest, kernel.wirings[number].key, own)
            for number, (nest, own) in enumerate(zip(nests, schedule.nests, strict=True))
        ]
        with self._function(f"{name}.share", 1, 2) as ((frame,), team):
            arguments = frame.at(_ARGUMENTS).follow(I64)
            for nest, wiring, function in zip(nests, kernel.wirings, functions, strict=True):
                pointers = [arguments.at(1 + i).follow(U8) for i in wiring.operands]
                known = [arguments.at(places[symbol]).read() for symbol in nest.symbols]
                control.call(function, [frame, *pointers, *team, *known])
        self._team(name, schedule.shares)

        def is_large(arguments: Pointer) -> Lanes:
            known = {symbol: arguments.at(place).read() for symbol, place in places.items()}
            scope = Scope(arguments.emit, nests[0], CpuMemory({}, arguments), known)
            return scope.first(sum(map(_work, nests), start=0), I64) >= schedule.parallel_work

        self._entry(name, is_large)

    def add_draw(self, name: str, is_mask: bool) -> None:
        """Build the kernel `name`. It takes its result, a count and, for a mask, a threshold."""
        with self._function(f"{name}.share", 1, 2) as ((frame,), team):
            arguments, states = frame.at(_ARGUMENTS).follow(I64), 4 if is_mask else 3
            out, before, after = (arguments.at(i).follow(U8) for i in (1, states, states + 1))
            count, threshold = arguments.at(2).read(), arguments.at(3).read() if is_mask else None
            twister.Twister(out, count, threshold).build(before, after, *team)
        self._team(name, 1)
        enough = self.machine.parallel_words
        self._entry(name, lambda given: twister.words_for(given.at(2).read(), is_mask) >= enough)

    def _nest(self, name: str, nest: Nest, key: Any, schedule: NestSchedule) -> str:
        """The name of a function that runs one share of the nest: `name`, if none does yet."""
        if self.functions.setdefault((key, schedule), name) == name:
            counts = 1 + len(nest.buffers), 2 + len(nest.symbols)
            with self._function(name, *counts) as ((frame, *addresses), (share, shares, *given)):
                pointers = {
                    b: x.view(b.dtype) for b, x in zip(nest.buffers, addresses, strict=True)
                }
                memory, known = CpuMemory(pointers, frame), zip(nest.symbols, given, strict=True)
                scope = Scope(frame.emit, nest, memory, dict(known))
                _BUILDERS[type(schedule)](scope, memory, schedule).build(share, shares)
        return self.functions[key, schedule]

    def _team(self, name: str, shares: int) -> None:
        """With several `shares` for each thread, whichever is free takes the next one.

        A core that wakes late, or that another process slows down, then holds up no other.
        """
        with self._function(f"{name}.team", 1, 0) as ((frame,), _):
            emit, questions = frame.emit, ("omp_get_thread_num", "omp_get_num_threads")
            answers = (control.call(question, [], self.i32).result for question in questions)
            thread, threads = (casts.cast(emit.wrap(x, I32), I64) for x in answers)
            if shares == 1:
                control.call(f"{name}.share", [frame, thread, threads])
                return
            count, taken = threads * shares, frame.at(_TAKEN)

            def run(number: Lanes) -> list[Lanes]:
                control.call(f"{name}.share", [frame, number, count])
                return [threads + emit.wrap(taken.add_atomically(emit.constant(1, I64)), I64)]

            def turn(_: Lanes, state: list[Lanes]) -> list[Lanes]:
                return emit.patch(state[0] < count, state, lambda: run(state[0]))

            control.loop(emit, I64, (0, count, 1), turn, [thread])

    def _entry(self, name: str, is_large: Callable[[Pointer], Lanes]) -> None:
        """`is_large` reads the arguments, and says if the work repays threads."""
        with self._function(name, 1, 0, [self.i64]) as ((arguments,), _):
            emit = arguments.emit
            frame, zero, one = on_stack(emit, I64, 3), emit.constant(0, I64), emit.constant(1, I64)
            frame.write(zero)
            frame.at(_TAKEN).write(zero)
            frame.at(_ARGUMENTS).store(arguments.ir, I64.bytes)
            # All the threads or one: libgomp would end those that a smaller team leaves out.
            is_parallel = (arguments.read() > 1) & is_large(arguments)
            with control.when(is_parallel):
                team = Pointer(emit, func.ConstantOp(self.team_type, f"{name}.team").result)
                threads = casts.cast(arguments.read(), I32)
                control.call("GOMP_parallel", [team, frame, threads, emit.constant(0, I32)])
            with control.when(~is_parallel):
                control.call(f"{name}.share", [frame, zero, one])
            func.ReturnOp([frame.read().ir])


def _work(nest: Nest) -> sizes.Size:
    """What `parallel_work` counts: half a unit for an instruction, and four for an access."""
    accesses = sum(scalar.kind == "load" for scalar in nest.scalars()) + len(nest.stores)
    return nest.volume() * (4 * accesses + sum(scalar.cost for scalar in nest.scalars()) // 2)
