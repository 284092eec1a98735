"""Runs torch's control flow on functions that are compiled once.

Each function takes the `sizes` that its caller knows, and then what torch would give it. It
returns memory of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[[list[Any]], list[Any]]


def _cond(predicate: Any, then: Function, otherwise: Function, arguments: list[Any]) -> list[Any]:
    return (then if predicate else otherwise)(arguments)


def _copies(carried: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) else x for x in carried]


def _while_loop(
    goes_on: Function, body: Function, sizes: list[int], carried: list[Any], others: list[Any]
) -> list[Any]:
    first = carried
    while goes_on([*sizes, *carried, *others])[0]:
        carried = body([*sizes, *carried, *others])
    return _copies(first) if carried is first else carried


def _stacked_while_loop(
    goes_on: Function, body: Function, sizes: list[int], carried: list[Any], others: list[Any]
) -> list[Tensor]:
    """What each step gives, for a backward. Without a step, that is what the loop was given."""
    steps = []
    while goes_on([*sizes, *carried, *others])[0]:
        steps.append(carried := body([*sizes, *carried, *others]))
    return [torch.stack(values) for values in zip(*(steps or [carried]), strict=True)]


def _scan(
    body: Function, sizes: list[int], carried: list[Any], inputs: list[Tensor], others: list[Any]
) -> list[Tensor]:
    """The body gives what is carried on, and then a slice of each further result."""
    count, length, results = len(carried), len(inputs[0]), list[Tensor]()
    if not length:
        raise RuntimeError("scan and map need at least one slice")
    for step in range(length):
        found = body([*sizes, *carried, *(x[step] for x in inputs), *others])
        carried, slices = found[:count], found[count:]
        if not step:
            results = [x.new_empty((length, *x.shape)) for x in slices]
        for result, x in zip(results, slices, strict=True):
            result[step].copy_(x)
    return [*carried, *results]


HELPERS: dict[str, Callable[..., Any]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.while_loop_stack_output": _stacked_while_loop,
    "higher_order.scan": _scan,
    "higher_order.map_impl": lambda body, sizes, *rest: _scan(body, sizes, [], *rest),
}
