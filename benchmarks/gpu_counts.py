"""What can be counted of the GPU kernels without a GPU, as a Markdown table.

    python benchmarks/gpu_counts.py [-k NAME]

Registers and spills are ptxas's, at full size. Traffic is the emulator's, at a smaller one. The
exit status is 1 if a kernel spills or moves too much, or if attention or a quantised product has a
bank conflict. A race raises.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from gpu_programs import ATTENTION, DECODING
from steps import Step
from workloads import BLOCKS

import remelt
from remelt.codegen.emission import ptx
from remelt.dialects.machines import GPUS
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


def block_row(build):
    found = launches(lambda: build(shrink=8))
    sectors, traffic = worst_counts(found)
    return [
        len(found),
        f"{sectors:.2f}",
        f"{traffic:.2f}",
    ], sectors <= MOST_SECTORS and traffic <= MOST_TRAFFIC


def _conflicts(found, kind):
    own = [launch for launch in found if launch.kernel.startswith(kind)]
    phases = sum(banks.phases for launch in own for banks in launch.shared.values())
    return phases, sum(launch.bank_conflicts for launch in own)


def attention_row(build):
    """The schedule for a large batch, which a model of a card with one multiprocessor gives too."""
    small = dataclasses.replace(GPUS["sm_90"], multiprocessors=1)
    with (
        mock.patch.dict(GPUS, sm_90=small),
        tempfile.TemporaryDirectory() as cache,  # the user's is not to keep that schedule
        mock.patch.dict(os.environ, REMELT_CACHE_DIR=cache),
    ):
        found = launches(lambda: build(length=512, heads=(1, 2)))
    phases, conflicts = _conflicts(found, "attention")
    return [len(found), phases, conflicts], phases and not conflicts


def decoding_row(build):
    weights, found = build(side=1024)[1][1].nbytes, launches(lambda: build(side=1024))
    operands = ((launch, x) for launch in found for x in launch.operands if x[1] == weights)
    read = sum((launch.of_operand(x, "load") for launch, x in operands), start=Traffic())
    _, conflicts = _conflicts(found, "reduction")
    cells = [len(found), f"{read.sectors / read.ideal_sectors:.2f}", f"{read.bytes / weights:.2f}"]
    return [*cells, conflicts], read.is_coalesced and read.bytes == weights and not conflicts


TABLES = [
    ("block", BLOCKS, block_row, ["sectors", "traffic"]),
    ("attention", ATTENTION, attention_row, ["shared accesses", "bank conflicts"]),
    ("product", DECODING, decoding_row, ["sectors", "traffic", "bank conflicts"]),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the programs whose names contain this")
    only, over = parser.parse_args().k, []
    for title, programs, row, columns in TABLES:
        header = [title, "launches", f"registers: {', '.join(ARCHS)}", "spills", *columns]
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for name, build in programs.items():
            if only not in name:
                continue
            registers, spills = zip(*(usage(build, arch) for arch in ARCHS), strict=True)
            (count, *counts), is_within = row(build)
            if any(spills) or not is_within:
                over.append(name)
            cells = name, count, ", ".join(map(str, registers)), sum(spills), *counts
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return f"over a limit: {', '.join(over)}" if over else None


if __name__ == "__main__":
    sys.exit(main())
