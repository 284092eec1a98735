"""Keeps AOTAutograd from dropping an operator whose result goes unused.

In eager it still draws its random numbers, or raises. Our own passes know which ones can.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.experimental import proxy_tensor

from .. import exposed


@contextlib.contextmanager
def keeping(gm: fx.GraphModule) -> Iterator[None]:
    """Have `gm` protect the graph that it is traced into, and no other."""
    with gm.graph.inserting_before(gm.graph.output_node()):
        node = gm.graph.call_function(_protect_traced_graph)
    gm.recompile()
    try:
        yield
    finally:
        gm.graph.erase_node(node)
        gm.recompile()


def _protect_traced_graph() -> None:
    if mode := proxy_tensor.get_proxy_mode():
        graph = mode.tracer.graph
        graph.eliminate_dead_code = functools.partial(_eliminate, graph)  # type: ignore[method-assign]


def _eliminate(graph: fx.Graph, is_impure: Callable[[fx.Node], bool] = fx.Node.is_impure) -> bool:
    return fx.Graph.eliminate_dead_code(graph, lambda node: _is_kept(node) or is_impure(node))


def _is_kept(node: fx.Node) -> bool:
    if node.target is torch.ops.higher_order.cond:
        return not exposed.is_backward(node)
    if not isinstance(node.target, OpOverload) or node.target.is_view:
        return False
    return not node.target.__name__.startswith("sym_") and not exposed.is_backward(node)
