"""The PTX of every elementwise function, cast and generator, run on the emulator."""

import math
import os
import zlib
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from runtime.emulator.test_emulator import launch
from runtime.emulator.test_emulator_isa import rounded

from codegen import test_lanes
from remelt.codegen import targets
from remelt.codegen.emission import ptx
from remelt.codegen.emitter import casts, functions, random
from remelt.dialects.dtypes import BF16, F16, F32, F64, I32, I64
from remelt.dialects.table import FUNCTIONS

from support import accuracy, lanewise
from support.lanewise import assert_identical, dtype_of, torch_dtype

BLOCK = 64
VARIANTS = [(arch, width) for arch in (75, 80, 90, 100) for width in (1, 2, 8)]
needs_libdevice = pytest.mark.skipif(not ptx.find_ptxas(), reason="the cuda extra is not installed")


def sample(*case):
    """The GPUs and widths to try a case with: one, unless REMELT_TEST_EXHAUSTIVE is set."""
    if os.environ.get("REMELT_TEST_EXHAUSTIVE"):
        return VARIANTS
    return [VARIANTS[zlib.crc32(repr(case).encode()) % len(VARIANTS)]]


def run(body, tensors, arch, width):
    target = targets.resolve(f"cuda:sm_{arch}")
    llvm_ir, result = lanewise.build(body, [dtype_of(t) for t in tensors], width, target)
    count, step = len(tensors[0]), width * BLOCK
    padded = [torch.cat([t, t[:1].expand(-count % step)]) for t in tensors]
    out = torch.empty(len(padded[0]), dtype=torch_dtype(result))
    code = ptx.emit_ptx(llvm_ir, target)
    launch(code, *padded, out, grid=len(out) // step, block=BLOCK, arch=arch, scalars=bytes(8))
    return out[:count]


def expected_exactly(name, dtype, args):
    if name == "where":
        return torch.tensor(
            [a if c else b for c, a, b in zip(*(x.tolist() for x in args), strict=True)],
            dtype=torch_dtype(dtype),
        )
    if name == "fma":
        wide = torch_dtype(dtype.computed_in)
        return fused(*(x.to(wide) for x in args)).to(args[0].dtype)
    return (test_lanes.on_floats if dtype.is_float else test_lanes.on_integers)(name, dtype, args)


def fused(a, b, c):
    """Rounded once, by way of rationals."""
    result = (a.double() * b + c).to(a.dtype)
    result = torch.where(a.isfinite() & b.isfinite() & c.isinf(), c, result)
    for i, row in enumerate(zip(a.tolist(), b.tolist(), c.tolist(), strict=True)):
        if all(map(math.isfinite, row)) and row[0] and row[1]:
            x, y, z = map(Fraction, row)
            result[i] = rounded(x * y + z, f"f{8 * a.itemsize}", "rn")
    return result


@needs_libdevice
@pytest.mark.parametrize("dtype", test_lanes.GENERATED, ids=str)
def test_exact_functions(dtype):
    for name in test_lanes.EXACT:
        if dtype.kind in FUNCTIONS[name].kinds:
            args = test_lanes.combinations(dtype, FUNCTIONS[name].arity)
            if name == "where":
                args[0] = torch.arange(len(args[0])) % 3 == 0
            expected = expected_exactly(name, dtype, args)
            for variant in sample(name, str(dtype)):
                got = run(partial(functions.apply, name), args, *variant)
                assert_identical(got, expected, signed_zeros=name not in ("minimum", "maximum"))


@needs_libdevice
@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("name", accuracy.BOUNDS)
@pytest.mark.sampled
def test_transcendental_functions(name, dtype):
    kind, bound = torch_dtype(dtype), accuracy.BOUNDS[name]
    args = accuracy.arguments(name, kind, 900)
    exact = getattr(torch, name)(*(x.double() for x in args))
    for variant in sample(name, str(dtype)):
        got = run(partial(functions.apply, name), args, *variant)
        if dtype is F32 or (dtype is F64 and bound.double):
            limit = bound.single if dtype is F32 else bound.double
            assert accuracy.errors(name, got, args).max() <= limit
        elif dtype is F64:
            if name in ("sinh", "cosh"):  # eager's vector code overflows too early
                with np.errstate(all="ignore"):
                    exact = torch.from_numpy(getattr(np, name)(args[0].numpy()))
            torch.testing.assert_close(got, exact, rtol=1e-15, atol=1e-307, equal_nan=True)
        else:
            info = torch.finfo(kind)
            atol = info.tiny * (1 if name == "sigmoid" else info.eps)  # it flushes, as eager's does
            torch.testing.assert_close(
                got, exact.to(kind), rtol=info.eps, atol=atol, equal_nan=True
            )


@pytest.mark.parametrize("source", test_lanes.GENERATED, ids=str)
def test_casts(source):
    for dtype in test_lanes.GENERATED:
        x = test_lanes.castable(test_lanes.values(source, 200), dtype)
        for variant in sample(str(source), str(dtype)):
            got = run(partial(casts.cast, dtype=dtype), [x], *variant)
            assert_identical(got, x.to(torch_dtype(dtype)))


@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_value_and_every_tie(dtype, arch):
    every = torch.arange(2**16).to(torch.int16).view(torch_dtype(dtype))
    ties = (every.double() + every.roll(1).double()).div(2).float()
    assert_identical(run(partial(casts.cast, dtype=F32), [every], arch, 2), every.float())
    assert_identical(run(partial(casts.cast, dtype=dtype), [ties], arch, 2), ties.to(every.dtype))


def philox(counter, key):
    """Philox4x32-10, from the paper."""
    for _ in range(10):
        high0, low0 = divmod(counter[0] * 0xD2511F53, 2**32)
        high1, low1 = divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@pytest.mark.parametrize("consecutive", [False, True])
@pytest.mark.parametrize(("index", "start"), [(I32, 2**31 - 64), (I64, 2**40)], ids=str)
@pytest.mark.parametrize(("dtype", "digits"), [(BF16, 8), (F16, 11), (F32, 24), (F64, 53)], ids=str)
def test_philox(dtype, digits, index, start, consecutive):
    key, stream, positions = [0xA4093822, 0x299F31D0], 3, range(start, start + 64)

    def body(seed, position):
        return random.uniform(seed.emit.extract(seed, 0), stream, position, dtype, consecutive)

    def draw(p):
        high, low = (philox([p // 4 % 2**32, p >> 34, stream, n], key)[p % 4] for n in (0, 1))
        return ((high << 32 | low) >> 64 - digits) / 2**digits

    seeds = torch.full([64], key[1] << 32 | key[0])
    args = [seeds, torch.tensor(positions, dtype=torch_dtype(index))]
    for variant in sample(str(dtype), start, consecutive):
        assert run(body, args, *variant).tolist() == list(map(draw, positions))
