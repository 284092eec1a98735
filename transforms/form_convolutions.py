import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..dialects import dtypes, ops, sizes, table
from ..dialects.builder import Builder, rewrite
from ..dialects.graph import Graph, Node, Tagged, Value
from ..dialects.machines import Cpu
from ..dialects.ops.convolutions import GROUP_UNIT, Windowed, has_narrow_groups
from ..dialects.sizes import Shape
from .base import GraphPass

_CHAIN_TERMS = 128  # about; see `plan_products`
_WINOGRAD_CHAIN = 64  # its transforms magnify the error of a sum, so it needs shorter ones
_MOST_PART_POSITIONS = 1 << 16  # of a filter's gradient, beyond which an f32 sum visibly drifts


@dataclass(frozen=True)
class FormConvolutions(GraphPass):
    """Turn calls of ATen's convolution, and of its backward, into work for kernels.

    It takes any `melt` function that has no layouts yet. Where the machine model says that the
    library wins, which on a GPU is always, the call stays and gets a `reason`. `library=true` keeps
    them all, for a comparison.

        %y = "melt.call"(%x, %w, %bias) {target = "aten.convolution.default", ...}
    becomes
        %p = "melt.convolve"(%channels_last, %grouped_w) {strides = [1, 1], winograd = 4, ...}
        %y = "melt.elementwise"(%channels_first, %wide_bias) {fn = "add"}

    The image's gradient is a `transposed` convolution, the filter's a `melt.correlate`, and the
    bias's a sum. Only shapes decide on Winograd's method and on the order of the additions.
    `winograd=false` takes the direct method everywhere.
    """

    name = "form-convolutions"
    only_with = ops.Call
    library: bool = False
    winograd: bool = True

    def transform(self, graph: Graph) -> Graph:
        users = graph.users()

        def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if not (isinstance(node, ops.Call) and node.target in table.CONVOLUTIONS):
                return None
            call = node.clone(inputs)
            layer = _Layer.of(call, self.winograd)
            call.reason = "it was asked for" if self.library else _why_library(graph, call, layer)
            if call.reason:
                return b.add(call)
            found = _backward(b, call, layer) if _is_backward(call) else [_forward(b, call, layer)]
            return [
                b.place(new, old.strides) if _is_read_from_memory(graph, old, users[old]) else new
                for old, new in zip(node.outputs, found, strict=True)
            ]

        has_any = any(call.target in table.CONVOLUTIONS for call in graph.all(ops.Call))
        return rewrite(graph, rule) if has_any else graph


def _is_read_from_memory(graph: Graph, value: Value, users: list[Node]) -> bool:
    on_host = (x for x in users if x.role in ("memory", "host") and not isinstance(x, ops.Place))
    return value in graph.outputs or any(on_host)


class _Layer(NamedTuple):
    """What a call says, forward or backward."""

    image: Value
    weight: Value
    features: Value  # the result, or its gradient
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilations: tuple[int, ...]
    is_transposed: bool
    output_padding: tuple[int, ...]
    groups: int
    may_use_winograd: bool

    @staticmethod
    def of(call: ops.Call, may_use_winograd: bool) -> "_Layer":
        args: list[Any] = [_operand(call, x) for x in call.args]
        features = args.pop(0) if _is_backward(call) else call.output
        image, weight, _, *lists, is_transposed, extra, groups = args[:9]
        rank = weight.rank - 2
        strides, padding, dilations, extra = (
            x * rank if len(x) == 1 else x for x in (*lists, extra)
        )
        window = strides, padding, dilations, is_transposed, extra
        return _Layer(image, weight, features, *window, groups, may_use_winograd)

    @property
    def filter_shape(self) -> Shape:
        """For the convolution that is not transposed, whichever way the layer runs."""
        columns, *rest = self.weight.shape
        return self.groups, columns // self.groups, *rest


def _is_backward(call: ops.Call) -> bool:
    return "backward" in call.target


def _operand(call: ops.Call, arg: Any) -> Any:
    is_operand = isinstance(arg, Tagged) and arg.tag == "operand"
    return call.inputs[arg.value].under(ops.Place) if is_operand else arg


