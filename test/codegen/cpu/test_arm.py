"""Kernels for AArch64 give eager's results under QEMU, and the checks around them can fail."""

import os

import pytest
import torch
import torch.nn.functional as F

from remelt.codegen import targets
from remelt.codegen.emission import llvm

from support import accuracy, arm
from support.arm import guest
from support.arm.kernels import ArmKernels
from support.compiled import Compiled, agree, leaf

pytestmark = arm.needs_qemu

TARGET = "cpu:neoverse-n1"


@pytest.fixture(autouse=True)
def emulated():
    with arm.emulated():
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("cpu", ["generic", "neoverse-n1", "neoverse-v2"])
def test_pointwise(cpu):
    x, bias = torch.randn(7, 33), torch.randn(33)
    compiled = arm.check(lambda x, b: F.gelu(x + b), x, bias, cpu=cpu, fence="after")
    assert compiled.schedules() == ["pointwise"]


def test_transpose():
    compiled = arm.check(lambda a, b: a + b.T, torch.randn(33, 131), torch.randn(131, 33))
    assert compiled.schedules() == ["transpose"]


def test_reductions():
    compiled = arm.check(lambda x: (x.sum(0), x.amax(1)), torch.randn(19, 301), fence="after")
    assert compiled.schedules() == ["reduction"]


def test_persistent_and_inner_outer():
    compiled = arm.check(torch.nn.LayerNorm(50), leaf(123, 50))
    assert compiled.schedules() == ["persistent"]
    assert compiled.schedules("backward") == ["inner-outer", "reduction"]


def test_scatter_and_its_device_error():
    x, rows, added = torch.randn(9, 21), torch.randint(9, (40,)), torch.randn(40, 21)
    compiled = arm.check(lambda x, rows, added: x.index_add(0, rows, added), x, rows, added)
    assert "scatter" in compiled.schedules()
    rows[17] = 9
    with pytest.raises(IndexError, match="index out of range in kernel"):
        compiled(x, rows, added)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_floats_round_as_in_eager(dtype):
    def fn(x, wide):
        return x.float(), wide.to(dtype), x * x

    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = accuracy.random_bits(2**16, torch.float32, None)
    compiled = Compiled(fn, TARGET)
    torch.testing.assert_close(
        compiled(every, wide), fn(every, wide), rtol=0, atol=0, equal_nan=True
    )
    assert compiled.report.kernels and not compiled.report.fallbacks


def test_vector_math_keeps_its_bounds():
    names = "exp", "log", "tanh", "erf", "sin", "pow", "rsqrt"
    arguments = [accuracy.arguments(name, torch.float32, 3000) for name in names]

    def fn(arguments):
        return [getattr(torch, name)(*args) for name, args in zip(names, arguments, strict=True)]

    compiled = Compiled(fn, TARGET)
    for name, got, args in zip(names, compiled(arguments), arguments, strict=True):
        assert accuracy.errors(name, got, args).max() <= accuracy.BOUNDS[name].single, name
    assert compiled.report.kernels and not compiled.report.fallbacks


def test_f64_calls_the_math_library():
    arm.check(lambda x: x.erf() + x.sin(), torch.randn(37, dtype=torch.float64))


def test_dropout_draws_eagers_mask_and_saves_it_as_bits():
    def observe(fn, x):
        torch.manual_seed(7)
        y = fn(x)
        return y, *torch.autograd.grad(y.sum(), x), torch.get_rng_state()

    def fn(x):
        return F.dropout(x.relu(), 0.3)

    compiled, x = Compiled(fn, TARGET, check=True), leaf(37, 136)
    torch.testing.assert_close(observe(compiled, x), observe(fn, x), rtol=0, atol=0)
    assert "draw" in compiled.schedules() and not compiled.report.fallbacks
    assert sum(saved.bytes for saved in compiled.report.saved) <= x.numel() // 4


def test_dynamic_sizes_and_a_write_to_a_view():
    def fn(x):
        return x[1:].mul_(2).softmax(-1)

    compiled = arm.check(fn, torch.randn(5, 37), dynamic=True, fence="after")
    for shape in (3, 2), (4, 16), (9, 131):
        agree(compiled, fn, [torch.randn(shape)])
    assert compiled.graphs == 1


def test_two_threads_give_the_bits_of_one(set_threads):
    def tasks():
        return len(os.listdir(f"/proc/{guest.running(target).process.pid}/task"))

    target, x = targets.resolve(TARGET), torch.randn(300, 500)
    with guest.running(target).process as old:  # it may have a team already
        old.kill()
    set_threads(1)
    compiled = arm.check(lambda x: (x.sum(), x.sum(0)), x)
    alone, before = compiled(x), tasks()
    set_threads(2)
    torch.testing.assert_close(compiled(x), alone, rtol=0, atol=0)
    assert tasks() == before + 1


# It takes (threads, a, b, n, workspace), and returns the workspace's misalignment. In bytes:
#     workspace[127] = 0; a[n] = 7; a[0] = b[0]
POKE = """
define i64 @poke(ptr %words) {
  %given = load {i64, ptr, ptr, i64, ptr}, ptr %words
  %a = extractvalue {i64, ptr, ptr, i64, ptr} %given, 1
  %b = extractvalue {i64, ptr, ptr, i64, ptr} %given, 2
  %n = extractvalue {i64, ptr, ptr, i64, ptr} %given, 3
  %workspace = extractvalue {i64, ptr, ptr, i64, ptr} %given, 4
  %spare = getelementptr i8, ptr %workspace, i64 127
  store i8 0, ptr %spare
  %written = getelementptr i8, ptr %a, i64 %n
  store volatile i8 7, ptr %written
  %seen = load volatile i8, ptr %b
  store volatile i8 %seen, ptr %a
  %address = ptrtoint ptr %workspace to i64
  %misalignment = and i64 %address, 63
  ret i64 %misalignment
}
"""


def poke(n, fence=None, threads=2):
    target, x = targets.resolve(TARGET), torch.zeros(5, dtype=torch.uint8)
    kernels = ArmKernels(llvm.emit_object(POKE, target), target, fence)
    step = {"kernel": "poke", "operands": [0, 1], "sizes": ["s0"], "workspace": 64}
    kernels.launcher(step)(threads, x, x[3:], n)
    return x.tolist()


@pytest.mark.parametrize("fence", [None, "before", "after"])
def test_operands_that_alias_still_do(fence):
    assert poke(3, fence) == [7, 0, 0, 7, 0]


@pytest.mark.parametrize(("n", "side"), [(-1, "before"), (5, "after")])
def test_a_write_beyond_a_buffer_is_found(n, side):
    with pytest.raises(AssertionError, match=f"kernel 'poke' wrote {side} a buffer"):
        poke(n)
    with pytest.raises(guest.Crash, match="SIGSEGV in kernel 'poke'"):
        poke(n, side)


def test_a_write_beyond_the_workspace_is_found():
    with pytest.raises(AssertionError, match="wrote after a buffer"):
        poke(3, threads=1)
