"""Compare the CPU's cost model with measured times, and show where it errs.

    python benchmarks/cost_model.py [--seeds 0 1 2] [-k pooling] [--fit]

Each large loop nest of the programs in `shapes.py` is timed under several schedules, with cold
caches. A row gives the one that the model chooses, its predicted and measured times, and its
*regret*: that time over the fastest's. `--fit` prints the `NestCosts` that suit this host best.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import shapes
import torch
from accounts import timed_launches
from speed import keep_freed_memory
from steps import Step

from remelt.codegen.cpu import choice, estimates, kernels
from remelt.codegen.cpu.staging import choice as staging
from remelt.dialects.machines import Cpu
from remelt.frontend.backend import compile_dynamo_graph
from remelt.frontend.options import Options
from remelt.frontend.report import Report

MOST_CANDIDATES = 5
SMALLEST = 400_000  # points of a nest
ROUNDS = 9
NOT_FITTED = "byte", "vector", "hidden_share", "worth_staging"


class Sample(NamedTuple):
    nest: object
    machine: Cpu
    position: int  # among the nest's candidates
    is_chosen: bool
    text: str
    milliseconds: float


def candidates(nest, machine):
    return [*choice.usual_candidates(nest, machine), *staging.candidates(nest, machine)]


def compiled(build, rank):
    """A step whose nests take their candidates of that rank, and what each kernel has taken."""
    taken, by_kernel = {}, {}
    choose, add = choice._choose_nest, kernels.CpuKernels.add

    def forced(nest, machine):
        own = choose(nest, machine)
        if nest.estimate(nest.volume()) < SMALLEST:
            return own
        found = list(enumerate(candidates(nest, machine)))
        usual = len(list(choice.usual_candidates(nest, machine)))
        found[usual:] = sorted(found[usual:], key=lambda pair: pair[1])
        if rank >= len(found):
            return own
        schedule = found[rank][1].build()
        across = f" across {schedule.lanes}" if schedule.kind == "staged" else ""
        text = f"{schedule.kind}{across} x{schedule.width}"
        taken[id(nest)] = nest, machine, found[rank][0], schedule == own, text
        return schedule

    def noted(self, launch, kernel, schedule):
        if len(kernel.nests) == 1 and id(kernel.nests[0]) in taken:
            by_kernel[launch.kernel] = taken[id(kernel.nests[0])]
        add(self, launch, kernel, schedule)

    backend = partial(compile_dynamo_graph, options=Options.parse(None), report=Report())
    step = Step(build, partial(torch.compile, backend=lambda *x: backend(*x), dynamic=False))
    with (
        mock.patch.object(choice, "_choose_nest", forced),
        mock.patch.object(kernels.CpuKernels, "add", noted),
        timed_launches() as spent,
    ):
        step()
    return step, spent, by_kernel


def samples_of(build, evict):
    """For each nest, a sample of each candidate."""
    torch._dynamo.reset()
    variants = []
    for rank in range(MOST_CANDIDATES):
        if not (variant := compiled(build, rank))[2]:
            break
        variants.append(variant)
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for rank, (step, spent, by_kernel) in enumerate(variants):
            evict()
            spent.clear()
            step()
            for kernel in by_kernel.keys() & spent.keys():
                times[rank, kernel].append(spent[kernel])
    found = defaultdict(list)
    for (rank, kernel), each in times.items():
        sample = Sample(*variants[rank][2][kernel], statistics.median(each))
        found[id(sample.nest)].append(sample)
    return list(found.values())


def instructions(sample, costs):
    machine = replace(sample.machine, nest=costs)
    return candidates(sample.nest, machine)[sample.position].instructions


def predicted(sample, costs):
    """In instructions. Arithmetic and memory overlap, but not fully."""
    memory = estimates.of_memory(sample.nest, sample.machine)
    return float(np.hypot(instructions(sample, costs), memory))


def fit(samples):
    """By Gauss and Newton on logarithms, with a slight pull towards the present costs."""
    costs = samples[0].machine.nest
    names = [name for name in costs._fields if name not in NOT_FITTED]
    nothing = costs._replace(**dict.fromkeys(names, 0))
    base = np.array([instructions(x, nothing) for x in samples])
    units = [[instructions(x, nothing._replace(**{name: 1})) for name in names] for x in samples]
    units = np.array(units) - base[:, None]
    memory = np.array([estimates.of_memory(x.nest, x.machine) for x in samples])
    measured = np.log([x.milliseconds for x in samples])
    start = np.log([*(getattr(costs, name) for name in names), 1.0])

    def errors(logs):
        weights = np.exp(logs)
        gaps = np.log(np.hypot(base + units @ weights[:-1], memory * weights[-1])) - measured
        return np.concatenate([gaps - gaps.mean(), 0.3 * (logs - start)])

    logs = start.copy()
    for _ in range(50):
        slopes = [(errors(logs + 1e-4 * step) - errors(logs)) / 1e-4 for step in np.eye(len(logs))]
        logs -= 0.5 * np.linalg.lstsq(np.array(slopes).T, errors(logs), rcond=None)[0]
    *weights, byte = (float(f"{x:.2g}") for x in np.exp(logs))
    return costs._replace(
        **dict(zip(names, weights, strict=True)), byte=round(byte * costs.byte, 2)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("-k", default="", help="only the programs whose names contain this")
    parser.add_argument("--fit", action="store_true", help="fit the costs to these times")
    options = parser.parse_args()
    keep_freed_memory()
    source = torch.rand(12_000_000)
    evict = partial(torch.empty_like(source).copy_, source)
    programs = (pair for seed in options.seeds for pair in shapes.drawn(seed).items())
    nests = [(n, x) for n, build in programs if options.k in n for x in samples_of(build, evict)]
    samples = [sample for _, each in nests for sample in each]
    guesses = {id(x): predicted(x, x.machine.nest) for x in samples}
    rate = statistics.geometric_mean(x.milliseconds / guesses[id(x)] for x in samples)
    print(
        "| program | loops | chosen | predicted ms | ms | fastest | regret |\n" + "|---" * 7 + "|"
    )
    regrets = []
    for name, each in nests:
        best = min(each, key=lambda x: x.milliseconds)
        for own in (x for x in each if x.is_chosen):
            regrets.append(own.milliseconds / best.milliseconds)
            loops = ", ".join(f"{axis.role} {axis.extent}" for axis in own.nest.axes)
            times = f"{guesses[id(own)] * rate:.2f} | {own.milliseconds:.2f}"
            print(f"| {name} | {loops} | {own.text} | {times} | {best.text} | {regrets[-1]:.2f} |")
    factors = np.exp(np.abs(np.log([x.milliseconds / guesses[id(x)] / rate for x in samples])))
    print(f"\n{len(samples)} schedules of {len(regrets)} nests")
    print(
        f"Predictions are off by a factor of {np.median(factors):.2f}, at worst {max(factors):.1f}"
    )
    print(f"The regret is {statistics.geometric_mean(regrets):.2f}, at worst {max(regrets):.2f}")
    if options.fit:
        print(fit(samples))


if __name__ == "__main__":
    main()
