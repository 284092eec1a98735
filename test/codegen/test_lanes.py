"""Exact functions, casts and the emitter's helpers, against eager."""

import math
import operator
from functools import partial

import numpy as np
import pytest
import torch

from remelt.codegen.emitter import casts, functions
from remelt.codegen.emitter.lanes import representable
from remelt.dialects import dtypes
from remelt.dialects.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U8, U16, U32, U64
from remelt.dialects.table import FUNCTIONS
from remelt.dialects.target import Target

from support import accuracy, lanewise
from support.lanewise import assert_identical, run, torch_dtype

GENERATED = [dtype for dtype in dtypes.ALL if dtype.is_generated]
EXACT = [name for name in FUNCTIONS if name not in (*accuracy.BOUNDS, "gcd", "recurrence")]


def values(dtype, count=24):
    """The edges of a type, and some others."""
    generator, kind = torch.Generator().manual_seed(0), torch_dtype(dtype)
    if dtype is BOOL:
        return torch.tensor([False, True])
    if dtype.is_float:
        edges = torch.cat([accuracy.special_values(kind), torch.tensor([2.5, -7, 300.7]).to(kind)])
    else:
        whole = [0, 1, -1, 2, -2, 3, -7, dtype.bits - 1, dtype.bits, dtype.lowest, dtype.highest]
        edges = torch.tensor([representable(x, dtype) for x in whole], dtype=kind)
    return torch.cat([edges, accuracy.random_bits(count, kind, generator)])


def castable(x, dtype):
    """Eager's cast of a float to an integer is undefined outside the range."""
    if not (x.is_floating_point() and dtype.is_integer):
        return x
    low = -1000 if dtype is U8 else dtype.lowest
    return x[(x.double() >= low) & (x.double() < dtype.highest)]


def combinations(dtype, arity):
    column = values(dtype).tolist()
    rows = torch.cartesian_prod(*[torch.arange(len(column))] * arity).reshape(-1, arity)
    rows = rows[::37] if arity == 3 and dtype is not BOOL else rows
    return [torch.tensor([column[i] for i in r], dtype=torch_dtype(dtype)) for r in rows.T.tolist()]


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def on_integers(name, dtype, args):
    """Python's answer, wrapped: eager lacks most operations on the wide unsigned types."""
    table = {
        "minimum": min,
        "maximum": max,
        "not": operator.not_ if dtype is BOOL else operator.invert,
        "shl": lambda a, b: a << b if 0 <= b < dtype.bits else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < dtype.bits else dtype.bits),
        "floordiv": lambda a, b: a // (b or 1),
        "remainder": lambda a, b: a % (b or 1),
        "truncdiv": lambda a, b: truncated(a, b or 1),
        "fmod": lambda a, b: a - truncated(a, b or 1) * (b or 1),
    }
    function = table.get(name) or getattr(operator, f"__{name}__")
    result = BOOL if FUNCTIONS[name].predicate else dtype
    answers = map(function, *(x.tolist() for x in args))
    return torch.tensor([representable(x, result) for x in answers], dtype=torch_dtype(result))


def on_floats(name, dtype, args):
    wide = [x.to(torch_dtype(dtype.computed_in)) for x in args]
    if name in ("fmod", "remainder"):  # eager's vector code fails where a / b overflows
        with np.errstate(all="ignore"):
            a, b = wide[0].numpy(), wide[1]
            result = torch.from_numpy(np.fmod(a, b.numpy()))
        if name == "remainder":
            result = torch.where((result != 0) & ((result < 0) != (b < 0)), result + b, result)
    elif name == "sqrt":  # eager's is not always correctly rounded
        with np.errstate(all="ignore"):
            result = torch.from_numpy(np.sqrt(wide[0].numpy()))
    elif name == "probability":
        result = wide[0]
    else:
        result = getattr(torch, name)(*wide)
    return result if FUNCTIONS[name].predicate else result.to(args[0].dtype)


@pytest.mark.parametrize("dtype", GENERATED, ids=str)
def test_exact_functions(dtype):
    for name in EXACT:
        if dtype.kind not in FUNCTIONS[name].kinds or name in ("where", "fma"):
            continue
        args = combinations(dtype, FUNCTIONS[name].arity)
        expected = (on_floats if dtype.is_float else on_integers)(name, dtype, args)
        for width in 1, 16:
            got = run(partial(functions.apply, name), *args, width=width)
            assert_identical(got, expected, signed_zeros=name not in ("minimum", "maximum"))


@pytest.mark.parametrize("name", ["floordiv", "truncdiv", "remainder", "fmod"])
@pytest.mark.parametrize("divisor", [7, -1, -3])
def test_division_by_a_constant(name, divisor):
    x = values(I32)
    expected = on_integers(name, I32, [x, torch.full_like(x, divisor)])
    assert_identical(run(lambda x: functions.apply(name, x, divisor), x), expected)


