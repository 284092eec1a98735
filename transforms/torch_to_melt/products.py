"""Matrix products. `linear`, `matmul` and `einsum` arrive as these, between views."""

from typing import Any

from ...dialects import dtypes, ops
from ...dialects.dtypes import DType
from ...dialects.graph import Value
from ...dialects.machines import Gpu
from . import scalars
from .rules import Context, rule
from .tensor import Decline, Tensor, fma


def _contract(lhs: Tensor, rhs: Tensor, dtype: DType, *addend: Tensor) -> ops.Contract:
    """The operation, which is not in the graph yet."""
    if lhs.dtype is not rhs.dtype:
        raise Decline  # eager raises
    # A guard may know two sizes to be equal that are spelled in different ways.
    rhs = rhs.view((*lhs.shape[:-2], lhs.shape[-1], rhs.shape[-1]), rhs.index({}))
    result = Value((*lhs.shape[:-1], rhs.shape[-1]), dtype)
    return ops.Contract([x.value for x in (lhs, rhs, *addend)], [result])


def _add(c: Context, node: ops.Contract) -> Tensor:
    if 0 in node.extents:
        return c.wrap(c.b.constant(0, node.output.shape, node.output.dtype))
    return c.wrap(c.b.add(node)[0])


def _are_known(*factors: Any) -> bool:
    return all(type(factor) in (int, float) for factor in factors)


def multiply(c: Context, lhs: Tensor, rhs: Tensor, dtype: DType) -> Tensor:
    return _add(c, _contract(lhs, rhs, dtype))


@rule("mm.default bmm.default")
def _mm(c: Context, lhs: Tensor, rhs: Tensor) -> Tensor:
    if not lhs.dtype.is_float:
        raise Decline
    return multiply(c, lhs, rhs, lhs.dtype)


@rule("addmm.default baddbmm.default")
def _addmm(c: Context, addend: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With `beta=0` not even a NaN in the addend counts. With `alpha=0` the library decides."""
    is_known = _are_known(alpha, beta)
    if not (lhs.dtype.is_float and addend.dtype is lhs.dtype and is_known) or alpha == 0:
        raise Decline
    shape = (*lhs.shape[:-1], rhs.shape[-1])
    if lhs.shape[-1] == 0:
        return (addend.widen() * beta).broadcast(shape) if beta else c.full(0, shape)
    pairs = zip(reversed(addend.shape), reversed(shape), strict=False)
    if addend.rank > len(shape) or any(own not in (1, n) for own, n in pairs):
        addend = addend.broadcast(shape)
    if beta == 0:
        node = _contract(lhs, rhs, lhs.dtype)
    else:
        node = _contract(lhs, rhs, lhs.dtype, addend)
        node.beta = beta
    node.alpha = alpha
    return _add(c, node)


def _column(x: Tensor) -> Tensor:
    return x.reshape((x.value.numel, 1))


def _row(x: Tensor) -> Tensor:
    return x.reshape((1, x.value.numel))


def _suits_reduction(c: Context) -> bool:
    """For a product with a vector, which would otherwise be a call and fuse with nothing."""
    return c.is_gpu or not c.dtype.is_float


@rule("mv dot vdot")
def _mv(c: Context, x: Tensor, vector: Tensor) -> Tensor:
    if _suits_reduction(c):
        return (c.lift(x) * c.lift(vector)).sum([x.rank - 1])
    return _mm(c, _row(x) if x.rank == 1 else x, _column(vector))


@rule("addmv")
def _addmv(c: Context, y: Tensor, matrix: Tensor, x: Tensor, beta: Any, alpha: Any) -> Tensor:
    """Unlike `addmm`, eager rounds the factors to a 16-bit type."""
    if _are_known(alpha, beta) and not _suits_reduction(c):
        factors = (scalars.rounded(c, factor).known for factor in (beta, alpha))
        return _addmm(c, _column(y), matrix, _column(x), *factors)
    product = (c.lift(matrix) * c.lift(x)).sum([1]).reshape(c.shape) * scalars.rounded(c, alpha)
    if beta == 0:  # which ignores a NaN in y
        return product
    return fma(c.lift(y), scalars.rounded(c, beta), product)


@rule("addbmm.default")
def _addbmm(c: Context, addend: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    """The batch joins the inner axis. A library would need copies for that."""
    if c.is_gpu:
        raise Decline
    batch, rows, inner = lhs.shape
    wide = lhs.permute((1, 0, 2)).reshape((rows, batch * inner))
    return _addmm(c, addend, wide, rhs.reshape((batch * inner, rhs.shape[-1])), beta, alpha)


@rule("_int_mm.default")
def _int_mm(c: Context, lhs: Tensor, rhs: Tensor) -> Tensor:
    if lhs.dtype is not dtypes.I8:
        raise Decline
    return multiply(c, lhs, rhs, dtypes.I32)


@rule("_weight_int8pack_mm.default")
def _int8_weight_mm(c: Context, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Every float type holds an i8 exactly. Each channel's scale is applied to its finished sum."""
    if not x.dtype.is_float or weight.dtype is not dtypes.I8:
        raise Decline
    rows, machine = x.shape[0], c.machine
    if isinstance(machine, Gpu) and not (type(rows) is int and rows <= machine.most_decoded_rows):
        raise Decline
    rhs = weight.permute((1, 0)).to(x.dtype)
    return multiply(c, x, rhs, x.dtype.computed_in) * scales.to(x.dtype.computed_in)
