"""What CPU kernels do for operands beyond the caches changes no bit. Here all count as such."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from remelt.codegen.cpu import vector_loops
from remelt.dialects import machines

from support import guards, lanewise
from support.compiled import Compiled, assert_close, leaf, observe

PROGRAMS = {
    "softmax": lambda x, b: (x * b).softmax(-1),
    "broadcast": lambda x, b: ((x + b).tanh(), (x * b).double()),
    "narrow": lambda x, b: F.layer_norm(x + b, x.shape[-1:]).bfloat16(),
    "lookup": lambda x, b: F.cross_entropy(x + b.detach(), torch.arange(len(x))),
}


@pytest.fixture
def as_if_large(monkeypatch):
    def switch():
        real, limits = machines.cpu, {"share_bytes": 1, "shortest_peeled": 0, "prefetched_bytes": 0}
        limits |= {"streaming_bytes": 0, "streamed_bytes": 0}
        monkeypatch.setattr(
            machines, "cpu", lambda *args: dataclasses.replace(real(*args), **limits)
        )
        torch._dynamo.reset()

    return switch


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rows_of_odd_length_bypass_the_caches(as_if_large, name, target):
    lanewise.require(target)
    fn, calls = PROGRAMS[name], [(leaf(6, n), leaf(n)) for n in (5001, 333, 35, 7)]

    def run():
        compiled = Compiled(fn, f"cpu:{target}", dynamic=True)
        with guards.guarded("after"):
            return [observe(compiled, None, args) for args in calls]

    usual = run()
    as_if_large()
    with mock.patch.object(vector_loops, "cover_peeled", wraps=vector_loops.cover_peeled) as peeled:
        torch.testing.assert_close(run(), usual, rtol=0, atol=0)
    assert peeled.called


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_take_each_share_once(as_if_large, threads):
    def fn(x, y):
        return x.add_(y.t()).sum(0)

    as_if_large()
    before, compiled = torch.get_num_threads(), Compiled(fn)
    torch.set_num_threads(threads)
    try:
        x, y = torch.randn(2, 700, 700).unbind()
        expected = x + y.t()
        assert_close(compiled(x := x.clone(), y), expected.sum(0))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(x, expected) and compiled.report.kernels
