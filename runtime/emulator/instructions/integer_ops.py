"""Integer arithmetic, logic, bit fields and moves."""

import numpy as np

from . import isa
from .isa import DTYPES, Array, Function, Semantics, Shape, bits, family, instruction, unsigned

_INTEGER = "[su](?:16|32|64)"
_BITS = "b(?:16|32|64)"
_SHIFT_LIMIT = np.array([64], "u4")


def _remainder(a: Array, b: Array) -> Array:
    """With the sign of `a`. The ISA leaves open what dividing by zero gives; here, all ones."""
    return np.where(b == 0, ~b, np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~b, (a if a.dtype.kind == "u" else a - np.fmod(a, b)) // b)


def _widened(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return np.asarray(_widened(a) * b >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = unsigned(a), unsigned(b), 0xFFFFFFFF
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    high: Array = ((x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)).view(a.dtype)
    if a.dtype.kind == "i":
        high = high - (a >> 63 & b) - (b >> 63 & a)
    return high


BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": _high_product,
    "div": _quotient,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
    "min.relu": lambda a, b: np.minimum(a, b).clip(min=0),
    "max.relu": lambda a, b: np.maximum(a, b).clip(min=0),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UNARY: dict[str, Function] = {
    "abs": np.abs,
    "neg": np.negative,
    "not": np.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
}


@family(f"(add|sub|mul.lo|mul.hi|div|rem|min|max).({_INTEGER})()")
@family("(add|min|max).([su]16)(x2)")
@family("(min.relu|max.relu).(s32)()")
@family("(min.relu|max.relu).(s16)(x2)")
@family(f"(and|or|xor).({_BITS}|pred)()")
def _binary(_: Shape, name: str, type_: str, x2: str) -> Semantics:
    fn = isa.pairwise(BINARY[name], type_) if x2 else BINARY[name]
    return Semantics(fn, [type_ + x2], [type_ + x2] * 2)


@family("(abs|neg).(s16|s32|s64)")
@family(f"(not|cnot).({_BITS})")
@family("(not).(pred)")
def _unary(_: Shape, name: str, type_: str) -> Semantics:
    return Semantics(_UNARY[name], [type_], [type_])


@instruction(f"mad.(lo|hi).{_INTEGER}", "T = T T T")
def _multiply_add(half: str, a: Array, b: Array, c: Array) -> Array:
    return np.asarray((a * b if half == "lo" else _high_product(a, b)) + c)


@family("(mul|mad).wide.([su](?:16|32))")
def _wide(_: Shape, name: str, type_: str) -> Semantics:
    wide = f"{type_[0]}{2 * bits(type_)}"
    if name == "mul":
        return Semantics(lambda a, b: _widened(a) * b, [wide], [type_] * 2)
    return Semantics(lambda a, b, c: _widened(a) * b + c, [wide], [type_, type_, wide])


@family("(add|sub)(c)?()(.cc)?.([su](?:32|64))")
@family("(mad)(c)?.(lo|hi)(.cc)?.([su](?:32|64))")
def _with_carry(_: Shape, name: str, reads: str, half: str, writes: str, type_: str) -> Semantics:
    def fn(*values: Array) -> Array | tuple[Array, Array]:
        if half:
            values = (BINARY[f"mul.{half}"](*values[:2]), *values[2:])
        total, carry = unsigned(values[0]), np.zeros(1, "u4")
        for term in values[1:]:
            before, term = total, unsigned(term)
            total = before - term if name == "sub" else before + term
            carry = carry | (total > before if name == "sub" else total < before)
        return (total, carry) if writes else total

    results = [type_, "u32"] if writes else [type_]
    operands = [type_] * (3 if half else 2)
    if reads:
        operands.append("u32")
    return Semantics(fn, results, operands, reads_carry=bool(reads), writes_carry=bool(writes))


@instruction(f"(shl).{_BITS}", "T = T u32")
@instruction(f"(shr).(?:{_BITS}|{_INTEGER})", "T = T u32")
def _shift(name: str, a: Array, count: Array) -> Array:
    """numpy, like PTX, shifts everything out if the count is the width or more."""
    count = np.minimum(count, _SHIFT_LIMIT).astype(a.dtype, copy=False)
    return np.asarray(a << count if name == "shl" else a >> count)


@instruction("shf.(l|r).(wrap|clamp).b32", "T = T T u32")
def _funnel_shift(direction: str, mode: str, low: Array, high: Array, count: Array) -> Array:
    count = count & 31 if mode == "wrap" else np.minimum(count, 32)
    count = 32 - count if direction == "l" else count
    return np.asarray(low >> count | high << 32 - count)


def _low_bits(count: Array, like: Array) -> Array:
    return np.asarray(~(~np.zeros(1, like.dtype) << count.astype(like.dtype)))


@instruction("bfe.([su])(?:32|64)", "T = T u32 u32")
def _extract(sign: str, a: Array, position: Array, length: Array) -> Array:
    position, length = (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
    mask = _low_bits(length, a)
    field: Array = a >> position & mask
    if sign == "u":
        return field
    return np.where((a >> position + length - 1 & 1 == 1) & (length != 0), field | ~mask, field)


@instruction("bfi.b(?:32|64)", "T = T T u32 u32")
def _insert(field: Array, base: Array, position: Array, length: Array) -> Array:
    position = (position & 255).astype(base.dtype)
    mask = _low_bits(length & 255, base) << position
    return np.asarray(base & ~mask | field << position & mask)


@instruction("prmt.b32", "T = T T T")
def _permute(a: Array, b: Array, selectors: Array) -> Array:
    pool, result = b.astype("u8") << 32 | a, np.zeros(1, "u4")
    for i in range(4):
        selector = selectors >> 4 * i
        byte = (pool >> (selector & 7) * 8).astype("u4") & 255
        if (wants_sign := selector & 8 != 0).any():
            byte = np.where(wants_sign, (byte >> 7) * 255, byte)
        result = result | byte << 8 * i
    return result


@instruction("lop3.b32", "T = T T T T")
def _lookup_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, "u4")
    for row in range(8):
        if table[0] >> row & 1:
            x, y, z = (v if row & bit else ~v for v, bit in ((a, 4), (b, 2), (c, 1)))
            result = result | x & y & z
    return result


@instruction("popc.b(?:32|64)", "u32 = T")
def _count_ones(a: Array) -> Array:
    return np.bitwise_count(a).astype("u4")


@instruction("(clz).b(?:32|64)", "u32 = T")
@instruction("(bfind).u(?:32|64)", "u32 = T")
def _highest_one(name: str, a: Array) -> Array:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    length: Array = _count_ones(a)
    return 8 * a.itemsize - length if name == "clz" else length - 1


@instruction("brev.b(?:32|64)", "T = T")
def _reverse(a: Array) -> Array:
    return np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view(a.dtype)


@family("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(_: Shape, sat: str, result: str, type_: str) -> Semantics | None:
    dtype, source, target = DTYPES[result], np.iinfo(DTYPES[type_]), np.iinfo(DTYPES[result])
    low, high = max(source.min, target.min), min(source.max, target.max)
    if sat and (low, high) == (source.min, source.max):
        return None

    def fn(a: Array) -> Array:
        return (a.clip(low, high) if sat else a).astype(dtype)

    return Semantics(fn, [result], [type_], converts=True)


@instruction(f"selp.(?:{_BITS}|{_INTEGER}|f32|f64)", "T = T T pred")
def _select(a: Array, b: Array, flag: Array) -> Array:
    return (a if flag[0] else b) if flag.size == 1 else np.where(flag, a, b)


@family(f"mov.({_BITS}|b128|{_INTEGER}|f32|f64|pred)")
def _move(shape: Shape, type_: str) -> Semantics | None:
    count = max(shape, default=1)
    if count == 1:
        return Semantics(lambda a: a, [type_], [type_])
    part = f"b{bits(type_) // count}"
    if type_[0] != "b" or count not in (2, 4) or part not in DTYPES:
        return None

    def pack(*parts: Array) -> Array:
        return isa.joined(parts, max(each.size for each in parts)).view(DTYPES[type_])

    if shape[0] > 1:
        return Semantics(lambda a: isa.apart(a, part, count), [part] * count, [type_])
    return Semantics(pack, [type_], [part] * count)
