"""`make every-torch` finds the right releases, and tells which of them fail."""

import subprocess
import sys

import pytest

from sweeps import every_torch

LISTING = """torch (2.15.0)
Available versions: 2.15.0, 2.14.10, 2.14.2, 2.13.0+cpu, 2.13.0, 2.12.1
  INSTALLED: 2.13.0+cpu
"""


def test_each_allowed_release_runs_once_and_a_failure_does_not_stop_the_rest(
    monkeypatch, tmp_path, capsys
):
    tested = []

    def call(command, cwd):
        if command[0] == "make":
            tested.append(command[-1])
        return 1 if "torch==2.14.2" in command else 0

    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: LISTING)
    monkeypatch.setattr(subprocess, "call", call)
    monkeypatch.setattr(sys, "argv", ["every_torch", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        every_torch.main()
    assert tested == [f"VENV={tmp_path / release}" for release in ("2.13.0", "2.14.10")]
    summary = "torch 2.13.0: passed\ntorch 2.14.2: FAILED\ntorch 2.14.10: passed\n"
    assert capsys.readouterr().out.endswith(summary)
