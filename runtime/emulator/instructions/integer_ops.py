"""Integer arithmetic, logic, bit fields and moves."""

from collections.abc import Callable

import numpy as np

from .isa import DTYPES, Array, Semantics, Shape, bits, instruction, pairwise, unsigned

Function = Callable[..., Array]

_INTEGER = "([su](?:16|32|64))"
_BITS = "(b(?:16|32|64))"
_ANY = "([bsu](?:16|32|64)|f32|f64)"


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


_BINARY: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": _high_product,
    "div": _quotient,
    "rem": _remainder,
    "min": np.minimum,
    "max": np.maximum,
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


@instruction(f"(add|sub|mul.lo|mul.hi|div|rem|min|max).{_INTEGER}()")
@instruction("(add|min|max).([su]16)(x2)")
@instruction("(and|or|xor).(b16|b32|b64|pred)()")
def _binary(_: Shape, name: str, type_: str, x2: str) -> Semantics:
    fn = pairwise(_BINARY[name], type_) if x2 else _BINARY[name]
    return Semantics(fn, [type_ + x2], [type_ + x2] * 2)


@instruction("(min|max).relu.(s32)()")
@instruction("(min|max).relu.(s16)(x2)")
def _clamped(_: Shape, name: str, type_: str, x2: str) -> Semantics:
    def fn(a: Array, b: Array) -> Array:
        return _BINARY[name](a, b).clip(min=0)

    return Semantics(pairwise(fn, type_) if x2 else fn, [type_ + x2], [type_ + x2] * 2)


@instruction("(abs|neg).(s16|s32|s64)")
@instruction(f"(not|cnot).{_BITS}")
@instruction("(not).(pred)")
def _unary(_: Shape, name: str, type_: str) -> Semantics:
    return Semantics(_UNARY[name], [type_], [type_])


@instruction(f"mad.(lo|hi).{_INTEGER}")
def _multiply_add(_: Shape, half: str, type_: str) -> Semantics:
    multiply = _BINARY[f"mul.{half}"]
    return Semantics(lambda a, b, c: multiply(a, b) + c, [type_], [type_] * 3)


@instruction("(mul|mad).wide.([su](?:16|32))")
def _wide(_: Shape, name: str, type_: str) -> Semantics:
    wide = f"{type_[0]}{2 * bits(type_)}"
    if name == "mul":
        return Semantics(lambda a, b: _widened(a) * b, [wide], [type_] * 2)
    return Semantics(lambda a, b, c: _widened(a) * b + c, [wide], [type_, type_, wide])


@instruction("(add|sub)(c)?()(.cc)?.([su](?:32|64))")
@instruction("(mad)(c)?.(lo|hi)(.cc)?.([su](?:32|64))")
def _with_carry(_: Shape, name: str, reads: str, half: str, writes: str, type_: str) -> Semantics:
    def fn(*values: Array) -> Array | tuple[Array, Array]:
        if half:
            values = (_BINARY[f"mul.{half}"](*values[:2]), *values[2:])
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


@instruction(f"(shl).{_BITS}")
@instruction("(shr).([bsu](?:16|32|64))")
def _shift(_: Shape, name: str, type_: str) -> Semantics:
    """numpy, like PTX, shifts everything out if the count is the width or more."""
    shift = np.left_shift if name == "shl" else np.right_shift
    limit = np.array([64], "u4")

    def fn(a: Array, count: Array) -> Array:
        result: Array = shift(a, np.minimum(count, limit).astype(a.dtype, copy=False))
        return result

    return Semantics(fn, [type_], [type_, "u32"])


