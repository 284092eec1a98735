"""How a product's factor lies in memory, and so in which ways it can reach the tiles."""

from typing import NamedTuple

from ....dialects import sizes
from ....dialects.sizes import Size
from ...nests.nest import INNER, ROW, Nest, Scalar
from . import panels
from .arithmetic import Arithmetic


def is_lhs(factor: Nest) -> bool:
    return factor.axes[-2].name == ROW


def element_of(factor: Nest) -> Scalar:
    return factor.stores[0].value


class Strides(NamedTuple):
    across: Size
    along: Size  # the inner axis


def strides_of(factor: Nest) -> Strides | None:
    """In elements, if it is one load that moves evenly. An axis of size 1 counts as contiguous."""
    load, (free, inner) = element_of(factor), factor.axes[-2:]
    if load.kind != "load" or load.needs:
        return None
    across, along = (
        1 if a.extent == 1 else sizes.slope(load.exprs[0], a.name) for a in (free, inner)
    )
    if across is None or along is None or sizes.symbols(across, along) & {free.name, INNER}:
        return None
    return Strides(across, along)


def has_whole_words(factor: Nest, arithmetic: Arithmetic) -> bool:
    """Whether memory holds the words one after another along the inner axis."""
    strides = strides_of(factor)
    is_whole = sizes.exact_div(factor.axes[-1].extent, arithmetic.group) is not None
    is_word = arithmetic.group * element_of(factor).dtype.bytes == arithmetic.word.bytes
    return strides is not None and strides.along == 1 and is_whole and is_word


def panel_width(factor: Nest, arithmetic: Arithmetic) -> int | None:
    """Of the panels of whole vectors in which memory has it, if it does."""
    width = panels.width_of(factor, factor.axes[-2].name, {INNER: 1}, arithmetic.group)
    is_whole = sizes.exact_div(factor.axes[-1].extent, arithmetic.group) is not None
    return width if width and width % arithmetic.lanes == 0 and is_whole else None


def placements(factor: Nest, is_left: bool, is_dot: bool, arithmetic: Arithmetic) -> list[str]:
    """Those that give right code: see `schedule.Packing`."""
    if is_dot:
        found = ["rows", "inline"]
    elif is_left:
        found = ["rows", "panels"]
    elif panel_width(factor, arithmetic):
        return ["direct", "panels", "transposed"]
    else:
        found = ["panels", "transposed", *(["inline"] if arithmetic.group == 1 else [])]
    if (strides := strides_of(factor)) is None:
        return found
    if is_dot or not is_left:  # tiles widen the vectors that they load
        is_direct = (strides.along if is_dot else strides.across) == 1 and arithmetic.group == 1
    else:
        is_direct = element_of(factor).dtype is arithmetic.word
    if is_direct or ((is_dot or is_left) and has_whole_words(factor, arithmetic)):
        found.insert(0, "direct")
    return found


def large_loads(factor: Nest) -> list[Scalar]:
    """Those that bring most of its bytes, and whose addresses are known ahead; one of each."""
    both = {axis.name for axis in factor.axes[-2:] if axis.extent != 1}
    loads = {
        (scalar.data, scalar.exprs): scalar
        for scalar in factor.scalars()
        if scalar.kind == "load" and both <= scalar.axes and not factor.lookups_in(*scalar.exprs)
    }
    size = {x: factor.estimate(x.data.span) * x.dtype.bytes for x in loads.values()}
    return [load for load in size if 4 * size[load] > max(size.values())]


def is_along_inner(factor: Nest) -> bool:
    """Whether its elements lie closer along the inner axis than across it, by its largest load."""
    free, inner = factor.axes[-2:]
    if 1 in (free.extent, inner.extent):
        return free.extent == 1
    loads = [scalar for scalar in factor.scalars() if scalar.kind == "load"]
    if not loads:
        return True
    offset = max(loads, key=lambda load: factor.estimate(load.data.span)).exprs[0]
    origin = factor.hints | dict.fromkeys([*(a.name for a in factor.axes), *factor.lookups], 0)

    def reach(axis: str) -> int:
        return abs(sizes.estimate(offset, origin | {axis: 4}) - sizes.estimate(offset, origin))

    return reach(INNER) <= reach(free.name)
