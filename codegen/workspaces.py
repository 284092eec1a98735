"""Lets the passes that keep a budget see the workspace of products, which schedules decide."""

from collections.abc import Iterator, Sequence

from ..dialects import ops
from ..dialects.graph import Graph
from ..dialects.machines import Cpu
from ..transforms.analysis import peak
from ..transforms.block_rows import BlockRows
from ..transforms.partition import Partition
from . import choose_schedules
from .cpu.kernels import workspace_bytes
from .nests.kernel import Wiring, kernel_of


class _Scheduled:
    def workspace(self, planned: Sequence[Graph]) -> int:
        return peak.workspace(needs(planned), planned[-1].threads)


class ScheduledBlockRows(_Scheduled, BlockRows):
    __doc__ = BlockRows.__doc__


class ScheduledPartition(_Scheduled, Partition):
    __doc__ = Partition.__doc__


def needs(planned: Sequence[Graph]) -> Iterator[int]:
    """What each distinct CPU kernel with products will borrow for a thread, once it is scheduled.

    As with `kernel_of`, the functions must not be written afterwards.
    """
    seen: set[tuple[Wiring, ...]] = set()
    for graph in planned:
        machine = graph.target.machine
        if not isinstance(machine, Cpu):
            continue
        for fusion in graph.all(ops.Fusion):
            if not any(isinstance(x, ops.Bilinear | ops.Attention) for x in fusion.body.nodes):
                continue
            kernel = kernel_of(graph, fusion)
            if kernel.wirings not in seen:
                seen.add(kernel.wirings)
                (schedule,) = choose_schedules.choose(kernel, graph.target, None, fusion.loc).nests
                yield workspace_bytes(kernel.nests[0], schedule, machine)
