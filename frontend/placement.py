"""Where each node of Dynamo's graph runs: on which device, and on which stream.

A compiled function has one device, and runs on the stream that is current. So a graph that has
several of either is cut into `pieces`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..runtime.torch_internals import pytree
from .torch_internals import dynamo, fake_tensors

_CPU = torch.device("cpu")
_LARGE_ON_HOST = 1 << 16  # elements; ATen's call on fewer takes less time than another graph does


class Place(NamedTuple):
    device: torch.device
    stream: int | None  # as Dynamo numbers them; None for the caller's


def _tensors(data: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(fx.map_arg(data, dynamo.example))
    return [x for x in leaves if isinstance(x, Tensor)]


def _device(node: fx.Node) -> torch.device | None:
    """None if it can run with its neighbours. A transfer belongs to a GPU that it touches."""
    tensors = [*_tensors(node), *_tensors(node.all_input_nodes)]
    if gpu := next((x.device for x in tensors if x.device.type == "cuda"), None):
        return gpu
    is_large = any(fake_tensors.is_known(x.numel() >= _LARGE_ON_HOST) for x in tensors if x.is_cpu)
    return _CPU if is_large else None


def places(gm: fx.GraphModule) -> dict[fx.Node, Place]:
    """For each call. It is empty if they all run on one device, and on the caller's stream."""
    calls = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    has_gpu = any(x.is_cuda for x in _tensors(list(gm.graph.nodes)))
    devices = [_device(node) if has_gpu else _CPU for node in calls]
    device, found = next(filter(None, devices), _CPU), {}
    for node, own in zip(calls, devices, strict=True):
        device = own or device
        found[node] = Place(device, dynamo.stream_of(node))
    return {} if set(found.values()) <= {Place(device, None)} else found


def on_stream(
    number: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call it on that stream, and tell the allocator that its operands are in use there.

    The program's own variables would have kept them from being freed, but the graph's do not.
    """
    with contextlib.nullcontext() if number is None else dynamo.stream(number):
        for x in pytree.tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and x.is_cuda:
                x.record_stream(torch.cuda.current_stream(x.device))
        return function(*args, **kwargs)
