"""Chooses the *roots*: the values that are computed in one place, by a loop nest of their shape.

Everything else is inlined into each root that needs it. A root is stored only if some reader
ends up in another kernel.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...dialects import sizes
from ...dialects.graph import Graph, Node, Value
from ..analysis import layout
from ..analysis.layout import Layout

CHEAP = 16  # instructions that are worth repeating to avoid a tensor in memory
TRIVIAL = 6  # instructions that are worth repeating for every element of a broadcast
LONG_RUN = 128  # elements over which a broadcast value stays the same and so costs little
MAX_READS = 32
MAX_DEPTH = 48
MAX_INLINED_PIECES = 4  # an inlined concatenation computes all its pieces for every element


@dataclass(frozen=True)
class Recipe:
    """What computing one element takes: the memory and roots that it reads, and how.

    A read without a layout is one that runs cannot express, such as a gather's.
    """

    reads: frozenset[tuple[Value, Layout | None]]
    cost: int = 0
    depth: int = 0

    @staticmethod
    def reading(value: Value) -> "Recipe":
        return Recipe(frozenset([(value, Layout.of(value))]))


def find_roots(graph: Graph) -> dict[Node, Recipe]:
    """The roots of a graph whose places are resolved, each with the recipe of its elements."""
    reach = _reach(graph)
    held = {*graph.outputs}
    for node in graph.nodes:
        if node.op in ("scatter", "unpack_bits"):
            held.add(node.inputs[0])
        elif node.role in ("memory", "host") and node.op != "place":
            held.update(node.inputs)
    recipes = {value: Recipe.reading(value) for value in graph.inputs}
    roots = {}
    for node in graph.nodes:
        if node.role in ("view", "compute", "root") or node.op == "place":
            recipe = _recipe(node, recipes)
            if node.role == "view" or (
                node.role == "compute"
                and node.output not in held
                and not node.may_fail  # its readers might ask for only some elements, or too late
                and _is_worth_inlining(graph, node, recipe, reach.get(node.output, []))
            ):
                recipes[node.output] = _inlined(node, recipe)
                continue
            roots[node] = recipe
        recipes.update((value, Recipe.reading(value)) for value in node.outputs)
    return roots


class _Reader(NamedTuple):
    """A use of a value, with views looked through."""

    numel: int  # how many elements it computes
    fastest: int | None  # the value's axis that it walks along, if it has one
    run: int  # the length of its innermost loop


def _reach(graph: Graph) -> dict[Value, list[_Reader]]:
    reach: dict[Value, list[_Reader]] = {}
    for node in reversed(graph.nodes):
        for value in dict.fromkeys(node.inputs):
            if node.role == "view":
                found = [_through(node, reader) for reader in reach.get(node.output, [])]
            else:
                found = [_reader(graph, node, value)]
            reach.setdefault(value, []).extend(found)
    return reach


def _reader(graph: Graph, node: Node, value: Value) -> _Reader:
    count = max(graph.estimate((node.output if node.op == "gather" else value).numel), 0)
    if node.op != "elementwise":
        return _Reader(count, None, 1)
    shape, order = layout.iteration(graph, node)
    fastest = next((axis for axis in reversed(order) if shape[axis] != 1), None)
    return _Reader(count, fastest, 1 if fastest is None else graph.estimate(shape[fastest]))


def _through(view: Node, reader: _Reader) -> _Reader:
    if reader.fastest is None:
        return reader
    if view.op == "reshape":
        return _Reader(reader.numel, None, 1)
    name, entries = f"d{reader.fastest}", enumerate(view.attrs["map"])
    return reader._replace(fastest=next((a for a, e in entries if name in sizes.symbols(e)), None))


def _recipe(node: Node, recipes: dict[Value, Recipe]) -> Recipe:
    parts = [recipes[value] for value in dict.fromkeys(node.inputs[node.op == "scatter" :])]
    reads = [part.reads for part in parts]
    if node.role == "view":
        reads = [frozenset((x, where and where.through(node)) for x, where in reads[0])]
    elif node.op in ("pad", "gather", "random", "unpack_bits"):
        reads.append(frozenset((x, None) for x, _ in reads.pop(0)))
    return Recipe(
        frozenset().union(*reads),
        node.cost + sum(part.cost for part in parts),
        1 + max((part.depth for part in parts), default=0),
    )


def _inlined(node: Node, recipe: Recipe) -> Recipe:
    """As a root, a concatenation walks its pieces. Inlined, it picks among them."""
    if node.op != "concat":
        return recipe
    return Recipe(frozenset((x, None) for x, _ in recipe.reads), recipe.cost, recipe.depth)


def _is_worth_inlining(graph: Graph, node: Node, recipe: Recipe, readers: list[_Reader]) -> bool:
    if len(recipe.reads) > MAX_READS or recipe.depth > MAX_DEPTH:
        return False
    if node.op == "concat" and (len(node.inputs) > MAX_INLINED_PIECES or recipe.cost > 2 * CHEAP):
        return False
    if node.op == "unpack_bits" or (not recipe.reads and recipe.cost <= CHEAP):
        return True
    numel = graph.estimate(node.output.numel)
    if spreading := [reader for reader in readers if reader.numel > numel]:
        is_hoisted = all(reader.fastest is None and reader.run >= LONG_RUN for reader in spreading)
        if recipe.cost > TRIVIAL or len(recipe.reads) > (2 if is_hoisted else 1):
            return False
        if is_hoisted:
            return True
    if len(readers) <= 1:
        return True
    fetched: dict[Value, int] = {}
    for source, where in recipe.reads:
        count = graph.estimate(where.distinct) if where else numel
        total = fetched.get(source, 0) + count * source.dtype.bytes
        fetched[source] = min(total, graph.bytes(source))
    return recipe.cost <= CHEAP and sum(fetched.values()) <= 1.25 * graph.bytes(node.output)


def is_readable(graph: Graph, node: Node) -> bool:
    """Whether other roots of the same kernel can use a root's elements as they are computed."""
    is_piecewise = node.op in ("concat", "scatter", "pack_bits") or "partial" in node.attrs
    is_shuffled = node.op == "place" and "order" in node.attrs
    return not is_piecewise and not is_shuffled and layout.is_dense(graph, node.output)
