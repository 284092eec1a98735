"""Writes, storage operations, custom operators and errors happen as in eager, and in its order."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import remelt

from support.compiled import Compiled, gradients, leaf

calls = []


@torch.library.custom_op("test_effects::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.sum().item())
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def test_a_hand_written_optimizer_moves_its_parameters(direct):
    def step(model, velocities):
        for p, velocity in zip(model.parameters(), velocities, strict=True):
            velocity.data = 0.9 * velocity + p.grad
            p.data = p.data - 0.1 * velocity

    def scenario(compile_):
        model = nn.Linear(3, 2)
        velocities, run = [torch.zeros_like(p) for p in model.parameters()], compile_(step)
        for x in torch.randn(3, 4, 3):
            model(x).square().sum().backward()
            run(model, velocities)
        return [*model.parameters(), *velocities], model.weight._version

    direct.check(scenario)


def test_augmented_assignments_and_a_swap(jit):
    def fn(p, a, b, slope):
        p.data -= 0.1 * slope
        p.data = p.data.clamp_(-0.5, 0.5)
        a.data, b.data = b.data, a.data

    def scenario(compile_):
        args = nn.Parameter(torch.randn(9)), *(torch.randn(9) for _ in range(3))
        compile_(fn)(*args)
        return args

    jit.check(scenario)


def test_with_dynamic_sizes_only_a_parameter_is_assigned_to_by_kernels():
    def fn(p, slope):
        p.data = p.data - slope.mean()

    for make, reasons in ((nn.Parameter, 0), (torch.clone, 1)):
        compiled, p = Compiled(fn, dynamic=True), make(torch.ones(5))
        compiled(p, torch.ones(7))
        assert p.tolist() == [0] * 5
        assert sum("dynamic sizes" in each.op for each in compiled.report.fallbacks) == reasons


def test_a_bundle_refuses_an_assignment(tmp_path):
    def rounded(x):
        y = x * 2
        y.data = y.data.round()
        return y + 1

    with pytest.raises(NotImplementedError, match=r"assignment to `\.data`"):
        remelt.export(rounded, (torch.randn(3),), tmp_path / "rounded.remelt")


@pytest.mark.parametrize("filled", [slice(None), slice(40)], ids=["whole", "part"])
def test_a_storage_is_allocated_before_it_is_touched(direct, filled):
    def fn(x, w, shard):
        w.untyped_storage().resize_(4 * 64)
        with torch.no_grad():
            w[filled] = shard[filled]
        return (x[filled] * w[filled]).sin()

    def scenario(compile_):
        x, w = leaf(64), nn.Parameter(torch.empty(64))
        w.untyped_storage().resize_(0)
        return gradients(compile_(fn)(x, w, torch.randn(64)).sum(), x, w)

    direct.check(scenario, "resize_storage_bytes_")


def test_assigned_data_is_shared_and_the_old_memory_is_left_alone(jit):
    def fn(p, q, x):
        before = p * 1
        p.data = (x * 2).t()
        p.add_(1)
        q.data = x
        return before, p + 1

    def scenario(compile_):
        p, q, x = torch.randn(3), torch.zeros(1), torch.randn(2, 4)
        old = p.detach()
        return compile_(fn)(p, q, x), p, p.stride(), old, q.data_ptr() == x.data_ptr()

    jit.check(scenario)


def test_a_parameter_keeps_its_gradient_after_an_assignment(jit):
    def fn(x, w, mean):
        mean.data = 0.9 * mean + 0.1 * x.mean(0)
        w.data = w.data.sign()
        return (x - mean + w).sin(), w

    def scenario(compile_):
        x, w, mean = leaf(4, 3), nn.Parameter(torch.randn(3)), torch.zeros(3)
        y, same = compile_(fn)(x, w, mean)
        return gradients(y.sum(), x, w), w, mean, mean.requires_grad, same.is_leaf

    jit.check(scenario)


def test_autograd_does_not_notice_a_write_through_data(jit):
    def fn(x, w):
        w.data.clamp_(-0.5, 0.5)
        return (x @ w).tanh()

    def scenario(compile_):
        x, w, run = leaf(2, 3), leaf(3, 3), compile_(fn)
        return gradients(run(run(x, w), w).sum(), x, w), w, w._version

    jit.check(scenario)


def test_a_write_to_the_result_of_an_idle_dropout_reaches_its_operand(direct):
    def fn(x, y):
        return F.dropout(x, training=False).add_(1) * F.dropout(y, 0.0).mul_(2)

    def scenario(compile_):
        x, y = torch.randn(3), torch.randn(3)
        return compile_(fn)(x, y), x, y

    direct.check(scenario)


def in_eager(scenario, reason):
    made, results = [], []
    for compile_ in (lambda fn: fn, lambda fn: made.append(Compiled(fn)) or made[-1]):
        torch.manual_seed(0)
        results.append(scenario(compile_))
    torch.testing.assert_close(*results)
    assert reason in made[0].report.fallbacks[0].op


def test_data_that_is_replaced_after_autograd_saved_it_is_left_to_eager():
    def binary(x, w):
        real = w.data.clone()
        w.data = real.sign()
        y = x * w
        w.data = real
        return y

    def scenario(compile_):
        x, w = leaf(4), leaf(4)
        return gradients(compile_(binary)(x, w).sum(), x, w)

    in_eager(scenario, "that its backward reads")


def test_so_is_data_that_the_next_call_replaces():
    def fn(x, scale):
        scale.data = scale * 0.5
        return x * scale

    def scenario(compile_):
        x, scale, run = leaf(4), torch.ones(4), compile_(fn)
        return gradients((run(x, scale) + run(x, scale)).sum(), x)

    in_eager(scenario, "that its backward reads")


def test_a_checkpoint_that_updates_statistics_is_left_to_eager():
    def scenario(compile_):
        norm = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())
        compile_(lambda x: checkpoint(norm, x, use_reentrant=False))(leaf(5, 3)).sum().backward()
        return list(norm.buffers())

    in_eager(scenario, "a checkpoint updates state")


def test_a_checkpoint_that_is_told_to_draw_anew_is_left_to_eager():
    def fn(x):
        return checkpoint(F.dropout, x, use_reentrant=False, preserve_rng_state=False)

    in_eager(lambda compile_: gradients(compile_(fn)(x := leaf(40)).sum(), x), "preserve_rng_state")


def test_a_storage_is_freed_after_its_last_read(direct):
    def fn(w, x):
        y = (w * x).exp()
        w.untyped_storage().resize_(0)
        return y + x

    def scenario(compile_):
        w = torch.randn(5000)
        return compile_(fn)(w, torch.randn(5000)), w.untyped_storage().size()

    direct.check(scenario, "resize_storage_bytes_")


def test_a_custom_operator_runs_as_often_as_in_eager_and_in_its_place(any_way):
    def fn(x, state):
        first = noise(state)
        state += 1
        noise(state)
        return (x * (first - noise(state)) + torch.rand_like(x) * noise(state)).sin()

    def scenario(compile_):
        calls.clear()
        x = leaf(9)
        y = compile_(fn)(x, torch.zeros(9))
        return y, gradients(y.sum(), x), list(calls)

    any_way.check(scenario, *([] if any_way.way == "bundle" else ["test_effects.noise"]))


FAILURES = {
    "lookup": lambda x, i: x.index_select(0, i + 9),
    "division": lambda x, i: i // (i - i),
    "probability": lambda x, i: torch.bernoulli(x[:2] * 0 + 2),
    "factorisation": lambda x, i: torch.linalg.cholesky(-torch.diag(x * x))[0, :2],
}


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("failure", FAILURES)
def test_an_error_comes_after_the_earlier_effects_and_before_the_later(failure, is_used):
    def fn(before, after, p, x, i):
        before += 1
        p.data = x * 2
        result = FAILURES[failure](x, i)
        after += result if is_used else 1
        before += 1
        p.data = x * 3

    args = torch.zeros(2), torch.zeros(2), torch.zeros(3), torch.ones(3), torch.tensor([0, 1])
    compiled = Compiled(fn)
    with pytest.raises((IndexError, RuntimeError)):
        compiled(*args)
    assert [x.tolist() for x in args[:3]] == [[1, 1], [0, 0], [2, 2, 2]]
    assert compiled.report.kernels
    assert not any("whole graph" in each.op for each in compiled.report.fallbacks)


def test_the_generator_is_where_eager_leaves_it_after_an_error(direct):
    def fn(x, i):
        first = torch.rand_like(x)
        return x[i] * torch.rand(1) + first[0]

    def scenario(compile_):
        with contextlib.suppress(IndexError):
            compile_(fn)(torch.ones(4), torch.tensor([7]))
        return torch.rand(2)

    direct.check(scenario)
