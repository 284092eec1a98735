"""Spells `prims.broadcast_in_dim` with ATen's views, since AOTAutograd cannot analyse it.

broadcast_in_dim(x, (2, 3, 4), (1,))   ->   x.unsqueeze(0).unsqueeze(2).expand(2, 3, 4)
"""

from collections.abc import Sequence

import torch
from torch import fx

from ...torch_internals import dynamo

_PRIMITIVE = torch.ops.prims.broadcast_in_dim


def rewrite(gm: fx.GraphModule) -> None:
    for module in dynamo.graphs(gm):
        nodes = [x for x in module.graph.nodes if x.target in (_PRIMITIVE, _PRIMITIVE.default)]
        for node in nodes:
            node.target = _expanded
        if nodes:
            module.recompile()


def _expanded(
    a: torch.Tensor, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> torch.Tensor:
    for axis in range(len(shape)):
        if axis not in broadcast_dimensions:
            a = a.unsqueeze(axis)
    return a.expand(shape)
