"""Floating-point arithmetic, comparisons of any type, and conversions.

An approximate instruction gives the rounded exact result, which is within its stated error. The
sign and payload of an f32 or f64 NaN are the host's.
"""

import functools

import numpy as np

from . import rounding
from .isa import DTYPES, Array, Function, Semantics, Shape, bits, family, pairwise, unsigned

_FLOAT = "(f16|bf16|f32|f64)"
_PACKED = "(f16|bf16|f32|f64)(x2)?"
_INTEGER = "([su](?:8|16|32|64))"
_MODE = "(?:.(r[nzmp]))?"


def _finish(x: Array, type_: str, ftz: str, clamp: str) -> Array:
    """Apply `.ftz`, and `.sat` or `.relu`, to a rounded result."""
    if not ftz and not clamp:
        return x
    number = rounding.decode(x, type_)
    if ftz:
        number = rounding.flush(number, type_)
    if clamp == ".sat":
        number = np.where(number > 0, np.minimum(number, 1), 0)
    elif clamp:
        number = np.where(number <= 0, 0, number)
    return rounding.encode(number, type_)


def _semantics(
    fn: Function, arity: int, type_: str, x2: str = "", ftz: str = "", clamp: str = ""
) -> Semantics | None:
    """`fn` takes numbers and gives a register of `type_`."""

    def general(*values: Array) -> Array:
        numbers = [rounding.decode(value, type_) for value in values]
        if ftz:
            numbers = [rounding.flush(number, type_) for number in numbers]
        return _finish(fn(*numbers), type_, ftz, clamp)

    if type_ + x2 not in DTYPES:
        return None
    scalar = fn if type_ in ("f32", "f64") and not ftz and not clamp else general
    return Semantics(pairwise(scalar, type_) if x2 else scalar, [type_ + x2], [type_ + x2] * arity)


_NATIVE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "rcp": 1, "sqrt": 1, "fma": 3}
# The last argument is the rounding mode. For narrow formats the operands have been widened to f64,
# where a product is exact, and a quotient or root is never so near a narrow number as to mislead.
# So only sums need more than the native operation.
_NARROW: dict[str, Function] = {
    "add": rounding.narrow_sum,
    "sub": lambda a, b, mode: rounding.narrow_sum(a, -b, mode),
    "fma": lambda a, b, c, mode: rounding.narrow_sum(a * b, c, mode),
}
_DOUBLE: dict[str, Function] = {
    "add": lambda a, b, mode: rounding.fma64(a, np.ones(1), b, mode),
    "sub": lambda a, b, mode: rounding.fma64(a, np.ones(1), -b, mode),
    "mul": lambda a, b, mode: rounding.fma64(a, b, np.copysign(0, a) * np.copysign(1, b), mode),
    "div": rounding.divide64,
    "rcp": lambda a, mode: rounding.divide64(np.ones(1), a, mode),
    "fma": rounding.fma64,
}


def rounded(name: str, type_: str, mode: str) -> Function | None:
    """The operation on numbers, rounded once to a register of `type_`."""
    if mode == "rn" and type_ in ("f32", "f64"):
        return _NATIVE.get(name) or (rounding.fma32 if type_ == "f32" else rounding.fma64)
    if type_ == "f64":
        return (lambda *xs: _DOUBLE[name](*xs, mode)) if name in _DOUBLE else None
    exact = functools.partial(_NARROW[name], mode=mode) if name in _NARROW else _NATIVE[name]
    return lambda *xs: rounding.encode(exact(*(x.astype("f8") for x in xs)), type_, mode)


@family(f"(add|sub|mul){_MODE}(.ftz)?(.sat)?.{_PACKED}")
@family(f"(fma|mad).(r[nzmp])(.ftz)?(.sat|.relu)?.{_PACKED}")
@family("(div|rcp|sqrt).(r[nzmp])(.ftz)?().(f32|f64)()")
def _arithmetic(
    _: Shape, name: str, mode: str, ftz: str, clamp: str, type_: str, x2: str
) -> Semantics | None:
    name = "fma" if name == "mad" else name
    fn = rounded(name, type_, mode or "rn")
    if fn is None or (type_ == "f64" and (ftz or clamp)):
        return None
    return _semantics(fn, _ARITY[name], type_, x2, ftz, clamp)


