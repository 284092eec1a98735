"""From LLVM IR to PTX, and from PTX to a cubin where NVIDIA's assembler is installed."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as binding

from ...dialects.target import Target
from . import llvm

_INSTALL = 'run `pip install ".[cuda]"` in the Remelt checkout, or set CUDA_HOME'
_FEW_PARAMETERS, _LONG_PARAMETERS_PTX = 4096 // 8, 81  # more need that PTX, of CUDA 12.1


@dataclass(frozen=True)
class Usage:
    """What one kernel takes. `spills` counts bytes stored and loaded."""

    registers: int
    spills: int
    shared_bytes: int


def emit_ptx(llvm_ir: str, target: Target) -> str:
    """Compile for a GPU, at the lowest version of the PTX ISA that will do, for old drivers."""
    if not target.is_gpu:
        raise ValueError(f"'cpu:{target.arch}' takes object code, not PTX")
    with llvm.LOCK, llvm.parse(llvm_ir, target) as module:
        _configure()
        wanted = [f.name for f in module.functions if f.name.startswith("__nv_")]
        if wanted:
            _link_libdevice(module, target, wanted)
        else:
            llvm.simplify(module, target)
        most = max((len(list(function.arguments)) for function in module.functions), default=0)
        version = _LONG_PARAMETERS_PTX if most > _FEW_PARAMETERS else 0
        ptx = str(llvm.machine(target, version).emit_assembly(module))
    called = re.findall(r"\.extern \.func\s+(?:\(.*?\)\s*)?([\w$]+)", ptx)
    if missing := [name for name in called if name != "__assertfail"]:  # which the driver has
        raise ValueError(f"the kernel calls functions that no GPU library has: {missing}")
    return ptx


@functools.cache
def _configure() -> None:
    """Set the options that LLVM keeps for the whole process. Only NVPTX reads them."""
    binding.set_option("", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1")  # else libdevice approximates
    binding.set_option("", "-nvptx-no-f32x2")  # pairing f32 lanes costs moves and registers


def _link_libdevice(module: binding.ModuleRef, target: Target, wanted: list[str]) -> None:
    path = find_libdevice()
    if path is None:
        raise FileNotFoundError(f"the kernel needs libdevice for {', '.join(wanted)}: {_INSTALL}")
    library = binding.parse_bitcode(path.read_bytes(), module._context)
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration and function.linkage == binding.Linkage.external:
            function.linkage = "linkonce_odr"  # linked only if used, and dropped once inlined
    module.link_in(library)
    # Only the full pipeline resolves libdevice's calls of __nvvm_reflect.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(llvm.machine(target), options)
    builder.getModulePassManager().run(module, builder)


def _toolkit_file(relative: str) -> Path | None:
    """Look in NVIDIA's wheels for CUDA 13 and 12, each laid out like a toolkit, and in toolkits."""
    roots = [Path(entry, "nvidia", x) for x in ("cu13", "cuda_nvcc") for entry in sys.path if entry]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return next((root / relative for root in roots if (root / relative).is_file()), None)


def find_libdevice() -> Path | None:
    return _toolkit_file("nvvm/libdevice/libdevice.10.bc")


def find_ptxas() -> Path | None:
    found = _toolkit_file("bin/ptxas") or shutil.which("ptxas")
    return Path(found).resolve() if found else None


def assemble(ptx: str, arch: str) -> tuple[bytes, dict[str, Usage]]:
    """The cubin, and each kernel's usage by name."""
    ptxas = find_ptxas()
    if ptxas is None:
        raise FileNotFoundError(f"ptxas is not installed: {_INSTALL}")
    command = [str(ptxas), "-v", f"-arch={arch}", "kernels.ptx", "-o", "kernels.cubin"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_text(ptx)
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(f"`{shlex.join(command)}` failed:\n{run.stderr}")
        cubin = Path(folder, "kernels.cubin").read_bytes()
    _, *parts = re.split(r"Compiling entry function '([^']+)'", run.stderr)
    return cubin, {name: _usage(text) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def _usage(report: str) -> Usage:
    def total(unit: str) -> int:
        return sum(map(int, re.findall(rf"(\d+) {unit}", report)))

    return Usage(total("registers"), total("bytes spill"), total("bytes smem"))
