"""Philox depends on seed, stream and position alone, and looks independent in each."""

import functools

import pytest
import torch

from remelt.codegen.emitter import random
from remelt.dialects.dtypes import BF16, F16, F32, F64, I32, I64, U32

from support import lanewise

COUNT = 1 << 18
POSITIONS = torch.arange(COUNT)


@functools.cache
def kernel(stream, dtype, index, width, consecutive):
    def body(seed, position):
        seed = seed.emit.extract(seed, 0) if consecutive else seed
        return random.uniform(seed, stream, position, dtype, consecutive)

    return lanewise.compile_kernel(body, [I64, index], width)


def draw(seed=1, positions=POSITIONS, stream=0, dtype=F32, width=1, consecutive=False):
    seeds = torch.as_tensor(seed).expand(len(positions))
    index = lanewise.dtype_of(positions)
    return kernel(stream, dtype, index, width, consecutive)(seeds, positions)


def assert_uniform(cells, count):
    """Pearson's test, at five standard deviations on either side."""
    expected = len(cells) / count
    chi_squared = ((cells.bincount(minlength=count) - expected) ** 2).sum() / expected
    assert abs(chi_squared - (count - 1)) < 5 * (2 * (count - 1)) ** 0.5


def assert_independent(a, b):
    for scale in 2**5, 2**24:  # the highest five bits, and the lowest
        assert_uniform((a * scale).long() % 32 * 32 + (b * scale).long() % 32, 1024)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
def test_uniform_below_one(dtype):
    x = draw(dtype=dtype).double()
    assert x.min() >= 0 and x.max() < 1
    assert_uniform((x * 256).long(), 256)
    digits = {F16: 11, BF16: 8, F32: 24, F64: 53}[dtype]
    assert_uniform((x * 2.0**digits).long() % 256, 256)


@pytest.mark.parametrize("width", [1, 2, 4, 16])
def test_only_the_position_matters(width):
    positions = POSITIONS[:256] + 2**31 - 256
    expected = draw(positions=positions)
    for index, consecutive in (I32, False), (I32, True), (I64, True):
        narrowed = positions.to(lanewise.torch_dtype(index))
        assert torch.equal(draw(1, narrowed, width=width, consecutive=consecutive), expected)


def test_positions_are_independent():
    for stride in 1, 3, 768, *(2**k for k in range(1, 40, 2)), 2**16, 2**32:
        first = POSITIONS // stride * 2 * stride + POSITIONS % stride  # pairs do not overlap
        assert_independent(draw(positions=first), draw(positions=first + stride))


def test_streams_and_seeds_are_independent():
    x = draw(seed=0)
    for other in draw(0, stream=1), draw(1), draw(2**32), draw(-(2**63)):
        assert_independent(x, other)
    assert_independent(draw(1), draw(0, stream=1))
    one_place = torch.zeros_like(POSITIONS)
    assert_independent(draw(2 * POSITIONS, one_place), draw(2 * POSITIONS + 1, one_place))


def test_philox_gives_the_published_answer():
    """Random123's test vector, whose input is the digits of pi."""
    given = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]

    def body(x):
        words = [x.emit.extract(x, lane) for lane in range(6)]
        return x.emit.pack(random.philox(words[:4], words[4:]) * 2)

    got = lanewise.compile_kernel(body, [U32], 8)(torch.tensor(given, dtype=torch.uint32))
    assert got.tolist()[:4] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
