"""Loads and launches compiled programs. It imports neither MLIR nor Dynamo.

A *program* is machine code for its kernels, and *launch plans* that say what the host does around
them. `plans` makes each plan into a Python function, which starts kernels through `launchers`, and
`autograd` joins a forward's function to a backward's. `bundles` keeps all of that in a file.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundles.bundle import BundleError
    from .bundles.loaded import load

__all__ = ["BundleError", "load"]


def __getattr__(name: str) -> Any:
    """On first use, so that `remelt-opt` can have `files` without the wait for torch."""
    if name in __all__:
        return getattr(importlib.import_module(".bundles.loaded", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
