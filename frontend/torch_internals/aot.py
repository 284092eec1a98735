"""Takes AOTAutograd apart into its two stages, so that a graph can be compiled between them.

The first analyses which results alias and which arguments are overwritten, unwraps tensor
subclasses, and has the graph traced. The second makes the run-time wrappers for what it has found.
By itself AOTAutograd goes straight on, and calls a compiler back from deep inside the second.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.backends import common
from torch._functorch import aot_autograd, config
from torch._functorch._activation_checkpointing import (
    remat_using_tags_for_fwd_loss_bwd_graph_pass as remat,
)
from torch._functorch._aot_autograd import (
    collect_metadata_analysis,
    graph_capture,
    graph_compile,
    subclass_utils,
)

from ...runtime.plans.plan import Function
from .fake_tensors import FakeTensor, dense_order
from .patching import replaced

_COERCE = "coerce_tangent_and_suggest_memory_format"
SIGNALS = (exc.RestartAnalysis, exc.SkipFrame)  # no failures: they tell Dynamo how to go on
is_opaque = graph_compile.is_opaque_node  # whether a node is an object, such as a device mesh


@contextlib.contextmanager
def settings(*, replays_views: bool, guesses_strides: bool) -> Iterator[None]:
    """For both stages. It may replay a result's views, and give a tangent its result's strides.

    A backward is traced as torch advises to run it, outside autocast, unless the user has said
    otherwise. It overwrites no saved tensor, which keeps retain_graph=True legal. The importer
    takes changing Python floats itself; torch's pass would specialise many of them. Waits and
    events keep their places without torch's wrapper, as any operator with unknown effects does.
    """
    autocast, theirs = config.backward_pass_autocast, getattr(collect_metadata_analysis, _COERCE)

    def coerce(x: Any) -> Any:
        """Torch would make a result with symbolic sizes contiguous, and so copy each tangent."""
        tangent, *rest = theirs(x)
        may_keep = guesses_strides and config.guess_tangent_strides_as_outputs
        is_permuted = may_keep and type(x) is FakeTensor and dense_order(x) is not None
        return (x.detach() if is_permuted else tangent), *rest

    with (
        config.patch(
            enable_autograd_cache=False,
            guess_tangent_strides_as_outputs=guesses_strides
            and config.guess_tangent_strides_as_outputs,
            view_replay_for_aliased_outputs=replays_views,
            backward_pass_autocast="off" if autocast == "same_as_forward" else autocast,
        ),
        replaced(collect_metadata_analysis, _COERCE, coerce),
        replaced(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        replaced(graph_compile, "_apply_tensorify_python_scalars", lambda *_: None),
        replaced(graph_capture, "wrap_all_sync_nodes_with_control_deps", lambda _: None),
    ):
        yield


class Stages:
    """AOTAutograd's work on one graph. Making this runs the first stage, and `finish` the second.

    `trace(function, inputs, **settings)` stands for `make_fx`, and `grad` for the
    `torch.autograd.grad` by which a joint graph gets its backward. The modes that both stages need
    stay entered until `stack` is closed.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        trace: Callable[..., fx.GraphModule],
        grad: Callable[..., Any],
    ) -> None:
        second_stage = graph_compile.aot_stage2_compile
        self._wrapped = wrapped = list[Callable[..., Any]]()  # what that will make

        def put_off(state: Any, captured: Any, *compilers: Any) -> Any:
            stack.enter_context(state.stack.pop_all())
            self._state, self._captured = state, captured
            self._second_stage = functools.partial(second_stage, state, captured, *compilers)
            return lambda arguments: wrapped[0](arguments), None

        def make_fx(function: Any, decomposition_table: Any, **rest: Any) -> Any:
            return lambda *inputs: trace(function, inputs, **rest)

        self._answers = answers = dict[str, Any]()  # for its calls back
        backend = common.aot_autograd(
            partition_fn=lambda *_, **__: answers.pop("stubs"),
            fw_compiler=lambda *_: answers["forward"],
            bw_compiler=lambda *_: answers["backward"],
            disable_functionalization=True,
            keep_inference_input_mutations=True,
        )
        with (
            replaced(graph_capture, "make_fx", make_fx),
            replaced(torch.autograd, "grad", grad),
            replaced(aot_autograd, "aot_stage2_compile", put_off),
        ):
            self._function = backend(gm, inputs)

        self.graph: fx.GraphModule = self._captured.graph_module
        outer, subclasses = self._state.fw_metadata, self._captured.maybe_subclass_meta
        self.weights: Sequence[int] = outer.static_input_indices  # the parameters and buffers
        # A joint graph does not show the writes that the wrappers make after its forward. It gives
        # those inputs' new values, the results, the bases of results that alias, and the gradients.
        self.overwritten: Sequence[int] = ()
        self.forward_outputs: int | None = None
        if self._state.needs_autograd:
            inner = subclasses.fw_metadata if subclasses else outer
            compute = subclass_utils.compute_inner_mutated_inp_indices_from_subclass_meta
            self.overwritten = list(compute(outer, inner))
            results = inner.num_outputs + inner.num_intermediate_bases
            self.forward_outputs = len(self.overwritten) + results

    def run_passes(self) -> None:
        """Those that torch's settings ask for before a compiler sees the graph."""
        if self.forward_outputs is None:
            if config.remat_using_tags_for_fwd_loss_bwd_graph:  # if it calls `backward` itself
                self.graph = remat.remat_using_tags_for_fwd_loss_bwd_graph(self.graph)
        elif callable(config.joint_custom_pass):
            self.graph = config.joint_custom_pass(self.graph, self._captured.updated_flat_args)

    def finish(
        self, forward: Function, backward: Function | None, stubs: Any = None
    ) -> Callable[..., Any]:
        """What takes `gm`'s arguments. For a joint graph, two `stubs` state both signatures."""
        self._answers.update(forward=forward, backward=backward, stubs=stubs)
        with config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False, joint_custom_pass=None):
            self._wrapped.append(self._second_stage()[0])
        return self._function
