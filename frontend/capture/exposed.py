"""Finds the arguments and results of a joint graph that eager does not save.

The caller may change those before the backward runs. A set of tangents is a bit mask.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx


def attributes(
    graph: fx.Graph, primals: Sequence[fx.Node], results: Sequence[Any]
) -> dict[str, Any]:
    """Those that tell `partition` of it. The graph's other arguments are its tangents."""
    tangents = graph.find_nodes(op="placeholder")[len(primals) :]
    saved = _saved_by_eager(graph, tangents)
    given = set(map(storage_of, primals))

    def unsaved(nodes: Sequence[Any]) -> tuple[int, ...]:
        storages = enumerate(map(storage_of, nodes))
        return tuple(i for i, storage in storages if storage is not None and storage not in saved)

    def marked(key: str) -> tuple[int, ...]:
        return tuple(i for i, node in enumerate(primals) if node.meta.get(key))

    # A snapshot would leave a storage copy-on-write, and torch cannot give that another size.
    copied = {*marked("is_overwritten"), *set(marked("is_resized")).intersection(unsaved(primals))}
    found = {
        "forward_overwrites": tuple(sorted(copied)),
        "forward_weights": marked("is_weight"),
        "forward_exposed_arguments": unsaved(primals),
        "forward_exposed_results": tuple(
            i for i in unsaved(results) if storage_of(results[i]) not in given
        ),
    }
    return {key: positions for key, positions in found.items() if positions}


def _saved_by_eager(graph: fx.Graph, tangents: Sequence[fx.Node]) -> set[Any]:
    """The storages that eager's backward reads, for every tangent to which their values matter."""
    carried = {node: 1 << i for i, node in enumerate(tangents)}
    for node in graph.nodes:
        for operand in operands_read(node):
            carried[node] = carried.get(node, 0) | carried.get(operand, 0)
    matters: dict[fx.Node, int] = defaultdict(int)
    matters_for: dict[Any, int] = defaultdict(int)
    read_for: dict[Any, int] = defaultdict(int)
    for node in reversed(graph.nodes):
        mask = carried.get(node) or matters[node]
        for operand in operands_read(node):
            matters[operand] |= mask
            matters_for[storage_of(operand)] |= mask
            if is_backward(node) or _is_checkpointed(node):
                read_for[storage_of(operand)] |= mask
    return {storage for storage, mask in read_for.items() if mask and mask == matters_for[storage]}


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag", "").endswith("backward"))


def _is_checkpointed(node: fx.Node) -> bool:
    """Eager's backward runs it again, and so reads its operands."""
    return "ac_graph_id" in node.meta


def operands_read(node: fx.Node) -> list[fx.Node]:
    """Of some, it takes only the sizes."""
    if node.op != "call_function":
        return []
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_by_sizes = name.startswith(("sym_", "new_")) or name.endswith("_like")
    return [] if is_by_sizes else node.all_input_nodes


def storage_of(node: Any) -> Any:
    x = node.meta.get("val") if isinstance(node, fx.Node) else None
    return (
        x.untyped_storage() if isinstance(x, torch.Tensor) and x.layout == torch.strided else None
    )
