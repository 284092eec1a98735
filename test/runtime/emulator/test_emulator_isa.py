"""What single instructions compute, by the PTX ISA, and which of them ptxas would take."""

import itertools
import math
import operator
import random
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from runtime.emulator.test_emulator import kernel, launch

from remelt.codegen.emission import ptx
from remelt.runtime.emulator import InvalidPtx, emulated_driver

NAN, INF = math.nan, math.inf
FORMATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}  # digits, emax
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, type_, mode):
    """IEEE 754's rounding of a rational."""
    digits, highest = FORMATS[type_]
    if not exact:
        return -0.0 if mode == "rm" else 0.0
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, 1 - highest) - digits + 1)
    size, largest = abs(MODES[mode](exact / unit) * unit), (2 - 2 ** (1 - digits)) * 2.0**highest
    if size > largest:
        size = INF if mode in ("rn", "rp" if exact > 0 else "rm") else largest
    return float(size) if exact > 0 else -float(size)


def width(type_):
    return 1 if type_ == "pred" else int(re.search(r"\d+", type_)[0])


def encode(value, type_):
    if type_ == "bf16":
        return encode(value, "f32") >> 16
    if type_ in FORMATS:
        return int(np.array(value, f"f{width(type_) // 8}").view(f"u{width(type_) // 8}"))
    return int(value) % 2 ** width(type_)


def decode(word, type_):
    if type_ == "bf16":
        return decode(word << 16, "f32")
    if type_ in FORMATS:
        return float(np.array(word, f"u{width(type_) // 8}").view(f"f{width(type_) // 8}"))
    return word - (word >> width(type_) - 1 << width(type_)) * (type_[0] == "s")


def compute(text, signature, rows):
    """Run `text` with a thread for each row. It has operands a, b, c and e, and the result d."""
    result, *operands = signature.split()
    lines = ["mad.wide.u32 %rd0, %r0, 32, %rd0;", "mad.wide.u32 %rd1, %r0, 8, %rd1;"]
    for n, (name, type_) in enumerate(zip("abce", operands, strict=False)):
        lines.append(f".reg .{'pred' if type_ == 'pred' else f'b{width(type_)}'} {name};")
        load = f"ld.global.b{max(width(type_), 8)} {{}}, [%rd0+{8 * n}];"
        is_flag = type_ == "pred"
        lines.append(
            load.format("%r1" if is_flag else name) + f"setp.ne.u32 {name}, %r1, 0;" * is_flag
        )
    if result == "pred":
        lines += [".reg .pred d;", f"{text};", "selp.u32 %r1, 1, 0, d; st.global.u32 [%rd1], %r1;"]
    else:
        lines += [
            f".reg .b{width(result)} d;",
            f"{text};",
            f"st.global.b{width(result)} [%rd1], d;",
        ]
    words = [([*map(encode, row, operands), 0, 0, 0, 0])[:4] for row in rows]
    given, out = torch.tensor(words, dtype=torch.uint64), torch.zeros(len(rows), dtype=torch.uint64)
    launch(kernel("\n".join(lines), arch=100), given, out, block=len(rows), arch=100)
    return [decode(word, result) for word in out.tolist()]


def check(text, signature, rows, answers):
    result = signature.split()[0]
    for start in range(0, len(rows), 1024):
        some, wanted = rows[start : start + 1024], answers[start : start + 1024]
        for row, got, answer in zip(some, compute(text, signature, some), wanted, strict=True):
            # repr tells the zeros apart, and not the NaNs
            assert repr(got) == repr(decode(encode(answer, result), result)), (text, row)


