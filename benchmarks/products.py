"""Time matrix products of drawn shapes beside torch's own call and the limit of multiply-adds.

    python benchmarks/products.py [--seed 0] [--count 300] [--dtype float32] [--chart FILE.svg]
    python benchmarks/products.py 512x768x3072:nt 96x128x32x128:nn

A problem is [BATCHx]MxKxN, and for each operand `n` if it is row-major or `t` if it is transposed.
Both contenders are launch plans of the one product: ours generated, and torch's a call of `mm` or
`bmm`. So both allocate their result, and neither pays for `torch.compile`'s guards.
"""

import argparse
import math
import random
import statistics
import time
from typing import NamedTuple

import machine
import torch
from speed import keep_freed_memory
from torch_mlir import ir

from remelt.dialects import dtypes, melt, ops, serialize
from remelt.dialects.graph import Graph, Value
from remelt.pipelines import compiler
from remelt.tools import fma_limit
from remelt.transforms.plan_products import PlanProducts

LARGEST_SIDE, MOST_FLOPS, MOST_ELEMENTS = 8192, 3e10, 1 << 25
SAMPLE_SECONDS = 5e-4  # quicker work is repeated until it fills so long


class Problem(NamedTuple):
    shape: tuple[int, ...]  # the batch, if any, and then M, K and N
    layouts: str
    dtype: str = "float32"

    def __str__(self):
        return f"{'x'.join(map(str, self.shape))}:{self.layouts}"

    @staticmethod
    def parse(text, dtype="float32"):
        shape, _, layouts = text.partition(":")
        return Problem(tuple(map(int, shape.split("x"))), layouts or "nn", dtype)

    @property
    def flops(self):
        return 2 * math.prod(self.shape)

    def operands(self):
        *batch, m, k, n = self.shape
        dtype, found = getattr(torch, self.dtype), []
        for sides, layout in zip(((m, k), (k, n)), self.layouts, strict=True):
            x = torch.randn(*batch, *(sides[::-1] if layout == "t" else sides))
            x = (x if dtype.is_floating_point else (40 * x).clamp(-128, 127)).to(dtype)
            found.append(x.mT if layout == "t" else x)
        return found


def is_prime(n):
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))


def draw(rng, dtype):
    """Sides are spread evenly in their logarithms: a third are prime, and a third round."""

    def side(largest):
        n, kind = round(largest ** rng.random()), rng.randrange(3)
        if kind == 0:
            return next((p for p in range(n, 1, -1) if is_prime(p)), 1)
        return n if kind == 1 else n >> max(n.bit_length() - 2, 0) << max(n.bit_length() - 2, 0)

    while True:
        batch = (side(1024),) if rng.random() < 0.3 and dtype != "int8" else ()
        m, k, n = (side(LARGEST_SIDE) for _ in "mkn")
        problem = Problem((*batch, m, k, n), rng.choice("nt") + rng.choice("nt"), dtype)
        elements = math.prod(batch) * (m * k + k * n + m * n)
        if problem.flops <= MOST_FLOPS and elements <= MOST_ELEMENTS:
            return problem


def compiled(operands, library=False):
    """A function of no arguments that multiplies them."""
    dtype = dtypes.BY_TORCH_NAME[str(operands[0].dtype).removeprefix("torch.")]
    lhs, rhs = (Value(tuple(x.shape), dtype, x.stride()) for x in operands)
    result = Value((*lhs.shape[:-1], rhs.shape[-1]), dtype if dtype.is_float else dtypes.I32)
    graph = Graph("forward", [lhs, rhs], [ops.Contract([lhs, rhs], [result])], [result])
    graph.attrs = machine.HOST.attrs
    with melt.new_context():
        module = ir.Module.create()
        serialize.write(graph, ir.InsertionPoint(module.body))
        program = compiler.compile_module(module, machine.HOST, [PlanProducts(library)]).program
    run = program.load({}, torch.device("cpu"))["forward"]
    return lambda: run(list(operands))[0]


