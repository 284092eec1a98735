"""Buffer assignment: goes through a fused function once, and gives each result a destination."""

import numpy as np

from ...dialects import ops, table
from ...dialects.graph import Graph, Node, Tagged, Value
from ...dialects.sizes import Size
from ..analysis import aliases, effects, layout, liveness
from ..analysis.costs import CostModel


class BufferAssignment:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.costs, self.live = graph, CostModel(graph), liveness.Liveness(graph)
        self.held = np.array(self.live.bytes(), np.int64)  # with the dead buffers kept for reuse
        self.peak = int(self.held.max())
        self.waits, self.windows = ops.waits(graph), effects.store_windows(graph)
        # The stores that are still to be done, by the base of their values.
        self.stores = {aliases.base(store.value): store for store in graph.all(ops.Store)}
        self.updates = self._find_updates()
        self.nodes: list[Node] = []
        self.occupants: dict[Value, Value] = {}  # what each argument holds by now
        self.dead: dict[tuple[Size, str], list[Value]] = {}
        self.taken: set[Value] = set()
        self.slots: dict[Value, tuple[ops.Bucket, Size]] = {}  # a bucket, and where in it
        self.buckets: dict[Node, Value] = {}  # their memory

    def run(self) -> None:
        self._find_slots()
        for step, node in enumerate(self.graph.nodes):
            operands = list(dict.fromkeys(map(aliases.base, liveness.uses(node))))
            match node:
                case ops.Store():
                    if node.value.device:
                        self._store_by_aten(node)
                    elif aliases.base(node.value) in self.stores:
                        self._copy(node.value, node.argument, node)
                    continue
                case ops.Fusion():
                    self._plan_fusion(node, step)
                case ops.Draw():
                    node.inputs = [self._allocate(node.output, step, node)]
                case ops.Start():
                    self._plan_start(node, step)
                case ops.Bucket():
                    self._plan_bucket(node, step)
                case ops.Call() if node.target in table.MATRIX_PRODUCTS and not node.output.device:
                    self._plan_product(node, step)
            self.nodes.append(node)
            for x in operands:
                if self._dies(x, step) and self.graph.bytes(x) >= self.costs.machine.reuse_bytes:
                    self.dead.setdefault((x.span, x.dtype.name), []).append(x)
        self.graph.nodes = self.nodes

    def _find_updates(self) -> dict[Value, Value]:
        """For a base whose last use is a scatter into it, the result of that."""
        updates = {}
        for step, node in enumerate(self.graph.nodes):
            for position, tied in aliases.tied_operands(node).items():
                value = node.inputs[tied]
                if aliases.base(value) is value and self.live[value].last == step:
                    updates[value] = node.outputs[position]
        return updates

    def _find_slots(self) -> None:
        """The pieces of buckets that can be computed in place: nothing else will need them.

        One that is also sent by itself stays apart, or its bucket would be written while pending.
        """
        sent = {aliases.base(start.input) for start in self.graph.all(ops.Start)}
        for step, node in enumerate(self.graph.nodes):
            if not isinstance(node, ops.Bucket):
                continue
            for piece, offset in zip(node.inputs, node.offsets, strict=True):
                base = aliases.base(piece)
                is_whole = aliases.starts_at_base(piece) and base.span == piece.span
                is_free = self._dies(base, step) and base not in sent
                if is_whole and is_free and _takes_any_memory(base):
                    self.slots[base] = node, offset
                    self.taken.add(base)

    def _slot(self, value: Value, bucket: ops.Bucket, offset: Size, step: int) -> Value:
        if bucket not in self.buckets:
            self.buckets[bucket] = self._allocate(bucket.output, step, bucket)
        memory = self.buckets[bucket]
        return self._emit(ops.Alias([memory], [value.like()], bucket.loc, offset=offset))

    def _plan_bucket(self, node: ops.Bucket, step: int) -> None:
        for i, offset in enumerate(node.offsets):
            piece = node.inputs[i]
            if self.slots.pop(aliases.base(piece), None) != (node, offset):
                node.inputs[i] = self._copy(piece, self._slot(piece, node, offset, step), node)
        node.inputs.append(self.buckets[node])

    def _plan_start(self, node: ops.Start, step: int) -> None:
        wait, source, is_in_place = self.waits[node], node.input, node.collective.is_in_place
        result, base = wait.output, aliases.base(source)
        is_whole = is_in_place and aliases.starts_at_base(source) and base.span == result.span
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
        if is_in_place and aliases.base(memory) is not base:
            memory = self._copy(source, memory, node)
        node.inputs = [memory] if is_in_place else [source, memory]
        wait.inputs += node.inputs

    def _dies(self, base: Value, step: int) -> bool:
        """Whether its memory is then free for a result of ours."""
        live = self.live[base]
        return live.is_private and live.last == step and base not in self.taken and not base.device

    def _plan_fusion(self, node: ops.Fusion, step: int) -> None:
        ties, destinations = aliases.tied_operands(node), []
        pairs = {*node.overwrites, *ties.items()}
        node.overwrites = ()
        for position, result in enumerate(node.outputs):
            if result in self.slots:
                destinations.append(self._slot(result, *self.slots[result], step))
                continue
            tied, store = ties.get(position), self._store_of(result)
            argument = self._argument_for(result, store, step) if store else None
            sharing = {i for i in range(len(node.inputs)) if (position, i) in pairs}
            found = self._in_place(node, step, result, sharing, argument, tied is not None)
            if found is None and tied is not None:
                found = self._copy(node.inputs[tied], self._allocate(result, step, node), node)
            if found is None:
                destinations.append(self._allocate(result, step, node))
                continue
            destinations.append(self._as(result, found, node))
            if tied is not None:
                node.inputs[tied] = destinations[-1]
            base = aliases.base(found)
            self.taken.add(base)
            if any(aliases.base(node.inputs[i]) is base for i in sharing):
                node.in_place += (position,)
            if store and base is argument:
                self._occupy(store, result)
        node.inputs += destinations

    def _store_of(self, result: Value) -> ops.Store | None:
        """The store of `result`, or of what a chain of scatters makes of it."""
        while result not in self.stores and result in self.updates:
            result = self.updates[result]
        return self.stores.get(result)

    def _argument_for(self, result: Value, store: ops.Store, step: int) -> Value | None:
        """What occupies the argument of `store`, if `result` may take its place at `step`."""
        argument, value = store.argument, store.value
        occupant, (opens, closes) = self.occupants.get(argument, argument), self.windows[store]
        is_alike = layout.Layout.of(argument).matches(value) and aliases.starts_at_base(value)
        is_free = argument.node is None and self.live[occupant].last <= step
        has_opened = step > opens or (step == opens and _is_one_scatter(self.graph.nodes[step]))
        is_unseen = self.live[value].last <= closes and not self.live[result].is_returned
        fits = is_alike and result.span == argument.span
        return occupant if fits and is_free and has_opened and is_unseen else None

    def _occupy(self, store: ops.Store, result: Value) -> None:
        self.occupants[store.argument] = result
        self.stores.pop(result, None)
        self.live[result].is_private = False

    def _in_place(
        self,
        node: Node,
        step: int,
        result: Value,
        sharing: set[int],
        argument: Value | None,
        is_tied: bool,
    ) -> Value | None:
        """Memory that `result` can overwrite. `sharing` are the operands that it may share with."""

        def is_safe(base: Value) -> bool:
            using = {i for i, x in enumerate(node.inputs) if aliases.base(x) is base}
            is_aligned = all(aliases.starts_at_base(node.inputs[i]) for i in using)
            return using <= sharing and is_aligned and bool(using or not is_tied)

        if argument and is_safe(argument):
            return argument
        for base in (aliases.base(node.inputs[i]) for i in sorted(sharing)):
            is_alike = base.dtype is result.dtype and base.span == result.span
            if is_alike and self._dies(base, step) and is_safe(base):
                return base
        return None

    def _plan_product(self, node: ops.Call, step: int) -> None:
        """The library allocates the result itself, unless there is a reason to give it an `out`."""
        result = node.output
        is_large = self.graph.bytes(result) >= self.costs.machine.large_page_bytes
        if result in self.slots:
            memory = self._slot(result, *self.slots[result], step)
        elif store := self._accumulation(node, step):
            memory = node.inputs[0]
            self._occupy(store, result)
        elif (dead := self._reuse(result, step)) or is_large:
            memory = self._emit(ops.Empty(dead, [result.like()], node.loc))
        else:
            return
        node.kwargs = {**node.kwargs, "out": Tagged("operand", len(node.inputs))}
        node.target = node.target.removesuffix("default") + "out"
        node.inputs.append(memory)

    def _accumulation(self, node: ops.Call, step: int) -> ops.Store | None:
        """In a loop's body, the store of `total + a @ b` to `total`, which nothing else can see."""
        store, (total, *factors) = self._store_of(node.output), node.inputs
        if not (self.graph.block_rows and store and len(factors) == 2):
            return None
        is_apart = total not in map(aliases.base, factors)
        return store if is_apart and self._argument_for(node.output, store, step) is total else None

    def _reuse(self, result: Value, step: int) -> list[Value]:
        """One dead buffer, or none. The one that died last is the most likely to be cached."""
        candidates = self.dead.get((result.span, result.dtype.name))
        if not candidates:
            return []
        idle = self.held[self.live[candidates[-1]].last + 1 : step]
        size = self.graph.bytes(candidates[-1])
        if idle.size and idle.max() + size > self.peak:
            return []
        idle += size
        return [candidates.pop()]

    def _emit(self, node: Node) -> Value:
        self.nodes.append(node)
        return node.output

    def _allocate(self, result: Value, step: int, node: Node) -> Value:
        return self._emit(ops.Empty(self._reuse(result, step), [result.like()], node.loc))

    def _as(self, result: Value, memory: Value, node: Node) -> Value:
        if (memory.shape, memory.strides) == (result.shape, result.strides):
            return memory
        return self._emit(ops.Alias([memory], [result.like()], node.loc, offset=0))

    def _store_by_aten(self, store: ops.Store) -> None:
        args = Tagged("operand", 0), Tagged("operand", 1)
        call = ops.Call(store.inputs, [], store.loc, target=table.STORE, args=args)
        call.effects = "ordered"
        self.nodes.append(call)

    def _copy(self, source: Value, destination: Value, node: Node) -> Value:
        if 0 in source.shape:
            return destination
        copy = ops.Place([source.like()], [destination.like()], node.loc)
        body = Graph(inputs=[copy.input], nodes=[copy], outputs=[copy.output])
        operands = [source, destination]
        return self._emit(ops.Fusion(operands, [destination.like()], node.loc, body=body))


def _is_one_scatter(node: Node) -> bool:
    """Such a kernel fails only at a bad index of its own. Eager too has then written a part."""
    body = node.body
    return body is not None and all(isinstance(x, ops.Scatter) for x in body.nodes if x.may_fail)


def _takes_any_memory(value: Value) -> bool:
    """Whether its producer can be given a destination, and is free to write any."""
    node = value.node
    if isinstance(node, ops.Fusion):
        return node.outputs.index(value) not in aliases.tied_operands(node)
    return isinstance(node, ops.Call) and node.target in table.MATRIX_PRODUCTS
