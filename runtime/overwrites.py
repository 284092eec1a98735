"""Notices a saved tensor that has been overwritten, and says why that may surprise."""

from typing import Any

import torch

_COMPLAINT = "modified by an inplace operation"  # as autograd words it

active_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def explain(error: RuntimeError) -> None:
    if _COMPLAINT in str(error):
        error.add_note(
            "Remelt may save an argument or a result of compiled code where eager saves another "
            "tensor: write `x = x + y` for `x += y`, or clone it outside the compiled code"
        )


def with_versions(pack: Any, unpack: Any) -> torch.autograd.graph.saved_tensors_hooks:
    """The same hooks, with the check of versions that autograd omits under any, as in a checkpoint.

    A hook that has made a copy gives back a tensor that the write has not reached.
    """

    def packed(x: torch.Tensor) -> Any:
        witness = x.detach()
        witness.data = x.new_empty(0)  # it keeps the version counter, but not the memory
        return pack(x), witness, x._version

    def unpacked(data: Any) -> Any:
        kept, witness, version = data
        x = unpack(kept)
        if witness._version > version and x._version > version:
            raise RuntimeError(f"a tensor that the backward needs has been {_COMPLAINT}")
        return x

    return torch.autograd.graph.saved_tensors_hooks(packed, unpacked)
