"""Copies of arguments, and gradients for fixed upstream ones. It needs no Remelt."""

import torch
from torch.utils import _pytree as pytree


def duplicate(x):
    """An equal tensor with the same layout, in memory of its own."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.layout != torch.strided:
        return x.clone()
    copy = torch.empty(0, dtype=x.dtype)
    return copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def with_gradients(fn, wanted):
    """`fn`, followed by its gradients for fixed, uneven upstream ones."""

    def joint(*args):
        args = [x.detach().requires_grad_(flag) for x, flag in zip(args, wanted, strict=True)]
        leaves = [x for x in args if x.requires_grad]
        outputs = pytree.tree_leaves(fn(*args))
        roots = [y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad]
        upstream = [
            (torch.arange(y.numel()) % 7 * 0.25 - 0.5).view(y.shape).to(y.dtype) for y in roots
        ]
        grads = torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots else ()
        grads = grads or [None] * len(leaves)
        return [y.detach() if isinstance(y, torch.Tensor) else y for y in outputs], grads

    return joint
