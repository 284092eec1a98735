"""Replaces whole attention, forward and backward, by the operators that ATen has chosen for it.

    result, recording = remelt.scaled_dot_product_attention(q, k, v, ...)
 -> result, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, ...)

That is one kernel each way, or products and a softmax: see `operators.attention`.
"""

from typing import Any

from torch import fx

from .operators import attention

# What tracing notes of a node's place in the program, which a side graph does not know.
_INHERITED = ("stack_trace", "partitioner_tag", "seq_nr", "custom")


def lower(graph: fx.Graph) -> None:
    found = graph.find_nodes(op="call_function", target=attention.FORWARD)
    forwards = [node for node in found if node.meta["expansion"]]
    for forward in forwards:
        backwards = sorted(x for item in forward.users if item.args[1] == 1 for x in item.users)
        copies: dict[fx.Node, Any] = {}
        for node in (forward, *backwards):
            _expand(node, copies)
        for node in (*backwards, *forward.users, forward):
            graph.erase_node(node)
    if forwards:
        graph.eliminate_dead_code()


def _expand(node: fx.Node, copies: dict[fx.Node, Any]) -> None:
    graph, expansion = node.graph, node.meta["expansion"]
    copies |= {placeholder: node.args[i] for i, placeholder in expansion.inputs.items()}
    inherited = {key: node.meta[key] for key in _INHERITED if key in node.meta}
    with graph.inserting_before(node):
        for inner in expansion.nodes:
            copies[inner] = graph.node_copy(inner, copies.__getitem__)
            copies[inner].meta |= inherited
    results: dict[Any, Any] = dict(enumerate(expansion.results))  # a recording is not among them
    for item in list(node.users):
        if item.args[1] in results:
            if item.users:
                item.replace_all_uses_with(copies[results[item.args[1]]])
            graph.erase_node(item)
