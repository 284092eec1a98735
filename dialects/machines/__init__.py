"""The machine model: what each processor has, and the thresholds that passes decide by.

A pass asks `target.machine`. The answer follows from the target that the IR names and from nothing
else, so a dump compiles to the same code anywhere, and no result depends on a timing. The host is
therefore modelled by its name. One whose name we do not know, or that lacks a feature which its
name implies, goes by the most capable portable name that it can run, whose figures are cautious.
`benchmarks/machine.py` measures a host and prints the row that would describe it here.
"""

import dataclasses
import functools

from .common import Machine
from .cpus import CPUS, X86_LEVELS, Cpu
from .gpus import GPUS, Gpu

__all__ = ["CPUS", "GPUS", "X86_LEVELS", "Cpu", "Gpu", "Machine", "cpu", "gpu"]


@functools.cache
def cpu(name: str, vector_bits: int) -> Cpu:
    """The IR may ask for other vectors than the processor's widest.

    An unknown name gets the baseline here, and is refused when code is emitted for it.
    """
    return dataclasses.replace(CPUS.get(name, CPUS["x86-64"]), vector_bits=vector_bits)


def gpu(name: str) -> Gpu:
    """An unknown name gets the oldest model here, and is refused when code is emitted for it."""
    return GPUS.get(name, GPUS["sm_75"])
