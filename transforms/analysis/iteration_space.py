"""The iteration space, or nest of loops, that the results of one kernel share.

Each result visits its elements in the order of its own layout, from position 0 to `numel`.
Results with the same `numel` can share loops, whatever their shapes, if one nest refines them all:

    6x4      an axis ends at every 4th position       its *cuts* are 1, 4, 24
    2x12     an axis ends at every 12th position      its cuts are 1, 12, 24
    both     each cut divides the next                loops of 2, 3 and 4 serve both

An 8x3 result cannot join them, since its cut 3 does not divide 4. A reduction also sorts the loops
into *bands*: neighbouring loops that are all reduced, or all kept. A *row* is what it reduces to
one result.
"""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.dtypes import DType
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from ...dialects.sizes import Shape, Size
from . import layout
from .layout import Runs

Bands = tuple[tuple[Size, bool], ...]  # (extent, is it reduced?), slowest first

LONGEST_CHAIN = 512  # additions in a row, beyond which a column's f32 sum visibly drifts


class Refusal(Exception):
    """Why two pieces of work cannot share a kernel."""


class Split(NamedTuple):
    """A partial reduction. A *guest* adapts to any loops, and does not ask for its bands."""

    bands: Bands
    parts: Size
    may_be_guest: bool = False


class Product(NamedTuple):
    """What the matrix products of one kernel must agree on. A convolution is alone in its own."""

    op: str
    shape: Shape  # of the result, as matrices
    inner: Size = 0
    dtype: DType | None = None  # of the operands
    order: tuple[int | None, bool, bool] | None = None  # of additions: `chain`, `dot` and `partial`

    @staticmethod
    def of(node: ops.Bilinear) -> "Product":
        if not isinstance(node, ops.Contract):
            return Product(node.op, node.matrix)
        order = node.chain, node.dot, node.partial
        return Product(node.op, node.matrix, node.extents[1], node.lhs.dtype, order)

    @property
    def columns(self) -> Size:
        return self.shape[-1]


