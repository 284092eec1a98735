"""Builds the operations that replace a chain: one for its forward, and one for its backward."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...dialects import ops
from ...dialects.builder import Builder
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Shape
from . import tensor_cores
from .blocks import Block
from .chains import Chain, NotAttention, Sum
from .weights import as_softmax, gradient_under


@dataclass
class Replacement:
    values: dict[Value, Value] = field(default_factory=dict)  # the new one for each old one
    nodes: dict[Node, list[Node]] = field(default_factory=dict)  # to run before that old node


def form(chain: Chain) -> Replacement:
    former, sums = _Former(chain), list(chain.sums)
    if chain.softmaxes:
        early = [each for each in sums if each.node.output not in chain.late]
        if any(each.axis != "keys" for each in early) or (len(early) > 1 and chain.row_sums):
            raise NotAttention("its weights do not go into exactly one product, over keys")
        # Calls that differ only in their values share a softmax. The first gives its results.
        for each in sorted(early, key=lambda each: former.position[each.node], reverse=True):
            sums.remove(each)
            former.forward(each, chain.softmaxes[0])
    elif chain.row_sums:
        raise NotAttention("it has a sum over keys that is no softmax's")
    if sums:
        former.backward(sums)
    elif chain.escaping:
        raise NotAttention("only its bias takes a gradient, which is as large as its scores")
    return former.replacement


class _Former:
    def __init__(self, chain: Chain) -> None:
        self.chain, self.replacement = chain, Replacement()
        self.position = {node: i for i, node in enumerate(chain.graph.nodes)}
        # A softmax has the batch as the program spells it, where a product has it in one axis.
        self.shape = (chain.softmaxes[0].input if chain.softmaxes else chain.scores[0].output).shape
        is_gpu = chain.graph.target.is_gpu
        self.narrow = tensor_cores.narrowest(chain.scores[0].lhs) if is_gpu else None

    def _builder(self, last: Node) -> Builder:
        """For nodes that take the place of some, of which this is the last."""
        b = Builder(Graph())
        b.loc, b.marks = last.loc, {"recompute": last.recompute} if last.recompute else {}
        self.replacement.nodes[last] = b.graph.nodes
        return b

    def _batched(self, b: Builder, x: Value, is_turned: bool = False) -> Value:
        return b.reshape(
            _turned(b, x) if is_turned else x, (*self.shape[:-2], *_matrix(x, is_turned))
        )

    def _rows(self, b: Builder, each: Sum) -> Value:
        return self._batched(b, each.rows, each.is_rhs)

    def _operands(self, b: Builder, block: Block, sums: Sequence[Sum]) -> list[Value]:
        found = [self._batched(b, x) for node in block.scores for x in (node.lhs, node.rhs)]
        found += (self._rows(b, each) for each in sums)
        found = [b.cast(x, self.narrow or x.dtype) for x in found]
        addends = {x: node for node in block.scores for x in node.addend}
        for value in block.captured:
            whole = b.broadcast(value, addends[value].output.shape) if value in addends else value
            found.append(b.reshape(whole, self.shape))
        return found

    def _result(self, each: Sum) -> Value:
        old, narrow, returned = each.node.output, self.narrow, self.chain.graph.outputs
        is_rounded = narrow and tensor_cores.is_rounded(old, narrow, self.chain.users, returned)
        dtype = narrow if narrow and is_rounded else old.dtype
        return Value((*self.shape[:-2], *_matrix(old, each.is_rhs)), dtype)

    def _replace(self, b: Builder, old: Value, new: Value, is_turned: bool = False) -> None:
        new = _turned(b, new) if is_turned else new
        self.replacement.values[old] = b.reshape(b.cast(new, old.dtype), old.shape)

    def forward(self, product: Sum, softmax: ops.Reduce) -> None:
        chain, block = self.chain, Block(self.chain, self.shape, self.position)
        found = as_softmax(chain, product.weights, softmax)
        if found is None or softmax.input.dtype is not block.total:
            raise NotAttention("its weights are not the softmax times a factor of their own")
        one = block.b.constant(1, self.shape, block.total)
        times = functools.partial(block.b.elementwise, "mul")
        others = (block.b.cast(block.copy(x), block.total) for x in found.others)
        weights = functools.reduce(times, others, one)
        logits = block.copy(softmax.input)
        body = block.finish([block.visible(softmax.input), weights, logits])
        b, results = self._builder(product.node), [x.like() for x in softmax.outputs]
        node = ops.Attention(
            self._operands(b, block, [product]),
            [self._result(product), *results],
            body=body,
            scores=len(block.scores),
            sums=("keys",),
            softmax=True,
            zeros=found.has_zeros,
        )
        result, *statistics = b.add(node)
        self._replace(b, product.node.output, result, product.is_rhs)
        self.replacement.values.update(zip(softmax.outputs, statistics, strict=True))
        for row_sum in chain.row_sums:
            if product.is_rhs or row_sum.output not in chain.late:
                raise NotAttention("its scores or weights are also needed elsewhere")
            gradient = gradient_under(chain, row_sum, product.weights, product.node.rhs)
            b = self._builder(row_sum)
            sides = (b.cast(x, block.total) for x in (self._batched(b, gradient), result))
            (total,) = b.reduce("sum", b.elementwise("mul", *sides), [result.rank - 1])
            self._replace(b, row_sum.output, total)

    def backward(self, sums: list[Sum]) -> None:
        chain, block = self.chain, Block(self.chain, self.shape, self.position)
        weights = [block.weights(each.weights) for each in sums]
        stored = [block.copy(value) for value in chain.escaping]
        mask = block.true() if stored else block.any_nonzero([each.weights for each in sums])
        body = block.finish([mask, *weights, *stored])
        b = self._builder(max((each.node for each in sums), key=self.position.__getitem__))
        results = [self._result(each) for each in sums]
        for each, result in zip(sums, results, strict=True):
            if each.axis == "keys" and not self.narrow:  # a CPU adds that up in memory
                result.dtype = block.total
        node = ops.Attention(
            self._operands(b, block, sums),
            [*results, *(value.like() for value in stored)],
            body=body,
            scores=len(block.scores),
            sums=tuple(each.axis for each in sums),
        )
        found = b.add(node)
        for each, result in zip(sums, found, strict=False):
            self._replace(b, each.node.output, result, each.is_rhs)
        for old, new in zip(chain.escaping, found[len(sums) :], strict=True):
            self._replace(b, old, new)


def _matrix(x: Value, is_turned: bool) -> Shape:
    rows, columns = x.shape[-2:]
    return (columns, rows) if is_turned else (rows, columns)


def _turned(b: Builder, x: Value) -> Value:
    return b.permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
