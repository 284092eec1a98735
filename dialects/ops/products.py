"""The matrix product."""

from typing import Any

from .. import dtypes, sizes
from ..dtypes import DType
from ..graph import Node, Reference
from ..schema import Number, Operand, Operands, Positive, optional
from .constraints import may_be_equal, require, same_dtype

CHAIN_BYTES = 64  # a chain starts at a whole vector of any CPU


class Bilinear(Node):
    """An operation that sums products of its first two operands. A kernel's loops are its own."""

    partial = False  # the result has an axis in front, whose parts add up to the whole

    @property
    def accumulator(self) -> DType:
        dtype = self.inputs[0].dtype
        return dtypes.I32 if dtype is dtypes.I8 else dtype.computed_in

    @property
    def matrix(self) -> sizes.Shape:
        """The shape in which an epilogue sees the result: the last two are rows and columns."""
        return self.output.shape

    @property
    def flops(self) -> sizes.Size:
        raise NotImplementedError

    def verify_parts(self) -> None:
        if self.partial:
            parts = self.output.shape[0]
            require(isinstance(parts, int) and parts > 0, "needs a static number of parts")

    def in_parts(self, r: Reference, total: Any) -> Any:
        """Any division of the terms is valid: this one gives them all to the first part."""
        if not self.partial:
            return total
        others = r.size(self.output.shape[0]) - 1
        return r.torch.stack([total, *[r.torch.zeros_like(total)] * others])


class Contract(Bilinear, name="contract", role="root", cost=1):
    """`alpha * lhs @ rhs + beta * addend`, where all but the last two axes are a batch.

    `lhs` is M x K and `rhs` is K x N, where K is the *inner* axis. They hold floats or i8. Sums are
    formed in f32, f64 or i32, and rounded once to the result's type. The addend may be broadcast.

    `plan-products` fixes the order of the additions, and with it every bit of the result, whatever
    the schedule. Each *chain* of terms is summed from zero, and then added to the chains before it.
    """

    lhs = Operand()
    rhs = Operand()
    addend = Operands(most=1)
    alpha: Number = optional("the factor of the product", default=1)
    beta: Number = optional("the factor of the addend", default=1)
    chain: Positive | None = optional("the terms in a chain; only a planned product has it")
    dot: bool = optional("each lane of a vector sums every nth term of a chain")
    partial: bool = optional("the result has an axis in front, for parts of the inner axis")
    reason: str = optional("why it is no part of `melt.attention`, though a softmax follows")

    @property
    def batch(self) -> sizes.Shape:
        return self.lhs.shape[:-2]

    @property
    def extents(self) -> tuple[sizes.Size, sizes.Size, sizes.Size]:
        """M, K and N."""
        return self.lhs.shape[-2], self.lhs.shape[-1], self.rhs.shape[-1]

    @property
    def flops(self) -> sizes.Size:
        return 2 * self.lhs.numel * self.rhs.shape[-1]

    def verify(self) -> None:
        lhs, rhs, result = self.lhs, self.rhs, self.output
        require(lhs.rank == rhs.rank >= 2, "needs two operands of one rank, at least 2")
        same_dtype(lhs, rhs)
        require(lhs.dtype.is_float or lhs.dtype is dtypes.I8, f"is not defined on {lhs.dtype}")
        agree = self.batch == rhs.shape[:-2] and may_be_equal(lhs.shape[-1], rhs.shape[-2])
        require(agree, f"cannot multiply {lhs} by {rhs}")
        shape = (*lhs.shape[:-1], rhs.shape[-1])
        is_shaped = (result.shape[1:] if self.partial else result.shape) == shape
        is_row_major = result.strides == sizes.row_major(result.shape)
        require(is_shaped and is_row_major, f"needs a row-major result of shape {list(shape)}")
        self.verify_parts()
        is_narrowed = result.dtype is lhs.dtype and lhs.dtype.is_float and self.chain is None
        require(is_narrowed or result.dtype is self.accumulator, f"sums in {self.accumulator}")
        for x in self.addend:
            same_dtype(x, result)
            pairs = zip(reversed(x.shape), reversed(shape), strict=False)
            fits = x.rank <= len(shape) and all(own in (1, n) for own, n in pairs)
            require(fits, f"cannot broadcast its addend to {list(shape)}")
        if self.chain is None:
            require(not (self.dot or self.partial), "needs a 'chain' beside 'dot' or 'partial'")
        else:
            require(not self.addend and self.alpha == 1, "has a 'chain', and so must be bare")
            step = CHAIN_BYTES // lhs.dtype.bytes
            require(self.chain % step == 0, f"needs a 'chain' that is a multiple of {step}")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        lhs, rhs, *addend = (x.double() for x in operands)
        total = self.alpha * (lhs @ rhs)
        if addend:
            total = total + self.beta * addend[0]
        if not self.output.dtype.is_float:
            total = total.long()
        return self.in_parts(r, total.to(r.dtype(self.output)))
