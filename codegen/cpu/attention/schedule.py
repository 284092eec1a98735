"""The fields of attention's schedule, the values that they may have, and how they are chosen."""

import math
from dataclasses import dataclass
from typing import Annotated

from ....dialects import sizes
from ....dialects.machines import Cpu
from ....dialects.schema import integer
from ...nests.nest import Attention, Nest
from ...schedules import NestSchedule, common
from ...schedules.fields import inside, require, require_among, require_length
from ..products.arithmetic import Arithmetic
from ..products.factors import is_along_inner, is_lhs, placements, strides_of
from ..products.schedule import Packing

Side = Annotated[int, integer(1, 4096)]
_MOST_ROWS = 8  # of a tile, as for a product


@dataclass(frozen=True, kw_only=True)
class Attending(NestSchedule):
    """Attention, as `attention` builds it."""

    queries: Side  # in a block
    keys: Side  # in a block; the bits of the forward depend on it
    item_queries: Side  # at most so many share the packing of keys, in the forward
    score_tile: tuple[Side, ...]  # rows and columns; masks skip keys by so many columns
    sum_tile: tuple[Side, ...]  # likewise, for the weighted sums
    packing: tuple[Packing, ...]  # for the two operands of each score, and the rows of each sum
    prefetch_level: Annotated[int, integer(1, 2)] = 2  # the cache that prefetches fill

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        assert nest.attention is not None
        is_ordered = [axis.name for axis in nest.axes[:-2]] == sorted_batch(nest.attention)
        require(is_ordered, "loops", self.loops, "the loops of attention keep their order")
        require_length("score_tile", self.score_tile, 2, "side")
        require_length("sum_tile", self.sum_tile, 2, "side")
        require_length("packing", self.packing, len(nest.attention.factors), "factor")

    def verify_blocks(self, attention: Attention, arithmetic: Arithmetic) -> None:
        lanes = arithmetic.lanes
        for name in ("score_tile", "sum_tile"):
            rows, columns = tile = getattr(self, name)
            require(columns % lanes == 0, name, tile, f"a vector has {lanes} columns")
            require(rows * columns <= 64 * lanes, name, tile, "that is over 64 sums")
        divides = self.score_tile[1] % self.sum_tile[0] == 0
        require(divides, "sum_tile", self.sum_tile, "its rows must divide the scores' columns")
        for name, unit in (
            ("queries", math.lcm(self.score_tile[0], self.sum_tile[0], lanes)),
            ("keys", self.score_tile[1]),
            ("item_queries", self.queries),
        ):
            side = getattr(self, name)
            require(side % unit == 0, name, side, f"must be a multiple of {unit}")
        for number, (factor, own) in enumerate(zip(attention.factors, self.packing, strict=True)):
            with inside(f"packing[{number}]"):
                allowed = _placements(attention, factor, arithmetic)
                require_among("placement", own.placement, allowed)
        for number, (lhs, _) in enumerate(attention.scores):
            both, strides = self.packing[2 * number : 2 * number + 2], strides_of(lhs)
            is_dot = all(own.placement == "direct" for own in both)
            with inside(f"packing[{2 * number}]"):
                is_along = not is_dot or (strides is not None and strides.along == 1)
                require(is_along, "placement", "direct", "dot tiles need contiguous queries")


def sorted_batch(attention: Attention) -> list[str]:
    return [axis.name for axis in attention.factors[0].axes[:-2]]


def arithmetic_of(attention: Attention, machine: Cpu) -> Arithmetic:
    """16-bit operands are widened as they are packed, since the weights are f32."""
    return Arithmetic.of(attention.total, machine)


def _placements(attention: Attention, factor: Nest, arithmetic: Arithmetic) -> list[str]:
    """Keys that are read where they lie are for dot tiles."""
    if is_lhs(factor):
        return [x for x in placements(factor, True, False, arithmetic) if x != "panels"]
    is_keys, strides = any(factor is rhs for _, rhs in attention.scores), strides_of(factor)
    is_direct = strides and (strides.along if is_keys else strides.across) == 1
    is_forward = attention.logits is not None
    return [*(["direct"] if is_direct and is_forward else []), "panels", "transposed"]


def choose(nest: Nest, machine: Cpu) -> Attending:
    attention = nest.attention
    assert attention is not None
    arithmetic = arithmetic_of(attention, machine)
    lanes, (rows, columns) = arithmetic.lanes, (axis.extent for axis in nest.axes[-2:])
    # A few queries would not repay packing the keys and the values.
    are_few = isinstance(rows, int) and rows <= machine.most_dot_queries
    tallest = 1 << (nest.estimate(rows) - 1).bit_length() if are_few else _MOST_ROWS

    def most_rows(vectors: int, dividing: int) -> int:
        fitting = (n for n in range(1, tallest + 1) if dividing % n == 0)
        return max(
            n for n in fitting if arithmetic.registers(n, vectors) <= machine.vector_registers
        )

    score_tile = most_rows(3, 8), 3 * lanes
    size = max((nest.estimate(each.rows.axes[-2].extent) for each in attention.sums), default=1)
    wanted = -(-size // lanes)

    def time(vectors: int) -> float:
        """For each row, in multiply-adds. A load counts a little even where it is hidden."""
        rows, (whole, rest) = most_rows(vectors, score_tile[1]), divmod(wanted, vectors)
        steps = [vectors] * whole + ([rest] if rest else [])
        return sum(max(rows * n, machine.core.fma_chains) + (rows + n) / 4 for n in steps) / rows

    vectors = min(range(1, min(wanted, 4) + 1), key=time)
    sum_tile = most_rows(vectors, score_tile[1]), vectors * lanes

    def side(most: int, unit: int, extent: sizes.Size) -> int:
        """Blocks of nearly one size."""
        units = max(most // unit, 1)
        if isinstance(extent, int):
            count = -(-extent // unit)
            units = -(-count // -(-count // units))
        return units * unit

    def packing(factor: Nest) -> Packing:
        is_along, ahead = is_along_inner(factor), machine.lines_ahead
        may_be_direct = "direct" in _placements(attention, factor, arithmetic)
        if not is_lhs(factor):
            if are_few and may_be_direct:
                return Packing(placement="direct", ahead=ahead)
            return Packing(placement="transposed" if is_along else "panels", ahead=ahead)
        strides = strides_of(factor)
        is_direct = may_be_direct and strides is not None and strides.along == 1
        return Packing(placement="direct") if is_direct else Packing(placement="rows", ahead=ahead)

    block = machine.attention_block
    queries = side(block[0], math.lcm(score_tile[0], sum_tile[0], lanes), rows)
    return Attending(
        **common(nest),
        queries=queries,
        keys=side(block[1], score_tile[1], columns),
        item_queries=side(machine.attention_item_queries, queries, rows),
        score_tile=score_tile,
        sum_tile=sum_tile,
        packing=tuple(map(packing, attention.factors)),
        prefetch_level=machine.prefetch_level,
    )
