"""Runs PTX on CPU tensors, and catches the undefined behaviour that a GPU would let pass.

`device` stands in for the CUDA driver. `syntax` parses, `program` decodes a kernel into basic
blocks of closures, and `machine` runs them for a *batch* of thread blocks at once, with NumPy.
`instructions` says what each instruction does, and which of them ptxas would take. `memory`,
`races` and `traffic` watch the accesses.
"""

from .device import EmulatedDriver, emulated_driver
from .errors import InvalidPtx, KernelFault
from .traffic import Launch, Traffic

__all__ = ["EmulatedDriver", "InvalidPtx", "KernelFault", "Launch", "Traffic", "emulated_driver"]
