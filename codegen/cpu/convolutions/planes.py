"""The matrix products of Winograd's method, one for each element of a transformed tile."""

from typing import NamedTuple

from ....dialects.dtypes import I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ..functions import Functions, varying
from ..products import strided
from ..products.register_tiles import Sums, Tile, edge_widths
from ..products.strided import Strided
from ..products.strips import in_pieces
from ..vector_loops import Span
from .workspace import Workspace


class Products(NamedTuple):
    rows: Lanes
    steps: Lanes
    row_bytes: Lanes | int  # in a left operand ...
    step_bytes: Lanes | int  # ... likewise
    chain: Lanes | int
    vectors: Lanes
    is_first: Lanes


def multiply(functions: Functions, layout: Workspace, memory: Pointer, given: Products) -> None:
    """Call the module's routine. `memory` is the thread's workspace."""
    arithmetic, (height, width), ahead = (
        layout.arithmetic,
        layout.schedule.tile,
        layout.schedule.steps_ahead,
    )
    word, lanes, count = arithmetic.word, arithmetic.lanes, (layout.own.winograd + 2) ** 2
    variants = edge_widths(width // lanes, layout.own.columns, lanes)

    def build(starts: list[Pointer], integers: list[Lanes]) -> None:
        *plane_bytes, row, rows, steps, across, step, chain, vectors, is_first = integers
        emit, zero = row.emit, row.emit.constant(0, I64)

        def strips(left: Pointer, right: Pointer, sums: Pointer, tile: Tile) -> None:
            columns = Strided(right, lanes * word.bytes, row, tile.columns * lanes, word, ahead)

            def strip(own: Span) -> None:
                lines = Strided(left.at(own[0] * across), across, step, own[1] - own[0], word)
                target = Sums(sums.at(own[0] * row), row, is_first.ne(0))
                strided.multiply(functions, tile, [lines, columns], [steps, chain], target)

            in_pieces((zero, rows), height, strip)

        def plane(number: Lanes, _: list[Lanes]) -> None:
            left, right, sums = (x.at(number * n) for x, n in zip(starts, plane_bytes, strict=True))

            def column(span: Span) -> None:
                offset = span[0] * (lanes * word.bytes)
                for variant in variants:
                    tile = Tile(arithmetic, height, variant)
                    with control.when((span[1] - span[0]).eq(variant)):
                        strips(left, right.at(offset), sums.at(offset), tile)

            in_pieces((zero, vectors), width // lanes, column)

        control.loop(emit, I64, (0, count, 1), plane)

    planes = layout.left_planes, layout.right_planes, layout.sum_planes
    pointers = [memory.at(each.start) for each in planes]
    integers = varying(memory.emit, [*(each.plane for each in planes), layout.row, *given])
    stem = f"planes{count}.{arithmetic.name}.{height}x{width}"
    functions.call_routine(stem, (*variants, ahead), build, pointers, integers)
