"""Calls a compiled graph without AOTAutograd's wrappers, where they would have nothing to do.

They cost more than a small graph's kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType

from ...runtime.autograd import gradients
from ...runtime.plans.plan import Data, Function
from . import replay
from .wrapped import Wrapped, hide

_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)


@dataclass(frozen=True)
class Direct:
    layout: Data  # as `runtime.autograd.gradients` describes it
    dynamic: list[tuple[int, set[int]]]  # results, and their axes of symbolic size
    detached: list[int]  # autograd would visit what made an input, even if it has no gradient
    recipe: replay.Recipe

    def function(
        self, forward: Function, backward: Function | None, original: replay.Original
    ) -> Callable[..., Any]:
        dynamic, detached = self.dynamic, self.detached
        mark_dynamic = runtime_wrappers.mark_dynamo_propagated_dynamic_indices
        if backward is None:
            run = gradients.untracked(forward)
        else:
            again = replay.Replay(self.recipe, original)
            run = gradients.differentiable(forward, backward, self.layout, again, hide)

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
    analysis = record.analysis
    if (
        any(info.output_type not in _FRESH for info in analysis.output_info)
        or any(info.mutates_metadata for info in analysis.input_info)
        or analysis.mutated_inp_runtime_indices
        or analysis.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        or analysis.num_intermediate_bases
        or analysis.tokens
        or analysis.grad_enabled_mutation is not None
    ):
        return None
    outputs = list(enumerate(analysis.output_info))
    layout = {
        "results": len(outputs),
        "tensors": tensors,
        "tangents": record.tangents,
        "gradients": None,
        "rewritten": [],
        "reach": record.reach,
    }
    dynamic = [(i, info.dynamic_dims) for i, info in outputs if info.dynamic_dims]
    idle = [i for i, slot in enumerate(slots) if slot is None]
    if len(idle) == len(slots):
        idle = []  # or the results would not require a gradient
    detached = [i for i in idle if analysis.input_info[i].requires_grad]
    return Direct(layout, dynamic, detached, record.recipe)
