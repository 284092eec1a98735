"""From kernels in upstream dialects to LLVM IR, and from that to object code."""

import functools
import re

import llvmlite.binding as llvm
from torch_mlir import ir
from torch_mlir.dialects.llvm import translate_module_to_llvmir

from ...dialects import machines
from ...dialects.target import Target
from .. import targets
from . import literals

# A target machine serves one compilation at a time. This is the lock of the runtime's loader,
# which a fork waits for; importing that here would have `remelt-opt` wait for torch.
LOCK = llvm.ffi.lib._lock

_TRANSLATED = ("llvm.", "nvvm.", "builtin.module", "gpu.module")
_DEFINITION = re.compile(r"^(define .*?)((?: !\S+ !\d+)* \{)$", re.MULTILINE)


def to_llvm_ir(op: ir.Operation) -> str:
    """Translate a `builtin.module` or `gpu.module` that is in the LLVM and NVVM dialects."""
    names: set[str] = set()

    def note(inner: ir.Operation) -> ir.WalkResult:
        names.add(inner.name)
        return ir.WalkResult.ADVANCE

    op.operation.walk(note)
    if foreign := sorted(name for name in names if not name.startswith(_TRANSLATED)):
        raise ValueError(f"'{foreign[0]}' is not lowered to LLVM")  # MLIR would crash on it
    return literals.respell(translate_module_to_llvmir(op.operation))


def emit_object(llvm_ir: str, target: Target) -> bytes:
    """Compile for a CPU, to a position-independent ELF object."""
    with LOCK, _optimized(llvm_ir, target) as module:
        return bytes(machine(target).emit_object(module))


def emit_assembly(llvm_ir: str, target: Target) -> str:
    """The code of `emit_object`, as text."""
    with LOCK, _optimized(llvm_ir, target) as module:
        return str(machine(target).emit_assembly(module))


@functools.cache
def machine(target: Target, least_ptx: int = 0) -> llvm.TargetMachine:
    targets.check(target)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    backend = llvm.Target.from_triple(targets.triple(target))
    model = target.machine
    if isinstance(model, machines.Gpu):
        return backend.create_target_machine(target.arch, f"+ptx{max(model.ptx, least_ptx)}")
    baseline = "generic" if model.is_arm else "x86-64"
    features = ",".join(f"+{name}" for name in targets.features(target))
    return backend.create_target_machine(baseline, features, reloc="pic", codemodel="small")


def parse(llvm_ir: str, target: Target) -> llvm.ModuleRef:
    """Read and verify a module, in a context of its own so that its constants die with it."""
    header = (
        f'target datalayout = "{machine(target).target_data}"\n'
        f'target triple = "{targets.triple(target)}"\n'
    )
    body = re.sub(r"^target (?:datalayout|triple) .*", "", llvm_ir, flags=re.MULTILINE)
    module = llvm.parse_assembly(header + body, llvm.create_context())
    module.verify()
    return module


def simplify(module: llvm.ModuleRef, target: Target) -> None:
    """Clean up. Kernels arrive vectorised and unrolled, so most of -O2 would find nothing."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    passes.run(module, llvm.create_pass_builder(machine(target), options))


def _optimized(llvm_ir: str, target: Target) -> llvm.ModuleRef:
    if target.is_gpu:
        raise ValueError(f"'cuda:{target.arch}' takes PTX, not object code")
    # Without the widths, tuning for most Intel processors splits 512-bit vectors in two.
    # Unasked, LLVM spills vectors to a stack that is aligned to 16 bytes. In a process where one
    # such slot happens to lie across two pages, the kernel then takes up to seven times as long.
    attributes = (
        f'nounwind alignstack({target.vector_bits // 8}) "tune-cpu"="{target.arch}" '
        f'"prefer-vector-width"="{target.vector_bits}" '
        f'"min-legal-vector-width"="{target.vector_bits}"'
    )
    module = parse(_DEFINITION.sub(rf"\1 {attributes}\2", llvm_ir), target)
    simplify(module, target)
    return module
