"""The kernels and derivatives that the user has registered for `aten` operators from Python."""

from collections.abc import Iterator

import torch
from torch import fx

from .sources import TORCH_FOLDER


def registered() -> Iterator[tuple[str, str]]:
    """Each one's operator and dispatch key, as in `("aten::sin", "CPU")`."""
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


def refuse(graph: fx.Graph, device: torch.device) -> None:
    """A rule expands an operator into what torch's own kernel computes."""
    replaced = {operator for operator, key in registered() if key == device.type.upper()}
    for node in graph.nodes:
        if getattr(node.target, "_name", None) in replaced:
            raise NotImplementedError(f"the kernel of '{node.target}' has been replaced")
