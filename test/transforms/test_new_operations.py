"""An operation that no pass names is treated safely, by its traits alone."""

import pytest

from remelt.dialects.dtypes import F32
from remelt.dialects.graph import Graph, Node, Traits, Value
from remelt.transforms import assign_layouts
from remelt.transforms.analysis.layout import Layout
from remelt.transforms.fusion import materialised


def graph_of(operands, result, **given):
    class New(Node):  # without a name, it stays out of the dialect
        op, traits = "new", Traits("compute", **given)

    return Graph("f", inputs=operands, nodes=[New(operands, [result])], outputs=[result])


@pytest.mark.parametrize("is_pointwise", [False, True])
def test_only_a_pointwise_operation_is_known_to_read_in_step(is_pointwise):
    operands = [Value((4, 8), F32), Value((4, 8), F32)]
    graph = graph_of(operands, Value((4, 8), F32), is_pointwise=is_pointwise)
    (recipe,) = materialised.choose(graph).values()
    assert recipe.reads == {(x, Layout.of(x) if is_pointwise else None) for x in operands}


def test_an_operand_of_another_rank_does_not_guide_the_layout():
    result = Value((4, 8), F32)
    assign_layouts.propagate(graph_of([Value((4, 8, 2), F32, (1, 4, 32))], result))
    assert result.strides == (8, 1)
