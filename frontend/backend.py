"""The backend that `torch.compile(..., backend="remelt")` finds. A warm start imports no MLIR."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.autograd import forward_ad

from ..pipelines import progress
from ..runtime import overwrites
from . import aot, cache, dynamo, overlaps
from .aot.traced import Traced
from .options import Options
from .report import Fallback, Report, announce


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"mode={mode!r} belongs to Inductor; Remelt takes only `options`")
    parsed, report, arguments = Options.parse(options), Report(), _arguments(gm, example_inputs)
    compile_ = functools.partial(_compile, gm, arguments, parsed, report)
    return _guarded(cache.load_or_compile(gm, arguments, parsed, report, compile_), gm, report)


def compile_dynamo_graph(
    gm: fx.GraphModule, example_inputs: Sequence[Any], options: Options, report: Report
) -> Callable[..., Any]:
    """Compile `gm` afresh, and add to `report` what became of it."""
    _, function = _compile(gm, _arguments(gm, example_inputs), options, report)
    return _guarded(function, gm, report)


def _arguments(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> list[Any]:
    return [*dynamo.held(gm).values(), *example_inputs]


def _compile(
    gm: fx.GraphModule, arguments: Sequence[Any], options: Options, report: Report
) -> tuple[Traced | None, Callable[..., Any] | None]:
    """Both are None if the graph must run in eager."""
    from . import graphs
    from .aot import tracing

    def compile_(graph: fx.GraphModule, forward_outputs: int | None) -> graphs.Result:
        device = graphs.device_of(graph)
        try:
            target = options.target_for(device)
            result = graphs.compile_graph(graph, forward_outputs, options, target, device)
        except NotImplementedError as error:
            raise aot.Refused(str(error)) from error
        report._extend(result.report)
        return result

    try:
        with progress.shown("tracing"), graphs.without_collection():
            return tracing.trace(gm, arguments, compile_)
    except aot.Refused as refusal:
        _fall_back(str(refusal), report)
        return None, None


def _guarded(
    function: Callable[..., Any] | None, gm: fx.GraphModule, report: Report
) -> Callable[..., Any]:
    """Look after what Dynamo does not guard. Some calls must run in eager."""
    if function is None:
        return gm.forward
    if held := dynamo.held(gm):
        function = functools.partial(function, *held.values())

    def call(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _fall_back("kernels have no forward-mode derivative", report)
        else:
            try:
                if hooks := overwrites.active_hooks(False):
                    with overwrites.with_versions(*hooks):
                        return function(*arguments)
                return function(*arguments)
            except overlaps.Overlap:
                _fall_back("it overwrites an argument that overlaps another", report)
        return gm.forward(*arguments)

    return call


def _fall_back(reason: str, report: Report) -> None:
    fallback = Fallback(f"a whole graph: {reason}", "forward", "")
    if fallback not in report.fallbacks:
        report.fallbacks.append(fallback)
        announce(fallback)
