"""Values that eager rejects, though their shapes and types let tracing pass."""

import pytest
import torch
import torch.nn.functional as F

from support.compiled import Compiled, check

PROBABILITIES = {
    "input": lambda p: F.binary_cross_entropy(p, torch.zeros_like(p)),
    "target": lambda p: F.binary_cross_entropy(torch.full_like(p, 0.5), p, reduction="none"),
    "bernoulli": lambda p: torch.bernoulli(p),
}
CONSTANTS = {
    "masked_fill": (torch.float16, lambda x: x.masked_fill(x > 0, -1e9)),
    "fill": (torch.int8, lambda x: x.fill_(-129)),
    "clamp": (torch.uint8, lambda x: x.clamp(0, 300)),
    "pad": (torch.bfloat16, lambda x: F.pad(x, (1, 1), value=torch.finfo(torch.float32).min)),
    "alpha": (torch.uint8, lambda x: x.add(x, alpha=300)),
    "randint": (torch.uint8, lambda x: torch.randint_like(x, 1000)),
    "uniform": (torch.float32, lambda x: x.uniform_(3, -1)),
    "dropout": (torch.float32, lambda x: torch.native_dropout(x, 1.5, True)),
    "smooth_l1": (torch.float32, lambda x: F.smooth_l1_loss(x, x, beta=-1.0)),
    "celu": (torch.float32, lambda x: F.celu(x, 0.0)),
    "max": (torch.float32, lambda x: x[:0].max()),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_probability_must_be_one(target, name):
    if name == "bernoulli" and target != "cpu":
        pytest.skip("on a GPU that is ATen's call")
    compiled, p = Compiled(PROBABILITIES[name], target), torch.linspace(0, 1, 37)
    compiled(p)
    assert compiled.report.kernels and not compiled.report.fallbacks
    for wrong in (1.001, -0.001, torch.nan):
        p[-1] = wrong
        with pytest.raises(RuntimeError, match="probability is not between 0 and 1"):
            compiled(p)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_cross_entropy_is_eagers_up_to_both_ends(target, reduction):
    def fn(x, y, weight):
        return F.binary_cross_entropy(x, y, weight, reduction=reduction)

    x = torch.linspace(0, 1, 5 * 37).view(5, 37).requires_grad_()
    check(fn, x, torch.rand(5, 37), torch.rand(37), target=target, check=True)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_bad_constant_raises_eagers_error(name):
    dtype, fn = CONSTANTS[name]
    messages = []
    for run in (fn, Compiled(fn)):
        with pytest.raises(RuntimeError) as caught:
            run(torch.ones(9, dtype=dtype))
        messages.append(str(caught.value))
    assert messages[0] in messages[1]  # where tracing raises it, Dynamo says more


def test_numbers_that_eager_takes_stay_in_kernels():
    def fn(half, byte):
        hidden = half.masked_fill(half > 0, -65504.0).masked_fill(half < -1, -torch.inf)
        return hidden, torch.where(half > 0, half, -1e9), byte.masked_fill(byte > 3, -1) + 300

    check(fn, torch.randn(9).half(), torch.arange(9).byte())
