"""Derivatives that a compiled backward cannot give, for which the graph runs again in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from support.compiled import Compiled, Compiler, gradients, leaf

CREATED = "create_graph=True"


def penalty(score, x):
    (slope,) = gradients(score.sum(), x, create_graph=True)
    return (slope.norm() - 1).square()


def test_derivatives_of_any_order(jit):
    def scenario(compile_):
        x, w = leaf(5, dtype=torch.float64), leaf(5, dtype=torch.float64)
        y, found = compile_(lambda a, b, w: (a * w).sin() * b)(x, x.exp(), w), []
        for _ in range(4):
            (y,) = gradients(y.sum(), x, create_graph=True)
            found.append(y)
        return found, gradients(y.sum(), w)

    jit.check(scenario, CREATED)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gradient_penalty_trains_a_critic_with_state_and_dropout(tmp_path, dynamic):
    def scenario(compile_):
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8))
        critic = nn.Sequential(first, nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1))
        run, x = compile_(critic), leaf(5, 6)
        loss = penalty(run(x), x) + run(x * 2).mean()
        torch.rand(3)
        loss.backward()
        return [p.grad for p in critic.parameters()][1:], list(critic.buffers()), torch.rand(3)

    compiler = Compiler("direct", tmp_path, dynamic=dynamic)
    compiler.check(scenario, CREATED)


def test_across_graph_breaks_and_under_a_checkpoint(direct):
    def model(x, w):
        hidden = (x @ w).relu() + 1
        torch._dynamo.graph_break()
        return (hidden.t() * 2).sin().t() @ w

    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        return gradients(penalty(checkpoint(compile_(model), x, w, use_reentrant=False), x), x, w)

    direct.check(scenario, CREATED)


def test_the_replay_has_the_modes_of_the_call(jit):
    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        with torch.autocast("cpu"):
            y = compile_(lambda x, w: (x @ w).float().sin())(x, w)
        return gradients(penalty(y, x), x, w)

    jit.check(scenario, CREATED)


def test_attention_keeps_the_kernel_that_was_chosen_for_the_call(direct):
    def scenario(compile_):
        x = leaf(1, 2, 5, 4)
        with sdpa_kernel(SDPBackend.MATH):
            y = compile_(lambda x: F.scaled_dot_product_attention(x, x, x))(x)
        return gradients(penalty(y, x), x)

    direct.check(scenario, CREATED)


def test_a_weight_is_frozen_for_a_while_and_a_pooled_argument_is_changed(jit):
    def scenario(compile_):
        x, w = leaf(64, 512), leaf(64)
        hidden = x * 2
        y = compile_(lambda x, w: (x.mean(1) * 9 + w).sin())(hidden, w)
        hidden += 1
        w.requires_grad_(False)
        loss = penalty(y, x)
        return gradients(loss, w.requires_grad_())

    jit.check(scenario, CREATED)


def test_the_replay_has_the_values_of_the_call_and_writes_nothing(jit):
    def fn(hidden, bias, count):
        count += 1
        return hidden.add_(bias).sin() * count

    def scenario(compile_):
        x, bias, count = leaf(4), nn.Parameter(torch.randn(4)), torch.ones(())
        hidden = x * 2
        y = compile_(lambda *args: fn(*args).clone())(hidden, bias, count)
        bias.data.zero_()
        return gradients(penalty(y + hidden, x), x, bias), count, hidden

    jit.check(scenario, CREATED)


def test_an_argument_whose_value_is_not_needed_keeps_its_history(jit):
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, rounded: rounded * 1)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    def scenario(compile_):
        x = leaf(4)
        y = compile_(lambda x, rounded: Straight.apply(x, rounded) ** 3)(x * 2, torch.randn(4))
        return gradients(penalty(y, x), x)

    jit.check(scenario, CREATED)


def test_results_that_are_views_of_one_tensor(direct):
    def fn(x):
        hidden = x.sin()
        return hidden[1:], hidden[:2]

    def scenario(compile_):
        x = leaf(4)
        return gradients(penalty(torch.cat(compile_(fn)(x)) ** 2, x), x)

    direct.check(scenario, CREATED)


def test_a_graph_from_the_disk_cache(caplog):
    x = leaf(6)
    expected = gradients(penalty((x * 1.25).tanh(), x), x)
    with caplog.at_level("INFO", "remelt.cache"):
        for _ in range(2):
            torch._dynamo.reset()
            y = torch.compile(lambda x: (x * 1.25).tanh(), backend="remelt")(x)
            torch.testing.assert_close(gradients(penalty(y, x), x), expected)
    assert "hit" in caplog.text


def rows(compile_, take):
    x = leaf(4)
    y = compile_(lambda x: F.dropout(x.sin()) * x.sum())(x)
    return take(lambda row, **settings: gradients(y, x, grad_outputs=row, **settings))


def test_a_batch_of_gradients_goes_through_the_kernels(any_way):
    any_way.check(lambda c: rows(c, lambda grad: grad(torch.eye(4), is_grads_batched=True)))


def test_gradients_under_vmap(jit):
    def take(grad):
        return torch.vmap(torch.vmap(lambda row: grad(row, retain_graph=True)))(
            torch.randn(2, 3, 4)
        )

    jit.check(lambda compile_: rows(compile_, take), "under vmap")


def test_a_gradient_with_a_forward_mode_derivative(jit):
    def take(grad):
        with forward_ad.dual_level():
            return list(forward_ad.unpack_dual(*grad(forward_ad.make_dual(*torch.randn(2, 4)))))

    jit.check(lambda compile_: rows(compile_, take), "forward-mode")


def test_a_sparse_gradient_arrives(jit):
    def scenario(compile_):
        w = leaf(5, 3)
        found = F.embedding(torch.tensor([1, 1, 4]), compile_(lambda w: w * 2)(w), sparse=True)
        return gradients(found.sum(), w)[0].to_dense()

    jit.check(scenario, "sparse gradient")


def test_a_table_that_has_changed_since_the_call_is_an_error():
    x, w = leaf(2, 80), nn.Parameter(torch.randn(800, 80))
    y = Compiled(lambda x, w, rows: (w[rows] + x).sin())(x, w, torch.tensor([3, 5]))
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match=r"again in eager.*modified by an inplace operation"):
        penalty(y, x)


@pytest.mark.parametrize(
    "way, options, error, message",
    [
        ("bundle", {}, RuntimeError, "bundle has only its compiled backward"),
        ("direct", {"memory_budget": "1GiB"}, ValueError, "cannot be kept"),
        ("direct", {"target": "emulate:sm_90"}, RuntimeError, "random numbers"),
    ],
)
def test_what_cannot_be_replayed_says_why(tmp_path, way, options, error, message):
    x = leaf(9)
    y = Compiler(way, tmp_path, **options)(lambda x: F.dropout(x).exp())(x)
    with pytest.raises(error, match=message):
        penalty(y, x)
