"""Says of each attention in a compiled function how it runs, or why it is not one kernel."""

from collections.abc import Iterator
from typing import Any

from ..dialects import ops
from ..dialects.graph import Graph, Node
from ..dialects.machines import Cpu
from ..dialects.machines.gpus import WARP
from ..pipelines.plans import source_of
from .product_reports import plain_shape
from .report import Attention


def describe(graph: Graph, node: Node, host: Node) -> Iterator[Attention]:
    """`host` is what the fused `node` has become."""
    if isinstance(node, ops.Call) and "scaled_dot_product" in node.target:
        tensors = [x for x in node.inputs if x.rank >= 2]
        query, key, *_ = tensors[1:] if "backward" in node.target else tensors  # after a gradient
        shape = plain_shape((*query.shape[:-1], key.shape[-2]))
        yield Attention(graph.name, source_of(node.loc), shape, reason=_why_called(graph, node))
    if isinstance(node, ops.Call) and node.attention_reason:
        shape = plain_shape(node.output.shape)
        yield Attention(graph.name, source_of(node.loc), shape, reason=node.attention_reason)
    if not (isinstance(node, ops.Fusion) and isinstance(host, ops.Launch)):
        return
    for product in node.body.all(ops.Contract):
        if product.reason:
            rows, _, columns = product.extents
            shape = plain_shape((*product.batch, rows, columns))
            yield Attention(graph.name, source_of(product.loc), shape, reason=product.reason)
    for inner in node.body.all(ops.Attention):
        assert node.schedule is not None
        (schedule,), mask = node.schedule["nests"], inner.body.outputs[0]
        words = _blocks(schedule)
        if not mask.made_by(ops.Constant):
            words += ", skips what is masked"
        shape = plain_shape(inner.score_shape)
        yield Attention(graph.name, source_of(inner.loc), shape, host.kernel, words)


def _blocks(schedule: dict[str, Any]) -> str:
    if "passes" not in schedule:
        return f"blocks {schedule['queries']}x{schedule['keys']}"
    warps = schedule["threads"] // WARP
    shapes = (f"{warps * each['rows']}x{each['step']}" for each in schedule["passes"])
    return f"tensor cores, blocks {' and '.join(shapes)}"


def _why_called(graph: Graph, call: ops.Call) -> str:
    machine, dtype = graph.target.machine, call.output.dtype
    if not isinstance(machine, Cpu):
        return "a GPU's library is faster"
    if dtype.name in machine.matrix_unit_types:
        return f"the library has this processor's matrix units for {dtype}"
    return "it is empty, or has a size that depends on data"
