"""`torch.compile(backend="remelt")` and `remelt.explain`, as a user meets them."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from compiled import Compiled, agree, check, leaf
from torch.autograd import forward_ad

import remelt
from remelt.pipelines import opt


def block(x, w):
    return F.gelu(F.layer_norm(x @ w, (16,))).sum(0)


def test_it_needs_no_import_and_no_compiler_on_the_path(tmp_path):
    program = """
import torch
x = torch.randn(70, requires_grad=True)
with torch.profiler.profile() as profile:
    compiled = torch.compile(lambda x: x.sin().sum(), backend="remelt")
    compiled(x)
with torch.profiler.profile() as profile:
    compiled(x).backward()
assert not any(event.name in ("aten::sin", "aten::cos") for event in profile.events())
torch.testing.assert_close(x.grad, x.cos())
"""
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=environment)


def test_explain_lists_kernels_fallbacks_and_saved_tensors():
    report = remelt.explain(lambda x, w: block(x, w).sort().values, leaf(40, 8), leaf(8, 16))
    assert "aten.sort.default" in {fallback.op for fallback in report.fallbacks}
    assert any({"layer_norm", "gelu"} <= set(kernel.ops) for kernel in report.kernels)
    product = next(each for each in report.saved if each.op == "mm")
    assert (product.shape, product.bytes) == ((40, 16), 2560)
    assert product.source.startswith(__file__)
    assert all(part in str(report) for part in ("Kernels: ", "aten.sort", "2.5 KiB", "peak: "))


def test_a_custom_operator_runs_through_aten_and_is_reported(target, caplog):
    @torch.library.custom_op(f"remelt_test::flipped_{target[:3]}", mutates_args=())
    def flipped(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T  # not the strides that its fake promises

    flipped.register_fake(torch.empty_like)
    name = f"remelt_test.flipped_{target[:3]}.default"
    check(lambda x: x + flipped(x * 2), torch.randn(5, 6), target=target, fallbacks=[name])
    assert f"{name} runs through ATen" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_buget": 1}, "did you mean 'memory_budget'"),
        ({"index_width": 16}, "not 32 or 64"),
        ({"target": "cuda:sm_1"}, "unknown GPU 'sm_1'"),
        ({"target": "cuda:sm_90"}, "'emulate:sm_90' runs GPU code on them"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="remelt", options=options)(torch.ones(3))


def test_each_dump_continues_to_the_next(target, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("REMELT_DUMP", str(tmp_path))
    check(block, leaf(40, 8), leaf(8, 16), target=target)
    stages = sorted((tmp_path / "graph0").glob("*.mlir"))
    names = [stage.stem.partition("-")[2] for stage in stages]
    assert names[0] == "import" and list((tmp_path / "graph0").glob("*.ll"))

    def run(path, *flags):
        assert not opt.run([str(path), *flags])
        return capsys.readouterr().out

    for i in range(names.index("drop-host")):
        assert run(stages[i], f"--{names[i + 1]}") == run(stages[i + 1])
    assert "llvm.func" in run(stages[-1])


def test_a_changing_learning_rate_builds_no_new_kernel(target):
    def step(weight, gradient, rate):
        weight.add_(gradient, alpha=-rate)

    compiled = Compiled(step, target, dynamic=None)
    for rate in (0.1, 0.2, 0.3, 1e-9):
        agree(compiled, step, (torch.zeros(9, dtype=torch.float64), torch.ones(9).double(), rate))
    assert compiled.graphs == 2


def test_arguments_that_overlap_only_later_get_eagers_result():
    def fn(a, b):
        return a.sub_(1.5) * b

    compiled = Compiled(fn)
    compiled(torch.randn(6), torch.randn(6))
    ours = torch.randn(12)
    theirs = ours.clone()
    assert torch.equal(compiled(ours[:6], ours[6:]), fn(theirs[:6], theirs[6:]))
    assert not compiled.report.fallbacks
    assert torch.equal(compiled(ours[:6], ours[3:9]), fn(theirs[:6], theirs[3:9]))
    assert "overlaps another" in compiled.report.fallbacks[0].op


def test_arguments_that_overlap_when_traced():
    def fn(grid, rows):
        grid.mul_(-3)
        return rows[1], rows.sum(0)

    compiled = Compiled(fn)
    for start in (2, 1):
        ours = torch.randn(7, 5)
        theirs = ours.clone()
        got, expected = compiled(ours, ours[start:][:5]), fn(theirs, theirs[start:][:5])
        torch.testing.assert_close(got, expected)
    assert compiled.report.kernels


@pytest.mark.parametrize(
    "fn",
    [lambda x, n: F.interpolate(x, scale_factor=1.7), lambda x, n: x.repeat_interleave(n, 1)],
    ids=["computed", "may_be_zero"],
)
def test_sizes_that_are_not_an_arguments(target, fn):
    compiled = Compiled(fn, target, dynamic=True)
    agree(compiled, fn, (leaf(2, 3, 4, 5), 2))
    assert compiled.schedules("backward")


def test_a_backward_under_autocast_keeps_its_types():
    x, w = leaf(40, 8), leaf(8, 16)
    loss = Compiled(block)(x, w).square().sum()
    with torch.autocast("cpu"):
        got = torch.autograd.grad(loss, (x, w))
    expected = torch.autograd.grad(block(x, w).square().sum(), (x, w))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


def test_an_argument_that_autograd_overwrites_is_saved_as_a_copy():
    x, compiled = leaf(4, 8), Compiled(lambda h: F.silu(h, inplace=True) * 2)
    expected = torch.autograd.grad((F.silu(x) * 2).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(compiled(x * 1).sum(), x), expected)
    with torch.autograd.graph.save_on_cpu():
        y = compiled(x * 1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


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


def test_two_storages_over_one_array_overlap():
    array = torch.zeros(4).numpy()
    result = Compiled(lambda a, b: a.add_(1) + b)(torch.from_numpy(array), torch.from_numpy(array))
    assert result.tolist() == [2] * 4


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


def test_a_second_derivative_is_refused():
    x = leaf(9)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(Compiled(lambda x: x.sin().sum())(x), x, create_graph=True)


def test_several_threads_call_at_once():
    compiled, inputs, results = (
        Compiled(lambda x: x.softmax(-1).sum(0)),
        torch.randn(4, 300, 900),
        {},
    )
    compiled(inputs[0])

    def work(i):
        results[i] = [compiled(inputs[i]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(y, compiled(inputs[i])) for i in range(4) for y in results[i])
