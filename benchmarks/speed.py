"""Time steps on the CPU beside eager and Inductor, and print a Markdown table.

    python benchmarks/speed.py blocks [--infer] [--dynamic] [--chart FILE.svg]
    python benchmarks/speed.py shapes [--seeds 0 1 2]
    python benchmarks/speed.py models

Caches start cold. The contenders take turns in a shuffled order, so that a machine whose speed
drifts favours none, and each time is a median.
"""

import argparse
import ctypes
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial

import shapes
import torch
import workloads
from steps import Step


def keep_freed_memory():
    """Have glibc keep its pages, as tcmalloc would, so that page faults are not what is timed."""
    trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def medians(runs, rounds, at_least=0.0):
    """Milliseconds for each of `runs`."""
    samples, end = {name: [] for name in runs}, time.perf_counter() + at_least
    while rounds > 0 or time.perf_counter() < end:
        for name in random.sample(list(runs), len(runs)):
            samples[name].append(seconds(runs[name]))
        rounds -= 1
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def programs(options):
    if options.suite == "shapes":
        return {name: build for seed in options.seeds for name, build in shapes.drawn(seed).items()}
    return getattr(workloads, options.suite.upper())


def measure(build, options):
    """A row of the table, or None if Inductor cannot run the program."""
    torch._dynamo.reset()
    ways = {"eager": None}
    ways |= {b: partial(torch.compile, backend=b, dynamic=False) for b in ("remelt", "inductor")}
    if options.dynamic:
        ways["dynamic"] = partial(
            torch.compile, backend="remelt", dynamic=True, isolate_recompiles=True
        )
    steps = {name: Step(build, how, not options.infer) for name, how in ways.items()}
    first = {name: seconds(step) for name, step in steps.items() if name != "inductor"}
    try:
        first["inductor"] = seconds(steps["inductor"])
    except AssertionError:  # its own check of strides, which fails for some drawn layouts
        return None
    copy = {"copy": steps["eager"].copy_of_its_bytes()} if options.suite != "models" else {}
    times = medians(steps | copy, options.rounds, at_least=2 if copy else 15)
    row = {f"{name} ms": times[name] for name in ("eager", "inductor", *ways, *copy)}
    row["speed / best peer"] = min(times["eager"], times["inductor"]) / times["remelt"]
    row |= {f"{name} first s": first[name] for name in ("inductor", "remelt")}
    if options.suite == "models":
        row |= {f"{n} saved MiB": steps[n].saved_bytes() / 2**20 for n in ("inductor", "remelt")}
    return row


def summary(rows):
    def mean(above, below, rows=rows):
        return statistics.geometric_mean(row[above] / row[below] for row in rows)

    figures = {
        "speed / best peer": statistics.geometric_mean(row["speed / best peer"] for row in rows),
        "the worst": min(row["speed / best peer"] for row in rows),
        "speed / eager": mean("eager ms", "remelt ms"),
        "speed / Inductor": mean("inductor ms", "remelt ms"),
        "Inductor's first call / ours": mean("inductor first s", "remelt first s"),
    }
    if large := [row for row in rows if row.get("copy ms", 0) > 0.5]:
        figures["speed / copy"] = mean("copy ms", "remelt ms", large)
    if "dynamic ms" in rows[0]:
        figures["dynamic time / static"] = mean("dynamic ms", "remelt ms")
    return "Geometric means: " + ", ".join(f"{name} {x:.2f}" for name, x in figures.items())


def chart(results, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7.5, 1.2 + 0.36 * len(results)), layout="constrained")
    for shift, name, colour in ((-0.2, "inductor", "#a0a0a0"), (0.2, "remelt", "#d9541e")):
        speeds = [row["eager ms"] / row[f"{name} ms"] for row in results.values()]
        places = [i + shift for i in range(len(results))]
        bars = axes.barh(places, speeds, 0.4, color=colour, label=name.title())
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("speed relative to eager")
    axes.invert_yaxis()
    axes.legend(frameon=False)
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=["blocks", "shapes", "models"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the shapes")
    parser.add_argument("--infer", action="store_true", help="the forward alone")
    parser.add_argument("--dynamic", action="store_true", help="also with every size dynamic")
    parser.add_argument("--default-malloc", action="store_true", help="leave glibc as it is")
    parser.add_argument("--rounds", type=int, default=9, help="the fewest samples")
    parser.add_argument("--chart", help="draw the speeds into this file; needs matplotlib")
    parser.add_argument("-k", default="", help="only the workloads whose names contain this")
    options = parser.parse_args()
    if not options.default_malloc:
        keep_freed_memory()
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        os.environ["REMELT_CACHE_DIR"] = f"{cache}/remelt"
        for backend in ("inductor", "remelt"):  # imports count against no workload
            warm_up = torch.compile(lambda x: x.sin().sum(), backend=backend)
            warm_up(torch.ones(64, requires_grad=True)).backward()
        for name, build in programs(options).items():
            if options.k not in name:
                continue
            if (row := measure(build, options)) is None:
                print(f"{name} is left out: Inductor fails on it", file=sys.stderr)
                continue
            results[name] = row
            if len(results) == 1:
                print(f"| | {' | '.join(row)} |\n|---{'|--:' * len(row)}|")
            cells = (f"{x:.0f}" if x >= 100 else f"{x:#.3g}" for x in row.values())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if results:
        print(f"\n{summary(list(results.values()))}")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
