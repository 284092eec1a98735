"""What Remelt does to the process around it: threads, forks, memory, float modes and paths."""

import copy
import logging
import math
import multiprocessing
import os
import pickle
import re
import runpy
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest
import torch
from torch import fx, nn
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import remelt
from remelt.codegen import targets
from remelt.codegen.emission import llvm as emitter
from remelt.tools import cli
from remelt.tools.opt import main

from support.compiled import leaf


@pytest.fixture
def export(tmp_path):
    def run(fn, *args, **settings):
        remelt.export(fn, args, tmp_path / "program.remelt", **settings)
        return remelt.runtime.load(tmp_path / "program.remelt")

    return run


def compiled(fn, **options):
    return torch.compile(fn, backend="remelt", options=options)


def test_a_target_that_this_cpu_lacks_is_refused(monkeypatch):
    host, x = targets.host(), torch.ones(8)
    foreign = "cpu:generic" if targets.architecture(host) == "x86_64" else "cpu:x86-64"
    with pytest.raises(RuntimeError, match=r"asked for is for \w+, but this machine is"):
        compiled(lambda x: x.sin(), target=foreign)(x)
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
    with pytest.raises(RuntimeError, match="but this CPU lacks"):
        remelt.explain(lambda x: x.cos(), x, options={"target": f"cpu:{host.arch}"})


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(20)
    code = child.exitcode
    child.kill()
    return code


def test_a_child_runs_kernels_and_eager_code_after_its_parent(export):
    threads, x = torch.get_num_threads(), torch.ones(200_000)
    loaded = export(lambda x: x * x + x.cos(), x)
    torch.set_num_threads(2)
    try:
        loaded(x)
        assert in_a_child(lambda: assert_close(loaded(x), x * x + x.cos())) == 0
        assert_close(loaded(x), x * x + x.cos())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.long
def test_a_child_runs_what_its_parent_has_only_exported(tmp_path):
    code = """if True:
        import os, signal, torch, remelt
        torch.set_num_threads(2)
        model, x = torch.nn.Linear(300, 300).eval(), torch.ones(1, 300)
        remelt.export(lambda x: model(x).sin(), (x,), "a.remelt")  # which copies the weights
        if not os.fork():
            signal.alarm(20)
            torch.set_num_threads(2)  # or, in a CUDA build, autograd's threads race to renew a pool
            compiled = torch.compile(torch.sin, backend="remelt")
            assert torch.allclose(remelt.runtime.load("a.remelt")(x), compiled(model(x)), atol=1e-5)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("lock", [emitter.LOCK, compile_lock], ids=["llvm", "dynamo"])
def test_a_fork_leaves_no_lock_with_a_thread_that_is_gone(export, lock):
    export(torch.sin, torch.ones(2))
    is_held, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)  # later hooks run first
    stays = threading.Event()

    def hold():
        with lock:
            is_held.set()
            is_forking.wait()
            stays.wait(0.2)

    thread = threading.Thread(target=hold)
    thread.start()
    is_held.wait()
    assert in_a_child(lock.__enter__) == 0
    thread.join()


@pytest.mark.long
def test_code_loads_beside_a_large_tensor(export, tmp_path):
    export(lambda x: (x * 1.5).tanh(), torch.ones(100))
    code = """if True:
        import torch, remelt
        x, kept = torch.randn(100), []
        for i in range(1500):
            kept.append(remelt.runtime.load("program.remelt"))
            assert torch.allclose(kept[-1](x), (x * 1.5).tanh())
            if i % 500 == 0:
                kept.append(torch.empty(3 << 30, dtype=torch.uint8))
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_flushing_denormals_leaves_no_trace(tmp_path):
    def fn(x):
        return x * 1e-40

    x, path = torch.tensor([1e30]), tmp_path / "program.remelt"
    torch.set_flush_denormal(True)
    try:
        assert compiled(fn)(x) == fn(x) == 0
        remelt.export(fn, (x,), path)
        assert fn(x) == 0
    finally:
        torch.set_flush_denormal(False)
    torch.compiler.reset()
    assert compiled(fn)(x) == remelt.runtime.load(path)(x) == fn(x) > 0


class Pausing(nn.Module):
    """Runs `meanwhile` on another thread, whenever it is traced."""

    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.last = nn.Linear(4, 4), torch.rand(4), None
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        self.last = self.linear(x) * self.scale
        if type(x) is not torch.Tensor:
            assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self.meanwhile).result()
        return self.last.sin()


