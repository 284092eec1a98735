"""Conversions between element types, as torch makes them."""

from ...dialects.dtypes import BOOL, F32, I32, I64, U8, U32, U64, DType
from . import float16
from .lanes import Lanes


def cast(x: Lanes, dtype: DType) -> Lanes:
    """Convert the value. A 16-bit float is reached by way of f32, from any type."""
    source = x.dtype
    if source is dtype:
        return x
    if dtype is BOOL:
        return x.ne(0)
    if x.known is not None and (source.is_float, dtype.is_float) != (True, False):
        exact = source.is_float or abs(x.known) < 2**53  # else Python would round it first
        if exact or not dtype.is_float:
            return x.emit.constant(x.known, dtype, x.width)
    if source is BOOL:
        return x.emit.select(x, x.emit.constant(1, dtype, x.width), 0)
    if source.computed_in is not source:
        return cast(x.view(F32), dtype)
    if dtype.computed_in is not dtype:
        return float16.narrow(cast(x, F32), dtype)
    if source.is_float and dtype.is_float:
        return x.convert("arith.truncf" if dtype is F32 else "arith.extf", dtype)
    if source.is_float:
        return _truncate(x, dtype)
    signed = source.kind == "signed"
    if dtype.is_float:
        return x.convert("arith.sitofp" if signed else "arith.uitofp", dtype)
    if dtype.bits > source.bits:
        return x.convert("arith.extsi" if signed else "arith.extui", dtype)
    return x.convert("arith.trunci", dtype) if dtype.bits < source.bits else x.view(dtype)


def _truncate(x: Lanes, dtype: DType) -> Lanes:
    """Round toward zero, then wrap.

    C++ leaves values out of range undefined. We follow torch on x86: they and NaN become the
    lowest value of the signed type that the conversion passes through.
    """
    emit = x.emit
    through = I64 if dtype in (U8, U32, I64, U64) else I32
    limit = 2.0 ** (through.bits - 1)
    whole = emit.select(abs(x) < limit, x.convert("arith.fptosi", through), through.lowest)
    if dtype is U64:
        upper_half = (x >= limit) & (x < 2 * limit)
        return emit.select(upper_half, x.convert("arith.fptoui", U64), whole.view(U64))
    return cast(whole, dtype)


def bitcast(x: Lanes, dtype: DType) -> Lanes:
    """Reinterpret the bytes that memory would hold as a type of the same size."""
    if x.dtype is dtype:
        return x
    if x.dtype.bytes != dtype.bytes:
        raise TypeError(f"cannot bitcast {x.dtype} to {dtype}, which differs in size")
    if dtype.bytes > 2:
        return x.view(dtype)
    return x.emit.from_memory(x.emit.to_memory(x), dtype, x.width)
