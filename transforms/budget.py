"""Amounts of memory as users write them.

Options and reports need this on a warm start too, so it imports no MLIR.
"""

import re
from dataclasses import dataclass

_UNITS = dict.fromkeys(("b", "byte", "bytes"), 1) | {
    f"{prefix}{infix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for infix, base in (("", 1000), ("i", 1024))
    for suffix in ("", "b")
}
_AMOUNT = re.compile(
    r"\s*((?:\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[-+]?\d{1,2})?)\s*([a-z]*)\s*", re.A
)
_FEWEST_BYTES = 1024  # that a bare number may count; someone who types less means larger units


class BudgetError(ValueError):
    """A budget is malformed, or cannot be met."""


def spell(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**unit:.{min(unit, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or else a `fraction` of the way from the least peak to the fastest's.

    Of the bytes, earlier graphs of the step hold the `reserved` ones. This graph is to take only a
    `share` of the rest if it can, which leaves room for larger sizes or for later graphs.
    """

    bytes: int | None = None
    fraction: float = 1.0
    reserved: int = 0
    share: float = 1.0

    @staticmethod
    def parse(given: object) -> "Budget":
        text = str(given).lower()
        found = _AMOUNT.fullmatch(text)
        if found is None:
            problem = "is neither a fraction from 0 to 1 nor a size such as '2GiB'"
            if re.search(r"\d,\d", text):
                problem = "is ambiguous: a comma may part thousands or decimals; write '1.5GiB'"
            elif "%" in text:
                problem = "is ambiguous: it does not say of what; give a fraction or a size"
            raise BudgetError(f"memory budget {given!r} {problem}")
        number, unit = float(found[1]), found[2]
        if unit in _UNITS:
            return Budget(int(number * _UNITS[unit]))
        if unit:
            units = "B, kB, MB, GB, TB, KiB, MiB, GiB or TiB"
            raise BudgetError(f"memory budget {given!r} has the unit {unit!r}, not {units}")
        if number <= 1:
            return Budget(fraction=number)
        if number >= _FEWEST_BYTES and number.is_integer():
            return Budget(int(number))
        raise BudgetError(
            f"memory budget {given!r} is ambiguous: it is too large for a fraction, and unlikely "
            f"as a count of bytes; add a unit, as in '{found[1]}MiB' or '{found[1]}GiB'"
        )

    @property
    def asks_nothing(self) -> bool:
        return self.bytes is None and self.fraction == 1

    def aim(self, least: int = 0, most: int = 0) -> int:
        """The peak to keep to, if that can be done. Only a fraction needs the two extremes."""
        if self.bytes is None:
            return least + int(self.fraction * (most - least))
        return int((self.bytes - self.reserved) * self.share)

    def require(self, least: int) -> None:
        """Raise unless it allows a peak of so many bytes."""
        needed = least + self.reserved
        if self.bytes is not None and self.bytes < needed:
            earlier = f", of which earlier graphs of the step hold {spell(self.reserved)}"
            held = earlier if self.reserved else ""
            raise BudgetError(
                f"a memory budget of {spell(self.bytes)} cannot be met: "
                f"the least that can is '{needed}B' ({spell(needed)}){held}"
            )
