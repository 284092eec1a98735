"""Refuses the graphs that AOTAutograd traces without complaint, but not as eager runs them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...runtime.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    is_any_autocast_enabled,
    is_zero_tensor,
)
from ..torch_internals import dynamo
from . import Refused

# Tracing does not run these, but copies of them in Python.
_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_AUTOCASTS = (dynamo.ENTER_AUTOCAST, torch.ops.higher_order.wrap_with_autocast)


def refuse(gm: fx.GraphModule, arguments: Sequence[Any]) -> None:
    """Raises `Refused` if Dynamo's graph `gm` is one of them."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if any(x.is_mkldnn for x in tensors):
        raise Refused("an argument has oneDNN's own layout")
    if any(x.is_neg() or x.is_conj() or is_zero_tensor(x) for x in tensors):
        raise Refused("an argument's memory does not hold its values, as in a conjugated view")
    nodes = [node for module in dynamo.graphs(gm) for node in module.graph.nodes]
    layers = [node for node in nodes if _name(node) in _LAYERS]
    if any(map(_has_dropout, layers)):
        raise Refused("tracing leaves out the dropout between recurrent layers")
    if layers and (is_any_autocast_enabled() or any(node.target in _AUTOCASTS for node in nodes)):
        raise Refused("tracing gives a recurrent layer other types under autocast")


def _name(node: fx.Node) -> str:
    """Of the function that it calls, if that is one of torch's own."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return name if str(node.target).startswith("aten.") else ""
    return name if getattr(node.target, "__module__", None) == "torch" else ""


def _has_dropout(layer: fx.Node) -> bool:
    if layer.kwargs:
        return True  # perhaps
    # The form for packed sequences has the batch sizes, and then the parameters come fourth.
    is_packed = isinstance(layer.args[3], list | tuple)
    settings = layer.args[5:8] if is_packed else layer.args[4:7]
    layers, dropout, is_training = map(dynamo.example, settings)
    return bool(is_training and layers != 1 and dropout != 0)
