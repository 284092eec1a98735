"""Reproducers, dumps, the profiler's events, the line of progress, and the options."""

import io
import shlex
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from remelt.codegen.emission import literals
from remelt.frontend import importer
from remelt.frontend.options import Options
from remelt.pipelines import compiler, progress
from remelt.pipelines.reproducers import InternalError
from remelt.runtime import torch_internals
from remelt.tools.opt import main
from remelt.transforms.fusion import horizontal

from support.compiled import Compiled, leaf


def broken(*_):
    raise KeyError("oops")


def failure(target="cpu", **options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        Compiled(lambda x: x.softmax(0), target, **options)(leaf(8))
    assert isinstance(caught.value.inner_exception, InternalError)
    return caught.value.inner_exception


def replay(error):
    """Run the very command that the message gives."""
    program, *arguments = shlex.split(str(error).partition("To replay it: ")[2])
    assert program == "remelt-opt"
    return main.run(arguments)


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    (tmp_path / "größe 1").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "größe 1"))


def test_a_failed_pass_is_named_and_replayed(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(horizontal, "launches", broken)
        error = failure(memory_budget="1GiB")
        assert str(error).startswith("pass 'partition' failed: KeyError: 'oops'\n")
        assert "partition{memory-budget=1GiB})" in error.path.read_text()
        assert replay(error) == 1
        assert "error: pass 'partition' failed: KeyError: 'oops'" in capsys.readouterr().err
    assert replay(error) == 0
    printed = capsys.readouterr()
    assert "func.func @backward" in printed.out and not printed.err


def test_failed_emission_is_replayed(monkeypatch, capsys, target):
    with monkeypatch.context() as patch:
        patch.setattr(literals, "respell", lambda text: f"fsum\n{text}")
        error = failure(target)
        assert str(error).startswith("emitting ") and "fsum" in str(error)
        assert replay(error) == 1
        assert "fsum" in capsys.readouterr().err
    assert replay(error) == 0
    assert (".text" if target == "cpu" else ".target sm_90") in capsys.readouterr().out


def test_a_failed_import_leaves_the_graph_with_the_dump(monkeypatch, tmp_path):
    monkeypatch.setattr(importer, "_location", broken)
    error = failure(dump=tmp_path)
    assert str(error).startswith("importing the graph failed: KeyError")
    assert error.path.parent == tmp_path / "graph0" and "_softmax" in error.path.read_text()


def test_the_failure_is_told_even_if_no_file_can_be_written(tmp_path):
    error = InternalError("pass 'fuse' failed", "text", ".mlir", tmp_path / "missing")
    assert error.path is None
    assert str(error).startswith("pass 'fuse' failed") and "could not be written" in str(error)


def test_the_last_dump_gives_the_dumped_code(tmp_path, target):
    compiler._machine_code.cache_clear()
    Compiled(torch.tanh, target, dump=tmp_path)(torch.ones(9))
    *_, lowered, _, code = sorted((tmp_path / "graph0").iterdir())
    out = tmp_path / "out"
    assert main.run([str(lowered), f"--emit-code={target}", "-o", str(out)]) == 0
    assert out.read_text() == code.read_text()


def test_the_profiler_sees_each_launch_by_name(target, monkeypatch):
    compiled, x = Compiled(lambda x: (x + 1).softmax(0), target), leaf(40)
    with monkeypatch.context() as patch:
        patch.setattr(torch_internals, "profiled_range", broken)
        compiled(x).backward(x)
    with torch.profiler.profile() as profile:
        compiled(x).backward(x)
    names = [event.name for event in profile.events() if event.name.startswith("remelt::")]
    assert names == [f"remelt::{kernel.name}" for kernel in compiled.report.kernels]
    assert len(names) == 2 and all("softmax" in name for name in names)


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_shown = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "fuse" in text:
            self.has_shown.set()
        return super().write(text)


def test_a_terminal_is_shown_the_pass_and_then_wiped(monkeypatch):
    terminal, launches = Terminal(), horizontal.launches
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "DELAY", 0.01)
    monkeypatch.setattr(
        horizontal, "launches", lambda *args: terminal.has_shown.wait(60) and launches(*args)
    )
    Compiled(torch.tanh)(torch.ones(9))
    *lines, wiped, rest = terminal.getvalue().split("\r")
    assert any(line.startswith("remelt: running fuse [0") for line in lines)
    assert wiped.isspace() and not rest


def test_progress_is_silent_off_a_terminal_and_for_short_work(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with progress.shown("fuse"):
        assert "remelt progress" not in [thread.name for thread in threading.enumerate()]
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "DELAY", 3600)
    with progress.shown("fuse"):
        pass
    assert sys.stderr.getvalue() == ""


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"chek": True}, "unknown option 'chek'; did you mean 'check'"),
        ({"_is_explained": True}, "unknown option"),
        ({"check": "false"}, "check is 'false', not True or False"),
        ({"dump": True}, "dump is True, not the path of a folder"),
        ({"index_width": 32.0}, "not 32 or 64"),
        ({"target": 90}, "unknown target 90"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(given)


def test_a_dump_needs_a_folder():
    with pytest.raises(NotADirectoryError, match="which is not a folder"):
        Options.parse({"dump": Path(__file__)}).new_dump_folder()
