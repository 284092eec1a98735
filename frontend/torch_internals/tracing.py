"""`make_fx`, which runs a function on fake tensors and records each ATen operator as a node."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental import proxy_tensor

from ...runtime.torch_internals import OpOverload, pytree

_proxy: Any = proxy_tensor
untraced = _proxy.disable_proxy_modes_tracing  # within it, operators run but leave no node


def make_fx(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Any],
    **rest: Any,
) -> fx.GraphModule:
    """The Python dispatcher is on, since many of ATen's own kernels need static sizes."""
    with enable_python_dispatcher():
        return proxy_tensor.make_fx(function, decompositions, **rest)(*inputs)


def current_graph() -> Any:
    """The `fx.Graph` that this thread is tracing into, or None."""
    mode = _proxy.get_proxy_mode()
    return mode.tracer.graph if mode else None


def current_constants() -> torch.nn.Module:
    """What the current graph's `get_attr` nodes read from."""
    root: torch.nn.Module = _proxy.get_proxy_mode().tracer.root
    return root


def node_of(x: Tensor) -> Any:
    """The `fx.Node` that gives `x` in the current graph, or None."""
    slot = _proxy.get_proxy_slot(x, _proxy.get_proxy_mode().tracer, None)
    return slot.proxy.node if slot else None


def record(op: OpOverload, args: Sequence[Any], results: Sequence[Any]) -> fx.Proxy:
    """Trace `op` as if it had been called and had given `results`, which were made untraced."""
    tracer = _proxy.get_proxy_mode().tracer
    proxies = pytree.tree_map(tracer.unwrap_proxy, tuple(args))
    proxies = pytree.tree_map_only(fx.Node, tracer.proxy, proxies)
    call: fx.Proxy = tracer.create_proxy("call_function", op, proxies, {})
    with untraced():
        _proxy.track_tensor_tree(results, call, constant=None, tracer=tracer)
    return call


class SideGraph:
    """A second graph, into which parts of a program are traced in place of the current one."""

    def __init__(self) -> None:
        outer = _proxy.get_proxy_mode()
        self.graph = fx.Graph()
        self.tracer = _proxy._GraphAppendingTracerEx(self.graph)
        self.tracing = _proxy.ProxyTorchDispatchMode(  # a context, which may be entered again
            self.tracer, outer.tracing_mode, decomposition_table=outer.decomposition_table
        )

    def input(self, x: Tensor) -> Tensor:
        """A leaf of autograd with the memory and the version of `x`, and a placeholder here."""
        with untraced():
            leaf = x.detach().requires_grad_(x.requires_grad)
            placeholder = fx.Proxy(self.graph.placeholder("input"), self.tracer)
            _proxy.track_tensor_tree(leaf, placeholder, constant=None, tracer=self.tracer)
        return leaf


def protect(graph: fx.Graph, is_kept: Callable[[fx.Node], bool]) -> None:
    """Have `graph.eliminate_dead_code` spare these nodes too, whoever calls it."""

    def eliminate(graph: fx.Graph, is_impure: Any = fx.Node.is_impure) -> bool:
        return fx.Graph.eliminate_dead_code(graph, lambda node: is_kept(node) or is_impure(node))

    graph.eliminate_dead_code = functools.partial(eliminate, graph)  # type: ignore[method-assign]


def saves_tensors(autograd_node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(autograd_node))


def are_saved_tensors_hooked() -> bool:
    """Whether autograd would pass a tensor that it saves now to the user's hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
