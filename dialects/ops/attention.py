"""Attention: products around a matrix of scores that is never in memory."""

from typing import Annotated, Any

from .. import dtypes, sizes
from ..dtypes import DType
from ..graph import Graph, Node, Reference, Value
from ..schema import Operands, Positive, one_of, optional, required
from .constraints import require, same_shape
from .elements import Constant

Axis = Annotated[str, one_of(("keys", "queries"))]


class Attention(
    Node, name="attention", role="root", cost=1, results=None, is_unique=True, has_body=True
):
    """Forms scores, turns them into weights, and sums rows by those. It also does the backward.

    Each *score* is a product of a queries x D and a D x keys operand, as in `melt.contract`. The
    block takes the scores and then the *captured* operands, which have their shape, and holds only
    pointwise work. It yields a mask, and then weights for each entry of `sums`. The mask does not
    depend on the scores, and promises that where it is false the weights are zeros, or the logits
    -inf. A kernel may skip such places.

    A sum over `keys` is `weights @ rows`, and one over `queries` is `weights.mT @ rows`. The
    operands are the two of each score, the `rows` of each sum, and the captured ones.

    With `softmax`, the block also yields logits. Their softmax
    multiplies the weights of the one sum, and two more results are those of a `softmax` reduction.
    Without it, whatever else the block yields is a result too, and the mask must be true.

    On a GPU the operands of the products have one 16-bit type, to which the weights are rounded.
    """

    tensors = Operands()
    body: Graph
    scores: Positive = required("how many products the block takes")
    sums: tuple[Axis, ...] = required("for each, the axis of the weights that it sums over")
    softmax: bool = optional("the forward of attention; its weights do not depend on scores")
    zeros: bool = optional("a row whose logits are all -inf gives zeros, and not NaN")

    @property
    def pairs(self) -> list[tuple[Value, Value]]:
        return [(self.inputs[2 * i], self.inputs[2 * i + 1]) for i in range(self.scores)]

    @property
    def rows(self) -> list[Value]:
        return self.inputs[2 * self.scores : 2 * self.scores + len(self.sums)]

    @property
    def captured(self) -> list[Value]:
        return self.inputs[2 * self.scores + len(self.sums) :]

    @property
    def score_shape(self) -> sizes.Shape:
        return (*self.inputs[0].shape[:-1], self.inputs[1].shape[-1])

    @property
    def accumulator(self) -> DType:
        return self.inputs[0].dtype.computed_in

    @property
    def flops(self) -> sizes.Size:
        """If the mask is all true."""
        depths = [x.shape[-1] for x in (*(lhs for lhs, _ in self.pairs), *self.rows)]
        return 2 * sizes.product(self.score_shape) * sum(depths, start=0)

    def verify(self) -> None:
        count = 2 * self.scores + len(self.sums)
        require(self.sums and len(self.inputs) >= count, "needs a sum, and operands for each")
        factors, total = self.inputs[:count], self.accumulator
        is_alike = all(
            x.rank == factors[0].rank >= 2 and x.dtype.computed_in is total for x in factors
        )
        require(is_alike and total.is_float, "needs matrices of floats that it can sum in one type")
        *batch, queries, keys = shape = self.score_shape
        for lhs, rhs in self.pairs:
            fits = lhs.shape[:-1] == shape[:-1] and rhs.shape == (*batch, lhs.shape[-1], keys)
            require(fits, f"cannot multiply {lhs} by {rhs} into scores of shape {list(shape)}")
        self._verify_block(shape)
        rest = self.body.outputs[1 + len(self.sums) :]
        if self.softmax:
            require(self.sums == ("keys",) and len(rest) == 1, "has one sum, over keys, and logits")
            rest = [Value((*batch, queries, 1), total)] * 2
        require(len(self.outputs) == len(self.sums) + len(rest), "has the wrong number of results")
        for axis, rows, result in zip(self.sums, self.rows, self.outputs, strict=False):
            summed, kept = (keys, queries) if axis == "keys" else (queries, keys)
            fits = rows.shape[:-1] == (*batch, summed) and result.shape == (
                *batch,
                kept,
                rows.shape[-1],
            )
            require(fits, f"cannot sum {rows} over {axis} into {result}")
            require(result.dtype.computed_in is total, f"sums in {total}")
        for wanted, result in zip(rest, self.outputs[len(self.sums) :], strict=True):
            is_alike = (wanted.shape, wanted.dtype) == (result.shape, result.dtype)
            require(is_alike, f"needs a result of type {wanted}")

    def _verify_block(self, shape: sizes.Shape) -> None:
        body, total = self.body, self.accumulator
        given = [*(Value(shape, total) for _ in range(self.scores)), *self.captured]
        types = [[(x.shape, x.dtype) for x in side] for side in (given, body.inputs)]
        require(types[0] == types[1], "needs a block argument for each score and captured operand")
        for node in body.nodes:
            is_pointwise = node.traits.is_pointwise or isinstance(node, Constant)
            require(is_pointwise, f"cannot hold 'melt.{node.op}'")
        same_shape(*given, *body.outputs)
        floats = body.outputs[1 : 1 + len(self.sums) + self.softmax]
        is_typed = len(body.outputs) > len(self.sums) and body.outputs[0].dtype is dtypes.BOOL
        require(
            is_typed and all(x.dtype is total for x in floats), f"must yield a mask, and {total}"
        )
        varying = set(body.inputs[: self.scores])
        for node in body.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        fixed = body.outputs[: 2 if self.softmax else 1]
        require(varying.isdisjoint(fixed), "yields a mask or weights that depend on the scores")
        if not self.softmax and len(body.outputs) > 1 + len(self.sums):
            mask = body.outputs[0].made_by(Constant)
            require(mask and mask.value, "needs a true mask, since it stores what the block yields")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        count, total = 2 * self.scores, r.dtype(self.body.inputs[0])
        lhs, rhs = operands[:count:2], operands[1:count:2]
        scores = [(a.double() @ b.double()).to(total) for a, b in zip(lhs, rhs, strict=True)]
        captured = operands[count + len(self.sums) :]
        values = dict(zip(self.body.inputs, (*scores, *captured), strict=True))
        for node in self.body.nodes:
            values[node.output] = node.evaluate(r, *(values[x] for x in node.inputs))
        _, *found = (values[x] for x in self.body.outputs)
        weights, rest = [x.double() for x in found[: len(self.sums)]], found[len(self.sums) :]
        if self.softmax:
            logits = rest[0].double()
            rest = r.reduce("softmax", rest[0], [logits.dim() - 1])
            chances = logits.softmax(-1)
            if self.zeros:
                chances = chances.where(rest[0] != -r.torch.inf, 0)
            weights = [weights[0] * chances]
        sums = zip(self.sums, weights, operands[count:], self.outputs, strict=False)
        results = [
            ((w if axis == "keys" else w.mT) @ x.double()).to(r.dtype(y)) for axis, w, x, y in sums
        ]
        return [*results, *rest]
