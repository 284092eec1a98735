"""`torch.compile(backend="remelt")` and `remelt.explain`, as a user meets them."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import remelt
from remelt.tools.opt import main

from support.compiled import Compiled, agree, check, leaf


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
    largest = max(report.saved, key=lambda each: each.bytes)
    assert (largest.op, largest.shape, largest.bytes) == ("layer_norm", (40, 16), 2560)
    assert largest.source.startswith(__file__)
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
        assert not main.run([str(path), *flags])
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


@pytest.mark.parametrize(
    "fn",
    [lambda x, n: F.interpolate(x, scale_factor=1.7), lambda x, n: x.repeat_interleave(n, 1)],
    ids=["computed", "may_be_zero"],
)
def test_sizes_that_are_not_an_arguments(target, fn):
    compiled = Compiled(fn, target, dynamic=True)
    agree(compiled, fn, (leaf(2, 3, 4, 5), 2))
    assert compiled.schedules("backward")


def test_an_assignment_at_a_tensor_index(target):
    def fn(x, i):
        x[i] = 1
        x[..., i, None] = 2
        x[None, 1:, i] = x[0, 0].clone()
        return x.sum(0)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = Compiled(fn, target)
        agree(compiled, fn, (torch.randn(4, 5, 6), torch.tensor(-2)))
    assert compiled.graphs == 1 and compiled.report.kernels


def test_a_tensor_of_zeros_without_memory_runs_in_eager():
    x = torch._efficientzerotensor(3)
    compiled = Compiled(lambda x: x.exp())
    assert torch.equal(compiled(x), x.exp()) and "no memory" in compiled.report.fallbacks[0].op


def test_a_write_that_aot_autograd_cannot_analyse_runs_in_eager():
    def fn(x):
        return x[0].as_strided((2,), (1,)).zero_() + x.sum()

    compiled = Compiled(fn)
    agree(compiled, fn, (torch.randn(3, 4),))
    assert "cannot analyse" in compiled.report.fallbacks[0].op
