"""Resizing reads eager's pixels, with eager's weights."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from remelt.frontend.capture.operators import undecomposed
from remelt.frontend.torch_internals import dispatcher

from support import compiled
from support.conversion import check

INF = float("inf")
RANKS = {"nearest": 2, "nearest-exact": 1, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


@pytest.mark.parametrize("mode", RANKS)
@pytest.mark.parametrize("size", [{"size": 11}, {"size": 1}, {"scale_factor": 1.7}], ids=str)
@pytest.mark.sampled
def test_values_and_gradients(mode, size):
    x = torch.randn(2, 3, *(6, 7, 5)[: RANKS[mode]])
    check(lambda x: F.interpolate(x, mode=mode, **size), x, grad=True, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_kernels_serve_other_sizes(mode, target):
    def fn(x):
        return F.interpolate(x, (9, 8), mode=mode, align_corners=(mode == "bicubic") or None)

    ours = compiled.check(fn, compiled.leaf(2, 3, 6, 7), target=target, dynamic=True)
    compiled.agree(ours, fn, (compiled.leaf(2, 3, 9, 13),))
    assert ours.graphs == 1


@pytest.mark.parametrize(("old", "new"), [(14, 46), (26, 22), (5, 15), (3, 123)])
def test_nearest_rounds_positions_as_eager_does(old, new):
    check(lambda x: F.interpolate(x, new), torch.arange(float(old))[None, None])


def test_scale_that_keeps_or_doubles_a_size_is_left_to_aten():
    calls = ["aten.upsample_nearest2d.default"]
    check(lambda x: F.interpolate(x, scale_factor=(1.2, 2.1)), torch.randn(1, 2, 4, 7), calls=calls)


@pytest.mark.parametrize("size", [(8, 8), (4, 9), (3, 3)], ids=str)
def test_infinity_spreads_as_in_eager(size):
    x = torch.randn(1, 1, 4, 4)
    x[0, 0, 1, 1] = -INF
    check(lambda x: F.interpolate(x, size, mode="bilinear"), x)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_rounded_by_aten(mode):
    image = torch.randint(256, (1, 3, 8, 7), dtype=torch.uint8)
    calls = [f"aten.upsample_{mode}2d.default"]
    compiled.check(lambda x: F.interpolate(x, (5, 9), mode=mode) + 1, image, fallbacks=calls)


def test_other_threads_trace_as_torch_does():
    is_whole = []

    def trace():
        resize = make_fx(lambda x: F.interpolate(x, (5, 5), mode="bilinear"), tracing_mode="fake")
        with enable_python_dispatcher():
            is_whole.append("upsample" in resize(torch.ones(1, 1, 2, 2)).code)

    undecomposed.install()
    with dispatcher.diverting():
        trace()
        other = threading.Thread(target=trace)
        other.start()
        other.join()
    trace()
    assert is_whole == [True, False, False]
