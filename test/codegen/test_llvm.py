"""Targets, LLVM IR, object code, PTX and loading."""

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llvmlite.binding as binding
import pytest
import torch

import remelt
from remelt.codegen import targets
from remelt.codegen.emission import literals, llvm, ptx
from remelt.codegen.emitter import functions
from remelt.dialects import machines
from remelt.dialects.dtypes import BF16, F16, F32, F64
from remelt.dialects.target import Target
from remelt.runtime.launchers import native

from support import lanewise

HOST = targets.resolve("cpu")
needs_toolkit = pytest.mark.skipif(not ptx.find_ptxas(), reason="the cuda extra is not installed")


def code_for(text, body, dtype, width):
    target = targets.resolve(text)
    llvm_ir, _ = lanewise.build(body, [dtype], width, target)
    return (ptx.emit_ptx if target.is_gpu else llvm.emit_assembly)(llvm_ir, target)


def returning(value):
    return llvm.emit_object(f"define i32 @f() {{\n  ret i32 {value}\n}}", HOST)


def call(library):
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("f"))()


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("float f0x3A800000", "float 0x3F50000000000000"),
        ("float 1.000000e-01", "float 0x3FB99999A0000000"),
        ("splat (float -inf)", "splat (float 0xFFF0000000000000)"),
        ("fadd float %x, +qnan", "fadd float %x, 0x7FF8000000000000"),
        ("float +snan(0x1)", "float 0x7FF0000020000000"),
        ("<double -0.0, double 1.5>", "<double 0x8000000000000000, double 0x3FF8000000000000>"),
        ("half 1.000000e+00, bfloat -2.0", "half 0xH3C00, bfloat 0xRC000"),
        ('@"float 1.5"(float %v1.5) ; -inf', '@"float 1.5"(float %v1.5) ; -inf'),
    ],
)
def test_literals(new, old):
    assert literals.respell(new) == old


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constants_survive_translation(dtype):
    numbers = [0.1, -0.0, 1e-45, 1e-310, 3.4e38, 2.0**-10, 1e10, torch.inf, -torch.inf, torch.nan]
    x = torch.tensor(numbers + [1 / 3] * 6, dtype=dtype)
    lanewise.assert_identical(lanewise.run(lambda y: y.emit.constants(x.tolist(), y.dtype), x), x)


def test_targets():
    assert targets.resolve("emulate:sm_90") == targets.resolve("cuda:sm_90")
    names = "znver4", "haswell", "sandybridge", "neoverse-v2"
    assert [targets.resolve(f"cpu:{name}").vector_bits for name in names] == [512, 256, 128, 128]
    present = binding.get_host_cpu_features()
    assert all(present[name] for name in targets.features(HOST))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu", "unknown target 'gpu'"),
        ("cpu:haswel", "did you mean 'haswell'"),
        ("cpu:i386", "unknown CPU 'i386'"),
        ("cuda:sm_70", "unknown GPU 'sm_70'"),
    ],
)
def test_unknown_targets(text, message):
    with pytest.raises(ValueError, match=message):
        targets.resolve(text)


def test_an_unknown_target_in_the_ir_does_not_reach_llvm():
    with pytest.raises(ValueError, match="unknown CPU"):
        llvm.emit_object("", Target("cpu", "i386", 128))


def test_llvm_knows_every_cpu(capfd):
    for name in machines.CPUS:
        code = llvm.emit_object("define void @f() {\n  ret void\n}", targets.resolve(f"cpu:{name}"))
        assert code.startswith(b"\x7fELF")
    assert capfd.readouterr().err == ""


def test_spilled_vectors_are_aligned(tmp_path):
    """Or in some processes a spill lies across two pages, and the kernel is far slower."""
    x, bias = (torch.randn(shape, requires_grad=True) for shape in ((512, 768), (768,)))

    def fn(x, bias):
        return torch.nn.functional.gelu(x + bias)

    settings = {"target": "cpu:znver3", "training": True, "options": {"dump": tmp_path}}
    remelt.export(fn, (x, bias), tmp_path / "bundle", **settings)
    code = next(tmp_path.glob("*/*.s")).read_text()
    spills = set(re.findall(r"(vmov\w+)\s+%ymm\d+, \S*\(%r[sb]p\)", code))
    assert spills and spills <= {"vmovaps", "vmovdqa"}


