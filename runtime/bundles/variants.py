"""Makes a bundle's programs into its `forward` method.

A bundle has one program for all sizes, and may have *variants* of it for a dynamic size that is 1.
Each has its own signature, plans and code, and they share the state.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import torch_internals
from ..autograd import gradients, missing_tangents
from ..plans import cuda_graphs
from ..plans.plan import Data, Function
from ..plans.program import Program
from . import signature
from .frozen import Frozen, Needs


def programs(manifest: Data) -> list[Data]:
    """The general one, and then the variants."""
    return [manifest, *manifest["variants"]]


def section_name(kind: str, number: int) -> str:
    return f"{kind}.{number}" if number else kind


def build(
    manifest: Data,
    sections: Mapping[str, bytes],
    constants: Mapping[str, torch.Tensor],
    frozen: Frozen,
    device: torch.device,
    kind: str,
    cuda_graph: bool,
) -> Callable[..., Any]:
    """`kind` names the sections with the code to run."""
    forwards: dict[int, Callable[..., Any]] = {}
    for number, program in reversed(list(enumerate(programs(manifest)))):
        plans, interface = program["plans"], program["signature"]
        own = {key: constants[name] for key, name in program["constants"].items()}
        code = sections[section_name(kind, number)]
        functions = Program(manifest["target"], code, plans).load(own, device)
        if cuda_graph:
            results = interface["backward"]["results"] if "backward" in interface else None
            functions = cuda_graphs.replaying(functions, plans, device, results)
        names = [value["name"] for value in interface["inputs"]]
        frozen.needs[number] = Needs(
            [frozen.weights[x["name"]] for x in interface["inputs"] if x.get("is_frozen")],
            [frozen.weights[names[i]] for i in interface["sources"]],
            functions.get("prepare"),
            interface["derived"],
        )
        run = _joined(functions, plans, interface, device)
        forwards[number] = signature.build(
            interface, number, plans["forward"], run, forwards, device
        )
    return forwards[0]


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
