"""The one tracer, for `torch.compile` and for `remelt.export`.

All that decides what a graph holds is here: the decompositions, the operators that stay whole, what
counts as dead code, and the gates of the backward. The entry points differ in what they hand it:

                  torch.compile                          remelt.export
    function      Dynamo's graph, in AOTAutograd's       the user's Python
                  wrappers for aliases and subclasses
    inputs        Dynamo's fake tensors and symbols      fake tensors with symbols of our own
    tangents      inputs, as AOTAutograd has run the     made while tracing, and then turned into
                  forward once before                    inputs
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import grad  # by name, as AOTAutograd's calls of it are diverted to us

from ...runtime.plans.plan import Data
from ...runtime.torch_internals import pytree
from ..torch_internals import tracing
from . import gates, lower_attention
from .operators import attention, decompositions, undecomposed
from .rewrites import dead_code, empties


class Tracer:
    """Traces one graph. A portable one may run on another device than its examples are on."""

    def __init__(self, *, is_portable: bool = False, keeps_attention: bool = True) -> None:
        self.is_portable, self.keeps_attention = is_portable, keeps_attention
        self.reach: Data = {}  # as `runtime.autograd.derivative` describes it

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], **settings: Any
    ) -> fx.GraphModule:
        """For a joint graph, `function` calls `differentiate` once it has the results."""

        @functools.wraps(function)  # its parameters name the placeholders
        def traced(*args: Any) -> Any:
            tracing.protect(tracing.current_graph(), dead_code.is_kept)
            if not self.keeps_attention:
                return function(*args)
            with attention.capturing(self.is_portable):
                return function(*args)

        with undecomposed.keeping():
            gm = tracing.make_fx(traced, inputs, decompositions.table(), **settings)
        lower_attention.lower(gm.graph, only_irregular=True)
        return gm

    def differentiate(
        self,
        results: Sequence[Tensor],
        inputs: Sequence[Any],
        tangents: Sequence[Tensor],
        positions: Sequence[int],
    ) -> Sequence[Any]:
        """Trace the backward, and give a gradient or None for each of the `inputs`.

        `positions` say where among the graph's tangents each of these will be.
        """

        def backward() -> Sequence[Any]:
            with empties.tying(results):
                return grad(results, inputs, tangents, allow_unused=True)

        masks = [1 << position for position in positions]
        graph = tracing.current_graph()
        gradients, self.reach = gates.differentiate(graph, results, inputs, masks, backward)
        return gradients

    def finish(self, gm: fx.GraphModule) -> None:
        """Add the gates' flags to the inputs, once all the others are in place."""
        if self.reach:
            self.reach |= gates.lift(gm.graph, device_of(gm))


def tensors_of(gm: fx.GraphModule) -> Iterator[Tensor]:
    """The fake values of its nodes."""
    values = pytree.tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    return (value for value in values if isinstance(value, Tensor))


def device_of(gm: fx.GraphModule) -> torch.device:
    """Where a graph runs: on the first device in it that is not the CPU."""
    devices = (tensor.device for tensor in tensors_of(gm))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
