"""The fields of a convolution's schedule, and the values that they may have."""

from dataclasses import dataclass
from typing import Annotated

from ....dialects import sizes
from ....dialects.ops.convolutions import GROUP_UNIT
from ....dialects.schema import integer
from ...nests.nest import ALIGNED_KINDS, CHANNEL, Axis, Convolution, Nest
from ...schedules.fields import Flag, require, require_among, require_length
from ..products.schedule import Side
from ..schedule import Vectorised


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How an operand is read while it is packed."""

    along: str  # the axis along which its vectors lie
    ahead: Annotated[int, integer(0, 64)] = 0  # if not 0, it is prefetched, by so many runs


@dataclass(frozen=True, kw_only=True)
class Convolving(Vectorised):
    """A convolution or its filter's gradient. The common fields are for the epilogue."""

    tile: tuple[Annotated[int, integer(1, 512)], ...]  # the rows and columns that registers hold
    steps_ahead: Annotated[int, integer(0, 64)] = 0  # by which a tile prefetches its vectors
    box: tuple[Side, ...]  # its positions along the batch, and along each axis of the window
    depth: Side  # the channels of a block
    columns: Side  # of a block
    loading: tuple[Loading, ...]  # for the image, and for the filter or the gradient
    direct: Flag = False  # tiles read the filter's panels, or its transform's, where they lie
    lookahead: Annotated[int, integer(0, 8)] = 0  # lines of the next such panel, in each step
    in_place: Flag = False  # tiles read the image where it lies, and no patch is packed
    by_boxes: Flag = False  # a thread's items go through a box's columns before the next box
    planar: Flag = False  # the patch has a plane for each channel, and is not channels-last

    @property
    def trip(self) -> int:
        """The columns that the epilogue takes at a time."""
        return self.width * max(1, *(sweep.unroll for sweep in self.sweeps))

    def verify(self, nest: Nest) -> None:
        super().verify(nest)
        own = nest.convolution
        assert own is not None
        problem = f"the epilogue may take at most {GROUP_UNIT} columns at a time"
        require(self.trip <= GROUP_UNIT, "width", self.width, problem)
        require_length("tile", self.tile, 2, "side")
        require_length("box", self.box, len(own.windows), "axis")
        require_length("loading", self.loading, 2, "operand")
        for number, factor in enumerate(own.factors):
            allowed = [axis.name for axis in loadable_axes(own, factor)]
            require_among(f"loading[{number}].along", self.loading[number].along, allowed)
        if own.winograd:
            is_whole = all(side % own.winograd == 0 for side in self.box[1:])
            require(is_whole, "box", self.box, f"must hold whole tiles of {own.winograd}")
        if self.planar:
            is_possible = self.loading[0].along == "width" and not (
                own.winograd or own.is_depthwise
            )
            require(is_possible, "planar", True, "the patch's vectors must lie along its channels")
        if self.in_place:
            problem = "it needs an image in memory, which no window leaves"
            require(image_strides(own) is not None, "in_place", True, problem)
        unit = depth_unit(own)
        is_cut = self.depth < own.channels and self.depth % unit == 0
        problem = f"must be all {own.channels} channels, or fewer that are a multiple of {unit}"
        require(is_cut or self.depth == own.channels, "depth", self.depth, problem)


def depth_unit(own: Convolution) -> int:
    return max(own.chain or 1, GROUP_UNIT)


def image_strides(own: Convolution) -> tuple[int, ...] | None:
    """In bytes, for each axis of an image that tiles could read where it lies."""
    image, load = own.factors[0], own.factors[0].stores[0].value
    if own.is_gradient or own.is_depthwise or own.winograd or load.dtype is not own.total:
        return None
    is_inside = not any(x.is_transposed or x.may_reach_outside for x in own.windows)
    if load.kind != "load" or load.needs or not is_inside:
        return None
    slopes = (0 if x.extent == 1 else sizes.slope(load.exprs[0], x.name) for x in image.axes)
    strides = tuple(n * load.dtype.bytes for n in slopes if isinstance(n, int) and n >= 0)
    return strides if len(strides) == len(image.axes) else None


def vector_axis(own: Convolution, factor: Nest) -> Axis:
    """The one along which it has vectors once it is packed, unless it is planar."""
    if factor is own.factors[0] or own.is_gradient:
        return factor.axes[-1]
    return factor.axes[1]


def loadable_axes(own: Convolution, factor: Nest) -> list[Axis]:
    """Along any but the first of these, a vector may start anywhere. Some scalars forbid that."""
    first, scalars = vector_axis(own, factor), factor.scalars()
    if any(scalar.kind in ALIGNED_KINDS for scalar in scalars):
        return [first]
    offsets = [scalar.exprs[0] for scalar in scalars if scalar.kind == "load"]
    inner = (axis for axis in factor.axes if axis.name in ("width", CHANNEL, "tap"))
    others = (axis for axis in inner if axis is not first and axis.extent != 1)
    if own.is_depthwise and factor is own.factors[0]:
        others = (axis for axis in others if axis.name == "width")
    return [first, *(a for a in others if all(sizes.slope(x, a.name) is not None for x in offsets))]
