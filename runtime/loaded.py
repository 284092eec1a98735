"""`remelt.runtime.load`."""

import platform
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import nn

from . import bundle, driver, gradients, overwrites, signature
from .bundle import BundleError
from .files import FilePath
from .plan import Data, Function
from .program import Program


def load(path: FilePath, *, emulate: bool = False) -> nn.Module:
    """A module that runs the bundle, with the exported parameters and buffers under their names.

    It is differentiable if it was exported for training. A GPU bundle goes to the current CUDA
    device, or with `emulate` runs its PTX on CPU tensors. A bundle holds machine code, so load
    only one that you would trust as a program.
    """
    contents = bundle.read(path)
    manifest = contents.manifest
    with bundle.interpreting(path), torch.inference_mode(False):
        device, code = _place(contents, emulate, path)
        weights = bundle.unpack_weights(manifest["weights"], contents.sections["weights"], device)
        weights |= {name: weights[name].cpu() for name in manifest["on_host"]}
        constants = {key: weights[name] for key, name in manifest["constants"].items()}
        plans, interface = manifest["plans"], manifest["signature"]
        functions = Program(manifest["target"], code, plans).load(constants, device)
        run, backward = (
            _shielded(functions[name], plans[name]) if name in plans else None
            for name in ("forward", "backward")
        )
        if run is None or (backward is None) == ("backward" in interface):
            raise ValueError("a launch plan is missing")
        if backward:
            if interface["backward"]["results"] > len(plans["forward"]["outputs"]):
                raise ValueError("its signature has more results than its plan")
            backward = gradients.unbatched(backward, len(interface["backward"]["tangents"]))
            run = _versioned(gradients.differentiable(run, backward, interface["backward"]))
        forward = signature.build(interface, run, set(plans["forward"]["overwritten"]), device)
        module: _Loaded = type("Bundle", (_Loaded,), {"forward": forward})()
        module._adopt(interface["inputs"], weights)
        module._target, module.training = manifest["target"], backward is not None
    return module


class _Loaded(nn.Module):
    """Its children only hold state. Each call reads that afresh, so it may be replaced."""

    _target = ""

    def _adopt(self, inputs: list[Data], weights: Mapping[str, torch.Tensor]) -> None:
        self._homes: dict[int, Any] = {}
        for i, value in enumerate(inputs):
            if "paths" not in value:
                continue
            tensor = weights[value["paths"][0]]
            if value["role"] == "parameter":
                tensor = nn.Parameter(tensor, requires_grad=bool(value["requires_grad"]))
            for path in value["paths"]:
                *parents, name = path.split(".")
                owner: Any = self
                for parent in parents:
                    owner = owner._modules.setdefault(parent, nn.Module())
                home = owner._parameters if value["role"] == "parameter" else owner._buffers
                home[name] = tensor
                self._homes.setdefault(i, home)
                if path in value["transient"]:
                    owner._non_persistent_buffers_set.add(name)

    def extra_repr(self) -> str:
        return self._target


def _shielded(function: Function, plan: Data) -> Function:
    has_calls = any(step["op"] in ("call", "view") for step in plan["steps"])
    return gradients.untracked(function) if has_calls else function


def _versioned(function: Function) -> Function:
    def run(arguments: list[Any]) -> list[Any]:
        if hooks := overwrites.active_hooks(False):
            with overwrites.with_versions(*hooks):
                return function(arguments)
        return function(arguments)

    return run


def _place(contents: bundle.Bundle, emulate: bool, path: FilePath) -> tuple[torch.device, bytes]:
    """Where the bundle runs, and which of its code."""
    target, sections = contents.manifest["target"], contents.sections
    kind, arch = target.split(":")
    if kind == "cpu":
        if emulate:
            raise BundleError(f"'{path}' is for {target}, but emulate=True runs GPU bundles")
        _check_cpu(contents.manifest, path)
        return torch.device("cpu"), sections["object"]
    if kind != "cuda":
        raise ValueError(f"unknown target {target!r}")
    if emulate:
        return torch.device("cpu"), sections["ptx"]
    if not torch.cuda.is_available():
        raise driver.DriverError(
            f"'{path}' is for {target}, but PyTorch finds no GPU: it needs a CUDA build of torch "
            "and an NVIDIA driver, or else load(..., emulate=True), which runs on CPU tensors"
        )
    device = torch.device("cuda", torch.cuda.current_device())
    major, minor = torch.cuda.get_device_capability(device)
    return device, sections[gpu_code(arch, 10 * major + minor, "cubin" in sections, path)]


def gpu_code(arch: str, capability: int, has_cubin: bool, path: FilePath) -> str:
    """A cubin runs within its major version. The driver compiles PTX for any later card."""
    needed = int(arch.removeprefix("sm_"))
    if capability < needed:
        raise BundleError(
            f"'{path}' is for {arch} or later, but this GPU is sm_{capability}: export it with "
            f"target='cuda:sm_{capability}'"
        )
    return "cubin" if has_cubin and capability // 10 == needed // 10 else "ptx"


def _check_cpu(manifest: Data, path: FilePath) -> None:
    target, machine = manifest["target"], manifest["machine"]
    if machine != platform.machine():
        raise BundleError(f"'{path}' is for {machine}, but this machine is {platform.machine()}")
    present = llvm.get_host_cpu_features()
    if missing := [name for name in manifest["features"] if not present.get(name)]:
        portable = "generic" if machine == "aarch64" else "x86-64"
        raise BundleError(
            f"'{path}' is for {target}, but this CPU lacks {', '.join(missing)}: export it on this "
            f"machine, or for a portable target such as 'cpu:{portable}'"
        )
