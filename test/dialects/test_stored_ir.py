"""IR that the first release dumped still opens, and continues from its stage to machine code."""

from pathlib import Path

import pytest

from remelt.tools.opt import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The passes of that release. A user's script names these, and none that has been added since.
RELEASED = """import functionalize number-collectives convert-torch-to-melt simplify assign-layouts
plan-reductions partition lower-collectives fuse overlap-collectives plan-memory lower-kernels"""


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v1-*.mlir")), ids=lambda path: path.stem)
def test_a_released_dump_continues(path, capsys):
    passes = RELEASED.split()
    rest = passes[passes.index(path.stem.removeprefix("v1-")) + 1 :]
    if "cuda:sm_90" in path.read_text():
        flags, code = ["--kernels-to-nvvm", "--emit-code=cuda:sm_90"], ".entry"
    else:
        flags, code = ["--kernels-to-llvm", "--emit-code=cpu:x86-64-v3"], "%ymm"
    status = main.run([str(path), *(f"--{name}" for name in rest), *flags])
    out, err = capsys.readouterr()
    assert (status, err) == (0, "") and code in out
