"""The `lower-collectives` pass."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dialects import dtypes, ops, sizes, table
from ...dialects.builder import Builder, rewrite
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape
from ...dialects.target import Target
from .. import assign_layouts
from ..analysis import effects, layout, ordering
from ..base import GraphPass
from . import buckets

_DROPPED = ("number", "needs", "phase", "recompute")  # attributes that a start does not keep


@dataclass(frozen=True)
class LowerCollectives(GraphPass):
    """Turn collectives into starts and waits, each the message that eager would send.

    It runs after `partition` and before `fuse`. The messages and their order are final afterwards.
    With `bucket`, small ones of one sort share a message, and gloo's gathers and scatters may be
    direct exchanges. Then all ranks must have compiled the same collectives.

        %y = "melt.collective"(%x) {kind = "all_reduce"}
    becomes
        %token = "melt.start"(%x) {kind = "all_reduce"}
        %y = "melt.wait"(%token)
    """

    name = "lower-collectives"
    only_with = ops.Collective
    bucket: bool = False

    def transform(self, graph: Graph) -> Graph:
        collectives = [node for node in graph.nodes if node.op == "collective"]
        if not collectives:
            return graph
        if "forward_outputs" in graph.attrs:
            raise Diagnostic("the function is joint: run 'partition' first", graph.loc)
        collectives.sort(key=lambda node: node.attrs["number"])
        messages = buckets.Messages([[node] for node in collectives])
        if self.bucket:
            messages = buckets.choose(graph, collectives)
        graph = replace(graph, nodes=_ordered(graph, messages.buckets))
        if messages.assumptions:
            graph.nodes.insert(0, ops.Assume([], [], sizes=tuple(messages.assumptions)))

        firsts = {members[0]: members for members in messages.buckets}
        new: dict[Value, Value] = {}
        results: dict[Node, Value] = {}
        owners = assign_layouts.unused_owners(graph)
        is_direct = self.bucket and not Target.of(graph.attrs).is_gpu

        def rule(b: Builder, node: Node, _: list[Value]) -> Sequence[Value] | None:
            if members := firsts.get(node):
                payloads = [_unplaced(new[member.inputs[0]]) for member in members]
                attrs = {k: v for k, v in node.attrs.items() if k not in _DROPPED}
                if self.bucket:  # the members of one may be for other results
                    attrs.pop("only_for", None)
                if is_direct and table.COLLECTIVES[attrs["kind"]].may_be_direct:
                    attrs["direct"] = None
                b.marks = {}
                if len(members) == 1:
                    results[node] = _send(b, _on_the_wire(b, payloads[0]), node.output.shape, attrs)
                else:
                    received = _send_together(b, payloads, members, attrs, owners)
                    results.update(zip(members, received, strict=True))
            return [results[node]] if node.op == "collective" else None

        return rewrite(graph, rule, new)


def _ordered(graph: Graph, messages: list[list[Node]]) -> list[Node]:
    """The nodes, with each bucket's first member behind the operands of all.

    That may take an operation that can fail ahead of a write which waits for the bucket.
    """
    later = ordering.readers(graph)
    for first, second in itertools.pairwise(itertools.chain(*messages)):
        later[first].append(second)
    for first, *rest in messages:
        for maker in filter(None, (member.inputs[0].node for member in rest)):
            later[maker].append(first)
    others = [node for node in graph.nodes if node.op != "collective"]
    writing = [node for node in others if effects.written_place(node) is not None]
    for first, second in itertools.pairwise(writing):
        later[first].append(second)
    ordered = (node for node in others if node.has_effects or node.may_fail)
    for node, earlier in effects.predecessors(ordered).items():
        for other in earlier:
            if effects.written_place(other) is None or effects.is_fence(node):
                later[other].append(node)
    position = {node: i for i, node in enumerate(graph.nodes)}
    for fence in filter(effects.is_fence, others):
        for first, *_ in messages:
            a, b = sorted((first, fence), key=position.__getitem__)
            later[a].append(b)
    order = ordering.sort(graph.nodes, later)
    if len(order) < len(graph.nodes):
        stuck = next(first for first, *_ in messages if first not in order)
        raise Diagnostic("a collective depends on one that its 'needs' leave out", stuck.loc)
    return order


def _unplaced(x: Value) -> Value:
    return x.node.inputs[0] if x.node and x.op == "place" and "owner" not in x.node.attrs else x


def _on_the_wire(b: Builder, x: Value) -> Value:
    """`x` in row-major memory.

    If it rearranges a computed tensor, it is written in that tensor's order, so that the kernel
    which computes the one can store the other. Chunks of 8x6 along its second axis, stacked to
    16x3, are a 2x8x3 view with the strides [3, 6, 1]: that is walked as 8, 2, 3.
    """
    view = x.under(ops.Reshape)
    base, where = layout.under_views(view)
    is_computed = base.node is not None and base.node.role == "compute"
    if is_computed and where and all(len(runs) <= 1 for runs in where.axes):
        strides = tuple(runs[0][1] if runs else 0 for runs in where.axes)
        order = layout.order_of(b.graph, strides, view.shape)
        if where.flat(order) == ((base.numel, 1),) and order != tuple(range(view.rank)):
            (wire,) = b.add(ops.Place([view], [Value(view.shape, x.dtype)], order=order))
            return b.alias(wire, x.shape, sizes.row_major(x.shape))
    return b.place(x, sizes.row_major(x.shape))


def _send(b: Builder, payload: Value, shape: Shape, attrs: dict[str, Any]) -> Value:
    (token,) = b.add(ops.Start.of([payload], [Value((), dtypes.OBJECT)], attrs))
    return b.add(ops.Wait([token], [Value(shape, payload.dtype)]))[0]


def _send_together(
    b: Builder,
    payloads: list[Value],
    members: list[Node],
    attrs: dict[str, Any],
    owners: Iterator[int],
) -> Iterator[Value]:
    """The bucket has a row for each rank's share, and each member has some of its columns."""
    rows = attrs["ranks"] if attrs["kind"] == "reduce_scatter" else 1
    rows_after = attrs["ranks"] if attrs["kind"] == "all_gather" else 1
    widths = [(m.output if rows > 1 else m.inputs[0]).numel for m in members]
    *offsets, total = itertools.accumulate(widths, initial=0)
    pieces = [
        b.place(b.reshape(x, (rows, width)), (total, 1), next(owners))
        for x, width in zip(payloads, widths, strict=True)
    ]
    type_ = Value((rows, total), pieces[0].dtype)
    (bucket,) = b.add(ops.Bucket(pieces, [type_], offsets=tuple(offsets)))
    received = _send(b, bucket, (rows_after, total), attrs | {"bucket": len(members)})
    for member, offset, width in zip(members, offsets, widths, strict=True):
        b.loc = member.loc
        yield b.reshape(b.slice(received, 1, offset, width), member.output.shape)
