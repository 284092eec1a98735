"""Calls a compiled graph through AOTAutograd's run-time wrappers, with our own derivative."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...runtime.autograd import routing
from ...runtime.autograd.derivative import Derivative
from ...runtime.plans.plan import Data, Function
from ..fallback import Eager
from ..torch_internals import dynamo, wrappers
from . import replay

# Compiled code may start a backward, which Dynamo would then try to trace.
dynamo.hide(routing.RemeltResult.backward)
dynamo.hide(routing.RemeltInputs.backward)


@dataclass(frozen=True)
class Wrapped(wrappers.MakerCall):
    """How AOTAutograd made one graph's wrappers, and what our own compile has found."""

    reach: Data | None = None  # as `runtime.autograd.derivative` describes it
    recipe: replay.Recipe = field(default_factory=replay.Recipe)

    def function(
        self, forward: Function, backward: Function | None, eager: Eager
    ) -> Callable[..., Any]:
        with _our_autograd(self, eager):
            return self.repeat(forward, backward)


@contextlib.contextmanager
def recording(complete: Callable[[Wrapped], Wrapped], eager: Eager) -> Iterator[list[Wrapped]]:
    """`complete` adds to each record what our own compile has found."""
    records: list[Wrapped] = []

    def record(call: wrappers.MakerCall) -> contextlib.AbstractContextManager[None]:
        records.append(complete(Wrapped(call.maker, call.arguments)))
        return _our_autograd(records[-1], eager)

    with wrappers.around_makers(record):
        yield records


def _our_autograd(record: Wrapped, eager: Eager) -> contextlib.AbstractContextManager[None]:
    """Have the wrappers' autograd function behave as that of a direct call does."""

    def subclass(theirs: Any) -> type:
        analysis = record.analysis
        count, mutated = analysis.num_forward_returns, analysis.mutated_inp_runtime_indices
        again = replay.Replay(record.recipe, eager, mutated, record.with_bases)
        derivative = Derivative(theirs.backward, count, record.tangents, record.reach, again)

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

        dynamo.hide(Remelt.backward)
        return Remelt

    return wrappers.subclassing(subclass)
