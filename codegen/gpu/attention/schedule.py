"""The fields of attention's schedule, the values that they may have, and how they are chosen."""

from dataclasses import dataclass, replace
from typing import Annotated

from ....dialects import sizes
from ....dialects.machines.gpus import WARP, Gpu
from ....dialects.schema import Count
from ....dialects.sizes import Size
from ...nests.nest import Nest
from ...schedules import NestSchedule, common
from ...schedules.fields import FieldError, inside, power_of_two, require, require_among
from ..schedule import Blockwise, Mapping
from ..tensor_cores import PIECE, SIDE
from .matrices import Plan

# The rows of a warp and the step, best first. With 32 rows, a fragment that is read from shared
# memory serves two products. With 16, reading the fragments takes as long as the products do.
_SHAPES = (32, 64), (32, 32), (16, 64), (16, 32), (16, 16)


@dataclass(frozen=True, kw_only=True)
class Pass:
    """One range of a launch's blocks, which forms the scores for some of the sums."""

    sums: tuple[Count, ...]  # their positions; all are over one axis, which is streamed
    rows: Annotated[int, power_of_two(SIDE, 2 * SIDE)]  # of the other axis, that a warp holds
    step: Annotated[int, power_of_two(SIDE, 128)]  # the positions that are streamed at a time


@dataclass(frozen=True, kw_only=True)
class Attending(Blockwise):
    """Attention on tensor cores: see `attention`. With a `width` of 8, copies are asynchronous."""

    passes: tuple[Pass, ...]  # each sum is in one

    def verify(self, nest: Nest) -> None:
        NestSchedule.verify(self, nest)
        assert nest.attention is not None
        require_among("width", self.width, (1, PIECE))
        positions = range(len(nest.attention.sums))
        for number, own in enumerate(self.passes):
            with inside(f"passes[{number}]"):
                require_among("sums", own.sums, positions)
                axes = {nest.attention.sums[i].axis for i in own.sums}
                require(len(axes) <= 1, "sums", own.sums, "they are over different axes")
                require(bool(own.sums or not positions), "sums", own.sums, "it must name one")
        if not self.passes or sorted(i for own in self.passes for i in own.sums) != [*positions]:
            raise FieldError("passes", "must hold each sum once")

    def plans(self, nest: Nest) -> list[Plan]:
        assert nest.attention is not None
        return [
            Plan(
                nest,
                tuple(nest.attention.sums[i] for i in own.sums),
                self.threads // WARP,
                own.rows,
                own.step,
                uses_vectors=self.width > 1,
                is_first=number == 0,
            )
            for number, own in enumerate(self.passes)
        ]

    def zeros(self, nest: Nest) -> list[Size]:
        return []  # each access notes its own

    def extremes(self, nest: Nest) -> list[Size]:
        """The scores may be too many for 32 bits, but seldom does anything count them."""
        counts = any(scalar.kind in ("random", "philox", "bit") for scalar in nest.scalars())
        if counts or any(atom.fn for expr in nest.expressions() for atom in sizes.atoms(expr)):
            return nest.extremes
        return [*(buffer.span for buffer in nest.buffers), *(x.volume() for x in nest.factors)]

    def mapping(self, nest: Nest) -> Mapping:
        blocks = sum((plan.blocks for plan in self.plans(nest)), start=0)
        return Mapping(blocks, self.threads, 1, self.width, 1)


def choose(nest: Nest, machine: Gpu, may_assume: bool) -> Attending:
    """The general variant has the least code."""
    assert nest.attention is not None
    width = PIECE if may_assume else 1
    chosen = Attending(**common(nest), threads=machine.attention_threads, width=width, passes=())

    def fitting(sums: tuple[int, ...]) -> list[Pass]:
        options = (Pass(sums=sums, rows=rows, step=step) for rows, step in _SHAPES)
        return [x for x in options if _suits(replace(chosen, passes=(x,)).plans(nest)[0], machine)]

    groups: list[tuple[int, ...]] = []
    for axis in ("keys", "queries"):
        own = tuple(i for i, each in enumerate(nest.attention.sums) if each.axis == axis)
        if own:
            groups += [own] if fitting(own) else [(i,) for i in own]
    passes = []
    for sums in groups or [()]:
        smallest = Pass(sums=sums, rows=SIDE, step=SIDE)
        passes.append(next(iter(fitting(sums)), smallest) if may_assume else smallest)
    return replace(chosen, passes=tuple(passes))


def _suits(plan: Plan, machine: Gpu) -> bool:
    estimate = plan.nest.estimate
    fills = estimate(plan.blocks) >= machine.multiprocessors
    if plan.warp_rows > SIDE and not (fills and estimate(plan.held.extent) >= plan.block_rows):
        return False
    return (
        plan.step < 2 * max(estimate(plan.streamed.extent), SIDE)
        and plan.registers <= machine.attention_registers
        and plan.shared_bytes <= machine.portable_shared_bytes
    )
