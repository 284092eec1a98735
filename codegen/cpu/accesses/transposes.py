"""Transposes squares in registers, and strips of a matrix by a routine made of those."""

from typing import NamedTuple

from ....dialects import dtypes
from ....dialects.dtypes import I64, U8
from ....dialects.machines import Cpu
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, on_stack
from ..functions import Functions
from ..vector_loops import tail_mask

RAW = {1: dtypes.U8, 2: dtypes.I16, 4: dtypes.I32, 8: dtypes.I64}  # by their bytes
_SEGMENT_BYTES = 16  # x86 shuffles cheaply within these, and among whole ones


def transpose(rows: list[Lanes]) -> list[Lanes]:
    """Of a square: first each small one within the segments, and then the segments."""
    count = len(rows)
    small = min(count, _SEGMENT_BYTES // rows[0].dtype.bytes)
    bands = [_interleaved(rows[i : i + small], 1) for i in range(0, count, small)]
    columns = [_interleaved([band[i] for band in bands], small) for i in range(small)]
    return [columns[i % small][i // small] for i in range(count)]


def _interleaved(rows: list[Lanes], piece: int) -> list[Lanes]:
    """Interleaving row i with row i + n/2, log2(n) times over, transposes squares of n pieces."""
    count, half, width = len(rows), len(rows) // 2, rows[0].width
    low = [
        first + place // 2 * piece + place % 2 * width + i
        for first in range(0, width, count * piece)
        for place in range(count)
        for i in range(piece)
    ]
    for _ in range(count.bit_length() - 1):
        rows = [
            a.emit.shuffle(a, b, mask)
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for mask in (low, [lane + half * piece for lane in low])
        ]
    return rows


class Rows(NamedTuple):
    """At most as many rows as a vector has lanes."""

    start: Pointer
    stride: Lanes  # in bytes
    height: Lanes
    length: Lanes  # in words
    is_prefetched: bool = False  # the rows after these are asked for meanwhile


def transpose_rows(
    functions: Functions, rows: Rows, target: Pointer, stride: Lanes, word_bytes: int
) -> None:
    """Write each column as one vector, `stride` bytes after the last, up to a whole square."""
    word = RAW[word_bytes]
    lanes, machine = functions.target.vector_bits // word.bits, functions.target.machine
    has_masks = isinstance(machine, Cpu) and machine.has_masked_loads

    def build(pointers: list[Pointer], integers: list[Lanes]) -> None:
        (source, target), (across, count, length, stride) = pointers, integers
        emit = source.emit
        edge = None if has_masks else on_stack(emit, word, lanes * lanes)

        def square(first: Lanes, _: list[Lanes]) -> None:
            first = control.opaque(first)
            place, mask = source.view(word).at(first).view(U8), tail_mask(first, length, lanes)
            steps = [emit.select(count > row, across, 0) for row in range(1, lanes + 1)]
            if edge is not None:
                is_edge = (count < lanes) | (first + lanes > length)
                with control.when(is_edge):
                    _copy_square(place, across, count, mask, edge)
                place = edge.view(U8).only_if(is_edge, place)
                steps = [emit.select(is_edge, lanes * word_bytes, across)] * lanes
            vectors = []
            for step in steps:
                vectors.append(place.view(word).read(lanes, mask if has_masks else None))
                if rows.is_prefetched:
                    place.at(across * lanes).prefetch(2)
                place = place.at(step)
            place = target.at(first * stride)
            for vector in transpose(vectors):
                place.view(word).write(vector)
                place = place.at(stride)

        control.loop(emit, I64, (0, length, lanes), square)

    integers = [rows.stride, rows.height, rows.length, stride]
    functions.call_routine(
        f"transpose.{word}", rows.is_prefetched, build, [rows.start, target], integers
    )


def _copy_square(start: Pointer, stride: Lanes, count: Lanes, mask: Lanes, target: Pointer) -> None:
    """Without masked loads, one that branches for each lane is built only here."""
    emit, lanes = start.emit, mask.width

    def copy(row: Lanes, _: list[Lanes]) -> None:
        place = start.at(emit.imin(row, count - 1) * stride).view(target.dtype)
        target.at(row * lanes).write(place.read(lanes, mask))

    control.loop(emit, I64, (0, lanes, 1), copy)
