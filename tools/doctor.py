"""`remelt doctor`: what this installation has, and whether it compiles correctly.

Any import may be what is broken, so each probe makes its own.
"""

import importlib
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .. import __version__
from ..frontend.torch_internals import versions

_MODULES = {
    "torch-mlir": "torch_mlir.ir",
    "llvmlite": "llvmlite.binding",
    "numpy": "numpy",
    "safetensors": "safetensors",
}


class _Check(NamedTuple):
    """`probe` describes what it finds, or raises. Remelt works without what is optional."""

    name: str
    probe: Callable[[], str]
    is_optional: bool = False


def main() -> int:
    """Print a line for each check. The status is 1 if a required one failed."""
    failed = []
    for title, checks in _sections():
        print(title)
        for check in checks:
            print(f"  {check.name:15}", end="", flush=True)  # first, in case the probe crashes
            try:
                print(check.probe())
            except Exception as error:
                reason = " ".join(str(error).split()) or type(error).__name__
                print(f"{'unavailable' if check.is_optional else 'FAILED'}: {reason}")
                failed += [] if check.is_optional else [check.name]
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nRemelt works here.")
    return 1 if failed else 0


def _sections() -> Iterator[tuple[str, list[_Check]]]:
    own = [_Check("remelt", lambda: __version__), _Check("Python", _python)]
    packages = [_Check(name, partial(_package, name)) for name in _MODULES]
    yield "Versions", [*own, _Check("torch", _torch), *packages]
    yield "CPU", [_Check("target", _cpu), _Check("threads", _threads)]
    cuda = {"devices": _devices, "driver": _driver, "libdevice": _libdevice, "ptxas": _ptxas}
    yield "CUDA, for NVIDIA GPUs only", [_Check(*row, is_optional=True) for row in cuda.items()]
    yield "Cache", [_Check("folder", _cache, is_optional=True)]
    tests: dict[str, tuple[str, str | None]]  # the device and the target
    tests = {"cpu": ("cpu", "cpu"), "emulated GPU": ("cpu", "emulate:sm_90")}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        tests["cuda"] = ("cuda", None)
    yield "Self-test", [_Check(name, partial(_self_test, *where)) for name, where in tests.items()]


def _python() -> str:
    if sys.platform != "linux":
        raise OSError(f"kernels need Linux, but this is {sys.platform}")
    return f"{platform.python_version()} on Linux, {platform.machine()}, {sys.executable}"


def _torch() -> str:
    import torch

    versions.require_torch()
    return str(torch.__version__)


def _package(name: str) -> str:
    importlib.import_module(_MODULES[name])
    return importlib.metadata.version(name)


def _cpu() -> str:
    from ..codegen import targets

    host = targets.host()
    features = " ".join(targets.features(host))
    return f"cpu:{host.arch}, {host.vector_bits}-bit vectors: {features}"


def _threads() -> str:
    import torch

    from ..runtime.launchers import native

    native.symbol("GOMP_parallel")
    return f"{torch.get_num_threads()}, on torch's OpenMP team"


def _devices() -> str:
    import torch

    if torch.version.cuda is None:
        raise LookupError("this build of torch has no CUDA")
    if not torch.cuda.is_available():
        raise LookupError(f"torch was built for CUDA {torch.version.cuda}, but sees no GPU")
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(f"{card.name} (sm_{card.major}{card.minor})" for card in cards)


def _driver() -> str:
    from ..runtime.launchers import driver

    driver.cuda_driver(0)
    return f"loaded, through cuda-bindings {importlib.metadata.version('cuda-bindings')}"


def _libdevice() -> str:
    from ..codegen.emission import ptx

    return _found(ptx.find_libdevice(), "some math functions need it")


def _ptxas() -> str:
    from ..codegen.emission import ptx

    return _found(ptx.find_ptxas(), "the driver assembles PTX instead")


def _found(path: object, consequence: str) -> str:
    if path is None:
        raise FileNotFoundError(f"{consequence}; it comes with the extra 'cuda'")
    return str(path)


def _cache() -> str:
    from ..frontend.cache import folder
    from ..runtime import files

    where = folder.folder().absolute()
    name = files.printable(where)
    nearest = next(path for path in (where, *where.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise OSError(f"cannot write to '{name}', so each process compiles anew")
    return name


def _self_test(device: str, target: str | None) -> str:
    """A softmax and its backward, through the entry point by which `torch.compile` finds us."""
    import torch

    def program(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (x * weight).relu().softmax(-1)

    def results(fn: Callable[..., Any]) -> list[torch.Tensor]:
        output = fn(x, weight)
        return [output, *torch.autograd.grad(output, (x, weight), upstream)]

    generator, options = torch.Generator().manual_seed(0), {"target": target}
    x, weight, upstream = (
        torch.randn(shape, generator=generator).to(device).requires_grad_()
        for shape in ((130, 515), (515,), (130, 515))
    )
    report = importlib.import_module("remelt").explain(program, x, weight, options=options)
    if report.fallbacks or not report.kernels:
        raise RuntimeError(f"it was not compiled to kernels: {report.fallbacks}")
    compiled = torch.compile(program, backend="remelt", options=options, fullgraph=True)  # type: ignore[arg-type]
    torch.testing.assert_close(results(compiled), results(program))
    return f"{len(report.kernels)} kernels give eager's values and gradients"
