"""The elementwise functions of `dialects.table`, with eager's semantics."""

import operator
from collections.abc import Callable
from functools import partial

from ...dialects.dtypes import F32, I64
from .. import math as vector_math
from ..math.floats import fma, sqrt
from . import control
from .casts import cast
from .lanes import Lanes, Operand

OnError = Callable[[Lanes], None]


def apply(fn: str, *args: Operand, on_error: OnError | None = None) -> Lanes:
    """Compute `fn`. Numbers take the other operands' type, and scalars their width.

    An integer division passes `on_error` the lanes whose divisor is zero, then divides them by one.
    `probability` passes it those that hold none.
    """
    emit = next(x.emit for x in args if isinstance(x, Lanes))
    if fn == "where":
        return emit.select(*emit.unify(args[0]), *args[1:])
    operands = emit.unify(*args)
    dtype = operands[0].dtype
    if fn == "probability":
        if on_error is not None:
            on_error(~((operands[0] >= 0) & (operands[0] <= 1)))
        return operands[0]
    if fn in _EXACT:
        return _EXACT[fn](*operands)
    if not dtype.is_float:
        if fn in _DIVISIONS:
            return _divide(fn, operands[0], operands[1], on_error)
        return _ROUNDED[fn](*operands)
    compute = _ROUNDED.get(fn) or partial(vector_math.apply, fn)
    return cast(compute(*(cast(x, dtype.computed_in) for x in operands)), dtype)


def _instruction(name: str) -> Callable[..., Lanes]:
    return lambda *operands: operands[0].emit.lanewise(name, *operands)


def _extremum(name: str, a: Lanes, b: Lanes) -> Lanes:
    emit = a.emit
    if not a.dtype.is_float:
        return emit.imax(a, b) if name == "maximum" else emit.imin(a, b)
    if emit.capability >= 80 and a.dtype.computed_in is F32:
        return emit.lanewise(f"llvm.intr.{name}", a, b)
    if a.known is not None:
        a, b = b, a
    # This select is one x86 instruction, and keeps a NaN in `a`.
    result = emit.select(b > a if name == "maximum" else b < a, b, a)
    never_nan = b.known is not None and b.known == b.known
    return result if never_nan else emit.select(b.ne(b), b, result)


def _shift(left: bool, x: Lanes, count: Lanes) -> Lanes:
    emit, last = x.emit, x.dtype.bits - 1
    safe = emit.lanewise("arith.minui", count, last)
    if not left and x.dtype.kind == "signed":
        return x >> safe
    return emit.select(safe.eq(count), x << safe if left else x >> safe, 0)


def _divide(fn: str, a: Lanes, b: Lanes, on_error: OnError | None) -> Lanes:
    emit, signed = a.emit, a.dtype.kind == "signed"
    if b.known is None or b.known == 0:
        zero = b.eq(0)
        if on_error is not None:
            on_error(zero)
        b = emit.select(zero, 1, b)
    if not signed:
        return emit.udiv(a, b) if fn.endswith("div") else emit.urem(a, b)
    if b.known is not None and b.known > 0:
        if fn in ("floordiv", "remainder"):
            return emit.floordiv(a, b) if fn == "floordiv" else emit.floormod(a, b)
    else:  # a / -1 == -a / 1, which cannot trap
        minus_one = b.eq(-1)
        a, b = emit.select(minus_one, -a, a), emit.select(minus_one, 1, b)
    quotient = emit.lanewise("arith.divsi", a, b)
    if fn == "truncdiv":
        return quotient
    rest = a - quotient * b
    if fn == "fmod":
        return rest
    rounded_up = rest.ne(0) & (rest ^ b < 0)
    if fn == "floordiv":
        return emit.select(rounded_up, quotient - 1, quotient)
    return emit.select(rounded_up, rest + b, rest)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = vector_math.apply("fmod", a, b)
    return a.emit.select(rest.ne(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _gcd(a: Lanes, b: Lanes) -> Lanes:
    """Euclid's algorithm."""
    return control.repeat(
        [abs(a), abs(b)], lambda a, b: a.ne(0), lambda a, b: [_divide("fmod", b, a, None), a]
    )[1]


def _recurrence(n: Lanes, first: Lanes, *coefficients: Lanes) -> Lanes:
    emit, last, (a, b, c, d, e) = n.emit, cast(n, I64), coefficients

    def step(count: Lanes, earlier: Lanes, term: Lanes) -> list[Lanes]:
        k = cast(count, n.dtype)
        following = (a + b * k) * term - (c + d * k) * earlier
        return [count + 1, term, following if e.known == 0 else following / (e * k + 1)]

    start = [emit.constant(1, I64, n.width), emit.constant(1, n.dtype, n.width), first]
    term = control.repeat(start, lambda count, _, term: (count < last) & term.eq(term), step)[2]
    return emit.select(last > 0, term, cast(last.eq(0), n.dtype))


_DIVISIONS = ("floordiv", "truncdiv", "remainder", "fmod")

# These give a 16-bit float that needs no rounding.
_EXACT: dict[str, Callable[..., Lanes]] = {
    **{fn: getattr(operator, fn) for fn in ("neg", "abs", "lt", "le", "gt", "ge", "xor")},
    **{fn: _instruction(f"llvm.intr.{fn}") for fn in ("floor", "ceil", "trunc", "copysign")},
    "round": _instruction("llvm.intr.roundeven"),
    "minimum": partial(_extremum, "minimum"),
    "maximum": partial(_extremum, "maximum"),
    "eq": Lanes.eq,
    "ne": Lanes.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": partial(_shift, True),
    "shr": partial(_shift, False),
}
_ROUNDED: dict[str, Callable[..., Lanes]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": fma,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "remainder": _remainder,
    "gcd": _gcd,
    "recurrence": _recurrence,
}
