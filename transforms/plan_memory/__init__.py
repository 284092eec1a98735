"""The `plan-memory` pass."""

from dataclasses import dataclass

from ...dialects import ops, table
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Node, Tagged, Value
from ...dialects.sizes import Size
from ...dialects.target import Target
from ..analysis import effects, layout
from ..analysis.layout import starts_at_base, under_aliases
from ..analysis.liveness import Lives, held, tied_operands
from ..base import GraphPass
from . import reordering

REUSE_BYTES = 1 << 16  # the allocator serves anything smaller from memory that is already warm
OWN_BYTES = 1 << 22  # a product this large gets its memory from the runtime, in large pages
BLOCK_COLUMNS = 1024


@dataclass(frozen=True)
class PlanMemory(GraphPass):
    """Give every kernel its destinations, and free each tensor after its last use.

    It needs fused IR, and runs early the kernels that free more than they allocate. In
    order of preference a result goes into the argument that it is stored
    to, over an operand that dies there, into a dead buffer of its size if holding that does not
    raise the peak, or into new memory. A `melt.store` that cannot be done in place becomes a copy.
    The pieces of a bucket go straight into it, and a collective overwrites an operand that is dead.

        %y = "melt.fusion"(%x)
    becomes
        %d = "melt.empty"()
        %y = "melt.fusion"(%x, %d)
    """

    name = "plan-memory"

    def transform(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            if node.role not in ("memory", "host") or node.op == "place":
                raise Diagnostic(
                    f"'melt.{node.op}' is outside a fusion: run 'fuse' first", node.loc
                )
        if any(_is_planned(node) for node in graph.nodes):
            return graph
        reordering.release_early(graph)
        reordering.write_in_place(graph)
        _Planner(graph).run()
        _insert_frees(graph)
        return graph


def _is_planned(node: Node) -> bool:
    return node.op == "free" or (node.op != "call" and bool(node.destinations))


class _Planner:
    def __init__(self, graph: Graph) -> None:
        lives = Lives(graph)
        self.graph, self.storages, self.updates = graph, lives.storages, lives.updates
        self.live, self.peak = lives.bytes, int(lives.bytes.max())
        self.waits = ops.waits(graph)
        self.nodes: list[Node] = []
        # The stores that are still to be done, by the base of their values.
        self.stores = {under_aliases(n.inputs[1]): n for n in graph.nodes if n.op == "store"}
        self.windows = _windows(graph)
        self.occupants: dict[Value, Value] = {}  # what each argument holds by now
        self.dead: dict[tuple[Size, str], list[Value]] = {}
        self.taken: set[Value] = set()
        self.slots: dict[Value, tuple[Node, Size]] = {}  # a bucket, and where in it
        self.buckets: dict[Node, Value] = {}  # their memory

    def run(self) -> None:
        self._find_slots()
        for step, node in enumerate(self.graph.nodes):
            operands = list(dict.fromkeys(map(under_aliases, held(node))))
            if node.op == "store":
                if under_aliases(node.inputs[1]) in self.stores:
                    self._copy(node.inputs[1], node.inputs[0], node)
                continue
            if node.op == "fusion":
                self._plan_fusion(node, step)
            elif node.op == "draw":
                node.inputs = [self._allocate(node.output, step, node)]
            elif node.op == "start":
                self._plan_start(node, step)
            elif node.op == "bucket":
                self._plan_bucket(node, step)
            elif node.attrs.get("target") in table.MATRIX_PRODUCTS:
                self._plan_product(node, step)
            self.nodes.append(node)
            for value in operands:
                if self._dies(value, step) and self.graph.bytes(value) >= REUSE_BYTES:
                    self.dead.setdefault((value.span, value.dtype.name), []).append(value)
        self.graph.nodes = self.nodes

    def _find_slots(self) -> None:
        """The pieces of buckets that can be computed in place: nothing else will need them.

        One that is also sent by itself stays apart, or its bucket would be written in flight.
        """
        sent = {under_aliases(start.inputs[0]) for start in self.waits}
        for step, node in enumerate(self.graph.nodes):
            for piece, offset in zip(node.inputs, node.attrs.get("offsets", ()), strict=False):
                base = under_aliases(piece)
                is_whole = starts_at_base(piece) and base.span == piece.span
                is_free = self._dies(base, step) and base not in sent
                if is_whole and is_free and _takes_any_memory(base):
                    self.slots[base] = node, offset
                    self.taken.add(base)

    def _slot(self, value: Value, bucket: Node, offset: Size, step: int) -> Value:
        if bucket not in self.buckets:
            self.buckets[bucket] = self._allocate(bucket.output, step, bucket)
        memory, attrs = self.buckets[bucket], {"offset": offset}
        self.nodes.append(ops.Alias.of([memory], [value.like()], attrs, bucket.loc))
        return self.nodes[-1].output

    def _plan_bucket(self, node: Node, step: int) -> None:
        for i, offset in enumerate(node.attrs["offsets"]):
            piece = node.inputs[i]
            if self.slots.pop(under_aliases(piece), None) != (node, offset):
                node.inputs[i] = self._copy(piece, self._slot(piece, node, offset, step), node)
        node.inputs.append(self.buckets[node])

    def _plan_start(self, node: Node, step: int) -> None:
        wait, (source,) = self.waits[node], node.inputs
        result, base = wait.output, under_aliases(source)
        is_in_place = table.COLLECTIVES[node.attrs["kind"]].is_in_place
        is_whole = is_in_place and starts_at_base(source) and base.span == result.span
        store = self._store_of(result)
        argument = self._argument_for(result, store, step) if store else None
        if store and argument and (argument is not base or is_whole):
            self._occupy(store, result)
            memory = self._as(result, argument, node)
        elif is_whole and self._dies(base, step):
            self.taken.add(base)
            memory = self._as(result, source, node)
        else:
            memory = self._allocate(result, step, node)
        if is_in_place and under_aliases(memory) is not base:
            memory = self._copy(source, memory, node)
        node.inputs = [memory] if is_in_place else [source, memory]
        wait.inputs += node.inputs

    def _dies(self, value: Value, step: int) -> bool:
        storage = self.storages[value]
        return storage.is_ours and storage.last == step and value not in self.taken

    def _plan_fusion(self, node: Node, step: int) -> None:
        ties, destinations = tied_operands(node), []
        pairs = {*node.attrs.pop("overwrites", ()), *ties.items()}
        for position, result in enumerate(node.outputs):
            if result in self.slots:
                destinations.append(self._slot(result, *self.slots[result], step))
                continue
            tied = ties.get(position)
            store = self._store_of(result)
            argument = self._argument_for(result, store, step) if store else None
            sharing = {i for i in range(len(node.inputs)) if (position, i) in pairs}
            found = self._in_place(node, step, result, sharing, argument, tied is not None)
            if found is None and tied is not None:
                found = self._copy(node.inputs[tied], self._allocate(result, step, node), node)
            destination = (
                self._as(result, found, node) if found else self._allocate(result, step, node)
            )
            if tied is not None:
                node.inputs[tied] = destination
            if found:
                self.taken.add(under_aliases(found))
                shared = [
                    i for i in sharing if under_aliases(node.inputs[i]) is under_aliases(found)
                ]
                if shared:
                    node.attrs["in_place"] = (*node.attrs.get("in_place", ()), position)
                if store and under_aliases(found) is argument:
                    self._occupy(store, result)
            destinations.append(destination)
        node.inputs += destinations

    def _store_of(self, result: Value) -> Node | None:
        """The store of `result`, or of what a chain of scatters makes of it."""
        while result not in self.stores and result in self.updates:
            result = self.updates[result]
        return self.stores.get(result)

    def _argument_for(self, result: Value, store: Node, step: int) -> Value | None:
        """What occupies the argument of `store`, if `result` may take its place at `step`."""
        argument, value = store.inputs
        occupant = self.occupants.get(argument, argument)
        is_alike = layout.Layout.of(argument).matches(value) and starts_at_base(value)
        is_free = argument.node is None and self.storages[occupant].last <= step
        is_free &= not self.storages[result].is_returned
        opens, closes = self.windows[store]
        is_free &= step > opens or (step == opens and _is_one_scatter(self.graph.nodes[step]))
        is_free &= self.storages[under_aliases(value)].last <= closes
        return occupant if is_alike and is_free and result.span == argument.span else None

    def _occupy(self, store: Node, result: Value) -> None:
        self.occupants[store.inputs[0]] = result
        self.stores.pop(result, None)
        self.storages[result].is_ours = False

    def _in_place(
        self,
        node: Node,
        step: int,
        result: Value,
        sharing: set[int],
        argument: Value | None,
        is_tied: bool,
    ) -> Value | None:
        def is_safe(base: Value) -> bool:
            using = {i for i, x in enumerate(node.inputs) if under_aliases(x) is base}
            is_aligned = all(starts_at_base(node.inputs[i]) for i in using)
            return using <= sharing and is_aligned and bool(using or not is_tied)

        if argument and is_safe(argument):
            return argument
        for base in (under_aliases(node.inputs[i]) for i in sorted(sharing)):
            is_alike = base.dtype is result.dtype and base.span == result.span
            if is_alike and self._dies(base, step) and is_safe(base):
                return base
        return None

    def _plan_product(self, node: Node, step: int) -> None:
        is_wide = self._is_wide(node)
        if node.output in self.slots:
            memory = self._slot(node.output, *self.slots[node.output], step)
        elif (dead := self._reuse(node.output, step)) or is_wide or self._is_large(node.output):
            memory = self._empty(node.output, dead, node)
        else:
            return
        kwargs = {**node.attrs.get("kwargs", {}), "out": Tagged("operand", len(node.inputs))}
        target = node.attrs["target"].removesuffix("default") + "out"
        node.attrs = node.attrs | {"target": target, "kwargs": kwargs}
        node.attrs |= {"columns": BLOCK_COLUMNS} if is_wide else {}
        node.inputs.append(memory)

    def _is_large(self, value: Value) -> bool:
        return self.graph.bytes(value) >= OWN_BYTES

    def _is_wide(self, node: Node) -> bool:
        """On AMD's processors MKL loses a third of its speed on a product with very long rows."""
        is_amd = Target.of(self.graph.attrs).arch.startswith("znver")
        if not is_amd or node.attrs["target"] != "aten.mm.default" or node.output.strides[1] != 1:
            return False
        rows, columns = map(self.graph.estimate, node.output.shape)
        return rows >= 128 and columns >= 16 * BLOCK_COLUMNS

    def _reuse(self, result: Value, step: int) -> Value | None:
        """The buffer that died last is the one most likely to be in the cache."""
        candidates = self.dead.get((result.span, result.dtype.name))
        if not candidates:
            return None
        idle = self.live[self.storages[candidates[-1]].last + 1 : step]
        size = self.graph.bytes(candidates[-1])
        if idle.size and idle.max() + size > self.peak:
            return None
        idle += size
        return candidates.pop()

    def _allocate(self, result: Value, step: int, node: Node) -> Value:
        return self._empty(result, self._reuse(result, step), node)

    def _empty(self, result: Value, dead: Value | None, node: Node) -> Value:
        self.nodes.append(ops.Empty([dead] if dead else [], [result.like()], node.loc))
        return self.nodes[-1].output

    def _as(self, result: Value, memory: Value, node: Node) -> Value:
        if (memory.shape, memory.strides) == (result.shape, result.strides):
            return memory
        self.nodes.append(ops.Alias([memory], [result.like()], node.loc, offset=0))
        return self.nodes[-1].output

    def _copy(self, source: Value, destination: Value, node: Node) -> Value:
        if 0 in source.shape:
            return destination
        argument = source.like()
        copy = ops.Place([argument], [destination.like()], node.loc)
        body = Graph(inputs=[argument], nodes=[copy], outputs=copy.outputs)
        inputs, outputs = [source, destination], [destination.like()]
        self.nodes.append(ops.Fusion(inputs, outputs, node.loc, body=body))
        return outputs[0]


def _windows(graph: Graph) -> dict[Node, tuple[int, int]]:
    """For each store, between which steps its value may lie in its argument.

    That is after the last step before it that may raise, and until the argument changes again.
    """
    windows: dict[Node, tuple[int, int]] = {}
    latest: dict[Value, Node] = {}  # the last store to each argument
    opens = -1
    for step, node in enumerate(graph.nodes):
        if (argument := effects.overwritten(node)) and (earlier := latest.pop(argument, None)):
            windows[earlier] = windows[earlier][0], step
        if node.op == "store":
            latest[node.inputs[0]] = node
            windows[node] = opens, len(graph.nodes)
        elif effects.may_raise(node):
            opens = step
    return windows


def _is_one_scatter(node: Node) -> bool:
    """Such a kernel fails only at a bad index of its own. Eager too has then written a part."""
    return node.body is not None and all(x.op == "scatter" for x in node.body.nodes if x.may_fail)


def _takes_any_memory(value: Value) -> bool:
    """Whether its producer can be given a destination, and is free to write any."""
    node = value.node
    if node and node.body:
        return node.outputs.index(value) not in tied_operands(node)
    return node is not None and node.attrs.get("target") in table.MATRIX_PRODUCTS


def _insert_frees(graph: Graph) -> None:
    seen = set(graph.outputs)
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        last = [x for x in dict.fromkeys((*node.inputs, *node.outputs)) if x not in seen]
        seen.update(last)
        if last := [x for x in last if x.is_tensor or x.op == "start"]:
            nodes.append(ops.Free(last, [], node.loc))
        nodes.append(node)
    if unused := [x for x in graph.inputs if x.is_tensor and x not in seen]:
        nodes.append(ops.Free(unused, [], graph.loc))
    graph.nodes = nodes[::-1]