@dataclass(frozen=True)
class IterationSpace:
    """`rows` has the bands of the complete reductions, and `splits` are the partial ones.

    A fixed reduction allows no other cuts inside its reduced bands than its own, which are `fixed`.
    """

    numel: Size
    cuts: frozenset[Size]
    rows: Bands | None = None
    splits: frozenset[Split] = frozenset()
    packs_bits: bool = False
    product: Product | None = None
    fixed: frozenset[Size] | None = None
    direction: int = 0  # of its scans along the row: 1, or -1 from the end

    @staticmethod
    def of(graph: Graph, node: Node, shape: Shape | None = None) -> "IterationSpace":
        own_shape, order = layout.iteration(graph, node)
        shape = own_shape if shape is None else shape
        extents = [shape[axis] for axis in order]
        cuts = frozenset[Size](itertools.accumulate(reversed(extents), operator.mul, initial=1))
        space = IterationSpace(sizes.product(extents), cuts)
        if isinstance(node, ops.Bilinear):
            return replace(space, product=Product.of(node))
        if not isinstance(node, ops.Reduce | ops.Scan):
            return replace(space, packs_bits=isinstance(node, ops.PackBits))
        bands: list[tuple[Size, bool]] = []
        for axis in order:
            extent, is_reduced = shape[axis], axis in node.axes
            if extent == 1:
                continue
            if bands and bands[-1][1] == is_reduced:
                extent *= bands.pop()[0]
            bands.append((extent, is_reduced))
        if isinstance(node, ops.Scan):
            return replace(space, rows=tuple(bands), direction=-1 if node.reverse else 1)
        if node.partial:
            parts = node.output.shape[0]
            is_free = not node.fixed and len(node.outputs) == 1 and _has_slabs(graph, node.output)
            may_be_guest = is_free and suits_slabs(graph, tuple(bands), parts)
            space = replace(space, splits=frozenset([Split(tuple(bands), parts, may_be_guest)]))
        else:
            space = replace(space, rows=tuple(bands))
        return replace(space, fixed=space._reduced_cuts()) if node.fixed else space

    @property
    def split(self) -> Split | None:
        """The partial reduction that the loops are made for. Any other is a guest."""
        hosts = [split for split in self.splits if not split.may_be_guest]
        if hosts or len(self.splits) != 1:
            return hosts[0] if hosts else None
        (only,) = self.splits
        is_columns = [is_reduced for _, is_reduced in only.bands] == [True, False]
        return only if is_columns and self._is_inner_outer(only) and not self.direction else None

    def _reduced_cuts(self) -> frozenset[Size]:
        found = set[Size]()
        low: Size = 1
        for extent, is_reduced in reversed(self.split.bands if self.split else self.rows or ()):
            high = low * extent
            inside = (c for c in self.cuts if sizes.exact_div(c, low) and sizes.exact_div(high, c))
            found.update(inside if is_reduced else ())
            low = high
        return frozenset(found)

    @property
    def row_count(self) -> Size | None:
        return None if self.rows is None else sizes.product(n for n, r in self.rows if not r)

    @property
    def row_broadcast(self) -> Runs:
        """How the whole space reads a value that has one element for each row."""
        runs: list[tuple[Size, Size]] = []
        stride: Size = 1
        for extent, is_reduced in reversed(self.rows or ()):
            runs.append((extent, 0 if is_reduced else stride))
            stride *= 1 if is_reduced else extent
        return layout.coalesce(reversed(runs))

    def join(self, graph: Graph, other: "IterationSpace") -> "IterationSpace":
        """The space of both, in which one may run once for each row of the other."""
        if self.numel == other.numel:
            if self.rows is not None and other.rows is not None and self.rows != other.rows:
                raise Refusal("they reduce different axes")
            splits = self.splits | other.splits
            if sum(not split.may_be_guest for split in splits) > 1:
                raise Refusal("they split different axes")
            hosts = [graph.estimate(split.parts) for split in splits if not split.may_be_guest]
            if hosts and any(graph.estimate(split.parts) > hosts[0] for split in splits):
                raise Refusal("one of their sums would have too few parts to stay accurate")
            if self.product and other.product and self.product != other.product:
                raise Refusal("their products have different shapes or types")
            rows = other.rows if self.rows is None else self.rows
            packs_bits = self.packs_bits or other.packs_bits
            cuts, product = self.cuts | other.cuts, self.product or other.product
            joined = IterationSpace(self.numel, cuts, rows, splits, packs_bits, product)
            joined = replace(joined, fixed=other.fixed if self.fixed is None else self.fixed)
            joined = replace(joined, direction=self.direction or other.direction)
            joined._check_scan(other.direction)
            joined._check_fixed(other.fixed)
            if joined.split and not joined._is_inner_outer(joined.split):
                raise Refusal("they reduce different axes")
            joined._check_product()
        elif other.numel == self.row_count and other._is_plain:
            joined = replace(self, cuts=self.cuts | {self._across_rows(c) for c in other.cuts})
        elif self.numel == other.row_count and self._is_plain:
            return other.join(graph, self)
        else:
            raise Refusal("they have different numbers of elements")
        *outer, innermost = joined.extents(graph) or [1]
        is_flat = not outer and joined.rows is None and not joined.splits
        if joined.packs_bits and not is_flat and sizes.exact_div(innermost, 8) is None:
            raise Refusal("the innermost loop would not write whole bytes of a packed mask")
        return joined

    @property
    def _is_plain(self) -> bool:
        return self.rows is None and not (self.splits or self.packs_bits or self.product)

    def _check_scan(self, other: int) -> None:
        if not self.direction:
            return
        if other == -self.direction:
            raise Refusal("their scans run in opposite directions")
        is_mixed = self.product or self.packs_bits or self.fixed is not None or self.split
        if is_mixed or len(self._reduced_cuts()) > 2:
            raise Refusal("a scan needs one plain loop along its axis")

    def _check_fixed(self, other: frozenset[Size] | None) -> None:
        if self.fixed is None:
            return
        is_mixed = self.product or self.packs_bits or len(self.splits) + (self.rows is not None) > 1
        if is_mixed or other not in (None, self.fixed) or self._reduced_cuts() != self.fixed:
            raise Refusal("a sum that is recomputed would add in another order")

    def _is_inner_outer(self, split: Split) -> bool:
        """Column sums can share a sweep with row sums only if they keep exactly the row."""
        if self.rows is None:
            return True
        is_plain_row = [is_reduced for _, is_reduced in self.rows] == [False, True]
        return is_plain_row and split.bands[-1] == (self.rows[-1][0], False)

    def _check_product(self) -> None:
        """An epilogue can reduce the rows of the result, and the columns of a single matrix."""
        if self.product is None:
            return
        *batch, rows, columns = self.product.shape
        if self.splits - {self.split}:
            raise Refusal("it reduces other axes than the rows of the product's one matrix")
        if self.product.op != ops.Contract.op and self.rows is not None:
            raise Refusal("a convolution's epilogue sees only some columns of a row")
        if self.product.op == ops.Correlate.op and self.split:
            raise Refusal("the epilogue of a filter's gradient does not reduce")
        bands = ((sizes.product(batch) * rows, False), (columns, True))
        if self.rows is not None and (
            columns == 1 or self.rows != tuple(b for b in bands if b[0] != 1)
        ):
            raise Refusal("it reduces other axes than the product's last")
        if self.split and self.split.bands != ((rows, True), (columns, False)):
            raise Refusal("it reduces other axes than the rows of the product's one matrix")
        if self.packs_bits and sizes.exact_div(columns, 8) is None:
            raise Refusal("the innermost loop would not write whole bytes of a packed mask")

    def _across_rows(self, cut: Size) -> Size:
        """Where a cut among the rows falls among all elements."""
        inside: Size = 1
        for extent, is_reduced in reversed(self.rows or ()):
            if not is_reduced:
                if sizes.exact_div(extent, cut) is not None:
                    break
                if (rest := sizes.exact_div(cut, extent)) is None:
                    raise Refusal("no loop nest has both their shapes")
                cut = rest
            inside *= extent
        return cut * inside

    def extents(self, graph: Graph) -> list[Size]:
        """The extents of the loops, slowest first."""
        if self.numel == 0:
            return [n for n, _ in self.rows or ((0, False),)]
        cuts = sorted(self.cuts | {1}, key=lambda n: (_degree(n), graph.estimate(n), str(n)))
        extents = [sizes.exact_div(b, a) for a, b in itertools.pairwise(cuts)]
        if None in extents:
            raise Refusal("no loop nest has both their shapes")
        return [extent for extent in reversed(extents) if extent is not None]


def suits_slabs(graph: Graph, bands: Bands, parts: Size) -> bool:
    """Whether a CPU can give each part a copy of the result, and a range of the slowest axes.

    The copies must be small, there must be enough to share out, and no cell may take so many
    additions in a row that its sum drifts.
    """
    machine = graph.target.machine
    if not (isinstance(machine, Cpu) and bands and bands[0][1]):
        return False
    length, count = graph.estimate(sizes.product(n for n, r in bands if r)), graph.estimate(parts)
    chain = length // max(min(count, graph.estimate(bands[0][0])), 1)
    if bands[-1][1]:  # some of them are in lanes
        chain //= max(min(graph.estimate(bands[-1][0]), machine.lanes), 1)
    return machine.fewest_slabs <= count <= length // machine.slab_share and chain <= LONGEST_CHAIN


def _has_slabs(graph: Graph, partial: Value) -> bool:
    return (
        layout.is_dense(graph, partial) and partial.strides[0] * partial.shape[0] == partial.numel
    )


def _degree(size: Size) -> int:
    return max(map(len, sizes.terms(size)), default=0)
