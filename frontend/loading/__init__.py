"""Makes of a compiled graph the function that Dynamo calls."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..calling import direct, overlaps, recipes, replay, wrapped
from ..calling.traced import Traced
from ..calling.wrapped import Wrapped
from ..capture import Refused, dynamo_graph
from ..capture.dynamo_graph import Captured
from ..compilation import Result
from ..fallback import Eager
from ..options import Options
from ..torch_internals import dynamo, wrappers
from . import partition_stubs
from .partition_stubs import Saved


def load(
    captured: Captured, result: Result, options: Options, eager: Eager
) -> tuple[Traced, Callable[..., Any]]:
    """The function takes `captured.arguments`. The `Traced` is what the cache can keep of it."""
    program = result.program
    partition_stubs.guard_sizes(result, options)
    if "budget" in program.plans["forward"]:
        program.plans["forward"]["budget"]["is_shared"] = True
    if captured.takes_arguments:
        program.plans["forward"]["unversioned"] = sorted(captured.through_data.written)
    traced = Traced(program, result.imported.constants, result.device, result.imported.slots)
    traced.uses_cuda_graphs = options._uses_cuda_graphs and not options.check
    saved, recipe = None, replay.Recipe()
    if captured.stages.forward_outputs is not None:
        saved = Saved.of(result, captured.inputs)
        traced = _with_backward(traced, saved, captured, result)
        recipe = recipes.recipe(result, captured.arguments, _changed(captured, result))
    forward, backward = wrappers.boxed(*traced.load())

    complete = functools.partial(_completed, captured, recipe)
    with dynamo_graph.refusing(), wrapped.recording(complete, eager) as records:
        stubs = partition_stubs.build(captured, saved, result) if saved else None
        function = captured.stages.finish(forward, backward, stubs)
    if held := len(dynamo.held(captured.gm)):
        function = functools.partial(_without_first, held, function)
    [record] = records
    inputs, outputs = [x.meta.get("val") for x in captured.inputs], captured.outputs
    if record.is_plain and record.invents_aliases(inputs, outputs):
        raise Refused("AOTAutograd takes a copy of an overwritten tensor for a view of it")
    if record.merges_inputs:
        return traced, overlaps.pin_sharing(function, captured.arguments)
    if not record.is_plain or not all(map(_is_ordinary, captured.arguments)):
        return traced, function

    # The wrappers cost more than a small graph's kernels, so a call goes past them if it can.
    caller = direct.caller_for(record, traced.gradients, len(saved.tensors) if saved else 0)
    if not dynamo.is_split_by_ddp():
        traced.caller = caller or record.detached()
        return traced, caller.function(forward, backward, eager) if caller else function
    # DDP lays out its next piece by what `function` gives, but on a warm start by what `gm` does.
    if dynamo.has_layouts(captured.gm, captured.arguments, outputs[len(traced.overwritten) :]):
        traced.caller = caller or record.detached()
    return traced, function


def _with_backward(traced: Traced, saved: Saved, captured: Captured, result: Result) -> Traced:
    slots, count = traced.results, captured.stages.forward_outputs
    tensors = (x for x in captured.arguments if isinstance(x, torch.Tensor))
    return replace(
        traced,
        results=[*slots[:count], *saved.outputs],
        gradients=[None if slot is None else slot - saved.first for slot in slots[count:]],
        saved=saved.places,
        tangents=len(captured.inputs) - len(result.hosts["forward"].inputs),
        overwritten=captured.stages.overwritten,
        reach=captured.reach or None,
        parts=captured.parts,
        saves_subclasses=any(type(x) not in dynamo.TENSORS for x in tensors),
    )


def _changed(captured: Captured, result: Result) -> set[int]:
    """The arguments that a replay cannot take as the call has left them."""
    through_data = captured.through_data
    if not captured.graph.meta.get("may_be_replayed"):  # of the others, their versions will tell
        return through_data.written | through_data.assigned
    in_place = result.program.plans["forward"]["overwritten"]
    return {*captured.stages.overwritten, *in_place, *through_data.assigned}


def _completed(captured: Captured, recipe: replay.Recipe, record: Wrapped) -> Wrapped:
    if record.merges_inputs:
        recipe = replay.Recipe("it overwrites an argument that overlaps another")
    else:
        seen = record.analysis.mutated_graph_handled_indices_seen_by_autograd
        seen[:] = (i for i in seen if i not in captured.through_data.written)
    reach = None
    if captured.reach:
        masks = iter(captured.reach["inputs"])
        flags = (getattr(x, "requires_grad", False) for x in record.arguments["flat_args"])
        reach = captured.reach | {"inputs": [next(masks) if flag else 0 for flag in flags]}
    return replace(record, reach=reach, recipe=recipe)


def _without_first(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """AOTAutograd's function has the graph's own tensors already."""
    return function(*arguments[count:])


def _is_ordinary(argument: Any) -> bool:
    return dynamo.is_plain(argument) or type(argument) in (int, torch.SymInt)
