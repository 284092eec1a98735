"""`melt.attention` on tensor cores, in the manner of FlashAttention-2 (Dao, 2023).

A *pass* forms all scores once. Each of its blocks *holds* some positions of one axis, and *streams*
through the other axis a step at a time, which it sums over:

    forward          holds queries, streams keys       softmax(S) @ V
    backward         holds queries, streams keys       dQ
                     holds keys, streams queries       dK and dV, from the transposed scores

So a result's rows stay in one warp's registers until they are finished. Nothing is added
atomically, and every run gives the same bits. The passes take ranges of one launch's blocks.
"""

from ...emitter import control
from ...emitter.scope import Scope, below, exact
from ..block import Block
from .loops import PassLoops
from .schedule import Attending


def build(scope: Scope, block: Block, schedule: Attending) -> None:
    number = block.number
    for plan in schedule.plans(scope.nest):
        count = scope.first(plan.blocks)
        with control.when(below(number, count) if len(schedule.passes) > 1 else None):
            block.start_over()
            PassLoops(scope, block, plan).build(number)
        number = exact("sub", number, count)
