"""Chooses the values to *materialise*: to compute in one place, by a loop nest of their shape.

Everything else is inlined into each of those that needs it. A materialised value is stored only
if some reader ends up in another kernel.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...dialects import ops, sizes
from ...dialects.graph import Graph, Node, Value
from ...dialects.machines import Cpu
from ..analysis import aliases, layout
from ..analysis.costs import CostModel
from ..analysis.iteration_space import IterationSpace
from ..analysis.layout import Layout
from .prologues import Prologues

# These bound the time and the stack that compiling one inlined expression takes.
MAX_READS = 32
MAX_DEPTH = 48

_WINDOW_INSTRUCTIONS = 4  # of a load whose place and mask are computed


@dataclass(frozen=True)
class Recipe:
    """What computing one element takes: which arguments and materialised values it reads, and how.

    A read without a layout is one that runs cannot express, such as a gather's.
    """

    reads: frozenset[tuple[Value, Layout | None]]
    instructions: int = 0
    depth: int = 0
    windows: int = 0  # reads through a pad, each of which is a load of its own

    @staticmethod
    def reading(value: Value) -> "Recipe":
        return Recipe(frozenset([(value, Layout.of(value))]))

    def irregular(self) -> "Recipe":
        return replace(self, reads=frozenset((source, None) for source, _ in self.reads))


def may_inline(node: Node) -> bool:
    return node.role in ("view", "compute")


def choose(graph: Graph) -> dict[Node, Recipe]:
    """The nodes to materialise in a graph whose places are resolved, each with its recipe."""
    costs, readers = CostModel(graph), _readers(graph)
    in_memory, returned = {*graph.outputs}, {x.numel for x in graph.outputs}
    for node in graph.nodes:
        if isinstance(node, ops.Scatter | ops.UnpackBits):
            in_memory.add(node.inputs[0])
        elif isinstance(node, ops.PackBits) and node.input.numel in returned:
            # That result's nest can give the mask. If the bits need a kernel, it then reads bytes.
            in_memory.add(layout.under_views(node.input)[0])
        elif not _runs_in_kernel(node):
            in_memory.update(node.inputs)
    recipes = {value: Recipe.reading(value) for value in graph.inputs}
    prologues, reduced = Prologues(graph), _reduced(graph)
    chosen = {}
    for node in graph.nodes:
        if _runs_in_kernel(node):
            recipe = _recipe(node, recipes)
            if node.role == "view" or (
                node.role == "compute"
                and node.output not in in_memory
                and node.output not in prologues.continuations
                and not node.may_fail  # its readers might ask for only some elements, or too late
                and not (node.output in reduced and needs_tiles(graph, node, recipe))
                and prologues.suits(node.output, recipe.instructions, recipe.reads)
                and _is_worth_inlining(costs, node, recipe, readers.get(node.output, []))
            ):
                # A concatenation's own nest visits its parts. Inlined, it picks among them.
                picks = isinstance(node, ops.Concat)
                recipes[node.output] = recipe.irregular() if picks else recipe
                continue
            chosen[node] = recipe
            prologues.note(node, recipe.reads)
        recipes.update((value, Recipe.reading(value)) for value in node.outputs)
    return chosen


def _reduced(graph: Graph) -> set[Value]:
    """What a reduction reads, through pointwise work and views."""
    found = set[Value]()
    for node in reversed(graph.nodes):
        is_passed_on = (node.traits.is_pointwise or node.role == "view") and node.output in found
        if is_passed_on or isinstance(node, ops.Reduce | ops.Scan):
            found.update(node.inputs)
    return found


def needs_tiles(graph: Graph, node: Node, recipe: Recipe) -> bool:
    """Whether large operands disagree in layout. A CPU's nest that reduces would gather one."""
    machine, numel = graph.target.machine, graph.estimate(node.output.numel)
    if not (isinstance(machine, Cpu) and node.traits.is_pointwise and numel >= machine.small_nest):
        return False
    whole = (x for _, x in recipe.reads if x and graph.estimate(x.distinct) == numel)
    return len({where.contiguous_axes for where in whole if any(where.contiguous_axes)}) > 1


def _runs_in_kernel(node: Node) -> bool:
    return node.role not in ("memory", "host") or isinstance(node, ops.Place)


class _Reader(NamedTuple):
    """A use of a value, with views looked through."""

    numel: int  # how many elements it computes
    fastest: int | None  # the value's axis that its innermost loop moves along, if any
    run: int  # the length of that loop
    lane_use: float = 1  # the share of the lanes that do work in it