def _why_library(graph: Graph, call: ops.Call, layer: _Layer) -> str:
    machine = graph.target.machine
    if not isinstance(machine, Cpu):
        return "a GPU's library is faster"
    dtype, tensors = layer.image.dtype, (*call.inputs, *call.outputs)
    if not (dtype.is_float and all(x.dtype is dtype for x in tensors)):
        return "its operands are not of one float type"
    settings = *layer.weight.shape, *layer.strides, *layer.padding, *layer.dilations, layer.groups
    channels = layer.image.shape[1], layer.features.shape[1]
    if not all(type(n) is int for n in (*settings, *layer.output_padding, *channels)):
        return "its channels or its window are not static"
    limits = map(max, layer.strides, layer.dilations)
    is_overgrown = any(n >= limit for n, limit in zip(layer.output_padding, limits, strict=False))
    is_negative = min(*layer.padding, *layer.output_padding, 0) < 0
    if is_overgrown or is_negative or min(*layer.strides, *layer.dilations) < 1:
        return "the library is to refuse its settings"
    if any(0 in x.shape for x in tensors):
        return "it is empty"
    if sizes.depend_on_data(*layer.image.shape):
        return "a size of its image depends on data"
    groups, columns, depth, *taps = map(graph.estimate, layer.filter_shape)
    is_depthwise = has_narrow_groups(groups, columns, depth)
    if is_depthwise and not {columns, depth} <= set(machine.narrow_groups):
        return f"its groups have neither a few channels nor a multiple of {GROUP_UNIT}"
    if is_depthwise and 4 * groups * min(columns, depth) <= machine.lanes:
        return "its few channels would leave most lanes idle"
    spans = [(n - 1) * dilation + 1 for n, dilation in zip(taps, layer.dilations, strict=True)]
    reach = math.prod(span + stride - 1 for span, stride in zip(spans, layer.strides, strict=True))
    steps = math.prod(taps) * min(max(columns, depth), GROUP_UNIT)
    if reach > machine.widest_window or steps > machine.most_filter_steps:
        return "its window would not fit the second cache"
    if math.prod(layer.strides) > machine.most_skipped * math.prod(spans):
        return "its strides skip most of what a kernel would pack"
    if dtype.name in machine.matrix_unit_types and not is_depthwise:
        return f"the library has this processor's matrix units for {dtype}"
    has_dot_products = dtype is dtypes.BF16 and "avx512bf16" in machine.features
    if has_dot_products and not is_depthwise and _winograd(graph, layer, layer.features) < 4:
        return "the library has this processor's dot products for bf16"
    return ""


def _forward(b: Builder, call: ops.Call, layer: _Layer) -> Value:
    y = _convolve(b, layer, layer.image, call.output, layer.is_transposed)
    if (bias := _operand(call, call.args[2])) is not None:
        column = b.reshape(b.cast(bias, y.dtype), (*bias.shape, *[1] * len(layer.strides)))
        y = b.elementwise("add", y, b.broadcast(column, y.shape))
    return b.cast(y, call.output.dtype)


def _backward(b: Builder, call: ops.Call, layer: _Layer) -> list[Value]:
    gradient = layer.features

    def result(position: int, like: Value) -> Value:
        if position == 0:
            return _convolve(b, layer, gradient, like, not layer.is_transposed)
        if position == 1:
            pair = (gradient, layer.image) if layer.is_transposed else (layer.image, gradient)
            return _correlate(b, layer, *pair)
        axes = [axis for axis in range(gradient.rank) if axis != 1]
        return b.reduce("sum", b.cast(gradient, gradient.dtype.computed_in), axes)[0]

    results = zip(call.results or (0, 1, 2), call.outputs, strict=False)
    return [b.cast(b.reshape(result(i, y), y.shape), y.dtype) for i, y in results]


def _unpadded(image: Value, padding: tuple[int, ...]) -> tuple[Value, tuple[int, ...]]:
    """Zeros that were put around an image are the convolution's own padding."""
    pad = image.made_by(ops.Pad)
    if pad is None or pad.value != 0 or pad.input.rank != image.rank:
        return image, padding
    names = sizes.dims(image.rank)
    unit = {f"d{axis}": 0 for axis, size in enumerate(image.shape) if size == 1}
    before = [sizes.substitute(d - entry, unit) for d, entry in zip(names, pad.map, strict=True)]
    is_whole = all(
        isinstance(n, int) and n >= 0 and sizes.is_nonnegative(padded - own - n)
        for n, own, padded in zip(before, pad.input.shape, image.shape, strict=True)
    )
    if not is_whole or pad.input.shape[:2] != image.shape[:2]:
        return image, padding
    more = (sizes.estimate(n, {}) for n in before[2:])
    return pad.input, tuple(own + n for own, n in zip(padding, more, strict=True))


