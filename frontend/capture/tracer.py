"""The one tracer, for `torch.compile` and for `remelt.export`.

All that decides what a graph holds is here: the decompositions, the operators that stay whole and
what counts as dead code. `gates` adds the backward. The entry points differ in what they hand it:

                  torch.compile                          remelt.export
    function      Dynamo's graph, in AOTAutograd's       the user's Python
                  wrappers for aliases and subclasses
    inputs        Dynamo's fake tensors and symbols      fake tensors with symbols of our own
    tangents      inputs, as AOTAutograd has run the     made while tracing, and then turned into
                  forward once before                    inputs
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from ...runtime.plans import control_flow
from ...runtime.torch_internals import HigherOrderOperator, OpOverload, pytree
from ..torch_internals import dispatcher, modes, tracing
from . import exposed
from .operators import attention, decompositions, undecomposed

_T = TypeVar("_T")


class Retrace(Exception):
    """What has been learnt while tracing calls for another start."""


class Tracer:
    """Traces one graph. A portable one may run on another device than its examples are on."""

    def __init__(self, *, is_portable: bool = False) -> None:
        self.is_portable, self.keeps_attention = is_portable, True

    def run(self, attempt: Callable[[], _T]) -> _T:
        """`attempt` makes fresh inputs and calls `trace`. It is repeated until it comes through."""
        undecomposed.install()
        while True:
            anomaly_mode = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            try:
                with dispatcher.diverting(), modes.restored_on_error():
                    return attempt()
            except attention.NotWhole:
                torch.set_anomaly_enabled(*anomaly_mode)
                self.keeps_attention = False
            except Retrace:
                pass

    def trace(
        self, function: Callable[..., Any], inputs: Sequence[Any], **settings: Any
    ) -> fx.GraphModule:
        """For a joint graph, `function` calls `gates.differentiate` once it has the results."""

        @functools.wraps(function)  # its parameters name the placeholders
        def traced(*args: Any) -> Any:
            graph = tracing.current_graph()
            tracing.protect(graph, _is_kept)
            if self.keeps_attention:
                attention.capturing[graph] = self.is_portable
            return function(*args)

        gm = tracing.make_fx(traced, inputs, decompositions.table(), **settings)
        attention.type_recordings(gm.graph)
        return gm


def is_control_flow(target: Any) -> bool:
    """Whether it is a branch or a loop whose bodies the runtime can run."""
    is_higher_order = isinstance(target, HigherOrderOperator)
    return is_higher_order and f"higher_order.{target.__name__}" in control_flow.HELPERS


def _is_kept(node: fx.Node) -> bool:
    """In eager, an unused operator still draws or raises. Our own passes know which ones can."""
    if is_control_flow(node.target):
        return not exposed.is_backward(node)
    if not isinstance(node.target, OpOverload) or node.target.is_view:
        return False
    return not node.target.__name__.startswith("sym_") and not exposed.is_backward(node)


def tensors_of(gm: fx.GraphModule) -> Iterator[Tensor]:
    """The fake values of its nodes."""
    values = pytree.tree_leaves([node.meta.get("val") for node in gm.graph.nodes])
    return (value for value in values if isinstance(value, Tensor))


def device_of(gm: fx.GraphModule) -> torch.device:
    """Where a graph runs: on the device that has most of its tensors, but for the CPU."""
    counts = Counter(x.device for x in tensors_of(gm) if x.device.type != "cpu")
    return max(reversed(counts), key=counts.__getitem__, default=torch.device("cpu"))
