"""Work that a program puts on another stream runs there. A CPU's stand-ins note where."""

import contextlib

import pytest
import torch
from torch.fx import traceback

from remelt.frontend.torch_internals import dynamo
from remelt.runtime.emulator import emulated_driver

from support.compiled import Compiled, agree, leaf


@pytest.fixture
def entered(monkeypatch):
    """For each time that a stream is entered: its number, and the kernels launched meanwhile."""
    found = []

    @contextlib.contextmanager
    def stream(number):
        with emulated_driver(90).record() as launches:
            yield
        found.append((number, [launch.kernel for launch in launches]))

    monkeypatch.setattr(dynamo, "stream", stream)
    return found


def on(number):
    """What Dynamo makes of `torch.cuda.stream(...)`."""
    return traceback.annotate({"stream": number})


def test_a_graph_is_cut_where_the_stream_changes(entered):
    def fn(x, total):
        y = x.sin()
        with on(3):
            z = y.cos()
            total.add_(z.detach())
        return (z + y).exp()

    compiled = Compiled(fn, "emulate:sm_90")
    agree(compiled, fn, (leaf(8), torch.zeros(8)))
    [(number, kernels)] = entered
    assert number == 3 and kernels and all("sin" not in x and "exp" not in x for x in kernels)
    assert not compiled.report.fallbacks


def test_one_that_cannot_be_cut_runs_in_eager_on_its_streams(entered):
    def fn(x):
        y = x.sin()
        with torch.no_grad(), on(2):
            z = y.cos()
        return y * z

    compiled = Compiled(fn, "emulate:sm_90")
    agree(compiled, fn, (leaf(8),))
    assert entered == [(2, [])] and "changes streams" in compiled.report.fallbacks[0].op
