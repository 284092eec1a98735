"""Where the lanes of a vector find their elements, if not side by side.

A gather takes a load for each lane. But the lanes of `x[2*v]`, `x[v//2]` or `x[min(v, n)]` lie in a
short *run* of memory, which a few whole loads fetch and shuffles put in order.
"""

import functools

from ....dialects import sizes
from ....dialects.sizes import Atom, Size
from ...nests.nest import Nest, Store

LONGEST_STRIDE = 8  # with more registers to pick from, a gather is as fast
WIDEST_REACH = 2  # registers, from which a shuffle picks by indices that are computed


def lane_pattern(nest: Nest, offset: Size, lane: str, width: int) -> tuple[int, ...] | None:
    """How far each lane's element is from the first lane's, if that is always the same, and near.

    It sees that `k // 32` is alike in 16 lanes, since vectors start at multiples of their width.
    """
    if nest.is_looked_up_along(offset, lane):
        return None
    ranges = tuple((axis.name, axis.extent) for axis in nest.axes)
    pattern = _pattern(offset, ranges, lane, width)
    return pattern if pattern and max(pattern) - min(pattern) < LONGEST_STRIDE * width else None


@functools.lru_cache(maxsize=4096)
def _pattern(
    offset: Size, extents: tuple[tuple[str, Size], ...], lane: str, width: int
) -> tuple[int, ...] | None:
    ranges = dict(extents)
    ranges |= {"lane": width, "vector": ranges[lane]}
    position = sizes.symbol("vector") * width + sizes.symbol("lane")
    split = sizes.substitute(offset, {lane: position}, ranges)
    gap = split - sizes.substitute(split, {"lane": 0}, ranges)
    if sizes.symbols(gap) - {"lane"}:
        return None
    extremes = {"min": min, "max": max}
    return tuple(sizes.evaluate(gap, {"lane": number}, extremes) for number in range(width))


def reach(nest: Nest, offset: Size, lane: str, width: int) -> tuple[int, int] | None:
    """The least and the most that a lane's element may be from the first lane's, if that is near.

    With 16 lanes, `max(v - 1, 1 - v) // 2` reaches from -8 to 8.
    """
    if nest.is_looked_up_along(offset, lane):
        return None
    found = _change(offset, lane, width - 1)
    return found if found and found[1] - found[0] < WIDEST_REACH * width else None


def _change(expr: Size, lane: str, steps: int) -> tuple[int, int] | None:
    """Bounds on how much `expr` grows when `lane` grows by up to `steps`."""
    low = high = 0
    for part, scale in sizes.coefficients(expr, [lane]).items():
        if part == 1:
            continue
        atom = sizes.as_atom(part)
        ends = _change_of_atom(atom, lane, steps) if atom else None
        if ends is None or not isinstance(scale, int):
            return None
        low, high = low + min(scale * n for n in ends), high + max(scale * n for n in ends)
    return low, high


def _change_of_atom(atom: Atom, lane: str, steps: int) -> tuple[int, int] | None:
    if not atom.fn:
        return 0, steps
    a, b = atom.args
    left, right = _change(a, lane, steps), _change(b, lane, steps)
    if left is None or right is None:
        return None
    if atom.fn in ("min", "max"):
        return min(left[0], right[0]), max(left[1], right[1])
    if not isinstance(b, int) or b <= 0:
        return None
    return (left[0] // b, -(-left[1] // b)) if atom.fn == "//" else (1 - b, b - 1)


def interleaved(nest: Nest, stores: list[Store], lane: str) -> list[dict[int, Store]]:
    """The stores that take turns in memory, as those of `stack([a, b], -1)` do, by their turns."""
    groups: dict[tuple[object, Size], dict[int, Store]] = {}
    for store in stores:
        stride = sizes.slope(store.offset, lane)
        is_plain = store.combine == "set" and not nest.lookups_in(store.offset)
        if is_plain and isinstance(stride, int) and 1 < stride <= LONGEST_STRIDE:
            turn = sizes.constant_term(store.offset) % stride
            groups.setdefault((store.buffer, store.offset - turn), {})[turn] = store
    return list(groups.values())
