"""The fields of a staged nest, and the values that they may have."""

from dataclasses import dataclass, replace

from ...nests.nest import Axis, Nest
from ...schedules.fields import require, require_among
from ..schedule import Vectorised
from . import windows


@dataclass(frozen=True, kw_only=True)
class Staged(Vectorised):
    """Vectors along another axis than the last, as `loops.StagedLoops` builds them."""

    lanes: str  # the axis along which the vectors lie
    inner: tuple[str, ...] = ()  # the loops that run for each vector, around those over its row
    prefetch_buffers: tuple[str, ...] = ()  # what later vectors need of these is asked for

    def serves_kind(self, kind: str) -> bool:
        return kind not in ("product", "attention", "convolution")

    def arranged(self, nest: Nest) -> Nest:
        require(can_stage(nest), "kind", self.kind, "the nest's results allow no other order")
        require_among("lanes", self.lanes, (axis.name for axis in lane_axes(nest)))
        others = [a for a in nest.axes if a.role != "row" and a.name != self.lanes]
        require_among("inner", self.inner, (axis.name for axis in others))
        if nest.kind == "scatter":
            colliding = [axis.name for axis in nest.having("split")]
            is_in_order = [name for name in self.inner if name in colliding] == colliding
            require(is_in_order, "inner", self.inner, f"it must have {colliding}, in this order")
        return across(nest, self.lanes)

    def inner_axes(self, nest: Nest) -> list[Axis]:
        axes = {axis.name: axis for axis in nest.axes}
        return [axes[name] for name in self.inner]

    def tile_bytes(self, nest: Nest) -> int:
        found = windows.find(nest, self.inner_axes(nest))
        return sum(windows.tile_bytes(found, self.width, self.width))

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        require(self.width >= 4, "width", self.width, "a tile needs at least 4")
        require(not self.outer_blocks, "outer_blocks", self.outer_blocks, "this kind has 'inner'")
        require(not self.streaming, "streaming", self.streaming, "a tile is written as usual")
        require_among("prefetch_buffers", self.prefetch_buffers, (b.name for b in nest.buffers))


def can_stage(nest: Nest) -> bool:
    """Its partial reductions become guests, and other sums are added in another order."""
    may_be_guests = all(r.may_be_guest for r in nest.reductions if r.partials)
    return may_be_guests and not (nest.factors or nest.packs_bits or nest.is_fixed)


def lane_axes(nest: Nest) -> list[Axis]:
    is_scatter = nest.kind == "scatter"
    return [a for a in nest.axes if a.role == "parallel" or (a.role == "split" and not is_scatter)]


def across(nest: Nest, lanes: str) -> Nest:
    """The nest with that axis last, and none that is split."""
    axes = [replace(a, role="parallel") if a.role == "split" else a for a in nest.axes]
    axes.sort(key=lambda axis: axis.name == lanes)
    guests = {r: nest.guests.get(r, nest.parts) for r in nest.reductions if r.partials}
    return replace(nest, axes=axes, parts=1, guests=guests)
