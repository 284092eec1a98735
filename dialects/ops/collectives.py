"""Operations that communicate with the other ranks of a process group."""

import itertools
from typing import Annotated

from .. import schema, sizes, table
from ..diagnostics import Diagnostic
from ..graph import Graph, Node, Value
from ..schema import Count, Operand, Operands, Positions, Positive, optional, required
from ..sizes import Shape
from .constraints import distinct_below, may_be_equal, require, same_dtype
from .memory import Alias, Store

# Passes keep sets of these as the bits of an integer.
MAX_COLLECTIVES = 1 << 20
MAX_TANGENTS = 1 << 20

_ReduceOp = Annotated[str, schema.one_of(table.REDUCE_OPS)]


class Communication(Node):
    """What a collective and its start both say. `table.COLLECTIVES` lists what each kind needs."""

    kind: Annotated[str, schema.one_of(table.COLLECTIVES)] = required("which collective")
    group: str = required("the name of the process group")
    reduction: _ReduceOp | None = optional("how it reduces", key="op")
    ranks: Positive | None = optional("the group's size; shares lie along the first axis")
    root: Count | None = optional("the rank in the group that broadcasts")
    sends: Shape | None = optional("how many rows go to each rank")
    receives: Shape | None = optional("how many rows come from each rank")
    only_for: Positions | None = optional(
        "in a backward: if all these tangents are missing, nothing is sent or received"
    )

    @property
    def collective(self) -> table.Collective:
        return table.COLLECTIVES[self.kind]

    def verify(self) -> None:
        for name in self.collective.attributes:
            require(name in self.attrs, f"needs the attribute '{name}'")
        distinct_below(self.only_for or (), MAX_TANGENTS, "only_for")
        for x in (*self.inputs, *self.outputs):
            require(_is_row_major(x), "needs its tensors in row-major memory")


class Collective(Communication, name="collective", role="host", has_effects=True):
    """The result of communicating with a process group, in row-major memory.

    It runs exactly once, even if this rank ignores its result.
    """

    input = Operand()
    number: Annotated[int, schema.integer(0, MAX_COLLECTIVES - 1)] = required("alike on all ranks")
    needs: Positions = required("the numbers of those that it depends on")

    def verify(self) -> None:
        super().verify()
        same_dtype(self.input, self.output)
        sent, received = self.input.numel, self.output.numel
        if self.kind == "all_gather":
            sent *= self.ranks or 1
        elif self.kind == "reduce_scatter":
            received *= self.ranks or 1
        is_right = may_be_equal(sent, received) or not self.collective.is_even
        require(is_right, f"cannot make {self.output} of {self.input} by {self.kind!r}")
        distinct_below(self.needs, self.number, "needs")


class Start(Communication, name="start", role="host", has_effects=True, takes_objects=True):
    """Begins a collective on a tensor in row-major memory, and gives a token for its wait.

    Once memory is planned, the last operand is where the result is written. A kind that works in
    place has only that one.
    """

    input = Operand()
    destination = Operands(most=1)
    bucket: Positive = optional("how many collectives share the message", 1)
    direct: bool = optional("it may send other messages than eager would")

    def verify(self) -> None:
        is_typed = all(x.is_tensor for x in self.inputs) and not self.output.is_tensor
        require(is_typed, "takes tensors and gives a token")
        super().verify()


class Wait(Node, name="wait", role="host", has_effects=True, takes_objects=True):
    """The result of the start whose token it takes. Each start has exactly one wait.

    Once memory is planned it also takes the start's operands, which keeps them alive. Between the
    two, nothing may overwrite those, or read the one that is being written.
    """

    token = Operand()
    held = Operands()

    @property
    def start(self) -> Start:
        start = self.token.made_by(Start)
        assert start is not None
        return start

    @property
    def destinations(self) -> list[Value]:
        return self.held[-1:]

    def verify(self) -> None:
        require(not self.token.is_tensor, "takes a token first")
        require(all(x.is_tensor for x in (*self.held, self.output)), "works on tensors only")
        require(all(x.shape == self.output.shape for x in self.destinations), "changes its shape")


class Bucket(Node, name="bucket", role="host"):
    """Matrices side by side in one piece of memory, so that they can be sent as one message.

    All have the result's strides. Planning has them computed in their places, and adds that memory
    as a last operand.
    """

    matrices = Operands()
    offsets: Shape = required("the column at which each matrix starts")

    @property
    def destinations(self) -> list[Value]:
        return self.inputs[len(self.offsets) :]

    def verify(self) -> None:
        whole, pieces = self.output, self.inputs[: len(self.offsets)]
        require(len(self.inputs) - len(self.offsets) in (0, 1), "needs an offset for each piece")
        same_dtype(*self.inputs, whole)
        require(all(x.rank == 2 for x in (*pieces, whole)), "takes matrices")
        ends = tuple(itertools.accumulate((x.shape[1] for x in pieces), initial=0))
        is_tiled = (*self.offsets, whole.shape[1]) == ends and whole.strides == (ends[-1], 1)
        is_alike = all((x.shape[0], x.strides) == (whole.shape[0], whole.strides) for x in pieces)
        require(is_tiled and is_alike, "needs pieces that fill its memory, side by side")


class Assume(Node, name="assume", role="host", results=0, has_effects=True):
    """States what the function's buckets were chosen for. A call that breaks it raises."""

    sizes: Shape = required("none of these may be negative")


def waits(graph: Graph) -> dict[Node, Wait]:
    """The wait of each start."""
    return {wait.token.node: wait for wait in graph.all(Wait) if wait.token.node}


def verify_pending(graph: Graph) -> None:
    """Each start has one wait. Until then nothing writes its memory, or reads what it writes."""
    pending: dict[Value, Node] = {}  # the starts, by their tokens
    wait_of, buffers = waits(graph), graph.buffers()

    def under(values: list[Value]) -> set[Value]:
        return {buffers[value] for value in values}

    for node in graph.nodes:
        if isinstance(node, Wait):
            start = pending.pop(node.inputs[0], None)
            if start is None:
                raise Diagnostic("'melt.wait' needs the token of a pending start", node.loc)
            if node.inputs[1:] not in ([], start.inputs):
                raise Diagnostic("'melt.wait' must hold the operands of its start", node.loc)
        elif not isinstance(node, Alias):
            for start in pending.values():
                if under(_written(start, wait_of)) & under(node.inputs):
                    message = "uses the result of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
                if under(start.inputs) & under(_written(node, wait_of)):
                    message = "overwrites the operand of a collective before its wait"
                    raise Diagnostic(f"'melt.{node.op}' {message}", node.loc)
        if isinstance(node, Start):
            pending[node.output] = node
    for start in pending.values():
        raise Diagnostic("'melt.start' has no wait", start.loc)


def _written(node: Node, wait_of: dict[Node, Wait]) -> list[Value]:
    if isinstance(node, Store):
        return node.inputs[:1]
    return wait_of.get(node, node).destinations


def _is_row_major(value: Value) -> bool:
    triples = zip(value.shape, value.strides, sizes.row_major(value.shape), strict=True)
    return 0 in value.shape or all(size == 1 or a == b for size, a, b in triples)
