"""Says which operators stay in a traced graph though their results go unused.

In eager such a one still draws its random numbers, or raises. Our own passes know which ones can.
"""

import torch
from torch import fx

from ....runtime.torch_internals import OpOverload
from .. import exposed


def is_kept(node: fx.Node) -> bool:
    if node.target is torch.ops.higher_order.cond:
        return not exposed.is_backward(node)
    if not isinstance(node.target, OpOverload) or node.target.is_view:
        return False
    return not node.target.__name__.startswith("sym_") and not exposed.is_backward(node)
