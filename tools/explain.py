"""`remelt.explain`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ..frontend import sources
from ..frontend.backend import compile_dynamo_graph
from ..frontend.capture import flex
from ..frontend.options import Options
from ..frontend.report import GraphBreak, Report, Speed
from ..frontend.torch_internals import dynamo
from ..pipelines import progress
from ..runtime.plans import plan

# Sizes stay static here, so a function may need many graphs where `torch.compile` needs two.
_MOST_GRAPHS = 256


class Explanation(Report):
    """The report that `explain` gives, which can also time products and be written as a page."""

    def speeds(self) -> list[Speed | None]:
        """Time each of `products` alone. It is None for one that cannot be timed."""
        if not self.products:
            return []
        from . import timing

        with progress.shown("timing the products"):
            return timing.speeds(self)

    def __str__(self) -> str:
        return self._text(self.speeds())

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Time each kernel, and write one page that needs no other file."""
        from . import page

        page.write(self, path)


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Explanation:
    """Compile `fn` and call it once; report its kernels, products, fallbacks and saved tensors.

    The backward is in the report if anything requires a gradient, but is not run.
    """
    report = Explanation(_title=getattr(fn, "__name__", type(fn).__name__))
    parsed = replace(Options.parse(options), _is_explained=True)

    @flex.trains_on_cpu
    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        own = Report()
        function = compile_dynamo_graph(gm, inputs, parsed, own)
        compiled = replace(own, fallbacks=list(own.fallbacks))

        def counted(*arguments: Any) -> Any:
            before = own._in_eager.copy()
            results = function(*arguments)
            if dynamo.shape_env() is None:  # or else DDP is trying it on fake tensors
                declined = list(own._in_eager - before)  # then none of its kernels has run
                report._extend(Report(fallbacks=declined) if declined else compiled)
            return results

        return counted

    def note(reason: str, frames: Sequence[tuple[str, int]]) -> None:
        line = sources.innermost(frames)
        found = GraphBreak(reason, "{}:{}".format(*line) if line else "")
        if found not in report.breaks:
            report.breaks.append(found)

    dynamo.retry_skipped_frames()
    compiled = torch.compile(fn, backend=backend, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]
    limit = torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS)  # type: ignore[attr-defined]
    token = plan.is_timed.set(True)  # for the calls that cannot be made again
    try:
        with dynamo.watching_breaks(note), limit:
            compiled(*args, **kwargs)
    finally:
        plan.is_timed.reset(token)
    return report
