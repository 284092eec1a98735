"""Operations that put tensors in memory, name that memory, overwrite it and free it."""

from typing import Any

from ..graph import Node, Reference, Value
from ..schema import Operand, Operands, Positions, optional, required
from ..sizes import Size
from .constraints import distinct_below, require, same_dtype, same_shape


class HasLoopOrder(Node):
    """An operation that a kernel runs as a loop nest of its own."""

    order: Positions | None = optional("how its loops nest the axes that it visits, slowest first")

    @property
    def iterated(self) -> Value:
        """The operand whose elements it visits."""
        return self.inputs[0]

    def verify(self) -> None:
        if self.order is not None:
            distinct_below(self.order, self.iterated.rank, "order")
            require(len(self.order) == self.iterated.rank, "needs every axis in its 'order'")


class Place(HasLoopOrder, name="place", role="memory"):
    """Its operand, in memory with the strides of the result's type.

    It copies only if it must, or if it has an `order`.
    """

    input = Operand()
    owner: int | None = optional("the result shares storage with no argument and no other owner's")

    def verify(self) -> None:
        super().verify()
        same_shape(self.input, self.output)
        same_dtype(self.input, self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return operands[0]


class Alias(Node, name="alias", role="memory"):
    """The operand's memory, seen with the result's sizes and strides."""

    input = Operand()
    offset: Size = required("how many elements after the operand's first it starts")

    @property
    def holders(self) -> list[Value]:
        return self.inputs

    def verify(self) -> None:
        same_dtype(self.input, self.output)


class Global(Node, name="global", role="memory"):
    """A constant tensor that the runtime holds."""

    key: str = required("the name that the runtime knows it by")


class Store(Node, name="store", role="host", results=0, has_effects=True):
    """Overwrites an argument. Later operations that take the argument get its old value."""

    argument = Operand()
    value = Operand()

    def verify(self) -> None:
        same_shape(self.argument, self.value)
        same_dtype(self.argument, self.value)


class Empty(Node, name="empty", role="host", is_unique=True):
    """Memory for a result: new, or that of the operand, which nothing reads any more."""

    reused = Operands(most=1)
    offset: Size | None = optional("the operand is an arena, and it starts so many bytes into that")

    @property
    def holders(self) -> list[Value]:
        return self.inputs

    def verify(self) -> None:
        require(self.offset is None or self.reused, "needs an arena beside its 'offset'")


class Free(Node, name="free", role="host", results=0, has_effects=True, takes_objects=True):
    """Drops the program's reference to its operands."""

    values = Operands()
