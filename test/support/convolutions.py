"""Convolutions of drawn sizes and forms, beside the same in f64."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from remelt.codegen.cpu.convolutions.schedule import Convolving, Loading, depth_unit, loadable_axes

from support.attention import step
from support.products import Generated, in_parallel

# Of the largest element. Winograd's method is the least exact in f32; 16 bits round the result.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SURROUNDINGS = ("nothing", "relu", "norm", "norm before", "padding before", "residual")


@dataclass(frozen=True)
class Case:
    batch: int = 2
    channels: int = 20  # of each group
    columns: int = 24
    size: tuple = (11, 13)
    taps: tuple = (3, 3)
    strides: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilations: tuple = (1, 1)
    groups: int = 1
    is_transposed: bool = False
    extra: int = 0  # the output padding, where a stride allows it
    has_bias: bool = True
    channels_last: tuple = (False, False)  # for the image, and for the filter
    surrounding: str = "nothing"
    dtype: torch.dtype = torch.float32

    def arguments(self):
        pair = self.groups * self.columns, self.channels
        if self.is_transposed:
            pair = self.groups * self.channels, self.columns
        shapes = (self.batch, self.groups * self.channels, *self.size), (*pair, *self.taps)
        found = [torch.randn(shape) for shape in shapes]
        for number, is_last in enumerate(self.channels_last):
            if is_last:
                found[number] = found[number].movedim(1, -1).contiguous().movedim(-1, 1)
        for x in found[1:]:
            x /= x[0].numel() ** 0.5
        bias = torch.randn(self.groups * self.columns) if self.has_bias else None
        return [x if x is None else x.to(self.dtype).requires_grad_() for x in (*found, bias)]

    def __call__(self, x, weight, bias):
        if self.surrounding == "norm before":
            x = F.hardswish(F.batch_norm(x, None, None, training=True))
        elif self.surrounding == "padding before":
            x = F.pad(x, (2, 1), value=0.5)
        extra = [min(self.extra, stride - 1) * self.is_transposed for stride in self.strides]
        settings = self.strides, self.padding, self.dilations, self.is_transposed, extra
        y = torch.convolution(x, weight, bias, *settings, self.groups)
        if self.surrounding == "norm":
            return F.batch_norm(y, None, None, training=True).tanh() + y
        if self.surrounding == "residual" and x.shape == y.shape:
            return x + y
        return y.relu().square() if self.surrounding == "relu" else y

    def exactly(self, *arguments):
        return self(*(x if x is None else x.double() for x in arguments))


def draw(rng):
    rank = rng.choice([1, 2, 2, 2, 3])

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    kind = rng.choice(["dense", "dense", "3x3", "3x3", "depthwise", "groups"])
    case = Case(
        batch=rng.randint(1, 3),
        channels=rng.choice([1, 3, 8, 16, 17, 40, 64, 150]),
        columns=rng.choice([1, 5, 16, 24, 50, 64, 130]),
        taps=each(1, 2, 3, 3, 4, 5),
        strides=each(1, 1, 2, 2, 3),
        padding=each(0, 0, 1, 1, 2, 4),
        dilations=each(1, 1, 1, 2, 3),
        is_transposed=rng.random() < 0.25,
        extra=rng.randint(0, 2),
        has_bias=rng.random() < 0.5,
        channels_last=(rng.random() < 0.5, rng.random() < 0.3),
        dtype=rng.choice([*[torch.float32] * 4, *TOLERANCES]),
    )
    if kind == "3x3":
        rank, sides = 2, [rng.choice([16, 33, 64, 72, 144]) for _ in "ck"]
        case = replace(
            case, taps=(3, 3), strides=(1, 1), dilations=(1, 1), padding=each(0, 1, 1, 2)
        )
        case = replace(case, channels=sides[0], columns=sides[1])
    elif kind == "depthwise":
        channels, columns = rng.choice([(1, 1), (1, 1), (1, 2), (2, 1), (4, 4), (4, 2), (1, 4)])
        case = replace(case, channels=channels, columns=columns, groups=rng.choice([5, 16, 30, 99]))
    elif kind == "groups":
        case = replace(case, channels=rng.choice([16, 32]), columns=rng.choice([16, 48]), groups=3)
    if case.dtype.itemsize > 2:  # or the steps before the last would round too
        case = replace(case, surrounding=rng.choice(SURROUNDINGS))
    return resized(rng, case)


def resized(rng, case):
    """With an image for which the result is not empty."""
    longest, size = {1: 700, 2: 40, 3: 9}[len(case.taps)], []
    limits = [rng.choice([3, longest]) for _ in case.taps]
    if rng.random() < 0.2:  # a long line, whose boxes have a single place on the other axes
        limits = [*[2] * (len(limits) - 1), 600]
    for taps, padding, dilation, limit in zip(
        case.taps, case.padding, case.dilations, limits, strict=True
    ):
        span = (taps - 1) * dilation + 1
        least = 2 * padding + 2 - span if case.is_transposed else span - 2 * padding + 3
        size.append(max(least, 2) + rng.randrange(limit))
    return replace(case, size=tuple(size))


def scrambled(rng, schedule, nest, machine):
    """A drawn schedule for a kernel with a convolution, with small blocks so that it has many."""
    own, (chosen,) = nest.convolution, schedule.nests
    if isinstance(chosen, Convolving):
        lanes, unit = machine.vector_bits // own.total.bits, own.winograd or 1
        width = lanes * (1 if own.is_depthwise else rng.randint(1, 3))
        options = ([axis.name for axis in loadable_axes(own, x)] for x in own.factors)
        loading = tuple(Loading(along=rng.choice(x), ahead=rng.randint(0, 2)) for x in options)
        may_be_planar = loading[0].along == "width" and not (own.winograd or own.is_depthwise)
        chosen = replace(
            chosen,
            tile=(rng.randint(1, 9), width),
            box=(rng.randint(1, 2), *(unit * rng.randint(1, 7) for _ in own.windows[1:])),
            depth=min(depth_unit(own) * rng.randint(1, 2), own.channels),
            columns=math.lcm(width, chosen.trip) * rng.randint(1, 2),
            loading=loading,
            planar=may_be_planar and rng.random() < 0.5,
        )
    return replace(schedule, nests=(chosen,), parallel_work=0)


def assert_near(got, expected):
    for mine, exact in zip(got, expected, strict=True):
        tolerance = TOLERANCES[mine.dtype] * max(float(exact.detach().abs().max()), 1)
        torch.testing.assert_close(mine.double(), exact.double(), rtol=0, atol=tolerance)


@torch._dynamo.config.patch(specialize_int=True)  # as a module's settings are
def check_case(case, target="cpu", dynamic=False, fence="after", others=(), edit=in_parallel):
    """It is generated, near the exact result, and alike on any number of threads.

    With dynamic sizes, the `others` are cases that the same code then runs.
    """
    compiled = Generated(case.__call__, target, dynamic, fence, edit)
    for each in (case, *others):
        arguments = each.arguments()
        if dynamic:  # as a module's are
            for x in filter(torch.is_tensor, arguments[1:]):
                torch._dynamo.mark_static(x)
        compiled.threads = 1
        got = step(compiled, arguments)
        assert_near(got, step(each.exactly, arguments))
        compiled.threads = 3
        assert all(map(torch.equal, got, step(compiled, arguments)))
    assert not compiled.report.fallbacks
    reasons = [each.reason for each in compiled.report.products]
    assert reasons and all(not why or "for bf16" in why for why in reasons), reasons
    return compiled
