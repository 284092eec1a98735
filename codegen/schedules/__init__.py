"""A schedule: every decision about how one kernel's loop nests run on a machine.

`choose-schedules` writes it on the fusion, and `lower-kernels` obeys it. This package has what the
targets share. Each adds its own fields in its `schedule.py`, and chooses them in its `choice.py`.
A schedule may have been edited, so it is verified before any code is built from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from ...dialects import dtypes, sizes
from ...dialects.machines import Machine
from ...dialects.sizes import Size
from ..nests import sweeps
from ..nests.nest import Axis, Nest, Scalar
from .fields import inside, power_of_two, require, require_among, require_length

INDEX_MARGIN = 1 << 22  # how far past a tensor's end the index of a masked lane may lie
NARROW_INDICES = 2**31 - INDEX_MARGIN  # 32 bits serve tensors that span fewer elements


class Tiling(NamedTuple):
    """Loads that are strided along the last axis, but contiguous along the axis `across`."""

    across: Axis
    loads: list[Scalar]


@dataclass(frozen=True, kw_only=True)
class NestSchedule:
    """Every nest has these fields. Its `kind` says which subclass has the others."""

    serves: ClassVar[str] = ""  # for a kind that is a choice, the kind of nest that it suits

    kind: str  # what sort of work the nest is; only "transpose" and "staged" are choices
    index_width: Annotated[int, power_of_two(32, 64)]  # the bits of an index
    loops: tuple[str, ...]  # the axes, outermost first; outer parallel ones may change places

    def verify(self, nest: Nest) -> None:
        """Raise `FieldError` unless right code can be built for `nest`, as `applied` gives it."""
        require(
            self.serves_kind(nest.kind), "kind", self.kind, f"the nest is of kind '{nest.kind}'"
        )

    def serves_kind(self, kind: str) -> bool:
        return kind == (self.serves or self.kind)

    def arranged(self, nest: Nest) -> Nest:
        """The nest as its code is to see it."""
        return nest

    def tiling(self, nest: Nest) -> Tiling | None:
        return None

    def extremes(self, nest: Nest) -> list[Size]:
        """No index exceeds the largest of these by more than `INDEX_MARGIN`."""
        return nest.extremes

    def largest_index(self, nest: Nest) -> int:
        """At the sizes that were traced. The launch checks those that it is given."""
        return max(map(nest.estimate, self.extremes(nest)))

    def applied(self, nest: Nest) -> Nest:
        """The nest with its loops in this order, and indices of this width."""
        axes = {str(axis): axis for axis in nest.axes}
        is_order = sorted(self.loops) == sorted(axes)
        require(is_order, "loops", self.loops, f"the nest has the loops {list(axes)}")
        ordered = [axes[loop] for loop in self.loops]
        moved = [old for old, new in zip(nest.axes, ordered, strict=True) if old is not new]
        may_move = all(axis.role == "parallel" and axis is not nest.axes[-1] for axis in moved)
        require(may_move, "loops", self.loops, "only outer parallel loops may change places")
        index = dtypes.I32 if self.index_width == 32 else dtypes.I64
        result = self.arranged(replace(nest, axes=ordered, index=index))
        self.verify(result)
        if self.index_width == 32:
            largest = self.largest_index(nest)
            require(largest < NARROW_INDICES, "index_width", 32, f"indices reach {largest}")
        return result


def common(nest: Nest, tiling: Tiling | None = None) -> dict[str, Any]:
    """The fields with which every choice starts. Indices are narrowed once the rest is chosen."""
    fields = {"kind": nest.kind, "index_width": 64, "loops": tuple(map(str, nest.axes))}
    if tiling is None:
        return fields
    tiled = tuple(load.name for load in tiling.loads)
    return fields | {"kind": "transpose", "across": tiling.across.name, "tiled": tiled}


@dataclass(frozen=True, kw_only=True)
class KernelSchedule:
    """The attribute `schedule` of a fusion. Each target has a subclass."""

    kinds: ClassVar[dict[str, type[NestSchedule]]]

    nests: tuple[NestSchedule, ...]  # one for each loop nest of the fusion
    general: tuple[NestSchedule, ...] = ()  # on a GPU, likewise for the kernel's general variant


def apply_all(field: str, schedules: Sequence[NestSchedule], nests: Sequence[Nest]) -> list[Nest]:
    require_length(field, schedules, len(nests), "nest")
    applied = []
    for number, (schedule, nest) in enumerate(zip(schedules, nests, strict=True)):
        with inside(f"{field}[{number}]"):
            applied.append(schedule.applied(nest))
    return applied


def verified_sweeps(nest: Nest, keep: Sequence[str]) -> list[sweeps.Sweep]:
    require_among("keep", keep, nest.named_scalars)
    plan = sweeps.plan_sweeps(nest, keep)
    kept = sweeps.kept_names(plan)
    for number, name in enumerate(keep):
        require(name in kept, f"keep[{number}]", name, "no later sweep would rebuild it")
    return plan


@dataclass(frozen=True, kw_only=True)
class Transposing(NestSchedule):
    """A nest without reductions, some of whose loads pass through tiles and are not gathered."""

    across: str  # the axis along which the tiled loads are contiguous
    tiled: tuple[str, ...]  # the loads that pass through tiles

    def verify(self, nest: Nest) -> None:
        options = {tiling.across.name: tiling.loads for tiling in _tilings(nest)}
        require(bool(options), "kind", self.kind, "the nest has no load to transpose")
        require_among("across", self.across, options)
        require(bool(self.tiled), "tiled", self.tiled, "it must name a load")
        require_among("tiled", self.tiled, (s.name for s in options[self.across]))

    def tiling(self, nest: Nest) -> Tiling:
        across = next(axis for axis in nest.axes if axis.name == self.across)
        return Tiling(across, [nest.named_scalars[name] for name in self.tiled])


def _tilings(nest: Nest) -> list[Tiling]:
    if nest.reductions or len(nest.having("parallel")) < len(nest.axes):
        return []
    *outer, last = nest.axes
    loads = [s for s in nest.scalars() if s.kind == "load" and not s.needs]
    strided = [s for s in loads if sizes.slope(s.exprs[0], last.name) not in (0, 1, None)]
    found = ((a, [s for s in strided if sizes.slope(s.exprs[0], a.name) == 1]) for a in outer)
    return [Tiling(axis, loads) for axis, loads in found if loads]


def choose_tiling(nest: Nest, machine: Machine) -> Tiling | None:
    """The axis that serves most loads, if the tiles would not be nearly empty."""

    def is_long(axis: Axis) -> bool:
        return nest.estimate(axis.extent) >= machine.shortest_vector_loop

    options = [tiling for tiling in _tilings(nest) if is_long(tiling.across)]
    if not options or not is_long(nest.axes[-1]):
        return None
    best = max(options, key=lambda tiling: len(tiling.loads))
    return Tiling(best.across, best.loads[: machine.most_tiles])
