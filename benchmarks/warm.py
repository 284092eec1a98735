"""Time a model's first step in a new process, with a cold disk cache and with a warm one.

    python benchmarks/warm.py [-k llama] [--infer] [--runs 3] [--workloads FILE]

Each figure is the median over that many processes. It covers `torch.compile` and the first step,
with all that they import, but neither the import of torch nor building the model. "eager" is
Dynamo alone, which no backend can beat.
"""

import argparse
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BACKENDS = ("eager", "inductor", "remelt")


def first_step(options):
    import torch
    from steps import Step

    build = runpy.run_path(options.workloads)["MODELS"][options.k]
    step = Step(build, None, not options.infer)
    step()  # eager's own first step, so that the libraries have started
    start = time.perf_counter()
    step.fn = torch.compile(step.fn, backend=options.child, dynamic=False)
    step()
    return time.perf_counter() - start


def in_new_process(backend, cache):
    folders = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch", "REMELT_CACHE_DIR": f"{cache}/remelt"}
    command = [sys.executable, *sys.argv, "--child", backend]
    return float(subprocess.check_output(command, env=os.environ | folders).split()[-1])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-k", default="llama", help="the model's name")
    parser.add_argument("--infer", action="store_true", help="the forward alone")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(first_step(options))
        return
    pairs = {backend: [] for backend in options.backends}
    for _ in range(options.runs):
        for backend, times in pairs.items():
            with tempfile.TemporaryDirectory() as cache:
                times.append([in_new_process(backend, cache) for _ in ("cold", "warm")])
    print("| backend | cold s | warm s | cold / warm |\n|---|--:|--:|--:|")
    for backend, times in pairs.items():
        cold, warm = map(statistics.median, zip(*times, strict=True))
        print(f"| {backend} | {cold:.2f} | {warm:.2f} | {cold / warm:.1f} |")


if __name__ == "__main__":
    main()
