"""The driver interface, on the emulator."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from .. import overlap, snapshots
from ..launchers.driver import Dim3, DriverError, Limits, Operand
from . import memory, syntax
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

# Multiprocessors and KiB of shared memory for a block, as on a T4, A100, A10, L40, H100 and B200.
_DEVICES = {75: (40, 64), 80: (108, 163), 86: (72, 99), 89: (142, 99), 90: (132, 227)}
_DEVICES |= {100: (148, 227)}


class _Module:
    """Loaded PTX, with memory for its global variables. A kernel is decoded on first use."""

    def __init__(self, ptx: str) -> None:
        self.parsed = syntax.parse(ptx)
        self.kernels: dict[str, Kernel] = {}
        self.data: list[isa.Array] = []
        self.spans: dict[str, tuple[int, int]] = {}
        for name, variable in self.parsed.variables.items():
            if variable.space in ("global", "const"):
                values = b"".join(isa.literal(v, variable.type).tobytes() for v in variable.values)
                data = np.zeros(variable.size + variable.align, "u1")
                start = -data.ctypes.data % variable.align
                data[start : start + len(values)] = np.frombuffer(values, "u1")
                self.data.append(data)
                self.spans[name] = data.ctypes.data + start, variable.size


class EmulatedDriver:
    """A GPU whose global memory is this process's. A launch has finished when it returns."""

    needs_operands = True
    max_steps = 2_000_000  # basic blocks for one batch of threads, after which it counts as hung

    def __init__(self, capability: int = 90) -> None:
        multiprocessors, kibibytes = _DEVICES.get(capability, _DEVICES[86])
        self.limits = Limits(capability, multiprocessors, kibibytes << 10)
        self._error_word = np.zeros(1, "u4")
        self.error_address: int = self._error_word.ctypes.data
        self._records: list[list[Launch]] = []
        self._lock = threading.RLock()  # one kernel at a time, as on one stream

    def load(self, image: str | bytes) -> _Module:
        if isinstance(image, bytes) and image.startswith(b"\x7fELF"):
            raise InvalidPtx("the emulator runs PTX, not a cubin")
        module = _Module(image if isinstance(image, str) else image.decode(errors="replace"))
        if module.parsed.target > self.limits.capability:
            have = self.limits.capability
            raise InvalidPtx(f"PTX for sm_{module.parsed.target} cannot run on sm_{have}")
        return module

    def function(self, module: _Module, name: str) -> tuple[_Module, Kernel]:
        if name not in module.kernels:
            found = module.parsed.functions.get(name)
            if found is None or not found.is_kernel:
                raise DriverError(f"the module has no kernel '{name}'")
            addresses = {symbol: start for symbol, (start, _) in module.spans.items()}
            module.kernels[name] = Kernel(module.parsed, name, addresses)
        return module, module.kernels[name]

    def launch(
        self,
        function: tuple[_Module, Kernel],
        grid: Dim3,
        block: Dim3,
        shared_bytes: int,
        params: bytes,
        operands: Iterable[Operand] = (),
    ) -> None:
        module, kernel = function
        if problem := self._refusal(kernel, grid, block, shared_bytes, len(params)):
            raise DriverError(f"cannot launch '{kernel.name}': {problem}")
        ranges = [_span(operand) for operand in operands]
        record = None
        if self._records:
            record = Launch(kernel.name, grid, block, Spans(ranges).total, ranges)
        everything = Spans([*ranges, *module.spans.values(), (self.error_address, 4)])
        packed = np.frombuffer(params + bytes(-len(params) % memory.MAX_ACCESS), "u1")
        memories = {
            "global": memory.process_memory(everything),
            "param": memory.Memory("parameter", Spans(kernel.ranges["param"]), packed),
        }
        shared = Spans([*kernel.ranges["shared"], (kernel.dynamic_start, shared_bytes)])
        local, size, total = Spans(kernel.ranges["local"]), math.prod(block), math.prod(grid)
        footprint = shared.extent + size * local.extent
        batch = max(min(_BATCH_THREADS // size, _BATCH_BYTES // (footprint + 1)), 1)
        stores = StoreLog(everything, kernel.loads_non_coherently)
        with self._lock, np.errstate(all="ignore"):
            for first in range(0, total, batch):
                layout = geometry(min(batch, total - first), tuple(block))
                memories["shared"] = memory.private_memory("shared", shared, layout.blocks)
                memories["local"] = memory.private_memory("local", local, layout.count)
                races = RaceDetector(layout.blocks, shared.extent, kernel.granule)
                threads = Threads(layout, memories, races, stores, record)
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
        spare = self.limits.shared_bytes - kernel.static_shared
        if kernel.static_shared > _MAX_STATIC_SHARED or not 0 <= shared <= spare:
            return f"{kernel.static_shared} static and {shared} dynamic shared bytes are too many"
        wanted = max(map(sum, kernel.ranges["param"]), default=0)
        return f"it takes {wanted} bytes of parameters, not {params}" if params != wanted else ""


def _span(operand: Operand) -> tuple[int, int]:
    if isinstance(operand, tuple):
        return operand
    if operand.device.type != "cpu":
        raise DriverError(f"the emulator runs on CPU tensors, not on {operand.device}")
    return snapshots.address(operand), overlap.span(operand)


_drivers: dict[int, EmulatedDriver] = {}


def emulated_driver(capability: int = 90) -> EmulatedDriver:
    """The process's one emulated GPU of this compute capability."""
    return _drivers.get(capability) or _drivers.setdefault(capability, EmulatedDriver(capability))
