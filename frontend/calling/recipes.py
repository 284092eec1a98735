"""Works out, from a compiled joint graph, how a call of it can be replayed."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ...dialects import ops, table
from ..compilation import Result
from ..torch_internals import dynamo
from .replay import Recipe, Type


def recipe(result: Result, arguments: Sequence[Any], overwritten: Collection[int]) -> Recipe:
    """The call changes the `overwritten` arguments."""
    forward = result.hosts["forward"]
    hosts = (host for name, host in result.hosts.items() if name != "backward")
    nodes = [node for host in hosts for node in host.nodes]
    targets = [node.target for node in nodes if isinstance(node, ops.Call)]
    effects = [node.effects for node in nodes if isinstance(node, ops.Call | ops.Launch)]
    draws = "random" in effects
    tensors = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)]

    # Without these attributes, the compiled graph's arguments are not the call's.
    needed = set(tensors if forward.replay_needs is None else forward.replay_needs)
    # If a guard has fixed the value of a Python float, no kernel reads it.
    needed |= {i for i in tensors if dynamo.may_be_a_float(arguments[i]) and i not in overwritten}
    saved = {position: i for i, position in enumerate(forward.saved_arguments) if position >= 0}
    watched = [i for i in tensors if i in needed and i not in saved]
    types = {i: _type(arguments[i], forward.inputs[i]) for i in tensors if i not in watched}

    resized = {n.inputs[0] for n in forward.all(ops.Call) if n.target == table.RESIZE_STORAGE}
    changed = {*overwritten, *(i for i, x in enumerate(forward.inputs) if x in resized)}

    if any(isinstance(node, ops.Start) for node in nodes) or any("c10d" in x for x in targets):
        return Recipe("it would send its collectives a second time")
    if draws and (result.device.type != "cpu" or table.RESERVE in targets):
        return Recipe("it has drawn random numbers for a GPU, whose generator is not set back")
    if not set(watched).isdisjoint(overwritten):
        return Recipe("it has overwritten an argument of which no copy was kept")
    return Recipe(
        draws=draws or any(map(table.is_unknown, targets)),
        differentiable=[i for i in tensors if arguments[i].requires_grad],
        copied=tensors if forward.replay_needs is None else changed,
        saved=saved,
        held=[i for i in range(len(arguments)) if i not in types],
        watched=watched,
        types=types,
    )


def _type(x: torch.Tensor, value: Any) -> Type:
    is_static = value.is_tensor and all(type(n) is int for n in (*value.shape, *value.strides))
    return Type(x.dtype, x.device, (value.shape, value.strides) if is_static else None)
