"""`topk` and `sort` give eager's very positions, ties and NaNs included."""

import pytest
import torch

from support.compiled import Compiled, agree, check, leaf

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, float("inf"), -float("inf"), float("nan")])


def crowded(shape, dtype=torch.float32):
    """Half of its elements have equals."""
    x = SPECIAL[torch.randint(len(SPECIAL), shape)].where(
        torch.rand(shape) < 0.5, torch.randn(shape)
    )
    return x.to(dtype) if dtype.is_floating_point else (x.nan_to_num(0, 9, -9) * 9).to(dtype)


def assert_same_bits(compiled, fn, x):
    for got, expected in zip(compiled(x), fn(x), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit(), expected.signbit())
    assert not compiled.report.fallbacks
    assert compiled.report.kernels


@pytest.mark.parametrize(
    ("shape", "count", "axis", "largest", "dtype"),
    [
        ((70, 8), 2, -1, True, torch.float32),
        ((9, 60), 2, 1, False, torch.bfloat16),
        ((6, 5, 11), 5, 1, False, torch.float64),
        ((50, 6), 1, 1, True, torch.int8),
    ],
)
def test_topk(shape, count, axis, largest, dtype):
    def fn(x):
        return x.topk(count, axis, largest)

    compiled = Compiled(fn)
    assert_same_bits(compiled, fn, crowded(shape, dtype))
    assert_same_bits(compiled, fn, (torch.randn(shape) * 40).to(dtype))


def test_topk_asks_aten_only_about_rows_with_ties(monkeypatch):
    asked, topk = [], torch.Tensor.topk
    compiled, x = Compiled(lambda x: x.topk(2)), torch.randn(50, 8)
    compiled(x)
    x[7, :2], x[9, :2] = 99, -99
    with monkeypatch.context() as patch:
        compiled(x)
        patch.setattr(torch.Tensor, "topk", lambda x, *a, **k: asked.append(x) or topk(x, *a, **k))
        compiled(x)
    assert [rows.tolist() for rows in asked] == [[x[7].tolist()]]


def test_the_lowest_integer_is_not_taken_twice():
    def fn(x):
        return x.topk(3)

    assert_same_bits(Compiled(fn), fn, torch.tensor([[-(2**31), 5, 7], [1, 2, 3]] * 50).int())


@pytest.mark.parametrize(
    ("shape", "axis", "descending", "dtype"),
    [
        ((33, 9), -1, False, torch.float32),
        ((4, 20, 3), 1, True, torch.float16),
        ((5, 17), 1, True, torch.int64),
        ((5, 6), 0, False, torch.bool),
    ],
)
def test_sort(shape, axis, descending, dtype):
    def fn(x):
        return x.sort(dim=axis, descending=descending, stable=True)

    assert_same_bits(Compiled(fn), fn, crowded(shape, dtype))


def test_a_sort_that_need_not_be_stable_has_eagers_order_too():
    def fn(x):
        return *x.sort(1), x.argsort(0, descending=True)

    compiled = Compiled(fn)
    assert_same_bits(compiled, fn, crowded((20, 30)))
    assert_same_bits(compiled, fn, torch.randn(20, 30))


def test_a_router_and_its_gradient_with_any_number_of_tokens():
    def route(logits):
        weights, experts = logits.softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), experts, logits.sort()[0]

    def dynamic(logits):
        torch._check(logits.shape[1] == 8)
        return route(logits)

    compiled = check(dynamic, leaf(37, 8), dynamic=True, check=True)
    agree(compiled, route, (leaf(300, 8),))
    assert compiled.graphs == 1


def test_long_rows_and_an_order_that_eager_leaves_open_are_calls():
    def fn(x):
        return x.sort()[0] + 1, x[:, :9].topk(3, sorted=False)[0], x.topk(50)[0]

    check(fn, torch.randn(2, 3000), fallbacks=["aten.sort.default", "aten.topk.default"])