@pytest.mark.parametrize("shapes", [None, ({0: Dim("n")},)], ids=["static", "dynamic"])
def test_an_export_is_not_seen_by_other_threads(export, shapes):
    model, x, visits = Pausing(), torch.randn(3, 4), []
    wanted, other = model(x), compiled(lambda x: x.cos())
    other(x)

    def meanwhile():
        assert torch.compiler.is_compiling() is False and torch.compiler.is_exporting() is False
        assert torch.backends.mkldnn.enabled and torch._C._get_nnpack_enabled()
        assert not torch.fx.experimental._config.backed_size_oblivious
        assert pickle.loads(pickle.dumps(max))(x[0, 0], 100) == 100
        assert type(model.last) is type(model.calls) is torch.Tensor
        assert_close(model(x), wanted)
        assert_close(other(x), x.cos())
        for use_reentrant in (False, True):
            runs = []
            block = lambda x, runs=runs: runs.append(1) or x.sin().sin()  # noqa: E731
            checkpoint(block, leaf(2), use_reentrant=use_reentrant).sum().backward()
            assert len(runs) == 2
        visits.append(1)

    model.meanwhile = meanwhile
    loaded = export(model, x, training=True, dynamic_shapes=shapes)
    assert model.calls == 1 + len(visits) > 1
    assert_close(loaded(x), wanted)


def test_two_threads_export_one_module(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    paths, before = [tmp_path / name for name in "abc"], dict(vars(nn.Module))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda path: remelt.export(model, (x,), path, training=True), paths))
    assert len({path.read_bytes() for path in paths}) == 1
    assert dict(vars(nn.Module)) == before


def test_builtins_put_no_condition_on_a_size(export):
    def fn(x):
        return x * max(x.shape[0], 4) / math.pow(x.shape[0], 2)

    def clipped(x):
        return min(x.sum(), x.mean()) + x

    for function in (fn, clipped):
        loaded = export(function, torch.ones(6), dynamic_shapes=({0: Dim("n")},))
        for x in (torch.randn(2), torch.randn(9)):
            assert_close(loaded(x), function(x))


def test_sizes_that_the_program_may_fix_or_join(export):
    def fn(x, y):
        return (x + y) @ torch.ones(6, 2)

    shapes = [[Dim.AUTO, Dim.AUTO]] * 2
    loaded = export(fn, leaf(4, 6), leaf(4, 8)[:, :6], dynamic_shapes=shapes, training=True)
    x, y = leaf(9, 6), leaf(9, 11)[:, :6]
    assert_close(loaded(x, y), fn(x, y))
    with pytest.raises(ValueError, match="'y' has the shape"):
        loaded(x, y[1:])
    with pytest.raises(ValueError, match="'n' is both 4 and 5"):
        export(fn, leaf(4, 6), leaf(5, 6), dynamic_shapes=[{0: Dim("n")}] * 2)
    with pytest.raises(ValueError, match="the size 4, which"):
        export(fn, leaf(4, 6), leaf(4, 6), dynamic_shapes=[{0: Dim("n", max=3)}] * 2)


def test_paths_that_are_not_utf8(tmp_path, monkeypatch, capsys, caplog):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    # With pytest's handlers, torch logs each graph's text, and fails on the path in it.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    (folder / "model.py").write_text("def fn(x):\n    return x.sin().sum()  # the line\n")
    fn, x = runpy.run_path(str(folder / "model.py"))["fn"], leaf(8)
    monkeypatch.setenv("REMELT_CACHE_DIR", str(folder / "cache"))
    for options in ({}, {}, {"dump": folder / "dump"}):
        torch.compiler.reset()
        assert_close(compiled(fn, **options)(x), fn(x))
    remelt.export(fn, (x,), os.fsencode(folder / "a.remelt"))
    assert_close(remelt.runtime.load(folder / "a.remelt")(x), fn(x))
    remelt.explain(fn, x).to_html(folder / "a.html")
    assert "# the line" in (folder / "a.html").read_text()
    dumped = next(folder.glob("dump/*/*import.mlir"))
    assert main.run([str(dumped), "--remelt-pipeline", "-o", str(folder / "out.mlir")]) == 0
    assert cli.main(["inspect", str(folder / "a.remelt")]) == cli.main(["cache", "clear"]) == 0
    assert "Removed 1 entry" in capsys.readouterr().out
    monkeypatch.setenv("REMELT_CACHE_DIR", str(folder / "model.py"))
    compiled(lambda x: x.cos())(x)
    assert "caf\\xe9/model.py'" in caplog.text


