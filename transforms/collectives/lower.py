import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...dialects import dtypes, ops, sizes
from ...dialects.builder import Builder, rewrite
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape
from .. import assign_layouts
from ..analysis import effects, layout, ordering
from ..base import GraphPass
from . import buckets


@dataclass(frozen=True)
class LowerCollectives(GraphPass):
    """Turn each collective into a start and a wait, so that other work can run between them.

    It runs after `partition` and before `fuse`. The messages and their order are final afterwards.

        %y = "melt.collective"(%x) {kind = "all_reduce"}
    becomes
        %token = "melt.start"(%x) {kind = "all_reduce"}
        %y = "melt.wait"(%token)

    Each message is one that eager would send, unless `bucket` is set. Then small collectives of one
    kind share a message, gloo's gathers and scatters may be direct exchanges, and all ranks must
    have compiled the same collectives.
    """

    name = "lower-collectives"
    only_with = ops.Collective
    bucket: bool = False

    def transform(self, graph: Graph) -> Graph:
        collectives = sorted(graph.all(ops.Collective), key=lambda node: node.number)
        if not collectives:
            return graph
        if graph.forward_outputs is not None:
            raise Diagnostic("the function is joint: run 'partition' first", graph.loc)
        alone = [[node] for node in collectives]
        messages, assumed = buckets.choose(graph, collectives) if self.bucket else (alone, ())
        graph = replace(graph, nodes=_in_sending_order(graph, messages))
        if assumed:
            graph.nodes.insert(0, ops.Assume([], [], sizes=assumed))

        firsts = {members[0]: members for members in messages}
        new: dict[Value, Value] = {}
        results: dict[Node, Value] = {}
        owners = assign_layouts.unused_owners(graph)

        def rule(b: Builder, node: Node, _: list[Value]) -> Sequence[Value] | None:
            if not isinstance(node, ops.Collective):
                return None
            if members := firsts.get(node):
                payloads = [_unplaced(new[member.input]) for member in members]
                b.marks = {}
                if len(members) == 1:
                    payload = _in_row_major(b, payloads[0])
                    results[node] = self._send(b, payload, node.output.shape, members)
                else:
                    received = self._send_together(b, payloads, members, owners)
                    results.update(zip(members, received, strict=True))
            return [results[node]]

        return rewrite(graph, rule, new)

    def _send(self, b: Builder, x: Value, shape: Shape, members: list[ops.Collective]) -> Value:
        first = members[0]
        shared = ops.Communication.attributes.keys() - Node.attributes.keys()
        attrs = {key: data for key, data in first.attrs.items() if key in shared}
        start = ops.Start.of([x], [Value((), dtypes.OBJECT)], attrs)
        if self.bucket:
            start.bucket, start.only_for = len(members), None  # members need not agree on that
            start.direct = first.collective.may_be_direct and not b.graph.target.is_gpu
        return b.add(ops.Wait(b.add(start), [Value(shape, x.dtype)]))[0]

    def _send_together(
        self, b: Builder, xs: list[Value], members: list[ops.Collective], owners: Iterator[int]
    ) -> Iterator[Value]:
        """The bucket has a row for each rank's share, and each member has some of its columns."""
        kind, ranks = members[0].kind, members[0].ranks or 1
        rows = ranks if kind == "reduce_scatter" else 1
        widths = [(member.output if rows > 1 else member.input).numel for member in members]
        *offsets, total = itertools.accumulate(widths, initial=0)
        pieces = [
            b.place(b.reshape(x, (rows, width)), (total, 1), next(owners))
            for x, width in zip(xs, widths, strict=True)
        ]
        whole = Value((rows, total), pieces[0].dtype)
        (bucket,) = b.add(ops.Bucket(pieces, [whole], offsets=tuple(offsets)))
        received = self._send(b, bucket, (ranks if kind == "all_gather" else 1, total), members)
        for member, offset, width in zip(members, offsets, widths, strict=True):
            b.loc = member.loc
            yield b.reshape(b.slice(received, 1, offset, width), member.output.shape)


def _in_sending_order(graph: Graph, messages: list[list[ops.Collective]]) -> list[Node]:
    """The nodes, with each bucket's first member behind the operands of all.

    Only if a member's operand needs it does an effect go ahead of an earlier node that may fail.
    """
    earlier = ordering.producers(graph)
    for first, second in itertools.pairwise(itertools.chain(*messages)):
        earlier[second].append(first)
    for first, *rest in messages:
        earlier[first] += (member.input.node for member in rest if member.input.node)
    for keeps_errors in (True, False):
        bound = effects.predecessors_for_buckets(graph.nodes, keeps_errors)
        later = ordering.reverse({node: earlier[node] + bound.get(node, []) for node in earlier})
        if len(order := ordering.sort(graph.nodes, later)) == len(graph.nodes):
            return order
    stuck = next(first for first, *_ in messages if first not in order)
    raise Diagnostic("a collective depends on one that its 'needs' leave out", stuck.loc)


def _unplaced(x: Value) -> Value:
    return x.node.input if isinstance(x.node, ops.Place) and x.node.owner is None else x


def _in_row_major(b: Builder, x: Value) -> Value:
    """`x` in row-major memory.

    If it rearranges a computed tensor, it is written in that tensor's order, so that the kernel
    which computes the one can store the other. Chunks of 8x6 along its second axis, stacked to
    16x3, are a 2x8x3 view with the strides [3, 6, 1]: its loops are nested as 8, 2, 3.
    """
    view = x.under(ops.Reshape)
    base, where = layout.under_views(view)
    is_computed = base.node is not None and base.node.role == "compute"
    if is_computed and where and all(len(runs) <= 1 for runs in where.axes):
        strides = tuple(runs[0][1] if runs else 0 for runs in where.axes)
        order = layout.order_of(b.graph, strides, view.shape)
        if where.flat(order) == ((base.numel, 1),) and order != tuple(range(view.rank)):
            (copy,) = b.add(ops.Place([view], [Value(view.shape, x.dtype)], order=order))
            return b.alias(copy, x.shape, sizes.row_major(x.shape))
    return b.place(x, sizes.row_major(x.shape))
