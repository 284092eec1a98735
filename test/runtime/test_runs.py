"""Kernels with nothing between them are one native call, with their temporaries in an arena."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import remelt
from remelt.codegen.cpu import teams
from remelt.runtime import load, overlap
from remelt.runtime.bundles import bundle
from remelt.runtime.launchers import cpu
from remelt.runtime.plans import runs

from support.compiled import Compiled, check, leaf


def layers(x, weight):
    """Its kernels are large enough for threads and too small for them, in turn."""
    for _ in range(4):
        x = (x @ weight).tanh()
        x = x * x[:1, :8].sum().cos() - x.mean(0)
    return x


def arguments(rows=96):
    return torch.randn(rows, 128), torch.randn(128, 128) / 8


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "layers.remelt"
    shapes = ({0: torch.export.Dim("rows", min=2)}, None)
    remelt.export(layers, arguments(), path, dynamic_shapes=shapes)
    return path


def native_calls(call):
    """The names of the launcher's functions that it enters."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [code.co_name for code in entered if code.co_filename == cpu.__file__]


def test_a_bundle_and_a_compiled_function_make_one_call(path):
    module, compiled, args = load(path), Compiled(layers), arguments()
    for fn in (module, compiled):
        assert_close(fn(*args), layers(*args), rtol=1e-4, atol=1e-4)
        assert native_calls(lambda fn=fn: fn(*args)) == ["run"]
    assert len(compiled.report.kernels) >= 8


def test_temporaries_share_places_in_one_arena(path):
    steps = bundle.read(path).manifest["plans"]["forward"]["steps"]
    inside = [step for step in steps if "arena" in step]
    assert len({step["arena"] for step in inside}) == 1
    assert len({step["offset"] for step in inside}) < len(inside)
    assert sum(step["op"] == "empty" for step in steps) == len(inside) + 2


@pytest.mark.parametrize("rows", [2, 7, 96, 1000])
def test_a_run_gives_the_bits_of_single_launches_on_any_threads(path, rows):
    args, module = arguments(rows), load(path)
    with mock.patch.object(cpu, "_RUNNER", "absent"):
        one_by_one = load(path)
    assert set(native_calls(lambda: one_by_one(*args))) == {"launch"}
    expected = one_by_one(*args)
    for threads in (1, 2, 5):
        with mock.patch.object(cpu.CpuKernels, "begin", lambda _, threads=threads: threads):
            assert load(path)(*args).equal(expected)
    assert module(*args).equal(expected)


def test_calls_from_many_threads_do_not_meet(path):
    module, calls = load(path), [arguments(rows) for rows in range(50, 250, 10)]
    expected = [module(*args) for args in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda args: module(*args), calls)), expected, rtol=0, atol=0)


def test_python_goes_on_during_a_run(path):
    module, args, seen = load(path), arguments(20_000), []
    caller = threading.Thread(target=module, args=args)
    caller.start()
    while caller.is_alive():
        if frame := sys._current_frames().get(caller.ident):
            seen.append((frame.f_code.co_filename, frame.f_code.co_name))
    assert seen.count((cpu.__file__, "run")) > 10


def test_the_profiler_names_each_kernel(path):
    module, args = load(path), arguments()
    with torch.profiler.profile() as profile:
        result = module(*args)
    steps = bundle.read(path).manifest["plans"]["forward"]["steps"]
    names = [event.name for event in profile.events() if event.name.startswith("remelt::")]
    assert names == [f"remelt::{step['kernel']}" for step in steps if step["op"] == "launch"]
    assert result.equal(module(*args))


@pytest.mark.parametrize("rows", [4, 512], ids=["alone", "in a region"])
def test_an_error_names_its_kernel_and_ends_the_run(rows):
    def fn(x, weight, index, log):
        y = (x @ weight)[index]
        log.copy_((y @ weight).sum(0))

    compiled, (x, weight), log = Compiled(fn), arguments(rows), torch.zeros(128)
    index = torch.arange(rows)
    compiled(x, weight, index, log.clone())
    assert native_calls(lambda: compiled(x, weight, index, log.clone())) == ["run"]
    (gathering,) = [kernel.name for kernel in compiled.report.kernels if "index" in kernel.ops]
    with pytest.raises(IndexError, match=f"in kernel '{gathering}'"):
        compiled(x, weight, index + 1, log)
    assert not log.any()


def test_a_launch_with_many_operands_interrupts_a_run(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_ARGUMENTS", 10)

    def fn(x, weight, *pieces):
        before = (x @ weight).tanh() @ weight
        wide = torch.stack([before.sum(0), *pieces])
        return (wide @ weight).tanh() @ weight + before[:1]

    pieces = [torch.randn(128) for _ in range(12)]
    compiled, args = check(fn, *arguments(8), *pieces), (*arguments(8), *pieces)
    assert "launch" in native_calls(lambda: compiled(*args))


def test_the_runner_has_room_for_every_launch_that_it_is_given():
    assert runs._MOST_ARGUMENTS + 2 <= teams._MOST_RUN_ARGUMENTS


@pytest.mark.long
def test_runs_do_not_raise_the_peak_of_a_step_under_a_budget():
    def peak(**options):
        args = leaf(256, 128), leaf(128, 128)
        return check(lambda x, w: layers(x, w / 12), *args, **options).report.peak

    with mock.patch("remelt.transforms.plan_runs.PlanRuns.run"):
        alone = peak(memory_budget=1.0), peak()
    assert peak(memory_budget=1.0) == alone[0]
    assert alone[1] <= peak() <= alone[1] + (1 << 18)


def test_a_watch_finds_each_clash_that_a_full_search_finds():
    generator = torch.Generator().manual_seed(0)
    memory, written = torch.zeros(4096), {0, 5, 17}
    starts, watch, clashes = [64 * i for i in range(40)], overlap.Watch(written), 0
    for _ in range(600):
        moved = list(starts)
        for i in torch.tensor([1, 5, 9, 30])[torch.rand(4, generator=generator) < 0.3].tolist():
            moved[i] = int(torch.randint(4000, (), generator=generator))
        tensors = [memory[start : start + 32] for start in moved]
        expected = overlap.find_clash(tensors, [128] * 40, written)
        assert watch.find_clash(tensors, [128] * 40) == expected
        clashes += expected is not None
    assert 30 < clashes < 300
