"""Shows that an example ran generated code, and did not fall back to eager."""

import contextlib
import os
from collections.abc import Iterator

from torch import profiler


@contextlib.contextmanager
def generated_kernels() -> Iterator[None]:
    """Count the launches of Remelt's kernels in a block, as `torch.profiler` sees them."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it logs each start and stop
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as profile:
        yield
    names = [event.name for event in profile.events() if event.name.startswith("remelt::")]
    print(f"{len(names)} launches of {len(set(names))} generated kernels")
    assert names, "no generated kernel ran"
