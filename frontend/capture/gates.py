"""Traces a backward with gates for missing tangents, and finds which results lead where.

Eager skips the backward of a result that the loss does not use. A zero for its tangent would not
do, as 0 * inf is NaN. So a gradient passes a *gate*, `where(flag, gradient, 0)`, before it joins
that of other results. The *reach* of an operation is the results that lead to it, as a bit mask.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import grad  # by name, as AOTAutograd's calls of it are diverted to us
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...runtime.plans.plan import Data
from ..torch_internals import fake_tensors, tracing
from . import checkpoints
from .rewrites import empties


def differentiate(
    outputs: Sequence[Any], inputs: Sequence[Any], tangents: Sequence[Any], positions: Iterable[int]
) -> tuple[Sequence[Any], Data]:
    """Trace the backward. Give a gradient or None for each input, and four parts of the reach.

    `positions` say where among the graph's tangents each of these will be. Until they are lifted,
    the gates' flags are constants.
    """
    graph, masks = tracing.current_graph(), [1 << position for position in positions]
    starts = list(map(get_gradient_edge, outputs))
    reach: dict[Any, int] = defaultdict(int)  # by autograd's nodes, the results that lead to them
    for start, mask in zip(starts, masks, strict=True):
        for node in _behind([start.node]):
            reach[node] |= mask
    users: dict[tuple[Any, int], int] = defaultdict(int)  # likewise, by edges
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    may_communicate = is_distributed or any(map(checkpoints.is_collective, graph.nodes))
    for node, results in reach.items():
        for edge in node.next_functions:
            users[edge] |= results
        if len(masks) > 1 and may_communicate:
            _note_reach(graph, node, results)
        joins = [reach.get(successor, results) != results for successor, _ in node.next_functions]
        if any(joins):
            node.register_hook(functools.partial(_gate_joins, graph, results, joins))
    ends = [x if isinstance(x, GradientEdge) else get_gradient_edge(x) for x in inputs]
    outside = set(_behind(end.node for end in ends))
    saving = {reach[node] for node in reach.keys() - outside if tracing.saves_tensors(node)}
    with empties.tying(reach if is_distributed else ()):
        gradients = grad(outputs, inputs, tangents, allow_unused=True)
    pairs = zip(ends, gradients, strict=True)
    return gradients, {
        "tangents": masks,
        "inner": [users[start.node, start.output_nr] for start in starts],
        "shared": [
            functools.reduce(operator.or_, (m for m in saving if m & own), own) for own in masks
        ],
        "inputs": [0 if gradient is None else reach[end.node] for end, gradient in pairs],
    }


def _behind(starts: Iterable[Any]) -> list[Any]:
    """These nodes of autograd's and all that they lead to, in an order that repeats."""
    found: dict[Any, None] = {}
    pending = list(starts)
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            pending += (successor for successor, _ in node.next_functions)
    return list(found)


def _note_reach(graph: fx.Graph, node: Any, results: int) -> None:
    """On what autograd's node traces. Eager sends its collectives only if such a result is used."""
    before: list[fx.Node] = []

    def begin(_: Any) -> None:
        before.append(next(iter(reversed(graph.nodes))))

    def end(*_: Any) -> None:
        for traced in itertools.takewhile(lambda x: x is not before[-1], reversed(graph.nodes)):
            traced.meta["reach"] = results

    node.register_prehook(begin)
    node.register_hook(end)


def _gate_joins(graph: fx.Graph, results: int, joins: list[bool], gradients: Any, _: Any) -> Any:
    pairs = zip(gradients, joins, strict=True)
    return tuple(_gate(graph, x, results) if is_joining else x for x, is_joining in pairs)


def _gate(graph: fx.Graph, gradient: Any, results: int) -> Any:
    if fake_tensors.is_wrapper(gradient):
        return fake_tensors.map_wrapped(gradient, lambda _, inner: _gate(graph, inner, results))
    is_dense = isinstance(gradient, torch.Tensor) and gradient.layout == torch.strided
    if not is_dense or not (gradient.is_floating_point() or gradient.is_complex()):
        return gradient
    is_open = torch.ones((), dtype=torch.bool, device=gradient.device)
    next(iter(reversed(graph.nodes))).meta["gate"] = (results, gradient.device)
    return torch.ops.aten.where.self(is_open, gradient, gradient.new_zeros(()))


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def lift(graph: fx.Graph, device: torch.device) -> Data:
    """Make the gates' flags the last arguments. Returns the last two parts of the reach."""
    tangents = tangents_of(graph)
    flags: dict[tuple[int, torch.device], fx.Node] = {}
    last = tangents[-1]
    for node in [node for node in graph.nodes if "gate" in node.meta]:
        gate = node.meta["gate"]
        if gate not in flags:
            with graph.inserting_after(last):
                last = flags[gate] = graph.placeholder(f"tangents_gate_{len(flags)}")
            last.meta |= {"val": node.meta["val"], "gate": gate}
        node.replace_all_uses_with(flags[gate])
        graph.erase_node(node)
    return {
        "gates": [(results, place != device) for results, place in flags],
        "on_host": [getattr(node.meta["val"], "device", device) != device for node in tangents],
    }
