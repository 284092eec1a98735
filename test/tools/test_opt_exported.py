"""`remelt-opt` takes the `torch` dialect as torch-mlir's own importer prints it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch_mlir import fx, ir

from remelt.dialects import melt, serialize, table
from remelt.dialects.diagnostics import Diagnostic
from remelt.pipelines import manager, pipeline_text
from remelt.tools.opt import main

from support import interpreter

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
ROWS = torch.export.Dim("rows", max=64)


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def exported(fn, x, **settings):
    return str(fx.export_and_import(Function(fn), x, **settings))


def optimized(text):
    with melt.new_context():
        module = ir.Module.parse(text)
        manager.run(module, pipeline_text.parse("torch-to-melt, simplify"))
        return serialize.read(*serialize.functions(module.operation))


def assert_agrees(graph, fn, x):
    targets = [node.attrs["target"] for node in graph.nodes if node.op == "call"]
    assert all(map(table.is_library, targets)), targets
    ours, theirs = x.clone(), x.clone()
    found = interpreter.evaluate(graph, [ours], {})
    torch.testing.assert_close([ours, *found], [theirs, *pytree.tree_leaves(fn(theirs))])


def mixed(x):
    left, right = F.layer_norm(F.gelu(x @ x.t()), (4,)).chunk(2, 1)
    joined = torch.cat([right, left.where(left > 0, 0.5) + torch.arange(2)], 1)
    loss = F.cross_entropy(joined, x.argmax(1) % 4)
    return loss, *joined.max(0), x.to(torch.bfloat16)[1:, ::2]


def test_a_static_program():
    x = torch.randn(4, 6)
    assert_agrees(optimized(exported(mixed, x)), mixed, x)


def test_dynamic_sizes():
    def fn(x):
        return x.reshape(x.shape[0] * 2, 3).softmax(0)[1:], x.new_ones(x.shape[0] + 1)

    settings = {"dynamic_shapes": ({0: ROWS},), "import_symbolic_shape_expressions": True}
    graph = optimized(exported(fn, torch.randn(4, 6), **settings))
    for rows in (3, 7):
        assert_agrees(graph, fn, torch.randn(rows, 6))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[1],
        lambda x: x.max(1).indices,
        lambda x: x.chunk(2, 2)[1],
        lambda x: F.group_norm(x, 3),
    ],
)
def test_an_unused_result_of_dynamic_size(fn):
    settings = {"dynamic_shapes": ({0: ROWS},), "import_symbolic_shape_expressions": True}
    graph = optimized(exported(fn, torch.randn(2, 3, 8, 8), **settings))
    assert_agrees(graph, fn, torch.randn(5, 3, 8, 8))


def test_an_unused_piece_of_unknown_length_is_refused():
    def fn(x):
        return x.split([x.shape[0] // 3 * 2, x.shape[0] // 3])[1]

    settings = {"dynamic_shapes": ({0: 3 * ROWS},), "import_symbolic_shape_expressions": True}
    with pytest.raises(Diagnostic, match="needs a layout that names its dynamic sizes"):
        optimized(exported(fn, torch.randn(12, 2), **settings))


def test_a_write_to_an_argument():
    def fn(x):
        return x * 2, x.add_(1).sum()

    x = torch.randn(5)
    assert_agrees(optimized(exported(fn, x, experimental_support_mutation=True)), fn, x)


def test_two_draws_stay_two():
    type_ = "!torch.vtensor<[4],f32>"
    draw = f'torch.operator "torch.aten.poisson"(%x, %none) : ({type_}, !torch.none) -> {type_}'
    graph = optimized(f"""
        func.func @f(%x: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4],f32> {{
          %none = torch.constant.none
          %unused = {draw}
          %y = {draw}
          return %y : !torch.vtensor<[4],f32>
        }}""")
    assert [node.attrs["effects"] for node in graph.nodes if node.op == "call"] == ["random"] * 2


def test_a_module_with_weights_compiles_and_unnamed_sizes_are_refused(tmp_path, capsys):
    model, x, path = torch.nn.Linear(6, 3), torch.randn(4, 6), tmp_path / "in.mlir"
    path.write_text(exported(model, x))
    assert main.run([str(path), "--remelt-pipeline"]) == 0
    assert '"melt.launch"' in capsys.readouterr().out
    path.write_text(exported(model, x, dynamic_shapes=({0: ROWS},)))
    assert main.run([str(path), "--functionalize"]) == 1
    assert "import_symbolic_shape_expressions=True" in capsys.readouterr().err
