"""Test the GPU path on a card, and time it beside eager, Inductor and a plain copy.

    python benchmarks/gpu.py                            here, if there is a card
    python benchmarks/gpu.py --bundles DIR --export sm_90     where there is MLIR, and then
    python benchmarks/gpu.py --bundles DIR              on the card, which needs no MLIR

Each program is tested as a bundle and, unless `--bundles` is given, under `torch.compile`.
"device" times replay a CUDA graph of the step. "host" times include Python and each launch.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import gpu_checks
import gpu_compile_checks
import torch
from gpu_programs import ATTENTION, DECODING
from steps import Step, error
from workloads import BLOCKS

import remelt

# The relative L2 error that a result may have. ReLU and pooling make a few gradients jump.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
HAS_JUMPS = ("batch_norm_relu", "tiny_resnet")
TIMED = {"blocks": BLOCKS, "attention": ATTENTION, "quantised products": DECODING}
COMPILE = partial(torch.compile, backend="remelt", dynamic=False)


def export(programs, folder, arch):
    folder.mkdir(parents=True, exist_ok=True)
    for name, build in programs.items():
        step = Step(build)
        remelt.export(
            step.fn,
            step.args,
            folder / f"{name}.remelt",
            target=f"cuda:{arch}",
            training=bool(step.leaves),
            dynamic_shapes=gpu_checks.DYNAMIC_SHAPES.get(name),
        )


def same_as_eager(name, build, compile_):
    """That includes the random numbers, and where they leave the generator."""
    torch._dynamo.reset()
    steps, outcomes = [Step(build, how, device="cuda") for how in (None, compile_)], []
    for step in steps:
        torch.cuda.manual_seed(1)
        outcomes.append((step(), torch.cuda.get_rng_state()))
    (expected, state), (got, own_state) = outcomes
    found = max(error(got, expected), error(steps[1].given, steps[0].given))
    allowed = 5e-3 if name.startswith(HAS_JUMPS) else TOLERANCES.get(expected[0].dtype, 0)
    assert found <= allowed, f"the error is {found:.1e}"
    assert torch.equal(state, own_state), "the generator is elsewhere"
    return f"error {found:.0e}"


def run_tests(programs, load, has_checks, can_compile):
    torch.backends.cudnn.allow_tf32 = False
    tests = {}
    for name, build in programs.items():
        tests[name] = partial(same_as_eager, name, build, lambda _, name=name: load(name))
        if can_compile:
            tests[f"{name}, compiled"] = partial(same_as_eager, name, build, COMPILE)
    if has_checks:
        tests |= {check.__name__: partial(check, load) for check in gpu_checks.CHECKS}
        tests |= {check.__name__: check for check in gpu_compile_checks.CHECKS if can_compile}
    failures = 0
    for name, test in tests.items():
        try:
            print(f"{name:50}{test() or 'passed'}", flush=True)
        except Exception:
            failures += 1
            print(f"{name:50}FAILED\n{traceback.format_exc(-4)}", flush=True)
    return failures


def microseconds(step, repeats=20):
    def median(run):
        samples = []
        for _ in range(15):
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / repeats * 1e6)
        return statistics.median(samples)

    def many():
        for _ in range(repeats):
            step()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        many()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            many()
        return {"device": median(graph.replay), "host": median(many)}


def time_programs(title, programs, load, peers):
    results = {}
    names = [*peers, "remelt", "copy"]
    print(f"\n{title + ', µs: device (host)':40}" + "".join(f"{name:>16}" for name in names))
    for name, build in programs.items():
        torch._dynamo.reset()
        how = {"eager": None, "inductor": partial(torch.compile, dynamic=False)}
        how["remelt"] = lambda _, name=name: load(name)
        steps = {key: Step(build, how[key], device="cuda") for key in names[:-1]}
        torch.cuda.synchronize()
        row = results[name] = {key: microseconds(step) for key, step in steps.items()}
        row["copy"] = microseconds(Step(build, device="cuda").copy_of_its_bytes())
        cells = (f"{times['device']:9.1f} ({times['host']:4.0f})" for times in row.values())
        print(f"{name:40}{''.join(cells)}", flush=True)
    for clock in ("device", "host") if results else ():
        ratios = {
            other: statistics.geometric_mean(
                row[other][clock] / row["remelt"][clock] for row in results.values()
            )
            for other in (*peers, "copy")
        }
        print(f"speed on the {clock}:", ", ".join(f"{r:.2f} of {k}" for k, r in ratios.items()))
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--bundles", type=Path, help="a folder of bundles to use, or to fill")
    parser.add_argument("--export", metavar="ARCH", help="only write the bundles, for this GPU")
    parser.add_argument("--peers", nargs="*", default=["eager", "inductor"])
    parser.add_argument("--json", type=Path, help="write the times there")
    parser.add_argument("-k", default="", help="only the programs whose names contain this")
    options = parser.parse_args()
    everything = gpu_checks.PROGRAMS | BLOCKS | ATTENTION | DECODING
    programs = {name: build for name, build in everything.items() if options.k in name}
    if options.export:
        if not options.bundles:
            parser.error("--export needs --bundles")
        return export(programs, options.bundles, options.export)
    if not torch.cuda.is_available():
        return print("skipped: PyTorch finds no GPU")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.bundles or Path(scratch)
        if not options.bundles:
            export(programs, folder, "sm_{}{}".format(*torch.cuda.get_device_capability()))

        def load(name, **settings):
            return remelt.runtime.load(folder / f"{name}.remelt", **settings)

        failures = run_tests(programs, load, not options.k, can_compile=not options.bundles)
        times = {}
        for title, group in TIMED.items():
            chosen = {name: build for name, build in group.items() if name in programs}
            # Eager's `flex_attention` is no kernel, and cannot be captured.
            peers = [x for x in options.peers if x != "eager" or group is not ATTENTION]
            times |= time_programs(title, chosen, load, peers)
            if options.json:
                options.json.write_text(json.dumps(times, indent=1))
    return f"{failures} tests failed" if failures else None


if __name__ == "__main__":
    sys.exit(main())
