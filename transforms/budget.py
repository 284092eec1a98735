"""Amounts of memory as users write them, and the choice of a cut that keeps to one.

Options and reports need this on a warm start too, so it imports no MLIR.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
}
_T = TypeVar("_T")


class BudgetError(ValueError):
    """A budget is malformed, or cannot be met."""


def spell(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**unit:.{min(unit, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or else a `fraction` of the way from the least peak to the fastest's."""

    bytes: int | None = None
    fraction: float = 1.0

    @staticmethod
    def parse(given: object) -> "Budget":
        pattern = r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e-\d{1,3})?)\s*([a-z]*)\s*"
        if found := re.fullmatch(pattern, str(given).lower(), re.ASCII):
            number, unit = float(found[1]), found[2]
            if unit in _UNITS:
                return Budget(int(number * _UNITS[unit]))
            if not unit and number <= 1:
                return Budget(fraction=number)
        raise BudgetError(
            f"memory budget {given!r} is neither a fraction from 0 to 1 nor a size such as '2GiB'"
        )

    def require(self, least: int) -> int | None:
        """The limit for a program that has no choice but to need `least` bytes, if any."""
        if self.bytes is not None and self.bytes < least:
            raise BudgetError(
                f"a memory budget of {spell(self.bytes)} cannot be met: "
                f"the least that can is '{least}B' ({spell(least)})"
            )
        return least if self.fraction < 1 else self.bytes

    def choose(
        self, fastest: _T, slower: Callable[[], Sequence[_T]], peak: Callable[[_T], int]
    ) -> tuple[_T, int | None]:
        """A candidate and the limit. It bisects the ever `slower` ones, whose peaks fall.

        Two budgets visit the same candidates until one fits the higher budget alone. Taking the
        highest peak that fits, among those visited, therefore never gives the lower one more.
        """
        most = peak(fastest)
        is_enough = self.fraction == 1 if self.bytes is None else most <= self.bytes
        if is_enough:
            return fastest, self.bytes
        candidates = slower()
        least = min(peak(candidates[-1]), most)
        self.require(least)
        limit = least + int(self.fraction * (most - least)) if self.bytes is None else self.bytes
        if most <= limit:
            return fastest, limit
        best, best_peak = len(candidates) - 1, least
        low, high = -1, best
        while high - low > 1:
            middle = (low + high) // 2
            if (found := peak(candidates[middle])) > limit:
                low = middle
                continue
            high = middle
            if found >= best_peak:
                best, best_peak = middle, found
        return candidates[best], limit
