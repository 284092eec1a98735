"""The fields of a product's schedule, and the values that they may have."""

from dataclasses import dataclass
from typing import Annotated

from ....dialects import sizes
from ....dialects.schema import integer, one_of
from ....dialects.sizes import Size
from ...nests.nest import COLUMN, INNER_PART, ROW, Buffer, Nest, Products
from ...schedules.fields import Flag, inside, require, require_among, require_length
from ..schedule import Vectorised
from .arithmetic import Arithmetic
from .factors import is_lhs, panel_width, placements

Side = Annotated[int, integer(1, 1 << 16)]
PLACEMENTS = ("direct", "rows", "panels", "transposed", "inline")


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How a factor reaches the tiles.

    direct      it is read where it lies
    rows        it is computed along the inner axis, and packed so
    panels      it is computed across the inner axis, and packed in the order of a tile's steps
    transposed  it is computed as for rows, and then transposed into panels
    inline      a tile computes it in registers
    """

    placement: Annotated[str, one_of(PLACEMENTS)]  # how the factor reaches the tiles
    ahead: Annotated[int, integer(0, 64)] = 0  # if not 0, it is prefetched; so many lines if packed

    @property
    def is_packed(self) -> bool:
        return self.placement not in ("direct", "inline")


@dataclass(frozen=True, kw_only=True)
class Blocked(Vectorised):
    """Matrix products, as `products` builds them. The common fields are for the epilogue."""

    swapped: Flag = False  # `rhs` is the left operand, so the sums are transposed for the epilogue
    tile: tuple[Annotated[int, integer(1, 512)], ...]  # the rows and columns that registers hold
    steps_ahead: Annotated[int, integer(0, 64)] = 0  # by which a tile prefetches its panels
    depth: Side  # the inner axis of a block, in whole chains
    columns: Side  # of a block, at most
    rows: Side  # at most so many have unfinished sums, if the inner axis takes several blocks
    stolen_rows: Side  # the fewest that a thread takes at a time, if it does not
    packed_rows: Side  # of the left operand, that are packed at a time
    lookahead: Annotated[int, integer(0, 8)] = 0  # lines of the next block's panels, in each step
    packing: tuple[Packing, ...]  # for each factor: lhs0, rhs0, and then those of further products
    prefetch_results: tuple[str, ...] = ()  # buffers of the epilogue that are asked for meanwhile

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        products = nest.products
        assert products is not None
        ordered = [*(axis.name for axis in products.factors[0].axes[:-2]), ROW, COLUMN]
        if INNER_PART in (axis.name for axis in nest.axes):
            ordered.insert(0, INNER_PART)
        is_ordered = [axis.name for axis in nest.axes] == ordered
        require(is_ordered, "loops", self.loops, "a product's loops keep their order")
        require_length("tile", self.tile, 2, "side")
        require_length("packing", self.packing, len(products.factors), "factor")
        require(
            self.depth % products.chain == 0, "depth", self.depth, f"a chain has {products.chain}"
        )
        require(not (self.swapped and nest.reductions), "swapped", True, "the epilogue reduces")
        require(not (self.swapped and products.is_dot), "swapped", True, "a dot tile has no sides")
        require_among("prefetch_results", self.prefetch_results, contiguous_buffers(nest))

    def verify_packing(self, products: Products, arithmetic: Arithmetic) -> None:
        for number, (factor, own) in enumerate(zip(products.factors, self.packing, strict=True)):
            with inside(f"packing[{number}]"):
                is_left = is_lhs(factor) != self.swapped
                allowed = placements(factor, is_left, products.is_dot, arithmetic)
                require_among("placement", own.placement, allowed)
            is_vectors = own.placement == "direct" and not (is_left or products.is_dot)
            if is_vectors and (width := panel_width(factor, arithmetic)):
                problem = f"must divide the panels of {width} columns"
                require(width % self.tile[1] == 0, "tile", self.tile, problem)


def contiguous_buffers(nest: Nest) -> dict[str, tuple[Buffer, Size]]:
    """By name, what the epilogue reads or writes along its rows, with the offset of each."""
    column = nest.axes[-1]
    loads = ((s.data, s.exprs[0]) for s in nest.scalars() if s.kind == "load" and not s.needs)
    stores = ((s.buffer, s.offset) for s in nest.stores if s.combine == "set")
    return {
        buffer.name: (buffer, offset)
        for buffer, offset in (*loads, *stores)
        if sizes.slope(offset, column.name) == 1
    }