@family(f"(add|sub){_MODE}(.sat)?.f32.(f16|bf16)")
@family("(fma).(r[nzmp])(.sat)?.f32.(f16|bf16)")
def _mixed(_: Shape, name: str, mode: str, sat: str, type_: str) -> Semantics:
    """Only the last operand is an f32."""
    compute = rounded(name, "f32", mode or "rn")
    assert compute is not None

    def fn(*values: Array) -> Array:
        widened = (rounding.decode(value, type_) for value in values[:-1])
        return _finish(compute(*widened, values[-1]), "f32", "", sat)

    return Semantics(fn, ["f32"], [type_] * (_ARITY[name] - 1) + ["f32"])


_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@family("(ex2|lg2|sin|cos|tanh|rcp|sqrt|rsqrt).approx(.ftz)?.(f32)()")
@family("(ex2|tanh).approx(.ftz)?.(f16|bf16)(x2)?")
@family("(rsqrt).approx().(f64)()")
def _approximate(_: Shape, name: str, ftz: str, type_: str, x2: str) -> Semantics | None:
    fn = _APPROXIMATE[name]
    return _semantics(lambda x: rounding.encode(fn(x.astype("f8")), type_), 1, type_, x2, ftz)


@family("(rcp|rsqrt).approx.ftz.f64")
def _coarse(_: Shape, name: str) -> Semantics | None:
    """These see and give only the upper word."""

    def upper(x: Array) -> Array:
        return (unsigned(x) >> 32 << 32).view("f8")

    return _semantics(lambda x: upper(_APPROXIMATE[name](upper(x))), 1, "f64", ftz=".ftz")


@family("div.(approx|full)(.ftz)?.f32")
def _fast_division(_: Shape, kind: str, ftz: str) -> Semantics | None:
    def approximate(a: Array, b: Array) -> Array:
        return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)

    return _semantics(np.divide if kind == "full" else approximate, 2, "f32", ftz=ftz)


@family(f"(abs|neg)(.ftz)?.{_PACKED}")
def _sign(_: Shape, name: str, ftz: str, type_: str, x2: str) -> Semantics | None:
    fn: Function = np.abs if name == "abs" else np.negative
    return _semantics(lambda x: rounding.encode(fn(x), type_), 1, type_, x2, ftz)


@family("copysign.(f32|f64)")
def _copysign(_: Shape, type_: str) -> Semantics | None:
    return _semantics(lambda sign, x: np.copysign(x, sign), 2, type_)


@family(f"(min|max)(.ftz)?(.NaN)?.{_PACKED}")
def _extremum(
    shape: Shape, name: str, ftz: str, keeps_nan: str, type_: str, x2: str
) -> Semantics | None:
    pick, merge = (np.minimum, np.bitwise_or) if name == "min" else (np.maximum, np.bitwise_and)

    def of_two(a: Array, b: Array) -> Array:
        result: Array = pick(a, b)
        if (is_tie := a == b).any():  # -0 is less than +0
            result = np.where(is_tie, merge(unsigned(a), unsigned(b)).view(a.dtype), result)
        if not keeps_nan and np.isnan(result).any():
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        return result

    def fn(*xs: Array) -> Array:
        return rounding.encode(functools.reduce(of_two, xs), type_)

    return _semantics(fn, 3 if len(shape) == 4 and type_ == "f32" else 2, type_, x2, ftz)


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~_CLASSES["subnormal"](x),  # zero counts as normal
    "subnormal": lambda x: (x != 0) & (np.abs(x) < np.finfo(x.dtype).smallest_normal),
}


@family(f"testp.({'|'.join(_CLASSES)}).(f32|f64)")
def _testp(_: Shape, name: str, type_: str) -> Semantics:
    return Semantics(_CLASSES[name], ["pred"], [type_])


