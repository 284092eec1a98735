"""Follows the result of a product through pointwise work, to see whether it is attention's scores.

A *chain* is all the values that are computed from the scores element by element. Reshapes of the
batch do not interrupt it. It is attention if it ends only in a softmax over keys, in products, and
in the one sum over keys that a softmax's gradient has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.builder import Builder
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu, Gpu
from ..analysis import ordering
from . import tensor_cores

_MOST_SCORES = 3  # products in one chain: the logits', their gradient's, and a bias's


class NotAttention(Exception):
    """Why a chain with a softmax keeps its scores in memory."""


class Sum(NamedTuple):
    """A product of weights in the chain, and of `rows`. Either may have come to it transposed."""

    node: ops.Contract
    weights: Value
    axis: str  # that it sums over, as `melt.attention` names it
    is_rhs: bool  # the weights are that, so its other operand and its result are transposed

    @property
    def rows(self) -> Value:
        return self.node.lhs if self.is_rhs else self.node.rhs


@dataclass
class Chain:
    graph: Graph
    scores: list[ops.Contract]
    values: set[Value]
    late: set[Value]  # those of the graph that depend on a tangent
    users: Mapping[Value, Sequence[Node]]  # of all the graph's values
    softmaxes: list[ops.Reduce] = field(default_factory=list)
    row_sums: list[ops.Reduce] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)
    escaping: dict[Value, list[Node]] = field(default_factory=dict)  # and their other users


def is_step(node: Node) -> bool:
    """Whether it continues a chain."""
    if isinstance(node, ops.Reshape):
        return node.output.shape[-2:] == node.input.shape[-2:]
    if isinstance(node, ops.View):
        return only_relabels(node, is_turned=False)
    return node.traits.is_pointwise and not node.may_fail


def shifted_logits(value: Value) -> ops.Elementwise | None:
    """The subtraction, if `value` is `exp(logits - x)` and `x` is alike for all keys."""
    power = value.made_by(ops.Elementwise)
    gap = power.inputs[0].made_by(ops.Elementwise) if power and power.fn == "exp" else None
    view = gap.inputs[1].made_by(ops.View) if gap and gap.fn == "sub" else None
    return gap if view and f"d{value.rank - 1}" not in sizes.symbols(*view.map) else None


def only_relabels(view: ops.View, is_turned: bool) -> bool:
    """Whether it at most adds or drops axes of size 1 in the batch, and turns the matrices."""
    axes = list(zip(sizes.dims(view.output.rank), view.output.shape, strict=True))
    if is_turned:
        axes[-2:] = reversed(axes[-2:])
    own = list(zip(view.map, view.input.shape, strict=True))
    is_same_matrix = [n for _, n in axes[-2:]] == [n for _, n in own[-2:]]
    return is_same_matrix and [x for x in axes if x[1] != 1] == [x for x in own if x[1] != 1]


def join_reshapes(b: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
    """A rule that makes one step of two, as `einsum` has them: [BH, Q, K] -> [B, H, Q, 1, K] ->
    [B, H, Q, K].
    """
    inner = inputs[0].node if _keeps_order(node) else None
    if inner is None or not _keeps_order(inner):
        return None
    (source,), shape = inner.inputs, node.output.shape
    return [b.reshape(source, shape)] if source.shape[-2:] == shape[-2:] else None


def _keeps_order(node: Node) -> bool:
    """Whether it is a reshape, or a view that only adds or drops axes of size 1."""
    if not isinstance(node, ops.View):
        return isinstance(node, ops.Reshape)
    axes = zip(sizes.dims(node.output.rank), node.output.shape, strict=True)
    own = zip(node.map, node.input.shape, strict=True)
    return [x for x in axes if x[1] != 1] == [x for x in own if x[1] != 1]


class Chains:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.users, self.returned = graph, graph.users(), set(graph.outputs)
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.taken: set[Node] = set()  # the products of chains that have become attention
        self.late = set(graph.inputs[graph.forward_inputs :]) if graph.is_joint else set()
        for node in graph.nodes:
            if not self.late.isdisjoint(node.inputs):
                self.late.update(node.outputs)

    def take(self, chain: Chain) -> None:
        self.taken.update(chain.scores, (each.node for each in chain.sums))

    def starting_at(self, product: ops.Contract) -> Chain | None:
        """None if it is plainly no attention. Raises `NotAttention` if it looks like it."""
        if product in self.taken or product.chain is not None or not product.lhs.dtype.is_float:
            return None
        values = self._downstream(product.output)
        if not any(map(shifted_logits, values)):
            return None
        chain = Chain(self.graph, [product], values, self.late, self.users)
        for other in self._joining(values):
            chain.scores.append(other)
            chain.values |= self._downstream(other.output)
        for value in sorted(chain.values, key=self._place):
            self._note_uses(chain, value)
        early = [each for each in chain.sums if each.node.output not in self.late]
        if chain.softmaxes:
            is_attention = bool(early)
        else:  # a backward whose forward is elsewhere, or has a product of its own for the scores
            is_attention = bool(chain.sums) and not (early and self.graph.is_joint)
        if not is_attention:
            return None
        self._check(chain)
        return chain

    def _place(self, value: Value) -> int:
        return self.position[value.node] if value.node else -1

    def _downstream(self, start: Value) -> set[Value]:
        def following(value: Value) -> list[Value]:
            return [user.output for user in self.users[value] if is_step(user)]

        return ordering.reachable([start], following)

    def _joining(self, values: set[Value]) -> list[ops.Contract]:
        """The other products whose results go only into the chain."""

        def preceding(value: Value) -> list[Value]:
            return value.node.inputs if value.node and is_step(value.node) else []

        upstream = sorted(ordering.reachable(values, preceding) - values, key=self._place)
        found = []
        for node in (value.made_by(ops.Contract) for value in upstream):
            if node is None or node in self.taken or node.chain or not node.lhs.dtype.is_float:
                continue
            own = self._downstream(node.output) - values
            if own.isdisjoint(self.returned) and all(
                is_step(n) for x in own for n in self.users[x]
            ):
                found.append(node)
        return found[: _MOST_SCORES - 1]

    def _note_uses(self, chain: Chain, value: Value) -> None:
        others: list[Node] = []
        for user in self.users[value]:
            is_over_keys = isinstance(user, ops.Reduce) and user.axes == (value.rank - 1,)
            if isinstance(user, ops.Reduce) and is_over_keys and user.kind == "softmax":
                chain.softmaxes.append(user)
            elif isinstance(user, ops.Reduce) and is_over_keys and user.kind == "sum":
                chain.row_sums.append(user)
            elif sums := self._sums(chain, value, user):
                chain.sums += sums
            elif not is_step(user):
                others.append(user)
        if others or value in self.returned:
            chain.escaping[value] = others

    def _sums(self, chain: Chain, weights: Value, user: Node) -> list[Sum]:
        """The products that `user` is, or that it transposes the weights for; if nothing else."""
        is_turned = isinstance(user, ops.View) and only_relabels(user, is_turned=True)
        if is_turned and user.output in self.returned:
            return []
        operand, found = user.output if is_turned else weights, []
        for node in self.users[operand] if is_turned else [user]:
            if not isinstance(node, ops.Contract) or node in self.taken or node in chain.scores:
                return []
            is_bare = not node.addend and node.alpha == 1 and node.chain is None
            if not is_bare or node.lhs is node.rhs or not node.lhs.dtype.is_float:
                return []
            is_rhs = node.rhs is operand
            found.append(Sum(node, weights, "keys" if is_rhs == is_turned else "queries", is_rhs))
        return found

    def _check(self, chain: Chain) -> None:
        machine, first = self.graph.target.machine, chain.scores[0]
        assert isinstance(machine, Cpu | Gpu)
        queries, _, keys = first.extents
        # Without a backward, a few queries skip the part of a cache that is not filled.
        has_backward = any(each.node.output in self.late for each in chain.sums)
        is_served = isinstance(machine, Cpu) and not has_backward
        fewest = 1 if is_served else machine.fewest_blocked_queries, machine.fewest_blocked_keys
        if any(
            isinstance(n, int) and n < least
            for n, least in zip((queries, keys), fewest, strict=True)
        ):
            raise NotAttention("its scores are small enough to be in memory")
        products = [*chain.scores, *(each.node for each in chain.sums)]
        extents = (n for node in products for n in (*node.batch, *node.extents))
        if not all(sizes.is_nonnegative(n - 1) for n in extents):
            raise NotAttention("it has a size that depends on data")
        if len({node.accumulator for node in products}) > 1 or len(set(products)) < len(products):
            raise NotAttention("its products do not agree in type, or share their weights")
        if isinstance(machine, Gpu):
            self._check_for_tensor_cores(chain)
        if len(chain.softmaxes) > 1 or any(x not in self.late for x in chain.escaping):
            raise NotAttention("its scores or weights are also needed elsewhere")
        for is_late in (False, True):
            places = [self.position[n] for n in products if (n.output in self.late) == is_late]
            if places and any(
                node.is_fence for node in self.graph.nodes[min(places) : max(places)]
            ):
                raise NotAttention("an operator with unknown effects runs in the middle of it")

    def _check_for_tensor_cores(self, chain: Chain) -> None:
        factors = [x for node in chain.scores for x in (node.lhs, node.rhs)]
        types = set(map(tensor_cores.narrowest, (*factors, *(x.rows for x in chain.sums))))
        depths = [node.extents[1] for node in chain.scores]
        depths += (each.node.extents[0 if each.is_rhs else 2] for each in chain.sums)
        if reason := tensor_cores.obstacle(self.graph.target, types, depths):
            raise NotAttention(reason)
        (narrow,), results = types, {each.node.output for each in chain.sums} - self.late
        if not all(tensor_cores.is_rounded(y, narrow, self.users, self.returned) for y in results):
            raise NotAttention("tensor cores would round the weights of a result that stays f32")
