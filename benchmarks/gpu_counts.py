"""What can be counted of the GPU kernels without a GPU, as a Markdown table.

    python benchmarks/gpu_counts.py [-k NAME]

Registers and spills are ptxas's, for each block at full size. Traffic is the emulator's, at an
eighth of the batch. The exit status is 1 if a kernel spills or moves too much.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from steps import Step
from workloads import BLOCKS

import remelt
from remelt.codegen.emission import ptx
from remelt.runtime.bundles import bundle
from remelt.runtime.emulator import Traffic, emulated_driver

ARCHS = ("sm_80", "sm_90", "sm_100")
MOST_TRAFFIC = 1.1
MOST_SECTORS = 1.05  # a row whose ends lie inside sectors shares those with its neighbours


def usage(build, arch):
    """The most registers of any kernel, and all their spills."""
    step = Step(build)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "block.remelt")
        remelt.export(step.fn, step.args, path, target=f"cuda:{arch}", training=bool(step.leaves))
        kernels = ptx.assemble(str(bundle.read(path).sections["ptx"], "ascii"), arch)[1].values()
    return max(k.registers for k in kernels), sum(k.spills for k in kernels)


def launches(build):
    torch._dynamo.reset()
    options = {"target": "emulate:sm_90"}
    step = Step(build, lambda fn: torch.compile(fn, backend="remelt", options=options))
    with emulated_driver(90).record() as found:
        step()
    return found


def worst_counts(found):
    """Over all launches: sectors against the fewest possible, and bytes against those held.

    An operand is streamed if it is at least a tenth of the largest. The others, such as
    weights that every row reads again, come from a cache and are left out.
    """
    largest = max(length for launch in found for _, length in launch.operands)
    sectors, traffic = [], []
    for launch in found:
        streamed = {operand for operand in launch.operands if 10 * operand[1] >= largest}
        counts = [(launch.of_operand(x, k), x[1]) for x in streamed for k in ("load", "store")]
        if used := [(count, length) for count, length in counts if count.bytes]:
            total = sum((count for count, _ in used), start=Traffic())
            if total.bytes * 10 >= largest:  # more than a few gathered elements
                sectors.append(total.sectors / total.ideal_sectors)
                traffic.append(total.bytes / sum(length for _, length in used))
    return max(sectors), max(traffic)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the blocks whose names contain this")
    only, is_good = parser.parse_args().k, True
    print(f"| block | launches | registers: {', '.join(ARCHS)} | spills | sectors | traffic |")
    print("|---|---|---|---|---|---|")
    for name, build in BLOCKS.items():
        if only not in name:
            continue
        registers, spills = zip(*(usage(build, arch) for arch in ARCHS), strict=True)
        found = launches(lambda build=build: build(shrink=8))
        sectors, traffic = worst_counts(found)
        is_good &= not any(spills) and sectors <= MOST_SECTORS and traffic <= MOST_TRAFFIC
        cells = name, len(found), ", ".join(map(str, registers)), sum(spills)
        print("|", " | ".join(map(str, cells)), f"| {sectors:.2f} | {traffic:.2f} |", flush=True)
    return not is_good


if __name__ == "__main__":
    sys.exit(main())
