"""The kernel that ATen picks for attention on the CPU, written out. `form-attention` then finds it.

Every other form of attention arrives written out already.
"""

import math
from typing import Any

from ....dialects import sizes
from ....dialects.machines import Cpu
from ..products import multiply
from ..reductions import exponentials
from ..rules import Context, rule
from ..tensor import INF, Decline, Operand, Tensor, dim, exp, fn, log, positions, where


class _Heads:
    """Operands are batch x heads x length x size. A group of the query's heads shares one key.

    Scores and weights are *folded* if the queries are: they have a matrix for each key's head.
    """

    def __init__(self, c: Context, query: Tensor, key: Tensor, value: Tensor, dropout: Any) -> None:
        machine, dtype = c.machine, query.dtype
        if not isinstance(machine, Cpu) or dtype.name in machine.matrix_unit_types or dropout != 0:
            raise Decline
        is_filled = all(sizes.is_nonnegative(n - 1) for x in (query, key, value) for n in x.shape)
        is_alike = key.shape[:3] == value.shape[:3] and key.dtype is value.dtype is dtype
        if not (is_filled and is_alike and query.rank == 4 and query.shape[0] == key.shape[0]):
            raise Decline
        self.c, self.shape = c, (*query.shape[:3], key.shape[2])
        self.shared, heads, queries = key.shape[1], *query.shape[1:3]
        self.group = sizes.exact_div(heads, self.shared) or heads // self.shared
        # The heads of a group are then more rows of one product, which reads their key once.
        is_few = isinstance(queries, int) and queries < machine.fewest_blocked_queries
        self.is_folded = is_few and self.group * self.shared == heads

    def repeated(self, x: Tensor) -> Tensor:
        if self.is_folded or self.group == 1:
            return x
        return x.view(x.resized({1: self.shape[1]}), x.index({1: dim(1) // self.group}))

    def folded(self, x: Tensor) -> Tensor:
        if not self.is_folded:
            return x
        return x.reshape(x.resized({1: self.shared, 2: self.group * x.shape[2]}))

    def spread(self, mask: Tensor) -> Tensor:
        return self.folded(mask.broadcast(self.shape)) if self.is_folded else mask

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        turned = self.repeated(key).permute((0, 1, 3, 2))
        return multiply(self.c, self.folded(query), turned, query.dtype.computed_in)

    def over_keys(self, weights: Tensor, rows: Tensor) -> Tensor:
        found = multiply(self.c, weights.to(rows.dtype), self.repeated(rows), rows.dtype)
        return found.reshape((*self.shape[:3], rows.shape[3]))

    def over_queries(self, weights: Tensor, rows: Tensor) -> Tensor:
        turned = weights.to(rows.dtype).permute((0, 1, 3, 2))
        if self.is_folded or self.group == 1:
            return multiply(self.c, turned, self.folded(rows), rows.dtype)
        each = multiply(self.c, turned, rows, rows.dtype.computed_in)
        shape = (each.shape[0], self.shared, self.group, *each.shape[2:])
        return each.view(shape, (dim(0), dim(1) * self.group + dim(2), dim(3), dim(4))).sum([2])

    def logits(self, scores: Tensor, is_causal: bool, mask: Tensor | None) -> Tensor:
        if mask is not None:
            scores = scores + self.spread(mask.to(scores.dtype))
        if not is_causal:
            return scores
        queries, keys = (positions(scores.b, dim(axis), self.shape) for axis in (2, 3))
        return where(self.spread(keys <= queries), scores, -INF)


def _scale(c: Context, query: Tensor, scale: Operand | None) -> Operand:
    size = query.shape[-1]
    if scale is not None:
        return scale
    return 1 / math.sqrt(size) if isinstance(size, int) else fn("rsqrt", c.lift(size))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    c: Context, query: Tensor, key: Tensor, value: Tensor, *options: Any
) -> list[Tensor]:
    """A row that sees nothing gives zeros, and a log-sum-exp of 0."""
    dropout, is_causal, mask, scale = options
    heads = _Heads(c, query, key, value, dropout)
    logits = heads.logits(heads.scores(query, key) * _scale(c, query, scale), is_causal, mask)
    peak, total = exponentials(logits, [3])
    is_empty = peak.eq(-INF)
    weights = where(is_empty, 0, exp(logits - peak).over(total))
    log_sum_exp = where(is_empty, 0, peak + log(total)).reshape((*query.shape[:3], 1))
    return [heads.over_keys(weights, value), log_sum_exp]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(c: Context, grad: Tensor, *args: Any) -> list[Tensor]:
    query, key, value, result, log_sum_exp, dropout, is_causal, mask, scale = args
    heads, scale = _Heads(c, query, key, value, dropout), _scale(c, query, scale)
    logits = heads.logits(heads.scores(query, key) * scale, is_causal, mask)
    weights = exp(logits - heads.folded(log_sum_exp.reshape((*query.shape[:3], 1))))
    mean = (grad.widen() * result.widen()).sum([3])  # of the weights' gradient, by the weights
    slopes = weights * (heads.scores(grad, value) - heads.folded(mean)) * scale
    return [
        heads.over_keys(slopes, key),
        heads.over_queries(slopes, query),
        heads.over_queries(weights, grad),
    ]
