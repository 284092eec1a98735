"""Convolutions, and the gradients of their filters."""

import math
from typing import Annotated, Any, NamedTuple

from .. import sizes
from ..graph import Reference, Value
from ..schema import Operand, Operands, integer, optional, required
from .constraints import may_be_equal, require, same_dtype
from .products import Bilinear

GROUP_UNIT = 16  # channels, so that a group starts at a whole vector of any CPU
Steps = tuple[Annotated[int, integer(1, 1 << 16)], ...]


def has_narrow_groups(groups: int, columns: int, channels: int) -> bool:
    """Vectors then lie across the groups. We call all such convolutions *depthwise*."""
    return groups > 1 and math.gcd(columns, channels) % GROUP_UNIT != 0


class Phase(NamedTuple):
    """The taps that reach an output, and where the first of them reads."""

    first_tap: int
    taps: int
    offset: int


class Window(NamedTuple):
    """How a filter moves along one axis. The batch is such an axis too, with a single tap.

    Output `q * period + r` has phase `r`. Its jth tap is number `first_tap + j * tap_step`, and
    reads input `q * step + offset + j * offset_step`. Only a transposed window has several phases:
    with 3 taps, stride 2 and padding 1, an even output has tap 1 at `q`, and an odd one has tap 0
    at `q + 1` and tap 2 at `q`.
    """

    inputs: sizes.Size
    outputs: sizes.Size
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    is_transposed: bool = False

    @property
    def period(self) -> int:
        return self.stride if self.is_transposed else 1

    @property
    def step(self) -> int:
        return 1 if self.is_transposed else self.stride

    @property
    def positions(self) -> sizes.Size:
        """How many values `q` takes."""
        return sizes.ceildiv(self.outputs, self.period)

    @property
    def tap_step(self) -> int:
        return self.period // math.gcd(self.period, self.dilation)

    @property
    def offset_step(self) -> int:
        return (
            -self.tap_step * self.dilation // self.stride if self.is_transposed else self.dilation
        )

    @property
    def phases(self) -> list[Phase]:
        if not self.is_transposed:
            return [Phase(0, self.taps, -self.padding)]
        found = [Phase(0, 0, 0)] * self.stride
        for tap in range(min(self.tap_step, self.taps)):
            lead, phase = divmod(tap * self.dilation - self.padding, self.stride)
            found[phase] = Phase(tap, len(range(tap, self.taps, self.tap_step)), -lead)
        return found

    @property
    def offsets(self) -> range:
        """From the least to the greatest that any tap has."""
        if not self.is_transposed:
            return range(-self.padding, (self.taps - 1) * self.dilation - self.padding + 1)
        ends = [
            phase.offset + j * self.offset_step
            for phase in self.phases
            if phase.taps
            for j in (0, phase.taps - 1)
        ]
        return range(min(ends), max(ends) + 1)

    @property
    def may_reach_outside(self) -> bool:
        last = (self.positions - 1) * self.step + self.offsets[-1]
        return self.offsets.start < 0 or not sizes.is_nonnegative(self.inputs - 1 - last)

    def reach(self, positions: int) -> int:
        """The inputs that so many neighbouring positions span, padding included."""
        return (positions - 1) * self.step + len(self.offsets)


class Windowed(Bilinear):
    """An operation that slides a filter over an image, in one to three dimensions."""

    image = Operand()
    strides: Steps = required("for each axis of the window, the step from one output to the next")
    dilations: Steps = required("likewise, from one tap to the next")
    padding: tuple[int, ...] = required("likewise, the zeros before the image")
    winograd: int = optional("if not 0, Winograd's method gives tiles of this side, 2 or 4")

    @property
    def filter_shape(self) -> tuple[int, ...]:
        """The groups, the columns and the channels of each, and the taps along each axis."""
        raise NotImplementedError

    @property
    def features(self) -> Value:
        """The result of the convolution, or its gradient."""
        raise NotImplementedError

    @property
    def is_transposed(self) -> bool:
        return False

    @property
    def is_depthwise(self) -> bool:
        return has_narrow_groups(*self.filter_shape[:3])

    @property
    def windows(self) -> tuple[Window, ...]:
        inputs, outputs = self.image.shape[:-1], self.features.shape[:-1]
        found = [Window(inputs[0], outputs[0])]
        for axis, taps in enumerate(self.filter_shape[3:]):
            steps = self.strides[axis], self.dilations[axis], self.padding[axis]
            sides = inputs[axis + 1], outputs[axis + 1]
            found.append(Window(*sides, taps, *steps, self.is_transposed))
        return tuple(found)

    @property
    def flops(self) -> sizes.Size:
        """By the textbook, whatever Winograd's method saves."""
        places = (self.image if self.is_transposed else self.features).shape[:-1]
        return 2 * sizes.product(places) * math.prod(self.filter_shape)

    def multiply(self, torch: Any, image: Any, other: Any, shape: tuple[int, ...]) -> Any:
        """The whole result, of that `shape` and of the operands' type."""
        raise NotImplementedError

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        shape = r.shape(self.output.shape[self.partial :])
        total = self.multiply(r.torch, operands[0].double(), operands[1].double(), shape)
        return self.in_parts(r, total.to(r.dtype(self.output)))

    def _verify_window(self, filter_: sizes.Shape) -> None:
        image, features, result = self.image, self.features, self.output
        rank = len(self.strides)
        is_even = rank == len(self.dilations) == len(self.padding)
        require(is_even and 1 <= rank <= 3, "needs 1 to 3 strides, dilations and paddings alike")
        require(image.rank == features.rank == rank + 2, f"needs images of rank {rank + 2}")
        is_static = all(isinstance(n, int) and n > 0 for n in filter_)
        require(is_static and len(filter_) == rank + 3, f"needs a static filter of rank {rank + 3}")
        same_dtype(*self.inputs)
        require(image.dtype.is_float, f"is not defined on {image.dtype}")
        require(result.dtype is self.accumulator, f"sums in {self.accumulator}")
        require(result.strides == sizes.row_major(result.shape), "needs a row-major result")
        groups, columns, channels, *taps = self.filter_shape
        agree = (image.shape[-1], features.shape[-1]) == (groups * channels, groups * columns)
        agree = agree and may_be_equal(image.shape[0], features.shape[0])
        require(agree, f"cannot take {image} to {features} with a filter of {list(filter_)}")
        require(self.winograd in (0, 2, 4), "needs 'winograd' to be 2 or 4")
        is_plain = taps == [3, 3] and {*self.strides, *self.dilations} == {1}
        is_dense = is_plain and not self.is_depthwise
        require(is_dense or not self.winograd, "has 'winograd', and so must be a dense 3x3")

    def _padded(self, torch: Any, image: Any, outputs: tuple[int, ...]) -> Any:
        """With its channels first, and just the places that so many outputs read."""
        ends: list[int] = []
        for window, size, count in zip(self.windows[1:], image.shape[1:-1], outputs, strict=True):
            ends = [window.padding, window.reach(count) - window.padding - size, *ends]
        return _resized(torch, image.movedim(-1, 1), ends)


