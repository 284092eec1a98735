"""Shows autograd which results of a compiled graph lead to which inputs, and to which others.

As one node, a graph would have autograd visit all its inputs for any result, and call their hooks.
So if its results differ, that node stays out of reach and only holds the saved tensors. In its
place, each result has a node that *collects* its gradient. The inputs that the same results lead
to are a *class*, and share a node that *delivers* theirs. Autograd runs the newest nodes first, so
all gradients have been collected when the first delivery runs the backward:

    features, loss = f(x, w)          collect loss -> collect features -> deliver x
                                                  \\-> deliver w

A set of results is a bit mask.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from .. import torch_internals
from ..plans.plan import Data
from ..torch_internals import is_view, keeps_graph, task_id, will_run

Backward = Callable[[Any, list[Any]], Sequence[Any]]  # of a node, and its results' gradients


class Stepwise(Protocol):
    """The graph as eager autograd sees it."""

    def backward(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """What the gradients of the results give the inputs."""

    def step(self, result: int, gradient: Any, stops: Sequence[int]) -> tuple[Any, Any]:
        """What the gradient of one result gives the results `stops`, and else the inputs."""


class _Link(NamedTuple):
    """Where the gradient of one result goes."""

    position: int
    behind: list[int]  # the other results that it leads to
    nearest: list[int]  # those that it leads to other than through a result
    classes: list[int]  # likewise the classes of inputs, each as the results that lead to it


class Routes:
    """A graph's `reach`, as `derivative` describes it, but for each of its `count` results."""

    def __init__(self, reach: Data, count: int, tangents: Sequence[int]) -> None:
        def by_result(key: str) -> list[int]:
            masks = dict(zip(tangents, reach[key], strict=True))
            return [masks.get(i, 0) for i in range(count)]

        self.results, self.inner, self.shared = map(by_result, ("tangents", "inner", "shared"))
        self.inputs: list[int] = reach["inputs"]
        self.every_result = sum(self.results)
        is_alike = {*self.inputs, *self.shared} <= {0, self.every_result}
        self.is_uniform = is_alike and not any(self.inner)  # then one node says it all
        self.classes: dict[int, list[int]] = {}
        for position, mask in enumerate(self.inputs):
            if mask:
                self.classes.setdefault(mask, []).append(position)
        order = [i for i, mask in enumerate(self.results) if mask]
        order.sort(key=lambda i: -self.inner[i].bit_count())  # so that what it leads to comes first
        self.links = list(map(self._link, order))

    def _link(self, position: int) -> _Link:
        own = self.results[position]
        behind = [i for i, mask in enumerate(self.inner) if mask & own]
        through = sum(self.results[i] for i in behind)
        nearest = [i for i in behind if not self.inner[i] & through]
        direct = [mask for mask in self.classes if mask & own and not mask & through]
        return _Link(position, behind, nearest, direct)


@dataclass
class _Task:
    """One run of autograd's engine."""

    stepwise: Stepwise | None = None
    visited: set[int] = field(default_factory=set)
    collected: dict[int, Any] = field(default_factory=dict)  # by result, for the backward
    inner: dict[int, Any] = field(default_factory=dict)  # by result, on their way to it
    found: dict[int, Any] = field(default_factory=dict)  # by input


