"""The most memory that a training step adds to its weights and inputs. With 1 MiB in each tensor:

    @forward    %h = call %x      1          @backward   %d = call %h, %tangent    3
                %y = call %h      2                      free %h                   2
                return %y, %h                            return %d

The peak is 3 MiB. The caller is taken to hold the forward's results to the end, and to own the
tangents. The backward takes over what is saved for it.

The products' `workspace` is kept between launches and between steps, so it adds to every moment.
"""

from collections.abc import Iterable, Mapping

from ...dialects import ops
from ...dialects.graph import Graph, Tagged, Value
from .costs import CostModel
from .liveness import Liveness, live_bytes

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
    branches that they call.
    """
    branches = {graph.name: _curve(Liveness(graph), [], {}) for graph in functions if graph.branch}
    curves, forward = [], None
    for graph in functions:
        if graph.branch:
            curves.append(branches[graph.name])
        elif graph.name == "prepare":  # it is no part of a step
            curves.append([0] * (len(graph.nodes) + 1))
        else:
            live = Liveness(graph)
            curves.append(_curve(live, _left_by(forward, live) if forward else [], branches))
            forward = live
    return curves


def _left_by(forward: Liveness, backward: Liveness) -> list[tuple[int, int, int]]:
    """The live ranges in the backward of the buffers that the forward returns."""
    graph, end = forward.graph, len(backward.graph.nodes)
    results = graph.outputs[: len(graph.outputs) - graph.saved_count]
    lasts = {forward.buffers[value]: end for value in results}
    saved = [forward.buffers[value] for value in graph.saved if value.is_tensor]
    arguments = [backward[value] for value in backward.graph.inputs if value.is_tensor]
    for buffer, live in zip(saved, arguments, strict=False):
        lasts[buffer] = max(lasts.get(buffer, -1), end if live.is_returned else live.last)
    return [(-1, last, _allocated(graph, buffer)) for buffer, last in lasts.items()]


def _curve(
    live: Liveness, inherited: Iterable[tuple[int, int, int]], branches: Mapping[str, list[int]]
) -> list[int]:
    graph, costs = live.graph, CostModel(live.graph)
    own = ((r.first, r.last, _allocated(graph, buffer)) for buffer, r in live.ranges.items())
    from_entry = ((first + 1, last + 1, size) for first, last, size in (*inherited, *own))
    held = live_bytes(from_entry, len(graph.nodes) + 1)
    curve = held[:1]
    for node, before, during in zip(graph.nodes, held, held[1:], strict=False):
        args = node.args if isinstance(node, ops.Call) else ()
        callees = (x.value for x in args if isinstance(x, Tagged) and x.tag == "function")
        in_branches = (before + max(branches[name]) for name in callees if name in branches)
        curve.append(max([during + costs.scratch_bytes(node), *in_branches]))
    return curve


def _allocated(graph: Graph, buffer: Value) -> int:
    if buffer.node is None or isinstance(buffer.node, ops.Global):
        return 0
    return graph.estimate(buffer.span) * buffer.dtype.bytes
