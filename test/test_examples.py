"""The examples assert their own claims. `make examples` also runs those that take long."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("script", ["custom_pass.py"])
def test_example(script, tmp_path):
    command = [sys.executable, EXAMPLES / script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "generated kernels" in done.stdout
