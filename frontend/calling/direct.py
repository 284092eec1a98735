"""Calls a compiled graph without AOTAutograd's wrappers, where they would have nothing to do.

They cost more than a small graph's kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.autograd import gradients
from ...runtime.plans.plan import Data, Function
from ..fallback import Eager
from ..torch_internals import dynamo
from ..torch_internals.wrappers import mark_dynamic
from . import replay
from .wrapped import Wrapped


@dataclass(frozen=True)
class Direct:
    layout: Data  # as `runtime.autograd.gradients` describes it
    dynamic: list[tuple[int, set[int]]]  # results, and their axes of symbolic size
    detached: list[int]  # autograd would visit what made an input, even if it has no gradient
    recipe: replay.Recipe

    def function(
        self, forward: Function, backward: Function | None, eager: Eager
    ) -> Callable[..., Any]:
        dynamic, detached = self.dynamic, self.detached
        if backward is None:
            run = gradients.untracked(forward)
        else:
            again = replay.Replay(self.recipe, eager)
            run = gradients.differentiable(forward, backward, self.layout, again, dynamo.hide)

        def call(*arguments: Any) -> Any:
            if backward and not torch.is_grad_enabled():  # the graph itself turns autograd on
                with torch.enable_grad():
                    return call(*arguments)
            inputs = list(arguments)
            for i in detached:
                inputs[i] = inputs[i].detach()
            results = run(inputs)
            for i, axes in dynamic:
                mark_dynamic(results[i], axes)
            return results

        return call


def caller_for(record: Wrapped, slots: Sequence[int | None], tensors: int) -> Direct | None:
    """None if the wrappers are needed. `slots` is None for each input without a gradient."""
    if record.is_needed:
        return None
    analysis = record.analysis
    outputs = list(enumerate(analysis.output_info))
    layout = {
        "results": len(outputs),
        "tensors": tensors,
        "tangents": record.tangents,
        "rewritten": [],
        "reach": record.reach,
    }
    dynamic = [(i, info.dynamic_dims) for i, info in outputs if info.dynamic_dims]
    idle = [i for i, slot in enumerate(slots) if slot is None]
    if len(idle) == len(slots):
        idle = []  # or the results would not require a gradient
    detached = [i for i in idle if analysis.input_info[i].requires_grad]
    return Direct(layout, dynamic, detached, record.recipe)
