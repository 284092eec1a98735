"""The disk cache: a hit behaves as a compile would, and nothing stale is ever a hit."""

import contextlib
import errno
import logging
import math
import os
import re
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from remelt.frontend import report
from remelt.frontend.cache import folder, key
from remelt.frontend.capture import dynamo_graph
from remelt.pipelines import compiler, registry
from remelt.transforms.torch_to_melt import pointwise, rules

from support.compiled import agree, leaf


class Restarts:
    """Forgets Dynamo's graphs as a new process would, and counts the graphs that are traced."""

    def __init__(self, monkeypatch):
        self.traces, trace = 0, dynamo_graph.capturing

        def counted(*arguments, **named):
            self.traces += 1
            return trace(*arguments, **named)

        monkeypatch.setattr(dynamo_graph, "capturing", counted)

    def compile(self, fn, dynamic=False, **options):
        torch._dynamo.reset()
        self.traces = 0
        return torch.compile(fn, backend="remelt", dynamic=dynamic, options=options)

    def run(self, fn, *args, **options):
        """How many graphs it took to behave as eager does."""
        agree(self.compile(fn, **options), fn, args)
        return self.traces


@pytest.fixture
def restarts(monkeypatch):
    return Restarts(monkeypatch)


def entries():
    return sorted(folder.folder().glob("*"))


def test_a_second_process_loads_no_mlir(tmp_path):
    program = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU()), torch.randn(3, 5)
