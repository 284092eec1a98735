"""A compiled graph and its calling convention, as data that the disk cache can keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...runtime.autograd import gradients, missing_tangents
from ...runtime.plans import cuda_graphs
from ...runtime.plans.plan import Data, Function
from ...runtime.plans.program import Program
from ..fallback import Eager
from ..torch_internals.modes import without_torch_function
from . import overlaps
from .direct import Direct
from .wrapped import Wrapped

Slots = list[int | None]


@dataclass
class Traced:
    """The fields up to `reach` fit the plans to the lists that AOTAutograd passes and expects."""

    program: Program
    constants: dict[str, torch.Tensor]
    device: torch.device
    results: Slots  # for each output of the forward, saved ones too, which of its plan's it is
    gradients: Slots = field(default_factory=list)  # likewise for the backward
    saved: list[int] = field(default_factory=list)  # where the backward's plan finds each
    tangents: int = 0
    overwritten: Sequence[int] = ()  # the arguments that the wrappers overwrite
    reach: Data | None = None  # as `runtime.autograd.derivative` describes it
    parts: Sequence[list[Any]] = ()  # of each tangent, as `dynamo_graph.Captured` has them
    saves_subclasses: bool = False
    uses_cuda_graphs: bool = False
    caller: Direct | Wrapped | None = None  # None if it cannot be made again without tracing

    def load(self) -> tuple[Function, Function | None]:
        """The forward and the backward."""
        plans, functions = self.program.plans, self.program.load(self.constants, self.device)
        if self.uses_cuda_graphs:
            results = len(plans["forward"]["outputs"]) - len(self.saved)
            functions = cuda_graphs.replaying(functions, plans, self.device, results)
        forward = overlaps.refuse_overlap(functions["forward"], plans["forward"], self.overwritten)
        forward = gradients.spread(forward, self.results, plans["forward"])
        if "backward" not in plans:
            return forward, None
        backward = gradients.spread(functions["backward"], self.gradients, plans["backward"])
        if self.saves_subclasses:
            backward = _as_plain_tensors(backward)
        if self.reach:
            backward = missing_tangents.gated(backward, plans["backward"], self.reach, self.device)
        backward = gradients.unbatched(_gathered(backward, self.saved), self.tangents)
        return forward, _with_parts(backward, len(self.saved), self.parts)

    def function(self, eager: Eager) -> Callable[..., Any]:
        assert self.caller is not None
        return self.caller.function(*self.load(), eager)


def _with_parts(backward: Function, first: int, parts: Sequence[list[Any]]) -> Function:
    """AOTAutograd passes one None for an unused tangent, however many arguments it would be."""

    def run(arguments: list[Any]) -> list[Any]:
        position = first
        for part in parts:
            if arguments[position] is None:
                arguments[position : position + 1] = part
            position += len(part)
        return backward(arguments)

    return run if any(len(part) > 1 for part in parts) else backward


def _as_plain_tensors(function: Function) -> Function:
    """Autograd's own derivatives do not reach `__torch_function__` either."""

    def run(arguments: list[Any]) -> list[Any]:
        with without_torch_function():
            return function(arguments)

    return run


def _gathered(function: Function, places: list[int]) -> Function:
    """Put the first arguments in the order that the function takes."""

    def gathered(arguments: list[Any]) -> list[Any]:
        arguments[: len(places)] = [arguments[place] for place in places]
        return function(arguments)

    return function if places == sorted(places) else gathered
