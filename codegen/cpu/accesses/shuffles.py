"""Rearranges the lanes of registers."""

from collections.abc import Sequence

from ....dialects.dtypes import BOOL, F32, I32
from ...emitter import casts
from ...emitter.lanes import Lanes

_FEW_SOURCES = 5  # picking from each in turn takes no more shuffles than the stages would
_PERMUTES = {8: "llvm.x86.avx2.permd", 16: "llvm.x86.avx512.permvar.si.512"}  # by their lanes


def pick(vectors: Sequence[Lanes], positions: Sequence[int]) -> Lanes:
    """The lanes at these positions, among those of all `vectors`, which are equally wide."""
    emit, width = vectors[0].emit, vectors[0].width
    first, *others = dict.fromkeys(position // width for position in positions)
    second = others.pop(0) if others else first
    mask = [p % width + (width if p // width == second != first else 0) for p in positions]
    result = emit.shuffle(vectors[first], vectors[second], mask)
    for source in others:
        pairs = enumerate(positions)
        mask = [result.width + p % width if p // width == source else lane for lane, p in pairs]
        result = emit.shuffle(result, vectors[source], mask)
    return result


def joined(vectors: Sequence[Lanes]) -> Lanes:
    """One vector of all their lanes. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.emit.shuffle(low, high, range(2 * low.width))


def permute(vectors: Sequence[Lanes], positions: Lanes) -> Lanes:
    """Like `pick`, for positions that are computed. It needs AVX2, and lanes of at most 32 bits."""
    emit, dtype, width = positions.emit, vectors[0].dtype, positions.width
    words = [x.view(F32).view(I32) if dtype.is_float else casts.cast(x, I32) for x in vectors]
    result, *others = (emit.intrinsic(_PERMUTES[width], I32, x, positions) for x in words)
    for number, other in enumerate(others, 1):
        result = emit.select(positions >= number * width, other, result)
    if dtype.is_float:
        return result.view(F32).view(dtype)
    return result.ne(0) if dtype is BOOL else casts.cast(result, dtype)


def deinterleave(vectors: Sequence[Lanes]) -> list[Lanes]:
    """The columns of a row-major matrix that has a row for each lane, and lies in `vectors`.

    That moves element p of n to p * lanes modulo n - 1. Interleaving the two halves doubles p, so
    four stages of one shuffle for each vector transpose 16 rows of any length.
    """
    count, width = len(vectors), vectors[0].width
    if count <= _FEW_SOURCES:
        return _reordered(vectors, [r * count + c for c in range(count) for r in range(width)])
    half = count * width // 2
    for _ in range(width.bit_length() - 1):
        vectors = _reordered(vectors, [p // 2 + p % 2 * half for p in range(2 * half)])
    return list(vectors)


def interleave(columns: Sequence[Lanes]) -> list[Lanes]:
    """The inverse of `deinterleave`."""
    count, width = len(columns), columns[0].width
    if count <= _FEW_SOURCES:
        return _reordered(columns, [c * width + r for r in range(width) for c in range(count)])
    total = count * width
    for _ in range(width.bit_length() - 1):
        columns = _reordered(columns, [*range(0, total, 2), *range(1, total, 2)])
    return list(columns)


def stages(count: int, width: int) -> int:
    """The shuffles for each vector that either takes."""
    return count - 1 if count <= _FEW_SOURCES else width.bit_length() - 1


def _reordered(vectors: Sequence[Lanes], positions: Sequence[int]) -> list[Lanes]:
    width = vectors[0].width
    return [pick(vectors, positions[i : i + width]) for i in range(0, len(positions), width)]
