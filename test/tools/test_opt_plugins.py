"""`remelt-opt --load-pass-plugin`, and `--emit-code` on input that names no target."""

import sys
from pathlib import Path

import pytest

from remelt.pipelines import registry
from remelt.tools.opt import main

PROGRAM = """func.func @f(%x: !torch.vtensor<[64,64],f32>) -> !torch.vtensor<[64,64],f32> {
  %y = torch.aten.exp %x : !torch.vtensor<[64,64],f32> -> !torch.vtensor<[64,64],f32>
  return %y : !torch.vtensor<[64,64],f32>
}
"""
PLUGIN = '''from __future__ import annotations
from dataclasses import dataclass

from neighbour_of_plugin import DEFAULT

from remelt.dialects import ops
from remelt.pipelines import registry
from remelt.transforms.base import GraphPass


@registry.register
@dataclass(frozen=True)
class Swap(GraphPass):
    """Swaps functions, größtenteils."""

    name = "swap"
    to: str = DEFAULT

    def transform(self, graph):
        for node in graph.all(ops.Elementwise):
            node.fn = self.to
        return graph
'''


@pytest.fixture
def run_opt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "PASSES", dict(registry.PASSES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("in.mlir").write_text(PROGRAM)
    Path("my passes").mkdir()
    Path("my passes/neighbour_of_plugin.py").write_text("DEFAULT = 'log'")
    Path("my passes/swap.py").write_text(PLUGIN, encoding="utf-8-sig", newline="\r\n")
    return lambda *flags: (main.run(["in.mlir", *flags]), *capsys.readouterr())


LOAD = "--load-pass-plugin=my passes/swap.py"


@pytest.mark.parametrize(
    "flags, fn",
    [
        ([LOAD, "--torch-to-melt", "--swap"], "log"),
        (["--torch-to-melt", "--swap=to=sin", LOAD, LOAD], "sin"),
        (["--pass-pipeline=torch-to-melt,swap{to=cos}", *LOAD.split("=")], "cos"),
    ],
)
def test_a_plugins_pass_runs(run_opt, flags, fn):
    status, out, err = run_opt(*flags)
    assert (status, err) == (0, "") and f'fn = "{fn}"' in out


def test_help_lists_a_plugins_pass(run_opt):
    assert "Swaps functions, größtenteils." in run_opt("--help", LOAD)[1]


@pytest.mark.parametrize(
    "source, message",
    [
        (None, "'bad.py': there is no such file"),
        ("x = 1\n1 / 0", "'bad.py:2': ZeroDivisionError"),
        ("def", "'bad.py': SyntaxError"),
        ("raise SystemExit", "'bad.py:1': SystemExit"),
        (PLUGIN.replace('"swap"', '"fuse"').replace("from nei", "DEFAULT = '' #"), "already names"),
    ],
)
def test_a_broken_plugin_is_an_error(run_opt, source, message):
    if source:
        Path("bad.py").write_text(source, encoding="utf-8")
    status, out, err = run_opt("--load-pass-plugin=bad.py")
    assert (status, out) == (1, "") and "cannot load the plugin" in err and message in err


@pytest.mark.parametrize(
    "target, lowering, present, absent",
    [
        ("cpu:x86-64", "llvm", "%xmm", "%ymm"),
        ("cpu:x86-64-v3", "llvm", "%ymm", "%zmm"),
        ("cpu:znver5", "llvm", "%zmm", "fmla"),
        ("cpu:neoverse-v2", "llvm", "fmla", "%xmm"),
        ("cuda:sm_80", "nvvm", ".target sm_80", "%xmm"),
    ],
)
def test_code_is_for_the_named_target(run_opt, target, lowering, present, absent):
    flags = "--remelt-pipeline", f"--kernels-to-{lowering}", f"--emit-code={target}"
    status, out, err = run_opt(*flags)
    assert (status, err) == (0, "") and present in out and absent not in out


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cpu:generic", "cuda:sm_90"])
def test_a_function_for_another_machine_is_refused(run_opt, target):
    named = ' attributes {melt.target = "cpu:znver5", melt.vector_bits = 512} {\n'
    Path("in.mlir").write_text(PROGRAM.replace(" {\n", named))
    status, _, err = run_opt("--remelt-pipeline", "--kernels-to-llvm", f"--emit-code={target}")
    assert status == 1 and "in.mlir:1:1: error: the function is for 'cpu:znver5'" in err


@pytest.mark.parametrize(("target", "is_refused"), [("cuda:sm_75", True), ("cuda:sm_100", False)])
def test_a_function_for_a_gpu_needs_one_that_is_no_older(run_opt, target, is_refused):
    named = ' attributes {melt.target = "cuda:sm_90"} {\n'
    Path("in.mlir").write_text(PROGRAM.replace(" {\n", named))
    status, out, err = run_opt("--remelt-pipeline", "--kernels-to-nvvm", f"--emit-code={target}")
    if is_refused:
        assert status == 1 and "in.mlir:1:1: error: the function is for 'cuda:sm_90'" in err
    else:
        assert status == 0 and ".target sm_100" in out
