"""Measures the *FMA limit*: how fast this machine multiplies and adds, if all is in registers.

The loop has the instruction that a generated product of the same type has.
"""

import ctypes
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.passmanager import PassManager

from ..codegen import targets
from ..codegen.cpu.functions import Functions
from ..codegen.cpu.products.arithmetic import Arithmetic
from ..codegen.emission import llvm
from ..codegen.emitter import casts, control
from ..codegen.emitter.lanes import Lanes
from ..codegen.emitter.pointers import Pointer
from ..dialects.dtypes import F32, I32, I64, DType
from ..dialects.machines import Cpu
from ..pipelines import registry
from ..runtime.launchers import native

Kernel = Callable[[int, int, int], None]

SAMPLES = 15
STEPS = 1 << 18  # in a sample, which then takes about a millisecond


class Limit(NamedTuple):
    name: str  # of the instructions
    rate: float  # operations in a second on all threads, where a multiply-add is two


def measure(dtype: DType) -> Limit:
    """For products of a float type or of i8, on torch's threads. It is the best of some samples."""
    machine, threads = _host(), torch.get_num_threads()
    arithmetic, chains = Arithmetic.of(dtype, machine), min(machine.vector_registers - 4, 24)
    loop = multiply_adds(chains, dtype)
    memory = torch.zeros((chains + 2) * machine.vector_bits // 8, dtype=torch.uint8, device="cpu")

    def sample() -> float:
        start = time.perf_counter()
        loop(memory.data_ptr(), threads, STEPS)
        return time.perf_counter() - start

    operations = 2 * threads * STEPS * chains * arithmetic.lanes * arithmetic.group
    return Limit(_name(arithmetic), operations / min(sample() for _ in range(SAMPLES)))


def _name(arithmetic: Arithmetic) -> str:
    if arithmetic.group > 1:
        return f"{arithmetic.element.torch} dot products"
    is_fused = arithmetic.is_fused and arithmetic.total.is_float
    return f"{arithmetic.total.torch} {'FMA' if is_fused else 'multiplications and additions'}"


def _host() -> Cpu:
    machine = targets.host().machine
    assert isinstance(machine, Cpu)
    return machine


@functools.cache
def multiply_adds(chains: int, dtype: DType = F32) -> Kernel:
    """A function of an address, a number of threads, and how often each steps every chain.

    At the address are `chains + 2` vectors of zeros. The loop itself touches no memory.
    """
    arithmetic = Arithmetic.of(dtype, _host())
    lanes, is_float = arithmetic.lanes, arithmetic.total.is_float
    is_one_instruction = arithmetic.group > 1 or (arithmetic.is_fused and is_float)

    def one_thread(data: Pointer) -> None:
        factor = data.view(arithmetic.word).at(lanes).read(lanes)
        places = [data.view(arithmetic.total).at((2 + k) * lanes) for k in range(chains)]

        def step(_: Lanes, sums: list[Lanes]) -> list[Lanes]:
            if is_one_instruction:
                return [arithmetic.multiply_add(x, factor, factor) for x in sums]
            # The square of the factor would be computed outside the loop.
            return [arithmetic.multiply_add(factor, x, factor) for x in sums]

        starts = [place.read(lanes) for place in places]
        sums = control.loop(data.emit, I64, (0, data.read(), 1), step, starts)
        for place, x in zip(places, sums, strict=True):
            place.write(x)

    def body(data: Pointer, threads: Lanes, steps: Lanes) -> None:
        data.write(steps)
        with control.when(threads > 1):
            run_team(data, threads)
        with control.when(~(threads > 1)):
            control.call("team", [data])

    return kernel(body, one_thread)


def run_team(data: Pointer, threads: Lanes) -> None:
    """In the body of a `kernel`, have so many threads run its `team`."""
    emit = data.emit
    team = func.ConstantOp(ir.FunctionType.get([data.ir.type], []), "team").result
    count, flags = casts.cast(threads, I32), emit.constant(0, I32)
    control.call("GOMP_parallel", [Pointer(emit, team), data, count, flags])


def kernel(
    body: Callable[[Pointer, Lanes, Lanes], None], team: Callable[[Pointer], None] | None = None
) -> Kernel:
    """Compile `body`, for this machine, to a function of an address and two integers."""
    with ir.Context() as context, ir.Location.unknown():
        for dialect in ("arith", "func", "llvm", "scf", "vector"):
            context.dialects[dialect]
        module = ir.Module.create()
        functions = Functions(module.operation, targets.host())
        with functions.define("team", 1, 0) as ((data,), _):
            if team:
                team(data)
        with functions.define("run", 1, 2) as ((data,), integers):
            body(data, *integers)
        PassManager.parse(f"builtin.module({registry.CPU_LOWERING})").run(module.operation)
        text = llvm.to_llvm_ir(module.operation)
    library = native.load(llvm.emit_object(text, targets.host()), ["run"])
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address("run"))
    function.library = library  # type: ignore[attr-defined]  # the code lives as long as this
    return function
