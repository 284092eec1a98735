"""The 16-bit floats: between their bits in memory and the f32 that holds them in a register.

Where the hardware has no conversion it is spelled out in integer operations, because LLVM
would call a runtime library for each lane.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_mlir import ir

from ...dialects import encoding
from ...dialects.dtypes import BF16, F16, F32, I16, U32, DType

if TYPE_CHECKING:
    from .lanes import Lanes

_INFINITY = 0x7F800000
_REBIAS = 127 - 15 << 23  # from f16's exponent to f32's
_SMALLEST_NORMAL = 2.0**-14


def _is_native(x: Lanes, dtype: DType) -> bool:
    return x.emit.has_f16 if dtype is F16 else x.emit.capability >= 80


def _native_type(dtype: DType, width: int) -> ir.Type:
    element = encoding.element_type(dtype)
    return element if width == 1 else ir.VectorType.get([width], element)


def widen(bits: Lanes, dtype: DType) -> Lanes:
    """The value whose encoding is `bits`."""
    emit, width = bits.emit, bits.width
    if dtype is BF16 and emit.target.is_gpu and width > 1:  # a register holds a pair
        word = emit.build("llvm.bitcast", U32, width // 2, [bits.ir])
        pair = (word << 16).view(dtype), (word & 0xFFFF0000).view(dtype)
        result = emit.shuffle(*pair, [i // 2 + i % 2 * word.width for i in range(width)])
    elif dtype is BF16:
        result = (bits.convert("arith.extui", U32) << 16).view(dtype)
    elif emit.has_f16:
        half = emit.op("arith.bitcast", [_native_type(dtype, width)], [bits.ir]).result
        result = emit.build("arith.extf", dtype, width, [half])
    else:
        word = bits.convert("arith.extui", U32)
        size = word & 0x7FFF
        normal = emit.select(size < 0x7C00, (size << 13) + _REBIAS, size << 13 | _INFINITY)
        subnormal = (size.convert("arith.sitofp", F32) * 2.0**-24).view(U32)
        result = (emit.select(size < 0x400, subnormal, normal) | (word ^ size) << 16).view(dtype)
    result.stored = bits.ir
    return result


def narrow(x: Lanes, dtype: DType) -> Lanes:
    """Round an f32 to the nearest `dtype`, ties to even."""
    if dtype is F16 or _is_native(x, dtype):
        return widen(_round_to_bits(x, dtype), dtype)
    word = x.view(U32)
    carried = x.emit.select(x.ne(x), 0x7FC00000, word + 0x7FFF + (word >> 16 & 1))
    result = (carried & 0xFFFF0000).view(dtype)
    result.stored = (carried >> 16).convert("arith.trunci", I16).ir
    return result


def encode(x: Lanes) -> Lanes:
    """The bits of a value that is already rounded."""
    if x.dtype is BF16:
        return (x.view(U32) >> 16).convert("arith.trunci", I16)
    return _round_to_bits(x.view(F32), F16)


def _round_to_bits(x: Lanes, dtype: DType) -> Lanes:
    emit = x.emit
    if _is_native(x, dtype):
        half = emit.op("arith.truncf", [_native_type(dtype, x.width)], [x.ir]).result
        return emit.build("arith.bitcast", I16, x.width, [half])
    size = abs(x)
    word = size.view(U32)
    normal = emit.imin(word + (0xFFF - _REBIAS) + (word >> 13 & 1) >> 13, 0x7C00)
    subnormal = (size + 0.5).view(U32) & 0x7FF  # an f32 near 0.5 counts in steps of 2^-24
    bits = emit.select(x.ne(x), 0x7E00, emit.select(size < _SMALLEST_NORMAL, subnormal, normal))
    return (bits | x.view(U32) >> 16 & 0x8000).convert("arith.trunci", I16)
