"""Keeps the results that a loss does not use out of the gradients.

Eager autograd never visits what lies behind such a result. One backward for all results would
instead run on zeros there, which gives NaN behind an infinite derivative, and zeros for a
parameter whose `grad` should stay None. So where one result's gradient joins that of others, it
passes a *gate*: `where(is_open, gradient, 0)`, with `is_open` a further argument of the backward.

A set of results is a bit mask, by the positions of their tangents.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.autograd.graph import get_gradient_edge
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from ...runtime import calls, expressions
from ...runtime.plan import Data, Function
from .autograd_graph import behind

_Gate = tuple[int, torch.device]  # it is open if one of these results is used


@dataclass(frozen=True)
class Reach:
    gradients: list[int]  # for each input, the results that lead to it
    gates: list[_Gate]
    devices: list[torch.device]  # of the tangents

    def without_unused(self, backward: Function, plan: Data) -> Function:
        """A backward that takes None for any of its tangents."""
        count = len(self.devices)
        bits = [(i - count, 1 << i) for i in range(count)]
        described = plan["inputs"][: len(plan["inputs"]) - len(self.gates)]
        gradients, gates, everything = self.gradients, self.gates, (1 << count) - 1

        def run(arguments: list[Any]) -> list[Any]:
            used = everything
            for i, bit in bits:
                if arguments[i] is None:
                    used -= bit
            if used == everything and not gates:
                return backward(arguments)
            if not used:
                return [None] * len(gradients)
            for i, bit in bits:
                if not used & bit:
                    arguments[i] = _zeros(described[i], self.devices[i], described, arguments)
            arguments += [_flag(bool(used & results), device) for results, device in gates]
            pairs = zip(backward(arguments), gradients, strict=True)
            return [gradient if used & results else None for gradient, results in pairs]

        return run


def _zeros(value: Data, device: torch.device, inputs: list[Data], arguments: list[Any]) -> Any:
    """The backward takes each size of its tangents as an argument."""
    pairs = zip(inputs, arguments, strict=True)
    known = {expressions.source(each["size"]): size for each, size in pairs if "size" in each}
    shape, strides = (eval(expressions.tuple_source(value[k]), known) for k in ("shape", "strides"))
    dtype = calls.named("dtype", value["dtype"])
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()


@functools.cache
def _flag(is_open: bool, device: torch.device) -> torch.Tensor:
    return torch.tensor(is_open, device=device)


def gating() -> contextlib.AbstractContextManager[Any]:
    """While AOTAutograd traces a backward, put gates into it. Their flags are constant so far."""
    differentiate = torch.autograd.grad

    def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mode = proxy_tensor.get_proxy_mode()
        if not mode or not _is_the_joint(mode.tracer, inputs, kwargs.get("grad_outputs")):
            return differentiate(outputs, inputs, *args, **kwargs)
        reach = _place_gates(mode.tracer.graph, outputs)
        edges = list(map(get_gradient_edge, inputs))
        gradients = differentiate(outputs, inputs, *args, **kwargs)
        pairs = zip(edges, gradients, strict=True)
        found = [reach[edge.node] for edge, gradient in pairs if gradient is not None]
        _tangents(mode.tracer.graph)[0].meta["reach"] = found
        return gradients

    return mock.patch.object(torch.autograd, "grad", grad)


def _tangents(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def _is_the_joint(tracer: Any, inputs: Any, tangents: Any) -> bool:
    """Rather than a `torch.autograd.grad` in the user's code, or one of tensor subclasses."""
    if not (isinstance(inputs, list) and isinstance(tangents, list) and tangents):
        return False
    if any(type(x) is not FakeTensor for x in (*inputs, *tangents)):
        return False
    slots = (proxy_tensor.get_proxy_slot(x, tracer, None) for x in tangents)
    return [slot and slot.proxy.node for slot in slots] == _tangents(tracer.graph)


def _place_gates(graph: fx.Graph, outputs: Sequence[torch.Tensor]) -> dict[Any, int]:
    """Returns, for each of autograd's nodes, the results that lead to it."""
    reach: dict[Any, int] = defaultdict(int)
    for position, output in enumerate(outputs):
        for node in behind([get_gradient_edge(output).node]):
            reach[node] |= 1 << position

    def gate(gradient: Any, results: int) -> Any:
        if type(gradient) is not FakeTensor or gradient.layout != torch.strided:
            return gradient
        is_open = torch.ones((), dtype=torch.bool, device=gradient.device)
        next(iter(reversed(graph.nodes))).meta["gate"] = (results, gradient.device)
        return torch.ops.aten.where.self(is_open, gradient, gradient.new_zeros(()))

    def hook(results: int, joins: list[bool], gradients: Any, _: Any) -> Any:
        pairs = zip(gradients, joins, strict=True)
        return tuple(gate(x, results) if is_joining else x for x, is_joining in pairs)

    for node, results in reach.items():
        joins = [reach.get(successor, results) != results for successor, _ in node.next_functions]
        if any(joins):
            node.register_hook(functools.partial(hook, results, joins))
    return reach


def lift_gates(joint: fx.GraphModule, count: int) -> Reach | None:
    """Make the gates' flags the last arguments. The forward has `count` results.

    None if the graph was not gated.
    """
    graph, tangents = joint.graph, _tangents(joint.graph)
    if not tangents or "reach" not in tangents[0].meta:
        return None
    flags: dict[_Gate, fx.Node] = {}
    last = tangents[-1]
    for node in [node for node in graph.nodes if "gate" in node.meta]:
        gate = node.meta["gate"]
        if gate not in flags:
            with graph.inserting_after(last):
                last = flags[gate] = graph.placeholder(f"tangents_gate_{len(flags)}")
            last.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(flags[gate])
        graph.erase_node(node)
    found = iter(tangents[0].meta["reach"])
    outputs = pytree.tree_leaves(graph.output_node().args)
    gradients = [0 if gradient is None else next(found) for gradient in outputs[count:]]
    return Reach(gradients, list(flags), [node.meta["val"].device for node in tangents])
