"""Builds the code that one thread runs for attention."""

from ....dialects import sizes
from ....dialects.dtypes import I64, U8
from ....dialects.machines import Cpu
from ...emitter import control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer
from ...emitter.scope import Scope, unflatten
from ..functions import Functions
from ..products import items
from ..vector_loops import Span
from .backward import Backward
from .blocks import Blocks, own_memory
from .forward import Forward
from .schedule import Attending
from .workspace import Workspace


def build(
    scope: Scope, schedule: Attending, functions: Functions, workspaces: Pointer, team: Span
) -> None:
    """`team` is the thread's number and the count of threads, each of which has a workspace."""
    emit, nest, machine = scope.emit, scope.nest, scope.emit.target.machine
    assert nest.attention is not None and isinstance(machine, Cpu)
    layout = Workspace(nest, schedule, machine)
    workspaces = workspaces.view(U8)
    batch = nest.axes[:-2]
    heads = scope.first(sizes.product(axis.extent for axis in batch), I64)
    queries = scope.first(nest.axes[-2].extent, I64)
    units, ranges = emit.ceildiv(queries, schedule.queries), emit.constant(1, I64)
    is_forward = nest.attention.logits is not None
    if is_forward:  # a few heads are cut finer, so that each thread has some to steal
        wanted = emit.select(team[1] > 1, emit.ceildiv(4 * team[1], emit.imax(heads, 1)), 1)
        fewest = emit.ceildiv(units, schedule.item_queries // schedule.queries)
        ranges = emit.imax(fewest, emit.imin(wanted, units))

    with own_memory(scope, layout, workspaces.at(team[0] * layout.size)) as memory:
        blocks = Blocks(scope, schedule, functions, layout, memory)
        half = Forward(blocks) if is_forward else Backward(blocks)

        def item(number: Lanes) -> None:
            """Under a causal mask the last queries take the longest, so they come first."""
            index = unflatten(scope, emit.udiv(number, ranges), [axis.extent for axis in batch])
            last = ranges - emit.urem(number, ranges)
            start, stop = (
                emit.udiv(units * n, ranges) * schedule.queries for n in (last - 1, last)
            )
            span = control.opaque(start), control.opaque(emit.imin(stop, queries))
            half.item(
                scope.at(**{axis.name: i for axis, i in zip(batch, index, strict=True)}), span
            )

        items.share_out(functions, workspaces, layout.size, team, heads * ranges, item)
