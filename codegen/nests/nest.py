"""The target-neutral description of a loop nest: its axes, and what happens at each point.

A LayerNorm over 4096x768 has a *parallel* axis v0 and a *row* axis v1. It reduces `load(x, v0*768
+ v1)` to a mean, reduces again to a variance, and stores. Each of the three is one *sweep*: a loop
over the row. Its backward also sums over v0, which makes v0 a *split* axis: it is cut into
`parts`, and each part accumulates columns of its own.

The nest of a matrix product is its epilogue, whose last two axes are m and n. Each operand of the
product is a *factor*: a small nest of its own, whose last two are m and k, or n and k.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ...dialects import dtypes, sizes
from ...dialects.dtypes import DType
from ...dialects.ops.convolutions import Window
from ...dialects.sizes import Size

PART = "part"  # the index by which the offset of a partial result names its part
ROW, COLUMN, INNER = "m", "n", "k"  # the axes of a product
INNER_PART = "p"  # the first axis of a partial one
CHANNEL = "channel"
POSITIONS = "batch", "depth", "height", "width"  # of an image, whose last axis is the channel
FILTER_AXES = "group", "column", CHANNEL, "tap"

Role = Literal["parallel", "row", "split"]
ScalarKind = Literal[
    "constant", "index", "within", "checked", "load", "bit",
    "elementwise", "cast", "bitcast", "random", "philox", "reduced", "scan", "product",
]  # fmt: skip
# A vector of these must start at a multiple of its width.
ALIGNED_KINDS = ("within", "bit", "random", "philox")


@dataclass(frozen=True)
class Axis:
    """A scatter has one part, and its split axes are those along which writes may collide."""

    name: str
    extent: Size
    role: Role

    def __str__(self) -> str:
        return f"{self.name}: {self.role} {self.extent}"


@dataclass(eq=False)
class Buffer:
    name: str  # in0, in1, ... in the order of their first use, and then out0, out1, ...
    dtype: DType
    span: Size  # elements from its first to its last
    is_in_place: bool = False  # it is also the memory of an operand

    @property
    def is_result(self) -> bool:
        return self.name.startswith("out")


@dataclass(eq=False)
class Scalar:
    """One value at one point of the nest. Equal ones are one object.

    constant            `data`
    index               the integer exprs[0]
    within              whether 0 <= exprs[0] < exprs[1]
    checked             args[0] as an index; an error, and 0, unless it is below exprs[0]
    load                element exprs[0] of the buffer `data`
    bit                 bit exprs[0] of the bytes in the buffer `data`
    elementwise         the function `data` of `args`
    cast, bitcast       of args[0]
    random              stream exprs[1] of the seed args[0], at position exprs[0]
    philox              the word at position exprs[0], by the state `args` of `melt.philox`
    reduced             result data[1] of the reduction data[0]
    scan                the sum or product, as `data` says, of args[0] so far along the row
    product             this point's element of the nest's product number `data`

    Where `guard` is false the value is not used: a load must not touch memory, nor may anything
    report an error. Expressions name axes, size symbols, and the `lookups` of the nest.
    """

    kind: ScalarKind
    dtype: DType
    args: tuple["Scalar", ...] = ()
    exprs: tuple[Size, ...] = ()
    data: Any = None
    guard: "Scalar | None" = None
    cost: int = 1
    needs: tuple["Scalar", ...] = ()  # arguments, guard and lookups
    axes: frozenset[str] = frozenset()  # those that it varies along
    stage: int = 0  # the first sweep that can compute it
    name: str = ""  # in a schedule


@dataclass(eq=False)
class Store:
    """`combine` is "set", "bit" for a packed mask, or the function by which a scatter updates.

    The offset of a bit counts bits, and every 8 neighbours along the last axis share a byte.
    """

    buffer: Buffer
    offset: Size
    value: Scalar
    per_row: bool = False
    combine: str = "set"
    name: str = ""  # in a schedule

    @property
    def is_update(self) -> bool:
        return self.combine not in ("set", "bit")


@dataclass(eq=False)
class Reduction:
    """A reduction over the row axes or, if it has `partials` to write, over the split axes."""

    kind: str
    input: Scalar
    partials: list[tuple[Buffer, Size]] = field(default_factory=list)
    is_fixed: bool = False
    may_be_guest: bool = False  # it is partial, and could do without split axes


@dataclass(frozen=True)
class Products:
    """The matrix products of one nest, with the attributes of `melt.contract` that they share.

    A factor has one store, of its element, which is named lhs0, rhs0, lhs1, ... and goes nowhere.
    """

    pairs: tuple[tuple[int, int], ...]  # for each product, the positions of its two factors
    factors: tuple["Nest", ...]
    chain: int
    is_dot: bool
    parts: int  # of the inner axis

    @property
    def inner(self) -> Size:
        return self.factors[0].axes[-1].extent

    @property
    def dtype(self) -> DType:
        return self.factors[0].stores[0].value.dtype


@dataclass(frozen=True)
class Sum:
    """One of attention's weighted sums. A result is a nest over m and k, with only a store."""

    axis: str  # "keys" or "queries"
    weights: Scalar
    rows: "Nest"  # a factor, as the rhs of a product
    result: "Nest | None"  # None if nothing needs it


@dataclass(frozen=True)
class Attention:
    """What `melt.attention` has besides its block, which is the nest: m is a query, and n a key."""

    scores: tuple[tuple["Nest", "Nest"], ...]  # the factors of each
    sums: tuple[Sum, ...]
    mask: Scalar
    logits: Scalar | None  # with a softmax, whose peak and total are the `statistics`
    statistics: tuple["Nest | None", ...]
    has_zeros: bool

    @property
    def factors(self) -> tuple["Nest", ...]:
        return (*(x for pair in self.scores for x in pair), *(each.rows for each in self.sums))

    @property
    def results(self) -> list["Nest"]:
        return [x for x in (*(each.result for each in self.sums), *self.statistics) if x]

    @property
    def total(self) -> DType:
        return self.scores[0][0].stores[0].value.dtype.computed_in


