"""A *replay* runs a graph again in eager, for derivatives that its compiled backward cannot give.

The run is the call's over again: on the same values, with the same history under autograd, in the
same modes, and with the same random numbers. It writes only to copies.
"""

import contextlib
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from ...runtime import snapshots
from ...runtime.torch_internals import base_of, set_grad_enabled, version_of
from ..fallback import Eager
from ..torch_internals import dynamo, modes

Geometry = tuple[Sequence[int], Sequence[int]]  # a shape and strides

_is_leaf = operator.attrgetter("is_leaf")
_unsafe_view = torch.ops.aten._unsafe_view.default  # a view that does not keep its base alive


class Type(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    geometry: Geometry | None  # None if it is dynamic


@dataclass(frozen=True)
class Recipe:
    """Where each argument's value is found again. If nowhere, it does not matter: zeros will do."""

    obstacle: str | None = None  # why the graph cannot run again
    draws: bool = False
    differentiable: list[int] = field(default_factory=list)
    copied: Collection[int] = ()  # since the graph may write to them
    saved: dict[int, int] = field(default_factory=dict)  # by positions among the saved tensors
    held: list[int] = field(default_factory=list)  # by reference
    watched: list[int] = field(default_factory=list)  # the tensors among those
    types: dict[int, Type] = field(default_factory=dict)  # of the arguments that are not held


@dataclass(slots=True)
class _Note:
    """What one call keeps for its replay, by the lists of its `Recipe`."""

    histories: Sequence[torch.Tensor]
    held: Sequence[Any]
    versions: list[int]
    geometries: Sequence[Geometry] = ()
    generator: torch.Tensor | None = None


class Replay:
    """Autograd's node gives the `mutated` arguments, the results, and the `bases` of some."""

    def __init__(
        self, recipe: Recipe, eager: Eager, mutated: Sequence[int] = (), bases: Sequence[int] = ()
    ) -> None:
        self.recipe, self.eager, self.mutated, self.bases = recipe, eager, mutated, bases
        self.dynamic = [i for i, type_ in recipe.types.items() if type_.geometry is None]

    def note(self, inputs: Sequence[Any]) -> _Note:
        """Every call pays for this, so the usual case stays out of Python's loops."""
        recipe, take = self.recipe, inputs.__getitem__
        note = _Note(
            [*map(take, recipe.differentiable)],
            [*map(take, recipe.held)],
            [*map(version_of, map(take, recipe.watched))],
        )
        if not all(map(_is_leaf, note.histories)):
            note.histories = [x if x.is_leaf else _history(x) for x in note.histories]
        if self.dynamic:
            note.geometries = [(inputs[i].shape, inputs[i].stride()) for i in self.dynamic]
        if recipe.draws:
            note.generator = torch.get_rng_state()
        return note

    def run(self, note: _Note, saved: Sequence[torch.Tensor], cause: str) -> "_Run":
        recipe, eager = self.recipe, self.eager
        values = dict(zip(recipe.held, note.held, strict=True))
        obstacle = recipe.obstacle
        if [version_of(values[i]) for i in recipe.watched] != note.versions:
            obstacle = "an argument has been modified by an inplace operation since the call"
        if obstacle:
            raise RuntimeError(
                f"Remelt must run a compiled graph again in eager, as {cause}, but {obstacle}: "
                "leave that code uncompiled"
            )
        eager.accept(cause)
        with modes.without_transforms(), torch.random.fork_rng(devices=[]):
            arguments = self._arguments(note, values, saved)
            inputs = [  # edges, since the graph may overwrite the tensors
                get_gradient_edge(x) if getattr(x, "requires_grad", False) else None
                for x in arguments
            ]
            if note.generator is not None:
                torch.set_rng_state(note.generator)
            with modes.applied(eager.settings):
                results = list(eager.whole(*arguments))
        bases = [base_of(results[i]) for i in self.bases]
        return _Run([*(arguments[i] for i in self.mutated), *results, *bases], inputs)

    def _arguments(
        self, note: _Note, values: dict[int, Any], saved: Sequence[torch.Tensor]
    ) -> list[Any]:
        recipe, dynamic = self.recipe, dict(zip(self.dynamic, note.geometries, strict=True))
        histories = dict(zip(recipe.differentiable, note.histories, strict=True))
        arguments = []
        for i in range(len(values) + len(recipe.types)):
            x: Any = values.get(i)
            if i in recipe.types:
                dtype, device, geometry = recipe.types[i]
                shape, strides = geometry or dynamic[i]
                if i in recipe.saved:
                    x = saved[recipe.saved[i]].detach()
                    x = x if x.stride() == tuple(strides) else snapshots.copy(x, strides)
                else:
                    x = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
            if isinstance(x, torch.Tensor):
                x = _copy(x) if i in recipe.copied else x.detach()
            if i in histories:
                x = _with_history(x, histories[i])
            arguments.append(x)
        return arguments


def _history(x: torch.Tensor) -> torch.Tensor:
    """A tensor through which gradients reach `x` as it is now, without its memory."""
    set_grad_enabled(True)
    try:
        if type(x) not in dynamo.TENSORS:
            return x.view_as(x)
        handle: torch.Tensor = _unsafe_view(x, x.shape)
    finally:
        set_grad_enabled(False)
    handle.data = x.new_empty(0)
    return handle


def _copy(x: torch.Tensor) -> torch.Tensor:
    return snapshots.copy(x.detach(), x.stride()) if dynamo.is_plain(x) else x.detach().clone()


def _with_history(x: torch.Tensor, history: torch.Tensor) -> Any:
    """A leaf may have been frozen since the call, and be thawed before its gradient arrives."""
    was_frozen = not history.requires_grad
    try:
        with torch.enable_grad():
            return Attached.apply(history.requires_grad_(), [x])  # type: ignore[no-untyped-call]
    finally:
        if was_frozen:
            history.requires_grad_(False)


class Attached(torch.autograd.Function):
    """The elements of the tensor in a list, with the history of another."""

    @staticmethod
    def forward(ctx: Any, history: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return gradient, None


@dataclass(frozen=True)
class _Run:
    results: list[Any]
    inputs: list[Any]  # None for each that takes no gradient

    def backward(self, gradients: Sequence[Any]) -> Sequence[Any]:
        return self._differentiate(dict(enumerate(gradients)), self.inputs)

    def step(self, result: int, gradient: Any, stops: Sequence[int]) -> tuple[Any, Any]:
        edges = [get_gradient_edge(self.results[i]) for i in stops]
        with contextlib.ExitStack() as stack:
            for edge in edges:
                stack.enter_context(_blocked(edge))
            found = self._differentiate({result: gradient}, [*edges, *self.inputs])
        return found[: len(edges)], found[len(edges) :]

    def _differentiate(self, gradients: dict[int, Any], edges: Sequence[Any]) -> list[Any]:
        used = [i for i, x in gradients.items() if x is not None and self.results[i].requires_grad]
        found = torch.autograd.grad(
            [self.results[i] for i in used],
            [edge for edge in edges if edge is not None],
            [gradients[i] for i in used],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        remaining = iter(found)
        return [None if edge is None else next(remaining) for edge in edges]


def _blocked(edge: Any) -> Any:
    """Until the handle is removed, a gradient that arrives there goes no further."""

    def drop(gradients: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(None if i == edge.output_nr else x for i, x in enumerate(gradients))

    return edge.node.register_prehook(drop)