def test_division_reports_zero_divisors():
    def body(x):
        errors = []
        functions.apply("floordiv", 1, x, on_error=errors.append)
        return errors[0]

    assert run(body, torch.tensor([3, 0, -1])).tolist() == [False, True, False]


def test_extremum_with_a_constant_keeps_nan():
    x = values(F32)
    assert_identical(run(lambda x: functions.apply("maximum", x, 0), x), x.relu())
    assert run(lambda x: functions.apply("minimum", math.nan, x), x).isnan().all()


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
def test_only_fma_is_fused(cpu):
    lanewise.require(cpu)
    x, target = torch.tensor([1 + 2.0**-13]), f"cpu:{cpu}"
    assert run(lambda x: x * x - 1, x, target=target) == 2.0**-12
    assert run(lambda x: functions.apply("fma", x, x, -1), x, target=target) == 2.0**-12 + 2.0**-26


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_are_rounded_at_each_step(dtype):
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    got = run(lambda x: functions.apply("where", x > 0, x * x + x, -x), x)
    assert_identical(got, torch.where(x > 0, x * x + x, -x))


@pytest.mark.parametrize("source", GENERATED, ids=str)
def test_casts(source):
    for dtype in GENERATED:
        x = castable(values(source), dtype)
        assert_identical(
            run(partial(casts.cast, dtype=dtype), x, width=4), x.to(torch_dtype(dtype))
        )


@pytest.mark.parametrize("dtype", [I32, I64, U8, U16, U32, U64], ids=str)
def test_a_float_out_of_range_casts_to_a_fixed_integer(dtype):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e30])
    assert (
        run(partial(casts.cast, dtype=dtype), x).tolist()
        == [dtype.lowest or 2**63 * (dtype is U64)] * 4
    )


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3", None])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value_and_every_tie(dtype, cpu):
    if cpu:
        lanewise.require(cpu)
    target, kind = f"cpu:{cpu}" if cpu else "cpu", torch_dtype(dtype)
    every = torch.arange(2**16).to(torch.int16).view(kind)
    ties = (every.double() + every.roll(1).double()).div(2).float()
    near = [ties.nextafter(torch.tensor(end)) for end in (math.inf, -math.inf)]
    edges = torch.tensor([65519.99, 65520, 3.39e38, 3.4e38])
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([every.float(), ties, *near, edges, nans, values(F32, 5000)])
    for width in 1, 16:
        go = partial(run, width=width, target=target)
        assert_identical(go(partial(casts.cast, dtype=F32), every), every.float())
        assert_identical(go(operator.neg, every), -every)
        assert_identical(go(partial(casts.cast, dtype=dtype), x), x.to(kind))
        assert_identical(go(lambda x: casts.cast(casts.cast(x, dtype), F32), x), x.to(kind).float())


@pytest.mark.parametrize(("a", "b"), [(F32, U32), (F64, I64), (BF16, F16), (U16, BF16), (BOOL, U8)])
def test_bitcast(a, b):
    x = values(a)
    assert_identical(run(partial(casts.bitcast, dtype=b), x), x.view(torch_dtype(b)))


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_constants_round_as_tensors_do(dtype):
    numbers = [0.1, -0.0, 65519.9, 65520, 1e-8, 3.4e38, -1e39, 1 + 2**-8 + 2**-30, math.nan]
    expected = torch.tensor(numbers, dtype=torch.float64).to(torch_dtype(dtype))
    got = torch.tensor([representable(x, dtype) for x in numbers], dtype=torch.float64)
    assert_identical(got, expected.double())


def test_rearranging_lanes():
    def body(x):
        emit = x.emit
        mixed = emit.shuffle(x, emit.iota(I64, 4), [3, 5, 0, 7])
        return mixed + emit.pack([emit.extract(x, 1)] * 4) * emit.shuffle(x, x, [2])

    assert run(body, torch.tensor([10, 20, 30, 40]), width=4).tolist() == [640, 601, 610, 603]


def test_index_arithmetic():
    x = torch.arange(-20, 20, dtype=torch.int32)
    assert_identical(run(lambda x: x.emit.floordiv(x, 7), x), x // 7)
    assert_identical(run(lambda x: x.emit.floormod(x, 7), x), x % 7)
    assert_identical(run(lambda x: x.emit.imin(x.emit.imax(x, -3), 5), x), x.clamp(-3, 5))
    digits = run(lambda x: x.emit.udiv(x, 7) * 10 + x.emit.urem(x, 7), x.abs())
    assert_identical(digits, x.abs() // 7 * 10 + x.abs() % 7)


@pytest.mark.parametrize("width", [2, 8])
def test_a_gpu_unpacks_bf16_in_pairs(width):
    def body(bits):
        bits.emit.target = Target("cuda", "sm_90", 128)  # the same integer operations run here
        return casts.cast(casts.bitcast(bits, BF16), F32)

    x = values(BF16)
    assert_identical(run(body, x.view(torch.int16), width=width), x.float())
