"""Times each kernel alone, beside a copy that moves as many bytes.

Its operands are made up, so the backward can be timed and nothing of the program's runs again.
"""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...frontend.report import Details, Launch
from ...runtime.launchers.gpu import GpuKernels
from ...runtime.plans import plan

SAMPLES = 7
SAMPLE_SECONDS = 3e-4  # quicker work is repeated until it fills so long


@dataclass(frozen=True)
class Timing:
    seconds: float
    copy_seconds: float


def measure(details: Details) -> list[Timing | None]:
    """For each launch. Emulated time means nothing, and a size that data decides is unknown."""
    device = details.device
    if device.type == "cpu" and not details.program.target.startswith("cpu"):
        return [None] * len(details.launches)
    kernels, found = details.program.kernels(device), dict[object, Timing | None]()

    @functools.cache
    def copying(count: int) -> float:
        source = torch.ones(max(count // 8, 1), dtype=torch.int32, device=device)
        return _seconds(functools.partial(torch.empty_like(source).copy_, source), device)

    def timing(launch: Launch) -> Timing | None:
        key = launch.kernel.name, launch.operands
        if key not in found:
            seconds = _launching(kernels, launch) if launch.has_sizes else None
            found[key] = Timing(seconds, copying(launch.kernel.bytes)) if seconds else None
        return found[key]

    with torch.random.fork_rng(devices=[]):  # some kernels draw
        return list(map(timing, details.launches))


def _launching(kernels: plan.Kernels, launch: Launch) -> float | None:
    start = kernels.launcher(launch.step)
    for integer in (0, 1):  # the first is always a valid index, and the second a valid divisor
        tensors = [_made_up(*operand, integer, kernels.device) for operand in launch.operands]
        operands = tensors if kernels.takes_tensors else [x.data_ptr() for x in tensors]
        try:
            run = functools.partial(start, kernels.begin(), *operands, *launch.sizes)
            seconds = _seconds(run, kernels.device)
            if isinstance(kernels, GpuKernels):
                kernels.finish(launch.kernel.name)
        except (IndexError, RuntimeError):
            continue
        return seconds
    return None


def _made_up(
    dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], integer: int, device: torch.device
) -> torch.Tensor:
    span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides, strict=True))
    memory = torch.full([span], integer, dtype=getattr(torch, dtype), device=device)
    if memory.is_floating_point():
        memory.uniform_(0.25, 0.75, generator=torch.Generator(device))
    return memory.as_strided(shape, strides)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    sample(1)  # it touches new pages
    repeats = 1 + int(SAMPLE_SECONDS / sample(1))
    return statistics.median(sample(repeats) for _ in range(SAMPLES))
