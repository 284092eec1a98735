"""Work that a program puts on another stream runs there. The streams here are the CPU's."""

import contextlib

import pytest
import torch

from remelt.frontend.torch_internals import dynamo
from remelt.runtime.emulator import emulated_driver

from support.compiled import Compiled, agree, leaf

SIDE = torch.Stream("cpu")


@pytest.fixture
def entered(monkeypatch):
    """For each time that compiled code enters `SIDE`, the kernels that it launches there."""
    found, real = [], dynamo.stream

    @contextlib.contextmanager
    def stream(number):
        assert real(number) is SIDE
        with emulated_driver(90).record() as launches:
            yield
        found.append([launch.kernel for launch in launches])

    monkeypatch.setattr(dynamo, "stream", stream)
    return found


def test_a_graph_is_cut_where_the_stream_changes(entered):
    def fn(x, total):
        y = x.sin()
        with SIDE:
            z = y.cos()
            total.add_(z.detach())
        return (z + y).exp()

    compiled = Compiled(fn, "emulate:sm_90")
    agree(compiled, fn, (leaf(8), torch.zeros(8)))
    [kernels] = entered
    assert kernels and all("sin" not in x and "exp" not in x for x in kernels)
    assert not compiled.report.fallbacks


def test_one_that_cannot_be_cut_runs_in_eager_on_its_streams(entered):
    def fn(x):
        y = x.sin()
        with torch.no_grad(), SIDE:
            z = y.cos()
        return y * z

    compiled = Compiled(fn, "emulate:sm_90")
    agree(compiled, fn, (leaf(8),))
    assert entered == [[]] and "changes streams" in compiled.report.fallbacks[0].op


def test_a_tensor_that_changes_its_shape_crosses_no_cut(entered):
    def fn(x, bias):
        y = x.sin()
        with SIDE:
            y.t_()
            y.add_(bias)
        return y * 1

    agree(Compiled(fn, "emulate:sm_90"), fn, (torch.randn(3, 3), torch.arange(3.0)))
