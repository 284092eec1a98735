"""Operations that make an element of many, and the inverse of the one that packs bits."""

from typing import Annotated, Any

from .. import dtypes, sizes, table
from ..graph import Node, Reference, Value
from ..schema import Operand, Positions, one_of, optional, required
from .constraints import distinct_below, require, same_dtype, same_shape
from .memory import HasLoopOrder


class Reduce(HasLoopOrder, name="reduce", role="root", results=None):
    """Reduces some axes to size 1. Its cost and its results are those of its kind.

    A *partial* reduction has one more axis in its results, in front. Each element of the operand
    goes into one position along that axis; which one is for the kernel to choose.

    The order in which floats are added, and so the last bits, may depend on what else the kernel
    does. For a *fixed* reduction it depends only on the operand's shape, the axes and the `order`.
    """

    input = Operand()
    kind: Annotated[str, one_of(table.REDUCTIONS, "a kind of reduction")] = required("which one")
    axes: Positions = required("the axes that are reduced")
    partial: bool = optional("a second reduction is to finish it")
    fixed: bool = optional("any kernel gives the same bits, as recomputing it requires")

    @property
    def rounds(self) -> bool:
        """Whether its bits depend on the order in which it takes the elements."""
        return self.output.dtype.is_float and self.kind not in ("max", "min")

    @property
    def cost(self) -> int:
        return table.REDUCTIONS[self.kind].cost

    def verify(self) -> None:
        super().verify()
        kind, dtype, reduction = self.kind, self.input.dtype, table.REDUCTIONS[self.kind]
        require(len(self.outputs) == len(reduction.results), f"{kind!r} gives {reduction.results}")
        require(dtype.kind in reduction.kinds, f"{kind!r} is not defined on {dtype}")
        is_wide = dtype.computed_in is dtype or kind in ("max", "min")
        require(is_wide, f"{kind!r} accumulates in f32 or f64: cast first")
        distinct_below(self.axes, self.input.rank, "axes")
        same_dtype(self.input, *self.outputs)
        same_shape(*self.outputs)
        kept = tuple(1 if axis in self.axes else n for axis, n in enumerate(self.input.shape))
        shape = self.output.shape[1:] if self.partial else self.output.shape
        require(shape == kept, f"needs results of shape {list(kept)}")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        (x,) = operands
        whole = r.reduce(self.kind, x, self.axes)
        if not self.partial:
            return whole
        # Any division of the elements is valid: this one gives them all to the first position.
        nothing = r.reduce(self.kind, x[None][:0], (0, *(axis + 1 for axis in self.axes)))
        others = r.size(self.output.shape[0]) - 1
        return [r.torch.cat([a[None], *[b] * others]) for a, b in zip(whole, nothing, strict=True)]


class Scan(HasLoopOrder, name="scan", role="root", cost=4, recomputable=False):
    """Each element with all those before it along an axis, summed or multiplied. Only a CPU has it.

    As in eager, the running total of f32 is kept in f64, and floats are multiplied in order.
    """

    input = Operand()
    kind: Annotated[str, one_of(("sum", "prod"))] = required("which one")
    axis: int = required("the axis along which it runs")
    reverse: bool = optional("it starts from the end")

    @property
    def axes(self) -> tuple[int]:
        return (self.axis,)

    def verify(self) -> None:
        super().verify()
        dtype = self.input.dtype
        require(0 <= self.axis < self.input.rank, "needs a valid axis")
        is_wide = dtype.computed_in is dtype and dtype is not dtypes.BOOL
        require(is_wide, f"does not accumulate in {dtype}: cast first")
        same_dtype(self.input, self.output)
        same_shape(self.input, self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        (x,), flipped = operands, [self.axis] if self.reverse else []
        scan = r.torch.cumsum if self.kind == "sum" else r.torch.cumprod
        return scan(x.flip(flipped), self.axis, dtype=x.dtype).flip(flipped)


class PackBits(HasLoopOrder, name="pack_bits", role="root", cost=1):
    """A vector of i1 as bytes: bit k of byte j is element 8*j + k."""

    input = Operand()

    def verify(self) -> None:
        super().verify()
        _verify_bits(self.input, self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        (x,) = operands
        rows = r.torch.nn.functional.pad(x, (0, -len(x) % 8)).view(-1, 8)
        return (rows.long() << r.torch.arange(8)).sum(1).byte()


class UnpackBits(Node, name="unpack_bits", role="compute"):
    """The inverse of `pack_bits`."""

    input = Operand()

    def verify(self) -> None:
        _verify_bits(self.output, self.input)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        bits = operands[0][:, None].long() >> r.torch.arange(8) & 1
        return bits.flatten()[: r.size(self.output.numel)].bool()


def _verify_bits(mask: Value, packed: Value) -> None:
    require(mask.rank == 1 and mask.dtype is dtypes.BOOL, "needs a vector of i1")
    wanted = (sizes.ceildiv(mask.shape[0], 8),), dtypes.U8, (1,)
    require((packed.shape, packed.dtype, packed.strides) == wanted, "needs a ui8 for every 8 bits")
