"""Programs from the corners of PyTorch, which compile or fall back but never fail."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from remelt.runtime.plans import calls

from support.compiled import Compiled, agree, assert_close, check, leaf, observe, twin


def whole_graphs(compiled):
    return [each.op for each in compiled.report.fallbacks if each.op.startswith("a whole graph")]


def assert_falls_back(compiled, reason):
    (found,) = whole_graphs(compiled)
    assert reason in found


def assert_generated(compiled):
    assert compiled.report.kernels
    assert not whole_graphs(compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_a_number_meets_a_sample_under_vmap(dtype):
    fn = torch.vmap(lambda row: (row.sum() + 1, 0.1 - row[0], row[1] * True, row[2] > 0.5))
    check(fn, (torch.randn(3, 4) * 5).to(dtype).requires_grad_(dtype.is_floating_point))


def test_complex_literals_have_gradients():
    def fn(t, z):
        return torch.exp(1j * t).real * 2, torch.view_as_real((2j - z) * 1j / (1 + 2j))

    compiled = Compiled(fn)
    agree(compiled, fn, (leaf(4), leaf(4, dtype=torch.complex128)))
    assert_generated(compiled)


def test_a_nested_region_is_fused_with_what_surrounds_it():
    region = torch.compiler.nested_compile_region(lambda x, w: (x * w).sin())
    compiled = check(lambda x, w: region(region(x, w) + 1, w), leaf(5), leaf(5))
    assert compiled.schedules() == ["pointwise"]


def test_a_nested_region_in_a_side_of_a_cond():
    region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    check(lambda x: torch.cond(x.sum() > -99, lambda x: region(x), torch.cos, (x,)), leaf(5))


def test_jagged_tensors_of_changing_lengths():
    def fn(x, w):
        return F.silu(F.linear(x, w)) * 2

    def packed(fn, offsets):
        jagged = torch.nested.nested_tensor_from_jagged
        return lambda values, w: fn(jagged(values, torch.tensor(offsets)), w).values()

    compiled = torch.compile(fn, backend="remelt")
    for offsets in ([0, 3, 4, 9], [0, 2, 7]):
        agree(packed(compiled, offsets), packed(fn, offsets), (leaf(offsets[-1], 4), leaf(6, 4)))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("returns_a_view", [False, True])
def test_a_plain_subclass_keeps_its_type(returns_a_view):
    def fn(x, w):
        return (x @ w).relu() + 1, w * 2, x.t() if returns_a_view else -x

    compiled, args = Compiled(fn), (torch.randn(3, 4).as_subclass(Tagged), leaf(4, 5))
    got, expected = observe(compiled, None, args), observe(fn, None, args)
    assert list(map(type, got[0])) == [Tagged, torch.Tensor, Tagged]
    torch.testing.assert_close(got, expected)
    assert_generated(compiled)


def test_quantised_tensors():
    def fn(x):
        quantised = torch.quantize_per_tensor(x * 2, 0.1, 3, torch.qint8)
        return quantised, quantised.dequantize() + 1

    compiled, x = Compiled(fn), torch.randn(3, 9)
    assert all(map(torch.equal, compiled(x), fn(x)))
    assert_falls_back(compiled, "quantised")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_a_tensor_in_onednns_layout():
    compiled, x = Compiled(lambda x: x.relu().to_dense() + 1), torch.randn(3, 4)
    assert_close(compiled(x.to_mkldnn()), x.relu() + 1)
    assert_falls_back(compiled, "layout")


class Recurrent(nn.Module):
    def __init__(self, kind, is_mixed=False, **settings):
        super().__init__()
        self.layer, self.is_mixed = kind(3, 4, **settings), is_mixed

    def forward(self, x):
        if self.is_mixed:
            with torch.autocast("cpu"):
                return self.layer(x)[0] * 2
        return self.layer(x)[0] * 2


def run_recurrent(model, x):
    """Assert that it gives eager's results and gradients, from the same seed."""
    other, compiled = copy.deepcopy(model), Compiled(model)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.manual_seed(1)
        got = observe(compiled, model, twin([x]))
    torch.manual_seed(1)
    expected = observe(other, other, twin([x]))
    for a, b in zip([*got[0], *got[1]], [*expected[0], *expected[1]], strict=True):
        assert_close(a, b)
    return compiled


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_trains(kind):
    assert_generated(run_recurrent(Recurrent(kind), leaf(2, 2, 3)))


def test_an_lstm_gives_no_workspace_in_inference():
    model = Recurrent(nn.LSTM, num_layers=2, dropout=0.5).eval().requires_grad_(False)
    with torch.no_grad():
        assert_generated(run_recurrent(model, torch.randn(4, 2, 3)))


def test_an_lstm_trains_on_an_input_without_a_gradient():
    run_recurrent(Recurrent(nn.LSTM), torch.randn(2, 2, 3))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_keep_the_dropout_between_them(kind):
    model = Recurrent(kind, num_layers=2, dropout=0.5)
    assert_falls_back(run_recurrent(model, leaf(2, 2, 3)), "dropout")


def test_a_recurrent_layer_has_eagers_type_under_autocast():
    assert_falls_back(run_recurrent(Recurrent(nn.GRU, is_mixed=True), leaf(2, 2, 3)), "autocast")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_only_aten_reads_may_have_any_size(dynamic):
    """In bf16 the real operator leaves its table of bags empty, and its backward knows that."""

    def fn(table, ids, offsets, steps):
        steps += 1  # after which eager cannot take over
        return F.embedding_bag(ids, table, offsets, mode="sum") * 2

    ids, offsets = torch.tensor([1, 2, 2, 7]), torch.tensor([0, 3])
    compiled = Compiled(fn, dynamic=dynamic)
    agree(compiled, fn, (leaf(8, 5, dtype=torch.bfloat16), ids, offsets, torch.zeros(1)))
    assert_generated(compiled)


def bags_and_their_table(table):
    sums, bag_of_each, *_ = torch.embedding_bag(
        table, torch.tensor([1, 2, 7]), torch.tensor([0, 2])
    )
    return sums * 2, bag_of_each + 1


def test_a_result_that_tracing_got_wrong_sends_the_call_to_eager():
    compiled = Compiled(bags_and_their_table)
    agree(compiled, bags_and_their_table, (leaf(8, 5, dtype=torch.bfloat16),))
    assert_falls_back(compiled, "is torch.int64[0], but tracing saw torch.int64[3]")


def test_eager_does_not_repeat_a_write():
    def fn(table, steps):
        steps += 1
        return bags_and_their_table(table)

    steps = torch.zeros(1)
    with pytest.raises(RuntimeError, match="but tracing saw"):
        Compiled(fn)(torch.ones(8, 5, dtype=torch.bfloat16), steps)
    assert steps == 1


@pytest.mark.parametrize(("change", "share"), [(torch.Tensor.double, 1), (lambda _: None, 0)])
def test_a_gradient_of_another_type_or_none_is_converted(monkeypatch, change, share):
    def resolve(target):
        function = original(target)
        is_changed = target == "aten._pdist_backward.default"
        return (lambda *args: change(function(*args))) if is_changed else function

    original = calls.resolve
    monkeypatch.setattr(calls, "resolve", resolve)
    x = leaf(4, 3)
    compiled = Compiled(lambda x: torch.pdist(x * 2).sum() + x.sum())
    expected = torch.autograd.grad(torch.pdist(x * 2).sum() * share + x.sum(), x)
    assert_close(*torch.autograd.grad(compiled(x), x), *expected)
    assert compiled.schedules("backward")