class Convolve(Windowed, name="convolve", role="root", cost=1):
    """Slides a filter over an image, as `torch.convolution` does.

    The image is N x ... x G*C, the filter is G x K x C x ..., and the result is N x ... x G*K. So
    each of the G groups takes C *channels* to K *columns*. Output `o` along an axis sums the image
    at `o * stride + t * dilation - padding` for each *tap* `t`, and the image is zero beyond its
    ends. Sums are formed in f32 or f64, which is the result's type.

    With `winograd`, a third operand may have the filter's transform: planes x C x K, for one group.
    Where a tile's results are not finite, the filter itself is used.

    The attributes fix the order of the additions, and with it every bit of the result.
    """

    filter = Operand()
    transformed = Operands(most=1)
    transposed: bool = optional(
        "input `i` adds to the outputs `i * stride + t * dilation - padding`"
    )
    chain: Annotated[int, integer(1, 1024)] = required(
        "the channels whose terms are summed from zero, and then added to those before them"
    )

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return _static(self.filter.shape)

    @property
    def features(self) -> Value:
        return self.output

    @property
    def is_transposed(self) -> bool:
        return self.transposed

    @property
    def matrix(self) -> sizes.Shape:
        return sizes.product(self.output.shape[:-1]), self.output.shape[-1]

    def verify(self) -> None:
        self._verify_window(self.filter.shape)
        require(self.chain.bit_count() == 1, "needs a 'chain' that is a power of two")
        for planes in self.transformed:
            groups, columns, channels = self.filter_shape[:3]
            shape = (self.winograd + 2) ** 2, channels, columns
            fits = self.winograd and groups == 1 and planes.dtype is self.accumulator
            require(fits and planes.shape == shape, f"cannot take {planes} for its transform")

    def multiply(self, torch: Any, image: Any, other: Any, shape: tuple[int, ...]) -> Any:
        zeros, groups = [0] * len(self.strides), other.shape[0]
        settings = self.strides, zeros, self.dilations, self.transposed, zeros, groups
        if not self.transposed:
            padded = self._padded(torch, image, shape[1:-1])
            return torch.convolution(padded, other.flatten(0, 1), None, *settings).movedim(1, -1)
        filter_ = other.transpose(1, 2).flatten(0, 1)
        whole = torch.convolution(image.movedim(-1, 1), filter_, None, *settings)
        ends: list[int] = []
        for padding, size, count in zip(self.padding, whole.shape[2:], shape[1:-1], strict=True):
            ends = [-padding, count + padding - size, *ends]
        return _resized(torch, whole, ends).movedim(1, -1)


class Correlate(Windowed, name="correlate", role="root", cost=1, recomputable=False):
    """The gradient of a convolution's filter, from its image and the gradient of its result.

    The shapes are those of a `melt.convolve` that is not transposed. The order of the additions
    depends on the schedule, and not on the number of threads.
    """

    gradient = Operand()
    partial: bool = optional("the result has an axis in front, for parts of the positions")

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return _static(self.output.shape[self.partial :])

    @property
    def features(self) -> Value:
        return self.gradient

    @property
    def matrix(self) -> sizes.Shape:
        groups, columns, *rest = self.filter_shape
        return *self.output.shape[: self.partial], groups * columns, math.prod(rest)

    def verify(self) -> None:
        self._verify_window(self.output.shape[self.partial :])
        self.verify_parts()

    def multiply(self, torch: Any, image: Any, other: Any, shape: tuple[int, ...]) -> Any:
        zeros, wanted = [0] * len(self.strides), (False, True, False)
        settings = self.strides, zeros, self.dilations, False, zeros, shape[0], wanted
        padded, like = self._padded(torch, image, other.shape[1:-1]), image.new_empty(shape)
        operands = other.movedim(-1, 1), padded, like.flatten(0, 1)
        return torch.ops.aten.convolution_backward(*operands, None, *settings)[1].reshape(shape)


def _static(shape: sizes.Shape) -> tuple[int, ...]:
    return tuple(sizes.estimate(size, {}) for size in shape)


def _resized(torch: Any, x: Any, ends: list[int]) -> Any:
    """As `pad`, which cannot cut off more than there was before it added to the other end."""
    grown = torch.nn.functional.pad(x, [max(n, 0) for n in ends])
    return torch.nn.functional.pad(grown, [min(n, 0) for n in ends])
