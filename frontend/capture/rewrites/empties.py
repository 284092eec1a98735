"""Keeps a backward's dependences the same on a rank whose shard is empty.

For an empty tensor, some of autograd's formulas (those of `cat` and `repeat`) return fresh zeros
and ignore the gradient that they were given. Two collectives would then seem independent on that
rank alone, and it would put them into one bucket while its peers send two messages.
"""

import contextlib
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from ..autograd_graph import behind


def tying() -> contextlib.AbstractContextManager[Any]:
    """While AOTAutograd traces a backward, make such zeros follow from that gradient."""
    differentiate = torch.autograd.grad

    def grad(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        starts = (x.grad_fn for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor))
        with contextlib.ExitStack() as hooks:
            for node in behind(starts):
                hooks.enter_context(node.register_hook(_tie))
            return differentiate(outputs, *args, **kwargs)

    is_distributed = dist.is_available() and dist.is_initialized()
    return mock.patch.object(torch.autograd, "grad", grad if is_distributed else differentiate)


def _tie(results: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    tensors = [x for x in (*results, *given) if type(x) is FakeTensor]
    if not any(statically_known_true(x.numel() == 0) for x in tensors):
        return None

    def tied(result: Any) -> Any:
        for source in given:
            if type(result) is type(source) is FakeTensor:
                result = result + source.new_zeros((), dtype=result.dtype, device=result.device)
        return result

    return tuple(map(tied, results))
