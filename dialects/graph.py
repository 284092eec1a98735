"""The light view of a `melt` function that analyses and passes work on.

A pass reads a function into a `Graph` and writes a new one back (see `serialize`), so it never
holds a handle to an operation that might be erased.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_mlir import ir

from . import sizes, table
from .dtypes import OBJECT, DType
from .sizes import Expr, Shape, Size

_EFFECTS = frozenset(["store", "draw", "free", "collective", "start", "wait", "assume"])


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
    """

    __slots__ = ("dtype", "expr", "node", "shape", "strides")

    def __init__(
        self, shape: Shape, dtype: DType, strides: Shape | None = None, expr: Size | None = None
    ) -> None:
        self.shape, self.dtype, self.expr = shape, dtype, expr
        self.strides = sizes.row_major(shape) if strides is None else strides
        self.node: Node | None = None  # None for an argument

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def op(self) -> str:
        return self.node.op if self.node else "argument"

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not OBJECT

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

    def under(self, op: str) -> "Value":
        """The first operand of the `op` that gives it, or else itself."""
        return self.node.inputs[0] if self.node and self.node.op == op else self

    def like(self, strides: Shape | None = None) -> "Value":
        """A new value of the same type, or of that type with other strides."""
        strides = self.strides if strides is None else strides
        return Value(self.shape, self.dtype, strides, self.expr)


class Node:
    """One operation, named without the `melt.` prefix, with its attributes as Python data."""

    __slots__ = ("attrs", "body", "inputs", "loc", "op", "outputs")

    def __init__(
        self,
        op: str,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        attrs: dict[str, Any],
        loc: ir.Location | None = None,
        body: "Graph | None" = None,
    ) -> None:
        self.op, self.attrs, self.loc, self.body = op, attrs, loc, body
        self.inputs, self.outputs = list(inputs), list(outputs)
        for output in self.outputs:
            output.node = self

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.op}{self.inputs} {self.attrs}"

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def role(self) -> str:
        return table.OPERATIONS[self.op].role

    @property
    def cost(self) -> int:
        """Vector instructions for each element computed."""
        if self.op == "elementwise":
            return table.FUNCTIONS[self.attrs["fn"]].cost
        if self.op == "reduce":
            return table.REDUCTIONS[self.attrs["kind"]].cost
        return table.OPERATIONS[self.op].cost

    @property
    def has_effects(self) -> bool:
        """Whether it must run once, in its order, even if nothing uses its results."""
        return self.op in _EFFECTS or "effects" in self.attrs

    @property
    def may_fail(self) -> bool:
        """Whether eager might raise here, so that it must run even if nothing uses its results."""
        return "may_fail" in self.attrs

    @property
    def destinations(self) -> list[Value]:
        """The operands that its results are written into, once memory is planned."""
        if self.op == "call":
            out = self.attrs.get("kwargs", {}).get("out")
            return (
                [self.inputs[out.value]] if out and table.is_library(self.attrs["target"]) else []
            )
        unplanned = {
            "fusion": len(self.body.inputs) if self.body else 0,
            "launch": 0,
            "draw": 0,
            "wait": 1,
            "bucket": len(self.attrs.get("offsets", ())),
        }
        is_planned = len(self.inputs) > unplanned.get(self.op, len(self.inputs))
        return self.inputs[len(self.inputs) - len(self.outputs) :] if is_planned else []

    @property
    def holders(self) -> list[Value]:
        """The operands in whose memory its results lie, if they have none of their own."""
        return self.inputs if self.op in ("alias", "empty") else self.destinations

    @property
    def symbols(self) -> frozenset[str]:
        """The size symbols in its types and attributes."""
        found = [size for value in self.outputs for size in value.type_sizes]
        found += _sizes_in(self.attrs.values())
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


def _sizes_in(items: Iterable[Any]) -> Iterator[Size]:
    for item in leaves(items):
        if isinstance(item, Expr):
            yield item
        elif isinstance(item, Tagged) and item.tag == "size":
            yield sizes.parse(item.value)


@dataclass
class Graph:
    """A function, or the body of a fusion: nodes in an order in which they can run.

    `attrs` holds the function's `melt.*` attributes, without the prefix:

    target, vector_bits   see `Target`
    hints                 the value of each size symbol when the graph was traced
    forward_inputs        in a joint graph, how many arguments are not tangents
    forward_outputs       in a joint graph, how many results are not gradients
    forward_overwrites    the arguments that the caller will overwrite between forward and backward
    forward_exposed_arguments, forward_exposed_results
                          those that eager does not save, so that the caller may change them
    forward_replays       the caller may want to run the forward again, for a second derivative
    forward_weights       the arguments that outlive the step in any case
    branch                it is one side of a `torch.cond`
    deterministic         no threads may race for an element, and `empty` fills as eager's then does
    peak_limit            the most bytes that the step may need, if it has collectives and a budget
    """

    name: str = ""
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    result_attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    loc: ir.Location | None = None

    def estimate(self, size: Size) -> int:
        return sizes.estimate(size, self.attrs.get("hints", {}))

    def bytes(self, value: Value) -> int:
        return self.estimate(value.numel) * value.dtype.bytes

    @property
    def saved(self) -> list[Value]:
        """The last results of a forward, which are for its backward."""
        return self.outputs[len(self.outputs) - self.attrs.get("saved", 0) :]

    def users(self) -> dict[Value, list[Node]]:
        """The distinct nodes that use each value, in order."""
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
            for value in node.outputs:
                found[value] = []
        return found

    def waits(self) -> dict[Node, Node]:
        """The wait of each start."""
        pairs = ((node.inputs[0].node, node) for node in self.nodes if node.op == "wait")
        return {start: wait for start, wait in pairs if start}

    def size_sources(self) -> dict[Node, list[Value]]:
        """For nodes with data-dependent sizes, the results of the calls that reveal them.

        A symbol is bound by the first argument, or else result of a call, that has it as a size.
        """
        given = self.inputs[: self.attrs.get("forward_inputs")]  # tangents arrive too late
        known = {sizes.as_symbol(size) for value in given for size in value.type_sizes}
        revealed: dict[str, Value] = {}
        found = {}
        for node in self.nodes:
            if revealed and (names := sorted(node.symbols & revealed.keys())):
                found[node] = [revealed[name] for name in names]
            for value in node.outputs if node.op == "call" else ():
                for size in value.type_sizes:
                    if (name := sizes.as_symbol(size)) and name not in known:
                        revealed.setdefault(name, value)
        return found

    def needed(self, values: Iterable[Value], nodes: Iterable[Node] = ()) -> set[Node]:
        """`nodes`, and whatever must run to give them their operands and to compute `values`."""
        live = {*nodes, *(value.node for value in values if value.node)}
        hidden = self.size_sources()
        for node in reversed(self.nodes):
            if node in live:
                live.update(v.node for v in (*node.inputs, *hidden.get(node, ())) if v.node)
        return live

    def prune(self) -> None:
        """Drop the nodes that no result, effect or possible error needs."""
        kept = (node for node in self.nodes if node.has_effects or node.may_fail)
        live = self.needed(self.outputs, kept)
        self.nodes = [node for node in self.nodes if node in live]
