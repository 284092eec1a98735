"""The target-neutral description of a loop nest: its axes, and what happens at each point.

A LayerNorm over 4096x768 has a *parallel* axis v0 and a *row* axis v1. It folds `load(x, v0*768
+ v1)` to a mean, folds again to a variance, and stores; each of the three is one sweep over the
row. Its backward also sums over v0, which makes v0 a *split* axis: it is cut into `parts`, and
each part accumulates columns of its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ...dialects import dtypes, sizes
from ...dialects.dtypes import DType
from ...dialects.sizes import Size

PART = "part"  # the index by which the offset of a partial result names its part
MAX_TILES = 4  # of the loads that a nest transposes; the rest are gathered

Role = Literal["parallel", "row", "split"]


@dataclass(frozen=True)
class Axis:
    """A scatter has one part, and its split axes are those along which writes may collide."""

    name: str
    extent: Size
    role: Role


@dataclass(eq=False)
class Buffer:
    dtype: DType
    span: Size  # elements from its first to its last
    is_written: bool = False
    is_in_place: bool = False  # it is also the memory of an operand


@dataclass(eq=False)
class Scalar:
    """One value at one point of the nest. Equal ones are one object.

    constant            `data`
    index               the integer exprs[0]
    within              whether 0 <= exprs[0] < exprs[1]
    checked             args[0] as an index; a fault, and 0, unless it is below exprs[0]
    load                element exprs[0] of the buffer `data`
    bit                 bit exprs[0] of the bytes in the buffer `data`
    elementwise         the function `data` of `args`
    cast, bitcast       of args[0]
    random              stream exprs[1] of the seed args[0], at position exprs[0]
    folded              result data[1] of the fold data[0]

    Where `guard` is false the value is not used: a load must not touch memory, nor may anything
    fault. Expressions name axes, size symbols, and the `lookups` of the nest.
    """

    op: str
    dtype: DType
    args: tuple["Scalar", ...] = ()
    exprs: tuple[Size, ...] = ()
    data: Any = None
    guard: "Scalar | None" = None
    cost: int = 1
    needs: tuple["Scalar", ...] = ()  # arguments, guard and lookups
    axes: frozenset[str] = frozenset()  # those that it varies along
    stage: int = 0  # the first sweep that can compute it


@dataclass(eq=False)
class Store:
    """`combine` is "set", "add" for a scatter that accumulates, or "bit" for a packed mask.

    The offset of a bit counts bits, and every 8 neighbours along the last axis share a byte.
    """

    buffer: Buffer
    offset: Size
    value: Scalar
    per_row: bool = False
    combine: str = "set"


@dataclass(eq=False)
class Fold:
    """A reduction over the row axes or, if it has `partials` to write, over the split axes."""

    kind: str
    input: Scalar
    partials: list[tuple[Buffer, Size]] = field(default_factory=list)


@dataclass
class Nest:
    """Axes are slowest first; most accesses are contiguous along the last."""

    axes: list[Axis]
    buffers: list[Buffer]
    stores: list[Store]
    folds: list[Fold]
    lookups: dict[str, Scalar]
    parts: Size = 1
    hints: dict[str, int] = field(default_factory=dict)
    extremes: list[Size] = field(default_factory=list)  # no index is much larger than these
    index: DType = dtypes.I64

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.hints)

    def having(self, role: Role) -> list[Axis]:
        return [axis for axis in self.axes if axis.role == role]

    def volume(self, role: Role | None = None) -> Size:
        return sizes.product(axis.extent for axis in self.axes if role in (None, axis.role))

    @property
    def packs_bits(self) -> bool:
        return any(store.combine == "bit" for store in self.stores)

    def lookups_in(self, *exprs: Size) -> list[Scalar]:
        return [self.lookups[name] for name in sorted(sizes.symbols(*exprs) & self.lookups.keys())]

    def needs(self, store: Store) -> list[Scalar]:
        return [store.value, *self.lookups_in(store.offset)]

    def scalars(self) -> list[Scalar]:
        """All of them, each after those that it needs."""
        roots = [fold.input for fold in self.folds]
        return list(walk([*roots, *(s for store in self.stores for s in self.needs(store))]))

    def expressions(self) -> Iterator[Size]:
        for scalar in self.scalars():
            yield from scalar.exprs
        yield from (store.offset for store in self.stores)
        yield from (offset for fold in self.folds for _, offset in fold.partials)

    @property
    def symbols(self) -> list[str]:
        """The sizes that the kernel is given."""
        used = sizes.symbols(self.parts, *self.expressions(), *(a.extent for a in self.axes))
        return sorted(used - {PART, *self.lookups, *(axis.name for axis in self.axes)})

    def transposed(self) -> tuple[Axis, list[Scalar]] | None:
        """In a nest without reductions: loads that are contiguous along another axis, and which."""
        lane = self.axes[-1]
        if len(self.having("parallel")) < len(self.axes) or self.estimate(lane.extent) < 8:
            return None
        loads = [s for s in self.scalars() if s.op == "load" and not s.needs]
        strided = [s for s in loads if sizes.slope(s.exprs[0], lane.name) not in (0, 1, None)]
        found = [
            (axis, [s for s in strided if sizes.slope(s.exprs[0], axis.name) == 1])
            for axis in self.axes[:-1]
            if self.estimate(axis.extent) >= 8
        ]
        best = max(found, key=lambda pair: len(pair[1]), default=None)
        return (best[0], best[1][:MAX_TILES]) if best and best[1] else None

    @property
    def schedule(self) -> str:
        complete = [fold for fold in self.folds if not fold.partials]
        if complete and len(complete) < len(self.folds):
            return "inner-outer"
        later = [fold.input for fold in complete] + [s.value for s in self.stores if not s.per_row]
        if any(scalar.stage for scalar in later):
            return "persistent"
        if self.folds:
            return "reduction"
        if self.lookups_in(*(store.offset for store in self.stores)):
            return "scatter"
        return "transpose" if self.transposed() else "pointwise"


def walk(roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """`roots` and what they need, in an order to compute them; not past `skip` or a fold."""
    seen = set(skip)
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        scalar, is_ready = pending.pop()
        if is_ready:
            yield scalar
        elif scalar not in seen:
            seen.add(scalar)
            pending.append((scalar, True))
            pending += ((need, False) for need in reversed(scalar.needs))
