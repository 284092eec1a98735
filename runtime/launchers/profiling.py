"""Shows launches to `torch.profiler`. While that is off, a launch only reads its flag."""

from collections.abc import Callable
from typing import Any

from .. import torch_internals


def record(kernel: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with torch_internals.profiled_range(f"remelt::{kernel}"):
        return function(*arguments)
