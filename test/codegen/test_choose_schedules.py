"""What choosing schedules shares between fusions, and what it must not."""

from unittest import mock

import pytest
import torch
from torch_mlir import ir

from remelt.codegen.choose_schedules import ChooseSchedules
from remelt.codegen.nests import from_fusion, kernel
from remelt.dialects import melt, ops, serialize
from remelt.dialects.diagnostics import OptionError
from remelt.pipelines import manager, pipeline_text

from support.compiled import check

NEGATION = """
!t = tensor<?xf32, {{sizes = ["s0"]}}>
func.func @f(%x: !t) -> !t attributes {{melt.hints = {{s0 = {size}}}}} {{
  %y = "melt.elementwise"(%x) {{fn = "neg"}} : (!t) -> !t
  return %y : !t
}}"""


def chosen(size, index_width=None):
    with melt.new_context():
        module = ir.Module.parse(NEGATION.format(size=size))
        manager.run(
            module, [*pipeline_text.parse("fuse,plan-memory"), ChooseSchedules(index_width)]
        )
        (graph,) = map(serialize.read, serialize.functions(module.operation))
        (fusion,) = (node for node in graph.nodes if isinstance(node, ops.Fusion))
        return fusion.schedule["nests"][0]


def test_equal_fusions_and_both_passes_share_one_nest(monkeypatch):
    def fn(x, w):
        for _ in range(3):
            x = (x @ w).tanh()
        return x

    monkeypatch.setattr(kernel, "_BUILT", {})
    with mock.patch.object(from_fusion, "build_nest", wraps=from_fusion.build_nest) as build:
        compiled = check(fn, torch.randn(8, 8), torch.randn(8, 8))
    assert (len(compiled.report.kernels), build.call_count) == (3, 1)


def test_a_choice_does_not_depend_on_earlier_compilations():
    assert [chosen(size)["index_width"] for size in (100, 2**32, 100)] == [32, 64, 32]


@pytest.mark.parametrize(("size", "index_width"), [(2**32, 32), (100, 16)])
def test_an_impossible_index_width_is_blamed_on_the_option(size, index_width):
    with pytest.raises(OptionError, match="index width"):
        chosen(size, index_width)
