"""Rows of a matrix in shared memory, from which warps read fragments.

`ldmatrix` reads 16 bytes from each of 8 rows at once, and those must lie in different banks. So a
tile is *swizzled*: the number of each vector in its row is XORed with some bits of the row's.
"""

import math

from ....dialects import sizes
from ....dialects.dtypes import I16, I32
from ...emitter import control
from ...emitter.casts import cast
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, exact
from .. import tensor_cores
from ..block import Block
from ..memory import GpuMemory
from ..tensor_cores import PIECE
from .matrices import Matrix


class Tile:
    """It has `stages` times room for `rows` rows, one after another. Its indices have 32 bits."""

    def __init__(self, scope: Scope, block: Block, matrix: Matrix, rows: int, stages: int) -> None:
        self.emit, self.block, self.matrix, self.rows = scope.emit, block, matrix, rows
        assert isinstance(scope.memory, GpuMemory)
        self.memory = scope.memory
        self.scope = Scope(scope.emit, matrix.nest, scope.memory, scope.indices)
        self.base = block.allocate(I16, stages * rows * matrix.padded).base.view(I16)
        self.vectors = matrix.padded // PIECE  # in a row
        self.period = math.gcd(self.vectors, PIECE)  # so many of 8 rows start in the same bank

    def _at(self, start: Lanes, row: Lanes, vector: Lanes) -> Pointer:
        """`start` is a multiple of 8 rows."""
        turn = (row & PIECE - 1) >> (PIECE // self.period).bit_length() - 1
        own = exact("add", exact("mul", row, self.matrix.padded), (vector ^ turn) * PIECE)
        return self.base.at(exact("mul", start, self.matrix.padded)).at(own)

    def _pieces(self, start: Lanes, row: int, feature: int, goes_down: bool) -> Pointer:
        """Each lane's row of a square of four pieces. Only `period` addresses need registers."""
        lane, (whole, rest) = self.block.thread & 31, divmod(feature // PIECE, self.period)
        first, second = lane >> 3 & 1, lane >> 4
        down, across = (first, second) if goes_down else (second, first)
        own = self._at(start, down * PIECE | lane & 7, across | rest)
        return own.at(row * self.matrix.padded + whole * self.period * PIECE)

    def lhs(self, start: Lanes, row: int, feature: int) -> list[Lanes]:
        """The fragment of 16 rows by 16 features."""
        return tensor_cores.load_pieces(self._pieces(start, row, feature, goes_down=True))

    def rhs(self, start: Lanes, row: int, feature: int, sums_rows: bool) -> list[list[Lanes]]:
        """That square as two fragments, for a product that sums over its rows or its features."""
        pointer = self._pieces(start, row, feature, goes_down=sums_rows)
        pieces = tensor_cores.load_pieces(pointer, is_turned=sums_rows)
        return [pieces[:2], pieces[2:]]

    def fill(self, start: Lanes, first: Lanes) -> None:
        """Put the matrix's rows from `first` on at row `start`, and zeros where it has ended."""
        if self._takes_vectors(first):
            self._start_copies(start, first)
        else:
            self._fill_by_elements(start, first)

    def _takes_vectors(self, first: Lanes) -> bool:
        matrix, load = self.matrix, self.matrix.element
        if self.block.mapping.width == 1 or not matrix.is_plain or matrix.depth % PIECE:
            return False
        lanes = self.scope.lanes(matrix.features.name, first, PIECE)
        return self.memory.is_vector(lanes, load.data, load.exprs[0])

    def _point(self, first: Lanes, row: Lanes, feature: Lanes) -> Scope:
        matrix, index = self.matrix, first.dtype
        position = exact("add", first, cast(row, index))
        at = self.scope.at(
            **{matrix.rows.name: position, matrix.features.name: cast(feature, index)}
        )
        if sizes.exact_div(matrix.rows.extent, self.rows) is None:
            at = at.only_if(position < at.first(matrix.rows.extent))
        return at.only_if(feature < matrix.depth) if matrix.depth < matrix.padded else at

    def _start_copies(self, start: Lanes, first: Lanes) -> None:
        emit, load, threads = self.emit, self.matrix.element, self.block.mapping.threads
        thread, count = self.block.thread, self.rows * self.vectors
        for done in range(0, count, threads):
            skipped, rest = divmod(done, self.vectors)
            row = exact("add", emit.udiv(thread + rest, self.vectors), skipped)
            vector = emit.urem(thread + rest, self.vectors)
            with control.when(thread < count - done if done + threads > count else None):
                at = self._point(first, row, vector * PIECE)
                offset = at.first(load.exprs[0])
                offset = offset if at.mask is None else emit.select(at.mask, offset, 0)
                source = self.memory.pointers[load.data].at(offset)
                tensor_cores.start_copy(self._at(start, row, vector), source, at.mask)

    def _fill_by_elements(self, start: Lanes, first: Lanes) -> None:
        emit, padded = self.emit, self.matrix.padded

        def element(number: Lanes, _: list[Lanes]) -> None:
            row, feature = emit.udiv(number, padded), emit.urem(number, padded)
            at = self._point(first, row, feature)
            value = at.value(self.matrix.element)
            bits = emit.wrap(emit.to_memory(value), I16)
            bits = bits if at.mask is None else emit.select(at.mask, bits, 0)
            self._at(start, row, feature >> 3).at(feature & 7).write(bits)

        bounds = self.block.thread, self.rows * padded, self.block.mapping.threads
        control.loop(emit, I32, bounds, element)
