"""Where compiled code meets autograd, called directly and through AOTAutograd's wrappers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from compiled import Compiled, assert_close, check, leaf
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=["direct", "wrapped"])
def routed(request):
    """Compiles a function. A further result that is a view of an argument needs the wrappers."""

    def compile_(fn, **options):
        if request.param == "direct":
            return Compiled(fn, **options)
        compiled = Compiled(lambda *args: (fn(*args), args[0][1:]), **options)
        return lambda *args: compiled(*args)[0]

    return compile_


def gradients(loss, *leaves, **settings):
    return torch.autograd.grad(loss, leaves, allow_unused=True, **settings)


def test_a_result_that_goes_unused_stays_out_of_the_gradients(routed):
    def fn(x, w, v):
        hidden = x.sin()
        return hidden * w, (hidden * 0).sqrt().t() * v, hidden.sum()

    compiled, leaves = routed(fn, dynamic=True), (leaf(3, 4), leaf(4), leaf(3))
    for used in ([0], [2], [0, 2], [0, 1, 2]):
        got, expected = (
            gradients(sum(results[i].sum() for i in used), *leaves)
            for results in (compiled(*leaves), fn(*leaves))
        )
        for a, b in zip(got, expected, strict=True):
            assert_close(a, b)


def test_a_result_goes_unused_beyond_a_graph_break(target):
    def fn(x, v):
        used, unused = x.cos(), (x * 0).sqrt() * v
        torch._dynamo.graph_break()
        return used.sum(), unused * 2

    x, v = leaf(4), leaf(4)
    Compiled(fn, target)(x, v)[0].backward()
    assert_close(x.grad, -x.sin())
    assert v.grad is None


def test_an_argument_gains_a_gradient_by_being_overwritten():
    check(lambda a, b, c: (c.copy_(a * b) + 1, c[0]), leaf(3), leaf(3), torch.zeros(3))


def test_a_function_is_given_zeros_for_its_own_unused_result():
    class Pair(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: (a * 1, b * 1))
        backward = staticmethod(lambda ctx, first, second: (first, second + 1))

    x, v = leaf(2), leaf(2)
    Compiled(lambda x, v: Pair.apply(x * 2, v * 3))(x, v)[0].sum().backward()
    assert (x.grad.tolist(), v.grad.tolist()) == ([2, 2], [3, 3])


def test_a_view_of_a_pending_collective_passes_its_gradient_on():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, w = leaf(3, 4), leaf(4)
        pending = funcol.all_reduce(x, "sum", dist.group.WORLD)[1:]
        got = gradients(Compiled(lambda x, w: (x * w).sin().sum(), dynamic=None)(pending, w), x, w)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(got, gradients((x[1:] * w).sin().sum(), x, w))


def test_batched_gradients(routed):
    def fn(x):
        return x.sin() * x.sum()

    x, compiled = leaf(4), routed(fn)
    got, expected = (
        gradients(y, x, grad_outputs=torch.eye(4), is_grads_batched=True)
        for y in (compiled(x), fn(x))
    )
    torch.testing.assert_close(got, expected)


def test_a_gradient_under_vmap_is_refused():
    x = leaf(4)
    y = Compiled(lambda x: x.sin())(x)
    with pytest.raises(RuntimeError, match="under vmap"):
        torch.vmap(lambda row: gradients(y, x, grad_outputs=row))(torch.eye(4))


def test_a_second_derivative_is_refused(routed):
    x = leaf(9)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradients(routed(lambda x: x.exp().sum())(x), x, create_graph=True)


def test_an_argument_that_autograd_overwrites_is_saved_as_a_copy():
    x, compiled = leaf(4, 8), Compiled(lambda h: F.silu(h, inplace=True) * 2)
    expected = gradients((F.silu(x) * 2).sum(), x)
    torch.testing.assert_close(gradients(compiled(x * 1).sum(), x), expected)
    with torch.autograd.graph.save_on_cpu():
        y = compiled(x * 1)
    torch.testing.assert_close(gradients(y.sum(), x), expected)
    assert sum(each.bytes for each in compiled.report.saved) == x.nbytes


@pytest.mark.parametrize("view", [lambda queue: queue, lambda queue: queue.detach()[:]])
def test_a_clone_lets_the_caller_overwrite_the_argument(view):
    def contrast(q, queue):
        return (q @ view(queue).clone()).logsumexp(1).sum()

    q, queue = leaf(4, 8), torch.randn(8, 32)
    expected, loss = gradients(contrast(q, queue), q), Compiled(contrast)(q, queue)
    queue[:, :4] = q.detach().T
    torch.testing.assert_close(gradients(loss, q), expected)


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


def test_overwriting_a_saved_argument_raises_and_says_why():
    hidden = leaf(400) * 1
    hidden += Compiled(lambda x: (x * 2).sin())(hidden)
    with pytest.raises(RuntimeError, match=r"(?s)modified by an inplace.*Remelt may save"):
        hidden.sum().backward()


@pytest.mark.parametrize("hooks", ["checkpoint", "keep", "copy"])
def test_hooks_do_not_hide_that_a_saved_argument_was_overwritten(routed, hooks):
    def run(inner):
        def block(x):
            hidden = x * 1
            hidden += inner(hidden)
            return hidden.cos().sum()

        if hooks == "checkpoint":
            return gradients(checkpoint(block, x, use_reentrant=False), x)
        pack = torch.clone if hooks == "copy" else torch.detach
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            return gradients(block(x), x)

    def fn(x):
        return (x * 2).sin()

    x = leaf(400)
    if hooks == "copy":
        torch.testing.assert_close(run(routed(fn)), run(fn))
    else:
        with pytest.raises(RuntimeError, match="Remelt may save"):
            run(routed(fn))


@pytest.mark.parametrize(
    "compile_",
    [Compiled, lambda fn: torch.compile(fn, backend="aot_eager")],
    ids=["remelt", "aot_eager"],
)
def test_a_hook_on_a_result_sees_only_its_uses_outside_the_graph(compile_):
    def fn(x):
        hidden = x * 2
        return hidden, hidden * 5

    seen = []
    hidden, result = compile_(fn)(leaf(1))
    hidden.register_hook(seen.append)
    (hidden + result).backward()
    assert [x.item() for x in seen] == [1]  # eager's sees 6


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


def test_a_sparse_gradient_runs_in_eager():
    module = torch.nn.Embedding(5, 3, sparse=True)
    compiled = Compiled(module)
    compiled(torch.tensor([1, 2])).sum().backward()
    assert module.weight.grad.is_sparse and "sparse" in compiled.report.fallbacks[0].op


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
