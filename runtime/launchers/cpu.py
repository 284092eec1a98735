"""Launches CPU kernels.

A kernel takes the address of 64-bit words: the number of threads, its operands' addresses, and its
sizes. It returns 0, or the code of a device error.
"""

import ctypes
import struct
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..torch_internals import IS_PROFILING, profiler_state
from . import device_errors, generator, native
from .profiling import record

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # a call releases the GIL
_DRAW = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # so that no other draw starts meanwhile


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
        pack = struct.Struct(f"{count}q").pack

        def launch(*arguments: int) -> None:
            packed = pack(*arguments)
            code = record(name, kernel, packed) if profiler_state[IS_PROFILING] else kernel(packed)
            if code:
                raise device_errors.error(code, device_errors.where(step))

        def draw(*arguments: int) -> None:
            generator.advance(lambda before, after: launch(*arguments, before, after))

        return draw if is_draw else launch
