"""The most memory that a training step adds to its weights and inputs. With 1 MiB in each tensor:

    @forward    %h = call %x      1          @backward   %d = call %h, %tangent    3
                %y = call %h      2                      free %h                   2
                return %y, %h                            return %d

The peak is 3 MiB. The caller is taken to hold the forward's results to the end, and to own the
tangents, but for a scalar's. The backward takes over what is saved for it.

The products' `workspace` is kept between launches and between steps, so it adds to every moment.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...dialects import ops, sizes, table
from ...dialects.graph import Graph, Node, Tagged, Value
from ...dialects.sizes import Size
from .costs import CostModel
from .liveness import Liveness, live_bytes

Measure = Callable[[Graph, Size], Any]  # bytes, as a number or as a size
Curve = list[list[Any]]  # on entry and at each node: the bytes that may be live, one of them most

# Bytes for each thread. Other kernels take as much from its stack or the heap, also uncounted.
_SMALL_WORKSPACE = 1 << 18


def of_step(*functions: Graph) -> int:
    return max(map(max, timeline(*functions)), default=0)


def workspace(needs: Iterable[int], threads: int) -> int:
    """What counts for kernels that borrow so many bytes for each thread, one after another."""
    most = max(needs, default=0)
    return threads * most if most > _SMALL_WORKSPACE else 0


def timeline(*functions: Graph) -> list[list[int]]:
    """The bytes that are live on entry to each function, and at each of its nodes.

    It takes a function whose memory is planned, or such a forward and its backward, and the
    functions that they call.
    """
    curves = _curves(functions, lambda graph, size: graph.estimate(graph.largest(size)))
    return [list(map(max, curve)) for curve in curves]


def for_any_sizes(*functions: Graph) -> list[Size]:
    """A few sizes, of which the greatest is the peak."""
    curves = _curves(functions, Graph.largest)
    return _envelope(size for curve in curves for moment in curve for size in moment)


def _envelope(candidates: Iterable[Size]) -> list[Size]:
    """Leave out those that never pass some other, or a weighted mean of two others."""

    constant = sizes.constant_term

    def is_covered(low: Size, middle: Size, high: Size) -> bool:
        below, above = constant(middle) - constant(low), constant(high) - constant(middle)
        return below + above > 0 and sizes.is_nonnegative(
            (low - middle) * above + (high - middle) * below
        )

    kept: list[Size] = []
    for size in sorted(dict.fromkeys(candidates), key=constant):
        if any(sizes.is_nonnegative(other - size) for other in kept):
            continue
        kept = [other for other in kept if not sizes.is_nonnegative(size - other)]
        while len(kept) > 1 and is_covered(kept[-2], kept[-1], size):
            kept.pop()
        kept.append(size)
    return kept


def _curves(functions: Sequence[Graph], measure: Measure) -> list[Curve]:
    """A branch must come after those that it calls."""
    curves: dict[str, Curve] = {}
    forward: Liveness | None = None
    for graph in sorted(functions, key=lambda graph: not graph.branch):
        if graph.name == "prepare":  # it is no part of a step
            curves[graph.name] = [[0]] * (len(graph.nodes) + 1)
            continue
        live = Liveness(graph)
        earlier = None if graph.branch else forward
        inherited = _left_by(earlier, live, measure) if earlier else []
        curves[graph.name] = _curve(live, inherited, curves, measure)
        forward = forward if graph.branch else live
    return [curves[graph.name] for graph in functions]


def _left_by(forward: Liveness, backward: Liveness, measure: Measure) -> list[tuple[int, int, Any]]:
    """The live ranges in the backward of the buffers that the forward returns."""
    graph, end = forward.graph, len(backward.graph.nodes)
    results = graph.results
    lasts = {forward.buffers[value]: end for value in results}
    saved = [forward.buffers[value] for value in graph.saved if value.is_tensor]
    arguments = [backward[value] for value in backward.graph.inputs if value.is_tensor]
    for buffer, live in zip(saved, arguments, strict=False):
        lasts[buffer] = max(lasts.get(buffer, -1), end if live.is_returned else live.last)
    held = [(-1, last, measure(graph, _allocated(buffer))) for buffer, last in lasts.items()]
    tangents = backward.graph.inputs[graph.saved_count :]
    return [*held, *((-1, end, x.dtype.bytes) for x in tangents if x.is_tensor and x.numel == 1)]


def _curve(
    live: Liveness,
    inherited: Iterable[tuple[int, int, Any]],
    callees: Mapping[str, Curve],
    measure: Measure,
) -> Curve:
    graph, costs = live.graph, CostModel(live.graph)
    own = ((r.first, r.last, measure(graph, _allocated(x))) for x, r in live.ranges.items())
    from_entry = ((first + 1, last + 1, size) for first, last, size in (*inherited, *own))
    held = live_bytes(from_entry, len(graph.nodes) + 1)
    curve = [held[:1]]
    for node, before, during in zip(graph.nodes, held, held[1:], strict=False):
        inside = (x for name in _called(node) for moment in callees.get(name, ()) for x in moment)
        # A loop allocates its results first. A branch allocates them among its own tensors.
        is_loop = isinstance(node, ops.Call) and node.target != table.COND
        in_callees = ((during if is_loop else before) + x for x in dict.fromkeys(inside))
        curve.append([during + measure(graph, costs.scratch_bytes(node)), *in_callees])
    return curve


def _called(node: Node) -> list[str]:
    args = node.args if isinstance(node, ops.Call) else ()
    return [x.value for x in args if isinstance(x, Tagged) and x.tag == "function"]


def _allocated(buffer: Value) -> Size:
    if buffer.node is None or isinstance(buffer.node, ops.Global):
        return 0
    return buffer.span * buffer.dtype.bytes
