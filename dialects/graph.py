"""The light view of a `melt` function that analyses and passes work on.

A pass reads a function into a `Graph` and writes a new one back (see `serialize`), so it never
holds a handle to an operation that might be erased.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar, dataclass_transform

from torch_mlir import ir

from . import schema, sizes
from .dtypes import OBJECT, DType
from .function_attributes import FunctionAttributes
from .schema import MayFail, Phase, Recompute, optional, required
from .sizes import Expr, Shape, Size

N = TypeVar("N", bound="Node")
Role = Literal["view", "compute", "root", "memory", "host"]

OPERATIONS: dict[str, type["Node"]] = {}  # by name; `ops` declares them


class Tagged(NamedTuple):
    """An argument of a call that is no plain literal.

    operand: the position of an operand      size: the text of a size expression
    dtype, layout, memory_format: a name in `torch`      complex: (real, imaginary)
    device: a device's name, or "target" for the one that the graph runs on
    function: the name of a function of the module that has `melt.branch`
    """

    tag: str
    value: Any


class Value:
    """An SSA value. `strides` is its layout if it is held in memory; views ignore it.

    A value of type OBJECT is no tensor. If it is an integer, `expr` may say which.
    `device` is empty for a tensor on the one that the function runs on.
    """

    __slots__ = ("device", "dtype", "expr", "node", "shape", "strides")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        strides: Shape | None = None,
        expr: Size | None = None,
        device: str = "",
    ) -> None:
        self.shape, self.dtype, self.expr, self.device = shape, dtype, expr, device
        self.strides = sizes.row_major(shape) if strides is None else strides
        self.node: Node | None = None  # None for an argument

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not OBJECT

    @property
    def is_generated(self) -> bool:
        """Whether kernels can read and write it. Any other is ATen's alone."""
        return self.dtype.is_generated and not self.device

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that its type in the IR says."""
        return self.shape, self.dtype, self.strides, self.expr, self.device

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def span(self) -> Size:
        """Elements from the first to the last in memory, if the tensor is not empty."""
        return 0 if 0 in self.shape else 1 + sizes.dot([n - 1 for n in self.shape], self.strides)

    @property
    def type_sizes(self) -> Shape:
        return (*self.shape, *self.strides) if self.expr is None else (self.expr,)

    def made_by(self, operation: type[N]) -> N | None:
        """The node that gives it, if that is such an operation."""
        return self.node if isinstance(self.node, operation) else None

    def under(self, operation: "type[Node]") -> "Value":
        """The first operand of the `operation` that gives it, or else itself."""
        return self.node.inputs[0] if isinstance(self.node, operation) else self

    def like(self, strides: Shape | None = None) -> "Value":
        """A new value of the same type, or of that type with other strides."""
        strides = self.strides if strides is None else strides
        return Value(self.shape, self.dtype, strides, self.expr, self.device)


@dataclass(frozen=True)
class Traits:
    """What holds for every node of an operation. Passes treat an operation by its role:

    view:    index arithmetic on its operand; never computed, never stored
    compute: gives each element from a few elements of its operands, inside any kernel
    root:    needs a loop nest of its own shape, which a kernel may share with others
    memory:  a tensor that exists in memory with the strides of its type
    host:    runs outside kernels
    """

    role: Role
    cost: int = 0  # vector instructions for each element, on a machine with fused multiply-add
    results: int | None = 1  # None for any number
    has_body: bool = False  # a block of operations, which ends in `melt.yield`
    is_pointwise: bool = False  # it computes an element from the same one of each operand
    recomputable: bool = True  # the backward may run it again; never so on the host
    has_effects: bool = False
    is_pure: bool = False  # upstream's passes may merge or drop it; always so off the host
    is_unique: bool = False  # two equal nodes are still not one
    takes_objects: bool = False  # its operands and results need not be tensors
    can_fail: bool = False
    reveals_sizes: bool = False  # its results may have sizes that nothing before it knows


class Reference(Protocol):
    """The interpreter that `Node.evaluate` is given. Its tensors are torch's, on the CPU."""

    torch: Any
    random: Callable[[int, int, tuple[int, ...], Any], Any]

    def philox(self, state: Sequence[int], positions: Any) -> Any: ...
    def size(self, size: Size) -> int: ...
    def shape(self, shape: Shape) -> tuple[int, ...]: ...
    def dtype(self, value: Value) -> Any: ...
    def scalar(self, number: float, like: Value) -> Any: ...
    def index(self, size: Size, shape: Shape, indices: Sequence[Any] = ()) -> Any: ...
    def apply(self, fn: str, *operands: Any) -> Any: ...
    def reduce(self, kind: str, x: Any, axes: Sequence[int]) -> list[Any]: ...


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(required,))
@dataclass(init=False, eq=False, repr=False)
class Node(schema.Declared):
    """One operation in a graph. Each kind of operation is a subclass, in `ops`:

        node = ops.Reduce([x], [total], kind="sum", axes=(1,))
        node.op == "reduce" and node.input is x and node.attrs == {"kind": "sum", "axes": (1,)}

    The methods here are the questions that passes ask, and a subclass overrides those that differ.
    """

    op: ClassVar[str]  # its name, without the prefix `melt.`
    traits: ClassVar[Traits]
    operands: ClassVar[tuple[schema.AnyOperand, ...]] = ()

    inputs: list[Value]
    outputs: list[Value]
    loc: ir.Location | None = None
    _: KW_ONLY
    body: "Graph | None" = None
    phase: Phase | None = optional("the half of a joint graph that it must run in")
    recompute: Recompute | None = optional("what an activation checkpoint asks of its results")
    may_fail: MayFail = optional(
        "eager might raise here, so it runs even if its results go unused, and keeps its place "
        "among the effects; `backward` if that is in the backward of a joint graph"
    )

    def __init_subclass__(cls, name: str = "", **traits: Any) -> None:
        super().__init_subclass__()
        if name:
            cls.op, cls.traits = name, Traits(**traits)
            OPERATIONS[name] = cls

    def __init__(
        self,
        inputs: list[Value],
        outputs: list[Value],
        loc: ir.Location | None = None,
        *,
        body: "Graph | None" = None,
        **attributes: Any,
    ) -> None:
        self.inputs, self.outputs, self.loc, self.body = list(inputs), list(outputs), loc, body
        self.attrs = {}
        for output in self.outputs:
            output.node = self
        for name, data in attributes.items():
            if not isinstance(getattr(type(self), name, None), schema.Attribute):
                raise TypeError(f"'melt.{self.op}' has no attribute '{name}'")
            setattr(self, name, data)

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}{self.inputs} {self.attrs}"

    @classmethod
    def of(cls, inputs: list[Value], outputs: list[Value], attrs: dict[str, Any]) -> Self:
        """A node whose attributes are data under their names in the IR."""
        node = cls(inputs, outputs)
        node.attrs = dict(attrs)
        return node

    def clone(self, inputs: list[Value], outputs: list[Value] | None = None) -> Self:
        """The same operation on other operands. Its results are new ones of the same types."""
        outputs = [value.like() for value in self.outputs] if outputs is None else outputs
        node = self.of(inputs, outputs, self.attrs)
        node.loc, node.body = self.loc, self.body
        return node

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def role(self) -> Role:
        return self.traits.role

    @property
    def cost(self) -> int:
        """Vector instructions for each element computed."""
        return self.traits.cost

    @property
    def is_recomputable(self) -> bool:
        """Whether a kernel of the backward can compute it again."""
        return self.traits.recomputable and (self.role != "host" or self.traits.is_pure)

    @property
    def has_effects(self) -> bool:
        """Whether it must run once, in its order, even if nothing uses its results."""
        return self.traits.has_effects

    @property
    def is_fence(self) -> bool:
        """Whether it may read or write any memory, and communicate."""
        return False

    @property
    def can_fail(self) -> bool:
        """Whether some values of its operands make it raise, so that `may_fail` applies to it."""
        return self.traits.can_fail

    @property
    def may_fail_in_backward(self) -> bool:
        return self.attrs.get("may_fail") == "backward"

    @property
    def destinations(self) -> list[Value]:
        """The operands that its results are written into, once memory is planned."""
        return []

    @property
    def holders(self) -> list[Value]:
        """The operands in whose memory its results lie, if they have none of their own."""
        return self.destinations

    def verify(self) -> None:
        """Raise ValueError for what is wrong besides the declared operands and attributes."""

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        """Its result, or a list of them, in plain torch. Kernels are checked against this."""
        raise NotImplementedError(f"'melt.{self.op}' does not run inside kernels")

    @property
    def symbols(self) -> frozenset[str]:
        """The size symbols in its types and attributes."""
        found = [size for value in self.outputs for size in value.type_sizes]
        for item in leaves(self.attrs.values()):
            if isinstance(item, Expr):
                found.append(item)
            elif isinstance(item, Tagged) and item.tag == "size":
                found.append(sizes.parse(item.value))
        names = frozenset(n for n in sizes.symbols(*found) if not is_index(n))
        return names.union(*(node.symbols for node in self.body.nodes)) if self.body else names


