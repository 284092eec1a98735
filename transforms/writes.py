"""Puts a function's writes where they are cheapest, among the places where they are right."""

from dataclasses import replace

from ..dialects import ops, table
from ..dialects.graph import Graph, Node, Tagged, Value
from .analysis import aliases, effects, layout


def sink(graph: Graph) -> Graph:
    """Delay each write until something could see it, and drop it if another has replaced it.

    The caller sees it when the function ends or raises. Until then the function has the value.
    """
    nodes: list[Node] = []
    pending: dict[tuple[Value | int, str | None], Node] = {}
    for node in graph.nodes:
        if (place := effects.written_place(node)) is not None:
            pending[place, node.phase] = node
            continue
        if effects.may_raise(node):
            nodes += pending.values()
            pending = {}
        nodes.append(node)
    return replace(graph, nodes=[*nodes, *pending.values()])


def keep_old_values(graph: Graph) -> Graph:
    """Copy, before an argument changes, what later operations would compute from its old elements.

    Views and cheap values are not held in memory: each kernel that needs one reads what it is
    made of. So in `y = x * 2; store x; use y`, `y` has to be put into memory before the store.
    A fence may change any argument. The graph's places must be resolved, and stay so.
    """
    changing = [node for node in graph.nodes if effects.overwritten(node) or node.is_fence]
    return _OldValues(graph).run() if changing else graph


class _OldValues:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.positions = {node: i for i, node in enumerate(graph.nodes)}
        # The arguments that using a value reads, and the values for which that is still right.
        self.reads = {value: frozenset([value]) for value in graph.inputs}
        self.dependents = {value: [value] for value in graph.inputs}
        self.computed: list[Value] = []
        self.spoilers: dict[Value, Node] = {}  # the node after which a value reads wrongly
        self.copies: dict[Node, dict[Value, Node]] = {}  # to make before that node

    def run(self) -> Graph:
        for node in self.graph.nodes:
            if _is_view(node):
                self._note_view(node)
            elif not isinstance(node, ops.Wait):
                first = len(node.inputs) - len(effects.operands_read(node))
                protect = self._in_memory if node.role == "host" else self._intact
                node.inputs[first:] = map(protect, node.inputs[first:])
                if node.role == "compute":
                    self._note(node)
                    self.computed.append(node.output)
            self._spoil(node)
            self.nodes.append(node)
        nodes = [new for node in self.nodes for new in (*self.copies.get(node, {}).values(), node)]
        result = replace(self.graph, nodes=nodes)
        result.prune()
        return result

    def _note(self, node: Node) -> None:
        reads = frozenset[Value]().union(*(self.reads.get(x, ()) for x in node.inputs))
        if reads:
            self.reads[node.output] = reads
        for argument in reads:
            self.dependents[argument].append(node.output)

    def _note_view(self, node: Node) -> None:
        """An alias is of memory, which only an argument shares with an argument."""
        if isinstance(node, ops.Alias) and aliases.base(node.output).node:
            return
        (base,) = node.inputs
        self._note(node)
        if base in self.spoilers:
            self.spoilers[node.output] = self.spoilers[base]
        elif node.role == "view" and layout.under_views(base)[0].node:
            self.computed.append(node.output)

    def _spoil(self, node: Node) -> None:
        spoilt: list[Value] = []
        if argument := effects.overwritten(node):
            spoilt, self.dependents[argument] = self.dependents.get(argument, []), []
        elif node.is_fence:  # a view of an argument is to show what the fence has written
            spoilt, self.computed = [x for x in self.computed if x in self.reads], []
        for value in spoilt:
            self.spoilers.setdefault(value, node)

    def _in_memory(self, value: Value) -> Value:
        """A computed value that the host takes is put into memory where it stands."""
        return value if value.node and value.node.role == "compute" else self._intact(value)

    def _intact(self, value: Value) -> Value:
        """The same elements, from memory that has not changed."""
        spoiler, node = self.spoilers.get(value), value.node
        if spoiler is None:
            return value
        if node and _is_view(node) and not self._is_part(node):
            view = node.clone([self._intact(node.inputs[0])])
            self.nodes.append(view)
            return view.output
        copies = self.copies.setdefault(spoiler, {})
        if value not in copies:
            if value.is_generated:
                copies[value] = ops.Place([value], [value.like()])
            else:
                copies[value] = copy_by_aten(value, value)
            copies[value].loc = (node or spoiler).loc
        return copies[value].output

    def _is_part(self, view: Node) -> bool:
        """Whether it is smaller than its operand, and was there in time to be copied."""
        is_smaller = self.graph.bytes(view.output) < self.graph.bytes(view.inputs[0])
        is_in_time = self.positions[view] < self.positions[self.spoilers[view.output]]
        return view.role == "view" and is_smaller and is_in_time


def _is_view(node: Node) -> bool:
    return node.role == "view" or isinstance(node, ops.Alias)


def copy_by_aten(value: Value, like: Value) -> Node:
    """A copy with the strides of `like`, for a tensor that no kernel handles."""
    args = (Tagged("operand", 0), tuple(Tagged("size", str(n)) for n in like.strides))
    return ops.Call([value], [like.like()], target=table.COPY, args=args)