@instruction("shf.(l|r).(wrap|clamp).b32")
def _funnel_shift(_: Shape, direction: str, mode: str) -> Semantics:
    def fn(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        count = 32 - count if direction == "l" else count
        result: Array = low >> count | high << 32 - count
        return result

    return Semantics(fn, ["b32"], ["b32", "b32", "u32"])


def _low_bits(count: Array, like: Array) -> Array:
    mask: Array = ~(~np.zeros(1, like.dtype) << count.astype(like.dtype))
    return mask


@instruction("bfe.([su](?:32|64))")
def _extract(_: Shape, type_: str) -> Semantics:
    def fn(a: Array, position: Array, length: Array) -> Array:
        position, length = (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        mask = _low_bits(length, a)
        field: Array = a >> position & mask
        if type_[0] == "u":
            return field
        return np.where((a >> position + length - 1 & 1 == 1) & (length != 0), field | ~mask, field)

    return Semantics(fn, [type_], [type_, "u32", "u32"])


@instruction("bfi.(b32|b64)")
def _insert(_: Shape, type_: str) -> Semantics:
    def fn(field: Array, base: Array, position: Array, length: Array) -> Array:
        position = (position & 255).astype(base.dtype)
        mask = _low_bits(length & 255, base) << position
        result: Array = base & ~mask | field << position & mask
        return result

    return Semantics(fn, [type_], [type_, type_, "u32", "u32"])


@instruction("prmt.b32")
def _permute(_: Shape) -> Semantics:
    def fn(a: Array, b: Array, selectors: Array) -> Array:
        pool, result = b.astype("u8") << 32 | a, np.zeros(1, "u4")
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (pool >> (selector & 7) * 8).astype("u4") & 255
            if (wants_sign := selector & 8 != 0).any():
                byte = np.where(wants_sign, (byte >> 7) * 255, byte)
            result = result | byte << 8 * i
        return result

    return Semantics(fn, ["b32"], ["b32"] * 3)


@instruction("lop3.b32")
def _lookup_table(_: Shape) -> Semantics:
    def fn(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, "u4")
        for row in range(8):
            if table[0] >> row & 1:
                x, y, z = (v if row & bit else ~v for v, bit in ((a, 4), (b, 2), (c, 1)))
                result = result | x & y & z
        return result

    return Semantics(fn, ["b32"], ["b32"] * 4)


def _bit_length(a: Array) -> Array:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | a >> step
    return np.bitwise_count(a).astype("u4")


@instruction("(popc|clz).(b32|b64)")
@instruction("(bfind).(u32|u64)")
def _count(_: Shape, name: str, type_: str) -> Semantics:
    functions: dict[str, Function] = {
        "popc": lambda a: np.bitwise_count(a).astype("u4"),
        "clz": lambda a: bits(type_) - _bit_length(a),
        "bfind": lambda a: _bit_length(a) - 1,
    }
    return Semantics(functions[name], ["u32"], [type_])


@instruction("brev.(b32|b64)")
def _reverse(_: Shape, type_: str) -> Semantics:
    def fn(a: Array) -> Array:
        return np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view(a.dtype)

    return Semantics(fn, [type_], [type_])


@instruction("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(_: Shape, sat: str, result: str, type_: str) -> Semantics | None:
    dtype, source, target = DTYPES[result], np.iinfo(DTYPES[type_]), np.iinfo(DTYPES[result])
    low, high = max(source.min, target.min), min(source.max, target.max)
    if sat and (low, high) == (source.min, source.max):
        return None

    def fn(a: Array) -> Array:
        return (a.clip(low, high) if sat else a).astype(dtype)

    return Semantics(fn, [result], [type_], converts=True)


@instruction(f"selp.{_ANY}")
def _select(_: Shape, type_: str) -> Semantics:
    def fn(a: Array, b: Array, flag: Array) -> Array:
        return (a if flag[0] else b) if flag.size == 1 else np.where(flag, a, b)

    return Semantics(fn, [type_], [type_, type_, "pred"])


@instruction("mov.([bsu](?:16|32|64)|f32|f64|pred)")
def _move(shape: Shape, type_: str) -> Semantics | None:
    count = max(shape, default=1)
    if count == 1:
        return Semantics(lambda a: a, [type_], [type_])
    width = bits(type_) // count
    if type_[0] != "b" or count not in (2, 4) or width < 8:
        return None
    part, whole = f"b{width}", DTYPES[type_]

    def unpack(a: Array) -> list[Array]:
        return [(a >> width * i).astype(DTYPES[part]) for i in range(count)]

    def pack(*parts: Array) -> Array:
        result = parts[0]
        for i in range(1, count):
            result = result | parts[i].astype(whole) << width * i
        return result

    if shape[0] > 1:
        return Semantics(unpack, [part] * count, [type_])
    return Semantics(pack, [type_], [part] * count)


@instruction("mov.b128")
def _move_quadword(shape: Shape) -> Semantics | None:
    count = max(shape, default=1)
    if count not in (1, 2, 4):
        return None
    part = f"b{128 // count}"

    def unpack(a: Array) -> Array:
        return a.view(DTYPES[part]).reshape(-1, count).T.copy()

    def pack(*parts: Array) -> Array:
        return np.stack(np.broadcast_arrays(*parts), axis=1).view(DTYPES["b128"]).ravel()

    if shape[0] > 1:
        return Semantics(unpack, [part] * count, ["b128"])
    return Semantics(pack, ["b128"], [part] * count)