_ORDER: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
}
_FLOAT_ORDER: dict[str, Function] = {
    **{name: _ORDER[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_LOGIC: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_COMPARED = "([bsu](?:16|32|64)|f16|bf16|f32|f64)"


def _comparison(name: str, ftz: str, type_: str) -> Function | None:
    if "f" not in type_:
        return None if ftz else _ORDER.get(name)
    compare = _FLOAT_ORDER.get(name)
    if compare is None or (type_ in ("f32", "f64") and not ftz):
        return compare
    return lambda *xs: compare(*(rounding.decode(_finish(x, type_, ftz, ""), type_) for x in xs))


@family(f"setp.([a-z]+)(?:.(and|or|xor))?(.ftz)?.{_COMPARED}(?:(?<=f16)(x2))?")
def _setp(shape: Shape, name: str, logic: str, ftz: str, type_: str, x2: str) -> Semantics | None:
    compare = _comparison(name, ftz, type_)
    if compare is None:
        return None
    count = 2 if x2 or shape[:1] == (2,) else 1

    def general(a: Array, b: Array, *other: Array) -> Array | list[Array]:
        if x2:
            flags = [compare((a >> n).astype("u2"), (b >> n).astype("u2")) for n in (0, 16)]
        else:
            flags = [holds := compare(a, b), ~holds]
        flags = [_LOGIC[logic](flag, *other) for flag in flags] if logic else flags
        return flags if count == 2 else flags[0]

    fn = general if logic or count == 2 else compare
    compared = [type_ + x2] * 2
    return Semantics(fn, ["pred"] * count, [*compared, "pred"] if logic else compared)


@family(f"set.([a-z]+)(.ftz)?.(u32|s32|f32).{_COMPARED}")
def _set(_: Shape, name: str, ftz: str, result: str, type_: str) -> Semantics | None:
    compare = _comparison(name, ftz, type_)
    if compare is None:
        return None
    truth = np.array([1 if result == "f32" else -1]).astype(DTYPES[result])
    return Semantics(lambda a, b: truth * compare(a, b), [result], [type_] * 2)


_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _source(x: Array, type_: str, ftz: str) -> Array:
    """In a conversion, `.ftz` applies only to an f32."""
    return rounding.flush(x, type_) if ftz and type_ == "f32" else rounding.decode(x, type_)


@family(f"cvt.(r[nzmp])(.ftz)?(.sat)?.{_FLOAT}.{_INTEGER}")
def _from_integer(_: Shape, mode: str, ftz: str, sat: str, result: str, type_: str) -> Semantics:
    def fn(x: Array) -> Array:
        return _finish(rounding.from_integer(x, result, mode), result, "", sat)

    return Semantics(fn, [result], [type_], converts=True)


@family(f"cvt.(r[nzmp]i)(.ftz)?(?:.sat)?.{_INTEGER}.{_FLOAT}")
def _to_integer(_: Shape, mode: str, ftz: str, result: str, type_: str) -> Semantics:
    dtype, info = DTYPES[result], np.iinfo(DTYPES[result])
    for_nan = 1 << info.bits - 1 if type_ == "f64" or info.bits == 64 else 0

    def fn(x: Array) -> Array:
        whole = _TO_WHOLE[mode](_source(x, type_, ftz))
        converted: Array = whole.astype(dtype)
        converted[whole >= float(info.max + 1)] = info.max
        converted[whole < float(info.min)] = info.min
        unsigned(converted)[np.isnan(whole)] = for_nan
        return converted

    return Semantics(fn, [result], [type_], converts=True)


@family(f"cvt(?:.(r[nzmp]i?))?(.ftz)?(.sat|.relu)?.{_PACKED}.{_FLOAT}")
def _between_floats(
    _: Shape, mode: str, ftz: str, clamp: str, result: str, x2: str, type_: str
) -> Semantics | None:
    is_whole = mode in _TO_WHOLE
    if (bits(result) < bits(type_) and not mode) or (is_whole and result != type_):
        return None

    def fn(x: Array) -> Array:
        number = _source(x, type_, ftz)
        number = _TO_WHOLE[mode](number) if is_whole else number
        converted = rounding.encode(number, result, mode[:2] or "rn")
        return _finish(converted, result, ftz if result == "f32" else "", clamp)

    def pair(upper: Array, lower: Array) -> Array:
        return np.asarray(fn(upper).astype("u4") << 16 | fn(lower))

    if x2:
        return Semantics(pair, [result + x2], [type_] * 2) if bits(result) == 16 else None
    return Semantics(fn, [result], [type_], converts=True)