def _channels_last(b: Builder, x: Value) -> Value:
    return b.permute(x, [0, *range(2, x.rank), 1])


def _convolve(b: Builder, layer: _Layer, image: Value, like: Value, is_transposed: bool) -> Value:
    """The sums, in the shape of `like`."""
    filter_ = b.reshape(layer.weight, layer.filter_shape)
    if is_transposed:
        filter_ = b.permute(filter_, [0, 2, 1, *range(3, filter_.rank)])
    result = Value((like.shape[0], *like.shape[2:], like.shape[1]), image.dtype.computed_in)
    taps = b.graph.estimate(sizes.product(filter_.shape[3:]))
    if is_transposed:  # the most that one output has
        taps = -(-taps // math.prod(layer.strides))
    winograd, padding = _winograd(b.graph, layer, like), layer.padding
    if not is_transposed:
        image, padding = _unpadded(image, padding)
    node = ops.Convolve(
        [_channels_last(b, image), filter_],
        [result],
        strides=layer.strides,
        dilations=layer.dilations,
        padding=padding,
        transposed=is_transposed,
        chain=_WINOGRAD_CHAIN if winograd else direct_chain(taps),
        winograd=winograd,
    )
    return b.permute(_add(b, node), [0, like.rank - 1, *range(1, like.rank - 1)])


def direct_chain(taps: int) -> int:
    return 1 << (_CHAIN_TERMS // taps).bit_length()


def _correlate(b: Builder, layer: _Layer, image: Value, gradient: Value) -> Value:
    parts = _parts(b.graph, layer, gradient)
    shape = (parts, *layer.filter_shape) if parts > 1 else layer.filter_shape
    image, padding = _unpadded(image, layer.padding)
    node = ops.Correlate(
        [_channels_last(b, image), _channels_last(b, gradient)],
        [Value(shape, image.dtype.computed_in)],
        strides=layer.strides,
        dilations=layer.dilations,
        padding=padding,
        partial=parts > 1,
        winograd=_winograd(b.graph, layer, gradient),
    )
    sums = _add(b, node)
    return b.reduce("sum", sums, [0])[0] if parts > 1 else sums


def _add(b: Builder, node: Windowed) -> Value:
    """Along an axis with one tap, a stride is a slice: the kernel need not pack what it skips."""
    strides = list(node.strides)
    for axis, window in enumerate(node.windows[1:], 1):
        is_inside = not (window.is_transposed or window.may_reach_outside)
        if window.taps == 1 and is_inside:
            node.inputs[0] = b.slice(node.image, axis, 0, window.outputs, window.stride)
            strides[axis - 1] = 1
    node.strides = tuple(strides)
    return b.add(node)[0]


def _winograd(graph: Graph, layer: _Layer, features: Value) -> int:
    """The side of the tiles that take the least time, or 0 for the direct method."""
    machine = graph.target.machine
    assert isinstance(machine, Cpu)
    groups, columns, channels, *taps = map(graph.estimate, layer.filter_shape)
    if not layer.may_use_winograd or taps != [3, 3] or {*layer.strides, *layer.dilations} != {1}:
        return 0
    if min(columns, channels) < GROUP_UNIT or has_narrow_groups(groups, columns, channels):
        return 0
    batch, _, height, width = map(graph.estimate, features.shape)
    block = machine.usual_channels

    def time(side: int) -> float:
        """In multiply-adds, for each pair of a channel and a column."""
        if side == 0:
            return 9 * batch * height * width
        tiles = batch * -(-height // side) * -(-width // side)
        transforms = tiles / min(columns, block) + tiles / channels + 1
        return (side + 2) ** 2 * (tiles + machine.convolution.transform * transforms)

    return min((0, 2, 4), key=time)


def _parts(graph: Graph, layer: _Layer, gradient: Value) -> int:
    """Into how many parts the positions are cut, so that a small filter fills the machine."""
    machine = graph.target.machine
    assert isinstance(machine, Cpu)
    groups, columns, channels = map(graph.estimate, layer.filter_shape[:3])
    if has_narrow_groups(groups, columns, channels):
        groups, columns = 1, groups * columns
    shares = groups * -(-columns // machine.usual_channels) * -(-channels // machine.usual_channels)
    positions = graph.estimate(gradient.numel) // graph.estimate(gradient.shape[1])
    wanted = min(
        machine.enough_product_shares // shares, positions // machine.shortest_product_part
    )
    return max(wanted, min(positions // _MOST_PART_POSITIONS, machine.enough_parts), 1)
