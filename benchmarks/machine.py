"""Measures one core of this machine, and prints that beside the model's figures.

    python benchmarks/machine.py

The last line is the `Core` that describes this machine in dialects/machines/cpus.py. Run it on a
quiet machine: each figure is the best of a few short samples. `--quick` only shows that it works.
"""

import argparse
import contextlib
import itertools
import mmap
import time
from pathlib import Path

import llvmlite.binding as binding
import torch

from remelt.codegen import targets
from remelt.codegen.emitter import control
from remelt.dialects.dtypes import I32, I64
from remelt.dialects.machines.cpus import Core
from remelt.tools.fma_limit import kernel, multiply_adds, run_team

HOST = targets.host()
MODEL = HOST.machine
READ_VECTORS = 8  # in each trip, with a sum of its own
DOT_PRODUCTS = ("avxvnni", "avx512vnni", "avx512bf16")  # of x86, which generated code uses
MATRIX_UNITS = {"amx-bf16": "bf16", "amx-int8": "i8", "amx-fp16": "f16", "bf16": "bf16"}


def reading(data, size, repeats):
    """Each repeat adds up `size` bytes."""
    emit, lanes, words = data.emit, MODEL.lanes, data.view(I32)

    def step(first, sums):
        return [x + words.at(first + k * lanes).read(lanes) for k, x in enumerate(sums)]

    def sweep(_, sums):
        return control.loop(emit, I64, (0, size >> 2, READ_VECTORS * lanes), step, sums)

    zeros = [emit.constant(0, I32, lanes)] * READ_VECTORS
    first, *others = control.loop(emit, I64, (0, repeats, 1), sweep, zeros)
    words.write(sum(others, first))


def launching(data, threads, repeats):
    """Each repeat has `threads` threads run an empty function."""
    control.loop(data.emit, I64, (0, repeats, 1), lambda *_: run_team(data, threads))


class Clock:
    def __init__(self, size, sample_seconds, samples):
        self.sample_seconds, self.samples = sample_seconds, samples
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # or misses of the TLB count too
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = torch.frombuffer(self.memory, dtype=torch.uint8).zero_().data_ptr()

    def seconds(self, function, size=0):
        """Of one repeat."""

        def sample(repeats):
            start = time.perf_counter()
            function(self.address, size, repeats)
            return time.perf_counter() - start

        repeats = 1
        while sample(repeats) < self.sample_seconds:
            repeats *= 2
        return min(sample(repeats) for _ in range(self.samples)) / repeats


def listed_caches():
    """The KiB of each level of data cache, as Linux lists them; else as the model has them."""
    folders = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
    of_data = (f for f in folders if (f / "type").read_text().strip() != "Instruction")
    sizes = (f / "size" for f in of_data)
    found = tuple(int(path.read_text().strip().rstrip("K")) for path in sizes if path.exists())
    return found or MODEL.core.cache_kib


def measure(is_quick):
    """The core, and for each cache the most KiB that were read at nearer its rate than the next."""
    caches = listed_caches()
    beyond = min((2 if is_quick else 16) * caches[-1], 1 << 20)
    clock = Clock(beyond << 10, *((1e-4, 1) if is_quick else (0.02, 7)))

    def gflops(chains):
        return 2 * chains * MODEL.lanes / clock.seconds(multiply_adds(chains)) / 1e9

    # One chain runs at the latency, and as many as the registers hold run at the full rate.
    alone, peak = gflops(1), gflops(min(MODEL.vector_registers - 4, 24))
    read = kernel(reading)

    def bandwidth(kib):
        return (kib << 10) / clock.seconds(read, kib << 10) / 1e9

    # A size within each level that is well beyond the level before.
    levels = itertools.pairwise((beyond, *caches))
    inside = [min(size // 2, 4 * before) for before, size in levels]
    rates = [bandwidth(kib) for kib in (*inside, beyond)]
    reaches = []
    for level, kib in enumerate(inside):
        between = (rates[level] + rates[level + 1]) / 2
        while (larger := kib + kib // 4) <= beyond and bandwidth(larger) >= between:
            kib = larger
        reaches.append(kib)
    launch = clock.seconds(kernel(launching), torch.get_num_threads()) * 1e6
    bandwidths = tuple(round(rate, 1) for rate in rates)
    return Core(round(peak, 1), round(peak / alone), caches, bandwidths, round(launch, 2)), reaches


def rows(core):
    levels = [f"L{level + 1}" for level in range(len(core.cache_kib))]
    return {
        "f32 GFLOP/s": core.gflops,
        "chains of multiply-adds": core.fma_chains,
        **{f"{level}, KiB": kib for level, kib in zip(levels, core.cache_kib, strict=True)},
        **{f"{level}, GB/s": rate for level, rate in zip(levels, core.bandwidths, strict=False)},
        "memory, GB/s": core.bandwidths[-1],
        "parallel launch, µs": core.launch_us,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="take samples too short to trust")
    core, reaches = measure(parser.parse_args().quick)
    print(f"{binding.get_host_cpu_name()}, modelled as cpu:{HOST.arch}, ", end="")
    print(f"{MODEL.vector_bits}-bit vectors, {torch.get_num_threads()} threads\n")
    print("| one core | this machine | model |\n|---|---|---|")
    model = rows(MODEL.core)
    for name, figure in rows(core).items():
        print(f"| {name} | {figure} | {model.get(name, '')} |")
    for level, kib in enumerate(reaches):
        print(f"| L{level + 1} keeps its rate up to KiB | {kib} | |")
    present = binding.get_host_cpu_features()
    found = filter(present.get, DOT_PRODUCTS)
    modelled = (name for name in DOT_PRODUCTS if name in MODEL.features)
    print(f"| dot products | {' '.join(found)} | {' '.join(modelled)} |")
    units = (dtype for name, dtype in MATRIX_UNITS.items() if present.get(name))
    print(f"| matrix units | {' '.join(units)} | {' '.join(MODEL.matrix_unit_types)} |\n")
    print(f"Core{tuple(core)}")


if __name__ == "__main__":
    main()
