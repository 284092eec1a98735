"""`remelt.explain`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .backend import compile_dynamo_graph
from .options import Options
from .report import Report


def explain(fn: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None) -> Report:
    """Compile `fn` and call it once on `args`; report its kernels, fallbacks and saved tensors.

    The backward is in the report if anything requires a gradient, but is not run.
    """
    report = Report(_title=getattr(fn, "__name__", type(fn).__name__))
    parsed = replace(Options.parse(options), _is_explained=True)
    torch.compile(  # type: ignore[call-overload]
        fn,
        backend=lambda gm, inputs: compile_dynamo_graph(gm, inputs, parsed, report),
        dynamic=False,
        isolate_recompiles=True,
    )(*args)
    return report
