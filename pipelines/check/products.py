"""How far a correct kernel's matrix product may lie from the reference's.

If no term passes through more than n roundings of relative size u, a sum of products is off by at
most n u / (1 - n u) times the sum of the terms' magnitudes. A product's chains keep n small: with
3,072 terms in chains of 128, it is 128 + 24 and a few. Operands that are themselves in doubt, by
`da` and `db`, add `da @ (|b| + db) + |a| @ db`.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...codegen.cpu.products.arithmetic import Arithmetic
from ...dialects import dtypes, ops
from ...dialects.machines import Cpu, Machine

if TYPE_CHECKING:
    from .intervals import Interval

_TENSOR_CORE_ROUNDINGS = 2  # they may truncate, which errs twice as far as rounding does
_F64_ROUNDING = 2.0**-53


class Bound(NamedTuple):
    value: Tensor  # in f64 or i64, and of all parts together
    slack: Tensor | None  # None if the result is exact
    doubt: Tensor  # where anything is right


class Factor(NamedTuple):
    """An operand in f64. Only `value` holds what is not finite; the others have 0 there."""

    value: Tensor
    size: Tensor
    radius: Tensor | None  # by which the kernel's element may differ, if any may
    is_unbounded: Tensor  # or else `radius` holds


def bound(node: ops.Contract, lhs: "Interval", rhs: "Interval", machine: Machine) -> Bound:
    flushes, lanes, roundings = False, 1, _TENSOR_CORE_ROUNDINGS
    if isinstance(machine, Cpu):
        arithmetic = Arithmetic.of(node.lhs.dtype, machine)
        flushes = arithmetic.element is dtypes.BF16 and arithmetic.group > 1
        lanes, roundings = arithmetic.lanes, 1
    a, b = factor(lhs, flushes), factor(rhs, flushes)
    doubt = a.is_unbounded.any(-1, keepdim=True) | b.is_unbounded.any(-2, keepdim=True)
    spread = _spread(a, b)
    if not node.accumulator.is_float:  # f64 holds these sums exactly
        value = (a.value @ b.value).long()
        if spread is None:
            return Bound(value, None, doubt)
        may_wrap = value.abs() + spread > node.accumulator.highest
        return Bound(value, spread.long(), doubt | (may_wrap & (spread > 0)))

    inner, limits = a.value.shape[-1], torch.finfo(getattr(torch, node.accumulator.torch))
    value, own_roundings = _reference(a.value, b.value, in_chains=limits.bits == 64)
    error = roundings * _roundings(node, inner, lanes) * limits.eps / 2
    error += own_roundings * _F64_ROUNDING
    reach = a.size @ b.size if spread is None else a.size @ b.size + spread
    slack = reach * (error / (1 - error))
    # A product or a sum that underflows is off by at most `tiny`, even if it is flushed to zero.
    slack += (reach > 0).double() * (2 * inner * limits.tiny)
    doubt = doubt | (reach + slack > limits.max)
    if spread is not None:
        slack += spread * (1 + inner * _F64_ROUNDING)
        if not value.isfinite().all():
            doubt = doubt | _meet(a.value.isinf(), _may_change_sign(b))
            doubt = doubt | _meet(_may_change_sign(a), b.value.isinf())
    return Bound(value, slack, doubt)


def factor(x: "Interval", flushes: bool) -> Factor:
    """With `flushes`, the instruction takes a denormal for zero."""
    value = x.value.double()
    size = value.abs().nan_to_num_(0, 0)
    radius, is_unbounded = None, torch.tensor([[False]])
    if not x.is_point:
        radius = (x.high - value).maximum(value - x.low)
        is_unbounded = x.is_wide & ~radius.isfinite()
        radius.nan_to_num_(0, 0)
    if flushes:
        tiny = torch.finfo(torch.bfloat16).tiny
        least, most = (size, size) if radius is None else (size - radius, size + radius)
        if (may_vanish := (least < tiny) & (most > 0)).any():
            lost = size * may_vanish
            radius = lost if radius is None else radius.maximum(lost)
    return Factor(value, size, radius, is_unbounded)


def _spread(a: Factor, b: Factor) -> Tensor | None:
    """By how much the exact product may differ, for what the operands may."""
    if a.radius is None:
        return None if b.radius is None else a.size @ b.radius
    if b.radius is None:
        return a.radius @ b.size
    return a.radius @ (b.size + b.radius) + a.size @ b.radius


def _reference(a: Tensor, b: Tensor, in_chains: bool) -> tuple[Tensor, int]:
    """The product, and the most roundings of a term. Beside a kernel of f64, they must be few."""
    inner = a.shape[-1]
    if not in_chains or not inner:
        return a @ b, inner
    chain = max(math.isqrt(inner), min(inner, 64))
    first, *others = zip(torch.split(a, chain, -1), torch.split(b, chain, -2), strict=True)
    total = first[0] @ first[1]
    for left, right in others:
        total += left @ right
    return total, chain + len(others)


def _roundings(node: ops.Contract, inner: int, lanes: int) -> int:
    """The most that one term passes through in the kernel."""
    assert node.chain is not None
    steps, chains = min(node.chain, inner), -(-inner // node.chain)
    if node.dot:  # a lane takes up to two terms in a step, and then lanes are added in pairs
        steps = -(-steps // lanes) + 1 + lanes.bit_length()
    return steps + chains + 2  # the multiplication may round, and so does merging the parts


def _may_change_sign(x: Factor) -> Tensor:
    if x.radius is None:
        return torch.zeros_like(x.value, dtype=torch.bool)
    return (x.radius > 0) & (x.radius >= x.size)


def _meet(left: Tensor, right: Tensor) -> Tensor:
    """Where some term has a factor from each of the two masks."""
    return left.float() @ right.float() > 0
