import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA of its own")
def test_compiling_for_fake_cuda_tensors(request):
    cases = Path(__file__).with_name("on_fake_cuda.py")
    quick = ["--quick"] if request.config.getoption("quick") else []
    command = [sys.executable, "-m", "pytest", "-q", "-n0", cases, *quick]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
