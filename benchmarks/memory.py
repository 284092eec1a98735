"""Peak memory against time for a 12-layer Llama, and the predicted peak of each model.

    python benchmarks/memory.py budgets [--chart FILE.svg]
    python benchmarks/memory.py predictions

A peak is the most that torch's allocator holds during a step, beyond what it held before.
"""

import argparse
import itertools
from functools import partial

import torch
from speed import keep_freed_memory, medians
from steps import Step
from workloads import MODELS, deep_llama

import remelt

BUDGETS = (1, None, 0.5, "130MiB", 0)
INDUCTOR_BUDGETS = (1, 0.5, 0.15, 0)


def peak_mib(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) / 2**20


def by_hand(loss):
    loss.model.gradient_checkpointing_enable({"use_reentrant": False})
    return loss


def contenders():
    compile_ = partial(torch.compile, dynamic=False, isolate_recompiles=True)
    yield ("eager", ""), Step(deep_llama)
    yield ("checkpointed by hand", ""), Step(deep_llama, by_hand)
    for budget in BUDGETS:
        how = partial(compile_, backend="remelt", options={"memory_budget": budget})
        yield ("Remelt", "default" if budget is None else budget), Step(deep_llama, how)
    for budget in INDUCTOR_BUDGETS:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            yield ("Inductor", budget), Step(deep_llama, compile_)


def budgets(chart):
    torch._dynamo.config.recompile_limit = 16
    steps = {}
    for key, step in contenders():
        step()
        steps[key] = step
    peaks, times = {key: peak_mib(step) for key, step in steps.items()}, medians(steps, rounds=7)
    print("| | budget | peak MiB | step ms |\n|---|---|--:|--:|")
    for key in steps:
        print(f"| {key[0]} | {key[1]} | {peaks[key]:.0f} | {times[key]:.0f} |")
    if chart:
        draw(peaks, times, chart)


def draw(peaks, times, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    colours = iter(["black", "#2a6fb0", "#d9541e", "#909090"])
    for name, group in itertools.groupby(peaks, key=lambda key: key[0]):
        keys = list(group)
        points = [(peaks[key], times[key]) for key in keys]
        axes.plot(*zip(*points, strict=True), "o-", color=next(colours), label=name)
        for key, point in zip(keys, points, strict=True):
            axes.annotate(key[1], point, xytext=(5, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="peak memory of a step, MiB", ylabel="time of a step, ms", xlim=0)
    axes.legend(frameon=False)
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def predictions():
    print("| | predicted MiB | measured MiB |\n|---|--:|--:|")
    for name, build in MODELS.items():
        torch._dynamo.reset()
        step = Step(build)
        report = remelt.explain(step.fn, *step.args)
        predicted = (report.peak - report.workspace) / 2**20  # the allocator does not see that
        step.fn = torch.compile(step.fn, backend="remelt", dynamic=False)
        step()
        print(f"| {name} | {predicted:.0f} | {peak_mib(step):.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["budgets", "predictions"])
    parser.add_argument("--chart", help="draw peak against time into this file; needs matplotlib")
    options = parser.parse_args()
    keep_freed_memory()
    budgets(options.chart) if options.what == "budgets" else predictions()
