"""Arithmetic, comparisons and casts, as formulas on operands of one type."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...dialects import dtypes
from ...dialects.sizes import Expr
from ...dialects.torch_ir import Op
from . import scalars
from .rules import Context, Results, find, rule, short_rules
from .tensor import INF, Decline, Operand, Tensor, clamp, exp, fma, fn, lift, log, promote, where

Formula = Callable[..., Tensor]


def _operand(c: Context, x: Any, position: int) -> Any:
    if not isinstance(x, Operand):
        return x
    return scalars.rounded(c, x) if scalars.is_rounded(c, x, position) else c.lift(x)


def _apply(formula: Formula, c: Context, *args: Any) -> Tensor:
    return formula(*(_operand(c, x, i) for i, x in enumerate(args))).broadcast(c.shape)


def formulas(rows: dict[str, Formula]) -> None:
    """Register formulas whose tensors and numbers all come in the type to compute in."""
    short_rules({names: partial(_apply, formula) for names, formula in rows.items()})


def primitive(name: str) -> Formula:
    return lambda *operands: fn(name, *operands)


def _rounding(name: str) -> Formula:
    return lambda x: fn(name, x) if x.dtype.is_float else x


def _divide(x: Tensor, y: Tensor, mode: str | None = None) -> Tensor:
    if mode is None:
        is_exact = y.known and abs(math.frexp(y.known)[0]) == 0.5 and 1e-30 < abs(y.known) < 1e30
        return x * (1 / y.known) if y.known and is_exact else x / y
    if not x.dtype.is_float:
        return fn(f"{mode}div", x, y)
    if mode == "trunc":
        return fn("trunc", x / y)
    # As in Python: the floor of x / y can be one too large, since that quotient is rounded.
    rest = fn("fmod", x, y)
    quotient = (x - rest) / y
    quotient = where(rest.ne(0) & (y < 0).ne(rest < 0), quotient - 1, quotient)
    floor = fn("floor", quotient)
    floor = where(quotient - floor > 0.5, floor + 1, floor)
    return where(y.eq(0), x / y, where(quotient.eq(0), fn("copysign", 0, x / y), floor))


def _integer_power(x: Tensor, y: Operand) -> Tensor:
    """By squaring, for each bit of the exponent. As in eager, a negative one truncates to 0."""
    y = lift(x.b, y, x.dtype)
    if x.known == 2:
        return where(y < 0, 0, fn("shl", 1, y))
    result, square = lift(x.b, 1, x.dtype), x
    for bit in range(int(x.dtype.highest).bit_length()):
        result, square = where((y & (1 << bit)).ne(0), result * square, result), square * square
    return where((y < 0) & abs(x).ne(1), 0, result)


def power(x: Tensor, y: Operand) -> Tensor:
    n = y.known if isinstance(y, Tensor) else None if isinstance(y, Expr) else y
    if n is None:
        if isinstance(y, Tensor) and x.known == 2 and x.dtype.is_float:
            return fn("exp2", y)
        return _integer_power(x, y) if x.dtype.is_integer else fn("pow", x, y)
    if n in (0.5, -0.5):
        return fn("sqrt" if n > 0 else "rsqrt", x)
    if n == 0:
        return x.wrap(x.b.constant(1, x.shape, x.dtype))
    if n in (-1, -2) and x.dtype.is_float:
        return 1 / power(x, -n)
    if n in (1, 2, 3, 4) or (x.dtype.is_integer and n > 0):
        half = power(x, n // 2) if n > 1 else None
        return x if half is None else half * half * x if n % 2 else half * half
    return fn("pow", x, y)


def sign(x: Tensor) -> Tensor:
    if x.dtype is dtypes.BOOL:
        return x
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    if weight.known is not None:
        if abs(weight.known) < 0.5:
            return fma(end - start, weight.known, start)
        return fma(end - start, weight.known - 1, end)
    near = abs(weight) < 0.5
    return fma(end - start, where(near, weight, weight - 1), where(near, start, end))


def _logaddexp(x: Tensor, y: Tensor, base: float = math.e) -> Tensor:
    scale = math.log(base)
    total = fma(fn("log1p", exp(abs(x - y) * -scale)), 1 / scale, fn("maximum", x, y))
    return where(x.eq(y) & abs(x).eq(INF), x, total)


def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = fn("maximum", abs(x), abs(y)), fn("minimum", abs(x), abs(y))
    ratio = small / large
    length = where(large.eq(0), 0, large * fn("sqrt", fma(ratio, ratio, 1)))
    return where(abs(x).eq(INF) | abs(y).eq(INF), INF, length)


def _lcm(x: Tensor, y: Tensor) -> Tensor:
    divisor = fn("gcd", x, y)
    x = x.to(dtypes.I32) if x.dtype.bits < 32 else x  # eager takes the magnitude before it wraps
    return abs(fn("truncdiv", x, where(divisor.eq(0), 1, divisor)) * y)


def _xlog(name: str) -> Formula:
    return lambda x, y: where(x.eq(0) & y.eq(y), 0, x * fn(name, y))


def _skipping_nan(name: str) -> Formula:
    return lambda x, y: where(x.ne(x), y, where(y.ne(y), x, fn(name, x, y)))


def _round(x: Tensor, decimals: Tensor) -> Tensor:
    if decimals.known is None or not x.dtype.is_float:
        raise Decline
    scale = math.pow(10, abs(decimals.known))
    return fn("round", x * scale) / scale if decimals.known >= 0 else fn("round", x / scale) * scale


_SAME_NAME = """
    mul neg minimum maximum remainder fmod copysign sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
    sigmoid tanh erf erfc sin cos tan asin acos atan sinh cosh asinh acosh atanh atan2 gcd
