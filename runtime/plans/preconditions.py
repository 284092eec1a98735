"""Eager's checks of the sizes and numbers that only a call reveals."""

import math
from collections.abc import Callable
from typing import Any

import torch


def check_nonempty(count: int, is_index_error: bool, message: str) -> None:
    if count == 0:
        raise (IndexError if is_index_error else RuntimeError)(message)


def check_fits(value: Any, dtype: str, lowest: float, highest: float) -> None:
    """`value` is a number or a 0-d tensor."""
    if overflows(value.item() if isinstance(value, torch.Tensor) else value, lowest, highest):
        raise RuntimeError(f"value cannot be converted to type {dtype} without overflow")


def overflows(number: float, lowest: float, highest: float) -> bool:
    """The bounds are floats for a floating-point type, which also holds NaN and the infinities."""
    if isinstance(highest, float) and not math.isfinite(number):
        return False
    if lowest == 0 and isinstance(number, int):  # an unsigned type takes -1 for its largest value
        lowest = -highest
    return not lowest <= number <= highest


HELPERS: dict[str, Callable[..., None]] = {
    "remelt.check_nonempty": check_nonempty,
    "remelt.check_fits": check_fits,
}
