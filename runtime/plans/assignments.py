"""Carries out the `x.data = value` of a plan, which knows `x` only by its position."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch

_pending = contextvars.ContextVar[dict[int, torch.Tensor]]("assignments to .data")


def assign(position: int, value: torch.Tensor) -> None:
    _pending.get()[position] = value.detach()  # it may be an argument that is assigned to as well


def applied(function: Callable[..., Any]) -> Callable[..., Any]:
    """They wait until the plan is over, since it may still read the old data."""

    def call(*arguments: Any) -> Any:
        token = _pending.set({})
        try:
            return function(*arguments)
        finally:
            for position, value in _pending.get().items():
                arguments[position].data = value
            _pending.reset(token)

    return call
