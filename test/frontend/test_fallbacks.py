"""A graph that falls back as a whole is the uncompiled code, and is reported."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import checkpoint as checkpoints

import remelt
from remelt.pipelines import compiler
from remelt.transforms.fusion import Fuse

from support.compiled import Compiled, leaf, observe, twin

checkpoint = functools.partial(checkpoints.checkpoint, use_reentrant=False)
SPARSE = "a whole graph: it has a sparse tensor"
ROW = torch.tensor([1])


def reasons(report):
    return [fallback.op for fallback in report.fallbacks]


def beside_a_sparse_lookup(fn):
    """The table's gradient is sparse and then divided, which takes the whole graph to eager."""
    table = leaf(3, 2)
    return lambda *args: (fn(*args), F.embedding(ROW, table / 2, sparse=True))


def seeded(fn, module, args):
    """All that a step leaves behind, and then the generator's next numbers."""
    torch.manual_seed(1)
    return observe(fn, module, twin(args)), torch.rand(3)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def noisy(x):
    return F.dropout(x.exp(), 0.5).sin()


def save_products(_, op, *args, **kwargs):
    policy = checkpoints.CheckpointPolicy
    return policy.MUST_SAVE if op is torch.ops.aten.mm.default else policy.PREFER_RECOMPUTE


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        ctx.save_for_backward(x)
        return x.sin(), x.argmax()

    @staticmethod
    def backward(ctx, gradient, _):
        return -gradient * ctx.gain * ctx.saved_tensors[0].square(), None


def under_autocast(x):
    with torch.autocast("cpu"):
        return checkpoint(lambda x: noisy(x @ x), x)


selective = functools.partial(checkpoints.create_selective_checkpoint_contexts, save_products)
region = torch.compiler.nested_compile_region(lambda x: checkpoint(noisy, x) * 2)
PROGRAMS = {
    "checkpoint": lambda x: checkpoint(noisy, x) * torch.rand(4),
    "nested checkpoints": lambda x: checkpoint(lambda x: noisy(checkpoint(noisy, x)), x),
    "selective checkpoint": lambda x: checkpoint(lambda x: noisy(x @ x), x, context_fn=selective),
    "checkpoint under autocast": under_autocast,
    "region": lambda x: region(region(x)),
    "function in a checkpoint": lambda x: checkpoint(lambda x: Reverse.apply(noisy(x), 3), x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fallback_has_eagers_bits(name):
    fn, args = beside_a_sparse_lookup(PROGRAMS[name]), (leaf(4, 4),)
    compiled = Compiled(fn)
    assert_same(seeded(compiled, None, args), seeded(fn, None, args))
    assert reasons(compiled.report) == [SPARSE]


def test_a_checkpoint_may_update_a_modules_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(3, 4))
            self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.4))

        def forward(self, x):
            return checkpoint(
                self.block,
                checkpoint(self.block, x + F.embedding(ROW, self.table / 2, sparse=True)),
            )

    model, args = Model(), (leaf(5, 4),)
    other, compiled = copy.deepcopy(model), Compiled(model)
    assert_same(seeded(compiled, model, args), seeded(other, other, args))
    (reason,) = reasons(compiled.report)
    assert "a checkpoint updates state" in reason


