"""Builds the block of a `melt.attention`: the pointwise work of a chain, and its mask."""

import functools
import math
from collections.abc import Callable

from ...dialects import dtypes, ops
from ...dialects.builder import Builder, constant_of
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape
from ..analysis import ordering
from .chains import Chain, is_step, shifted_logits
from .weights import bare, is_fn, row_value, zeroed_peak

_MOST_COPIED = 48  # operations outside the chain; the result of any more is captured


class Block:
    """Its values have the one `shape`, whichever way the chain's reshapes spell the batch."""

    def __init__(self, chain: Chain, shape: Shape, position: dict[Node, int]) -> None:
        self.chain, self.shape, self.position = chain, shape, position
        self.b = Builder(Graph())
        self.total = chain.scores[0].accumulator
        self.scores: dict[ops.Contract, Value] = {}  # the products, and their arguments
        self.captured: dict[Value, Value] = {}
        self.copies: dict[Value, Value] = {}
        self.room = _MOST_COPIED

    def finish(self, outputs: list[Value]) -> Graph:
        """It drops the arguments that nothing uses."""
        graph = self.b.graph
        graph.outputs = outputs
        graph.prune()
        used = {*outputs, *(x for node in graph.nodes for x in node.inputs)}
        self.captured = {outer: x for outer, x in self.captured.items() if x in used}
        graph.inputs = [*self.scores.values(), *self.captured.values()]
        return graph

    def weights(self, value: Value) -> Value:
        """A last rounding to 16 bits is left out, since it was only for the product's sake."""
        return self.b.cast(self.copy(bare(value, value.dtype.bits)), self.total)

    def copy(self, root: Value) -> Value:
        nodes = ordering.reachable(self._copied([root]), lambda node: self._copied(node.inputs))
        for node in sorted(nodes, key=self.position.__getitem__):
            self.b.loc, operands = node.loc, [self._operand(x) for x in node.inputs]
            if node.role == "view":
                self.copies[node.output] = operands[0]
            else:
                clone = node.clone(operands, [Value(self.shape, node.output.dtype)])
                clone.phase = clone.recompute = None
                (self.copies[node.output],) = self.b.add(clone)
        return self._operand(root)

    def _copied(self, values: list[Value]) -> list[Node]:
        """The makers of those that the block is to compute, and does not yet."""
        found = []
        for value in values:
            node, is_known = value.node, value in self.copies or value in self.captured
            if is_known or node is None or not (is_step(node) or isinstance(node, ops.Constant)):
                continue
            if value not in self.chain.values and not isinstance(node, ops.Constant):
                if self.room == 0:
                    continue
                self.room -= 1
            found.append(node)
        return found

    def _operand(self, value: Value) -> Value:
        if value in self.copies:
            return self.copies[value]
        product = value.made_by(ops.Contract)
        if product is None or product not in self.chain.scores:
            return self.captured.setdefault(value, Value(self.shape, value.dtype))
        b, self.scores[product] = self.b, Value(self.shape, self.total)
        score = b.elementwise("mul", self.scores[product], product.alpha)
        for addend in product.addend:
            own = self.captured.setdefault(addend, Value(self.shape, addend.dtype))
            score = b.elementwise(
                "add", score, b.elementwise("mul", b.cast(own, self.total), product.beta)
            )
        self.copies[value] = b.cast(score, value.dtype)
        return self.copies[value]

    def true(self) -> Value:
        return self.b.constant(True, self.shape, dtypes.BOOL)

    def _both(self, a: Value, b: Value) -> Value:
        if constant_of(a) or constant_of(b):
            return b if constant_of(a) else a
        return self.b.elementwise("and", a, b)

    def _either(self, a: Value, b: Value) -> Value:
        if constant_of(a) or constant_of(b):
            return self.true()
        return a if a is b else self.b.elementwise("or", a, b)

    def visible(self, logits: Value, depth: int = 16) -> Value:
        """False only where the logits are -inf for any finite scores."""
        b, value = self.b, bare(logits)
        if (known := constant_of(value)) is not None:
            return b.constant(known != -math.inf, self.shape, dtypes.BOOL)
        if depth == 0 or not value.dtype.is_float:
            return self.true()
        inner = functools.partial(self.visible, depth=depth - 1)
        if (node := is_fn(value, "where")) and node.inputs[0] not in self.chain.values:
            condition, (first, second) = self.copy(node.inputs[0]), map(inner, node.inputs[1:])
            if constant_of(first) is False:
                return self._both(b.elementwise("not", condition), second)
            if constant_of(second) is False:
                return self._both(condition, first)
            return b.elementwise("where", condition, first, second)
        if value not in self.chain.values:
            return b.elementwise("ne", self.copy(value), -math.inf)
        if node := is_fn(value, "add"):
            return self._both(*map(inner, node.inputs))
        node = is_fn(value, "mul") or is_fn(value, "div")
        if node and 0 < (constant_of(node.inputs[1]) or 0) < math.inf:
            return inner(node.inputs[0])
        return self.true()

    def any_nonzero(self, weights: list[Value]) -> Value:
        """False only where a factor of all these weights is the `exp` of an invisible logit."""

        @functools.cache
        def nonzero(weights: Value, zeroed: Value | None) -> Value:
            return self._nonzero(bare(weights), zeroed, nonzero)

        return functools.reduce(self._either, dict.fromkeys(nonzero(x, None) for x in weights))

    def _nonzero(
        self, value: Value, zeroed: Value | None, nonzero: Callable[[Value, Value | None], Value]
    ) -> Value:
        """The weights are zeros anyway in the rows where the peak `zeroed` is -inf."""
        node = value.made_by(ops.Elementwise)
        if node is None or value not in self.chain.values:
            return self.true()
        if gap := shifted_logits(value):
            if zeroed is not None and row_value(gap.inputs[1]) is zeroed:
                return self.visible(gap.inputs[0])
            # In a row whose peak is -inf, each weight is NaN.
            is_nan = self.b.elementwise("eq", self.copy(gap.inputs[1]), -math.inf)
            return self._either(self.visible(gap.inputs[0]), is_nan)
        if node.fn == "mul":
            masks = [mask for x in node.inputs if not constant_of(mask := nonzero(x, zeroed))]
            return masks[0] if masks else self.true()
        if node.fn in ("div", "neg"):
            return nonzero(node.inputs[0], zeroed)
        if node.fn in ("add", "sub"):
            return self._either(*(nonzero(x, zeroed) for x in node.inputs))
        if node.fn == "where":
            zeroed = zeroed_peak(node) or zeroed
            sides = [nonzero(x, zeroed) for x in node.inputs[1:] if constant_of(x) != 0]
            return functools.reduce(self._either, sides) if sides else self.true()
        return self.true()
