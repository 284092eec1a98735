"""Operands that lie in memory as panels already, and the prefetching that streams them."""

from typing import NamedTuple

from ....dialects import sizes
from ....dialects.machines.cpus import LINE_BYTES
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...nests.nest import Nest


def width_of(factor: Nest, across: str, inner: dict[str, int], group: int = 1) -> int | None:
    """If it is one load whose axis `across` is cut into panels, how many columns each has.

    `inner` says how many of a panel's rows lie between the neighbours along each other axis. With
    a `group`, the one such axis has so many neighbours side by side in each column.
    """
    load, column = factor.stores[0].value, sizes.symbol(across)
    if load.kind != "load" or load.needs:
        return None
    offset, ranges = load.exprs[0], {axis.name: axis.extent for axis in factor.axes}
    cuts = {x.args[1] for x in sizes.atoms(offset) if x.fn == "//" and x.args[0] == column}
    if len(cuts) != 1 or not isinstance(width := cuts.pop(), int):
        return None
    rest = offset - column % width * group
    for name, rows in inner.items():
        if ranges[name] != 1:
            index = sizes.symbol(name)
            rest -= sizes.floordiv(index, group, ranges) * (rows * width * group)
            rest -= sizes.mod(index, group, ranges)
    outer = sizes.terms(rest)
    panel = sizes.as_atom(column // width)
    others = (atom for monomial in outer for atom in monomial if atom != panel)
    return None if any(atom.symbols & {across, *inner} for atom in others) else width


class Later(NamedTuple):
    """Asks the second cache for memory that later tiles will read: `rate` bytes in each step."""

    start: Pointer
    rate: Lanes
    lines: int  # that a step asks for

    @staticmethod
    def lines_for(step_bytes: int, strips: int) -> int:
        return -(-step_bytes // (LINE_BYTES * strips))

    def of_strip(self, number: Lanes, steps: Lanes) -> "Later":
        """The strips that share a panel each take a part of the one that follows."""
        return self._replace(start=self.start.at(number * steps * self.rate))

    def prefetch(self, step: Lanes) -> None:
        start = self.start.at(step * self.rate)
        for line in range(self.lines):
            start.at(line * LINE_BYTES).prefetch(2)
