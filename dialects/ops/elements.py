"""Operations that compute each element from nothing, or from the same element of their operands."""

from typing import Annotated, Any

from .. import dtypes, table
from ..graph import Node, Reference, Value
from ..schema import Number, Operand, Operands, one_of, required, type_of
from ..sizes import Size
from .constraints import fits, known_indices, require, same_dtype, same_shape


class Constant(Node, name="constant", role="compute"):
    """A tensor whose elements are all the same."""

    value: Number = required("each element, before it is rounded to the type")

    def verify(self) -> None:
        fits(self.value, self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return r.scalar(self.value, self.output).expand(r.shape(self.output.shape))


class Iota(Node, name="iota", role="compute", cost=2):
    """Integers that are computed from each element's own index."""

    expr: Size = required("each element, in terms of d0, d1, ...")

    def verify(self) -> None:
        require(self.output.dtype.is_integer, "needs an integer result")
        known_indices([self.expr], self.output.rank)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        numbers = r.index(self.expr, self.output.shape)
        return numbers.to(r.dtype(self.output)).expand(r.shape(self.output.shape))


class Elementwise(Node, name="elementwise", role="compute", is_pointwise=True):
    """Applies a function to operands that have the result's shape. Its cost is the function's."""

    arguments = Operands()
    fn: Annotated[str, one_of(table.FUNCTIONS, "an elementwise function")] = required("which one")

    @property
    def function(self) -> table.Function:
        return table.FUNCTIONS[self.fn]

    @property
    def cost(self) -> int:
        return self.function.cost

    @property
    def can_fail(self) -> bool:
        if self.output.dtype.kind not in self.function.raises_on:
            return False
        known = self.inputs[-1].made_by(Constant)
        if known is None:
            return True
        return not 0 <= known.value <= 1 if self.fn == "probability" else known.value == 0

    def verify(self) -> None:
        name, function = self.fn, self.function
        require(len(self.inputs) == function.arity, f"{name!r} takes {function.arity} operands")
        same_shape(*self.inputs, self.output)
        flags: list[Value] = []
        data = [*self.inputs, self.output]
        if function.predicate:
            flags.append(data.pop())
        elif name == "where":
            flags.append(data.pop(0))
        same_dtype(*data)
        require(all(x.dtype is dtypes.BOOL for x in flags), f"{name!r} needs an i1 condition")
        require(data[0].dtype.kind in function.kinds, f"{name!r} is not defined on {data[0].dtype}")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return r.apply(self.fn, *operands)


class Cast(Node, name="cast", role="compute", cost=2, is_pointwise=True):
    """Converts each element as torch does. A narrower float always rounds."""

    input = Operand()

    def verify(self) -> None:
        same_shape(self.input, self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return operands[0].to(r.dtype(self.output))


class Bitcast(Node, name="bitcast", role="compute", is_pointwise=True):
    """Reads the bits of each element as another type of the same width."""

    input = Operand()

    def verify(self) -> None:
        same_shape(self.input, self.output)
        require(self.input.dtype.bits == self.output.dtype.bits, "cannot change the width")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return operands[0].view(r.dtype(self.output))


class Philox(Node, name="philox", role="compute", cost=24):
    """The word that eager's CUDA kernel draws for an element, as ui32.

    There, each of T threads has a stream of Philox words. They take V neighbouring elements in
    turn, and S words for those. `state` holds the seed, the blocks of 4 words that are used up, T,
    V and S. So position p has word `p // V // T * S + p % V` of thread `p // V % T`.
    """

    state = Operand()
    position: Size = required("that of each element in eager's order, in terms of d0, d1, ...")

    def verify(self) -> None:
        is_state = self.state.shape == (5,) and self.state.dtype is dtypes.I64
        require(is_state and self.output.dtype is dtypes.U32, "takes tensor<5xi64>, and gives ui32")
        known_indices([self.position], self.output.rank)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        shape = self.output.shape
        return r.philox(operands[0].tolist(), r.index(self.position, shape).expand(r.shape(shape)))


class Random(Node, name="random", role="compute", cost=24):
    """Uniform in [0, 1): Philox of the seed, the stream and the element's row-major position."""

    seed = Operand()
    stream: Annotated[Size, type_of(int)] = required("tells apart the operations that share a seed")

    def verify(self) -> None:
        require(self.seed.shape == () and self.seed.dtype is dtypes.I64, "needs a tensor<i64> seed")
        require(self.output.dtype in (dtypes.F32, dtypes.F64), "gives f32 or f64")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        shape, dtype = r.shape(self.output.shape), r.dtype(self.output)
        return r.random(int(operands[0]), r.size(self.stream), shape, dtype)