def medians(runs, seconds, rounds=5):
    """Seconds for each of `runs`, which take turns."""

    def sample(run, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats

    repeats = [1 + int(SAMPLE_SECONDS / min(sample(run, 1) for _ in range(3))) for run in runs]
    samples, end = [[] for _ in runs], time.perf_counter() + seconds
    while len(samples[0]) < rounds or time.perf_counter() < end:
        for i in random.sample(range(len(runs)), len(runs)):
            samples[i].append(sample(runs[i], repeats[i]))
    return [statistics.median(times) for times in samples]


def errors(operands, results):
    """Of each result against f64, as the root of the mean square over that of the reference."""
    a, b = (x[:8] if x.dim() == 3 else x for x in operands)
    exact = a[..., :256, :].double() @ b[..., :256].double()
    corners = (y[tuple(map(slice, exact.shape))] for y in results)
    return [float((y - exact).norm() / exact.norm().clamp(min=1e-300)) for y in corners]


class Row(NamedTuple):
    problem: Problem
    ours: float  # seconds
    torchs: float
    our_error: float
    torchs_error: float

    @property
    def speed(self):
        return self.torchs / self.ours


def measure(problem, seconds):
    operands = problem.operands()
    runs = [compiled(operands), compiled(operands, library=True)]
    return Row(problem, *medians(runs, seconds), *errors(operands, [run() for run in runs]))


def chart(rows, limit, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7.5, 4), layout="constrained")
    flops = [row.problem.flops for row in rows]
    for field, label, colour in (("torchs", "torch", "#a0a0a0"), ("ours", "Remelt", "#d9541e")):
        shares = [row.problem.flops / getattr(row, field) / limit for row in rows]
        axes.plot(flops, shares, ".", color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="operations in the product", ylabel="share of the FMA limit")
    axes.legend(frameon=False, loc="center left")
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def summary(rows, limit):
    slowest, speeds = min(rows, key=lambda row: row.speed), [row.speed for row in rows]
    lines = [
        f"FMA limit: {limit / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads",
        f"Speed / torch: geometric mean {statistics.geometric_mean(speeds):.2f}, lowest "
        f"{slowest.speed:.2f} ({slowest.problem}), {sum(x < 0.95 for x in speeds)} of {len(rows)} "
        "below 0.95",
    ]
    # An error is a random variable, which a result of a few elements says little about.
    large = [row for row in rows if row.problem.flops >= 2000 * row.problem.shape[-2]]
    if ratios := [row.our_error / row.torchs_error for row in large if row.torchs_error]:
        mean = statistics.geometric_mean(max(ratio, 1e-3) for ratio in ratios)
        lines.append(f"Error / torch's: geometric mean {mean:.2f}, highest {max(ratios):.2f}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("problems", nargs="*", help="instead of drawn ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    types = ["float32", "float64", "bfloat16", "float16", "int8"]
    parser.add_argument("--dtype", choices=types, default="float32")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing for each problem")
    parser.add_argument("--chart", help="draw the rates into this file; needs matplotlib")
    options = parser.parse_args()
    keep_freed_memory()
    rng = random.Random(options.seed)
    problems = [Problem.parse(text, options.dtype) for text in options.problems]
    limit, rows = fma_limit.measure(dtypes.F32).rate, []
    print("| problem | µs | GFLOP/s | speed / torch | error / torch's |\n|---|--:|--:|--:|--:|")
    for problem in problems or [draw(rng, options.dtype) for _ in range(options.count)]:
        rows.append(row := measure(problem, options.seconds))
        error = f"{row.our_error / row.torchs_error:.2f}" if row.torchs_error else ""
        figures = f"{row.ours * 1e6:.1f} | {problem.flops / row.ours / 1e9:.1f} | {row.speed:.2f}"
        print(f"| {problem} | {figures} | {error} |", flush=True)
    print(f"\n{summary(rows, limit)}")
    if options.chart:
        chart(rows, limit, options.chart)


if __name__ == "__main__":
    main()