def test_512_bit_vectors_are_not_split():
    assert re.search(r"vmulps.*zmm", code_for("cpu:icelake-server", lambda x: x * x, F32, 16))


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "sapphirerapids", "neoverse-n1"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_floats_call_no_library(cpu, dtype):
    for width in 1, 2, 32:
        assert not re.search(
            "__trunc|__extend|__gnu", code_for(f"cpu:{cpu}", lambda x: x * x + x, dtype, width)
        )


@needs_toolkit
@pytest.mark.parametrize("arch", machines.GPUS)
def test_ptx_assembles_and_cannot_be_contracted(arch):
    code = code_for(f"cuda:{arch}", lambda x: functions.apply("sigmoid", x * x + x), BF16, 4)
    assert "mul.rn.f32" in code and not re.search(r"(mul|add|sub)\.f32", code)
    assert ("cvt.rn.bf16x2.f32" in code) == (arch != "sm_75")
    cubin, usage = ptx.assemble(code, arch)
    assert cubin.startswith(b"\x7fELF")
    assert usage["kernel"].registers > 0 and usage["kernel"].spills == 0


@needs_toolkit
def test_libdevice_is_linked_and_ptxas_errors_are_shown():
    code = code_for("cuda:sm_90", partial(functions.apply, "erf"), F64, 2)
    assert "fma.rn.f64" in code and "kernel" in ptx.assemble(code, "sm_90")[1]
    with pytest.raises(RuntimeError, match=r"(?s)ptxas.*failed.*frobnicate"):
        ptx.assemble(code.replace("fma.rn", "frobnicate"), "sm_90")


def test_a_missing_toolkit_matters_only_to_libdevice_functions(monkeypatch):
    monkeypatch.setattr(ptx, "_toolkit_file", lambda relative: None)
    assert ".entry" in code_for("cuda:sm_90", partial(functions.apply, "sin"), F32, 1)
    with pytest.raises(FileNotFoundError, match=re.escape('pip install ".[cuda]"')):
        code_for("cuda:sm_90", partial(functions.apply, "sin"), F64, 1)


def test_kernels_use_the_openmp_runtime_of_torch():
    source = """declare i32 @omp_get_max_threads()
define i32 @f() {
  %n = call i32 @omp_get_max_threads()
  ret i32 %n
}"""
    library, before = native.load(llvm.emit_object(source, HOST), ["f"]), torch.get_num_threads()
    torch.set_num_threads(7)
    try:
        assert call(library) == 7
    finally:
        torch.set_num_threads(before)


def test_threads_compile_load_and_free_at_once():
    def work(value):
        return call(native.load(returning(value), ["f"]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == list(range(40))


def test_code_is_freed_with_its_library():
    def executable(address):
        with open("/proc/self/maps") as maps:
            spans = re.findall(r"^(\w+)-(\w+) r.x", maps.read(), re.MULTILINE)
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    library = native.load(returning(1), ["f"])
    address = library.address("f")
    assert executable(address)
    del library
    gc.collect()
    assert not executable(address)


def test_bad_objects_are_refused():
    source = "declare void @absent()\ndefine void @f() {\n  call void @absent()\n  ret void\n}"
    with pytest.raises(LookupError, match="needs 'absent'"):
        native.load(llvm.emit_object(source, HOST), ["f"])
    with pytest.raises(LookupError, match="does not define g"):
        native.load(returning(1), ["g"])
    with pytest.raises(ValueError, match="truncated"):
        native.load(returning(1)[:100], ["f"])
    with pytest.raises(ValueError, match="not a 64-bit ELF"):
        native.load(b"text", ["f"])
    foreign = targets.resolve("cpu:x86-64" if HOST.machine.is_arm else "cpu:generic")
    with pytest.raises(ValueError, match="but this machine is"):
        native.load(llvm.emit_object(source, foreign), ["f"])
