"""Replays, with a stand-in for CUDA's capture that builds in addresses as the real one does."""

import contextlib
import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import remelt
from remelt.runtime import torch_internals
from remelt.runtime.emulator import emulated_driver
from remelt.runtime.plans import cuda_graphs

from support.compiled import leaf


def by_address(x):
    """The same memory, in a tensor that does not keep it from being freed."""
    if not isinstance(x, torch.Tensor):
        return x
    size = x.untyped_storage().nbytes()
    start = x.const_data_ptr() - x.storage_offset() * x.itemsize
    storage = torch_internals.borrowed_storage(start, x.device, size)
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


class Capture(TorchDispatchMode):
    """Notes launches, products and copies, to run them later. New memory is its own, and lasts."""

    def __init__(self, counts):
        super().__init__()
        self.work, self.pool, self.counts = [], [], counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.cummax.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.mm.default:
            self.work.append(partial(torch.mm, *map(by_address, args), out=by_address(result)))
            result.fill_(torch.nan)
        elif op is torch.ops.aten.copy_.default:
            self.work.append(partial(op, *map(by_address, args)))
        if isinstance(result, torch.Tensor):
            self.pool.append(result.untyped_storage())
        return result

    def launch(self, real, *args):
        with torch_internals.without_dispatch_modes():
            self.pool += (x.untyped_storage() for x in args[5:])
            self.work.append(partial(real, *map(by_address, args)))

    def replay(self):
        self.counts["replays"] += 1
        for step in self.work:
            step()


@pytest.fixture
def counts(monkeypatch):
    counts, driver = {"recordings": 0, "replays": 0}, emulated_driver(90)

    def capture(device, run):
        counts["recordings"] += 1
        mode = Capture(counts)
        with mode, monkeypatch.context() as patch:
            patch.setattr(driver, "launch", partial(mode.launch, driver.launch))
            return run(), mode.replay

    monkeypatch.setattr(cuda_graphs, "capture", capture)
    monkeypatch.setattr(cuda_graphs, "is_capable", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "stream_of", lambda device: 0)
    monkeypatch.setenv("REMELT_TARGET", "emulate:sm_90")
    return counts


def replayed(fn, **settings):
    return torch.compile(fn, backend="remelt", mode="reduce-overhead", **settings)


def layer(x, w):
    return F.gelu(x @ w).softmax(-1)


def test_no_later_call_overwrites_a_result(counts):
    w, xs = torch.randn(8, 16), [torch.randn(4, 8) for _ in range(5)]
    results = list(map(replayed(layer), xs, [w] * 5))
    torch.testing.assert_close(results, [layer(x, w) for x in xs])
    assert counts == {"recordings": 1, "replays": 4}


def test_an_argument_is_read_where_it_stays_and_recorded_anew_once_it_moves(counts):
    compiled, x, weights = replayed(layer), torch.randn(4, 8), [torch.randn(8, 16) for _ in "abc"]
    for w in [weights[0]] * 3 + weights:
        w.mul_(2)
        torch.testing.assert_close(compiled(x, w), layer(x, w))
    assert counts == {"recordings": 2, "replays": 5}


@pytest.mark.parametrize("moves", [False, True])
def test_writes_and_views_reach_the_callers_tensors(counts, moves):
    def fn(cache, x):
        cache[1] += x
        y = cache * 2
        return cache[1:], y, y.T

    compiled, memory = replayed(fn), torch.zeros(4, 3, 16)
    for step in range(4):
        cache = memory[step if moves else 0, :, ::2]
        expected, version = memory.clone(), memory._version
        expected[step if moves else 0, 1, ::2] += 1
        view, y, turned = compiled(cache, torch.ones(8))
        assert torch.equal(memory, expected) and memory._version > version
        assert view.data_ptr() == cache[1].data_ptr() and turned.data_ptr() == y.data_ptr()
        assert torch.equal(turned, 2 * cache.T)
    assert counts["replays"] == 3


def test_a_recording_rests_until_its_backward_has_run(counts):
    def loss(x, w):
        return layer(x, w).square().sum()

    compiled, w = replayed(loss), leaf(8, 16)
    for pending in 1, 1, 1, 3, 6, 1:
        xs = [torch.randn(4, 8) for _ in range(pending)]
        got, expected = ([fn(x, w) for x in xs] for fn in (compiled, loss))
        gradients = ([torch.autograd.grad(y, w) for y in side] for side in (got, expected))
        torch.testing.assert_close(*gradients)
    assert counts["replays"] >= 2 * (13 - 3)


def test_the_backward_reads_saved_tensors_where_the_forward_has_left_them(counts, monkeypatch):
    slots, like = [], cuda_graphs._like
    monkeypatch.setattr(cuda_graphs, "_like", lambda x: slots.append(x.shape) or like(x))
    compiled, x, w = replayed(lambda x, w: (x @ w).tanh().sum(1)), torch.randn(4, 8), leaf(8, 16)
    for _ in range(4):
        compiled(x, w).sum().backward()
    torch.testing.assert_close(w.grad, 4 * torch.autograd.grad((x @ w).tanh().sum(), w)[0])
    assert counts["replays"] == 6 and (4, 16) not in slots


@pytest.mark.parametrize("dropout", ["0.0", "0.1"])
def test_efficient_attention_is_replayed_only_without_dropout(dropout):
    target = "aten._scaled_dot_product_efficient_attention.default"
    call = {"target": target, "args": [{"operand": 0}, None, True, {"float": dropout}, False]}
    assert cuda_graphs._is_replayable(call) == (dropout == "0.0")


def test_each_size_has_its_recording(counts):
    compiled = replayed(lambda x: x.sin().sum(1), dynamic=True)
    for rows in 4, 5, 4, 5, 4, 6:
        torch.testing.assert_close(compiled(x := torch.randn(rows, 9)), x.sin().sum(1))
    assert counts["replays"] == 3


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a number from a tensor"),
        (lambda x: x[x > 0] * 2, "a size depends on data"),
        (lambda x: x.cummax(0).values * 2, "not permitted when stream is capturing"),
    ],
)
def test_what_needs_the_host_runs_as_ever_and_says_so(counts, caplog, fn, reason):
    compiled = replayed(fn, fullgraph=True)
    with caplog.at_level(logging.WARNING, "remelt"):
        for _ in range(3):
            torch.testing.assert_close(compiled(x := torch.randn(9)), fn(x))
    assert reason in caplog.text and counts["replays"] == 0


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_bundle_replays_on_request(counts, tmp_path, cuda_graph):
    path, w = tmp_path / "layer.remelt", torch.randn(8, 16)
    remelt.export(layer, (torch.randn(4, 8), w), path, target="cuda:sm_90")
    loaded = remelt.runtime.load(path, emulate=True, cuda_graph=cuda_graph)
    for is_inference in True, True, False:
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
            torch.testing.assert_close(loaded(x := torch.randn(4, 8), w), layer(x, w))
    assert counts["replays"] == 2 * cuda_graph
