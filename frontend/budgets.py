"""How a graph leaves room, in a budget of bytes, for other graphs and for larger sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..runtime.budgets import Step
from ..transforms.budget import Budget
from .options import Options
from .torch_internals import dynamo, fake_tensors

# Dynamo compiles a function only eight times. So each cut for dynamic sizes must last until its
# peak has grown by this factor, and a few of them reach the leanest.
GROWTH = 1.5
_SHARE_BEFORE_BREAK = 1 / 8  # nothing tells how many graphs will follow
_SHARE_AFTER_BREAK = 1 / 2  # its function ends, but its caller may go on
_FAR = 1 << 20  # stands for a size that has no bound


def for_graph(options: Options, gm: fx.GraphModule, examples: Sequence[Any]) -> Options:
    """For one of Dynamo's."""
    if not _is_in_bytes(options):
        return options
    reserved, share = Step.current().held(), 1.0
    if dynamo.ends_in_break(gm):
        share = _SHARE_BEFORE_BREAK
    elif reserved:
        share = _SHARE_AFTER_BREAK
    if any(isinstance(x, torch.SymInt) for x in examples):
        share /= GROWTH
    return replace(options, _reserved=reserved, _share=share)


def attributes(options: Options, sizes: Mapping[str, torch.SymInt]) -> dict[str, Any]:
    """For the function. A bundle cannot compile again, so its cut is for its largest sizes."""
    if not _is_in_bytes(options):
        return {}
    if options._share is not None:
        return {"budget_reserved": options._reserved, "budget_share": options._share}
    known = {name: size for name, size in sizes.items() if fake_tensors.has_example(size)}
    most = {name: max(_FAR, dynamo.hint_of(size)) for name, size in known.items()}
    return {"budget_hints": {x: fake_tensors.upper_end(known[x], n) for x, n in most.items()}}


def highest_peak(options: Options, traced: int) -> int:
    """Beyond this the graph is to be compiled again. `traced` is its peak at the first sizes."""
    budget = Budget.parse(options.memory_budget)
    budget = replace(budget, reserved=options._reserved, share=options._share or 1)
    left = replace(budget, share=1).aim()
    is_leanest = traced > budget.aim()
    return left if is_leanest else min(int(GROWTH * budget.aim()), left)


def _is_in_bytes(options: Options) -> bool:
    given = options.memory_budget
    return given is not None and Budget.parse(given).bytes is not None
