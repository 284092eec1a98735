"""Shows autograd which results of a compiled graph lead to which inputs, and to which others.

As one node, a graph would have autograd visit all its inputs for any result, and call their hooks.
So if its results differ, that node stays out of reach and only holds the saved tensors. In its
place, each result has a node that *collects* its gradient. The inputs that the same results lead
to share a node that *delivers* theirs. Autograd runs the newest nodes first, so all gradients have
been collected when the first delivery runs the backward:

    features, loss = f(x, w)          collect loss -> collect features -> deliver x
                                                  \\-> deliver w

A set of results is a bit mask.
"""

import functools
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

import torch

Backward = Callable[[Any, list[Any]], Sequence[Any]]  # of a node, and its results' gradients

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
_will_run = torch._C._will_engine_execute_node
_is_plain_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # with no `inputs`
_task_id = torch._C._current_graph_task_id
_START_OF_ENGINE = torch.autograd.graph._engine_run_backward.__code__


@dataclass(frozen=True)
class Routes:
    results: list[int]  # for each result, itself as a set; empty if it has no gradient
    inputs: list[int]  # for each input, the results that lead to it
    inner: list[int]  # for each result, the others that lead to it
    shared: list[int]  # for each result, those whose backward in eager frees what it needs

    @functools.cached_property
    def every_result(self) -> int:
        return sum(self.results)

    @property
    def is_uniform(self) -> bool:
        """Whether one node says it all."""
        masks = (*self.inputs, *self.shared)
        return not any(self.inner) and all(mask in (0, self.every_result) for mask in masks)


class Stepwise(Protocol):
    """The graph as eager autograd sees it."""

    def backward(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """What the gradients of the results give the inputs."""

    def step(self, result: int, gradient: Any, stops: Sequence[int]) -> tuple[Any, Any]:
        """What the gradient of one result gives the results `stops`, and else the inputs."""


def routed(
    routes: Routes, backward: Backward, stepwise: Callable[[Any], Stepwise]
) -> Callable[[Any, Sequence[Any], Sequence[Any]], list[Any]]:
    """A function of the one node, its inputs and its results, which gives the results to hand out.

    `stepwise` is asked for only if someone watches the gradient of a result that is used inside.
    """
    classes: dict[int, list[int]] = {}
    for position, mask in enumerate(routes.inputs):
        if mask:
            classes.setdefault(mask, []).append(position)
    order = [i for i, mask in enumerate(routes.results) if mask]
    order.sort(key=lambda i: -routes.inner[i].bit_count())  # so that what it leads to comes first
    links = [(i, *_links(routes, classes, i)) for i in order]

    def route(node: Any, inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        call, given = _Call(node, routes, backward, stepwise), list(results)
        handles = {
            mask: _deliver(call, positions, *[inputs[i] for i in positions])
            for mask, positions in classes.items()
        }
        for i, nearest, masks in links:
            edges = [*[given[j] for j in nearest], *[handles[mask] for mask in masks]]
            given[i] = _collect(call, (i, nearest, [results[i]]), *edges)
            call.note(i, given[i])
        return given

    return route


def _links(routes: Routes, classes: dict[int, Any], result: int) -> tuple[list[int], list[int]]:
    """The results and the classes of inputs that it leads to other than through a result."""
    own = routes.results[result]
    behind = [i for i, mask in enumerate(routes.inner) if mask & own]
    through = sum(routes.results[i] for i in behind)
    nearest = [i for i in behind if not routes.inner[i] & through]
    return nearest, [mask for mask in classes if mask & own and not mask & through]


@dataclass
class _Task:
    """One run of autograd's engine."""

    stepwise: Stepwise | None = None
    visited: set[int] = field(default_factory=set)
    collected: dict[int, Any] = field(default_factory=dict)  # by result, for the backward
    inner: dict[int, Any] = field(default_factory=dict)  # by result, on their way to it
    found: dict[int, Any] = field(default_factory=dict)  # by input


class _Call:
    """What the nodes of one call share. It refers to them weakly, as they refer to it."""

    def __init__(
        self, node: Any, routes: Routes, backward: Backward, stepwise: Callable[[Any], Stepwise]
    ) -> None:
        self.node, self.routes, self.backward, self.stepwise = node, routes, backward, stepwise
        self.collectors: dict[int, Any] = {}
        self.watchable: dict[int, tuple[Any, Any]] = {}  # a result that is used inside; its hooks
        self.tasks: dict[int, _Task] = {}
        self.spent = 0  # the results that have had their one backward

    def note(self, position: int, result: Any) -> None:
        if result.grad_fn is None:
            return
        self.collectors[position] = weakref.ref(result.grad_fn, self._release)
        if self.routes.inner[position]:  # as `register_hook` begins, since hooks outlive a tensor
            result._backward_hooks = OrderedDict()
            result.grad_fn._register_hook_dict(result)
            self.watchable[position] = weakref.ref(result), weakref.ref(result._backward_hooks)

    def task(self) -> _Task:
        if (number := _task_id()) not in self.tasks:
            self.tasks[number] = _Task()
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._finish(number))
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

    def collect(self, position: int, gradient: Any, nearest: list[int]) -> list[Any]:
        task, own = self.task(), self.routes.results[position]
        task.visited.add(position)
        stops = [i for i, mask in enumerate(self.routes.inner) if mask & own]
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
        return any(asked is node for asked in _nodes_asked_for() for node in nodes)

    def deliver(self, positions: list[int]) -> list[Any]:
        task = self.task()
        if task.collected:
            gradients = [task.collected.pop(i, None) for i in range(len(self.routes.results))]
            node = self._node_for(task)
            run = (
                task.stepwise.backward if task.stepwise else functools.partial(self.backward, node)
            )
            _add(task.found, enumerate(run(gradients)))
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
            if _will_run(node) or not self.routes.shared[i] & self.spent:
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


def _nodes_asked_for() -> list[Any]:
    """Those whose incoming gradients a running `torch.autograd.grad` is to return.

    The engine does not tell a node that, so it is read from the call that has started the engine.
    """
    if _is_plain_backward():
        return []
    asked = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is _START_OF_ENGINE:
                asked += frame.f_locals["args"][3]
            frame = frame.f_back
    nodes = (x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in asked)
    return [node for node in nodes if node is not None]


def _add(totals: dict[int, Any], terms: Any) -> None:
    for key, term in terms:
        if term is not None:
            totals[key] = totals[key] + term if key in totals else term


class RemeltResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, data: tuple[int, list[int], list[Any]], *edges: Any) -> Any:
        ctx.call, (ctx.position, ctx.nearest, (result,)) = call, data
        ctx.others = [None] * (len(edges) - len(ctx.nearest))
        ctx.set_materialize_grads(False)
        own = result.detach()
        return own.view_as(own) if result._is_view() else own  # autograd refuses writes to that

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return None, None, *ctx.call.collect(ctx.position, gradient, ctx.nearest), *ctx.others


class RemeltInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, positions: list[int], *inputs: Any) -> Any:
        ctx.call, ctx.positions = call, positions
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)  # the device decides the engine's thread

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Any, ...]:
        return None, None, *ctx.call.deliver(ctx.positions)


# What `Function.apply` adds to these is for torch.func.
_collect: Any = super(torch.autograd.Function, RemeltResult).apply
_deliver: Any = super(torch.autograd.Function, RemeltInputs).apply
