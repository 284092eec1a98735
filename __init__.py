"""Remelt: a compiler for PyTorch on MLIR. Use it as `torch.compile(model, backend="remelt")`."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["explain", "export", "runtime"]

# Resolved on first use, so that `remelt.runtime` loads without MLIR or Dynamo, and on any torch.
# `_backend` is the entry point for `torch.compile`.
_COMPILER = {
    "explain": ("remelt.tools.explain", "explain"),
    "export": ("remelt.frontend.export", "export"),
    "_backend": ("remelt.frontend.backend", "backend"),
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return importlib.import_module("remelt.runtime")
    if name in _COMPILER:
        importlib.import_module("remelt.frontend.torch_internals.versions").require_torch()
        module, function = _COMPILER[name]
        return getattr(importlib.import_module(module), function)
    raise AttributeError(f"module 'remelt' has no attribute {name!r}")
