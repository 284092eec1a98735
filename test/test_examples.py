"""The example that downloads nothing. It asserts its own claims; `make examples` runs the rest."""

import subprocess
import sys
from pathlib import Path


def test_custom_pass(tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "examples/custom_pass.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "The pass changed" in done.stdout
