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
    pytree,
    storage_identity,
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
    if any(map(is_zero_tensor, tensors)):
        raise Refused("an argument is a tensor of zeros that has no memory")
    if any(x.is_neg() or x.is_conj() for x in tensors) and _exposes_lazy_view(gm):
        raise Refused("it overwrites or returns the memory of a conjugated or negated view")
    nodes = [node for module in dynamo.graphs(gm) for node in module.graph.nodes]
    layers = [node for node in nodes if _name(node) in _LAYERS]
    if any(map(_has_dropout, layers)):
        raise Refused("tracing leaves out the dropout between recurrent layers")
    if layers and (is_any_autocast_enabled() or any(node.target in _AUTOCASTS for node in nodes)):
        raise Refused("tracing gives a recurrent layer other types under autocast")


def _exposes_lazy_view(gm: fx.GraphModule) -> bool:
    """The graph works on a copy of such an argument."""
    inputs = (node for op in ("placeholder", "get_attr") for node in gm.graph.find_nodes(op=op))
    tensors = [x for x in map(dynamo.example, inputs) if isinstance(x, torch.Tensor)]
    lazy = {storage_identity(x) for x in tensors if x.is_neg() or x.is_conj()}
    results = map(dynamo.example, pytree.tree_leaves(gm.graph.output_node().args))
    exposed = *filter(dynamo.is_written, tensors), *results
    return any(isinstance(x, torch.Tensor) and storage_identity(x) in lazy for x in exposed)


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
