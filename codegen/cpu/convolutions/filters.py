"""Filters that tiles read where they lie, since memory has them in panels already."""

from typing import NamedTuple

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope
from ...nests.nest import CHANNEL, Convolution, Nest
from ..accesses.memory import CpuMemory
from ..products import panels
from ..products.factors import element_of


class Panels(NamedTuple):
    """Those of the filter, or with Winograd's method those of its transform."""

    factor: Nest
    width: int  # columns

    @staticmethod
    def of(own: Convolution, lanes: int) -> "Panels | None":
        factor, rows = own.factors[1], {CHANNEL: own.taps, "tap": 1}
        if own.transformed:
            factor, rows = own.transformed, {"plane": own.channels, CHANNEL: 1}
        elif own.is_gradient or own.winograd:
            return None
        width = panels.width_of(factor, "column", rows) or _only_panel(factor, rows)
        load = element_of(factor)
        if not width or width % lanes or load.dtype is not own.total or factor.symbols:
            return None
        # Tiles load whole vectors, so the last panel must have them.
        last = sizes.estimate(load.exprs[0], _last_element(factor, lanes))
        return Panels(factor, width) if last < factor.estimate(load.data.span) else None

    def address(self, top: Scope, group: Lanes, column: Lanes, channel: Lanes) -> Pointer:
        """Of the first tap or plane."""
        assert isinstance(top.memory, CpuMemory)
        load, zero = element_of(self.factor), top.emit.constant(0, I64)
        index = {"group": group, "column": column, CHANNEL: channel, "tap": zero, "plane": zero}
        offset = Scope(top.emit, self.factor, top.memory, index).first(load.exprs[0], I64)
        return top.memory.pointers[load.data].at(offset).view(U8)


def _only_panel(factor: Nest, rows: dict[str, int]) -> int | None:
    """The width, if all the columns are one contiguous row of memory."""
    load, extents = element_of(factor), {axis.name: axis.extent for axis in factor.axes}
    if load.kind != "load" or load.needs or sizes.slope(load.exprs[0], "column") != 1:
        return None
    steps = (
        (sizes.slope(load.exprs[0], name), n) for name, n in rows.items() if extents[name] != 1
    )
    widths = {None if step is None else sizes.exact_div(step, n) for step, n in steps}
    width = widths.pop() if len(widths) == 1 else None
    return width if isinstance(width, int) and width >= factor.estimate(extents["column"]) else None


def _last_element(factor: Nest, lanes: int) -> dict[str, int]:
    index = {axis.name: factor.estimate(axis.extent) - 1 for axis in factor.axes}
    return index | {"column": index["column"] | lanes - 1}
