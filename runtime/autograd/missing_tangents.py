"""Lets a backward run without the gradients of the results that a loss does not use.

Eager autograd never visits what lies behind such a result. One backward for all results would
instead run on zeros there, which gives NaN behind an infinite derivative. So where one result's
gradient joins that of others, it passes a *gate*: `where(is_open, gradient, 0)`, with `is_open` a
further argument of the backward.

A set of results is a bit mask, by the positions of their tangents among the backward's. `gates`
has, for each, the results of which one opens it and whether it is on the host.
"""

import functools
from typing import Any

import torch

from .. import torch_internals
from ..plans import calls, expressions
from ..plans.plan import Data, Function, missing_tangents

_CPU = torch.device("cpu")


def gated(backward: Function, plan: Data, reach: Data, device: torch.device) -> Function:
    """A backward that takes no flags, and None for any of its tangents."""
    tangents_on_host, gates = reach["on_host"], reach["gates"]
    count = len(tangents_on_host)
    if count == 1 and not gates:
        return backward  # it is not run without its one tangent
    inputs = plan["inputs"][: len(plan["inputs"]) - len(gates)]
    tangents = [(i - count, 1 << i) for i in range(count) if "dtype" in inputs[i - count]]
    flags = [(results, _CPU if is_on_host else device) for results, is_on_host in gates]

    def run(arguments: list[Any]) -> list[Any]:
        used = 0
        for i, bit in tangents:
            if arguments[i] is not None:
                used |= bit
            else:
                place = _CPU if tangents_on_host[i] else device
                arguments[i] = _zeros(inputs[i], place, inputs, arguments)
        arguments += [_flag(bool(used & results), place) for results, place in flags]
        token = missing_tangents.set(~used)
        try:
            return backward(arguments)
        finally:
            missing_tangents.reset(token)

    return run


def _zeros(value: Data, device: torch.device, inputs: list[Data], arguments: list[Any]) -> Any:
    """The backward takes each size of its tangents as an argument."""
    pairs = zip(inputs, arguments, strict=True)
    known = {expressions.python(each["size"]): size for each, size in pairs if "size" in each}
    shape, strides = (eval(expressions.python_tuple(value[k]), known) for k in ("shape", "strides"))
    dtype = calls.named("dtype", value["dtype"])
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()


@functools.cache
def _flag(is_open: bool, device: torch.device) -> torch.Tensor:
    with torch_internals.without_dispatch_modes():  # or a fake tensor might be remembered
        return torch.tensor(is_open, device=device)
