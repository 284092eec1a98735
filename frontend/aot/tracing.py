"""Has AOTAutograd trace one graph, with the writes and views still in it.

For training that graph is joint, and we partition it ourselves, in MLIR.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile

from ...runtime.plan import Function
from .. import decompositions, overlaps
from ..graphs import Result
from . import Refused, direct, shells, unused, wrapped
from .traced import Slots, Traced

Compile = Callable[[fx.GraphModule, int | None], Result]

# AOTAutograd's analysis runs torch's functionalization, which rejects some valid programs.
_UNTRACEABLE = ("internal overlap", "as_strided_scatter", "output has alias annotations")


def trace(
    gm: fx.GraphModule, example_inputs: Sequence[Any], compile_: Compile
) -> tuple[Traced, Callable[..., Any]]:
    """Compile Dynamo's graph `gm`, by means of `compile_(graph, forward outputs or None)`."""
    hooks = _Hooks(compile_)
    backend = aot_autograd(
        fw_compiler=lambda *_: hooks.forward,
        bw_compiler=lambda *_: hooks.backward,
        inference_compiler=hooks.inference,
        partition_fn=hooks.partition,
        decompositions=decompositions.table(),
        disable_functionalization=True,
        keep_inference_input_mutations=True,
    )
    try:
        with (
            _settings(overlaps.share_storage(example_inputs)),
            hooks.noting_inputs(),
            unused.gating(),
            wrapped.recording(lambda: bool(hooks.traced and hooks.traced.reach)) as records,
        ):
            function = backend(gm, example_inputs)
    except RuntimeError as error:
        if not hooks.traced and any(complaint in str(error) for complaint in _UNTRACEABLE):
            raise Refused("AOTAutograd cannot analyse one of its writes or views") from error
        raise
    traced, record = hooks.traced, records[-1]
    assert traced is not None
    if len(traced.program.plans["forward"]["inputs"]) < len(example_inputs):  # some became one
        return traced, overlaps.pin_sharing(function, example_inputs)
    if not record.is_plain or not direct.are_plain(example_inputs):
        return traced, function
    traced.caller = direct.describe(
        record.analysis, traced.gradients, hooks.tensors, record.takes_none
    )
    if traced.caller is None:
        traced.caller = record.detached()
        return traced, function
    return traced, traced.caller.function(hooks.forward, hooks.backward)


class _Hooks:
    """What AOTAutograd calls while it traces one graph, and what has come of that."""

    forward: Function
    backward: Function | None

    def __init__(self, compile_: Compile) -> None:
        self.compile = compile_
        self.traced: Traced | None = None
        self.overwritten: Sequence[int] = ()
        self.require_gradients: Sequence[bool] = ()
        self.tensors = 0  # how many are saved

    def noting_inputs(self) -> contextlib.AbstractContextManager[Any]:
        """Learn what the joint graph does not show, such as the writes that the wrappers make."""
        name = "compute_inner_mutated_inp_indices_from_subclass_meta"
        compute = getattr(graph_compile, name)

        def note(analysis: Any, unwrapped: Any) -> Sequence[int]:
            self.require_gradients = [info.requires_grad for info in unwrapped.input_info]
            self.overwritten = compute(analysis, unwrapped)
            return self.overwritten

        return mock.patch.object(graph_compile, name, note)

    def inference(self, graph: fx.GraphModule, _: Any) -> Function:
        result = self.compile(graph, None)
        self.finish(result, result.imported.slots)
        return self.forward

    def partition(self, joint: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any) -> Any:
        inputs = joint.graph.find_nodes(op="placeholder")
        for position in self.overwritten:
            inputs[position].meta["is_overwritten"] = True
        reach = unused.lift_gates(joint, self.require_gradients)
        result = self.compile(joint, num_fwd_outputs)
        saved = shells.Saved.of(result, inputs)
        slots, primals = result.imported.slots, len(result.compiled.hosts["forward"].inputs)
        self.tensors = len(saved.tensors)
        self.finish(
            result,
            [*slots[:num_fwd_outputs], *saved.outputs],
            gradients=[None if i is None else i - saved.first for i in slots[num_fwd_outputs:]],
            saved=saved.places,
            tangents=len(inputs) - primals,
            overwritten=self.overwritten,
            reach=reach,
        )
        return shells.build(joint, inputs, num_fwd_outputs, saved, result)

    def finish(self, result: Result, results: Slots, **joint: Any) -> None:
        shells.guard_sizes(result)
        program, constants = result.compiled.program, result.imported.constants
        self.traced = Traced(program, constants, result.device, results, **joint)
        self.forward, self.backward = wrapped.boxed(*self.traced.load())


@contextlib.contextmanager
def _settings(arguments_overlap: bool) -> Iterator[None]:
    """The backward overwrites no saved tensor, which keeps retain_graph=True legal.

    It is traced as torch advises to run it, outside autocast, unless the user has said otherwise.
    Replaying the views of a result would start from the wrong tensor if arguments overlap.
    The importer takes changing Python floats itself; torch's pass would specialise many of them.
    """
    autocast = config.backward_pass_autocast
    with (
        config.patch(
            enable_autograd_cache=False,
            view_replay_for_aliased_outputs=not arguments_overlap,
            backward_pass_autocast="off" if autocast == "same_as_forward" else autocast,
        ),
        mock.patch.object(graph_compile, "_apply_tensorify_python_scalars", lambda *_: None),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield
