"""An operation's one declaration gives its accessors, its constructor and its checks."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from torch_mlir import ir

from remelt.dialects import melt, ops
from remelt.dialects.dtypes import F32
from remelt.dialects.graph import OPERATIONS, Graph, Node, Value
from remelt.pipelines import manager
from remelt.transforms.base import GraphPass

ROOT = Path(__file__).parents[2]


def reduction(**attributes):
    x, total = Value((4, 8), F32), Value((4, 1), F32)
    return ops.Reduce([x], [total], kind="sum", axes=(1,), **attributes)


def test_accessors_are_views_of_the_released_dictionary():
    node = reduction()
    assert node.op == "reduce" and node.input is node.inputs[0] and node.output.node is node
    assert node.attrs == {"kind": "sum", "axes": (1,)} and not node.partial
    node.attrs["kind"] = "max"
    node.partial = True
    assert (node.kind, node.cost, node.attrs["partial"]) == ("max", 3, None)
    node.partial = False
    assert "partial" not in node.attrs


def test_a_default_stays_out_of_the_ir():
    assert reduction(partial=False, phase=None).attrs.keys() == {"kind", "axes"}


def test_an_empty_dictionary_is_not_shared():
    Graph().hints["s0"] = 3
    assert Graph().hints == {}


def test_the_constructor_refuses_an_undeclared_attribute():
    with pytest.raises(TypeError, match=r"'melt\.reduce' has no attribute 'axis'"):
        reduction(axis=1)


def test_a_clone_has_attributes_and_results_of_its_own():
    node = reduction()
    clone = node.clone([Value((4, 8), F32)])
    clone.kind = "min"
    assert node.kind == "sum" and clone.output is not node.output and node.output.node is node


def test_a_function_has_accessors_too():
    graph = Graph(attrs={"saved": 1, "target": "cuda:sm_90"}, outputs=[Value((), F32)] * 3)
    graph.deterministic = True
    assert (graph.saved_count, len(graph.saved), graph.target.is_gpu) == (1, 1, True)
    assert "deterministic" in graph.attrs and not graph.is_joint


def test_a_pass_that_leaves_an_undeclared_attribute_fails_even_unverified():
    @dataclass(frozen=True)
    class Annotate(GraphPass):
        name = "annotate"

        def transform(self, graph):
            graph.nodes[0].attrs["seen"] = 1
            return graph

    text = 'func.func @f() { %x = "melt.empty"() : () -> tensor<f32>\n return }'
    with melt.new_context(), pytest.raises(Exception, match="has no attribute 'seen'"):
        manager.run(ir.Module.parse(text), [Annotate()], verify=False)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_each_declaration_is_whole(operation):
    assert operation.__doc__ and getattr(ops, operation.__name__) is operation
    if operation.traits.role in ("view", "compute", "root"):
        assert operation.evaluate is not Node.evaluate


def test_the_compiler_names_no_operation_by_a_string():
    """Users may, but mypy would not check ours."""
    comparison = re.compile(rf'\.op (==|!=|in|not in) \(?"({"|".join(OPERATIONS)})"')
    folders = ("dialects", "transforms", "codegen", "pipelines", "frontend", "tools")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    found = [path.name for path in paths if comparison.search(path.read_text())]
    assert found == ["graph.py"]  # in the example of a docstring


def test_mypy_catches_misspellings(tmp_path):
    lines = {
        "isinstance(node, ops.Reduse)": "attr-defined",
        "node.axes": "attr-defined",  # of a node that may be any operation
        "isinstance(node, ops.Reduce) and node.axis": "attr-defined",
        "ops.Reduce([], [], kind='sum', axes=(), parital=True)": "call-arg",
        "ops.Reduce([], [], kind='sum')": "call-arg",
        "ops.Reduce([], [], kind='sum', axes=1)": "arg-type",
        "graph.forward_input": "attr-defined",
        "ops.Reduce([], [], kind='sum', axes=(0,), phase='forward').input.shape": None,
    }
    head = "from remelt.dialects import ops\nfrom remelt.dialects.graph import Graph, Node\n"
    head += "def f(node: Node, graph: Graph) -> None:\n"
    (tmp_path / "user.py").write_text(head + "".join(f"    {line}\n" for line in lines))
    (tmp_path / "remelt").mkdir()
    (tmp_path / "remelt" / "__init__.py").touch()
    (tmp_path / "remelt" / "dialects").symlink_to(ROOT / "dialects")
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports"]
    done = subprocess.run([*command, "user.py"], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if line.startswith("user.py")]
    found = {int(e.split(":")[1]): e.rpartition("[")[2][:-1] for e in errors if "error:" in e}
    assert found == {n: code for n, code in enumerate(lines.values(), 4) if code}
