"""Makes an assignment at a 0-d tensor traceable, as Dynamo does only for a read there.

x[:, i, 2:] = y   ->   x.select(1, i.item())[:, 2:] = y
"""

import operator
from typing import Any

import torch
from torch import fx

from ...torch_internals import dynamo

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def rewrite(gm: fx.GraphModule) -> None:
    if not ((env := dynamo.shape_env()) and env.allow_scalar_outputs):
        return  # then Dynamo breaks the graph
    for node in gm.graph.find_nodes(op="call_function", target=operator.setitem):
        x, index, value = node.args
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, list | tuple) for part in parts):
            continue
        while places := [i for i, part in enumerate(parts) if _is_scalar(part)]:
            before, after = parts[: places[0]], parts[places[0] + 1 :]
            axis = -1 - sum(map(_axes, after)) if ... in before else sum(map(_axes, before))
            with gm.graph.inserting_before(node):
                position = gm.graph.call_method("item", (parts[places[0]],))
                x = gm.graph.call_method("select", (x, axis, position))
            position.meta["stack_trace"] = node.meta.get("stack_trace")
            parts = before + after
            node.args = (x, tuple(parts) or ..., value)


def _is_scalar(part: Any) -> bool:
    x = dynamo.example(part)
    return isinstance(x, torch.Tensor) and x.dim() == 0 and x.dtype in _INTEGERS


def _axes(part: Any) -> int:
    """How many axes it indexes."""
    x = dynamo.example(part)
    if isinstance(x, torch.Tensor) and x.dtype not in _INTEGERS:  # a mask
        return x.dim()
    return 0 if x is None or isinstance(x, bool) else 1
