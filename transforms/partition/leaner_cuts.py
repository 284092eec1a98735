"""Trades time for peak memory, one saved tensor at a time.

A minimum cut counts bytes saved, but what matters is the most that is live at once. Dropping a
tensor lowers that only if it was live at the peak, and only if rebuilding it does not keep too
much else alive. So each drop is tried on a sketch of the step's memory, cheapest for its bytes
first, and stays if it helps. Segments arise by themselves: a drop that would join two chains of
recomputation into one that is too long is refused. Nothing is recomputed more than once.

A drop looks only at the operations that it moves, and the ladder has a fixed number of rungs. So
the search takes time linear in the depth of a model.
"""

import numpy as np
from numpy.typing import NDArray

from ...dialects import ops
from ...dialects.graph import Node, Value
from ..analysis import ordering
from .cut import Cut, Problem
from .sketch import Sketch

SMALL = 1 / 32  # of the largest saved tensor, below which a drop is not worth trying
SHARPNESS = 24  # the power by which steps near the peak outweigh the others
RUNGS = 32


def leaner_cuts(problem: Problem, start: Cut) -> list[Cut]:
    """Cuts from `start` down to the least memory that we can find."""
    sketch, drops = Sketch(problem, start), list[set[Node]]()
    for is_strict in (True, True, False, False):
        for value in _candidates(sketch):
            if not sketch.is_saved(value):
                continue
            nodes = _rebuilding(sketch, value)
            change = sketch.change(nodes)
            before, after = sketch.profile.max(), change.profile.max()
            if is_strict:
                helps = before - after >= sketch.size(value) / 2
            else:
                helps = after <= before and _relief(sketch.profile, change.profile) > 1e-3
            if helps:
                sketch.apply(change)
                drops.append(nodes)
    counts = sorted({len(drops) * rung // RUNGS for rung in range(1, RUNGS + 1)} - {0})
    first = start.backward - problem.late
    return [start, *(problem.cut(first.union(*drops[:count])) for count in counts)]


def _relief(before: NDArray[np.float64], after: NDArray[np.float64]) -> float:
    scale = max(before.max(), 1)
    matter = (before != after) & (np.maximum(before, after) > scale / 2)
    return float(
        np.sum((before[matter] / scale) ** SHARPNESS - (after[matter] / scale) ** SHARPNESS)
    )


def _candidates(sketch: Sketch) -> list[Value]:
    """The cheapest first and, among equals, the earliest, which is held the longest."""
    problem = sketch.problem
    held = {x: sketch.size(x) for x in problem.values if sketch.is_saved(x) and sketch.size(x)}
    floor = SMALL * float(np.median(sorted(held.values())[len(held) // 2 :] or [0]))
    ratios = {
        x: sum(problem.recomputing[node] or 0 for node in _rebuilding(sketch, x)) / size
        for x, size in held.items()
        if size >= floor and x.node and problem.recomputing[x.node] is not None
    }
    return sorted(ratios, key=lambda x: round(4 * np.log2(1 + ratios[x])))


def _rebuilding(sketch: Sketch, value: Value) -> set[Node]:
    """What the backward must run besides, to have `value` without saving it."""
    assert value.node is not None
    recomputing = sketch.problem.recomputing

    def is_to_save(x: Value) -> bool:
        is_small = sketch.size(x) < SMALL * sketch.size(value)
        return sketch.is_saved(x) or (is_small and isinstance(x.node, ops.Reduce))

    def missing(node: Node) -> list[Node]:
        makers = (x.node for x in node.inputs if x.node and not is_to_save(x))
        return [n for n in makers if n not in sketch.repeated and recomputing[n] is not None]

    return ordering.reachable([value.node], missing)
