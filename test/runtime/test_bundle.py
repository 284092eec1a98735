"""The file, and everything that `load` and a call refuse."""

import json
import os
import platform
import random
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch
from torch.testing import assert_close

import remelt
from remelt.codegen.emission import ptx
from remelt.runtime import BundleError, load
from remelt.runtime.bundles import bundle, loaded, storage
from remelt.runtime.launchers import cpu
from remelt.runtime.launchers.driver import DriverError
from remelt.runtime.plans import attention
from remelt.tools import cli, demo

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "test" / "fixtures"
REBUILD = runpy.run_path(str(FIXTURES / "rebuild.py"))
Model = REBUILD["Model"]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the code is for x86-64")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "model.remelt"
    REBUILD["write"](path, "cpu")
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "other.remelt"


def python(code, *args, cwd, **environment):
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("version", range(1, bundle.FORMAT + 1))
@pytest.mark.parametrize("kind", [pytest.param("cpu", marks=on_x86), "gpu"])
def test_bundles_of_every_format_still_run(version, kind):
    module, model = load(FIXTURES / f"v{version}-{kind}.remelt", emulate=kind == "gpu"), Model()
    x = torch.linspace(-2, 2, 28).view(7, 4).requires_grad_()
    found = []
    for each in (module, model):
        y = each(x)["y"]
        found.append((y, torch.autograd.grad(y.square().sum(), (x, each.weight)), each.calls))
    assert_close(*found)


@on_x86
def test_a_bundle_of_format_1_keeps_its_random_numbers_and_leaves_its_argument_free():
    """The program is `F.dropout((x * 2).sin())`, and the mask is what format 1's release gave."""
    x = torch.linspace(0.1, 1, 16).requires_grad_()
    hidden = x * 1
    torch.manual_seed(1)
    y = load(FIXTURES / "v1-dropout.remelt")(hidden)
    mask = torch.tensor([1, 0, 0, 1, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1])
    assert_close(y, (x * 2).sin() * mask * 2)
    hidden += 1
    assert_close(torch.autograd.grad(y.sum(), x)[0], (x * 2).cos() * mask * 4)


def test_the_runtime_stands_alone(made, tmp_path):
    shutil.copytree(ROOT / "runtime", tmp_path / "remelt" / "runtime")
    shutil.copy(ROOT / "__init__.py", tmp_path / "remelt")
    code = """if True:
        import os, sys, torch, remelt
        assert os.path.samefile(os.path.dirname(remelt.__file__), "remelt")
        for path, emulate in (sys.argv[1], False), (sys.argv[2], True):
            module = remelt.runtime.load(path, emulate=emulate)
            module(torch.ones(3, 4))["y"].sum().backward()
            assert module.weight.grad[0, ::2].tolist() == [0, 3], module.weight.grad
        banned = ("torch_mlir", "torch._dynamo", "torch._inductor", "torch.export._trace")
        found = [name for name in sys.modules if name.startswith(banned)]
        assert not found, found
    """
    python(code, made, FIXTURES / "v1-gpu.remelt", cwd=tmp_path)


def test_the_bytes_are_reproducible(made, path, tmp_path):
    shutil.copy(FIXTURES / "rebuild.py", tmp_path)
    code = "import sys, rebuild; rebuild.write(sys.argv[1], 'cpu')"
    python(code, path, cwd=tmp_path, PYTHONHASHSEED="12")
    assert path.read_bytes() == made.read_bytes()


@on_x86
def test_a_served_bundle_of_format_4_still_runs():
    """It has a packed weight, a derived one, a cache of zeros and a variant."""
    module, model = load(FIXTURES / "v4-served.remelt"), REBUILD["Served"]()
    for length in (3, 1):
        x = torch.linspace(-1, 1, 16 * length).view(length, 16)
        assert_close(module(x), model(x))
    assert_close(module.state_dict(), model.state_dict())