def test_an_autograd_function_keeps_its_second_derivative():
    def curvature(fn, x):
        (slope,) = torch.autograd.grad(fn(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    fn, x = beside_a_sparse_lookup(lambda x: Reverse.apply(x, 3)[0]), leaf(4)
    compiled = Compiled(fn)
    assert_same(curvature(compiled, x), curvature(fn, x))
    assert reasons(compiled.report) == [SPARSE]


def test_an_error_leaves_the_modes_that_the_graph_entered():
    def lookup(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return x[index]

    compiled = Compiled(beside_a_sparse_lookup(lookup))
    with pytest.raises(IndexError):
        compiled(torch.ones(3), torch.tensor([7]))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert reasons(compiled.report) == [SPARSE]


def test_a_cond_that_draws_leaves_the_generator_where_eager_does():
    def fn(x):
        return torch.cond(x.sum() > -99, lambda x: x + torch.rand(4), lambda x: x * 2, (x,))

    compiled, args = Compiled(fn), (leaf(4),)
    assert_same(seeded(compiled, None, args), seeded(fn, None, args))
    assert "draws random numbers" in reasons(compiled.report)[0]


def test_explain_says_why_a_graph_fell_back():
    report = remelt.explain(beside_a_sparse_lookup(torch.sin), leaf(4))
    assert reasons(report) == [SPARSE]
    assert not report.kernels
    assert SPARSE in str(report)


def test_explain_lists_no_kernel_of_a_call_that_ran_in_eager():
    with torch.autograd.forward_ad.dual_level():
        report = remelt.explain(lambda x: x.sin() * 2, torch.ones(3))
    assert reasons(report) == ["a whole graph: kernels have no forward-mode derivative"]
    assert not report.kernels


@pytest.mark.parametrize("budget", [0.5, "1MiB"])
def test_a_budget_that_a_fallback_cannot_keep_is_an_error(budget):
    compiled = Compiled(beside_a_sparse_lookup(torch.sin), memory_budget=budget)
    with pytest.raises(Exception, match=r"memory_budget=.* cannot be kept .* a sparse tensor"):
        compiled(leaf(4))


def test_a_budget_that_asks_for_nothing_allows_a_fallback():
    compiled, x = Compiled(beside_a_sparse_lookup(torch.sin), memory_budget=1.0), leaf(4)
    assert_same(compiled(x)[0], x.sin())
    assert reasons(compiled.report) == [SPARSE]


def test_a_fault_in_the_compiler_is_logged_and_the_graph_runs(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(compiler, "VERIFY", False)
    monkeypatch.setattr(Fuse, "run", lambda *_: {}["nests"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    compiled, x = Compiled(lambda x: x.sin() * 2), torch.randn(3)
    assert_same(compiled(x), x.sin() * 2)
    assert reasons(compiled.report) == ["a whole graph: pass 'fuse' failed: KeyError: 'nests'"]
    assert "--run-reproducer" in caplog.text


def layer(x, w):
    return (x @ w).sin().sum(0)


@pytest.mark.parametrize("is_compiled_already", [False, True])
def test_fake_tensors_give_fake_results(is_compiled_already):
    compiled, args = Compiled(layer), (leaf(5, 3), leaf(3, 4))
    if is_compiled_already:
        compiled(*args)
    with FakeTensorMode(allow_non_fake_inputs=True):
        results = compiled(leaf(5, 3), leaf(3, 4)), compiled(*args)
        results[0].sum().backward()
    assert [(type(y), y.shape) for y in results] == [(FakeTensor, (4,))] * 2
    assert all("fake" in reason.lower() for reason in reasons(compiled.report))
    torch.testing.assert_close(compiled(*args), layer(*args))
    assert compiled.report.kernels


def test_a_compiled_backward_does_not_launch_on_fake_tensors():
    args = (leaf(5, 3), leaf(3, 4))
    y = Compiled(layer)(*args)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="memory"):
        torch.autograd.grad(y, args, torch.ones(4))


@pytest.mark.parametrize("fn", [lambda x: x.add_(1) * 2, lambda x: x[0].mul_(3) * 2])
def test_a_write_to_an_inference_tensor_raises(fn):
    compiled = Compiled(fn)
    with torch.inference_mode():
        x = torch.ones(2)
        assert_same(compiled(x.clone()), fn(x.clone()))
    assert compiled.report.kernels
    assert not compiled.report.fallbacks
    with torch.no_grad(), pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        compiled(x)


def test_a_function_that_enters_inference_mode_gives_inference_tensors():
    compiled, x = Compiled(torch.inference_mode()(lambda x: x * 2)), leaf(3)
    y = compiled(x)
    assert_same(y, x.detach() * 2)
    assert compiled.report.kernels
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        y.add_(1)


def test_options_that_cannot_be_met_are_an_error_and_no_fallback(monkeypatch):
    monkeypatch.setattr(compiler, "VERIFY", False)
    with pytest.raises(Exception, match=r"memory budget of 1 B cannot be met") as raised:
        Compiled(lambda x: x.sin().sin(), memory_budget="1B")(leaf(100))
    assert "runs in eager" not in str(raised.value)
