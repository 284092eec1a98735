"""What is registered for torch's operators, and what they give on fake tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops.effects import _get_effect

from ...runtime.torch_internals import OpOverload, pytree, without_autocast
from ..sources import TORCH_FOLDER


def overridden() -> Iterator[tuple[str, str]]:
    """The user's own kernels and derivatives for ATen's operators, as in `("aten::sin", "CPU")`."""
    for entry in sorted(torch.library._impls):
        space, name, key = entry.split("/")
        if space != "aten" or key == "Meta":  # which gives no values, and torch has a thousand
            continue
        operator = f"aten::{name}"
        lines = torch._C._dispatch_dump(operator).splitlines()
        origin = next((x for x in lines if x.startswith((f"{key}:", f"{key}[alias]:"))), "")
        # The functions of `torch.library` register in their own name what a user gives them.
        if TORCH_FOLDER not in origin or torch.library.__file__ in origin:
            yield operator, key


def refuse_overridden(graph: fx.Graph, device: torch.device) -> None:
    """A rule expands an operator into what torch's own kernel computes."""
    replaced = {operator for operator, key in overridden() if key == device.type.upper()}
    for node in graph.nodes:
        if getattr(node.target, "_name", None) in replaced:
            raise NotImplementedError(f"the kernel of '{node.target}' has been replaced")


def has_registered_effect(op: OpOverload) -> bool:
    """Whether torch keeps its calls in order though it writes to no tensor, as for printing."""
    return _get_effect(op) is not None


def result_types(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[torch.dtype] | None:
    """What `op` gives on these fake operands, or None if it cannot run. This adds no guard."""
    mode: Any = detect_fake_mode(pytree.tree_leaves((args, kwargs)))
    if mode is None or torch.Tag.dynamic_output_shape in op.tags:
        return None
    quiet = mode.shape_env.suppress_guards() if mode.shape_env else torch.no_grad()
    try:
        with mode, quiet, torch.no_grad(), without_autocast():
            return [result.dtype for result in pytree.tree_leaves(op(*args, **kwargs))]
    except (RuntimeError, TypeError, ValueError):
        return None
