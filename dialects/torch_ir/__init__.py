"""The light view of a function in the `torch` dialect.

An operation is a `torch.operator` with one operand for each argument of its schema. Its
attributes say what passes would otherwise have to ask torch. One is read into the `Var`s:

    layouts = [{sizes = ["s0", 8], strides = [1, "s0"], offset = 2, device = "cpu"}]
                       for each result, what its type leaves out; `melt.layout` on an argument

An offset counts from the first element of the tensor that owns the memory.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from torch_mlir import ir

from .. import sizes
from ..diagnostics import Diagnostic
from ..dtypes import BY_NAME, OBJECT, DType
from ..function_attributes import FunctionAttributes
from ..graph import Value
from ..schema import Declared, Effects, Phase, Positions, Recompute, Sources, one_of, optional
from ..sizes import Shape, Size

CONSTANT = "remelt.constant"  # the tensor that the runtime knows by the name in its operand
ALIAS = "remelt.alias"  # a result of the function that shares its operand's memory
COLLECTIVE = "remelt.collective"  # with the attributes of `melt.collective`
RECOMPUTE = "remelt.recompute"  # here eager's backward repeats the collectives that give these
WRITE_BACK = "aten.copy_.default"
LITERAL = "remelt.literal"  # an argument for which the dialect has no constant


class Unsupported(Diagnostic, NotImplementedError):
    """A valid program that we cannot compile, so that the whole graph has to run as it is."""


@dataclass(eq=False)
class Var:
    """A tensor as eager lays it out, or a Python object of some `kind`: int, float, bool, any.

    `device` is empty for a strided tensor on the device that the graph runs on.
    """

    shape: Shape = ()
    dtype: DType = OBJECT
    strides: Shape = ()
    offset: Size = 0
    device: str = ""
    kind: str = ""
    expr: Size | None = None

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not OBJECT

    @property
    def is_generated(self) -> bool:
        return self.dtype.is_generated and not self.device

    @property
    def order(self) -> list[int] | None:
        """Its axes, slowest first, if it has neither gaps nor overlaps."""
        left = [axis for axis, size in enumerate(self.shape) if size != 1]
        found: list[int] = []
        step: Size = 1
        while left and 0 not in self.shape:
            axis = next((axis for axis in left if self.strides[axis] == step), None)
            if axis is None:
                return None
            left.remove(axis)
            found.insert(0, axis)
            step *= self.shape[axis]
        return [axis for axis in range(len(self.shape)) if axis not in found] + found

    @property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements are known to share memory."""
        axes = [(step, n) for n, step in zip(self.shape, self.strides, strict=True) if n != 1]
        if 0 in self.shape or any(step == 0 for step, _ in axes):
            return 0 not in self.shape
        return any(
            (steps := sizes.exact_div(outer, inner)) is not None and sizes.is_below(steps, n)
            for (inner, n), (outer, _) in itertools.permutations(axes, 2)
        )

    @property
    def bytes(self) -> tuple[Size, Size]:
        """Where it starts and ends in the memory that it shares."""
        end = self.offset + self.to_value().span
        return self.offset * self.dtype.bytes, end * self.dtype.bytes

    def to_value(self) -> Value:
        device = "" if self.device.startswith(("lazy", "torch.")) else self.device  # no places
        return Value(self.shape, self.dtype, self.strides, self.expr, device)


class OperatorAttributes(Declared):
    keywords: tuple[str, ...] = optional("the names of the last operands, which are keyword-only")
    aliases: Sources | None = optional("for each result, the operand that it is a view of, or -1")
    writes: Positions = optional("the operands, tensors or lists of them, that it overwrites")
    updates: Positions = optional(
        "it overwrites copies of these operands, which follow its results"
    )
    pure: str | None = optional("the same operator without the writes")
    pure_type: Annotated[str, one_of(BY_NAME, "an element type")] | None = optional(
        "what that gives, if not the type of the destination"
    )
    pointwise: bool = optional("eager raises if an operand overlaps a part of what it overwrites")
    reveals: bool = optional("a size of its results is known only once it has run")
    effects: Effects | None = optional("as on `melt.call`")
    phase: Phase | None = optional("as in `melt`")
    recompute: Recompute | None = optional("as in `melt`")
    only_for: Positions | None = optional("as on `melt.collective`")


@dataclass(eq=False)
class Op(OperatorAttributes):
    """An argument is a `Var`, a size, a literal or a tuple of those. A result may be None."""

    name: str
    args: tuple[Any, ...]
    results: list[Var | None]
    attrs: dict[str, Any] = field(default_factory=dict)
    loc: ir.Location | None = None

    @property
    def base_name(self) -> str:
        """`add` for aten.add.Tensor. Other namespaces than aten stay in the name."""
        return self.name.removeprefix("aten.").rpartition(".")[0]

    def clone(self, **changes: Any) -> "Op":
        """The same operation, but for these fields and attributes."""
        op = replace(self, attrs=dict(self.attrs))
        for name, data in changes.items():
            setattr(op, name, data)
        return op

    def related(
        self, name: str, args: Iterable[Any], results: Iterable[Var | None], *inherited: str
    ) -> "Op":
        """Another operation at its location, with its attributes of the `inherited` names."""
        attrs = {key: data for key, data in self.attrs.items() if key in inherited}
        return Op(name, tuple(args), list(results), attrs, self.loc)

    def operands_at(self, positions: Iterable[int]) -> list[Var]:
        """The tensors in the arguments at these positions."""
        return [var for i in positions for var in vars_in(self.args[i])]


@dataclass
class Function(FunctionAttributes):
    name: str
    inputs: list[Var] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    result_attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    loc: ir.Location | None = None


def vars_in(data: Any) -> Iterator[Var]:
    if isinstance(data, Var):
        yield data
    elif type(data) is tuple:
        for item in data:
            yield from vars_in(item)


def map_vars(data: Any, replace: Callable[[Var], Any]) -> Any:
    if type(data) is tuple:
        return tuple(map_vars(item, replace) for item in data)
    return replace(data) if isinstance(data, Var) else data