got, expected = (
    torch.autograd.grad(run(x).sum(), list(model.parameters()))
    for run in (torch.compile(model, backend="remelt", options={"memory_budget": "1GiB"}), model)
)
torch.testing.assert_close(got, expected)
"""
    exec(program, {})
    command = [sys.executable, "-c", f"{program}print('torch_mlir' in sys.modules)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "False\n"


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def aliases(x, y):
    hidden = x * y
    return hidden[1], hidden.t(), y[:2]


HITS = {
    "constant": lambda x, y: (x * torch.tensor([1.0, 2, 3, 4]) + y).tanh(),
    "aliases": aliases,
    "write": lambda x, y: y.mul_(2)[1] + 1,
    "view of a write": lambda x, y: y.mul_(2)[1],
    "checkpoint": lambda x, y: checkpoint(torch.sin, x * y, use_reentrant=False),
    "function": lambda x, y: Twice.apply(x) * y,
}


@pytest.mark.parametrize("name", HITS)
def test_a_hit_behaves_as_eager(restarts, name):
    assert [restarts.run(HITS[name], leaf(3, 4), torch.randn(3, 4)) for _ in range(2)] == [1, 0]


def test_each_target_and_option_has_its_own_entry(restarts):
    choices = [{}, {"target": "emulate:sm_90"}, {"index_width": 64}]
    traces = [restarts.run(HITS["constant"], leaf(4), leaf(4), **each) for each in choices * 2]
    assert traces == [1, 1, 1, 0, 0, 0]


def test_a_hit_keeps_the_guards_that_compiling_added(restarts):
    def fn(x):
        return F.avg_pool1d(x, 2)

    def guards(compiled):
        agree(compiled, fn, (torch.randn(3, 6),))
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(fn)
        return set(re.findall(r"LAMBDA_GUARD: (.*size\(\).*?)  #", str(entry.guard_manager)))

    dynamos = guards(torch.compile(fn, backend="eager", dynamic=True))
    cold, warm = (guards(restarts.compile(fn, dynamic=True)) for _ in range(2))
    assert dynamos < cold == warm and not restarts.traces


def test_a_hit_takes_the_tensors_that_the_new_graph_holds(restarts):
    for traces in (1, 0):
        weight = leaf(5)
        weight.grad, before = torch.randn(5), weight.detach().clone()
        restarts.compile(torch.optim.SGD([weight], lr=0.5).step)()
        torch.testing.assert_close(weight, before - 0.5 * weight.grad)
        assert restarts.traces == traces


def test_a_float_that_tracing_fixes_stays_guarded(restarts):
    def fn(x, weight):
        return x.lerp(x * 3, weight) * weight

    for _ in range(2):
        compiled = restarts.compile(fn, dynamic=True)
        for weight in (0.25, 0.5):
            agree(compiled, fn, (leaf(9), weight))
    assert restarts.traces == 0


def test_floats_that_trade_places_or_differ_in_the_last_digit_have_their_own_entries(restarts):
    def first(x, a, b):
        return x.lerp(x * 3, a) * b

    def second(x, a, b):
        return x.lerp(x * 3, b) * a

    runs = [(first, 0.25), (second, 0.25), (first, math.nextafter(0.25, 1))]
    assert [restarts.run(fn, torch.randn(9), a, 0.5, dynamic=True) for fn, a in runs] == [1] * 3


def test_a_graph_that_reads_at_a_storage_offset_is_not_kept(restarts):
    def fn(x):
        return x.as_strided((3,), (1,), 4) + 1

    memory = torch.randn(12)
    assert [restarts.run(fn, memory[start:][:6]) for start in (0, 3, 3)] == [1, 1, 1]


def test_arguments_that_overlap_get_no_entry_of_those_that_do_not(restarts):
    def fn(a, b):
        return a.sub_(1.5) * b

    def run(compiled, start):
        ours = torch.randn(12)
        theirs = ours.clone()
        assert torch.equal(compiled(ours[:6], ours[start:][:6]), fn(theirs[:6], theirs[start:][:6]))

    for start, traces in [(6, 1), (3, 1), (2, 1), (6, 0)]:
        compiled = restarts.compile(fn)
        run(compiled, start)
        assert restarts.traces == traces
    run(compiled, 1)


@contextlib.contextmanager
def setting(change, value, default):
    change(value)
    try:
        yield
    finally:
        change(default)


def test_each_state_has_its_own_entry(restarts):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x), torch.ones(2)

    states = [
        contextlib.nullcontext,
        torch.no_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(torch.use_deterministic_algorithms, True, False),
    ]
    x = torch.randn(1, 2, 3, 4)
    for traces in (1, 0):
        for state in states:
            with state():
                torch.testing.assert_close(restarts.compile(fn)(x), fn(x), rtol=0.02, atol=0.02)
            assert restarts.traces == traces


def test_graphs_and_arguments_that_differ_a_little_have_their_own_entries(restarts):
    x = torch.randn(3, 3)
    programs = [lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0), lambda x: 1 / (x * 0)]
    assert [restarts.run(fn, x) for fn in programs] == [1] * 3
    others = [x.t(), x.double(), x[:2], leaf(3, 3), x[0].expand(3, 3)]
    assert [restarts.run(programs[0], other) for other in others] == [1] * 5


def test_a_collective_is_keyed_by_its_group(restarts):
    def fn(x):
        return funcol.all_reduce(x.sin(), "avg", dist.group.WORLD) * 2

    traces = []
    for rank, size in [(0, 2), (0, 4), (1, 2), (0, 2)]:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        try:
            restarts.compile(fn)(torch.ones(4))
        finally:
            dist.destroy_process_group()
        traces.append(restarts.traces)
    assert traces == [1, 1, 1, 0]


def test_a_changed_backward_of_a_function_is_noticed(restarts, monkeypatch):
    restarts.run(HITS["function"], leaf(4), leaf(4))
    monkeypatch.setattr(Twice, "backward", staticmethod(lambda ctx, gradient: gradient * 3))
    assert restarts.run(HITS["function"], leaf(4), leaf(4)) == 1


def test_what_may_change_behind_the_graph_is_traced_again_but_compiled_once(restarts, monkeypatch):
    factor = [0]

    @torch.library.custom_op("remelt_test::kept", mutates_args=())
    def custom(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    custom.register_fake(torch.empty_like)
    custom.register_autograd(lambda ctx, gradient: gradient * factor[0])

    @torch.compiler.allow_in_graph
    @wraps(F.relu)
    def opaque(x):
        return x * factor[0]

    monkeypatch.setattr(compiler, "compile_module", mock.Mock(wraps=compiler.compile_module))
    for factor[0], compiles in ((2, 2), (3, 4), (2, 4)):
        assert restarts.run(lambda x: custom(x) * 2, leaf(4), dynamic=True) == 1
        assert restarts.run(lambda x: opaque(x) * 2, leaf(4)) == 1
        assert compiler.compile_module.call_count == compiles


def test_a_graph_of_dtensors_is_compiled_once(restarts, monkeypatch):
    monkeypatch.setattr(compiler, "compile_module", mock.Mock(wraps=compiler.compile_module))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, x, gradients = init_device_mesh("cpu", (2,)), leaf(4, 3), []
        for placement, compiles in ((Shard(0), 1), (Shard(1), 2), (Shard(0), 2)):
            compiled = restarts.compile(lambda x: x.sin() * x.shape[0])
            compiled(DTensor.from_local(x, mesh, [placement])).to_local().sum().backward()
            gradients.append(x.grad.clone())
            assert compiler.compile_module.call_count == compiles
        torch.testing.assert_close(gradients[-1], (8 + 4 + 8) * x.cos())
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("dispatch_key", ["CPU", "Autograd"])
def test_a_kernel_that_is_registered_for_aten_is_used(restarts, dispatch_key):
    def fn(x):
        return x.sinh() + 1

    assert restarts.run(fn, leaf(4)) == 1
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x * 3, dispatch_key)
        assert restarts.run(fn, leaf(4)) == 1
    assert restarts.run(fn, leaf(4)) == 0


def test_it_steps_aside_for_a_changed_compiler(restarts, monkeypatch, tmp_path):
    def run(**options):
        return restarts.run(lambda x: x.sin() + 1, torch.randn(4), **options)

    assert [run(), run(), run(dump=tmp_path), run(check=True)] == [1, 0, 1, 1]
    passes = ["simplify", *registry.PIPELINES["melt-optimize"]]
    for table, name, value in [
        (registry.PIPELINES, "melt-optimize", passes),
        (rules.RULES, "sin", lambda *args, rule=rules.RULES["sin"]: rule(*args)),
    ]:
        with monkeypatch.context() as patch:
            patch.setitem(table, name, value)
            assert run() == 1
    with mock.patch.dict(rules.RULES):
        pointwise.formulas({"sin": lambda x: pointwise.primitive("sin")(x)})
        assert run() == 1
    with torch.compiler.config.patch(force_disable_caches=True):
        assert run() == 1
    assert run() == 0
    monkeypatch.setattr(key, "_SOURCE", "as it was before an edit")
    monkeypatch.setattr(key, "_installation", key._installation.__wrapped__)
    assert [run(), run()] == [1, 1]


def test_a_hit_warns_of_fallbacks_and_names_todays_lines(restarts, monkeypatch, caplog):
    def before(x, rows):
        return x[rows].sort().values

    def after(x, rows):
        return x[rows].sort().values

    restarts.run(before, torch.randn(5), torch.tensor([1, 2]))
    monkeypatch.setattr(report, "_announced", set())
    line = f"{__file__}:{after.__code__.co_firstlineno + 1}"
    with pytest.raises(IndexError, match=line):
        restarts.compile(after)(torch.randn(5), torch.tensor([1, 7]))
    assert f"aten.sort.default runs through ATen ({line})" in caplog.text and not restarts.traces


def test_a_damaged_entry_is_rebuilt(restarts):
    def run():
        return restarts.run(lambda x: x.exp(), torch.randn(4))

    run()
    (path,) = entries()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]):
        path.write_bytes(damaged)
        assert [run(), run()] == [1, 0]


def test_only_the_users_own_files_are_read(tmp_path):
    folder.write("key", b"data")
    (path,) = entries()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    assert folder.read("key") == b"data"
    path.chmod(0o620)
    assert folder.read("key") is None
    path.chmod(0o600)
    path.symlink_to(path.rename(tmp_path / "elsewhere"))
    assert folder.read("key") is None
    path.unlink()
    os.mkfifo(path, 0o600)
    assert folder.read("key") is None


def test_writers_and_readers_share_the_folder():
    def rank(number):
        for _ in range(30):
            folder.write("key", bytes([number]) * 100_000)
            assert len(set(folder.read("key"))) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rank, range(4)))
    assert len(entries()) == 1


def test_an_entry_under_another_name_is_not_read():
    folder.write("first", b"data")
    entries()[0].rename(folder._path("second"))
    assert folder.read("second") is None


def test_a_disk_that_takes_nothing_only_warns(restarts, monkeypatch, tmp_path, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        folder.write("key", b"data")
    assert not entries()
    (tmp_path / "file").touch()
    monkeypatch.setenv("REMELT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [restarts.run(lambda x: x.exp(), torch.randn(4)) for _ in range(2)] == [1, 1]
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert [text.rpartition(": ")[2] for text in warnings] == [
        "No space left on device",
        "Not a directory",
    ]


def test_the_entry_that_was_used_longest_ago_is_evicted(monkeypatch):
    monkeypatch.setattr(folder, "LIMIT", 3500)
    for age, name in enumerate("abc"):
        folder.write(name, bytes(1000))
        os.utime(folder._path(name), (age, age))
    folder.read("a")
    folder.write("d", bytes(1000))
    assert [name for name in "abcd" if folder.read(name)] == ["a", "c", "d"]


def test_clearing_removes_only_entries():
    assert folder.clear() == (0, 0)
    folder.write("key", bytes(68))
    (folder.folder() / "notes.entry").touch()
    assert folder.clear() == (1, 100)
    assert [path.name for path in entries()] == ["notes.entry"]
