"""The routines that give kernels their threads. A module has each of them once.

The threads of a kernel have one *frame*. A kernel that is launched alone starts a parallel region
of its own. In a *run*, the kernels share one: its first thread goes through the launches and does
the small ones alone, while the others wait at a barrier for the next frame.

    i64 remelt.run(i64 *launches, i64 *given, i64 count)

Each launch is its kernel's address, the number of its arguments, and two words for each: a position
in `given`, and what to add to the word there. `given` starts with the number of threads. The result
is 0, or else the code of a device error plus 2^32 times the number of the launch that has failed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import func

from ...dialects.dtypes import I32, I64, U8
from ..emitter import casts, control
from ..emitter.lanes import Emitter, Lanes
from ..emitter.pointers import Pointer, on_stack, pointer_type
from .functions import Functions
from .products import items

_RUNNER = "remelt.run"
_MOST_RUN_ARGUMENTS = 256  # of one launch; `runtime.plans.runs` leaves out those with more
# The words of a frame. The first is the error flag.
ARGUMENTS, _TAKEN, _SHARE, _SHARES, _FRAME_WORDS = range(1, 6)
# The words of a run.
_FRAME, _IS_PARALLEL, _NEXT, _NUMBER, _COUNT, _GIVEN, _CODE, _RUN_WORDS = range(8)
_NEEDS_THREADS = -1  # a kernel returns this, and does nothing, if its run has no region yet


class Work(NamedTuple):
    share: str  # the function that takes the frame, a share's number and the count of shares
    shares: int  # for each thread
    is_large: Lanes  # it repays waking the threads
    workspaces: Pointer
    workspace_bytes: int  # for each thread; 0 if it has none


class Teams:
    def __init__(self, functions: Functions) -> None:
        self.functions, pointer, word = functions, pointer_type(), functions.i64
        self.share_type = ir.FunctionType.get([pointer, word, word], [])
        self.kernel_type = ir.FunctionType.get([pointer, pointer], [word])

    def launch(self, arguments: Pointer, run: Pointer, work: Work) -> ir.Value:
        """Do a kernel's work, and give its result. `run` is null if it is launched alone."""
        if self.functions.claim("remelt.launch"):
            self._define_team()
            self._define_launch()
        emit = arguments.emit
        share = _as_pointer(emit, func.ConstantOp(self.share_type, work.share).result)
        counts = [emit.constant(n, I64) for n in (work.shares, work.workspace_bytes)]
        pointers, is_large = (
            (arguments, run, share, work.workspaces),
            casts.cast(work.is_large, I64),
        )
        return control.call(
            "remelt.launch", [*pointers, is_large, *counts], self.functions.i64
        ).result

    def add_runner(self) -> None:
        """After some kernel."""
        if self.functions.claim(_RUNNER):
            self._define_advance()
            self._define_region()
            self._define_runner()

    def _ask(self, emit: Emitter, question: str) -> Lanes:
        return casts.cast(
            emit.wrap(control.call(question, [], self.functions.i32).result, I32), I64
        )

    def _in_parallel(self, name: str, data: Pointer, threads: Lanes) -> None:
        emit = data.emit
        body = Pointer(emit, func.ConstantOp(self.functions.team_type, name).result)
        control.call("GOMP_parallel", [body, data, casts.cast(threads, I32), emit.constant(0, I32)])

    def _define_team(self) -> None:
        """With several shares for each thread, whichever is free takes the next one.

        A core that wakes late, or that another process slows down, then holds up no other.
        """
        with self.functions.define("remelt.team", 1, 0) as ((frame,), _):
            emit, share, shares = frame.emit, frame.at(_SHARE).follow(U8), frame.at(_SHARES).read()
            threads = self._ask(emit, "omp_get_num_threads")
            count = threads * shares

            def another() -> list[Lanes]:
                taken = frame.at(_TAKEN).add_atomically(emit.constant(1, I64))
                return [threads + emit.wrap(taken, I64)]

            def turn(number: Lanes) -> list[Lanes]:
                _call_at(share, self.share_type, [frame, number, count])
                return emit.patch(shares > 1, [count], another)

            control.repeat([self._ask(emit, "omp_get_thread_num")], lambda n: n < count, turn)

    def _define_launch(self) -> None:
        with self.functions.define("remelt.launch", 4, 3, [self.functions.i64]) as parameters:
            (arguments, run, share, workspaces), (is_large, shares, size) = parameters
            emit, threads = arguments.emit, arguments.read()
            frame, zero, one = (on_stack(emit, I64, _FRAME_WORDS), *_constants(emit, 0, 1))
            for word, value in ((0, zero), (_TAKEN, zero), (_SHARES, shares)):
                frame.at(word).write(value)
            for word, pointer in ((ARGUMENTS, arguments), (_SHARE, share)):
                frame.at(word).write(pointer.address())
            # All the threads or one: libgomp would end those that a smaller team leaves out.
            is_parallel, is_alone = (threads > 1) & is_large.ne(0), run.address().eq(0)
            with control.when(size > 0):
                items.clear_counts(workspaces.view(U8), size, emit.select(is_parallel, threads, 1))
            with control.when(~is_parallel):
                _call_at(share, self.share_type, [frame, zero, one])
            with control.when(is_parallel & is_alone):
                self._in_parallel("remelt.team", frame, threads)
            with control.when(is_parallel & ~is_alone):
                has_region = run.at(_IS_PARALLEL).read().ne(0)
                with control.when(has_region):
                    run.at(_FRAME).write(frame.address())
                    control.call("GOMP_barrier", [])
                    control.call("remelt.team", [frame])
                    control.call("GOMP_barrier", [])
                with control.when(~has_region):
                    frame.write(emit.constant(_NEEDS_THREADS, I64))
            func.ReturnOp([frame.read().ir])

    def _define_advance(self) -> None:
        """Go through the launches, until one returns another code than 0."""
        with self.functions.define("remelt.advance", 1, 0) as ((run,), _):
            emit, given = run.emit, run.at(_GIVEN).follow(I64)
            arguments = on_stack(emit, I64, _MOST_RUN_ARGUMENTS)

            def launch(number: Lanes, _: Lanes) -> list[Lanes]:
                words = run.at(_NEXT).follow(I64)
                count, pairs = words.at(1).read(), words.at(2)

                def argument(i: Lanes, _: list[Lanes]) -> None:
                    position, addend = (pairs.at(2 * i + side).read() for side in (0, 1))
                    arguments.at(i).write(given.at(position).read() + addend)

                control.loop(emit, I64, (0, count, 1), argument)
                (result,) = _call_at(words.follow(U8), self.kernel_type, [arguments, run])
                code = emit.wrap(result, I64)
                with control.when(code.eq(0)):
                    run.at(_NEXT).write(pairs.at(2 * count).address())
                return [number + casts.cast(code.eq(0), I64), code]

            total, start = run.at(_COUNT).read(), [run.at(_NUMBER).read(), *_constants(emit, 0)]
            number, code = control.repeat(start, lambda n, code: (n < total) & code.eq(0), launch)
            run.at(_NUMBER).write(number)
            run.at(_CODE).write(code)

    def _define_region(self) -> None:
        with self.functions.define("remelt.region", 1, 0) as ((run,), _):
            emit = run.emit
            is_first = self._ask(emit, "omp_get_thread_num").eq(0)

            def wait() -> list[Lanes]:
                control.call("GOMP_barrier", [])
                return [run.at(_FRAME).read()]

            def work(_: Lanes) -> list[Lanes]:
                control.call("remelt.team", [run.at(_FRAME).follow(I64)])
                control.call("GOMP_barrier", [])
                return wait()

            with control.when(is_first):
                control.call("remelt.advance", [run])
                run.at(_FRAME).write(emit.constant(0, I64))
                control.call("GOMP_barrier", [])
            with control.when(~is_first):
                control.repeat(wait(), lambda frame: frame.ne(0), work)

    def _define_runner(self) -> None:
        with self.functions.define(_RUNNER, 2, 1, [self.functions.i64]) as parameters:
            (launches, given), (count,) = parameters
            emit = count.emit
            run, (zero, one) = on_stack(emit, I64, _RUN_WORDS), _constants(emit, 0, 1)
            for word, value in ((_IS_PARALLEL, zero), (_NUMBER, zero), (_COUNT, count)):
                run.at(word).write(value)
            for word, pointer in ((_NEXT, launches), (_GIVEN, given)):
                run.at(word).write(pointer.address())
            control.call("remelt.advance", [run])
            with control.when(run.at(_CODE).read().eq(_NEEDS_THREADS)):
                run.at(_IS_PARALLEL).write(one)
                self._in_parallel("remelt.region", run, given.read())
            code, number = run.at(_CODE).read(), run.at(_NUMBER).read()
            func.ReturnOp([emit.select(code.eq(0), 0, code + (number << 32)).ir])


def _constants(emit: Emitter, *numbers: int) -> list[Lanes]:
    return [emit.constant(number, I64) for number in numbers]


def _as_pointer(emit: Emitter, function: ir.Value) -> Pointer:
    """The cast folds away once functions are lowered."""
    cast = emit.op("builtin.unrealized_conversion_cast", [pointer_type()], [function])
    return Pointer(emit, cast.result)


def _call_at(
    address: Pointer, type_: ir.FunctionType, operands: Sequence[Lanes | Pointer]
) -> list[ir.Value]:
    emit = address.emit
    function = emit.op("builtin.unrealized_conversion_cast", [type_], [address.ir]).result
    given = [function, *(x.ir for x in operands)]
    return list(emit.op("func.call_indirect", list(type_.results), given).results)
