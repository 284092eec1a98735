"""The backend that `torch.compile(..., backend="remelt")` finds. A warm start imports no MLIR."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from ..pipelines import progress
from ..runtime.plans import assignments, calls
from ..runtime.torch_internals import dispatch_mode_count, dual_level
from . import budgets, cache, capture, fallback, pieces
from .calling import overlaps
from .calling.traced import Traced
from .capture import flex, untraceable
from .capture.rewrites import regions
from .options import Options
from .report import Report
from .torch_internals import dynamo, modes
from .torch_internals.fake_tensors import FakeTensor, unwrapped

# Libraries pass these on. They all compile alike: nothing is tuned while compiling.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


@flex.trains_on_cpu
def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}; torch has {', '.join(map(repr, _MODES))}")
    parsed = replace(Options.parse(options), _uses_cuda_graphs=mode in _WITH_CUDA_GRAPHS)
    return compile_dynamo_graph(gm, example_inputs, parsed, Report(), caches=True)


def compile_dynamo_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    report: Report,
    *,
    caches: bool = False,
) -> Callable[..., Any]:
    """Compile `gm`, afresh unless it `caches`, and add to `report` what became of it."""
    dynamo.unify_data_assignments(gm)
    cuts = None if options.memory_budget is not None else pieces.cut(gm)
    if cuts is None:
        regions.inline(gm)
    options = budgets.for_graph(options, gm, example_inputs)
    eager = fallback.Eager(gm, options, report)
    # DDP gives fake examples for real arguments. Otherwise Dynamo guards that they stay fake.
    parts = (part for x in example_inputs for part in unwrapped(x))
    if any(isinstance(part, FakeTensor) for part in parts) and not dynamo.is_split_by_ddp():
        eager.accept("an argument is a fake tensor", takes_memory=False)
        return eager.function
    if cuts is None and dynamo.has_streams(gm):
        eager.accept("it changes streams where it cannot be cut")
        return eager.function
    if cuts is None:
        return _compile_whole(gm, example_inputs, options, report, eager, caches)

    def compile_piece(
        piece: fx.GraphModule, examples: list[Any]
    ) -> Callable[[], Callable[..., Any]]:
        regions.inline(piece)
        own = Report()
        function = _compile_whole(
            piece, examples, options, own, fallback.Eager(piece, options, own), caches
        )

        def use() -> Callable[..., Any]:
            report._extend(own)
            return function

        return use

    eager.build()
    return _guarded(pieces.joined(gm, cuts, compile_piece), gm, eager)


def _compile_whole(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    report: Report,
    eager: fallback.Eager,
    caches: bool,
) -> Callable[..., Any]:
    arguments = [*dynamo.held(gm).values(), *example_inputs]
    assigns_data = bool(dynamo.data_assignments(gm))
    compile_ = functools.partial(_compile, gm, arguments, options, report, eager)
    if caches and not dynamo.has_ragged_sizes():
        function = cache.load_or_compile(gm, arguments, options, report, compile_, eager)
    else:
        _, function = compile_(False)
    if function is None:
        return eager.function
    return _guarded(assignments.applied(function) if assigns_data else function, gm, eager)


def _compile(
    gm: fx.GraphModule,
    arguments: Sequence[Any],
    options: Options,
    report: Report,
    eager: fallback.Eager,
    caches_ir: bool,
) -> tuple[Traced | None, Callable[..., Any] | None]:
    """A graph's whole way from torch to a launch. Both are None if it must run in eager."""
    from . import compilation, loading  # these import MLIR
    from .capture import dynamo_graph

    try:
        untraceable.refuse(gm, arguments)
        eager.build()
        with (
            progress.shown("tracing"),
            compilation.without_collection(),
            flex.writing_out(),
            dynamo_graph.capturing(gm, arguments, has_budget=eager.budget is not None) as captured,
        ):
            forward_outputs = captured.stages.forward_outputs
            result = compilation.compile_or_refuse(
                captured.graph, forward_outputs, options, caches_ir
            )
            loaded = loading.load(captured, result, options, eager)
    except capture.Refused as refusal:
        eager.accept(str(refusal))
        return None, None
    report._extend(result.report)
    return loaded


def _guarded(
    function: Callable[..., Any], gm: fx.GraphModule, eager: fallback.Eager
) -> Callable[..., Any]:
    """Look after what Dynamo does not guard. Some calls must run in eager."""
    if held := dynamo.held(gm):
        function = functools.partial(function, *held.values())
    if dynamo.is_all_in_inference_mode(gm):
        function = modes.in_inference_mode(function)
    writes_inference_tensor = fallback.inference_check(gm)

    def call(*arguments: Any) -> Any:
        if dispatch_mode_count() and (mode := fallback.intercepting_mode()):
            reason = f"it is called under a {type(mode).__name__}"
            return eager.run(reason, arguments, takes_memory=not mode.is_infra_mode())
        if dual_level() >= 0:
            reason = "kernels have no forward-mode derivative"
        elif writes_inference_tensor and writes_inference_tensor(arguments):
            reason = "it overwrites an inference tensor outside inference mode"
        else:
            try:
                return function(*arguments)
            except overlaps.Overlap:
                reason = "it overwrites an argument that overlaps another"
            except calls.EarlyMismatch as mismatch:
                reason = str(mismatch)
        return eager.run(reason, arguments)

    return call
