"""Hands the backward that AOTAutograd asks for to the tracer, which gates it for unused results."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import grad  # by name, as `JointBackward` stands in for it

from ..torch_internals import fake_tensors, tracing
from . import gates
from .tracer import Tracer


@dataclass
class JointBackward:
    """Stands for `torch.autograd.grad`."""

    tracer: Tracer
    # What the graph takes for each tangent, which is several things for a tensor subclass. None
    # stands for a tensor.
    parts: list[list[Any]] = field(default_factory=list)

    def __call__(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tangents = kwargs.get("grad_outputs", ())
        if not _is_the_joint(inputs, tangents):
            return grad(outputs, inputs, *args, **kwargs)
        positions = []
        for tangent in tangents:
            parts = fake_tensors.unwrapped(tangent)
            parts = [None if isinstance(part, torch.Tensor) else part for part in parts]
            positions.append(sum(map(len, self.parts)) + parts.index(None))
            self.parts.append(parts)
        return self.tracer.differentiate(outputs, inputs, tangents, positions)


def _is_the_joint(inputs: Any, tangents: Any) -> bool:
    """Rather than the user's call, or torch's repeating ours for a mode, which passes tuples."""
    graph = tracing.current_graph()
    if not (graph and isinstance(inputs, list) and isinstance(tangents, list) and tangents):
        return False
    parts = [part for tangent in tangents for part in fake_tensors.unwrapped(tangent)]
    nodes = gates.tangents_of(graph)
    return len(parts) == len(nodes) and all(
        tracing.node_of(x) is node
        for x, node in zip(parts, nodes, strict=True)
        if isinstance(x, torch.Tensor)
    )