def test_weights_keep_their_strides():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = {
        "image": image.bfloat16(),
        "expanded": torch.arange(3).expand(2, 3),
        "sliced": image[1, :, ::2],
        "complex": torch.randn(2, 3, dtype=torch.complex128).t(),
        "flag": torch.tensor(True),
        "empty": torch.zeros(0, 2),
    }
    table, section = storage.store(tensors | {"zeros": torch.zeros(1 << 20)})
    found = storage.tensors(table, memoryview(section))
    assert len(section) < 2000 and not found.pop("zeros").any()
    assert_close(found, tensors, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("edit", [{"offset": 1 << 20}, {"offset": -64}, {"strides": [1, -1]}])
def test_a_weight_must_lie_in_its_section(made, path, edit):
    contents = bundle.read(made)
    contents.manifest["weights"]["weight"] |= edit
    bundle.write(path, contents)
    with pytest.raises(BundleError, match=r"'weight' (does not lie in|cannot have the layout)"):
        load(path)


def test_a_failed_write_leaves_the_old_file(made, path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk is full"):
        bundle.write(path, bundle.read(made))
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        remelt.export(torch.sin, (torch.ones(1),), path.parent / "missing" / "a.remelt")
    with pytest.raises(FileExistsError, match="not a regular file"):
        remelt.export(torch.sin, (torch.ones(1),), path.parent)


def test_any_cut_or_changed_byte_is_noticed(made, path):
    data, generator = made.read_bytes(), random.Random(0)
    places = [*range(bundle.HEADER.size + 1), *generator.sample(range(len(data)), 150), -1]
    for place in places:
        path.write_bytes(data[:place])
        with pytest.raises(BundleError, match="is truncated"):
            load(path)
        changed = bytearray(data)
        changed[place] ^= 1 << generator.randrange(8)
        path.write_bytes(changed)
        with pytest.raises(BundleError, match=r"damaged|truncated|not a Remelt|upgrade Remelt"):
            load(path)
    path.write_bytes(data + b"\n")
    with pytest.raises(BundleError, match="goes on after its last section"):
        load(path)


def test_other_files_are_named_as_such(made, path, monkeypatch):
    torch.save(Model().state_dict(), path)
    for other in (path, path.parent):
        with pytest.raises(BundleError, match="is not a Remelt bundle"):
            load(other)
    contents = bundle.read(made)
    with monkeypatch.context() as patch:
        patch.setattr(bundle, "FORMAT", 5)
        bundle.write(path, contents)
    with pytest.raises(BundleError, match=r"in bundle format 5, .* only up to format 4"):
        load(path)


def test_a_count_in_the_manifest_allocates_nothing(made, path):
    contents = bundle.read(made)
    contents.manifest["signature"]["backward"]["results"] = 2**70
    bundle.write(path, contents)
    with pytest.raises(BundleError, match="more results than"):
        load(path)


def test_a_bundle_that_is_replaced_stays_private(made, path):
    path.write_bytes(b"old")
    path.chmod(0o600)
    bundle.write(path, bundle.read(made))
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (made.read_bytes(), 0o600)


def test_an_unknown_operator_is_named(path):
    remelt.export(torch.sort, (torch.ones(3),), path)
    contents = bundle.read(path)
    text = json.dumps(contents.manifest).replace("aten.sort.default", "mine.sort.default")
    bundle.write(path, bundle.Bundle(json.loads(text), contents.sections))
    with pytest.raises(BundleError, match=r"'mine\.sort\.default'.* import it first"):
        load(path)


@on_x86
def test_a_cpu_without_the_instructions_is_refused(path, monkeypatch):
    remelt.export(torch.sin, (torch.ones(40),), path, target="cpu:x86-64-v4")
    present = dict.fromkeys(bundle.read(path).manifest["features"], True) | {"avx512f": False}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: present)
    with pytest.raises(BundleError, match="this CPU lacks avx512f: "):
        load(path)
    remelt.export(torch.sin, (torch.ones(40),), path, target="cpu:generic")
    with pytest.raises(BundleError, match="is for aarch64, but this machine is x86_64"):
        load(path)


def test_a_bundle_needs_its_own_kind_of_device(made, monkeypatch):
    with pytest.raises(BundleError, match="emulate=True runs GPU bundles"):
        load(made, emulate=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DriverError, match=r"finds no GPU.*emulate=True"):
        load(FIXTURES / "v1-gpu.remelt")


@pytest.mark.skipif(ptx.find_ptxas() is None, reason="ptxas is not installed")
def test_a_cubin_comes_with_the_ptx(path):
    remelt.export(torch.relu, (torch.ones(40),), path, target="cuda:sm_86")
    sections = {name: bytes(data) for name, data in bundle.read(path).sections.items()}
    assert sections["cubin"].startswith(b"\x7fELF") and b".target sm_86" in sections["ptx"]


def test_a_card_gets_the_code_that_it_can_run():
    chosen = [loaded.gpu_code("sm_86", card, True, "a") for card in (86, 89, 90, 120)]
    assert chosen == ["cubin", "cubin", "ptx", "ptx"]
    assert loaded.gpu_code("sm_86", 86, False, "a") == "ptx"
    with pytest.raises(BundleError, match="sm_86 or later, but this GPU is sm_80"):
        loaded.gpu_code("sm_86", 80, True, "a")


def freed():
    tensor = torch.ones(3, 4)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3, 4)


