"""Calls a compiled graph through AOTAutograd's run-time wrappers.

They rebuild results that alias, unwrap tensor subclasses, and make the writes that autograd must
see. We record how AOTAutograd makes them, so that a warm start can do the same.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo import eval_frame
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta

from ...runtime.autograd import routing
from ...runtime.autograd.derivative import Derivative
from ...runtime.plans.plan import Data, Function
from . import replay

_MAKERS = ("_aot_stage2c_make_inference_function", "_aot_stage2c_make_autograd_function")
_FORWARDS = ("compiled_fw", "compiled_fw_func")
_OF_THE_TRACE = (*_FORWARDS, "compiled_bw_func", "bw_compiler", "lazy_backward_info")
_WITH_TANGENTS = (
    OutputType.non_alias,
    OutputType.unsafe_view_alias,
    OutputType.custom_function_view,
)
_VIEWS_OF_HIDDEN_RESULTS = (
    OutputType.alias_of_intermediate,
    OutputType.alias_of_intermediate_save_as_output,
)


@dataclass(frozen=True)
class Wrapped:
    """One call of a maker."""

    maker: str
    arguments: dict[str, Any]
    reach: Data | None = None  # as `runtime.autograd.derivative` describes it
    recipe: replay.Recipe = field(default_factory=replay.Recipe)

    @property
    def analysis(self) -> Any:
        return self.arguments["fw_metadata"]

    @property
    def is_plain(self) -> bool:
        """Whether no tensor subclass goes in or comes out."""
        described = [*self.analysis.subclass_inp_meta, *self.analysis.subclass_fw_graph_out_meta]
        described += self.analysis.subclass_tangent_meta
        return all(isinstance(meta, PlainTensorMeta) for meta in described)

    @property
    def merges_inputs(self) -> bool:
        """Whether inputs that overlap have become one."""
        return any(wrapper.needs_post_compile for wrapper in self.arguments["wrappers"])

    @property
    def tangents(self) -> list[int]:
        """Autograd's node gives overwritten arguments, results and bases: those with a gradient."""
        analysis = self.analysis
        mutated = (analysis.input_info[i] for i in analysis.mutated_inp_runtime_indices)
        takes = [info.mutates_data and info.requires_grad for info in mutated]
        for info in analysis.output_info:
            takes.append(info.output_type in _WITH_TANGENTS and info.requires_grad_for_backward)
        takes += [True] * analysis.num_intermediate_bases
        return [i for i, is_taken in enumerate(takes) if is_taken]

    def derivative(self, compiled: routing.Backward, original: replay.Original) -> Derivative:
        analysis, with_base = self.analysis, OutputType.alias_of_intermediate_save_as_output
        bases = [i for i, info in enumerate(analysis.output_info) if info.output_type is with_base]
        again = replay.Replay(self.recipe, original, analysis.mutated_inp_runtime_indices, bases)
        return Derivative(compiled, analysis.num_forward_returns, self.tangents, self.reach, again)

    def invents_aliases(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """Whether the wrappers would rebuild as a view a result that the graph does not give so.

        The analysis runs on functionalized tensors, which lose their gaps when they are
        overwritten. A later `contiguous()` of a view then seems to need no copy.
        """
        count = len(self.analysis.mutated_inp_runtime_indices)  # their new values come first
        results = outputs[count:]
        for info, result in zip(self.analysis.output_info, results, strict=False):
            if info.output_type in (OutputType.alias_of_input, OutputType.is_input):
                bases = [*inputs, *outputs[:count]]
            elif info.output_type is OutputType.alias_of_intermediate_base_is_user_output:
                bases = [results[info.base_idx]]
            elif info.output_type in _VIEWS_OF_HIDDEN_RESULTS:
                bases = [results[self.analysis.num_outputs + info.base_idx]]
            else:
                continue
            storages = (x.untyped_storage() for x in bases if isinstance(x, torch.Tensor))
            if not any(storage is result.untyped_storage() for storage in storages):
                return True
        return False

    def detached(self) -> "Wrapped":
        """Without functions, graphs and fake tensors."""
        given = self.arguments
        changes: dict[str, Any] = dict.fromkeys(_OF_THE_TRACE) | {
            "flat_args": [],
            "aot_config": given["aot_config"].to_cacheable(),
        }
        return replace(self, arguments={key: changes.get(key, given[key]) for key in given})

    def function(
        self, forward: Function, backward: Function | None, original: replay.Original
    ) -> Callable[..., Any]:
        disable: Any = torch.compiler.disable
        forward, backward = boxed(forward, backward and disable(backward))
        changes = dict.fromkeys(_FORWARDS, forward) | {"compiled_bw_func": backward}
        arguments = {key: changes.get(key, data) for key, data in self.arguments.items()}
        with _our_autograd(self, original):
            function = getattr(graph_compile, self.maker)(**arguments)[0]
        return lambda *inputs: function(list(inputs))


def boxed(forward: Function, backward: Function | None) -> tuple[Function, Function | None]:
    """Mark them as taking their arguments in one list, which they may empty."""
    for function in filter(None, (forward, backward)):
        function._boxed_call = True  # type: ignore[attr-defined]
    return forward, backward


@contextlib.contextmanager
def recording(
    complete: Callable[[Wrapped], Wrapped], original: replay.Original
) -> Iterator[list[Wrapped]]:
    """`complete` adds to each record what our own compile has found."""
    records: list[Wrapped] = []

    def recorded(name: str) -> Callable[..., Any]:
        make = getattr(graph_compile, name)

        def maker(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(make).bind(*args, **kwargs).arguments
            records.append(complete(Wrapped(name, dict(arguments))))
            with _our_autograd(records[-1], original):
                return make(*args, **kwargs)

        return maker

    makers: dict[str, Any] = {name: recorded(name) for name in _MAKERS}
    with mock.patch.multiple(graph_compile, **makers):
        yield records


@contextlib.contextmanager
def _our_autograd(record: Wrapped, original: replay.Original) -> Iterator[None]:
    """Have the wrappers' autograd function behave as that of a direct call does."""
    factory = runtime_wrappers._AOTDispatchAutogradFunctionFactory
    original = factory.build

    def build(self: Any) -> type:
        theirs: Any = original(self)
        derivative = record.derivative(theirs.backward, original)

        class Remelt(theirs):  # type: ignore[misc]
            @classmethod
            def apply(cls, *inputs: Any) -> Any:
                return derivative.route(inputs, super().apply(*inputs))

            @staticmethod
            def forward(ctx: Any, *inputs: Any) -> Any:
                derivative.begin(ctx, inputs)
                return theirs.forward(ctx, *inputs)

            @staticmethod
            def backward(ctx: Any, gradients: list[Any]) -> Any:  # boxed, as theirs is
                return tuple(derivative.backward(ctx, gradients))

        hide(Remelt.backward)
        return Remelt

    def skip_analysis(self: Any) -> None:
        """The first call would run under a dispatch mode that takes no subclass of the user's."""
        self._is_first = False

    with (
        mock.patch.object(factory, "build", build),
        mock.patch.object(runtime_wrappers._FirstInvocationContext, "__init__", skip_analysis),
    ):
        yield


def hide(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a backward that is started from compiled code."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


hide(routing.RemeltResult.backward)
hide(routing.RemeltInputs.backward)
