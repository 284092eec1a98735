"""Launches CPU kernels.

A kernel takes the address of 64-bit words: the number of threads, its operands' addresses, and its
sizes. If its step has a `workspace`, the address of so many bytes for each thread follows. It
returns 0, or the code of a device error.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import forks
from ..torch_internals import GENERATOR_STATE_BYTES, IS_PROFILING, profiler_state
from . import device_errors, native, workspaces
from .profiling import record

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # a call releases the GIL
_DRAW = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # so that no other draw starts meanwhile
_generator_lock = forks.RenewedLock()


class CpuKernels:
    device = torch.device("cpu")
    takes_tensors = False
    begin = staticmethod(torch.get_num_threads)

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        self.library = native.load(code, names) if code else None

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
            code = record(name, kernel, packed) if profiler_state[IS_PROFILING] else kernel(packed)
            if code:
                raise device_errors.error(code, device_errors.where(step))

        def draw(*arguments: int) -> None:
            with_generator(lambda before, after: launch(*arguments, before, after))

        return draw if is_draw else launch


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
