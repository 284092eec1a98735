"""What the operations share that a kernel runs as a loop nest of their own."""

from ..graph import Node, Value
from ..schema import Positions, optional
from .constraints import distinct_below, require


class HasLoopOrder(Node):
    order: Positions | None = optional(
        "how its loops nest the axes that it iterates over, slowest first"
    )

    @property
    def iterated(self) -> Value:
        """The operand whose elements it visits."""
        return self.inputs[0]

    def verify(self) -> None:
        if self.order is not None:
            distinct_below(self.order, self.iterated.rank, "order")
            require(len(self.order) == self.iterated.rank, "needs every axis in its 'order'")
