"""What a memory budget gains and costs, and how well peaks are predicted.

    python benchmarks/memory.py budgets [--chart FILE.svg]    # peak against time, for a Llama
    python benchmarks/memory.py predictions    # for each of the models
    python benchmarks/memory.py depth          # how long the search for a budget takes
    python benchmarks/memory.py longest        # the sequence that a pretrained model trains on

A peak is the most that torch's allocator holds during a step, beyond what it held before.
"""

import argparse
import itertools
from functools import partial
from unittest import mock

import torch
from speed import keep_freed_memory, medians
from steps import Step
from workloads import MODELS, deep_llama

import remelt
from remelt.pipelines import compiler

BUDGETS = (1, None, 0.5, "100MiB", 0)
INDUCTOR_BUDGETS = (1, 0.5, 0.15, 0)
PRETRAINED, ROOM_MIB, GRAIN = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 32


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


def depth():
    torch.compiler.config.force_disable_caches = True
    timings, compile_module = {}, compiler.compile_module

    def timed(*args, **kwargs):
        compiled = compile_module(*args, **kwargs)
        timings.update(compiled.timings)
        return compiled

    print("| layers | search s | ms for each layer | all passes s |\n|--:|--:|--:|--:|")
    for layers in (12, 48, 192):
        torch._dynamo.reset()
        how = partial(torch.compile, backend="remelt", options={"memory_budget": 0.1})
        with mock.patch.object(compiler, "compile_module", timed):
            Step(partial(deep_llama, num_hidden_layers=layers), how)()
        search, total = timings["block-rows"] + timings["partition"], sum(timings.values())
        print(
            f"| {layers} | {search:.1f} | {1e3 * search / layers:.0f} | {total:.1f} |", flush=True
        )


def longest_sequence(loss, parameters, length, most):
    """The peak grows about linearly, so each guess comes from the two nearest runs."""

    def peak_at(length):
        tokens = torch.randint(1000, (1, length))
        torch._dynamo.maybe_mark_dynamic(tokens, 1)
        if not peaks:
            torch.autograd.grad(loss(tokens), parameters)
        peaks[length] = peak_mib(lambda: torch.autograd.grad(loss(tokens), parameters))

    peaks = {}
    peak_at(length)
    guess = length // 2
    while guess not in peaks:
        peak_at(guess)
        (a, low), (b, high) = sorted(sorted(peaks.items(), key=lambda x: abs(x[1] - ROOM_MIB))[:2])
        exact = a + (ROOM_MIB - low) * (b - a) / max(high - low, 1)
        guess = min(max(int(exact) // GRAIN, 1) * GRAIN, 2 * max(peaks), most)
        if peaks.get(guess, 0) > ROOM_MIB and guess > GRAIN:
            guess -= GRAIN
    return max((x for x in peaks.items() if x[1] <= ROOM_MIB), default=(0, 0))


def longest():
    import transformers

    ours = partial(torch.compile, backend="remelt")
    print("| | tokens | peak MiB |\n|---|--:|--:|")
    for name, how, is_checkpointed, length in (
        ("eager", lambda fn: fn, False, 512),
        ("eager, checkpointed by hand", lambda fn: fn, True, 1024),
        ("Inductor", torch.compile, False, 512),
        ("Inductor, checkpointed by hand", torch.compile, True, 1024),
        ("Remelt", ours, False, 1024),
        ("Remelt, `memory_budget=0`", partial(ours, options={"memory_budget": 0}), False, 4096),
    ):
        torch._dynamo.reset()
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        model.train()
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        loss = how(lambda x, model=model: model(x, labels=x, use_cache=False).loss)
        most = model.config.max_position_embeddings
        tokens, peak = longest_sequence(loss, list(model.parameters()), length, most)
        print(f"| {name} | {tokens:,} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["budgets", "predictions", "depth", "longest"])
    parser.add_argument("--chart", help="draw peak against time into this file; needs matplotlib")
    options = parser.parse_args()
    keep_freed_memory()
    others = {"predictions": predictions, "depth": depth, "longest": longest}
    others.get(options.what, partial(budgets, options.chart))()
