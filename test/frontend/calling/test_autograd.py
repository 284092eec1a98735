"""Where compiled code meets autograd, called directly and through AOTAutograd's wrappers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from support.compiled import Compiled, assert_close, check, gradients, leaf


def test_an_argument_gains_a_gradient_by_being_overwritten():
    check(lambda a, b, c: (c.copy_(a * b) + 1, c[0]), leaf(3), leaf(3), torch.zeros(3))


def test_a_view_of_a_pending_collective_passes_its_gradient_on():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, w = leaf(3, 4), leaf(4)
        pending = funcol.all_reduce(x, "sum", dist.group.WORLD)[1:]
        got = gradients(Compiled(lambda x, w: (x * w).sin().sum(), dynamic=None)(pending, w), x, w)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(got, gradients((x[1:] * w).sin().sum(), x, w))


def test_an_argument_that_autograd_overwrites_is_saved_as_a_copy():
    x, compiled = leaf(4, 8), Compiled(lambda h: F.silu(h, inplace=True) * 2)
    expected = gradients((F.silu(x) * 2).sum(), x)
    torch.testing.assert_close(gradients(compiled(x * 1).sum(), x), expected)
    with torch.autograd.graph.save_on_cpu():
        y = compiled(x * 1)
    torch.testing.assert_close(gradients(y.sum(), x), expected)
    assert sum(each.bytes for each in compiled.report.saved) == x.nbytes


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.dropout(x, 0.0) @ w,
        lambda x, w: x.T.contiguous().T @ w,
        lambda x, w: (x @ w, w[0].detach().clone()),
    ],
)
def test_other_copies_leave_the_argument_itself_to_be_saved(fn):
    compiled = Compiled(fn)
    compiled(leaf(16, 8), leaf(8, 8))
    assert compiled.graphs == 1
    assert "it may be overwritten" not in [each.reason for each in compiled.report.saved]


def test_compiled_autograd_compiles_the_backward_itself():
    x = leaf(5)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = Compiled(lambda x: x.sin().sum().backward())
        compiled(x)
    assert_close(x.grad, x.cos())
    assert compiled.report.kernels and "compiled autograd" in compiled.report.fallbacks[0].op


def test_forward_mode_runs_in_eager():
    compiled, one = Compiled(lambda x: x.sin()), torch.ones(2)
    compiled(one)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(one, one))).tangent
    assert torch.equal(tangent, one.cos()) and "forward-mode" in compiled.report.fallbacks[0].op


def test_results_require_a_gradient_when_eagers_do():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, gradient: None)

    def enabling(x):
        with torch.enable_grad():
            return x.sin()

    assert Compiled(lambda x: Stop.apply(x))(leaf(4)).requires_grad
    with torch.no_grad():
        assert Compiled(enabling)(leaf(4)).requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_of_overlapping_windows_passes_its_gradient_on(dynamic):
    check(lambda x: ((x * 2).unfold(1, 3, 2), x.sum(0)), leaf(2, 7), dynamic=dynamic)


def test_overlapping_windows_in_each_way(any_way):
    def scenario(compile_):
        x = leaf(8)
        windows = compile_(lambda x: x.sin().as_strided((3, 4), (2, 1)))(x)
        return gradients(windows, x, grad_outputs=torch.randn(3, 4))

    any_way.check(scenario)


def test_a_backward_refuses_a_tracer_that_would_miss_its_kernels(any_way):
    x = leaf(8)
    y = any_way(torch.sin)(x)
    with pytest.raises(RuntimeError, match="cannot record Remelt's kernels"):
        make_fx(lambda upstream: torch.autograd.grad(y, x, upstream))(torch.ones(8))
