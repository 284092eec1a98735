"""Has AOTAutograd trace its backward with gates, for the results that a loss does not use."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch

from ...runtime.plans.plan import Data
from . import gates


@dataclass
class Found:
    """Empty if the backward was not gated."""

    reach: Data = field(default_factory=dict)  # its `inputs` are those that require a gradient
    parts: list[list[Any]] = field(default_factory=list)  # of each tangent; None for a tensor


@contextlib.contextmanager
def gating(found: Found) -> Iterator[None]:
    differentiate = torch.autograd.grad

    def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        mode, tangents = proxy_tensor.get_proxy_mode(), kwargs.get("grad_outputs", ())
        if not mode or not _is_the_joint(mode.tracer, inputs, tangents):
            return differentiate(outputs, inputs, *args, **kwargs)
        found.parts = [list(map(_unless_tensor, _parts(tangent))) for tangent in tangents]
        firsts = itertools.accumulate(map(len, found.parts), initial=0)
        masks = [
            1 << first + part.index(None) for part, first in zip(found.parts, firsts, strict=False)
        ]
        gradients, found.reach = gates.differentiate(
            mode.tracer.graph,
            outputs,
            inputs,
            masks,
            lambda: differentiate(outputs, inputs, *args, **kwargs),
        )
        return gradients

    with mock.patch.object(torch.autograd, "grad", grad):
        yield


def _parts(x: Any) -> list[Any]:
    """What the graph takes for it: a tensor subclass may wrap several tensors, and objects."""
    if not _python_dispatch.is_traceable_wrapper_subclass(x):
        return [x]
    return [part for name in x.__tensor_flatten__()[0] for part in _parts(getattr(x, name))]


def _unless_tensor(part: Any) -> Any:
    return None if isinstance(part, torch.Tensor) else getattr(part, "real_obj", part)


def _is_the_joint(tracer: Any, inputs: Any, tangents: Any) -> bool:
    """Rather than a `torch.autograd.grad` in the user's code."""
    if not (isinstance(inputs, list) and isinstance(tangents, list) and tangents):
        return False
    parts = [part for tangent in tangents for part in _parts(tangent)]
    nodes: list[fx.Node] = gates.tangents_of(tracer.graph)
    if len(parts) != len(nodes):
        return False
    pairs = ((x, node) for x, node in zip(parts, nodes, strict=True) if isinstance(x, torch.Tensor))
    slots = ((proxy_tensor.get_proxy_slot(x, tracer, None), node) for x, node in pairs)
    return all(slot is not None and slot.proxy.node is node for slot, node in slots)
