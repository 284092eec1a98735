"""The option `check` finds a kernel that is wrong, and no other."""

import re

import pytest
import torch
import torch.nn.functional as F
import workloads

from remelt.codegen.cpu import twister
from remelt.codegen.emitter import functions, random, reductions
from remelt.pipelines import check
from remelt.runtime.launchers.gpu import GpuKernels

from support.compiled import Compiled, leaf


@pytest.fixture
def compared(monkeypatch, caplog):
    """The kernels that were compared with the reference. None may be passed over."""
    seen, compare = [], check._compare
    monkeypatch.setattr(
        check, "_compare", lambda step, *rest: (seen.append(step["kernel"]), compare(step, *rest))
    )
    yield seen
    assert not [r for r in caplog.get_records("call") if "cannot check" in r.getMessage()]


def step(compiled, *args):
    result = compiled(*args)
    if result.requires_grad:
        result.backward(torch.randn_like(result))


def miscompile(monkeypatch, name, wrong):
    monkeypatch.setitem(functions._ROUNDED, name, wrong)


def cancelling(x):
    """Rounding decides the signs here, and so which elements the `relu` keeps."""
    centred = x - x.mean(-1, keepdim=True)
    return (centred.sum(-1, keepdim=True).sign() * centred).relu().to(torch.bfloat16)


def update(cache, row, index):
    cache.index_copy_(0, index, row.tanh())
    return row.mul_(2).add_(1)


def specials():
    ends = [0.0, -0.0, 1e-42, 1e38, -1e38, 88.8, -104.0, torch.inf, -torch.inf, torch.nan]
    return torch.cat([torch.tensor(ends), torch.randn(30)]).view(20, 2).requires_grad_()


PROGRAMS = {
    "cancelling": lambda: (cancelling, (leaf(9, 333),)),
    "dropout": lambda: (lambda x: F.layer_norm(F.dropout(x, 0.3), (70,)), (leaf(67, 70),)),
    "random_f64": lambda: (lambda x: x * torch.rand_like(x), (leaf(5, 7, dtype=torch.float64),)),
    "in_place": lambda: (update, (torch.randn(9, 8), torch.randn(3, 8), torch.tensor([4, 1, 4]))),
    "embedding": lambda: (F.embedding, (torch.randint(5, (40,)), leaf(5, 16))),
    "argmax": lambda: (lambda x: x.gather(1, x.softmax(1).argmax(1, True)), (leaf(6, 50),)),
    "partial": lambda: (lambda x: x.var(0) + x.logsumexp(0) + x.amax(0), (leaf(200, 24),)),
    "far_apart": lambda: (
        lambda x: x.fmod(x.flip(0)) + x // x.flip(0).tanh() + (1 / (-x).relu()).copysign(x - x),
        (specials().detach(),),
    ),
    "specials": lambda: (lambda x: (x.exp() / x.sigmoid()).log().sin().sum(1), (specials(),)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_right_kernel_passes(name, target, compared):
    fn, args = PROGRAMS[name]()
    compiled = Compiled(fn, target, check=True)
    step(compiled, *args)
    fusions = [kernel for kernel in compiled.report.kernels if kernel.schedules != ("draw",)]
    assert compared == [kernel.name for kernel in fusions] != []


@pytest.mark.parametrize("name", ["add_rms_norm_bf16", "masked_softmax", "rotary", "adamw_step"])
def test_workloads_pass(name, compared):
    fn, args = workloads.BLOCKS[name](shrink=8 if name in ("masked_softmax", "rotary") else 128)
    step(Compiled(fn, check=True), *args)
    assert compared


def test_sizes_may_change(target, compared):
    compiled = Compiled(
        lambda x: torch.cat([x, x]).flatten()[1:].softmax(0), target, True, check=True
    )
    for shape in (5, 7), (9, 3):
        step(compiled, leaf(*shape))
    assert compiled.graphs == 1 and len(compared) == 2 * len(compiled.report.kernels)


def test_the_first_wrong_kernel_is_named_with_its_line(monkeypatch, target):
    def fn(x):
        y = x.exp().cummax(1).values
        z = y / (x + 9)
        return z.cummax(1).values / x

    miscompile(monkeypatch, "div", lambda a, b: a * (1 / b))  # wrong by at most an ulp
    x = torch.randn(16, 16)
    torch.testing.assert_close(Compiled(fn, target)(x), fn(x), rtol=1e-3, atol=1e-3)
    with pytest.raises(check.Mismatch) as caught:
        Compiled(fn, target, check=True)(x)
    place = re.escape(f"({__file__}:{fn.__code__.co_firstlineno + 2})")
    assert re.match(
        rf"kernel 'pointwise_add_div_1' {place} of the forward differs from its reference\n"
        rf"  result: float32\[16, 16\] of 'div' {place}\n  wrong:  \d+ of 256 elements\n",
        str(caught.value),
    )


def test_a_wrong_backward_is_named(monkeypatch, target):
    miscompile(monkeypatch, "cos", lambda x: functions.apply("sin", x + 1.5708))
    result = Compiled(torch.sin, target, check=True)(leaf(100))
    with pytest.raises(check.Mismatch, match=r"(?s)of the backward differs.*rounding allows"):
        result.sum().backward()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_that_is_slightly_off_is_found(monkeypatch, target, axis):
    monkeypatch.setattr(reductions.REDUCERS["sum"], "identity", lambda dtype: 0.01)
    with pytest.raises(check.Mismatch, match="of 'sum'"):
        Compiled(lambda x: x.sum(axis), target, check=True)(torch.randn(100, 100))


def test_wrong_random_numbers_are_found(monkeypatch, target):
    monkeypatch.setattr(random, "_PHILOX_KEY_STEPS", (1, 2))
    monkeypatch.setattr(twister, "MIDDLE", 396)
    with pytest.raises(check.Mismatch):
        Compiled(lambda x: F.dropout(x, 0.5), target, check=True)(torch.ones(64))


def test_a_wrong_write_in_place_is_found(monkeypatch, target):
    miscompile(monkeypatch, "add", lambda a, b: a + b + b)
    with pytest.raises(
        check.Mismatch, match=r"first:  2\.0 at \[0\], where the reference has 1\.0$"
    ):
        Compiled(lambda x: x.add_(1), target, check=True)(torch.zeros(8))


def test_a_bad_index_is_still_the_programs_fault(target):
    with pytest.raises(IndexError, match=r"out of range in (index, in )?kernel"):
        Compiled(lambda x, i: x[i] + 1, target, check=True)(torch.ones(4), torch.tensor([9]))


def test_a_fault_on_a_gpu_is_raised_at_once(monkeypatch):
    """Launches are made to return before their fault is read, as those on a card do."""
    launcher = GpuKernels.launcher

    def without_waiting(self, step):
        launch = launcher(self, step)
        launch.__globals__["finish"] = lambda: None
        return launch

    monkeypatch.setattr(GpuKernels, "launcher", without_waiting)
    fn, args = (lambda a, b: a // b), (torch.arange(4), torch.arange(4))
    unchecked = Compiled(fn, "emulate:sm_90")
    assert unchecked(*args)[1:].tolist() == unchecked(*args)[1:].tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="division by zero in kernel 'pointwise"):
        Compiled(fn, "emulate:sm_90", check=True)(*args)
