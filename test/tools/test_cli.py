"""`remelt doctor` and `remelt cache clear`, and what another release of torch is told."""

import subprocess
import sys

import pytest
import torch

import remelt
from remelt.codegen.emission import ptx
from remelt.frontend.cache import folder as cache
from remelt.tools import cli
from remelt.transforms.torch_to_melt import rules


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("REMELT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_doctor_needs_nothing_optional(monkeypatch, capsys, folder):
    monkeypatch.setattr(ptx, "find_ptxas", lambda: None)
    folder.write_text("no folder")
    assert cli.main(["doctor"]) == 0
    lines = {line[:17].strip(): line[17:] for line in capsys.readouterr().out.splitlines()}
    assert lines["torch"] == torch.__version__ and lines["target"].startswith("cpu:")
    assert lines["ptxas"].startswith("unavailable") and "cannot write" in lines["folder"]
    assert "give eager's" in lines["cpu"] and "give eager's" in lines["emulated GPU"]


def test_doctor_notices_a_wrong_answer(monkeypatch, capsys, folder):
    monkeypatch.setitem(rules.RULES, "relu", rules.RULES["abs"])
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "not close" in printed and "Failed: cpu, emulated GPU" in printed


def test_doctor_runs_where_nothing_imports(tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, torch_mlir=None, llvmlite=None);"
        "from remelt.tools import cli; sys.exit(cli.main(['doctor']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    assert b"Failed: torch, torch-mlir, llvmlite, target" in done.stdout


def test_cache_clear_removes_only_entries(capsys, folder):
    assert cli.main(["cache", "clear"]) == 0 and not folder.exists()
    for key in "ab":
        cache.write(key, bytes(2**19))
    (folder / "notes.txt").write_text("mine")
    assert cli.main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.endswith(f"Removed 2 entries (1.0 MiB) from {folder}\n")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_cache_clear_reports_a_bad_folder(capsys, folder):
    folder.write_text("no folder")
    assert cli.main(["cache", "clear"]) == 1
    assert str(folder) in capsys.readouterr().err and folder.read_text() == "no folder"


@pytest.mark.parametrize("version", ["2.12.1+cpu", "2.15.0.dev20270101", "2.1.3", "3.13.0"])
def test_another_torch_is_refused_by_name(monkeypatch, capsys, version):
    monkeypatch.setattr(torch, "__version__", version)
    message = f"compiles with torch 2.13 or 2.14, but this is torch {version}"
    for name in ("explain", "export", "_backend"):
        with pytest.raises(ImportError) as caught:
            getattr(remelt, name)
        assert message in str(caught.value)
    assert cli.main(["demo"]) == 1 and message in capsys.readouterr().err
    assert callable(remelt.runtime.load)
