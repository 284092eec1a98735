"""AOTAutograd's run-time wrappers, which stand between Dynamo and a compiled graph.

They rebuild results that alias, unwrap tensor subclasses, and make the writes that autograd must
see. One of two functions of AOTAutograd's makes them: its *makers*, for inference and for training.
We record the maker's call, so that a warm start can repeat it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta

from ...runtime.plans.plan import Function
from .patching import replaced

_MAKERS = ("_aot_stage2c_make_inference_function", "_aot_stage2c_make_autograd_function")
_FORWARDS = ("compiled_fw", "compiled_fw_func")
_OF_THE_TRACE = (*_FORWARDS, "compiled_bw_func", "bw_compiler", "lazy_backward_info")
_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias)
_WITH_TANGENTS = (*_FRESH, OutputType.custom_function_view)
_VIEWS_OF_HIDDEN_RESULTS = (
    OutputType.alias_of_intermediate,
    OutputType.alias_of_intermediate_save_as_output,
)

# Tells Dynamo's next graph which axes of a result have symbolic sizes: (result, axes).
mark_dynamic = runtime_wrappers.mark_dynamo_propagated_dynamic_indices


@dataclass(frozen=True)
class MakerCall:
    maker: str
    arguments: dict[str, Any]

    @property
    def analysis(self) -> Any:
        """What AOTAutograd has found out about each input and each result."""
        return self.arguments["fw_metadata"]

    @property
    def is_plain(self) -> bool:
        """Whether no tensor subclass goes in or comes out."""
        metas = [*self.analysis.subclass_inp_meta, *self.analysis.subclass_fw_graph_out_meta]
        metas += self.analysis.subclass_tangent_meta
        return all(isinstance(meta, PlainTensorMeta) for meta in metas)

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

    @property
    def with_bases(self) -> list[int]:
        """The results whose bases autograd's node gives too."""
        infos, kind = self.analysis.output_info, OutputType.alias_of_intermediate_save_as_output
        return [i for i, info in enumerate(infos) if info.output_type is kind]

    @property
    def is_needed(self) -> bool:
        """Whether the wrappers have any view to rebuild, write to make or mode to set."""
        analysis = self.analysis
        return bool(
            any(info.output_type not in _FRESH for info in analysis.output_info)
            or any(info.mutates_metadata for info in analysis.input_info)
            or analysis.mutated_inp_runtime_indices
            or analysis.indices_of_inputs_that_requires_grad_with_mutations_in_bw
            or analysis.num_intermediate_bases
            or analysis.tokens
            or analysis.grad_enabled_mutation is not None
        )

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

    def detached(self) -> Self:
        """Without functions, graphs and fake tensors."""
        given = self.arguments
        changes: dict[str, Any] = dict.fromkeys(_OF_THE_TRACE) | {
            "flat_args": [],
            "aot_config": given["aot_config"].to_cacheable(),
        }
        return replace(self, arguments={key: changes.get(key, given[key]) for key in given})

    def repeat(self, forward: Function, backward: Function | None) -> Callable[..., Any]:
        """The wrappers around these functions."""
        if backward:
            backward = torch.compiler.disable(backward)  # type: ignore[no-untyped-call]
        forward, backward = boxed(forward, backward)
        changes = dict.fromkeys(_FORWARDS, forward) | {"compiled_bw_func": backward}
        arguments = {key: changes.get(key, data) for key, data in self.arguments.items()}
        function = getattr(graph_compile, self.maker)(**arguments)[0]
        return lambda *inputs: function(list(inputs))


def boxed(forward: Function, backward: Function | None) -> tuple[Function, Function | None]:
    """Mark them as taking their arguments in one list, which they may empty."""
    for function in filter(None, (forward, backward)):
        function._boxed_call = True  # type: ignore[attr-defined]
    return forward, backward


@contextlib.contextmanager
def around_makers(around: Callable[[MakerCall], Any]) -> Iterator[None]:
    """Have each maker run in the context manager that `around` gives for its call."""

    def maker(name: str, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(make).bind(*args, **kwargs).arguments
        with around(MakerCall(name, dict(arguments))):
            return make(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in _MAKERS:
            ours = functools.partial(maker, name, getattr(graph_compile, name))
            stack.enter_context(replaced(graph_compile, name, ours))
        yield


@contextlib.contextmanager
def subclassing(subclass: Callable[[Any], type]) -> Iterator[None]:
    """Have a maker use `subclass(theirs)` in the place of its own autograd function."""
    factory = runtime_wrappers._AOTDispatchAutogradFunctionFactory
    build = factory.build

    def skip_analysis(self: Any) -> None:
        """The first call would run under a dispatch mode that takes no subclass of the user's."""
        self._is_first = False

    with (
        replaced(factory, "build", lambda self: subclass(build(self))),
        replaced(runtime_wrappers._FirstInvocationContext, "__init__", skip_analysis),
    ):
        yield