BAD_ARGUMENTS = [
    (lambda: torch.ones(3, 5), ValueError, r"'x' has the shape \[3, 5\], but .* takes \[3, 4\]"),
    (lambda: torch.ones(3, 4, 1), ValueError, "but the bundle takes 2 axes"),
    (lambda: torch.ones(65, 4), ValueError, r"x.shape\[0\] is 65, but the bundle takes 1 to 64"),
    (lambda: torch.ones(3, 4).double(), TypeError, "dtype torch.float64, but .* torch.float32"),
    (lambda: torch.ones(3, 4, device="meta"), ValueError, "on the device meta, but must be on cpu"),
    (lambda: torch.ones(3, 4).to_sparse(), TypeError, "'x' is sparse"),
    (lambda: torch.ones(3, 4).numpy(), TypeError, "is a ndarray, but the bundle takes a tensor"),
    (freed, ValueError, "has no memory behind it"),
    (fake, TypeError, "a FakeTensor, which kernels cannot read"),
]


@pytest.mark.parametrize(("make", "error", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_before_any_kernel(made, make, error, message):
    module = load(made)
    with pytest.raises(error, match=message):
        module(make())
    assert module.calls == 0


def test_arguments_are_counted_and_named(made):
    module, x = load(made), torch.ones(3, 4)
    for args, kwargs in [((), {}), ((x, x), {}), ((x,), {"x": x}), ((), {"y": x})]:
        with pytest.raises(TypeError, match=r"takes the arguments \(x\), but got"):
            module(*args, **kwargs)
    with pytest.raises(TypeError, match=r"torch\.func transform"):
        torch.vmap(module)(x.expand(2, 3, 4))


OTHER_LAYOUTS = [
    lambda: torch.randn(4, 3).t(),
    lambda: torch.randn(4).expand(3, 4),
    lambda: torch.randn(3, 9)[:, 1::2],
    lambda: torch.randn(3, 4)._neg_view(),
]


@pytest.mark.parametrize("make", OTHER_LAYOUTS)
def test_an_argument_may_have_other_strides(made, make):
    x = make().requires_grad_()
    results = [module(x)["y"] for module in (load(made), Model())]
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in results])


DEPENDING_ON_STRIDES = {
    "written": lambda x: x.contiguous().add_(1) * 2,
    "written after a reshape": lambda x: x.reshape(-1).add_(1) * 2,
    "as_strided": lambda x: x.as_strided([2], [1]) + 1,
    "asked": lambda x: x * (2 if x[1:].is_contiguous() else 3),
}


@pytest.mark.parametrize("name", DEPENDING_ON_STRIDES)
def test_strides_that_could_change_what_the_program_does_are_refused(path, name):
    layouts = torch.ones(3, 4), torch.ones(4, 3).t()
    for example, given in (layouts, layouts[::-1]):
        remelt.export(DEPENDING_ON_STRIDES[name], (example,), path)
        with pytest.raises(ValueError, match="lay it out like the example"):
            load(path)(given)


def test_an_argument_that_a_result_views_keeps_its_strides(path):
    remelt.export(lambda x: x.reshape(-1), (torch.ones(3, 4),), path)
    with pytest.raises(ValueError, match=r"strides \[1, 3\], but the bundle takes \[4, 1\]"):
        load(path)(torch.ones(4, 3).t())


