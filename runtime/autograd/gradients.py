"""Joins a forward plan and a backward plan under autograd.

A signature's `backward` says how they fit, by positions among the plans' inputs and outputs:

    results    how many of the forward's outputs come before the saved ones
    tensors    how many of the saved ones, the first, are tensors
    tangents   the results whose gradients the backward takes
    gradients  for each input, which output of the backward is its gradient, if any
    reach      which results lead to which inputs, as `derivative` describes it; without it, the
               gradient of a result that goes unused counts as zeros
    rewritten  pairs of an input that is overwritten under autograd and the result that it becomes
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import snapshots, torch_internals
from ..plans.plan import Data, Function
from ..torch_internals import is_batched, is_view, keeps_graph, set_grad_enabled
from .derivative import Derivative, Replay


def untracked(function: Function) -> Function:
    """Keep the caller's autograd from ATen's calls. Kernels never see it."""
    is_grad_enabled = torch.is_grad_enabled

    def run(arguments: list[Any]) -> list[Any]:
        if not is_grad_enabled():
            return function(arguments)
        set_grad_enabled(False)
        try:
            return function(arguments)
        finally:
            set_grad_enabled(True)

    return run


def spread(function: Function, slots: list[int | None], plan: Data) -> Function:
    """Give for each slot the output of the function's `plan` that it names, or None."""

    def run(arguments: list[Any]) -> list[Any]:
        results = function(arguments)
        return [None if slot is None else results[slot] for slot in slots]

    return function if slots == list(range(len(plan["outputs"]))) else run


def unbatched(backward: Function, count: int) -> Function:
    """Under `is_grads_batched=True`, run once for each member of the last `count` arguments."""
    places = range(-count, 0)

    def run(arguments: list[Any]) -> list[Any]:
        for i in places:
            if isinstance(arguments[i], torch.Tensor) and is_batched(arguments[i]):
                return _one_by_one(backward, arguments)
        return backward(arguments)

    return run


def _one_by_one(backward: Function, arguments: list[Any]) -> list[Any]:
    batched = (i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor) and is_batched(x))
    stacks = {i: torch_internals.as_stack(arguments[i]) for i in batched}
    if not all(len(stack) and not is_batched(stack) for stack in stacks.values()):
        raise RuntimeError("code that Remelt compiled takes one batch of gradients, not empty")
    runs = [
        backward([stacks[i][member] if i in stacks else x for i, x in enumerate(arguments)])
        for member in range(len(next(iter(stacks.values()))))
    ]
    columns = zip(*runs, strict=True)
    return [None if c[0] is None else torch_internals.as_batch(torch.stack(c)) for c in columns]


def differentiable(
    forward: Function,
    backward: Function,
    layout: Data,
    replay: Replay | None = None,
    on_backward: Callable[[Callable[..., Any]], None] | None = None,
) -> Function:
    """`backward` is already `spread`. `on_backward` is shown the function that autograd calls."""
    count, tangents = layout["results"], layout["tangents"]
    objects_from = count + layout["tensors"]
    rewritten = [(written, result) for written, result in layout["rewritten"]]
    fixed = [i for i in range(count) if i not in tangents]

    def compiled(ctx: Any, gradients: list[Any]) -> list[Any]:
        arguments = [*ctx.saved_tensors, *[gradients[i] for i in tangents]]
        arguments[:0] = ctx.objects
        gradients.clear()
        if not keeps_graph():  # so that the backward frees memory as it goes
            ctx.maybe_clear_saved_tensors()
            ctx.objects = None
        return backward(arguments)

    derivative = Derivative(compiled, count, tangents, layout.get("reach"), replay)

    class Remelt(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
            derivative.begin(ctx, inputs)
            arguments = list(inputs)
            for written, _ in rewritten:  # autograd itself makes the write, from this copy
                arguments[written] = snapshots.copy(inputs[written], inputs[written].stride())
            outputs = forward(arguments)
            # A view would keep its base alive, and with that perhaps this very node.
            saved = outputs[count:objects_from]
            ctx.save_for_backward(*[x.detach() if is_view(x) else x for x in saved])
            ctx.objects = outputs[objects_from:]
            if fixed:
                others = (outputs[i] for i in fixed)
                ctx.mark_non_differentiable(*(x for x in others if isinstance(x, torch.Tensor)))
            return tuple(outputs[:count])

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            return tuple(derivative.backward(ctx, list(gradients)))

    if on_backward:
        on_backward(Remelt.backward)
    apply = torch_internals.bare_apply(Remelt)  # kernels cannot read torch.func's tensors anyway

    def run(inputs: list[Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(inputs)[:count]
        results = derivative.route(inputs, apply(*inputs))
        for written, result in rewritten:
            inputs[written].copy_(results[result])
        return results

    return run
