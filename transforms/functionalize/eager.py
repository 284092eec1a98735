"""The tensors of the program as eager runs it: *roots*, which own memory, and views of them."""

from dataclasses import dataclass, field

from ...dialects.torch_ir import Op, Var


@dataclass(eq=False)
class Eager:
    """A tensor of the eager program. A view is result `position` of `op` applied to `parent`."""

    var: Var
    value: Var  # its elements, as of `version` of its root
    parent: "Eager | None" = None
    op: Op | None = None
    position: int = 0
    version: int = 0
    is_plain: bool = True  # its elements are the root's, not negated or read as another type
    is_lazy: bool = False  # it is negated or conjugated as it is read
    root: "Eager" = field(init=False)

    def __post_init__(self) -> None:
        self.root = self.parent.root if self.parent else self