def test_an_argument_that_is_copied_is_still_returned_as_itself_and_kept_apart(path):
    remelt.export(lambda x, y: (x, y.add_(x)), (torch.ones(3, 3), torch.ones(3, 3)), path)
    module, x, y = load(path), torch.randn(3, 3).t(), torch.zeros(3, 3)
    assert module(x, y)[0] is x and y.equal(x)
    with pytest.raises(ValueError, match="overwrites 'y', which shares memory with 'x'"):
        module(y.t(), y)


def test_strides_that_do_not_matter_may_differ(made):
    row = torch.randn(4, 1).t()
    assert_close(load(made)(row), Model()(row))


def test_gradients_may_be_batched(made):
    x, upstream = torch.randn(3, 4, requires_grad=True), torch.randn(5, 3, 3)
    found = [
        torch.autograd.grad(module(x)["y"], x, upstream, is_grads_batched=True)
        for module in (load(made), Model())
    ]
    assert_close(*found)


def test_threads_share_a_bundle(made):
    module, inputs = load(made), [torch.randn(rows, 4) for rows in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(module, inputs)), list(map(Model(), inputs)))


def test_torch_compile_steps_around_a_bundle(made):
    module, x, graphs = load(made), torch.randn(3, 4), []
    outer = torch.compile(
        lambda x: module(x)["y"].sin(), backend=lambda g, _: graphs.append(g) or g
    )
    assert_close(outer(x), Model()(x)["y"].sin())
    assert [len(gm.graph.find_nodes(op="call_method")) for gm in graphs] == [1]


def test_a_call_is_thin(path):
    """It enters few Python functions, and none of them for each argument."""
    args = [torch.randn(8) for _ in range(6)]
    remelt.export(lambda *xs: sum(xs).tanh(), args, path)
    module, entered = load(path), []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        module.forward(*args)
    finally:
        sys.setprofile(None)
    assert [code.co_name for code in entered] == ["forward", "is_dynamo_compiling", "run", "launch"]
    assert entered[-1].co_filename == cpu.__file__


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_holds_none_of_the_plans_memory(dropout):
    """With dropout the CPU takes the unfused path, which saves views of its operands."""
    operands, gradient = [torch.randn(2, 2, 5, 8) for _ in range(3)], torch.randn(2, 2, 5, 8)
    leaves = [x.clone().requires_grad_() for x in operands]
    torch.manual_seed(0)
    eager = torch.nn.functional.scaled_dot_product_attention(*leaves, dropout_p=dropout)
    torch.manual_seed(0)
    result, recording = attention.forward(*operands, None, dropout, False, None, False, [0, 1, 2])
    for reused in (*operands, result):
        reused.data.fill_(torch.nan)
    found = attention.backward(recording, gradient, *leaves, None, eager, [0, 1, 2])
    assert_close(found, torch.autograd.grad(eager, leaves, gradient))


def test_inspect(made, path, capsys):
    assert cli.main(["inspect", str(made)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "Mode: training" in lines
    assert "  x: float32[s0, 4], strides [4, 1], differentiable" in lines
    assert "  s0 is from x.shape[0], which may be 1 to 64" in lines
    assert "  buffer calls: int64[], strides [], overwritten" in lines
    assert cli.main(["inspect", str(path)]) == 1
    assert "No such file" in capsys.readouterr().err


def test_demo(monkeypatch, capsys):
    for name, value in {"STEPS": 8, "BATCH": 4, "LENGTH": 16, "WIDTH": 32, "LAYERS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    assert cli.main(["demo"]) == 0
    rows = {line[:20].strip(): line[20:].split() for line in capsys.readouterr().out.splitlines()}
    first, last = ([float(x) for x in rows[name]] for name in ("first loss", "last loss"))
    assert last[1] == pytest.approx(last[0], abs=1e-3) and last[1] < first[1]
    assert rows["median step"][1::2] == ["ms", "ms"]
    assert float(rows["saved for backward"][2]) < float(rows["saved for backward"][0])
