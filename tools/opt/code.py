"""`--emit-code`: compiles for a named target, and writes assembly or PTX. It loads LLVM."""

from torch_mlir import ir

from ...codegen import emission, targets
from ...dialects import serialize
from ...dialects.diagnostics import Diagnostic
from ...dialects.target import Target


def assign_target(module: ir.Module, name: str) -> None:
    """Have the passes compile each function that names no target for this one."""
    target = targets.resolve(name)
    for function in serialize.functions(module.operation):
        if "melt.target" not in function.attributes:
            for key, attribute in serialize.prefixed(target.attrs).items():
                function.attributes[key] = attribute
            continue
        own = Target.of(serialize.function_attributes(function))
        may_suit = (
            targets.triple(own) == targets.triple(target) and own.capability <= target.capability
        )
        if not may_suit or not set(targets.features(own)) <= set(targets.features(target)):
            message = f"the function is for '{own.name}', whose code '{name}' cannot run"
            raise Diagnostic(message, function.location)


def emit(module: ir.Module, name: str) -> str:
    target = targets.resolve(name)
    return emission.assembly(emission.llvm_ir(module, target), target)
