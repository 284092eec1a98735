"""A few seeds of the two kinds of random programs, and proof that their checks can fail."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from remelt.frontend.capture import exposed
from remelt.runtime.plans import plan
from remelt.transforms.torch_to_melt import rules

from support import guards
from support.compiled import Compiled
from sweeps import random_effects
from sweeps.random_programs import check_seed


@pytest.mark.sampled
@pytest.mark.parametrize("first", range(0, 24, 8))
def test_random_programs(target, first):
    reports = [check_seed(seed, target) for seed in range(first, first + 8)]
    assert sum(len(report.kernels) for report in reports) >= 8


@pytest.mark.sampled
@pytest.mark.parametrize("first", range(0, 24, 12))
def test_random_effects(first):
    reports = [random_effects.check_seed(seed) for seed in range(first, first + 12)]
    assert sum(len(report.kernels) for report in reports) >= 12


def test_a_saved_tensor_that_is_not_protected_is_found(monkeypatch):
    monkeypatch.setattr(exposed, "attributes", lambda *_: {})
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        for seed in range(24):
            random_effects.check_seed(seed)


def test_no_guard_is_put_on_the_size_of_a_base_that_dynamo_cannot_name():
    assert check_seed(603, "emulate:sm_90").kernels


def test_a_wrong_rule_is_found(monkeypatch):
    monkeypatch.setitem(rules.RULES, "mul", rules.RULES["add"])
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        for seed in range(8):
            check_seed(seed, "cpu")


def overrun(fn, fence=None):
    """Runs `fn` with each dynamic size one larger in its kernels than in its buffers."""
    build = plan.build

    def lengthened(data, *rest, **named):
        for step in data["steps"]:
            if step["op"] == "launch":
                step["sizes"] = [f"{size} + 1" for size in step["sizes"]]
        return build(data, *rest, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "build", lengthened)
        with guards.guarded(fence):
            return Compiled(fn, dynamic=True)(torch.ones(37))


@pytest.mark.parametrize("fn", [torch.zeros_like, torch.zero_], ids=["allocated", "argument"])
def test_guards_catch_a_write_one_element_too_far(fn):
    with pytest.raises(AssertionError, match="wrote after a buffer"):
        overrun(lambda x: fn(x))


def test_a_read_one_element_too_far_finds_a_nan():
    assert overrun(lambda x: x.sum()).isnan()


def test_a_read_of_a_fence_ends_the_process():
    code = "import ctypes, torch; from support import guards\n"
    code += "copy = guards._Copy(torch.ones(37).untyped_storage(), 'after')\n"
    code += "for size in (148, 149): print(len(ctypes.string_at(copy.data.data_ptr(), size)))"
    command = [sys.executable, "-uc", code]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.stdout, done.returncode < 0) == ("148\n", True)
