"""When a whole graph runs in eager, and how that is made known."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..transforms.budget import Budget
from .calling import eager
from .options import Options
from .report import Fallback, Report, announce
from .torch_internals import dynamo, fake_tensors, modes


class Eager:
    """Runs one graph in eager, for all of its calls or for some."""

    def __init__(self, gm: fx.GraphModule, options: Options, report: Report) -> None:
        self.gm, self.report = gm, report
        self.settings = modes.settings()  # in which the graph is traced, and so entered
        self.budget = options.memory_budget if _is_binding(options, gm) else None

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return eager.build(self.gm)

    @functools.cached_property
    def whole(self) -> Callable[..., Any]:
        """This one takes all that the compiled graph takes."""
        held = list(dynamo.held(self.gm))
        return eager.build(self.gm, held) if held else self.function

    def build(self) -> None:
        """Their first use is too late if tracing has rewritten the graph by then."""
        _ = self.function, self.whole

    def accept(self, reason: str, *, takes_memory: bool = True) -> None:
        """Report that the graph falls back, or raise if the options rule that out."""
        if self.budget is not None and takes_memory:
            raise ValueError(
                f"memory_budget={self.budget!r} cannot be kept by a graph that runs in eager, "
                f"as this one must: {reason}"
            )
        fallback = Fallback(f"a whole graph: {reason}", "forward", "")
        if fallback not in self.report.fallbacks:
            self.report.fallbacks.append(fallback)
            announce(fallback)
        self.report._in_eager[fallback] += 1

    def run(self, reason: str, arguments: tuple[Any, ...], *, takes_memory: bool = True) -> Any:
        self.accept(reason, takes_memory=takes_memory)
        return self.function(*arguments)


def _is_binding(options: Options, gm: fx.GraphModule) -> bool:
    """A fraction only chooses what to save, so 1 asks for nothing, nor any without a backward."""
    if options.memory_budget is None:
        return False
    budget = Budget.parse(options.memory_budget)
    return budget.bytes is not None or (budget.fraction < 1 and dynamo.has_backward(gm))


def intercepting_mode() -> Any:
    """The dispatch mode, if any, that must see each operator. Kernels would go past it."""
    if dynamo.is_split_by_ddp():  # AOTAutograd answers DDP's trial call without running a kernel
        return None
    active = fake_tensors.dispatch_modes()
    return next((m for m in active if m.is_infra_mode() or not m.ignore_compile_internals()), None)


def inference_check(gm: fx.GraphModule) -> Callable[[tuple[Any, ...]], bool] | None:
    """A test of whether a call would write to an inference tensor where eager forbids that.

    None if no call can. Dynamo's guards do not tell such a call from one in inference mode.
    """
    if dynamo.is_all_in_inference_mode(gm):
        return None
    positions, held = dynamo.overwritten(gm)
    is_inference, is_allowed = torch.Tensor.is_inference, torch.is_inference_mode_enabled
    if any(map(is_inference, held)):
        return lambda _: not is_allowed()
    if not positions:
        return None
    return lambda given: not is_allowed() and any(map(is_inference, [given[i] for i in positions]))
