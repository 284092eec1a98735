"""What work costs, and how that depends on the machine."""

import pytest

from remelt.dialects import dtypes, ops
from remelt.dialects.graph import Value
from remelt.transforms.analysis.costs import CostModel
from remelt.transforms.analysis.layout import Layout

from support.graphs import MIB, Function

CPU, GPU = "cpu:znver5", "cuda:sm_90"


def model(target=CPU):
    return CostModel(Function(target=target).graph)


def tensor(*shape):
    return Value(shape, dtypes.F32)


def call(target, inputs, output):
    return ops.Call([tensor(*x) for x in inputs], [tensor(*output)], target=target, args=())


def test_an_exponential_is_cheaper_to_repeat_than_to_store():
    exp = ops.Elementwise([tensor(1000)], [tensor(1000)], fn="exp")
    assert (model().time(exp), model().round_trip(exp.output)) == pytest.approx((1400, 10_000))


@pytest.mark.parametrize(
    ("target", "inputs", "output", "flops"),
    [
        ("aten.addmm.default", [(5,), (3, 4), (4, 5)], (3, 5), 2 * 3 * 4 * 5),
        ("aten.convolution.default", [(1, 2, 8, 8), (4, 2, 3, 3)], (1, 4, 6, 6), 2 * 144 * 18),
        ("aten._scaled_dot_product_attention.default", [(2, 7, 4), (2, 9, 4)], (), 4 * 56 * 9),
        ("aten.sort.default", [(3, 4), (4, 5)], (3, 5), 0),
    ],
)
def test_flops(target, inputs, output, flops):
    assert model().flops(call(target, inputs, output)) == flops


def test_a_generated_product_costs_what_the_call_does():
    product = ops.Contract([tensor(2, 3, 4), tensor(2, 4, 5)], [tensor(2, 3, 5)])
    called = call("aten.bmm.default", [(2, 3, 4), (2, 4, 5)], (2, 3, 5))
    assert (model().flops(product), model().time(product)) == (240, model().time(called))


def test_a_product_takes_less_on_a_gpu_but_never_less_than_its_traffic():
    product = call("aten.mm.default", [(512, 512)] * 2, (512, 512))
    assert 3 * MIB < model(GPU).time(product) < model(CPU).time(product) / 4


@pytest.mark.parametrize(
    ("operands", "instructions", "is_worth"), [(1, 16, True), (1, 17, False), (2, 1, False)]
)
def test_only_what_is_cheap_and_reads_little_is_repeated(operands, instructions, is_worth):
    reads = [(x, Layout.of(x)) for x in (tensor(1000) for _ in range(operands))]
    assert model().is_worth_repeating(tensor(1000), instructions, reads) is is_worth


@pytest.mark.parametrize(
    ("shape", "axis", "on_cpu", "on_gpu"),
    [((4096, 768), 1, None, None), ((4096, 768), 0, 64, 256), ((16, 1 << 16), 1, None, 8)],
)
def test_a_reduction_is_split_until_it_fills_the_machine(shape, axis, on_cpu, on_gpu):
    result = tensor(*(1 if i == axis else n for i, n in enumerate(shape)))
    node = ops.Reduce([tensor(*shape)], [result], kind="sum", axes=(axis,))
    assert [model(target).reduction_parts(node) for target in (CPU, GPU)] == [on_cpu, on_gpu]
