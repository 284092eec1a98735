"""A few rows by quantised weights: one pass over the packed bytes, and no dequantised copy."""

import pytest
import torch
import torch.nn.functional as F
from gpu_programs import DECODING, int8

from remelt.runtime.emulator import emulated_driver

from support.compiled import Compiled, agree, check

EMULATE = "emulate:sm_90"


def assert_reads_once(fn, args):
    compiled, weights = Compiled(fn, EMULATE), args[1]
    with emulated_driver(90).record() as launches:
        agree(compiled, fn, args)
    (product,) = (x for x in launches if x.kernel.startswith("reduction"))
    (operand,) = (x for x in product.operands if x[1] == weights.nbytes)
    read = product.of_operand(operand, "load")
    assert read.bytes == weights.nbytes and read.is_coalesced and read.bytes >= 256 * read.requests
    assert sum(x.stores.bytes for x in launches) < weights.nbytes / 2
    assert not compiled.report.fallbacks and not compiled.report._library


@pytest.mark.parametrize("name", DECODING)
def test_weights_are_read_once_in_vectors(name):
    assert_reads_once(*DECODING[name](side=512))


def test_words_that_lie_along_the_columns():
    def fn(x, packed, scales):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
        return x @ (((packed[:, None] >> shifts & 15) - 8).view(256, 384) * scales)

    packed = torch.randint(-(2**31), 2**31, (32, 384), dtype=torch.int32)
    assert_reads_once(fn, (torch.randn(2, 256), packed, torch.randn(384)))


def test_atens_operator_for_int8_weights():
    _, args = int8(3, side=256)
    assert_reads_once(torch.ops.aten._weight_int8pack_mm, args)


def test_a_bias_odd_sizes_and_a_gradient():
    def fn(x, w, bias):
        return F.linear(x, w.to(x.dtype) / 64, bias).relu()

    weights = torch.randint(-128, 128, (37, 101), dtype=torch.int8)
    x = torch.randn(3, 101, requires_grad=True)
    assert not check(fn, x, weights, torch.randn(37), target=EMULATE).report._library


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
def test_the_ends_of_a_type_are_converted_exactly(dtype):
    ends = torch.tensor([[torch.iinfo(dtype).min], [torch.iinfo(dtype).max]], dtype=dtype)
    got = Compiled(lambda x, w: x @ w.float().T, EMULATE)(torch.ones(1, 16), ends.repeat(1, 16))
    assert torch.equal(got, 16.0 * ends.T)


def test_many_rows_are_the_librarys():
    fn, args = int8(9, side=64)
    assert check(fn, *args, target=EMULATE).report._library
