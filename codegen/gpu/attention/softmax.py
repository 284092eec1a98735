"""An online softmax, which rescales each query's sums whenever its peak rises.

The four threads that have a row agree on its peak at every step. They add up its total at the end.
"""

import functools
import math
import operator
from collections.abc import Callable

from ....dialects.dtypes import F32
from ...emitter import functions
from ...emitter.lanes import Emitter, Lanes
from ...emitter.reductions import tree
from .. import warps
from .points import Grid, quick_exp

_larger = functools.partial(functions.apply, "maximum")


def _along_row(merge: Callable[[Lanes, Lanes], Lanes], x: Lanes) -> Lanes:
    for distance in (1, 2):
        x = merge(x, warps.shuffle(x, distance))
    return x


def start(emit: Emitter, rows: int) -> Grid:
    """The *statistics* of each row: its peak, and this thread's share of its total."""
    return [[emit.constant(-math.inf, F32), emit.constant(0, F32)] for _ in range(rows)]


def advance(statistics: Grid, sums: Grid, logits: Grid) -> Grid:
    """Gives the logits' weights, and updates the other two."""
    weights = []
    for row, own in enumerate(logits):
        old, total = statistics[row]
        peak = _larger(old, _along_row(_larger, tree(_larger, own)))
        shift = peak.emit.select(peak.eq(-math.inf), 0, peak)
        scale = quick_exp(old - shift)
        # One `fma` for the shift and the change of base would lose a row that has only -1e9.
        weights.append([quick_exp(x - shift) for x in own])
        statistics[row] = [
            peak,
            functions.apply("fma", total, scale, tree(operator.add, weights[-1])),
        ]
        sums[row] = [x * scale for x in sums[row]]
    return weights


def finish(statistics: Grid, sums: Grid, has_zeros: bool) -> None:
    for row, (peak, part) in enumerate(statistics):
        total = _along_row(operator.add, part)
        share = 1 / total
        if has_zeros:
            share = peak.emit.select(peak.eq(-math.inf), 0, share)
        statistics[row], sums[row] = [peak, total], [x * share for x in sums[row]]
