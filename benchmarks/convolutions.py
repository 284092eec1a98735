"""Time convolutions of drawn forms beside torch's own calls.

    python benchmarks/convolutions.py [--seed 0] [--count 100] [--dtype float32]
    python benchmarks/convolutions.py 8x64x56x56:64:3x3 4x3x224x224:64:7x7:s2:planar

A problem is IMAGE:COLUMNS:WINDOW, and then perhaps a stride `s2`, a dilation `d2`, groups `g4`,
`transposed`, or `planar` for an image that is not channels-last. The padding keeps the size.
The forward and the backward are each a launch plan, which gives the strides that torch's call does.
"""

import argparse
import math
import random
import statistics
from typing import NamedTuple

import machine
import torch
from products import medians
from speed import keep_freed_memory
from torch_mlir import ir

from remelt.dialects import dtypes, melt, ops, serialize
from remelt.dialects.builder import Builder
from remelt.dialects.graph import Graph, Tagged, Value
from remelt.pipelines import compiler
from remelt.tools import fma_limit

MOST_FLOPS, MOST_ELEMENTS = 1e10, 1 << 23
_LETTERS = {"s": "stride", "d": "dilation", "g": "groups"}


class Problem(NamedTuple):
    image: tuple[int, ...]
    columns: int
    taps: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    planar: bool = False

    def __str__(self):
        words = ["x".join(map(str, x)) for x in (self.image, [self.columns], self.taps)]
        words += (f"{x}{n}" for x, name in _LETTERS.items() if (n := getattr(self, name)) > 1)
        return ":".join([*words, *(x for x in ("transposed", "planar") if getattr(self, x))])

    @staticmethod
    def parse(text):
        words = text.split(":")
        image, (columns,), taps = (tuple(map(int, x.split("x"))) for x in words[:3])
        options = {x: True for x in words[3:] if x.isalpha()}
        options |= {_LETTERS[x[0]]: int(x[1:]) for x in words[3:] if not x.isalpha()}
        return Problem(image, columns, taps, **options)

    @property
    def settings(self):
        rank, is_patches = len(self.taps), self.stride >= max(self.taps)
        padding = tuple(0 if is_patches else (n - 1) * self.dilation // 2 for n in self.taps)
        steps = (self.stride,) * rank, padding, (self.dilation,) * rank
        return *steps, self.transposed, (0,) * rank, self.groups

    def operands(self, dtype, device="cpu"):
        """The image, the weight, and a gradient of the result."""
        sides = (self.image[1], self.columns) if self.transposed else (self.columns, self.image[1])
        shapes = self.image, (sides[0], sides[1] // self.groups, *self.taps)
        image, weight = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
        if not self.planar:
            image = image.movedim(1, -1).contiguous().movedim(-1, 1)
        return (
            image,
            weight,
            torch.randn_like(torch.convolution(image, weight, None, *self.settings)),
        )

    def flops(self, image, weight, gradient):
        places = image if self.transposed else gradient
        return 2 * places[:, 0].numel() * weight.numel()


def draw(rng):
    def spread(low, high):
        return round(low * (high / low) ** rng.random())

    def width():
        return rng.choice([spread(1, 1024), 8 * spread(1, 128), 1 << rng.randint(4, 9)])

    while True:
        rank, channels, columns = rng.choice([1, 2, 2, 2, 2, 3]), width(), width()
        side = spread(4, {1: 8192, 2: 256, 3: 32}[rank])
        groups = rng.choice([1, 1, 1, 1, 1, channels, math.gcd(channels, columns, 8)])
        problem = Problem(
            image=(spread(1, 32), channels, *[side] * rank),
            columns=channels if groups == channels > 1 else columns,
            taps=(rng.choice([1, 2, 3, 3, 3, 4, 5, 7]),) * rank,
            stride=rng.choice([1, 1, 1, 2, 2, 4]),
            dilation=rng.choice([1, 1, 1, 1, 2]),
            groups=groups,
            transposed=rng.random() < 0.15,
            planar=rng.random() < 0.5,
        )
        if side > (problem.taps[0] - 1) * problem.dilation:
            operands = problem.operands(torch.float32, "meta")
            is_small = max(x.numel() for x in operands) <= MOST_ELEMENTS
            if is_small and problem.flops(*operands) <= MOST_FLOPS:
                return problem


def contenders(operator, *args):
    """Two functions of no arguments that give what the ATen operator does: ours, and torch's."""

    def typed(x):
        dtype = dtypes.BY_TORCH_NAME[str(x.dtype).removeprefix("torch.")]
        return Value(tuple(x.shape), dtype, x.stride())

    tensors, found = [x for x in args if torch.is_tensor(x)], operator(*args)
    results = [x for x in (found if isinstance(found, tuple) else [found]) if x is not None]
    graph = Graph("forward", list(map(typed, tensors)), attrs=machine.HOST.attrs)
    places = iter(range(len(tensors)))
    tagged = tuple(Tagged("operand", next(places)) if torch.is_tensor(x) else x for x in args)
    call = ops.Call(graph.inputs, list(map(typed, results)), target=str(operator), args=tagged)
    if isinstance(found, tuple):
        call.results = tuple(i for i, x in enumerate(found) if x is not None)
    b = Builder(graph)
    graph.outputs = [b.place(y, y.strides, i) for i, y in enumerate(b.add(call))]
    with melt.new_context():
        module = ir.Module.create()
        serialize.write(graph, ir.InsertionPoint(module.body))
        program = compiler.compile_module(module, machine.HOST).program
    run = program.load({}, torch.device("cpu"))["forward"]
    return lambda: run(list(tensors)), lambda: operator(*args)


def measure(problem, dtype, seconds):
    """The operations of the forward. Our seconds and torch's, for it and for the backward."""
    image, weight, gradient = operands = problem.operands(dtype)
    aten, settings = torch.ops.aten, problem.settings
    runs = contenders(aten.convolution.default, image, weight, None, *settings)
    wanted = True, True, False
    runs += contenders(
        aten.convolution_backward.default, gradient, image, weight, None, *settings, wanted
    )
    return problem.flops(*operands), medians(runs, seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("problems", nargs="*", help="instead of drawn ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    types = ["float32", "float64", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=types, default="float32")
    parser.add_argument("--seconds", type=float, default=0.2, help="of timing for each problem")
    options = parser.parse_args()
    keep_freed_memory()
    rng, speeds = random.Random(options.seed), {}
    limit = fma_limit.measure(dtypes.F32).rate
    headings = (f"{x} µs | of the FMA limit | speed / torch" for x in ("forward", "backward"))
    print("| problem |", " | ".join(headings), "|")
    print("|---|" + "--:|" * 6)
    drawn = (draw(rng) for _ in range(options.count))
    for problem in list(map(Problem.parse, options.problems)) or drawn:
        flops, times = measure(problem, getattr(torch, options.dtype), options.seconds)
        cells = [problem]
        for work, phase, (ours, torchs) in ((1, "forward", times[:2]), (2, "backward", times[2:])):
            speeds[f"{problem}, {phase}"] = torchs / ours
            cells += (
                f"{ours * 1e6:.0f}",
                f"{work * flops / ours / limit:.2f}",
                f"{torchs / ours:.2f}",
            )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    slowest, mean = min(speeds, key=speeds.get), statistics.geometric_mean(speeds.values())
    print(f"\nSpeed / torch: geometric mean {mean:.2f}, lowest {speeds[slowest]:.2f} ({slowest})")
    print(f"{sum(speed < 0.95 for speed in speeds.values())} of {len(speeds)} are below 0.95")


if __name__ == "__main__":
    main()
