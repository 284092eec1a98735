"""Shows launches to `torch.profiler`. While that is off, a launch only reads its flag."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler as state

__all__ = ["record", "state"]


def record(kernel: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """For a launcher to call if `state._is_profiler_enabled`."""
    with torch._C._profiler._RecordFunctionFast(f"remelt::{kernel}"):
        return function(*arguments)
