"""Describes one compiled program as a bundle's manifest has it."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from ...runtime.plans.plan import Data
from ...runtime.torch_internals import OpOverload, schema_of, storage_identity
from .. import compilation
from .trace import Trace


def describe(trace: Trace, result: compilation.Result, is_training: bool, prefix: str) -> Data:
    """The names of its constants start with `prefix`, and no attribute's path does."""
    signature, forward = _signature(trace, result.device), result.hosts["forward"]
    packings = {position: packing for position, *packing in forward.packings or ()}
    count = len(signature["inputs"])
    for position, value in enumerate(signature["inputs"]):
        if position in packings:
            value["packing"] = packings[position]
    signature |= {
        "variants": [],
        "sources": list(forward.sources),
        "derived": [packings.get(count + i) for i in range(forward.derived)],
        "reads_strides": _reads_strides(trace),
    }
    if trace.modes is not None:
        signature["modes"] = sorted(trace.modes)
    if is_training:
        signature["backward"] = _backward(trace, result)
    plans = result.program.plans
    return {
        "signature": signature,
        "plans": {name: _without_folders(plan) for name, plan in plans.items()},
        "constants": {key: f"{prefix}{key}" for key in result.imported.constants},
    }


def _reads_strides(trace: Trace) -> bool:
    """Whether it might do something else with an argument that lies otherwise.

    It may ask for the layout, or write to what `contiguous` or `reshape` has copied, but might not.
    """

    def storages(values: Iterable[Any]) -> set[int]:
        tensors = (x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided)
        return set(map(storage_identity, tensors))

    graph = trace.gm.graph
    pairs = zip(trace.inputs, graph.find_nodes(op="placeholder"), strict=False)
    given = [x for each, node in pairs if not each.state for x in (each.fake, node.meta.get("val"))]
    arguments, copies = storages(given), set[int]()
    for node in graph.nodes:
        if not isinstance(node.target, OpOverload):
            continue
        operands = storages(x.meta.get("val") for x in node.all_input_nodes[:1])
        if "as_strided" in str(node.target) or (
            schema_of(node.target).is_mutable and operands & copies
        ):
            return True
        is_laid_out = node.kwargs.get("memory_format") not in (None, torch.preserve_format)
        if node.target is torch.ops.aten.clone.default and is_laid_out and operands & arguments:
            copies |= storages([node.meta["val"]])
    return not arguments.isdisjoint(storages(trace.asked_layouts))


def _signature(trace: Trace, device: torch.device) -> Data:
    fakes, names = [each.fake for each in trace.inputs], [each.name for each in trace.inputs]
    inputs, sizes = trace.shapes.signature(fakes, names)
    for data, each in zip(inputs, trace.inputs, strict=True):
        data["name"] = each.name
        if isinstance(each.fake, torch.Tensor):
            data["dtype"] = str(each.fake.dtype).removeprefix("torch.")
            data["requires_grad"] = each.is_differentiable
            data["is_on_host"] = each.fake.device != device
            if data["is_on_host"] and each.fake.device.type != "cpu":
                raise ValueError(f"'{each.name}' is on '{each.fake.device}', not on '{device}'")
        if state := each.state:
            data |= {"role": state.role, "paths": state.paths, "transient": state.transient}
    return {"inputs": inputs, "arguments": trace.arguments, "result": trace.result, **sizes}


def _backward(trace: Trace, result: compilation.Result) -> Data:
    """What `runtime.autograd.gradients` needs to know."""
    saved = result.hosts["forward"].outputs[trace.count :]
    slots = result.imported.slots[trace.count :]
    return {
        "results": trace.count,
        "tensors": sum(value.is_tensor for value in saved),
        "tangents": trace.tangents,
        "gradients": [None if slot is None else slot - trace.count for slot in slots],
        "rewritten": trace.rewritten,
        "reach": trace.reach,
    }


def _without_folders(plan: Data) -> Data:
    """A bundle's bytes should not depend on where the program's source was."""
    steps = [
        step | {"source": os.path.basename(step["source"])} if "source" in step else step
        for step in plan["steps"]
    ]
    return plan | {"steps": steps}
