"""Refuses the graphs that AOTAutograd traces without complaint, but not as eager runs them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.amp import autocast_mode

from .. import capture
from ..torch_internals import dynamo

# Tracing does not run these, but copies of them in Python.
_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def refuse(gm: fx.GraphModule, arguments: Sequence[Any]) -> None:
    """Raises `Refused` if Dynamo's graph `gm` is one of them."""
    if any(isinstance(x, torch.Tensor) and x.is_mkldnn for x in arguments):
        raise capture.Refused("an argument has oneDNN's own layout")
    layers = [node for node in _nodes(gm) if _name(node) in _LAYERS]
    if any(map(_has_dropout, layers)):
        raise capture.Refused("tracing leaves out the dropout between recurrent layers")
    if layers and _has_autocast(gm):
        raise capture.Refused("tracing gives a recurrent layer other types under autocast")


def _nodes(gm: fx.GraphModule) -> Iterator[fx.Node]:
    for module in gm.modules():
        if isinstance(module, fx.GraphModule):
            yield from module.graph.nodes


def _name(node: fx.Node) -> str:
    """Of the function that it calls, if that is one of torch's own."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    is_torchs = getattr(node.target, "__module__", None) in ("torch", "torch._ops.aten")
    return name if is_torchs else ""


def _has_dropout(layer: fx.Node) -> bool:
    if layer.kwargs:
        return True  # perhaps
    # The form for packed sequences has the batch sizes, and then the parameters come fourth.
    is_packed = isinstance(layer.args[3], list | tuple)
    settings = layer.args[5:8] if is_packed else layer.args[4:7]
    layers, dropout, is_training = map(dynamo.example, settings)
    return bool(is_training and layers != 1 and dropout != 0)


def _has_autocast(gm: fx.GraphModule) -> bool:
    entries = (autocast_mode._enter_autocast, torch.ops.higher_order.wrap_with_autocast)
    return torch._C._is_any_autocast_enabled() or any(node.target in entries for node in _nodes(gm))