def _readers(graph: Graph) -> dict[Value, list[_Reader]]:
    readers: dict[Value, list[_Reader]] = {}
    for node in reversed(graph.nodes):
        for value in dict.fromkeys(node.inputs):
            if node.role == "view":
                found = [_through(node, reader) for reader in readers.get(node.output, [])]
            elif isinstance(node, ops.Bilinear | ops.Attention):  # `Prologues` speaks for it
                found = []
            else:
                found = [_reader(graph, node, value)]
            readers.setdefault(value, []).extend(found)
    return readers


def _reader(graph: Graph, node: Node, value: Value) -> _Reader:
    count = max(graph.estimate((node.output if isinstance(node, ops.Gather) else value).numel), 0)
    if isinstance(node, ops.Pad):
        count = min(count, graph.estimate(node.output.numel))
    if isinstance(node, ops.Scatter) and value is node.source:
        return _Reader(count, None, 1, CostModel(graph).scatter_lane_use(node))
    if isinstance(node, ops.Reduce):
        return _Reader(count, None, 1, CostModel(graph).lane_use(IterationSpace.of(graph, node)))
    if not isinstance(node, ops.Elementwise):
        return _Reader(count, None, 1)
    shape, order = layout.iteration(graph, node)
    fastest = next((axis for axis in reversed(order) if shape[axis] != 1), None)
    return _Reader(count, fastest, 1 if fastest is None else graph.estimate(shape[fastest]))


def _through(view: Node, reader: _Reader) -> _Reader:
    if reader.fastest is None:
        return reader
    if not isinstance(view, ops.View):
        return _Reader(reader.numel, None, 1)
    name, entries = f"d{reader.fastest}", enumerate(view.map)
    return reader._replace(fastest=next((a for a, e in entries if name in sizes.symbols(e)), None))


def _recipe(node: Node, recipes: dict[Value, Recipe]) -> Recipe:
    parts = [recipes[value] for value in dict.fromkeys(aliases.untied_operands(node))]
    if node.role == "view":
        moved = frozenset((x, where and where.through(node)) for x, where in parts[0].reads)
        parts[0] = replace(parts[0], reads=moved)
    elif isinstance(node, ops.Gather):
        parts[0] = parts[0].irregular()
    elif not _reads_in_step(node):
        parts = [part.irregular() for part in parts]
    return Recipe(
        frozenset().union(*(part.reads for part in parts)),
        node.cost + sum(part.instructions for part in parts),
        1 + max((part.depth for part in parts), default=0),
        isinstance(node, ops.Pad) + sum(part.windows for part in parts),
    )


def _reads_in_step(node: Node) -> bool:
    """Whether its own nest visits each element of its operands once, in their order."""
    if node.role == "compute":
        return node.traits.is_pointwise or isinstance(node, ops.Concat)
    return not isinstance(node, ops.Bilinear | ops.Attention)


def _is_worth_inlining(
    costs: CostModel, node: Node, recipe: Recipe, readers: list[_Reader]
) -> bool:
    machine, work = costs.machine, recipe.instructions
    if len(recipe.reads) > MAX_READS or recipe.depth > MAX_DEPTH:
        return False
    if isinstance(node, ops.Concat) and (
        len(node.parts) > machine.most_inlined_pieces or work > 2 * machine.cheap_instructions
    ):
        return False
    is_cheap = work <= machine.cheap_instructions
    if isinstance(node, ops.UnpackBits) or (is_cheap and not recipe.reads):
        return True
    use = min((reader.lane_use for reader in readers), default=1)
    if not costs.is_worth_idle_lanes(node.output, work, use):
        return False
    numel = costs.graph.estimate(node.output.numel)
    if broadcasts := [
        reader for reader in readers if reader.numel > machine.repeated_traffic * numel
    ]:
        is_hoisted = all(x.fastest is None and x.run >= machine.long_run for x in broadcasts)
        if work > machine.trivial_instructions or len(recipe.reads) > (2 if is_hoisted else 1):
            return False
        if is_hoisted:
            return True
    # Readers of slices that do not overlap repeat its code, but not its work.
    is_divided = sum(reader.numel for reader in readers) <= numel
    if len(readers) <= 1 or (is_divided and work * len(readers) <= machine.most_repeated_code):
        return True
    if recipe.windows > 1:  # the loads of a stencil of stencils would multiply
        work += recipe.windows * _WINDOW_INSTRUCTIONS
    return costs.is_worth_repeating(node.output, work, recipe.reads)


def is_readable(graph: Graph, node: Node) -> bool:
    """Whether the rest of its nest can use a materialised value's elements as they are computed."""
    is_piecewise = isinstance(node, ops.Concat | ops.Scatter | ops.PackBits)
    is_partial = isinstance(node, ops.Reduce) and node.partial
    is_shuffled = isinstance(node, ops.Place) and node.order is not None
    return not (is_piecewise or is_partial or is_shuffled) and layout.is_dense(graph, node.output)
