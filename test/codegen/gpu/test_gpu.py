"""What is particular to GPU kernels: their PTX, their variants and their traffic."""

import re
import subprocess
import sys
from pathlib import Path

import gpu_counts
import pytest
import torch
import torch.nn.functional as F
from workloads import BLOCKS

from remelt.codegen import targets
from remelt.codegen.emission import ptx
from remelt.frontend.torch_internals import operators
from remelt.runtime.emulator import emulated_driver
from remelt.runtime.launchers.gpu import GpuKernels
from remelt.runtime.plans import calls

from support.compiled import Compiled, agree, check, leaf

EMULATE = "emulate:sm_90"


def launched(compiled, fn, *args):
    with emulated_driver(90).record() as launches:
        agree(compiled, fn, args)
    return launches


@pytest.mark.sampled
@pytest.mark.skipif(ptx.find_ptxas() is None, reason="ptxas is not installed")
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", ["add_rms_norm_bf16", "dropout_add_layer_norm", "transpose_add"])
def test_ptxas_assembles_without_spills(name, arch):
    registers, spills = gpu_counts.usage(BLOCKS[name], arch)
    assert 0 < registers <= 128 and spills == 0


@pytest.mark.parametrize(
    "name", ["dropout_add_layer_norm", "masked_softmax", "cross_entropy", "rotary", "transpose_add"]
)
def test_large_accesses_are_coalesced_and_read_once(name):
    sectors, traffic = gpu_counts.worst_counts(gpu_counts.launches(lambda: BLOCKS[name](shrink=8)))
    assert sectors <= gpu_counts.MOST_SECTORS and traffic <= gpu_counts.MOST_TRAFFIC


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_oldest_and_the_newest_architecture(arch, dtype):
    def fn(x, index):
        return F.layer_norm(x[index].clamp(max=1), (64,)).softmax(-1)

    check(fn, leaf(20, 64, dtype=dtype), torch.randint(20, (9,)), target=f"emulate:{arch}")


def test_the_launcher_picks_the_general_variant_when_it_must():
    def fn(x):
        return x.softmax(-1)

    def kernel(x):
        (launch,) = launched(compiled, fn, x)
        return (
            "general"
            if launch.kernel.endswith("_general")
            else launch.loads.bytes // 32 // launch.loads.requests
        )

    compiled, memory = Compiled(fn, EMULATE, dynamic=True), torch.randn(50_000)
    assert kernel(memory[4:][: 16 * 256].view(16, 256)) == 16
    assert kernel(memory[8:][: 24 * 128].view(24, 128)) == 16
    assert kernel(memory[5:][: 16 * 256].view(16, 256)) == "general"
    assert kernel(memory[4:][: 16 * 255].view(16, 255)) == "general"
    assert kernel(memory[4:][: 3 * 8192].view(3, 8192)) == "general"
    assert compiled.graphs == 1


def test_a_row_too_long_for_registers_waits_in_shared_memory():
    def fn(x):
        return x.softmax(-1)

    x = torch.randn(128, 20_000)
    (launch,) = launched(Compiled(fn, EMULATE), fn, x)
    assert launch.loads.bytes == launch.stores.bytes == x.nbytes


def test_a_bad_index_fails_an_assertion_that_names_its_operator(monkeypatch):
    def fn(table, tokens, labels):
        return F.embedding(tokens, table), table.gather(0, labels[:, None])

    monkeypatch.setattr(GpuKernels, "finish", lambda *_: None)  # as on a card
    compiled, good, bad = Compiled(fn, EMULATE), torch.tensor([1, 2]), torch.tensor([1, 99])
    with pytest.raises(IndexError, match=r"index out of range in .*embedding"):
        compiled(torch.ones(4, 3), bad, good)
    with pytest.raises(IndexError, match=r"index out of range in .*gather"):
        compiled(torch.ones(4, 3), good, bad)
    agree(compiled, fn, (torch.randn(4, 3), good, good))


def test_the_next_call_raises_too_but_not_for_a_division_by_zero():
    kernels = GpuKernels(b"", torch.device("cpu"), "cuda:sm_90")
    kernels.driver._error_word[0] = 1
    with pytest.raises(IndexError, match="a GPU kernel of an earlier call"):
        kernels.begin()
    kernels.driver._error_word[0] = 2
    kernels.begin()


def test_a_concatenation_of_many_parts_takes_several_launches():
    parts = list(torch.randn(170, 4).clone().unbind())
    compiled = Compiled(torch.stack, EMULATE)
    with emulated_driver(90).record() as launches:
        assert torch.equal(compiled(parts), torch.stack(parts))
    assert len(launches) > 1 and max(len(x.operands) for x in launches) <= 170


def test_long_parameter_lists_get_a_ptx_that_has_them():
    def version(count):
        text = f"define ptx_kernel void @k({', '.join(['i64'] * count)}) {{ ret void }}"
        return re.search(r"\.version (\S+)", ptx.emit_ptx(text, targets.resolve("cuda:sm_80")))[1]

    assert (version(512), version(513)) == ("7.0", "8.1")


def test_a_library_is_given_aligned_operands():
    x = torch.arange(41.0)
    assert calls.aligned(x[4:]).data_ptr() == x[4:].data_ptr()
    moved = calls.aligned(askew := x[1:].view(5, 8).T)
    assert moved.data_ptr() % 16 == 0 and moved.stride() == (1, 8) and torch.equal(moved, askew)


def test_a_library_may_leave_out_a_result_that_nothing_reads(monkeypatch):
    def kernel(q, k, v, bias, has_statistics, *_, **__):
        seed = torch.empty((), dtype=torch.long)
        return q + 1, None, None, None, q.size(2), k.size(2), seed, seed.clone(), None

    def fn(q):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, False)[0] * 2

    monkeypatch.setattr(operators, "refuse_overridden", lambda *_: None)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", kernel, "CPU")
        check(fn, torch.randn(2, 4, 16, 8), target=EMULATE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_command_skips_without_a_card(tmp_path):
    command = [sys.executable, Path(gpu_counts.__file__).with_name("gpu.py")]
    run = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert run.stdout == "skipped: PyTorch finds no GPU\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_cuda_tensors_take_the_gpu_path():
    def fn(x, w):
        return F.gelu(F.layer_norm(x @ w, (64,)))

    args = [leaf(*shape).detach().cuda().requires_grad_() for shape in ((90, 32), (32, 64))]
    compiled = Compiled(fn, None)
    got, expected = (
        [y, *torch.autograd.grad(y.square().sum(), args)] for y in (compiled(*args), fn(*args))
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)
    assert compiled.report.kernels and not compiled.report.fallbacks
