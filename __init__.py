"""Remelt: a compiler for PyTorch on MLIR. Use it as `torch.compile(model, backend="remelt")`."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["explain", "export", "runtime"]

# Resolved on first use, so that `remelt.runtime` loads without MLIR or Dynamo, and on any torch.
# Each is the namesake of a module in `frontend`. `_backend` is the entry point for `torch.compile`.
_COMPILER = {"explain": "explain", "export": "export", "_backend": "backend"}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return importlib.import_module("remelt.runtime")
    if home := _COMPILER.get(name):
        importlib.import_module("remelt.frontend.versions").check_torch()
        return getattr(importlib.import_module(f"remelt.frontend.{home}"), home)
    raise AttributeError(f"module 'remelt' has no attribute {name!r}")