def is_index(name: str) -> bool:
    """Index maps name their result's axes d0, d1, ... and their index operands i0, i1, ..."""
    return name[0] in "di" and name[1:].isdigit()


def leaves(items: Iterable[Any]) -> Iterator[Any]:
    """What attributes hold, through their lists and dictionaries. A `Tagged` is a leaf."""
    for item in items:
        if isinstance(item, tuple | dict) and not isinstance(item, Tagged):
            yield from leaves(item.values() if isinstance(item, dict) else item)
        else:
            yield item


@dataclass
class Graph(FunctionAttributes):
    """A function, or the body of a fusion: nodes in an order in which they can run."""

    name: str = ""
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    result_attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    loc: ir.Location | None = None

    @property
    def results(self) -> list[Value]:
        """Its outputs, without those that a forward saves for its backward."""
        return self.outputs[: len(self.outputs) - self.saved_count]

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.hints)

    def with_hints(self, hints: dict[str, int]) -> "Graph":
        """The same nodes, with other values for some symbols."""
        return replace(self, attrs=self.attrs | {"hints": self.hints | hints}) if hints else self

    def bytes(self, value: Value) -> int:
        return self.estimate(value.numel) * value.dtype.bytes

    @property
    def saved(self) -> list[Value]:
        """The last results of a forward, which are for its backward."""
        return self.outputs[len(self.outputs) - self.saved_count :]

    def all(self, operation: type[N]) -> list[N]:
        """The nodes that are such an operation, in order."""
        return [node for node in self.nodes if isinstance(node, operation)]

    def users(self) -> dict[Value, list[Node]]:
        """The distinct nodes that use each value, in order."""
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
            for value in node.outputs:
                found[value] = []
        return found

    def buffers(self) -> dict[Value, Value]:
        """For each value, the argument or the result that brought its memory into the function."""
        found = {value: value for value in self.inputs}
        for node in self.nodes:
            for value, holder in itertools.zip_longest(node.outputs, node.holders):
                found[value] = found[holder] if holder else value
        return found

    def size_sources(self) -> dict[Node, list[Value]]:
        """For nodes with data-dependent sizes, the results of the calls that reveal them.

        A symbol is bound by the first argument, or else result of a call, that has it as a size.
        """
        given = self.inputs[: self.forward_inputs]  # tangents arrive too late
        known = {sizes.as_symbol(size) for value in given for size in value.type_sizes}
        revealed: dict[str, Value] = {}
        found = {}
        for node in self.nodes:
            if revealed and (names := sorted(node.symbols & revealed.keys())):
                found[node] = [revealed[name] for name in names]
            for value in node.outputs if node.traits.reveals_sizes else ():
                for size in value.type_sizes:
                    if (name := sizes.as_symbol(size)) and name not in known:
                        revealed.setdefault(name, value)
        return found

    def needed(self, values: Iterable[Value], nodes: Iterable[Node] = ()) -> set[Node]:
        """`nodes`, and whatever must run to give them their operands and to compute `values`."""
        return upstream([*nodes, *(value.node for value in values)], self.size_sources())

    def prune(self) -> None:
        """Drop the nodes that no result, effect or possible error needs."""
        kept = (node for node in self.nodes if node.has_effects or node.may_fail)
        live = self.needed(self.outputs, kept)
        self.nodes = [node for node in self.nodes if node in live]


def upstream(nodes: Iterable[Node | None], hidden: Mapping[Node, list[Value]]) -> set[Node]:
    """`nodes`, and all that give them operands, which include those that are `hidden` in sizes."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) and node not in found:
            found.add(node)
            pending += (value.node for value in (*node.inputs, *hidden.get(node, ())))
    return found