def integers(type_):
    n, generator = width(type_), random.Random(0)
    edges = [0, 1, 2, 7, -1, -7, 2 ** (n - 1), 2 ** (n - 1) - 1, 2 ** (n // 2) + 1]
    return [decode(x % 2**n, type_) for x in edges + [generator.getrandbits(n) for _ in range(7)]]


def floats(type_, count):
    """Finite and not zero: the edges, any bits, and numbers close enough to cancel."""
    generator, digits = random.Random(0), FORMATS[type_][0]
    one, infinity = encode(1.0, type_), encode(INF, type_)
    words = [1, 3, 2 ** (digits - 1), one, one + 1, one - 1, infinity - 1]
    words += [generator.randrange(1, infinity) for _ in range(count)]
    words += [one + generator.randrange(-(2**digits), 2**digits) for _ in range(count)]
    return [sign * decode(word, type_) for word in words for sign in (1, -1)]


def truncated(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("type_", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(type_):
    n, values = width(type_), integers(type_)
    pairs = list(itertools.product(values, values))
    for name, fn in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> n,
        "div": truncated,
        "rem": lambda a, b: a - b * truncated(a, b),
        "min": min,
        "max": max,
    }.items():
        rows = [(a, b) for a, b in pairs if b or name not in ("div", "rem")]
        check(f"{name}.{type_} d, a, b", f"{type_} " * 3, rows, [fn(*row) for row in rows])
    check(
        f"mad.hi.{type_} d, a, b, a", f"{type_} " * 3, pairs, [(a * b >> n) + a for a, b in pairs]
    )
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        answers = [getattr(operator, name)(*pair) for pair in pairs]
        check(f"setp.{name}.{type_} d, a, b", f"pred {type_} {type_}", pairs, answers)
    if n < 64:
        signature = f"{type_[0]}{2 * n} {type_} {type_}"
        check(f"mul.wide.{type_} d, a, b", signature, pairs, [a * b for a, b in pairs])
    rows = list(itertools.product(values, [0, 1, n - 1, n, n + 1, 256, 2**16, 2**32 - 1]))
    signature = f"{type_} {type_} u32"
    check(f"shr.{type_} d, a, b", signature, rows, [a >> min(b, n) for a, b in rows])
    check(f"shl.b{n} d, a, b", signature, rows, [a << min(b, n) for a, b in rows])


@pytest.mark.parametrize("type_", ["s32", "u32", "s64", "u64"])
def test_bit_fields(type_):
    n = width(type_)
    places = [0, 1, 5, n - 1, n, 200, 259]
    rows = list(itertools.product(integers(type_), places, places))

    def extract(a, position, length):
        position, length = position & 255, length & 255
        sign = type_[0] == "s" and length and a >> min(position + length - 1, n - 1) & 1
        inside = range(min(length, n - position))
        return sum((a >> position + i & 1 if i in inside else sign) << i for i in range(n))

    def insert(a, position, length):
        mask = (1 << (length & 255)) - 1 << (position & 255)
        return 0x5A5A5A5A & ~mask | a << (position & 255) & mask

    signature = f"{type_} {type_} u32 u32"
    check(f"bfe.{type_} d, a, b, c", signature, rows, [extract(*row) for row in rows])
    check(f"bfi.b{n} d, a, 0x5A5A5A5A, b, c", signature, rows, [insert(*row) for row in rows])


EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize(
    ("type_", "mode"), [("f16", "rn"), ("bf16", "rn"), *itertools.product(["f32", "f64"], MODES)]
)
def test_float_arithmetic_rounds_once(type_, mode):
    values, generator = floats(type_, 20), random.Random(1)
    pairs = [*itertools.product(values[:14], repeat=2)]
    pairs += [generator.choices(values, k=2) for _ in range(300)]
    triples = [(a, b, generator.choice(values)) for a, b in pairs]
    triples += [(a, b, -rounded(Fraction(a) * Fraction(b), type_, "rz")) for a, b in pairs]
    for name, fn in EXACT.items():
        if name != "div" or width(type_) > 16:
            rows, operands = (triples, "a, b, c") if name == "fma" else (pairs, "a, b")
            answers = [rounded(fn(*map(Fraction, row)), type_, mode) for row in rows]
            check(f"{name}.{mode}.{type_} d, {operands}", f"{type_} " * 4, rows, answers)


@pytest.mark.parametrize("mode", MODES)
def test_conversions(mode):
    whole = ["s16", "u16", "s32", "u32", "s64", "u64"]
    narrowing = [(a, b) for a, b in itertools.permutations(FORMATS, 2) if width(a) < width(b)]
    for result, type_ in [*itertools.product(FORMATS, whole), *narrowing]:
        values = floats(type_, 20) if type_ in FORMATS else integers(type_)[1:]
        answers = [rounded(Fraction(x), result, mode) for x in values]
        check(f"cvt.{mode}.{result}.{type_} d, a", f"{result} {type_}", [*zip(values)], answers)
    for result, type_ in itertools.product(whole, FORMATS):
        values = [*floats(type_, 20), 0.5, 1.5, 2.5, -2.5, 32768.0]
        low, high = min(integers(result)), max(integers(result))
        answers = [min(max(MODES[mode](x), low), high) for x in values]
        check(f"cvt.{mode}i.{result}.{type_} d, a", f"{result} {type_}", [*zip(values)], answers)


TINY = 2.0**-149
CARRIES = "add.cc.u32 %r1, a, b; addc.cc.u32 %r1, c, 0; addc.u32 d, 0, 0"
# The text, its signature, and rows of the operands followed by the answer.
CASES = [
    ("abs.s32 d, a", "s32 s32", (-5, 5), (-(2**31), -(2**31))),
    ("cnot.b32 d, a", "b32 b32", (0, 1), (9, 0)),
    ("popc.b64 d, a", "u32 b64", (0, 0), (2**63 + 5, 3)),
    ("clz.b32 d, a", "u32 b32", (0, 32), (1, 31), (2**31, 0)),
    ("clz.b64 d, a", "u32 b64", (0, 64), (2**32, 31)),
    ("bfind.u32 d, a", "u32 u32", (0, 2**32 - 1), (6, 2)),
    ("brev.b32 d, a", "b32 b32", (0x00000001, 0x80000000), (0x12345678, 0x1E6A2C48)),
    ("shf.l.wrap.b32 d, a, b, c", "b32 b32 b32 u32", (0xA << 28, 1, 36, 0x1A), (7, 9, 32, 9)),
    ("shf.l.clamp.b32 d, a, b, c", "b32 b32 b32 u32", (7, 9, 36, 7)),
    ("shf.r.wrap.b32 d, a, b, c", "b32 b32 b32 u32", (0x10, 3, 4, 0x30000001), (7, 9, 32, 7)),
    ("shf.r.clamp.b32 d, a, b, c", "b32 b32 b32 u32", (7, 9, 40, 9)),
    (
        "prmt.b32 d, 0x33221100, 0x776655C4, a",
        "b32 b32",
        (0x0123, 0x00112233),
        (0xFFFF7531, 0x77553311),
        (0xCC94, 0xFFFF00C4),
    ),
    ("lop3.b32 d, a, b, c, 0x1A", "b32 b32 b32 b32", (0xF0, 0xCC, 0xAA, 0x1A)),
    (CARRIES, "u32 u32 u32 u32", (-1, 1, -1, 1), (-1, 0, -1, 0), (-1, 1, 5, 0)),
    ("sub.cc.u32 %r1, a, b; subc.u32 d, 9, 0", "u32 u32 u32", (0, 1, 8), (1, 1, 9)),
    ("mad.lo.cc.u32 %r1, a, b, c; madc.hi.u32 d, a, b, 0", "u32 u32 u32 u32", (-1, -1, -1, -1)),
    ("mad.wide.s32 d, a, b, c", "s64 s32 s32 s64", (-(2**31), 4, 1, 1 - 2**33)),
    ("add.s16x2 d, a, b", "b32 b32 b32", (0x0001FFFF, 0x00010001, 0x00020000)),
    ("cvt.s64.s32 d, a", "s64 s32", (-2, -2)),
    ("cvt.u64.s16 d, a", "s64 s16", (-2, -2)),
    ("cvt.s64.u32 d, a", "s64 s32", (-2, 2**32 - 2)),
    ("cvt.s32.s8 d, a", "s32 b32", (0x1280, -128)),
    ("cvt.s8.s32 d, a", "s32 b32", (0x1280, -128)),
    ("cvt.sat.u8.s32 d, a", "u32 s32", (-1, 0), (300, 255)),
    ("ld.global.s8 d, [%rd0]", "s64 b32", (0x1280, -128)),
    ("ld.global.u16 d, [%rd0+2]", "u32 b32", (0x80001111, 0x8000)),
    ("mov.b64 d, {a, b}", "b64 b32 b32", (1, 2, 2 << 32 | 1)),
    ("mov.b32 {_, d}, a", "b16 b32", (0x12345678, 0x1234)),
    (".reg .b128 q; mov.b128 q, {a, b}; mov.b128 {_, d}, q", "b64 b64 b64", (1, 2, 2), (3, 4, 4)),
    (".reg .b128 q; ld.global.b128 q, [%rd0]; mov.b128 {_, d}, q", "b64 b64 b64", (1, 2, 2)),
    ("selp.b32 d, 4, 5, a", "b32 pred", (1, 4), (0, 5)),
    (
        "setp.lt.and.s32 %p0|d, a, b, !c",
        "pred s32 s32 pred",
        (2, 1, 0, 1),
        (2, 1, 1, 0),
        (0, 1, 0, 0),
    ),
    ("setp.ne.f32 d, a, b", "pred f32 f32", (NAN, 1, 0), (0.0, -0.0, 0), (1, 2, 1)),
    ("setp.neu.f32 d, a, b", "pred f32 f32", (NAN, 1, 1), (1, 1, 0)),
    ("setp.leu.bf16 d, a, b", "pred bf16 bf16", (NAN, 1, 1), (-1, -2, 0), (-2, -1, 1)),
    ("setp.eq.ftz.f32 d, a, b", "pred f32 f32", (TINY, 0, 1)),
    ("set.lt.u32.f32 d, a, b", "u32 f32 f32", (1, 2, 2**32 - 1), (NAN, 2, 0)),
    ("testp.normal.f32 d, a", "pred f32", (0, 1), (TINY, 0), (INF, 0), (1, 1)),
    ("min.f32 d, a, b", "f32 f32 f32", (NAN, 1, 1), (0.0, -0.0, -0.0), (NAN, NAN, NAN)),
    ("max.f64 d, a, b", "f64 f64 f64", (1, NAN, 1), (0.0, -0.0, 0.0), (-0.0, 0.0, 0.0)),
    ("max.NaN.f16 d, a, b", "f16 f16 f16", (1, NAN, NAN), (-1, -2, -1)),
    ("copysign.f32 d, a, b", "f32 f32 f32", (-0.0, 3, -3), (2, -3, 3)),
    ("add.ftz.f32 d, a, b", "f32 f32 f32", (-TINY, -TINY, -0.0)),
    ("mul.ftz.f32 d, a, b", "f32 f32 f32", (2.0**-126, -0.5, -0.0)),
    ("add.sat.f32 d, a, b", "f32 f32 f32", (1, 1, 1), (NAN, 1, 0.0), (-2, 1, 0.0)),
    ("fma.rn.f64 d, a, b, c", "f64 f64 f64 f64", (1e308, 1e9, -INF, -INF), (0, INF, 1, NAN)),
    (
        "fma.rn.f32 d, a, b, c",
        "f32 f32 f32 f32",
        (1 + 2**-12, 1 + 2**-12, 2**-80, 1 + 4097 / 2**23),
    ),
    ("fma.rn.f32.f16 d, a, b, c", "f32 f16 f16 f32", (60000, 2, 0.5, 120000.5)),
    ("sub.rn.f32.bf16 d, a, b", "f32 bf16 f32", (1, 2**-20, 1 - 2**-20)),
    ("add.rn.f16x2 d, a, b", "b32 b32 b32", (0x3C004000, 0x3C003C00, 0x40004200)),
    ("cvt.rn.bf16x2.f32 d, a, b", "b32 f32 f32", (1, -2, 0x3F80C000), (NAN, 0, 0x7FFF0000)),
    ("cvt.rn.relu.f16.f32 d, a", "f16 f32", (-1, 0.0), (NAN, NAN)),
    ("cvt.rni.f32.f32 d, a", "f32 f32", (2.5, 2), (-0.5, -0.0)),
    ("cvt.rzi.s32.f32 d, a", "s32 f32", (NAN, 0), (INF, 2**31 - 1), (-INF, -(2**31))),
    ("cvt.rzi.s32.f64 d, a", "s32 f64", (NAN, -(2**31))),
    ("cvt.rzi.u64.f32 d, a", "u64 f32", (NAN, 2**63)),
    ("sqrt.rn.f32 d, a", "f32 f32", (-0.0, -0.0), (-1, NAN), (9, 3)),
    ("ex2.approx.f32 d, a", "f32 f32", (-INF, 0), (-149, TINY), (3, 8)),
    ("ex2.approx.ftz.f32 d, a", "f32 f32", (-127, 0), (TINY, 1)),
    ("lg2.approx.f32 d, a", "f32 f32", (-0.0, -INF), (-1, NAN), (8, 3)),
    ("rcp.approx.ftz.f32 d, a", "f32 f32", (-TINY, -INF), (2.0**127, 0)),
    ("rcp.approx.ftz.f64 d, a", "b64 f64", (3, 0x3FD55555 << 32)),
    ("div.approx.f32 d, a, b", "f32 f32 f32", (2.0**127, 2.0**127, 0), (6, 3, 2)),
    ("mov.u32 d, WARP_SZ", "u32", (32,)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split()[0])
def test_edge_cases(case):
    text, signature, *rows = case
    check(text, signature, [row[:-1] for row in rows], [row[-1] for row in rows])


@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
@pytest.mark.parametrize("segment", [32, 8])
@pytest.mark.parametrize("varies", [False, True])
def test_shuffles(mode, segment, varies):
    """As `__shfl_sync` and its kin, with their `width`. Out of range, a lane keeps its value."""

    def source(thread, b):
        first = thread - thread % segment
        found = {
            "up": thread - b,
            "down": thread + b,
            "bfly": thread ^ b,
            "idx": first + b % segment,
        }
        is_valid = found[mode] >= first if mode == "up" else found[mode] < first + segment
        return found[mode] if is_valid else ~thread

    rows = [(t, t * 7 % 32 if varies else 5) for t in range(64)]
    control = 32 - segment << 8 | (0 if mode == "up" else 31)
    text = (
        f"shfl.sync.{mode}.b32 d|%p0, a, {'b' if varies else 5}, {control}, -1; @!%p0 not.b32 d, d"
    )
    check(text, "s32 s32 u32", rows, [source(*row) for row in rows])


@pytest.mark.parametrize(
    ("text", "result", "answers"),
    [
        ("vote.sync.ballot.b32 d, a, -1", "b32", [0xFFFFFFFF, 0x00000003, 0]),
        ("vote.sync.ballot.b32 d, !a, -1", "b32", [0, 0xFFFFFFFC, 0xFF]),
        ("vote.sync.all.pred d, a, -1", "pred", [1, 0, 0]),
        ("vote.sync.any.pred d, a, -1", "pred", [1, 1, 0]),
        ("vote.sync.uni.pred d, a, -1", "pred", [1, 0, 1]),
        ("activemask.b32 d", "b32", [-1, -1, 0xFF]),
        ("redux.sync.add.s32 d, %r0, -1", "s32", [496, 1520, 540]),
        ("redux.sync.min.u32 d, %r0, -1", "u32", [0, 32, 64]),
        ("bar.red.popc.u32 d, 0, a", "u32", [34] * 3),
        ("bar.red.and.pred d, 0, a", "pred", [0] * 3),
        ("bar.red.or.pred d, 0, a", "pred", [1] * 3),
    ],
)
def test_votes(text, result, answers):
    """Two warps and a quarter, in which the first 34 threads vote yes."""
    rows = [(t < 34,) for t in range(72)]
    check(text, f"{result} pred", rows, [answers[t // 32] for t in range(72)])


@pytest.mark.parametrize(
    ("name", "type_", "start", "operands", "seen"),
    [
        ("add.u64", "u64", 2**32 - 1, "1", [2**32, 2**32 + 1, 2**32 + 2]),
        ("min.s32", "s32", 0, "-3", [-3, -3, -3]),
        ("max.u32", "s32", 0, "-3", [-3, -3, -3]),
        ("inc.u32", "u32", 0, "2", [1, 2, 0]),
        ("dec.u32", "u32", 1, "5", [0, 5, 4]),
        ("exch.b32", "b32", 9, "%r0", [0, 1, 2]),
        ("xor.b32", "b32", 6, "3", [5, 6, 5]),
        ("cas.b32", "b32", 1, "%r0, 2", [1, 2, 2]),
        ("cas.b32", "b32", 7, "7, %r0", [0, 0, 0]),
        ("add.f32", "f32", TINY, "0f00000001", [0, 0, 0]),  # global memory flushes
        ("add.f64", "f64", 5e-324, "0d0000000000000001", [1e-323, 1.5e-323, 2e-323]),
        ("add.noftz.f16", "f16", 2047, "b", [2048, 2048, 2048]),
        ("add.noftz.bf16", "bf16", 255, "b", [256, 256, 256]),
    ],
)
def test_atomics_take_turns(name, type_, start, operands, seen):
    text = f"ld.param.u64 %rd2, [first]; atom.global.{name} d, [%rd2], {operands}"
    check(text, f"{type_} " * 3, [(start, 1)] * 4, [start, *seen])


# Each takes the same operands on either side of the line between legal and not.
FORMS = {
    "%h, %h, %h": "{add,mul,max}{,.rn,.rz}{,.ftz}{,.sat,.NaN}.{f16,bf16} {add,div}.{s16,b16}",
    "%h, %h, %h, %h": "fma{,.rn}{,.ftz}{,.sat,.relu}.{f16,bf16}",
    "%h, %h": "{ex2,tanh}.approx{,.ftz}.{f16,bf16} {abs,not}.{s16,u16,b16,bf16}",
    "%h, %r": "cvt{,.rn,.rm,.rni}{,.sat,.relu}.{f16,bf16,s16}.{f32,s32}",
    "%r, %h": "cvt{,.rn,.rzi}{,.sat}.{f32,s32}.{f16,bf16,s16}",
    "%r, %r, %r": """{add,min,div}{,.rn}{,.ftz}{,.NaN}.{f32,s32,f16x2,bf16x2,s16x2}
        cvt.rn.{f16x2,bf16x2}.f32 redux.sync.{add,and}.{s32,b32}
        mul{,.lo,.wide}.s32 shl.{b32,u32}""",
    "%r, %h, %r": "add.rn.f32.{f16,bf16} add.s32",
    "%r, %f, %r": "add.{f32,s32} and.b32",
    "%d, %d, %d": "{add,min}{,.ftz}.{f64,f32x2,u64}",
    "%p, %r, %r": "setp.{eq,lt,lo,ltu}.{b32,u32,s32,f32}",
    "%r, [%d]": """ld{,.volatile,.relaxed,.acquire.gpu,.release.gpu}{,.global,.shared}.b32
        ld.{global,shared}{.nc,.cs,.wt,.L1::evict_last,.L2::evict_last,.L2::256B}.b32""",
    "{%d, %d, %d, %d}, [%d]": "ld.{global,shared}.{v4,v2}.b64",
    "[%d], %r": "st{,.volatile}.{global,const}{,.nc,.cs}.b32 red{,.acquire}.{add,exch}.{u32,b32}",
    "%h, [%d], %h": "atom.global.add{,.noftz}.{f16,bf16,u16}",
    "%d, [%d], %d": "atom{,.relaxed.gpu,.volatile}{.global,.local}.{add,max,inc}.{u64,s64,f64}",
    "": "griddepcontrol.wait membar.{gl,gpu} fence.{sc,acq_rel,release}.gpu frobnicate",
}


def expand(pattern):
    parts = re.split(r"\{(.*?)\}", pattern)
    return map("".join, itertools.product(*(part.split(",") for part in parts)))


@pytest.mark.skipif(not ptx.find_ptxas(), reason="the cuda extra is not installed")
@pytest.mark.parametrize("arch", [75, 80, 90, 100])
def test_it_refuses_what_ptxas_refuses(arch):
    registers = ".reg .b16 %h; .reg .b32 %r; .reg .f32 %f; .reg .b64 %d; .reg .pred %p;\n"
    driver, lines = emulated_driver(arch), []
    for operands, patterns in FORMS.items():
        lines += [f"{name} {operands};" for each in patterns.split() for name in expand(each)]
    code = kernel(registers + "\n".join(lines), arch=arch)
    with pytest.raises(RuntimeError) as report:
        ptx.assemble(code, f"sm_{arch}")
    numbers = re.findall(r"line (\d+); error", str(report.value))
    refused = set()
    for line in lines:
        try:
            driver.function(driver.load(kernel(registers + line, arch=arch)), "kernel")
        except InvalidPtx:
            refused.add(line)
    assert refused == {code.splitlines()[int(n) - 1] for n in numbers}
    assert 100 < len(refused) < len(lines) - 100
