"""`remelt.runtime.load`: makes a bundle file into a module that can be called and trained."""

import logging
import platform
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from .. import floats, torch_internals
from ..autograd import gradients, missing_tangents
from ..files import FilePath
from ..launchers import driver, native
from ..plans.plan import Data, Function, refuse_tracing
from ..plans.program import Program
from . import bundle, holders, signature
from .bundle import BundleError

log = logging.getLogger("remelt")


@floats.default_mode()
def load(path: FilePath, *, emulate: bool = False) -> nn.Module:
    """A module that runs the bundle, with the exported parameters and buffers under their names.

    It is differentiable if it was exported for training. A GPU bundle goes to the current CUDA
    device, or with `emulate` runs its PTX on CPU tensors. A bundle holds machine code, so load
    only one that you would trust as a program.
    """
    refuse_tracing()
    contents = bundle.read(path)
    manifest = contents.manifest
    with bundle.interpreting(path), torch.inference_mode(False):
        device, code = _place(contents, emulate, path)
        weights = bundle.unpack_weights(manifest["weights"], contents.sections["weights"], device)
        weights |= {name: weights[name].cpu() for name in manifest["on_host"]}
        constants = {key: weights[name] for key, name in manifest["constants"].items()}
        plans, interface = manifest["plans"], manifest["signature"]
        functions = Program(manifest["target"], code, plans).load(constants, device)
        run = _joined(functions, plans, interface, device)
        forward = signature.build(interface, run, set(plans["forward"]["overwritten"]), device)
        module: _Loaded = type("Bundle", (_Loaded,), {"forward": forward})()
        module._adopt(interface["inputs"], weights)
        module._target = manifest["target"]
        module._modes = tuple(interface.get("modes", ["backward" in plans]))
        nn.Module.train(module, "backward" in plans)
    return module


class _Loaded(nn.Module):
    """Its children only hold state. Each call reads that afresh, so tensors may be replaced."""

    _target = ""
    _modes: tuple[bool, ...] = ()

    def _adopt(self, inputs: list[Data], weights: Mapping[str, torch.Tensor]) -> None:
        places = []
        for value in inputs:
            if "paths" not in value:
                continue
            tensor, table_of = weights[value["paths"][0]], torch_internals.buffers_of
            if value["role"] == "parameter":
                tensor = nn.Parameter(tensor, requires_grad=bool(value["requires_grad"]))
                table_of = torch_internals.parameters_of
            for path in value["paths"]:
                *parents, name = path.split(".")
                owner: nn.Module = self
                for parent in parents:
                    owner = torch_internals.children_of(owner).setdefault(parent, holders.Holder())
                table_of(owner)[name] = tensor
                places.append((table_of, owner))
                if path in value["transient"]:
                    torch_internals.transient_buffers_of(owner).add(name)
        holders.seal(self)  # which replaces the tables
        self._tables = [table_of(owner) for table_of, owner in places]

    def train(self, mode: bool = True) -> Self:
        """Trainers call this on whatever they are given, so it only warns, and once."""
        if any(mode != exported for exported in self._modes):
            self._modes = ()
            log.warning(
                "remelt: train() and eval() do not change what a bundle computes: dropout and "
                "BatchNorm stay as they were exported. For the other mode, export the model in it"
            )
        return super().train(mode)

    def extra_repr(self) -> str:
        return self._target


def _joined(
    functions: dict[str, Function], plans: Data, interface: Data, device: torch.device
) -> Function:
    """The forward, with the backward behind it under autograd if the bundle has one."""
    if "forward" not in plans or ("backward" in plans) != ("backward" in interface):
        raise ValueError("a launch plan is missing")
    forward = _untracked(functions["forward"], plans["forward"])
    if "backward" not in plans:
        return forward
    backward, layout = _untracked(functions["backward"], plans["backward"]), interface["backward"]
    if layout["results"] > len(plans["forward"]["outputs"]):
        raise ValueError("its signature has more results than its plan")
    if reach := layout.get("reach"):
        backward = missing_tangents.gated(backward, plans["backward"], reach, device)
    backward = gradients.spread(backward, layout["gradients"], plans["backward"])
    backward = gradients.unbatched(backward, len(layout["tangents"]))
    run = gradients.differentiable(forward, backward, layout)
    return _with_views_of_arguments(run, layout["rewritten"]) if layout["rewritten"] else run


def _untracked(function: Function, plan: Data) -> Function:
    """Only a step that calls ATen has to be kept from autograd."""
    has_calls = any(step["op"] in ("call", "view") for step in plan["steps"])
    return gradients.untracked(function) if has_calls else function


def _with_views_of_arguments(function: Function, rewritten: list[list[int]]) -> Function:
    """Under autograd the plan overwrites a copy of an argument. Move its views to the argument."""

    def run(arguments: list[Any]) -> list[Any]:
        if not torch.is_grad_enabled():
            return function(arguments)
        originals = [arguments[i] for i, _ in rewritten]
        results = list(function(arguments))
        for original, (_, position) in zip(originals, rewritten, strict=True):
            copy = results[position]
            for i, x in enumerate(results):
                is_view = isinstance(x, torch.Tensor) and torch_internals.is_alias_of(x, copy)
                if is_view and x.dtype is copy.dtype:
                    base = original if x.requires_grad else original.detach()
                    offset = base.storage_offset() + x.storage_offset() - copy.storage_offset()
                    results[i] = base.as_strided(x.shape, x.stride(), offset)
        return results

    return run


def _place(contents: bundle.Bundle, emulate: bool, path: FilePath) -> tuple[torch.device, bytes]:
    """Where the bundle runs, and which of its code."""
    manifest, sections, target = contents.manifest, contents.sections, contents.manifest["target"]
    kind, arch = target.split(":")
    if kind == "cpu":
        if emulate:
            raise BundleError(f"'{path}' is for {target}, but emulate=True runs GPU bundles")
        if problem := native.mismatch(target, manifest["machine"], manifest["features"]):
            portable = "generic" if platform.machine() == "aarch64" else "x86-64"
            raise BundleError(
                f"'{path}' {problem}: export it on this machine, or for a portable target such as "
                f"'cpu:{portable}'"
            )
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
