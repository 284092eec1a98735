"""Stands in for `CudaDriver`, whose methods say what these do."""

import contextlib
import math
import threading
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from .. import overlap, snapshots
from ..launchers.driver import Dim3, DriverError
from . import memory, syntax
from .copies import Copies
from .errors import InvalidPtx
from .instructions import isa
from .machine import Machine
from .memory import Spans
from .program import Kernel
from .races import RaceDetector, StoreLog
from .threads import Threads, geometry
from .traffic import Launch

_BATCH_THREADS = 16384  # enough to hide Python's overhead, and few enough to stay in cache
_BATCH_BYTES = 4 << 20  # of shared and local memory
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_STATIC_SHARED = 48 << 10
# KiB of shared memory for a block, as on a T4, A100, A10, L40, H100 and B200.
_MAX_SHARED = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227}


class _Module:
    """Loaded PTX, with memory for its global variables. A kernel is decoded on first use."""

    def __init__(self, ptx: str) -> None:
        self.parsed = syntax.parse(ptx)
        self.kernels: dict[str, Kernel] = {}
        self.data: dict[str, isa.Array] = {}
        for name, variable in self.parsed.variables.items():
            if variable.space in ("global", "const"):
                values = b"".join(isa.literal(v, variable.type).tobytes() for v in variable.values)
                room = np.zeros(variable.size + variable.align, "u1")
                self.data[name] = room[-room.ctypes.data % variable.align :][: variable.size]
                self.data[name][: len(values)] = np.frombuffer(values, "u1")


class EmulatedDriver:
    """A GPU whose global memory is this process's. A launch has finished when it returns."""

    max_steps = 2_000_000  # basic blocks for one batch of threads, after which it counts as hung

    def __init__(self, capability: int = 90) -> None:
        self.capability = capability
        self.max_shared = _MAX_SHARED.get(capability, _MAX_SHARED[86]) << 10
        self._error_word = np.zeros(1, "u4")
        self.error_address: int = self._error_word.ctypes.data
        self._records: list[list[Launch]] = []
        self._lock = threading.RLock()  # one kernel at a time, as on one stream

    def load(self, image: str | bytes) -> _Module:
        if isinstance(image, bytes) and image.startswith(b"\x7fELF"):
            raise InvalidPtx("the emulator runs PTX, not a cubin")
        module = _Module(image if isinstance(image, str) else image.decode(errors="replace"))
        if (target := module.parsed.target) > self.capability:
            raise InvalidPtx(f"PTX for sm_{target} cannot run on sm_{self.capability}")
        return module

    def function(self, module: _Module, name: str) -> Kernel:
        if name not in module.kernels:
            found = module.parsed.functions.get(name)
            if found is None or not found.is_kernel:
                raise DriverError(f"the module has no kernel '{name}'")
            module.kernels[name] = Kernel(module.parsed, name, module.data)
        return module.kernels[name]

    def launch(
        self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int, params: bytes, *tensors: Tensor
    ) -> None:
        """The kernel may touch only the `tensors`, its module's variables and the error word."""
        if problem := self._refusal(kernel, grid, block, shared, len(params)):
            raise DriverError(f"cannot launch '{kernel.name}': {problem}")
        ranges = list(map(_span, tensors))
        record = None
        if self._records:
            record = Launch(kernel.name, grid, block, Spans(ranges).total, ranges)
        own = [(x.ctypes.data, x.nbytes) for x in (*kernel.data.values(), self._error_word)]
        everything = Spans([*ranges, *own])
        packed = np.frombuffer(params + bytes(-len(params) % memory.MAX_ACCESS), "u1")
        memories = {
            "global": memory.process_memory(everything),
            "param": memory.Memory("parameter", Spans(kernel.ranges["param"]), packed),
        }
        in_block = Spans([*kernel.ranges["shared"], (kernel.dynamic_start, shared)])
        local, size, total = Spans(kernel.ranges["local"]), math.prod(block), math.prod(grid)
        footprint = in_block.extent + size * local.extent
        batch = max(min(_BATCH_THREADS // size, _BATCH_BYTES // (footprint + 1)), 1)
        stores = StoreLog(everything, kernel.loads_non_coherently)
        with self._lock, np.errstate(all="ignore"):
            for first in range(0, total, batch):
                layout = geometry(min(batch, total - first), tuple(block))
                memories["shared"] = memory.private_memory("shared", in_block, layout.blocks)
                memories["local"] = memory.private_memory("local", local, layout.count)
                races = RaceDetector(layout.blocks, in_block.extent, kernel.granule)
                copies = Copies(layout.count, races.writer.size, kernel.granule)
                threads = Threads(layout, memories, races, copies, stores, record)
                Machine(kernel, threads, grid, block, first).run(self.max_steps)
            if record:
                for launches in self._records:
                    launches.append(record)

    def take_error(self) -> int:
        with self._lock:
            code, self._error_word[0] = int(self._error_word[0]), 0
        return code

    @contextlib.contextmanager
    def record(self) -> Iterator[list[Launch]]:
        """Collect the launches made meanwhile, from any thread, with their global traffic."""
        launches: list[Launch] = []
        with self._lock:
            self._records.append(launches)
        try:
            yield launches
        finally:
            with self._lock:
                self._records = [other for other in self._records if other is not launches]

    def _refusal(self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int, params: int) -> str:
        """Why a real driver would refuse this launch, if it would."""
        pairs = zip((*grid, *block), (*_MAX_GRID, *_MAX_BLOCK), strict=True)
        if not all(1 <= extent <= most for extent, most in pairs) or math.prod(block) > 1024:
            return f"grid {grid} and block {block} are outside the device's limits"
        most, required = kernel.bound("maxntid"), kernel.bound("reqntid")
        if most and math.prod(block) > math.prod(most):
            return f"block {block} is larger than its .maxntid {most}"
        if required and list(block) != [*required, 1, 1][:3]:
            return f"block {block} is not its .reqntid {required}"
        spare = self.max_shared - kernel.static_shared
        if kernel.static_shared > _MAX_STATIC_SHARED or not 0 <= shared <= spare:
            return f"{kernel.static_shared} static and {shared} dynamic shared bytes are too many"
        wanted = max(map(sum, kernel.ranges["param"]), default=0)
        return f"it takes {wanted} bytes of parameters, not {params}" if params != wanted else ""


def _span(operand: Tensor) -> tuple[int, int]:
    if operand.device.type != "cpu":
        raise DriverError(f"the emulator runs on CPU tensors, not on {operand.device}")
    return snapshots.address(operand), overlap.span(operand)


_drivers: dict[int, EmulatedDriver] = {}


def emulated_driver(capability: int = 90) -> EmulatedDriver:
    """The process's one emulated GPU of this compute capability."""
    return _drivers.get(capability) or _drivers.setdefault(capability, EmulatedDriver(capability))
