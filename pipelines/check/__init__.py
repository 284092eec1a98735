"""The option `check`: each launch is compared with the reference, on the same operands."""

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...dialects import ops, sizes
from ...dialects.graph import Graph
from ...dialects.machines import Machine
from ...runtime import snapshots, torch_internals
from ...runtime.launchers import device_errors
from ...runtime.launchers.gpu import GpuKernels
from ...runtime.plans import plan
from ...runtime.plans.program import Program, launches
from ..compiler import Compiled
from ..plans import source_of
from . import generators, intervals, reference
from .intervals import Interval

log = logging.getLogger("remelt")


class Mismatch(RuntimeError):
    """A kernel did not compute what its fusion says."""


@dataclass(frozen=True)
class _Checked(Program):
    """Each launch step but a draw has its `fusion` and `machine`, and ends in sizes `symbols`."""

    def kernels(self, device: torch.device) -> plan.Kernels:
        return _Watched(super().kernels(device))


def checked(compiled: Compiled) -> Program:
    """The same program, whose launches raise `Mismatch`."""
    plans = copy.deepcopy(compiled.program.plans)
    for phase, graph in compiled.fused.items():
        steps = (step for step in launches({phase: plans[phase]}) if "effects" not in step)
        for step, fusion in zip(steps, graph.all(ops.Fusion), strict=True):
            typed = (size for x in fusion.inputs for size in x.type_sizes)
            symbols = sorted(fusion.symbols | sizes.symbols(*typed))
            step.update(fusion=fusion, phase=phase, symbols=symbols, sizes=step["sizes"] + symbols)
            step["machine"] = graph.target.machine
    return _Checked(compiled.program.target, compiled.program.code, plans)


class _Watched:
    takes_tensors = True

    def __init__(self, inner: plan.Kernels) -> None:
        self.inner, self.device = inner, inner.device
        self.unchecked: set[str] = set()

    def begin(self) -> Any:
        return self.inner.begin()

    def launcher(self, step: plan.Data) -> Callable[..., None]:
        inner, count = self.inner, len(step["operands"])
        if "fusion" not in step:
            return functools.partial(_checked_draw, step, inner.launcher(step), inner.takes_tensors)
        own = len(step["sizes"]) - len(step["symbols"])
        start = inner.launcher(step | {"sizes": step["sizes"][:own]})

        def launch(context: Any, *arguments: Any) -> None:
            tensors, numbers = arguments[:count], arguments[count:]
            operands = tensors if inner.takes_tensors else list(map(snapshots.address, tensors))
            with torch.no_grad(), torch_internals.without_autocast(), torch.device("cpu"):
                symbols = dict(zip(step["symbols"], numbers[own:], strict=True))
                expected: list[Interval] | Exception
                try:
                    expected = self.expect(step["fusion"].body, tensors, symbols, step["machine"])
                except (IndexError, RuntimeError) as error:  # as a rule the kernel now raises too
                    expected = error
                start(context, *operands, *numbers[:own])
                if isinstance(inner, GpuKernels):
                    inner.finish(device_errors.where(step))
                if not isinstance(expected, Exception):
                    _compare(step, [x.cpu() for x in tensors[-len(expected) :]], expected)
                elif step["kernel"] not in self.unchecked:
                    self.unchecked.add(step["kernel"])
                    log.warning("remelt: cannot check %s: %s", device_errors.where(step), expected)

        return launch

    def expect(
        self, body: Graph, tensors: Sequence[Tensor], symbols: dict[str, int], machine: Machine
    ) -> list[Interval]:
        interpreter = reference.Interpreter(symbols, generators.uniform)
        # They are copied, since the kernel may overwrite them.
        operands = [x.detach().to("cpu", copy=True) for x in tensors[: len(body.inputs)]]
        return intervals.evaluate(body, operands, interpreter, machine)


def _checked_draw(
    step: plan.Data,
    start: Callable[..., None],
    takes_tensors: bool,
    context: Any,
    out: Tensor,
    *numbers: int,
) -> None:
    generator = torch.Generator().set_state(torch.get_rng_state())
    expected = generators.draw(generator, *numbers)
    start(context, out if takes_tensors else out.data_ptr(), *numbers)
    is_in_step = torch.equal(generator.get_state(), torch.get_rng_state())
    if not (is_in_step and torch.equal(out, expected)):
        kernel = device_errors.where(step)
        raise Mismatch(f"{kernel} draws other numbers than torch's generator gives")


def _compare(step: plan.Data, results: list[Tensor], expected: list[Interval]) -> None:
    outputs = step["fusion"].body.outputs
    found = dict(zip(outputs, results, strict=True))
    makers = (y.node for y in outputs)
    partial = {n for n in makers if isinstance(n, ops.Reduce | ops.Bilinear) and n.partial}
    for node in partial:
        kind = node.kind if isinstance(node, ops.Reduce) else "sum"
        whole = intervals.merged(kind, [found[y] for y in node.outputs])
        found.update(zip(node.outputs, whole, strict=True))
    for y, result, allowed in zip(outputs, results, expected, strict=True):
        got = found[y] if y.node in partial else result
        wrong = (~allowed.admits(got)).nonzero()
        if not len(wrong):
            continue
        index = tuple(wrong[0].tolist())
        value, low, high = (end[index].item() for end in allowed)
        origin = y.node or step["fusion"]
        maker = f"'{getattr(origin.loc, 'name_str', origin.op)}'"
        if place := source_of(origin.loc):
            maker += f" ({place})"
        tolerance = f" and rounding allows {low} to {high}" if low < high else ""
        raise Mismatch(
            f"{device_errors.where(step)} of the {step['phase']} differs from its reference\n"
            f"  result: {y.dtype.torch}{list(got.shape)} of {maker}\n"
            f"  wrong:  {len(wrong)} of {got.numel()} elements\n"
            f"  first:  {got[index].item()} at {list(index)}, where the reference has {value}"
            f"{tolerance}"
        )