class Call:
    """What the nodes of one call share. It refers to them weakly, as they refer to it.

    `stepwise` is asked for only if someone watches the gradient of a result that is used inside.
    """

    def __init__(
        self, node: Any, routes: Routes, backward: Backward, stepwise: Callable[[Any], Stepwise]
    ) -> None:
        self.node, self.routes, self.backward, self.stepwise = node, routes, backward, stepwise
        self.collectors: dict[int, Any] = {}
        self.watchable: dict[int, tuple[Any, Any]] = {}  # a result that is used inside; its hooks
        self.tasks: dict[int, _Task] = {}
        self.spent = 0  # the results that have had their one backward

    def route(self, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The results to hand out, in the place of those of the one node."""
        given = list(results)
        handles = {
            mask: _deliver(self, positions, *[inputs[i] for i in positions])
            for mask, positions in self.routes.classes.items()
        }
        for link in self.routes.links:
            i, _, nearest, masks = link
            edges = [*[given[j] for j in nearest], *[handles[mask] for mask in masks]]
            given[i] = _collect(self, (link, [results[i]]), *edges)
            self._note(i, given[i])
        return given

    def _note(self, position: int, result: Any) -> None:
        if result.grad_fn is None:
            return
        self.collectors[position] = weakref.ref(result.grad_fn, self._release)
        if self.routes.inner[position]:
            hooks = torch_internals.new_hook_table(result)  # they outlive the tensor
            self.watchable[position] = weakref.ref(result), weakref.ref(hooks)

    def task(self) -> _Task:
        if (number := task_id()) not in self.tasks:
            self.tasks[number] = _Task()
            torch_internals.after_task(lambda: self._finish(number))
        return self.tasks[number]

    def _finish(self, number: int) -> None:
        task = self.tasks.pop(number)
        if not keeps_graph():
            self.spent |= sum(self.routes.results[i] for i in task.visited)
            self._release()

    def _release(self, _: Any = None) -> None:
        """Free the saved tensors once no result that is still alive could have a backward."""
        alive = (i for i, collector in self.collectors.items() if collector() is not None)
        if not self.tasks and all(self.routes.shared[i] & self.spent for i in alive):
            self.node = None

    def collect(self, link: _Link, gradient: Any) -> list[Any]:
        task, (position, stops, nearest, _) = self.task(), link
        task.visited.add(position)
        if gradient is not None and stops and not task.stepwise and self._is_watched(stops):
            task.stepwise = self.stepwise(self._node_for(task))
        if gradient is not None and task.stepwise:
            inner, found = task.stepwise.step(position, gradient, stops)
            _add(task.inner, zip(stops, inner, strict=True))
            _add(task.found, enumerate(found))
        elif gradient is not None:
            task.collected[position] = gradient
        return [task.inner.pop(i, None) for i in nearest]

    def _is_watched(self, results: list[int]) -> bool:
        for tensor, hooks in (self.watchable[i] for i in results if i in self.watchable):
            if hooks() or getattr(tensor(), "retains_grad", False):
                return True
        nodes = [self.collectors[i]() for i in results if i in self.collectors]
        return any(asked is node for asked in torch_internals.nodes_asked_for() for node in nodes)

    def deliver(self, positions: list[int]) -> list[Any]:
        task = self.task()
        if task.collected:
            gradients = [task.collected.pop(i, None) for i in range(len(self.routes.results))]
            node = self._node_for(task)
            if task.stepwise:
                found = task.stepwise.backward(gradients)
            else:
                found = self.backward(node, gradients)
            _add(task.found, enumerate(found))
        return [task.found.pop(i, None) for i in positions]

    def _node_for(self, task: _Task) -> Any:
        """The saved tensors stay for a gradient that has yet to come.

        Another thread may bring it, or a later backward from a result that shares nothing with
        these.
        """
        if self.node is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved "
                "tensors have been freed: pass retain_graph=True the first time"
            )
        if keeps_graph():
            return self.node
        self.spent |= sum(self.routes.results[i] for i in task.visited)
        for i, collector in self.collectors.items():
            if i in task.visited or (node := collector()) is None:
                continue
            if will_run(node) or not self.routes.shared[i] & self.spent:
                return _Retained(self.node)
        return self.node


class _Retained:
    """A node whose backward may run again."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)

    def maybe_clear_saved_tensors(self) -> None:
        pass


def _add(totals: dict[int, Any], terms: Any) -> None:
    for key, term in terms:
        if term is not None:
            totals[key] = totals[key] + term if key in totals else term


class RemeltResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, data: tuple[_Link, list[Any]], *edges: Any) -> Any:
        ctx.call, (ctx.link, (result,)) = call, data
        ctx.others = [None] * len(ctx.link.classes)
        ctx.set_materialize_grads(False)
        own = result.detach()
        return own.view_as(own) if is_view(result) else own  # autograd refuses writes to that

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return None, None, *ctx.call.collect(ctx.link, gradient), *ctx.others


class RemeltInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, positions: list[int], *inputs: Any) -> Any:
        ctx.call, ctx.positions = call, positions
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)  # the device decides the engine's thread

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        return None, None, *ctx.call.deliver(ctx.positions)


_collect = torch_internals.bare_apply(RemeltResult)
_deliver = torch_internals.bare_apply(RemeltInputs)
