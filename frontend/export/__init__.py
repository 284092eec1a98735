"""`remelt.export`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import __version__
from ...codegen import targets
from ...codegen.emission import ptx
from ...dialects.target import Target
from ...runtime import files, floats
from ...runtime.bundles import bundle
from ...runtime.bundles.signature import condition_text, symbol_place
from ...runtime.plans.plan import Data
from ...runtime.plans.program import Program
from .. import compilation
from ..capture import lower_attention
from ..capture.tracer import device_of
from ..options import Options
from ..report import log
from .subject import subject_of
from .trace import Trace, capture

_CPU_ONLY = ("_for_cpu", "_cpu_", "mkldnn", "onednn", "fbgemm", "nnpack", "aten._slow_conv")


@floats.default_mode()
def export(
    fn: Any,
    args: Sequence[Any] | None,
    path: files.FilePath,
    *,
    target: str = "cpu",
    training: bool = False,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compile a module, function or `ExportedProgram` into a file for `remelt.runtime.load`.

    The examples `args` give dtypes, shapes and strides, and `dynamic_shapes` frees sizes as it
    does for `torch.export`. With `training` the bundle has a backward too, for the parameters and
    the examples that require a gradient. Nothing is run, so `target` need not be this machine.
    """
    given = dict(options or {})
    orders = _orders(given.pop("stride_order", {}))
    if given.setdefault("target", target) != target and target != "cpu":
        raise ValueError(f"the target is given as both {target!r} and {given['target']!r}")
    parsed = Options.parse(given, also=["stride_order"])
    if parsed.check:
        raise ValueError("the option 'check' needs the compiler at run time, so no bundle has it")
    machine = targets.resolve(given["target"])
    files.destination(path)
    subject = subject_of(fn, args, dynamic_shapes)
    trace = capture(subject, training, machine.is_gpu, orders)
    lower_attention.lower(trace.gm.graph)
    device = device_of(trace.gm)
    if device.type != "cpu" and not machine.is_gpu:
        raise ValueError(f"the program uses '{device}', but the target is {given['target']!r}")
    for node in trace.gm.graph.nodes if machine.is_gpu else ():
        if node.op == "call_function" and any(mark in str(node.target) for mark in _CPU_ONLY):
            raise NotImplementedError(f"'{node.target}' runs only on a CPU, not in a GPU bundle")
    count = trace.count if training else None
    result = compilation.compile_graph(trace.gm, count, parsed, machine, trace.orders)
    program = result.compiled.program

    signature = _signature(trace, device)
    if conditions := " and ".join(f"({condition_text(c)})" for c in signature["conditions"]):
        places = (
            f"{symbol['name']} is from {symbol_place(symbol, trace.inputs[symbol['input']].name)}"
            for symbol in signature["symbols"]
        )
        log.warning("remelt: the bundle needs %s; %s", conditions, ", ".join(places))
    for name in trace.detached:
        log.warning("remelt: no gradient will pass from one call to the next through '%s'", name)
    if not subject.program:  # which has looked at the modes already
        signature["modes"] = sorted(trace.modes)
    if training:
        signature["backward"] = _backward(trace, result)
    states = [each.state for each in trace.inputs if each.state]
    # No attribute's path starts with a dot.
    constants = {key: f".{key}" for key in result.imported.constants}
    tensors = {state.paths[0]: state.tensor for state in states}
    tensors |= {constants[key]: data for key, data in result.imported.constants.items()}
    layouts, weights = bundle.pack_weights(tensors)
    manifest = {
        "producer": {"remelt": __version__, "torch": str(torch.__version__)},
        "target": program.target,
        "machine": None if machine.is_gpu else targets.architecture(machine),
        "features": targets.features(machine),
        "signature": signature,
        "plans": {name: _without_folders(plan) for name, plan in program.plans.items()},
        "fallbacks": sorted({fallback.op for fallback in result.report.fallbacks}),
        "weights": layouts,
        "constants": constants,
        "on_host": [name for name, tensor in tensors.items() if tensor.device != device],
    }
    bundle.write(path, bundle.Bundle(manifest, _code(program, machine) | {"weights": weights}))


def _orders(given: Any) -> dict[int, tuple[int, ...]]:
    def is_entry(index: Any, order: Any) -> bool:
        is_list = isinstance(order, list | tuple) and all(type(rank) is int for rank in order)
        return is_list and type(index) is int and index >= 0

    if not isinstance(given, Mapping) or not all(is_entry(*entry) for entry in given.items()):
        raise ValueError(f"stride_order is {given!r}, not of the form {{0: [3, 0, 2, 1]}}")
    return {index: tuple(order) for index, order in given.items()}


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
    saved = result.compiled.hosts["forward"].outputs[trace.count :]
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


def _code(program: Program, target: Target) -> dict[str, bytes]:
    if not target.is_gpu:
        return {"object": program.code}
    if not program.code or ptx.find_ptxas() is None:
        return {"ptx": program.code}
    return {"ptx": program.code, "cubin": ptx.assemble(program.code.decode(), target.arch)[0]}
