"""Say where the time of each model's training step goes, beside eager's step and the FMA limit.

    python benchmarks/accounts.py [--default-malloc] [--kernels 12] [MODEL ...]

Each launch is timed. "Between" is the rest of the step: Python, allocation, autograd and any calls
of ATen. "At the limit" is the time of the multiply-adds that the definitions have, from registers.
Winograd's method and masked attention do fewer.
"""

import argparse
import contextlib
import resource
import statistics
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

import torch
import workloads
from speed import keep_freed_memory, seconds
from steps import Step, error
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from remelt.dialects import dtypes
from remelt.runtime.launchers import cpu
from remelt.runtime.launchers.cpu import CpuKernels
from remelt.tools import fma_limit

KINDS = "product", "convolution", "attention", "other kernels"
ROUNDS = 5
MODELS = workloads.MODELS | workloads.MORE_MODELS


def operations(step):
    def backward(gradient, image, weight, *settings, out_shape):
        """Torch's own formula overlooks the groups."""
        is_transposed, wanted = settings[4], settings[-1]
        places = image if is_transposed else gradient
        return 2 * places.numel() // places[1] * weight.numel() * sum(wanted[:2])

    mapping = {torch.ops.aten.convolution_backward: backward}
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(custom_mapping=mapping, display=False) as mode,
    ):
        step()
    return mode.get_total_flops()


@contextlib.contextmanager
def timed_launches():
    """Kernels that are loaded meanwhile add the milliseconds of each launch to the counter.

    They are launched one by one, and not in runs.
    """
    spent, launcher = Counter(), CpuKernels.launcher

    def timed(kernels, step):
        launch = launcher(kernels, step)

        def run(*arguments):
            spent[step["kernel"]] += 1e3 * seconds(lambda: launch(*arguments))

        return run

    with mock.patch.object(CpuKernels, "launcher", timed), mock.patch.object(cpu, "_RUNNER", ""):
        yield spent


def kind_of(kernel):
    kind = kernel.partition("_")[0]
    return kind if kind in KINDS else "other kernels"


def page_faults(step):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def account(build):
    torch._dynamo.reset()
    eager, ours = Step(build), Step(build, partial(torch.compile, backend="remelt", dynamic=False))
    with timed_launches() as spent:
        results = []
        for step in (ours, ours, eager):  # some models change a setting in their first call
            torch.manual_seed(0)
            results.append(step())
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        spent.clear()
        found = {"eager": 1e3 * seconds(eager), "remelt": 1e3 * seconds(ours)}
        found |= {
            "limit": fma_limit.measure(dtypes.F32).rate,
            "between": found["remelt"] - spent.total(),
        }
        for name, figure in (found | spent).items():
            samples[name].append(figure)
    times = {name: statistics.median(figures) for name, figures in samples.items()}
    kernels = Counter({name: times[name] for name in spent})
    row = {name: times[name] for name in ("eager", "remelt")}
    row["at the limit"] = 1e3 * operations(eager) / times["limit"]
    row |= {kind: sum(t for name, t in kernels.items() if kind_of(name) == kind) for kind in KINDS}
    row["between"] = times["between"]
    cells = {f"{name} ms": f"{time:.0f}" for name, time in row.items()}
    cells |= {"page faults": str(page_faults(ours)), "error": f"{error(*results[1:]):.0e}"}
    return cells, kernels


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--default-malloc", action="store_true", help="leave glibc as it is")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the slowest")
    options = parser.parse_args()
    if not options.default_malloc:
        keep_freed_memory()
    for number, name in enumerate(options.models or MODELS):
        cells, kernels = account(MODELS[name])
        if number == 0:
            print(f"| | {' | '.join(cells)} |\n|---{'|--:' * len(cells)}|")
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
        for kernel, time in kernels.most_common(options.kernels):
            print(f"{time:10.1f} ms  {kernel}")


if __name__ == "__main__":
    main()
