"""Checks each call against its memory budget, before it allocates.

A *step* is one call of a compiled function. If that has graph breaks, its graphs share the budget:

    forward 1    its peak
    forward 2    its peak, and what graph 1 still holds
    backward 1   its peak and its tangents, what it found held, and what graph 2 has left:
                 its results, and its gradients

Where two graphs give a tensor a gradient, autograd also needs room for their sum.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import torch_internals
from .torch_internals import storage_identity


@dataclass
class _Graph:
    """One that has run."""

    storages: weakref.WeakSet[torch.UntypedStorage]  # of its results, and of what it has saved
    peak: int | None  # with what it found held; None if it has no backward
    gradients: dict[int, int]  # the bytes that its backward will find, by the tensors' storages


@dataclass
class Step:
    graphs: list[_Graph] = field(default_factory=list)
    differentiated: set[int] = field(default_factory=set)  # the identities of storages
    largest_sum: int = 0  # of two gradients, in bytes

    @staticmethod
    def current() -> "Step":
        """That of the compiled function which is running, or else a new one."""
        step: Step = torch_internals.compiled_call_state().setdefault(__name__, Step())
        return step

    def held(self) -> int:
        """The bytes that its graphs have made, and that are still alive."""
        self.graphs = [graph for graph in self.graphs if graph.storages]
        return sum(storage.nbytes() for graph in self.graphs for storage in graph.storages)

    def add_gradient(self, x: torch.Tensor) -> None:
        """It is there during each backward, back to that of the graph which made `x`."""
        key, storage = storage_identity(x), x.untyped_storage()
        if key in self.differentiated:
            self.largest_sum = max(self.largest_sum, x.nbytes)
        self.differentiated.add(key)
        makers = (i for i, graph in enumerate(self.graphs) if storage in graph.storages)
        for graph in self.graphs[0 if x.is_leaf else next(makers, -1) :]:
            graph.gradients[key] = max(graph.gradients.get(key, 0), x.nbytes)

    def backward_peak(self) -> int:
        pending = (x.peak + sum(x.gradients.values()) for x in self.graphs if x.peak is not None)
        return max((peak + self.largest_sum for peak in pending), default=0)


class Account:
    """One call of a graph, whose plan has this `budget`. Its `results` will take so many bytes."""

    def __init__(self, arguments: Sequence[Any], results: int, budget: dict[str, Any]) -> None:
        self.budget, self.results, self.peak = budget, results, 0
        self.step = Step.current() if budget.get("is_shared") else Step()
        self.held = self.step.held()
        tensors = _with_storage(arguments)
        self.given = set(map(storage_identity, tensors))
        for x in tensors:
            if x.requires_grad and budget["has_backward"]:
                self.step.add_gradient(x)

    def require(self, peak: int) -> None:
        self.peak = max(self.peak, peak + self.budget["workspace"] * torch.get_num_threads())
        needed = max(self.held + self.peak, self.step.backward_peak() + self.results)
        if needed > self.budget["bytes"]:
            shared = ", with the earlier graphs of its step" if self.step.graphs else ""
            raise ValueError(
                f"a memory budget of {self.budget['bytes'] / 2**20:.1f} MiB cannot be met by this "
                f"call{shared}: the least that can is '{needed}B' ({needed / 2**20:.1f} MiB)"
            )

    def close(self, outputs: Sequence[Any]) -> None:
        if not self.budget.get("is_shared"):
            return
        made = (x for x in _with_storage(outputs) if storage_identity(x) not in self.given)
        storages = weakref.WeakSet(x.untyped_storage() for x in made)
        results = _with_storage(outputs[: len(outputs) - self.budget["saved"]])
        tangents = {storage_identity(x): x.nbytes for x in results if x.is_floating_point()}
        peak = self.held + self.peak if self.budget["has_backward"] else None
        self.step.graphs.append(_Graph(storages, peak, tangents))


def _with_storage(values: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and torch_internals.has_storage(x)]
