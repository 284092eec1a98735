"""The matrix products of Winograd's method, one for each element of a transformed tile."""

from typing import NamedTuple

from ....dialects.dtypes import I64
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ..functions import Functions, varying
from ..products import strided
from ..products.panels import Later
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


def multiply(
    functions: Functions,
    layout: Workspace,
    memory: Pointer,
    given: Products,
    panel: tuple[Pointer, Lanes] | None = None,
) -> None:
    """Call the module's routine. `memory` is the thread's workspace.

    A `panel` is where a transform lies that was made ahead, and its offset in a row of the sums.
    """
    lookahead = layout.schedule.lookahead if panel else 0
    arithmetic, (height, width), ahead = (
        layout.arithmetic,
        layout.schedule.tile,
        layout.schedule.steps_ahead,
    )
    word, lanes, count = arithmetic.word, arithmetic.lanes, (layout.own.winograd + 2) ** 2
    variants = edge_widths(width // lanes, layout.own.columns, lanes)

    def build(starts: list[Pointer], integers: list[Lanes]) -> None:
        *plane_bytes, row, right_row, rows, steps, across, step, chain, vectors, is_first = integers
        emit, zero = row.emit, row.emit.constant(0, I64)

        def strips(left: Pointer, right: Pointer, sums: Pointer, tile: Tile) -> None:
            columns = Strided(
                right, lanes * word.bytes, right_row, tile.columns * lanes, word, ahead
            )
            rate = emit.ceildiv(right_row, emit.imax(emit.ceildiv(rows, height), 1))
            later = Later(right.at(plane_bytes[1]), rate, lookahead) if lookahead else None

            def strip(own: Span) -> None:
                lines = Strided(left.at(own[0] * across), across, step, own[1] - own[0], word)
                target = Sums(sums.at(own[0] * row), row, is_first.ne(0))
                part = later and later.of_strip(emit.udiv(own[0], height), steps)
                strided.multiply(functions, tile, [lines, columns], [steps, chain], target, part)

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
    strides, right_row = [each.plane for each in planes], layout.row
    if panel and layout.panels:
        right_row = layout.panels.width * word.bytes
        pointers[1:], strides[1] = (
            (panel[0], pointers[2].at(panel[1])),
            layout.own.channels * right_row,
        )
    integers = varying(memory.emit, [*strides, layout.row, right_row, *given])
    stem = f"planes{count}.{arithmetic.name}.{height}x{width}"
    functions.call_routine(stem, (*variants, ahead, lookahead), build, pointers, integers)
