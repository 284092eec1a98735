"""Time inference from a bundle beside ONNX Runtime and OpenVINO, and a server's start.

    pip install onnx onnxscript onnxruntime openvino
    python benchmarks/serving.py [MODEL ...]
    python benchmarks/serving.py --start

All have the same weights in f32, the same threads and static sizes. They take turns in bursts, with
a pause between, so that one's spinning threads do not slow the next. The medians are shown.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from speed import keep_freed_memory, seconds
from workloads import SERVED

import remelt

PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
STARTS = {
    "import torch": "import torch",
    "first answer": "import sys, torch, remelt.runtime\n"
    "remelt.runtime.load(sys.argv[1])(torch.arange(1000, 1016)[None])",
}


def contenders(model, x, folder):
    import onnxruntime

    sys.modules["openvino_telemetry"] = None  # or it would report its use
    import openvino

    threads, path = torch.get_num_threads(), str(folder / "model.onnx")
    torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    hints = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    remelt.export(model, (x,), folder / "model.remelt")
    bundle = remelt.runtime.load(folder / "model.remelt")
    return {
        "eager": lambda: model(x),
        "ONNX Runtime": lambda: session.run(None, {"x": x.numpy()})[0],
        "OpenVINO": lambda: request.infer([x.numpy()])[0],
        "Remelt": lambda: bundle(x),
    }


def milliseconds(runs, rounds):
    expected, samples = runs["eager"](), {name: [] for name in runs}
    for name, run in runs.items():
        error = (torch.as_tensor(run()) - expected).norm() / expected.norm()
        assert error < 1e-3, f"{name} is off by {error:.0e}"
    for _ in range(rounds):
        for name in random.sample(list(runs), len(runs)):
            time.sleep(0.1)
            samples[name].append(statistics.median(seconds(runs[name]) for _ in range(5)))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def start(folder, rounds):
    model, x = SERVED["embed_query"]()
    remelt.export(model.eval(), (x,), folder / "model.remelt")
    samples = {name: [] for name in STARTS}
    for _ in range(rounds):
        for name, code in STARTS.items():
            timed = f"import time; t = time.perf_counter()\n{code}\nprint(time.perf_counter() - t)"
            command = [sys.executable, "-c", f"{timed}\n{PEAK}", folder / "model.remelt"]
            done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
            samples[name].append(list(map(float, done.stdout.split())))
    for name, figures in samples.items():
        taken, peak = map(statistics.median, zip(*figures, strict=True))
        print(f"{name}: {taken:.2f} s, {peak / 1024:.0f} MiB")
    print(f"the weights: {sum(x.nbytes for x in model.parameters()) / 2**20:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(SERVED)}")
    parser.add_argument("--start", action="store_true", help="of a process that serves embed_query")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        if options.start:
            start(Path(scratch), options.rounds)
            return
        for number, name in enumerate(options.models or SERVED):
            torch.manual_seed(0)
            model, x = SERVED[name]()
            times = milliseconds(contenders(model.eval(), x, Path(scratch)), options.rounds)
            if number == 0:
                print(f"| | {' ms | '.join(times)} ms | speed / best peer |\n|---{'|--:' * 5}|")
            *others, ours = times.values()
            cells = " | ".join(f"{time:#.3g}".rstrip(".") for time in times.values())
            print(f"| {name} | {cells} | {min(others) / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