def test_a_bundles_children_are_fixed(export):
    layers = OrderedDict(body=nn.Linear(4, 4), act=nn.Tanh(), head=nn.Linear(4, 2, bias=False))
    model, x = nn.Sequential(layers), torch.randn(3, 4)
    original = export(model, x, training=True)
    for loaded in (original, copy.deepcopy(original)):
        for change in (
            lambda m: setattr(m, "head", nn.Linear(4, 2)),
            lambda m: setattr(m, "head", m.body),
            lambda m: setattr(m, "act", nn.ReLU()),
            lambda m: delattr(m, "head"),
            lambda m: setattr(m.head, "bias", nn.Parameter(torch.ones(2))),
            lambda m: m.body.register_forward_hook(print),
            lambda m: setattr(m.body, "forward", torch.sin),
            lambda m: prune.identity(m.body, "weight"),
        ):
            with pytest.raises(RuntimeError, match="export the changed model"):
                change(loaded)
        assert_close(loaded(x), model(x))
    loaded.head.weight = model.head.weight = nn.Parameter(torch.randn(2, 4))
    assert_close(loaded(x), model(x))
    with pytest.raises(RuntimeError, match="export the changed model"):
        parametrizations.weight_norm(loaded.head)
        loaded(x)


def test_tied_tensors_of_a_bundle_cannot_part(export):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(3, 4)
    model[2].weight = model[0].weight
    loaded = export(model, x)
    loaded.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    assert_close(loaded(x), model(x))
    loaded.get_submodule("2").weight = nn.Parameter(torch.randn(4, 4))
    with pytest.raises(ValueError, match="were one tensor"):
        loaded(x)


def test_a_bundle_refuses_fake_and_inference_tensors(export):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    loaded = export(model, x, training=True)
    result = loaded(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for run in (lambda: loaded(x), lambda: result.backward(x)):
            with pytest.raises(RuntimeError, match="need memory"):
                run()
    with torch.inference_mode():
        loaded.get_submodule("1").running_mean = torch.zeros(4)
    with pytest.raises(RuntimeError, match="made in inference mode"):
        loaded(x)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_a_bundle_refuses_what_would_miss_its_kernels(export):
    x = torch.randn(8)
    loaded = export(torch.sin, x)
    for record in (make_fx(loaded), lambda x: torch.jit.trace(lambda x: loaded(x) + x, x)):
        with pytest.raises(RuntimeError, match="cannot record Remelt's kernels"):
            record(x)
    with forward_ad.dual_level():
        assert_close(loaded(x), x.sin())
        with pytest.raises(RuntimeError, match="'arg0' has a tangent"):
            loaded(forward_ad.make_dual(x, x))


def test_a_bundle_says_that_its_mode_is_fixed(export, caplog):
    loaded = export(nn.Dropout(), leaf(8), training=True)
    loaded.train()
    export(nn.Tanh(), leaf(8), training=True).eval()
    export(nn.Sequential(nn.Dropout(), nn.Tanh()).eval(), leaf(8), training=True).eval()
    assert not caplog.text
    loaded.eval().train().eval()
    assert caplog.text.count("do not change what a bundle computes") == 1


@pytest.mark.parametrize("is_in_place", [False, True])
def test_export_names_the_state_that_loses_its_history(export, caplog, is_in_place):
    class Recurrent(nn.BatchNorm1d):
        def forward(self, x):
            y = super().forward(x)
            self.hidden = self.hidden.add_(y) if is_in_place else self.hidden + y
            return self.hidden.sin()

    model = Recurrent(4)
    model.register_buffer("hidden", torch.zeros(3, 4))
    export(model, leaf(3, 4), training=True)
    assert re.findall("from one call to the next through '(.*)'", caplog.text) == ["hidden"]


def test_a_dynamic_axis_is_squeezed_as_in_eager(export):
    def fn(x):
        return x.sum(1, keepdim=True).squeeze()

    loaded, x = export(fn, torch.ones(3, 4), dynamic_shapes=({0: Dim("n")},)), torch.ones(2, 4)
    assert_close(loaded(x), fn(x))
    assert_close(loaded(x[:1]), fn(x[:1]))
    program = torch.export.export(fx.symbolic_trace(fn), (x,), dynamic_shapes=({0: Dim("n")},))
    assert export(program)(x[:1]).tolist() == [4]


def test_a_view_of_an_overwritten_argument_is_its_view(export):
    def fn(hidden, weight):
        return hidden.mul_(weight)[1:].t()

    loaded, found = export(fn, leaf(3, 4) + 1, leaf(4), training=True), []
    x, weight = leaf(4, 4), leaf(4)
    for function in (loaded, fn):
        hidden = (x + 1)[1:]
        view = function(hidden, weight)
        view.mul_(3)
        loss = hidden.square().sum() + view.sum()
        found.append((hidden, view, torch.autograd.grad(loss, (x, weight))))
    assert_close(*found)


def test_checking_an_argument_does_not_copy_it(export):
    loaded = export(lambda a, b: a.add_(b), torch.ones(8), torch.ones(8))
    x = torch._lazy_clone(torch.ones(8))
    with pytest.raises(ValueError, match="shares memory"):
        loaded(x, x)
    assert torch._C._is_cow_tensor(x)
