"""Which convolutions are generated, and what shares their kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remelt
from remelt.dialects import ops

from support.attention import step
from support.compiled import check, leaf
from support.products import Generated


def last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_bias_activation_and_residual_are_an_epilogue():
    def block(x, weight, bias):
        return x + F.gelu(F.conv2d(x, weight, bias, padding=1))

    report = check(block, last(2, 16, 9, 9), torch.randn(16, 16, 3, 3), torch.randn(16)).report
    (product,), (_,) = report.products, report.kernels
    assert product.epilogue == ("bias", "gelu", "add") and product.shape == (162, 144, 16)


def test_between_two_convolutions_a_batch_norm_needs_no_pass_of_its_own():
    model = nn.Sequential(
        nn.Conv2d(16, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 16, 3)
    )
    compiled = Generated(model)
    x = last(4, 16, 40, 40)
    torch.testing.assert_close(compiled(x), model(x))
    first, middle, second = compiled.nodes(ops.Fusion)[:3]
    assert [node.kind for node in first.body.all(ops.Reduce)] == ["welford"]
    assert first.body.all(ops.Convolve) and second.body.all(ops.Convolve)
    assert max(y.numel for y in middle.outputs) == 32


def test_only_the_boundary_of_a_planar_model_is_transposed():
    layers = [nn.Conv2d(16, 16, 3, padding=1, groups=groups) for groups in (1, 16, 1)]
    model = nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.ReLU(), layers[2])
    with torch.no_grad():
        compiled = check(model, torch.randn(2, 16, 32, 32))
    assert compiled.schedules() == ["convolution"] * 3 + ["transpose"]


def test_a_reduction_does_not_gather_a_gradient_of_another_layout():
    compiled = check(
        lambda x, y: (x * y).sum((0, 2, 3)), last(4, 32, 16, 16), torch.randn(4, 32, 16, 16)
    )
    assert compiled.schedules()[0] == "transpose"


@pytest.mark.parametrize("group", [4, 10])
def test_a_channels_last_group_norm_has_vectors_across_its_groups(group):
    def norm(x, weight):
        return F.group_norm(x, 8, weight)

    x, weight = (last(2, 8 * group, 20, 20) + 100).requires_grad_(), leaf(8 * group)
    compiled = Generated(norm)
    got, exact = step(compiled, [x, weight]), step(norm, [x.double(), weight.double()])
    for mine, expected in zip(got, exact, strict=True):
        assert (mine - expected).abs().max() < 1e-4 * expected.abs().max()
    fusions = compiled.nodes(ops.Fusion) + compiled.nodes(ops.Fusion, "backward")
    nests = [nest["loops"] for each in fusions for nest in each.schedule["nests"]]
    large = [x for x in nests if math.prod(int(loop.split()[-1]) for loop in x) == 6400 * group]
    assert len(large) >= 4 and all(x[-1].endswith(f"parallel {8 * group}") for x in large), large


def test_a_recomputed_convolution_has_the_forwards_bits():
    def layers(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).sin(), second, stride=2).cos()

    def recomputed(*arguments):
        return torch.utils.checkpoint.checkpoint(layers, *arguments, use_reentrant=False)

    arguments = leaf(2, 32, 12, 12), leaf(32, 32, 3, 3), leaf(8, 32, 2, 2)
    saving, repeating = Generated(layers), Generated(recomputed)
    assert all(map(torch.equal, step(saving, arguments), step(repeating, arguments)))
    assert len(repeating.report.products) == len(saving.report.products) + 2


def test_the_predicted_peak_counts_its_workspace():
    report = remelt.explain(F.conv2d, last(1, 64, 30, 30), torch.randn(64, 64, 3, 3))
    assert (
        report.workspace > 36 * 64 * 64 * 4 and report.peak == report.workspace + 4 * 64 * 28 * 28
    )


@pytest.mark.parametrize(
    ("image", "weight", "settings", "reason"),
    [
        ((1, 6, 5, 5), (6, 3, 3, 3), {"groups": 2}, "its groups have neither a few channels"),
        ((1, 2, 150, 150), (2, 2, 3, 3), {"dilation": 70}, "its window would not fit"),
        ((1, 2, 30, 30), (2, 2, 2, 2), {"stride": 10}, "its strides skip most"),
        ((0, 2, 5, 5), (2, 2, 3, 3), {}, "it is empty"),
    ],
)
def test_a_call_that_stays_says_why(image, weight, settings, reason):
    compiled = check(lambda x, w: F.conv2d(x, w, **settings), leaf(*image), leaf(*weight))
    products = compiled.report.products
    assert products and all(reason in x.reason and not x.kernel for x in products)


def test_eager_refuses_too_much_output_padding():
    def grow(x, weight):
        return F.conv_transpose2d(x, weight, stride=2, output_padding=3)

    with pytest.raises(RuntimeError, match="output padding must be smaller"):
        torch.compile(grow, backend="remelt")(torch.randn(1, 4, 5, 5), torch.randn(4, 4, 2, 2))