"""
formulas({name: primitive(name) for name in _SAME_NAME.split()})
formulas({name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")})
formulas(
    {
        "add": lambda x, y, alpha=1: fma(y, alpha, x),
        "sub": lambda x, y, alpha=1: fma(y, -alpha, x),
        "rsub": lambda x, y, alpha=1: fma(x, -alpha, y),
        "div true_divide": _divide,
        "div.Scalar": lambda x, y: x.over(y if y.known is None else y.known),  # mean's backward
        "floor_divide": lambda x, y: _divide(x, y, "floor"),
        "reciprocal": lambda x: 1 / x,
        "abs": abs,
        "sign sgn": sign,
        "pow": power,
        "square": lambda x: x * x,
        "frac": lambda x: x - fn("trunc", x),
        "round.decimals": _round,
        "addcmul": lambda x, a, b, value=1: fma(a * value, b, x),
        "addcdiv": lambda x, a, b, value=1: x + a * value / b,
        "prims.fma": fma,
        "lerp": _lerp,
        "clamp": lambda x, low=None, high=None: clamp(x, low, high),
        "clamp_min max.other": primitive("maximum"),
        "clamp_max min.other": primitive("minimum"),
        "fmax": _skipping_nan("maximum"),
        "fmin": _skipping_nan("minimum"),
        "bitwise_and __and__": primitive("and"),
        "bitwise_or __or__": primitive("or"),
        "bitwise_xor __xor__": primitive("xor"),
        "bitwise_not": primitive("not"),
        "bitwise_left_shift __lshift__": primitive("shl"),
        "bitwise_right_shift __rshift__": primitive("shr"),
        "logaddexp": _logaddexp,
        "logaddexp2": lambda x, y: _logaddexp(x, y, 2),
        "hypot": hypot,
        "lcm": _lcm,
        "xlogy": _xlog("log"),
        "special_xlog1py": _xlog("log1p"),
        "special_entr": lambda x: where(x < 0, -INF, where(x.eq(0), 0, -x * log(x))),
        "sinc": lambda x: where(x.eq(0), 1, fn("sin", x * math.pi) / (x * math.pi)),
        "deg2rad": lambda x: x * (math.pi / 180),
        "rad2deg": lambda x: x * (180 / math.pi),
        "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)),
        "angle": lambda x: where(x.ne(x), x, (x < 0).to(x.dtype) * math.pi),
        "ldexp": lambda x, y: x * fn("exp2", y),
        "conj_physical _conj_physical positive": lambda x: x,
        "_neg_view": lambda x: -x,
    }
)


@rule("div.Tensor_mode")
def _divide_and_round(c: Context, x: Operand, y: Operand, mode: str | None) -> Tensor:
    dividend, divisor = _operand(c, x, 0), _operand(c, y, 1)
    if mode == "trunc" and c.dtype.is_float and isinstance(y, Tensor) and y.value.numel != 1:
        # Eager truncates the 16-bit quotient, which may have been rounded up to a whole number.
        return fn("trunc", (dividend / divisor).to(c.dtype).widen())
    return _divide(dividend, divisor, mode).broadcast(c.shape)


def _predicate(formula: Formula, c: Context, *args: Operand) -> Tensor:
    common = dtypes.BOOL if c.op.base_name.startswith("logical_") else promote(*args)
    return formula(*(c.lift(x, common).widen() for x in args))


def _is_infinite(x: Tensor, tested: Tensor, infinity: float) -> Tensor:
    return tested.eq(infinity) if x.dtype.is_float else x.ne(x)


_PREDICATES: dict[str, Formula] = {
    **{name: primitive(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"logical_{name}": primitive(name) for name in ("and", "or", "xor", "not")},
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: _is_infinite(x, abs(x), INF),
    "isposinf": lambda x: _is_infinite(x, x, INF),
    "isneginf": lambda x: _is_infinite(x, x, -INF),
    "signbit": lambda x: (fn("copysign", 1, x) if x.dtype.is_float else x) < 0,
}
short_rules({name: partial(_predicate, formula) for name, formula in _PREDICATES.items()})


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(c: Context, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    x, y = (c.lift(each, c.dtype).widen() for each in (x, y))
    return where(condition, x, y).broadcast(c.shape)


rule("masked_fill")(lambda c, x, mask, value: _where(c, mask, value, x))
rule("copy")(lambda c, destination, source, *_: c.full(source))
rule("_to_copy to.dtype clone contiguous lift_fresh_copy prims.convert_element_type")(
    lambda c, x, *_: x
)


@rule("nan_to_num")
def _nan_to_num(c: Context, x: Tensor, *values: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = x.dtype.largest
    result = x = x.widen()
    cases = zip((x.ne(x), x.eq(INF), x.eq(-INF)), values, (0, largest, -largest), strict=True)
    for found, value, default in cases:
        result = where(found, default if value is None else value, result)
    return result


@rule("_foreach")
def _foreach(c: Context, *args: Any) -> Results:
    """Apply the operator of the same name to each tensor of the lists."""
    name = c.op.base_name.removeprefix("_foreach_").removesuffix("_")
    overload = c.op.name.rpartition(".")[2]
    if name in ("addcmul", "addcdiv") and overload == "Tensor":
        raise Decline
    if name == "norm":
        name, args = "linalg_vector_norm", args[:2]
    step = Op(f"aten.{name}.default", (), [])
    function, results = find(step), []
    for i, var in enumerate(c.op.results):
        each = [arg[i] if type(arg) is tuple else arg for arg in args]
        if function is None or var is None:
            raise Decline
        tensors = [x for x in each if isinstance(x, Tensor)]
        is_widened = c.op.updates and name != "copy"
        wide = replace(var, dtype=promote(*tensors)) if is_widened else var
        results += replace(c, op=replace(step, results=[wide])).apply(function, each)
    return results
