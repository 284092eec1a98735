"""Launches CPU kernels.

A kernel takes the address of 64-bit words: the number of threads, its operands' addresses, and its
sizes. If its step has a `workspace`, the address of so many bytes for each thread follows. It
returns 0, or the code of a device error. `codegen.cpu.teams` describes the runner of several.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import forks
from ..torch_internals import GENERATOR_STATE_BYTES, IS_PROFILING, profiler_state
from . import device_errors, native, workspaces
from .profiling import record

_RUNNER = "remelt.run"
_WORD, _WORDS = ctypes.c_int64, ctypes.c_char_p
_KERNEL = ctypes.CFUNCTYPE(_WORD, _WORDS, _WORDS)  # a call releases the GIL
_RUN = ctypes.CFUNCTYPE(_WORD, _WORDS, _WORDS, _WORD)
_DRAW = ctypes.PYFUNCTYPE(_WORD, _WORDS, _WORDS)  # so that no other draw starts meanwhile
_THREADS, _ZERO, _WORKSPACE, _FIRST_GIVEN = range(4)  # the words that a run is given
_generator_lock = forks.RenewedLock()


class CpuKernels:
    device = torch.device("cpu")
    takes_tensors = False
    begin = staticmethod(torch.get_num_threads)

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        self.library = native.load(code, names, [_RUNNER]) if code else None
        self.takes_runs = self.library is not None and _RUNNER in self.library

    def launcher(self, step: dict[str, Any]) -> Callable[..., None]:
        library, name = self.library, step["kernel"]
        if library is None:
            raise LookupError(f"there is no code for kernel '{name}'")
        is_draw = step.get("effects") == "random"
        kernel = (_DRAW if is_draw else _KERNEL)(library.address(name))
        kernel.library = library  # type: ignore[attr-defined]  # the code lives as long as this
        count = 1 + len(step["operands"]) + len(step["sizes"])
        if is_draw:
            count += 2  # the addresses of the generator's state, before and after
        if each := workspaces.bytes_for_each_thread(step):
            count += 1
        pack = struct.Struct(f"{count}q").pack

        def launch(*arguments: int) -> None:
            if each:
                workspace = workspaces.borrow(arguments[0] * each)
                packed = pack(*arguments, workspace.address)
            else:
                packed = pack(*arguments)
            if profiler_state[IS_PROFILING]:
                code = record(name, kernel, packed, None)
            else:
                code = kernel(packed, None)
            if code:
                raise device_errors.error(code, device_errors.where(step))

        def draw(*arguments: int) -> None:
            with_generator(lambda before, after: launch(*arguments, before, after))

        return draw if is_draw else launch

    def runner(
        self,
        steps: Sequence[dict[str, Any]],
        arguments: Sequence[Sequence[tuple[int | None, int]]],
        count: int,
    ) -> Callable[..., None]:
        """A function of the number of threads and `count` words, which makes all the launches.

        Each of their operands and sizes is the word at a position, if it has one, plus an addend.
        """
        library = self.library
        assert library is not None
        run_all = _RUN(library.address(_RUNNER))
        run_all.library = library  # type: ignore[attr-defined]
        needs = list(map(workspaces.bytes_for_each_thread, steps))
        launches = []
        for step, own, need in zip(steps, arguments, needs, strict=True):
            words = [_THREADS, 0]
            for position, addend in own:
                words += _ZERO if position is None else _FIRST_GIVEN + position, addend
            if need:
                words += _WORKSPACE, 0
            words = [library.address(step["kernel"]), len(words) // 2, *words]
            launches.append(struct.pack(f"{len(words)}q", *words))
        table, total, each = b"".join(launches), len(steps), max(needs)
        pack = struct.Struct(f"{_FIRST_GIVEN + count}q").pack

        def one_by_one(given: bytes) -> int:
            for number, (step, launch) in enumerate(zip(steps, launches, strict=True)):
                if code := record(step["kernel"], run_all, launch, given, 1):
                    return int(code + (number << 32))
            return 0

        def run(threads: int, *words: int) -> None:
            workspace = workspaces.borrow(threads * each) if each else None
            given = pack(threads, 0, workspace.address if workspace else 0, *words)
            if profiler_state[IS_PROFILING]:
                result = one_by_one(given)
            else:
                result = run_all(table, given, total)
            if result:
                number, code = divmod(result, 1 << 32)
                raise device_errors.error(code, device_errors.where(steps[number]))

        return run


def with_generator(draw: Callable[[int, int], None]) -> None:
    """Lend `draw` the address of the generator's state, and of a copy to leave the next one in.

    Torch's own lock is out of reach. So if another thread's eager code has drawn meanwhile, this
    draws again. One that draws between that comparison and the update gets numbers that we took.
    """
    generator = torch.default_generator
    with _generator_lock.current:
        while True:
            before, after = generator.get_state(), generator.get_state()
            seen = _contents(before)
            draw(before.data_ptr(), after.data_ptr())
            if _contents(generator.get_state()) == seen:
                generator.set_state(after)
                return


def _contents(state: torch.Tensor) -> bytes:
    if state.nbytes != GENERATOR_STATE_BYTES:
        raise RuntimeError(f"kernels cannot draw from the generator of torch {torch.__version__}")
    return ctypes.string_at(state.data_ptr(), GENERATOR_STATE_BYTES)
