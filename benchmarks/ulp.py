"""Measures the error of the vector math, in units in the last place, and prints a table.

    python benchmarks/ulp.py [--samples N] [--target cpu] [function ...]

The reference for f32 is torch in f64. For f64 it is numpy's long double, which has 11 more
bits on x86-64; the f64 functions that call libm are not measured.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))
from support import accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=list(accuracy.BOUNDS))
    parser.add_argument("--samples", type=int, default=1 << 24, help="for each f32 function")
    parser.add_argument("--target", default="cpu", help="a CPU whose code can run here")
    args = parser.parse_args()
    print("| function | f32 | f64 |\n|---|---|---|")
    for name in args.functions:
        single = accuracy.worst_error(name, torch.float32, args.samples, args.target)
        double = "library"
        if accuracy.BOUNDS[name].double:
            error = accuracy.worst_error(name, torch.float64, args.samples // 8, args.target)
            double = f"{error:.2f}"
        print(f"| `{name}` | {single:.2f} | {double} |", flush=True)


if __name__ == "__main__":
    main()
