from dataclasses import dataclass

from torch_mlir import ir

from ..dialects import serialize
from ..transforms.base import Pass


@dataclass(frozen=True)
class DropHost(Pass):
    """Remove the host programs, leaving the kernels for upstream's conversions to LLVM.

    A host program is never compiled: the runtime gets it as a launch plan.
    """

    name = "drop-host"

    def run(self, module: ir.Operation) -> None:
        for function in serialize.functions(module):
            serialize.replace(function)
