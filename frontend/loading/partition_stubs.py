"""Tells AOTAutograd what our partition saves, and Dynamo which sizes our kernels can take.

A *stub* is an FX graph that only states a signature.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...dialects import sizes
from ...dialects.graph import Value
from ...dialects.sizes import Size
from ...runtime.plans.program import launches
from .. import budgets
from ..capture.dynamo_graph import Captured
from ..compilation import Result
from ..options import Options
from ..torch_internals import aot, dynamo, fake_tensors


def _symbolic(size: Size, symints: Mapping[str, torch.SymInt]) -> Any:
    return sizes.evaluate(size, symints, {"min": torch.sym_min, "max": torch.sym_max})


def guard_sizes(result: Result, options: Options) -> None:
    """Have Dynamo compile again when sizes outgrow 32 bits or a budget, or break a fact."""
    plans, hosts = result.program.plans, result.hosts
    limits = [
        hosts[name].largest(sizes.parse(str(limit)))
        for name, plan in plans.items()
        for step in launches({name: plan})
        for limit in step.get("limits", ())
    ]
    margins = [2**31 - 1 - limit for limit in dict.fromkeys(limits)]
    if budget := plans["forward"].get("budget"):
        most = budgets.highest_peak(options, result.report.peak) - result.report.workspace
        margins += (most - sizes.parse(str(peak)) for peak in budget["peaks"])
    margins = [n for n in margins if not sizes.depend_on_data(n)]
    margins += (sizes.parse(str(n)) for plan in plans.values() for n in plan.get("assumes", ()))
    for margin in margins:
        size = _symbolic(margin, result.imported.symints)
        if dynamo.can_guard(size):  # or else the plan's own check is to raise
            fake_tensors.require(size >= 0)


@dataclass(frozen=True)
class Saved:
    """What the forward keeps, in AOTAutograd's three classes, by positions among its outputs."""

    first: int
    tensors: list[int]
    opaque: dict[int, Any]  # arguments such as a device mesh, with their examples
    numbers: list[int]

    @staticmethod
    def of(result: Result, inputs: Sequence[fx.Node]) -> "Saved":
        forward = result.hosts["forward"]
        arguments = dict(zip(forward.inputs, inputs, strict=False))
        saved = Saved(len(forward.outputs) - len(forward.saved), [], {}, [])
        for i, value in enumerate(forward.outputs[saved.first :], saved.first):
            if value.is_tensor:
                saved.tensors.append(i)
            elif aot.is_opaque(arguments.get(value)):
                saved.opaque[i] = arguments[value].meta["val"]
            else:
                saved.numbers.append(i)
        return saved

    @property
    def outputs(self) -> list[int]:
        """In the order that AOTAutograd expects of the forward."""
        return [*self.tensors, *self.opaque, *self.numbers]

    @property
    def inputs(self) -> list[int]:
        """In the order that AOTAutograd gives to the backward."""
        return [*self.numbers, *self.tensors, *self.opaque]

    @property
    def places(self) -> list[int]:
        """Where, among those, each argument of our backward is."""
        place = {i: position for position, i in enumerate(self.inputs)}
        return [place[i] for i in (*sorted([*self.opaque, *self.numbers]), *self.tensors)]


def build(captured: Captured, saved: Saved, result: Result) -> tuple[fx.GraphModule, ...]:
    """The forward's stub and the backward's."""
    forward, count = result.hosts["forward"], captured.stages.forward_outputs
    examples = [(node.name, node.meta.get("val")) for node in captured.inputs]
    primals, tangents = examples[: len(forward.inputs)], examples[len(forward.inputs) :]
    outputs, symints = captured.outputs, result.imported.symints
    mode = fake_tensors.mode_of(outputs)

    def fake(value: Value) -> Any:
        if not value.is_tensor:  # AOTAutograd passes any number along if it looks symbolic
            with mode.shape_env.ignore_fresh_unbacked_symbols():
                if isinstance(value.expr, sizes.Expr):
                    return _symbolic(value.expr, symints)
                return mode.shape_env.create_unbacked_symint()
        shape = [_symbolic(n, symints) for n in value.shape]
        strides = [_symbolic(n, symints) for n in value.strides]
        dtype = getattr(torch, value.dtype.torch)
        return torch.empty_strided(
            shape, strides, dtype=dtype, device=value.device or result.device
        )

    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        kept = {i: fake(forward.outputs[i]) for i in (*saved.tensors, *saved.numbers)}
    kept |= saved.opaque
    return (
        _stub(primals, [*outputs[:count], *(kept[i] for i in saved.outputs)]),
        _stub([*((f"saved_{i}", kept[i]) for i in saved.inputs), *tangents], outputs[count:]),
    )


def _opaque(*args: Any) -> Any:
    raise RuntimeError("a stub only states a signature, and is never run")


def _stub(inputs: Sequence[tuple[str, Any]], outputs: Sequence[Any]) -> fx.GraphModule:
    graph = fx.Graph()

    def typed(node: fx.Node, value: Any) -> fx.Node:
        node.meta["val"] = value
        return node

    graph.call_function(_opaque, tuple(typed(graph.placeholder(k), x) for k, x in inputs))
    graph.output(tuple(x if x is None else typed(graph.call_function(_opaque), x) for x in outputs))
    return fx.GraphModule({}, graph)
