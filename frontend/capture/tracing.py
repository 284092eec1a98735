"""Has AOTAutograd trace one graph, with the writes and views still in it.

For training that graph is joint, and we partition it ourselves, in MLIR.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch.utils import _pytree as pytree

from ...runtime.plans.plan import Function
from .. import compilation
from ..calling import direct, overlaps, recipes, replay, wrapped
from ..calling.traced import Slots, Traced
from ..compilation import Result
from ..report import log
from ..torch_internals import dynamo, modes, wrappers
from . import Refused, checkpoints, gates, partition_stubs, unused_results
from .operators import decompositions, undecomposed
from .rewrites import adam, data_attribute, dead_code, empties, scalar_indices

Compile = Callable[[fx.GraphModule, int | None], Result]

# These are no failures: they tell Dynamo how to go on.
_SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)

# AOTAutograd's analysis runs torch's functionalization, which rejects some valid programs.
_UNTRACEABLE = (
    "internal overlap",
    "as_strided_scatter",
    "output has alias annotations",
    "mutation on a view chain",
)


def trace(
    gm: fx.GraphModule, arguments: Sequence[Any], compile_: Compile, source: replay.Original
) -> tuple[Traced, Callable[..., Any]]:
    """Compile Dynamo's graph `gm`, by means of `compile_(graph, forward outputs or None)`.

    The `arguments`, like those of the function, begin with the tensors that `gm` holds.
    """
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if any(x.is_neg() or x.is_conj() or x._is_zerotensor() for x in tensors):
        raise Refused("an argument's memory does not hold its values, as in a conjugated view")
    hooks = _Hooks(compile_, arguments, source, data_attribute.rewrite(gm))
    hooks.sharded = dynamo.managed_by_fsdp(gm)
    with _settings(gm, bool(overlaps.sharing(arguments))):
        function, record = _run_aot_autograd(gm, arguments, hooks)
    traced = hooks.traced
    assert traced is not None
    if record.is_plain and record.invents_aliases(hooks.inputs, hooks.examples):
        raise Refused("AOTAutograd takes a copy of an overwritten tensor for a view of it")
    if record.merges_inputs:
        return traced, overlaps.pin_sharing(function, arguments)
    is_ordinary = all(dynamo.is_plain(x) or type(x) in (int, torch.SymInt) for x in arguments)
    if not record.is_plain or not is_ordinary:
        return traced, function
    caller = direct.caller_for(record, traced.gradients, hooks.tensors)
    if not dynamo.is_split_by_ddp():
        traced.caller = caller or record.detached()
        return traced, caller.function(
            hooks.forward, hooks.backward, source
        ) if caller else function
    # DDP lays out its next piece by what `function` gives, but on a warm start by what `gm` does.
    if dynamo.has_layouts(gm, arguments, hooks.examples[len(traced.overwritten) :]):
        traced.caller = caller or record.detached()
    return traced, function


def _run_aot_autograd(
    gm: fx.GraphModule, arguments: Sequence[Any], hooks: "_Hooks"
) -> tuple[Callable[..., Any], wrapped.Wrapped]:
    backend = aot_autograd(
        fw_compiler=lambda *_: hooks.forward,
        bw_compiler=lambda *_: hooks.backward,
        inference_compiler=hooks.inference,
        partition_fn=hooks.partition,
        decompositions=decompositions.table(),
        disable_functionalization=True,
        keep_inference_input_mutations=True,
    )
    skipped = len(dynamo.held(gm))
    scalar_indices.rewrite(gm)
    adam.rewrite(gm)
    checkpoints.note_settings(gm)
    try:
        with (
            modes.restored_on_error(),
            hooks.noting_overwritten(),
            undecomposed.keeping(),
            dead_code.keeping(gm),
            empties.tying(),
            unused_results.gating(hooks.gated),
            wrapped.recording(hooks.complete, hooks.source) as records,
        ):
            function = backend(gm, list(map(dynamo.stand_in, arguments[skipped:])))
    except (Refused, *_SIGNALS):
        raise
    except Exception as error:
        if error is hooks.error:
            raise
        raise Refused(_reason(error)) from error
    return (lambda *given: function(*given[skipped:])) if skipped else function, records[-1]


def _reason(error: Exception) -> str:
    """If the program is at fault, eager will raise that in its own words and at its own time."""
    log.debug("remelt: tracing failed", exc_info=error)
    if any(complaint in str(error) for complaint in _UNTRACEABLE):
        return "AOTAutograd cannot analyse one of its writes or views"
    headline = str(error).strip().partition("\n")[0]
    return f"AOTAutograd cannot trace it: {type(error).__name__}: {headline}"


class _Hooks:
    """What AOTAutograd calls while it traces one graph, and what has come of that."""

    forward: Function
    backward: Function | None

    def __init__(
        self,
        compile_: Compile,
        arguments: Sequence[Any],
        source: replay.Original,
        through_data: data_attribute.Uses,
    ) -> None:
        self.compile, self.arguments, self.source = compile_, arguments, source
        self.through_data = through_data
        self.gated, self.recipe = unused_results.Found(), replay.Recipe()
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        self.error: Exception | None = None  # of compiling or loading, and so none of tracing's
        self.has_inference_tensor = any(x.is_inference() for x in tensors)
        self.has_subclass = any(type(x) not in dynamo.TENSORS for x in tensors)
        self.is_unwrapped = not all(map(dynamo.is_plain, tensors))
        self.traced: Traced | None = None
        self.overwritten: Sequence[int] = ()
        self.inputs: list[Any] = []  # examples of the graph's inputs
        self.examples: list[Any] = []  # of the graph's outputs
        self.is_under_compiled_autograd = dynamo.is_under_compiled_autograd()  # until tracing
        self.sharded: Sequence[int] = ()  # the arguments whose storages FSDP frees and refills
        self.tensors = 0  # how many are saved

    def noting_overwritten(self) -> contextlib.AbstractContextManager[Any]:
        """The joint graph does not show the writes that the wrappers make after the forward."""
        name = "compute_inner_mutated_inp_indices_from_subclass_meta"
        compute = getattr(graph_compile, name)

        def note(*analyses: Any) -> Sequence[int]:
            self.overwritten = list(compute(*analyses))
            return self.overwritten

        return mock.patch.object(graph_compile, name, note)

    @contextlib.contextmanager
    def noting_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
            raise

    def inference(self, graph: fx.GraphModule, _: Any) -> Function:
        with self.noting_error():
            result = self.compile(graph, None)
        self.finish(graph, result, result.imported.slots)
        return self.forward

    def partition(
        self,
        joint: fx.GraphModule,
        _: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Sequence[int],
        **__: Any,
    ) -> Any:
        self.refuse_unlike_eager(joint.graph)
        inputs = joint.graph.find_nodes(op="placeholder")
        for position in self.overwritten:
            inputs[position].meta["is_overwritten"] = True
        for position in self.sharded if self.takes_arguments(joint.graph) else ():
            inputs[position].meta["is_resized"] = True
        if self.may_be_replayed(joint.graph):
            joint.meta["may_be_replayed"] = True
            for position in static_lifetime_input_indices:
                inputs[position].meta["is_weight"] = True
        if reach := self.gated.reach:
            reach |= gates.lift(joint.graph, compilation.device_of(joint))
        with self.noting_error():
            result = self.compile(joint, num_fwd_outputs)
        saved = partition_stubs.Saved.of(result, inputs)
        slots, primals = result.imported.slots, len(result.compiled.hosts["forward"].inputs)
        self.tensors = len(saved.tensors)
        changed = {*self.overwritten, *result.compiled.program.plans["forward"]["overwritten"]}
        if not joint.meta.get("may_be_replayed"):  # the versions of the arguments will tell
            changed = self.through_data.written
        changed |= self.through_data.assigned
        self.recipe = recipes.recipe(result, self.arguments, changed)
        self.finish(
            joint,
            result,
            [*slots[:num_fwd_outputs], *saved.outputs],
            gradients=[None if i is None else i - saved.first for i in slots[num_fwd_outputs:]],
            saved=saved.places,
            tangents=len(inputs) - primals,
            overwritten=self.overwritten,
            reach=reach or None,
            parts=self.gated.parts,
            saves_subclasses=self.has_subclass,
        )
        return partition_stubs.build(joint, inputs, num_fwd_outputs, saved, result)

    def refuse_unlike_eager(self, joint: fx.Graph) -> None:
        if self.is_under_compiled_autograd:
            raise Refused("compiled autograd cannot look into a backward that is compiled already")
        if self.has_inference_tensor:  # eager raises if it saves one, and we save other tensors
            raise Refused("it has a backward, and an argument was made in inference mode")
        if checkpoints.writes_outside(joint):
            raise Refused("a checkpoint updates state, which eager's backward does once more")
        if checkpoints.draws_anew(joint):
            raise Refused("a checkpoint draws random numbers, with preserve_rng_state=False")
        if self.through_data.assigned and not self.takes_arguments(joint):
            raise Refused(
                "it assigns to `.data`, beside overlapping arguments or tensor subclasses"
            )
        if self.through_data.assigned.intersection(self.overwritten):
            raise Refused("it assigns to the `.data` of a tensor that it overwrites under autograd")
        if data_attribute.replaces_saved_data(joint, self.through_data):
            raise Refused("it assigns to the `.data` of a tensor that its backward reads")

    def takes_arguments(self, joint: fx.Graph) -> bool:
        """Whether the graph's are the call's, neither merged nor unwrapped."""
        count = len(joint.find_nodes(op="placeholder")) - len(gates.tangents_of(joint))
        return not self.is_unwrapped and count == len(self.arguments)

    def may_be_replayed(self, joint: fx.Graph) -> bool:
        """Whether it pays to save the arguments for that."""
        communicates = any(map(checkpoints.is_collective, joint.nodes))
        return self.takes_arguments(joint) and not communicates and self.source.eager.budget is None

    def complete(self, record: wrapped.Wrapped) -> wrapped.Wrapped:
        recipe, reach = self.recipe, None
        if record.merges_inputs:
            recipe = replay.Recipe("it overwrites an argument that overlaps another")
        else:
            seen = record.analysis.mutated_graph_handled_indices_seen_by_autograd
            seen[:] = (i for i in seen if i not in self.through_data.written)
        if self.gated.reach:
            masks = iter(self.gated.reach["inputs"])
            flags = (getattr(x, "requires_grad", False) for x in record.arguments["flat_args"])
            reach = self.gated.reach | {"inputs": [next(masks) if flag else 0 for flag in flags]}
        return replace(record, reach=reach, recipe=recipe)

    def finish(self, graph: fx.GraphModule, result: Result, results: Slots, **joint: Any) -> None:
        outputs = pytree.tree_leaves(graph.graph.output_node().args)
        self.examples = [x.meta.get("val") if isinstance(x, fx.Node) else x for x in outputs]
        self.inputs = [x.meta.get("val") for x in graph.graph.find_nodes(op="placeholder")]
        partition_stubs.guard_sizes(result)
        program, constants = result.compiled.program, result.imported.constants
        if self.takes_arguments(graph.graph):
            program.plans["forward"]["unversioned"] = sorted(self.through_data.written)
        self.traced = Traced(program, constants, result.device, results, **joint)
        with self.noting_error():
            self.forward, self.backward = wrappers.boxed(*self.traced.load())


@contextlib.contextmanager
def _settings(gm: fx.GraphModule, arguments_overlap: bool) -> Iterator[None]:
    """The backward overwrites no saved tensor, which keeps retain_graph=True legal.

    It is traced as torch advises to run it, outside autocast, unless the user has said otherwise.
    Replaying the views of a result would start from the wrong tensor if arguments overlap.
    A tangent cannot have the strides of a result whose elements overlap, as windows do.
    The importer takes changing Python floats itself; torch's pass would specialise many of them.
    """
    autocast = config.backward_pass_autocast
    results = map(dynamo.example, pytree.tree_leaves(gm.graph.output_node().args))
    is_alike = config.guess_tangent_strides_as_outputs and not any(map(_may_overlap, results))
    with (
        config.patch(
            enable_autograd_cache=False,
            guess_tangent_strides_as_outputs=is_alike,
            view_replay_for_aliased_outputs=not arguments_overlap,
            backward_pass_autocast="off" if autocast == "same_as_forward" else autocast,
        ),
        mock.patch.object(graph_compile, "_apply_tensorify_python_scalars", lambda *_: None),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield


def _may_overlap(x: Any) -> bool:
    """With symbolic sizes, AOTAutograd never takes the strides."""
    if type(x) not in dynamo.TENSORS or x.layout != torch.strided:
        return False
    if any(type(n) is not int for n in (*x.shape, *x.stride())):
        return False
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and 0 < stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
