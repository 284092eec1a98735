"""Inlines the regions of `torch.compiler.nested_compile_region`, so that kernels fuse across them.

That is for those that `pieces` does not compile apart.
"""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from ...torch_internals import dynamo


def inline(gm: fx.GraphModule) -> None:
    """In `gm` and in the graphs that it holds, such as a checkpoint's."""
    for child in gm.children():
        if isinstance(child, fx.GraphModule):
            inline(child)
            if "invoke_subgraph" in child.code:  # Dynamo has inlined it, but only in the graph
                child.recompile()
    calls = gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    for call in calls:
        _inline_call(gm, call)
    if calls:
        gm.recompile()


def _inline_call(gm: fx.GraphModule, call: fx.Node) -> None:
    reference: Any = call.args[0]
    body = dynamo.attribute(gm, reference)
    copies: dict[fx.Node, Any] = dict(
        zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True)
    )
    with gm.graph.inserting_before(call):
        results: Any = gm.graph.graph_copy(body.graph, copies)
    for node in body.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            copies[node].target = _adopt(gm, dynamo.attribute(body, node))

    for item in [user for user in call.users if user.target is operator.getitem]:
        _replace(item, results[item.args[1]])
    _replace(call, results)
    if not reference.users:
        gm.graph.erase_node(reference)


def _adopt(gm: fx.GraphModule, data: Any) -> str:
    """A name under which `gm` holds `data`."""
    name = next(name for i in itertools.count() if not hasattr(gm, name := f"inlined_{i}"))
    if isinstance(data, torch.Tensor) and not isinstance(data, torch.nn.Parameter):
        gm.register_buffer(name, data)
    else:
        setattr(gm, name, data)
    return name


def _replace(node: fx.Node, data: Any) -> None:
    """Unlike `replace_all_uses_with`, this takes a constant or a tuple too."""
    for user in list(node.users):
        user.args = fx.map_arg(user.args, lambda x: data if x is node else x)
        user.kwargs = fx.map_arg(user.kwargs, lambda x: data if x is node else x)
    node.graph.erase_node(node)
