"""Where a first call's time goes, for a Llama of 4 layers and one of 40.

python benchmarks/scaling.py
"""

import time
from functools import partial
from unittest import mock

import torch
from steps import Step
from workloads import deep_llama

from remelt.pipelines import compiler


def first_call(layers):
    """Seconds in each pass, in all of ours together, and in the whole call."""
    times, compile_module = {}, compiler.compile_module

    def timed(*args, **kwargs):
        start = time.perf_counter()
        compiled = compile_module(*args, **kwargs)
        for name, seconds in compiled.timings.items():
            name = "upstream passes" if "convert-scf" in name or name == "cse" else name
            times[name] = times.get(name, 0) + seconds
        times["LLVM and the rest"] = time.perf_counter() - start - sum(times.values())
        times["**all passes**"] = time.perf_counter() - start
        return compiled

    torch._dynamo.reset()
    compiler._machine_code.cache_clear()
    step = Step(
        partial(deep_llama, num_hidden_layers=layers), partial(torch.compile, backend="remelt")
    )
    with mock.patch.object(compiler, "compile_module", timed):
        start = time.perf_counter()
        step()
    return times | {"**first call**": time.perf_counter() - start}


if __name__ == "__main__":
    torch.compiler.config.force_disable_caches = True
    first_call(1)  # imports
    shallow, deep = first_call(4), first_call(40)
    print("| seconds | 4 layers | 40 layers | ratio |\n|---|---|---|---|")
    for name, seconds in shallow.items():
        if deep[name] >= 0.05:
            print(f"| {name} | {seconds:.2f} | {deep[name]:.2f} | {deep[name] / seconds:.1f} |")
