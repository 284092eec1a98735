"""From the name of a target to the machine that it means."""

import difflib
import functools
import re

import llvmlite.binding as llvm

from ..dialects import machines
from ..dialects.target import Target


def resolve(text: str) -> Target:
    """Read `cpu`, `cpu:<llvm cpu name>`, `cuda:sm_<nn>` or `emulate:sm_<nn>`."""
    if text == "cpu":
        return host()
    kind, _, arch = str(text).partition(":")
    if kind == "cpu":
        target = Target("cpu", arch, machines.CPUS.get(arch, machines.CPUS["x86-64"]).vector_bits)
    elif kind in ("cuda", "emulate"):
        target = Target("cuda", _known_gpu(arch), 128)
    else:
        raise ValueError(
            f"unknown target {text!r}; expected 'cpu', 'cpu:<llvm cpu name>', 'cuda:sm_<nn>' "
            "or 'emulate:sm_<nn>'"
        )
    check(target)
    return target


def _known_gpu(arch: str) -> str:
    """The latest that we know whose PTX runs on that one. The driver compiles it for the card."""
    if not re.fullmatch(r"sm_\d{2,3}", arch):
        return arch
    return next((x for x in reversed(machines.GPUS) if int(x[3:]) <= int(arch[3:])), arch)


def check(target: Target) -> None:
    """Refuse a processor that we do not know, on which LLVM might end the process."""
    if target.is_gpu and target.arch not in machines.GPUS:
        raise ValueError(f"unknown GPU {target.arch!r}; expected one of {', '.join(machines.GPUS)}")
    if not target.is_gpu and target.arch not in machines.CPUS:
        near = difflib.get_close_matches(target.arch, machines.CPUS, 1)
        hint = f"did you mean {near[0]!r}? " if near else ""
        raise ValueError(
            f"unknown CPU {target.arch!r}; {hint}the portable names are "
            f"{', '.join(machines.X86_LEVELS)} and, for AArch64, generic"
        )


@functools.cache
def host() -> Target:
    """This machine. If it lacks features that its name implies, it goes by a portable name."""
    name, triple = llvm.get_host_cpu_name(), llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        is_known = name in machines.CPUS and machines.CPUS[name].is_arm
        return resolve(f"cpu:{name if is_known else 'generic'}")
    if not triple.startswith("x86_64"):
        raise ValueError(f"the host is {triple!r}, but only x86-64 and AArch64 are supported")
    present = llvm.get_host_cpu_features()
    usable = (
        arch
        for arch in (name, *machines.X86_LEVELS)
        if arch in machines.CPUS and all(present.get(f) for f in machines.CPUS[arch].features)
    )
    return resolve(f"cpu:{next(usable)}")


def features(target: Target) -> list[str]:
    """The instruction-set features, by LLVM's names, that code for `target` may use."""
    check(target)
    return [] if target.is_gpu else list(machines.CPUS[target.arch].features)


def architecture(target: Target) -> str:
    """As `platform.machine()` names a CPU's."""
    return triple(target).partition("-")[0]


def triple(target: Target) -> str:
    machine = target.machine
    if isinstance(machine, machines.Gpu):
        return "nvptx64-nvidia-cuda"
    return f"{'aarch64' if machine.is_arm else 'x86_64'}-unknown-linux-gnu"
