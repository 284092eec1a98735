"""Ordinary training loops, compiled and in eager, and the processes and threads around them."""

import gc
import multiprocessing
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from support.compiled import Compiled, assert_close, leaf


class Model(nn.Module):
    """It has tied weights, hooks of each kind, and a graph break."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(7, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.hidden.register_forward_hook(lambda module, args, result: result * 2)
        self.hidden.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    def forward(self, tokens):
        hidden = self.hidden(self.embed(tokens))
        hidden.register_hook(lambda gradient: gradient * 3)
        active = hidden.tanh()
        torch._dynamo.graph_break()
        return F.cross_entropy(self.head(active), tokens)


def same_as_eager(scenario):
    """`scenario(compile_)` gives a list of tensors."""
    made = []

    def compile_(fn):
        made.append(Compiled(fn, dynamic=None))
        return made[-1]

    outcomes = []
    for each in (compile_, lambda fn: fn):
        torch.manual_seed(0)
        outcomes.append(scenario(each))
    for got, expected in zip(*outcomes, strict=True):
        assert_close(got, expected)
    assert all(each.report.kernels and not each.report.fallbacks for each in made)


def test_accumulation_hooks_tied_weights_and_a_layer_that_freezes():
    def scenario(compile_):
        model = Model()
        forward, optimizer = compile_(model), torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model.hidden.bias.requires_grad_(step != 2)
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            for _ in range(3):
                forward(torch.randint(7, (5,))).backward()
            optimizer.step()
        return list(model.parameters())

    same_as_eager(scenario)


def test_a_compiled_optimizer_step_follows_its_schedule():
    def scenario(compile_):
        weights = [leaf(3, 4), leaf(5)]
        optimizer = torch.optim.AdamW(weights, 0.1)
        step = compile_(lambda: optimizer.step())
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
            optimizer.param_groups[0]["lr"] *= 0.7
        return weights

    same_as_eager(scenario)


def test_inference_mode_between_steps():
    def scenario(compile_):
        w, forward = leaf(4), compile_(lambda x, w: x.mul_(2).sin() * w)
        with torch.inference_mode():
            x = torch.randn(4)
            y = forward(x, w)
        assert y.is_inference()
        forward(torch.randn(4), w).sum().backward()
        return [x, y, w.grad]

    same_as_eager(scenario)


def test_autocast_with_a_region_in_full_precision():
    def fn(x, w, v):
        low = x @ w
        with torch.autocast("cpu", enabled=False):
            return (low.float() @ v).square().sum(), low.detach()

    def scenario(compile_):
        leaves = leaf(5, 30), leaf(30, 20), leaf(20, 9)
        with torch.autocast("cpu"):
            loss, low = compile_(fn)(*leaves)
        return [loss, low, torch.autograd.grad(loss, leaves)[2]]

    same_as_eager(scenario)


def test_a_backward_under_autocast_keeps_its_types():
    def fn(x, w):
        return (x @ w).tanh().square().sum()

    x, w = leaf(40, 8), leaf(8, 16)
    loss = Compiled(fn)(x, w)
    with torch.autocast("cpu"):
        got = torch.autograd.grad(loss, (x, w))
    torch.testing.assert_close(got, torch.autograd.grad(fn(x, w), (x, w)), rtol=1e-4, atol=1e-3)


def large_step(fn, x):
    """Large enough for every kernel to use several threads."""
    y = fn(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), x)]


def columns(x):
    return x.softmax(-1).sum(0)


def test_threads_compile_and_train_at_once():
    compiled, inputs = Compiled(columns), [leaf(300, 900) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: large_step(compiled, x), inputs * 10))
    alone = [large_step(compiled, x) for x in inputs]
    torch.testing.assert_close(results, alone * 10, rtol=0, atol=0)
    assert_close(alone[0][1], large_step(columns, inputs[0])[1])


def test_the_number_of_threads_changes_no_result():
    compiled, x, before = Compiled(columns), leaf(300, 900), torch.get_num_threads()
    y = compiled(x)
    try:
        torch.set_num_threads(before + 2)
        between = torch.autograd.grad(y, x, y, retain_graph=True)
        assert torch.equal(compiled(x), y)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(between[0], torch.autograd.grad(y, x, y)[0])


def test_forked_workers_call_and_compile():
    old, new, x = Compiled(columns), Compiled(lambda y: y.exp()), torch.randn(300, 900)
    expected = old(x).exp()

    def collate(_):
        return new(old(x)), len(new.report.kernels)

    context = multiprocessing.get_context("fork")
    loader = DataLoader(
        range(2), num_workers=1, collate_fn=collate, multiprocessing_context=context, timeout=300
    )
    for got, kernels in loader:
        assert_close(got, expected)
        assert kernels == 1
        assert_close(old(x).exp(), expected)


@pytest.mark.parametrize(
    ("returned", "steps"),
    [(lambda h: h, 10_000), (lambda h: h[1:], 2_000)],
    ids=["direct", "wrapped"],
)
def test_many_steps_leak_nothing(returned, steps):
    def fn(x, w):
        hidden = (x * w).exp()
        return hidden.sum(), returned(hidden), hidden

    compiled, w = Compiled(fn), leaf(8)

    def step(i):
        x = torch.randn(8)
        results = compiled(x, w)
        if i % 4:  # some graphs are dropped with their saved tensors
            results[0].backward()
        return [weakref.ref(each) for each in (x, *results)]

    for i in range(100):
        step(i)
    gc.collect()
    gc.disable()  # a cycle would hold its tensors until a collection
    try:
        before = sys.getallocatedblocks()
        assert not any(reference() is not None for i in range(steps) for reference in step(i))
    finally:
        gc.enable()
    gc.collect()  # which also empties Python's lists of free objects
    assert sys.getallocatedblocks() - before < 500


def test_a_tangent_keeps_its_results_layout_at_any_size():
    x = leaf(5, 6, 7)
    y = Compiled(lambda x: x.transpose(0, 1).sin(), dynamic=True)(x)
    tangent = torch.ones_like(y)
    with torch.profiler.profile() as profile:
        y.backward(tangent)
    assert "aten::copy_" not in {event.name for event in profile.events()}
    torch.testing.assert_close(x.grad, x.cos())
