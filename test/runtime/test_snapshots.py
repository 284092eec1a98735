"""What eager does not save stays the caller's, between the forward and the backward."""

import ctypes

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from remelt.runtime import torch_internals

from support.compiled import Compiled, gradients, leaf

SIZES = [8, 8192]  # a kernel copies the one, and the other is copy-on-write
WRITES = {
    "in place": lambda x: x.detach().mul_(3),
    "data": lambda x: x.data.clamp_(-0.1, 0.1),
    "numpy": lambda x: x.detach().numpy().fill(7),
    "compiled": lambda x: Compiled(lambda x: x.mul_(3))(x.detach()),
    "storage": lambda x: x.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("size", SIZES)
def test_an_argument_is_changed(direct, size, write):
    def scenario(compile_):
        x, bias = leaf(3, size), torch.randn(size)
        y = compile_(lambda x, bias: (x + bias).sin())(x, bias)
        WRITES[write](bias)
        return gradients(y.sum(), x)

    direct.check(scenario)


@pytest.mark.parametrize("size", SIZES)
def test_a_residual_is_added_in_place(any_way, size):
    def scenario(compile_):
        x, block = leaf(size), compile_(lambda x: (x * 2).sin())
        hidden = x * 1.5
        for _ in range(2):
            hidden += block(hidden)
        return gradients(hidden.sum(), x)

    any_way.check(scenario)


def test_a_result_is_changed(any_way):
    def fn(x, w, bias):
        hidden = x @ w
        return hidden, (hidden + bias).tanh().square().sum()

    def scenario(compile_):
        w = leaf(16, 64)
        hidden, loss = compile_(fn)(torch.randn(128, 16) / 4, w, torch.randn(64))
        hidden.data.zero_()
        return gradients(loss, w)

    any_way.check(scenario)


BATCHES = {
    "numpy's": lambda x: torch.from_numpy(x.numpy().copy()),
    "lent to numpy": lambda x: (x.numpy(), x)[1],
    "shared": lambda x: x.share_memory_(),
    "a part of much more": lambda x: x.repeat(3, 1)[: len(x)],
}


@pytest.mark.parametrize("memory", BATCHES)
def test_memory_that_torch_cannot_watch_or_should_not_copy_whole(direct, memory):
    def scenario(compile_):
        w, batch = leaf(100), BATCHES[memory](torch.full((300, 100), 200, dtype=torch.uint8))
        address = batch.data_ptr()
        y = compile_(lambda batch, w: (batch.float() / 255 * w).sum())(batch, w)
        ctypes.memset(address, 0, batch.nbytes)  # as NumPy or another process would
        return gradients(y, w), batch.data_ptr() == address, batch.any()

    direct.check(scenario)


@pytest.mark.parametrize("hooks", ["checkpoint", "keep"])
def test_under_hooks_on_saved_tensors(any_way, hooks):
    def scenario(compile_):
        x, inner = leaf(8192), compile_(lambda x: (x * 2).sin())
        inner(x * 1)

        def block(x):
            hidden = x * 1
            hidden += inner(hidden)
            return hidden.cos().sum()

        if hooks == "checkpoint":
            return gradients(checkpoint(block, x, use_reentrant=False), x)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x):
            return gradients(block(x), x)

    any_way.check(scenario)


def test_an_argument_that_only_an_unused_result_saves(jit):
    def scenario(compile_):
        x = leaf(8192)
        hidden = x * 1
        used, _ = compile_(lambda x: ((x * 2).sin(), x.cos()))(hidden)
        hidden.data.zero_()
        return gradients(used.sum(), x)

    jit.check(scenario)


def test_what_eager_saves_is_still_watched(any_way):
    hidden = leaf(8192) * 1
    hidden += any_way(lambda x: x.sin())(hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden.sum().backward()


def test_without_a_write_nothing_is_copied(any_way):
    x, fn = leaf(8192), any_way(lambda x: (x * 2).sin())
    fn(x)
    address, saved = x.const_data_ptr(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = fn(x).sum() + fn(x).sum()
    loss.backward()
    assert [each.data_ptr() for each in saved] == [address] * 2
    assert x.const_data_ptr() == address


def test_the_copy_that_a_write_would_cause_counts_in_the_peak():
    x, peaks = leaf(1 << 16), []
    for fn in (lambda x: x.sin(), lambda x: (x * 2).sin()):
        compiled = Compiled(fn)
        compiled(x)
        peaks.append(compiled.report.peak)
    assert peaks[1] == peaks[0] + x.nbytes
    assert [each.bytes for each in compiled.report.snapshots] == [x.nbytes]
    assert "the caller may change it" in str(compiled.report)


@pytest.mark.parametrize("has_backward", [True, False])
def test_afterwards_the_argument_may_grow(any_way, has_backward):
    fn, batch, w = any_way(lambda x, w: (x * 2 + w).sin().sum()), torch.randn(64, 256), leaf(256)
    address, losses = batch.data_ptr(), [fn(batch, w), fn(batch, w)]
    if has_backward:
        sum(losses).backward()
    else:
        losses.clear()
    assert batch.const_data_ptr() == address
    assert batch.resize_(300, 256).fill_(1).sum() == 300 * 256


def test_memory_that_torch_refuses_to_share_is_copied(direct, monkeypatch):
    def refuse(x):
        raise RuntimeError("as for pinned memory")

    def scenario(compile_):
        x, bias = leaf(8192), torch.randn(8192)
        y = compile_(lambda x, bias: (x + bias).sin())(x, bias)
        bias.zero_()
        return gradients(y.sum(), x)

    monkeypatch.setattr(torch_internals, "lazy_clone", refuse)
    direct.check(scenario)
