"""From a module of lowered kernels to code for any target."""

from torch_mlir import ir

from ...dialects import serialize
from ...dialects.target import Target
from . import llvm, ptx


def lowering(target: Target) -> str:
    """The pipeline that leaves a module as `llvm_ir` needs it."""
    return "kernels-to-nvvm" if target.is_gpu else "kernels-to-llvm"


def llvm_ir(module: ir.Module, target: Target) -> str:
    ops = [op for op in module.body.operations if op.operation.name == "gpu.module"]
    expected = 1 if target.is_gpu else 0
    if len(ops) != expected or any(serialize.functions(module.operation)):
        name = f"{target.kind}:{target.arch}"
        raise ValueError(f"expected only kernels for '{name}', as '{lowering(target)}' leaves")
    return llvm.to_llvm_ir(ops[0] if ops else module.operation)


def assembly(text: str, target: Target) -> str:
    """Of LLVM IR; for a GPU it is PTX."""
    return ptx.emit_ptx(text, target) if target.is_gpu else llvm.emit_assembly(text, target)