@dataclass(frozen=True)
class Convolution:
    """What `melt.convolve` or `melt.correlate` says. Columns and channels are those of one group.

    A depthwise one counts as a single group. Its image has a further axis, for the columns, since
    each of them has channels of its own.
    """

    factors: tuple["Nest", "Nest"]  # the image, and the filter or the gradient
    windows: tuple[Window, ...]
    groups: int
    columns: int
    channels: int
    is_depthwise: bool
    winograd: int
    chain: int | None  # None for the gradient of a filter
    parts: int
    transformed: "Nest | None" = None  # the filter's planes, over plane, channel and column

    @property
    def is_gradient(self) -> bool:
        return self.chain is None

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @property
    def total(self) -> DType:
        return self.factors[0].stores[0].value.dtype.computed_in


@dataclass
class Nest:
    """Axes are slowest first; most accesses are contiguous along the last.

    Equal fusions share one nest, so nothing changes it once it is built.
    """

    axes: list[Axis]
    buffers: list[Buffer]
    stores: list[Store]
    reductions: list[Reduction]
    lookups: dict[str, Scalar]
    parts: Size = 1
    hints: dict[str, int] = field(default_factory=dict)
    extremes: list[Size] = field(default_factory=list)  # no index is much larger than these
    index: DType = dtypes.I64  # as its schedule says
    products: Products | None = None
    attention: Attention | None = None
    convolution: Convolution | None = None
    guests: dict[Reduction, Size] = field(default_factory=dict)  # and their parts: see `cpu.guests`

    @property
    def factors(self) -> tuple["Nest", ...]:
        """The operands that it multiplies in tiles, if any."""
        owner = self.products or self.attention or self.convolution
        return owner.factors if owner else ()

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.hints)

    def having(self, role: Role) -> list[Axis]:
        return [axis for axis in self.axes if axis.role == role]

    def volume(self, role: Role | None = None) -> Size:
        return sizes.product(axis.extent for axis in self.axes if role in (None, axis.role))

    @property
    def packs_bits(self) -> bool:
        return any(store.combine == "bit" for store in self.stores)

    @property
    def is_fixed(self) -> bool:
        """Whether only the extents of its reduced axes may decide the order of additions."""
        return any(reduction.is_fixed for reduction in self.reductions)

    def keeps(self, axis: Axis) -> bool:
        """Whether the axis must be neither merged with another nor divided."""
        return (self.is_fixed and axis.role != "parallel") or (
            axis.role == "row" and bool(self.scans)
        )

    @cached_property
    def scans(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars() if scalar.kind == "scan"]

    @property
    def reduced_axes(self) -> list[Axis]:
        return self.having("row") or self.having("split")

    @property
    def is_along_rows(self) -> bool:
        """Whether the last axis is reduced. If not, reductions run down the columns."""
        return self.axes[-1].role != "parallel"

    @property
    def is_inner_outer(self) -> bool:
        return bool(self.having("row") and self.having("split"))

    def is_looked_up_along(self, offset: Size, axis: str) -> bool:
        """Whether it has an entry of an index tensor that changes along that axis."""
        return any(axis in lookup.axes for lookup in self.lookups_in(offset))

    def lookups_in(self, *exprs: Size) -> list[Scalar]:
        return [self.lookups[name] for name in sorted(sizes.symbols(*exprs) & self.lookups.keys())]

    def needs(self, store: Store) -> list[Scalar]:
        return [store.value, *self.lookups_in(store.offset)]

    def scalars(self) -> list[Scalar]:
        """All of them, each after those that it needs."""
        roots = [reduction.input for reduction in self.reductions]
        return list(walk([*roots, *(s for store in self.stores for s in self.needs(store))]))

    def expressions(self) -> Iterator[Size]:
        for scalar in self.scalars():
            yield from scalar.exprs
        yield from (store.offset for store in self.stores)
        yield from (offset for reduction in self.reductions for _, offset in reduction.partials)

    @property
    def symbols(self) -> list[str]:
        """The sizes that the kernel is given."""
        used = sizes.symbols(self.parts, *self.expressions(), *(a.extent for a in self.axes))
        used |= sizes.symbols(*self.guests.values(), *(buffer.span for buffer in self.buffers))
        inner = (*self.factors, *(self.attention.results if self.attention else ()))
        used = used.union(*(nest.symbols for nest in inner))
        return sorted(used - {PART, *self.lookups, *(axis.name for axis in self.axes)})

    @cached_property
    def named_scalars(self) -> dict[str, Scalar]:
        return {scalar.name: scalar for scalar in self.scalars()}

    @cached_property
    def kind(self) -> str:
        """What sort of work it is, whatever the machine."""
        if self.factors:
            return "product" if self.products else "attention" if self.attention else "convolution"
        if self.scans:
            return "scan"
        complete = [reduction for reduction in self.reductions if not reduction.partials]
        if complete and len(complete) < len(self.reductions):
            return "inner-outer"
        later = [r.input for r in complete] + [s.value for s in self.stores if not s.per_row]
        if any(scalar.stage for scalar in later):
            return "persistent"
        if self.reductions:
            return "reduction"
        if self.lookups_in(*(store.offset for store in self.stores)):
            return "scatter"
        return "pointwise"


def walk(roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """`roots` and what they need, in an order to compute them; not past `skip` or a reduction."""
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
