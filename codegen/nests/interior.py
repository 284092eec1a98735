"""The *interior* of a pointwise nest: the points far enough from the ends of its loops.

Pads, windows and resizings test or clamp their indices. With `v` from 0 to 99, a window reads
`x[max(v - 1, 0)]` and `x[min(v + 1, 99)]`. Within *margins* of one point at each end, and counted
from there, those are `x[v]` and `x[v + 2]`, which need no masks and no shuffles.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...dialects import sizes
from ...dialects.dtypes import BOOL
from ...dialects.sizes import Size
from .nest import Axis, Nest, Scalar

Margin = tuple[int, int]  # points at the start of a loop, and at its end

_WIDEST_MARGIN = 4


def has_interior(nest: Nest) -> bool:
    """Whether its points may run in any order, and vectors may start anywhere."""
    is_pointwise = nest.kind == "pointwise" and not nest.packs_bits
    return is_pointwise and all(axis.role == "parallel" for axis in nest.axes)


def margins(nest: Nest) -> list[Margin]:
    """For each loop, the narrowest that settle all the tests that wider ones would."""
    bounds = {scalar.exprs for scalar in nest.scalars() if scalar.kind == "within"}
    atoms = (atom for expr in nest.expressions() for atom in sizes.atoms(expr))
    extremes = {atom.args for atom in atoms if atom.fn in ("min", "max")}
    return [_margin(nest, axis, bounds, extremes) for axis in nest.axes]


def _margin(
    nest: Nest, axis: Axis, bounds: Iterable[Sequence[Size]], extremes: Iterable[Sequence[Size]]
) -> Margin:
    bounds, extremes = (
        [pair for pair in pairs if axis.name in sizes.symbols(*pair)]
        for pairs in (bounds, extremes)
    )

    def unsettled(low: int, high: int) -> int:
        shift = _Shift(nest, {axis: (low, high)})
        tests = [shift.is_within(*pair) for pair in bounds]
        for a, b in extremes:
            gap = shift(a) - shift(b)
            tests.append(any(sizes.is_nonnegative(x, shift.ranges) for x in (gap, -gap)))
        return tests.count(False)

    most = min(_WIDEST_MARGIN, nest.estimate(axis.extent) // 6)
    fewest = unsettled(most, most)
    low = next(n for n in range(most + 1) if unsettled(n, most) <= fewest)
    return low, next(n for n in range(most + 1) if unsettled(low, n) <= fewest)


class _Shift:
    """Rewrites an expression for indices that start from the margins."""

    def __init__(self, nest: Nest, margins: Mapping[Axis, Margin]) -> None:
        self.values = {a.name: sizes.symbol(a.name) + low for a, (low, _) in margins.items()}
        self.ranges = {a.name: a.extent - sum(margins.get(a, ())) for a in nest.axes}

    def __call__(self, expr: Size) -> Size:
        return sizes.substitute(expr, self.values, self.ranges)

    def is_within(self, entry: Size, size: Size) -> bool:
        return sizes.is_below(self(entry), size, self.ranges)


def of(nest: Nest, margins: Sequence[Margin]) -> Nest:
    """An extent of the result may be negative, where the margins overlap."""
    shift = _Shift(nest, dict(zip(nest.axes, margins, strict=True)))
    true = Scalar("constant", BOOL, data=True, cost=0, name="true")
    new: dict[Scalar, Scalar] = {}
    for old in nest.scalars():
        args, exprs = tuple(new[x] for x in old.args), tuple(map(shift, old.exprs))
        if old.kind == "within" and shift.is_within(*old.exprs):
            new[old] = true
        elif old.kind == "elementwise" and old.data == "where" and args[0] is true:
            new[old] = args[1]
        elif old.kind == "elementwise" and old.data == "and" and true in args:
            new[old] = args[1] if args[0] is true else args[0]
        else:
            guard = None if old.guard is None or new[old.guard] is true else new[old.guard]
            needs = tuple(new[x] for x in old.needs)
            new[old] = replace(old, args=args, exprs=exprs, guard=guard, needs=needs)
    return replace(
        nest,
        axes=[replace(axis, extent=shift.ranges[axis.name]) for axis in nest.axes],
        stores=[replace(s, offset=shift(s.offset), value=new[s.value]) for s in nest.stores],
        lookups={name: new[scalar] for name, scalar in nest.lookups.items() if scalar in new},
    )
