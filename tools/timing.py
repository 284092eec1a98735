"""Times a kernel beside a copy of as many bytes, a product beside the FMA limit, and any call.

Each runs alone. Its operands are made up, so the backward can be timed and nothing of the program's
runs again.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..dialects import dtypes
from ..frontend.report import Call, Details, Launch, Product, Report, Speed
from ..runtime import torch_internals
from ..runtime.launchers.gpu import GpuKernels
from ..runtime.plans import plan
from . import fma_limit

SAMPLES = 7
SAMPLE_SECONDS = 3e-4  # quicker work is repeated until it fills so long


@dataclass(frozen=True)
class Timing:
    seconds: float
    copy_seconds: float


def measure(details: Details) -> list[Timing | None]:
    """For each launch."""
    device, timer = details.device, _Timer(details)

    @functools.cache
    def copying(count: int) -> float:
        source = torch.ones(max(count // 8, 1), dtype=torch.int32, device=device)
        return _seconds(functools.partial(torch.empty_like(source).copy_, source), device)

    def timing(launch: Launch) -> Timing | None:
        seconds = timer.of_launch(launch)
        return Timing(seconds, copying(launch.kernel.bytes)) if seconds else None

    return list(map(timing, details.launches))


def of_calls(details: Details) -> list[float | None]:
    """The seconds of each library call and fallback."""
    return list(map(_Timer(details).of_call, details.calls))


def speeds(report: Report) -> list[Speed | None]:
    """For each of its products. Only a CPU has a limit, and only for the types of its kernels."""
    limit_of, found = functools.cache(fma_limit.measure), dict[Product, Speed]()
    for details in report._details:
        for products, seconds in _Timer(details).products():
            if not (seconds and products[0].flops):
                continue
            dtype = dtypes.BY_TORCH_NAME[products[0].dtype]
            speed = Speed(seconds, sum(product.flops for product in products) / seconds)
            if details.device.type == "cpu" and (dtype.is_float or dtype is dtypes.I8):
                limit = limit_of(dtype)
                speed = Speed(seconds, speed.rate, limit.name, speed.rate / limit.rate)
            found.update(dict.fromkeys(products, speed))
    return list(map(found.get, report.products))


class _Timer:
    """Gives seconds. Emulated time means nothing, and a size that data decides is unknown."""

    def __init__(self, details: Details) -> None:
        self.details, device = details, details.device
        self.is_emulated = device.type == "cpu" and not details.program.target.startswith("cpu")

    @functools.cached_property
    def kernels(self) -> plan.Kernels:
        return self.details.program.kernels(self.details.device)

    def products(self) -> Iterator[tuple[Sequence[Product], float | None]]:
        """Those of each launch and of each call."""
        for launch in self.details.launches:
            if launch.products:
                yield launch.products, self.of_launch(launch)
        for call in self.details.calls:
            if call.product:
                yield [call.product], self.of_call(call)

    def of_call(self, call: Call) -> float | None:
        """One that cannot run alone has the time that it took when `explain` ran it, if it did."""
        if call.operands is None:
            is_telling = self.details.device.type == "cpu" and not self.is_emulated
            return call.step.get("seconds") if is_telling else None
        key = call.op, repr([call.step["args"], call.step["kwargs"]]), call.operands
        return self._once(key, functools.partial(self._calling, call))

    def of_launch(self, launch: Launch) -> float | None:
        if not launch.has_sizes:
            return None
        key = launch.kernel.name, launch.operands
        return self._once(key, lambda: _launching(self.kernels, launch))

    def _once(self, work: object, take: Callable[[], float | None]) -> float | None:
        known, key = self.details.seconds, (work, torch.get_num_threads())
        if key not in known and not self.is_emulated:
            with torch.random.fork_rng(devices=[]), torch_internals.without_autocast():
                known[key] = take()  # some kernels draw
        return known.get(key)

    def _calling(self, call: Call) -> float | None:
        """It runs as a plan of one step, which is given the sizes and then the operands."""
        assert call.operands is not None
        device, count = self.details.device, len(call.sizes) + len(call.operands)
        inputs = [{"id": number, "size": name} for number, name in enumerate(call.sizes)]
        inputs += [{"id": number} for number in range(len(call.sizes), count)]
        outs = [
            {"id": count + number, "strides": out.get("strides")}
            for number, out in enumerate(call.step["outs"])
        ]
        for out in outs[: len(outs) - len(call.step["writes"])]:
            del out["strides"]
        step = call.step | {"operands": list(range(len(call.sizes), count)), "outs": outs}
        data = {"name": "", "inputs": inputs, "steps": [step], "outputs": [], "overwritten": []}
        run = plan.build(data, self.kernels, {}, {})
        for integer in (0, 1):
            tensors = [_made_up(*operand, integer, device) for operand in call.operands]
            given = [*call.sizes.values(), *tensors]
            with contextlib.suppress(Exception):  # it may refuse such values, in any way it likes
                return _seconds(lambda given=given: run(list(given)), device)  # type: ignore[misc]
        return None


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
    if memory.is_floating_point() and memory.element_size() > 1:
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
