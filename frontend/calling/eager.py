"""Runs Dynamo's graph as the uncompiled code would run.

`gm.forward` does not. Dynamo replaces checkpoints, autograd functions and nested regions with
operators that are meant to be traced: when they are run, a checkpoint draws other random numbers
as it recomputes, a function has no second derivative, and a region has no backward at all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import checkpoint

from ...runtime.torch_internals import HigherOrderOperator, set_grad_enabled
from .. import placement
from ..capture import flex
from ..torch_internals import dynamo, modes

Function = Callable[..., Any]


def build(gm: fx.GraphModule, held: Sequence[str] = ()) -> Function:
    """The function takes tensors to use in the places of those `held`, then `gm`'s arguments."""
    graph = fx.Graph()
    given = {name: graph.placeholder(f"held_{i}") for i, name in enumerate(held)}
    attributes: dict[str, Any] = {}
    copies: dict[fx.Node, fx.Node] = {}
    has_streams = dynamo.has_streams(gm)

    def constant(data: Any) -> fx.Node:
        name = f"constant_{len(attributes)}"
        attributes[name] = data
        return graph.create_node("get_attr", name)

    for node in gm.graph.nodes:
        args: Any = fx.map_arg(node.args, copies.__getitem__)
        kwargs: Any = fx.map_arg(node.kwargs, copies.__getitem__)
        name = node.target.__name__ if isinstance(node.target, HigherOrderOperator) else None
        if node.op == "get_attr":
            target = str(node.target)
            copies[node] = given.get(target) or constant(dynamo.attribute(gm, node))
        elif node.op == "call_module":
            prefix = f"{node.target}."
            state = {k.removeprefix(prefix): x for k, x in given.items() if k.startswith(prefix)}
            module = constant(dynamo.attribute(gm, node))
            copies[node] = graph.call_function(_call_module, (module, state, args, kwargs))
        elif name in _OPERATORS:
            count, make = _OPERATORS[name]
            bodies = [dynamo.attribute(gm, body) for body in node.args[:count]]
            callee = constant(make(*bodies))
            copies[node] = graph.call_method("__call__", (callee, *args[count:]), kwargs)
        elif name == "flex_attention":  # in the form that is compiled, and that trains on the CPU
            copies[node] = graph.call_function(flex.attention, args, kwargs)
        elif name in _WRAPPERS:
            at = _WRAPPERS[name]
            body = constant(build(dynamo.attribute(gm, node.args[at])))
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].update_arg(at, body)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if has_streams and node.op.startswith("call_"):
            _put_on_stream(copies[node], dynamo.stream_of(node), constant)
    return modes.restored_on_error()(fx.GraphModule(attributes, graph).forward)


def _put_on_stream(call: fx.Node, stream: int | None, constant: Callable[[Any], fx.Node]) -> None:
    function: Any = call.target
    if call.op == "call_method":
        function = functools.partial(_call_method, str(call.target))
    with call.graph.inserting_before(call):
        call.args = constant(functools.partial(placement.on_stream, stream, function)), *call.args
    call.op, call.target = "call_method", "__call__"


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _call_module(module: torch.nn.Module, state: dict[str, Any], args: Any, kwargs: Any) -> Any:
    if not state:
        return module(*args, **kwargs)
    return torch.func.functional_call(module, dict(state), tuple(args), dict(kwargs))


def _region(body: fx.GraphModule) -> Function:
    run = build(body)
    return lambda _name, *operands: run(*operands)


def _checkpoint(body: fx.GraphModule) -> Function:
    run = build(body)
    context = dynamo.checkpoint_context(body) or checkpoint.noop_context_fn
    captured = _captured(body)

    def call(*operands: Any, **settings: Any) -> Any:
        # The reentrant form gives the same gradients, but none to `torch.autograd.grad`.
        if settings.pop("use_reentrant", None) is not False:
            settings["early_stop"] = False  # as that form repeats all of the body's writes
        settings["context_fn"] = context
        state = {i: operands[i] for i in captured}

        def run_with_state(*given: Any) -> Any:
            return run(*(state.get(i, x) for i, x in enumerate(given)))

        given = (None if i in state else x for i, x in enumerate(operands))
        return checkpoint.checkpoint(run_with_state, *given, use_reentrant=False, **settings)

    return call


def _captured(body: fx.GraphModule) -> list[int]:
    """The operands that are a module's state, which Dynamo has put among the user's arguments.

    A checkpoint forbids a write to an argument before the backward, but not one to such state.
    """
    operands = enumerate(map(dynamo.example, body.graph.find_nodes(op="placeholder")))
    tensors = {i: x for i, x in operands if isinstance(x, torch.Tensor)}
    found = [i for i, x in tensors.items() if _is_state(x)]
    return found if len(found) < len(tensors) else []  # an argument tells it the device


def _is_state(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or (dynamo.is_written(x) and not x.requires_grad)


class _Call:
    """What one call of an autograd function takes from its `forward` to its `setup_context`."""

    def __init__(self, dirty: Sequence[int], constant: Sequence[int], saved: Sequence[int]) -> None:
        self.dirty, self.constant, self.saved = dirty, constant, saved  # these are positions
        self.needed: Sequence[Any] = ()  # by the backward
        self.places: list[int | None] = []  # of those among the inputs and results


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


def _autograd_function(forward_body: fx.GraphModule, backward_body: fx.GraphModule) -> Function:
    run_forward, run_backward = build(forward_body), build(_in_callers_mode(backward_body))

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(call: _Call, *inputs: Any) -> Any:
            results, call.needed = run_forward(*inputs)
            places = {id(x): i for i, x in enumerate((*inputs, *_listed(results)))}
            call.places = [places.get(id(x)) for x in call.needed]
            return results

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            call, results = inputs[0], _listed(output)
            ctx.mark_dirty(*(results[i] for i in call.dirty))
            ctx.mark_non_differentiable(*(results[i] for i in call.constant))
            # Under `torch.func`, these wrap the tensors that the forward saw.
            known = (*inputs[1:], *results)
            pairs = zip(call.needed, call.places, strict=True)
            needed = [x if place is None else known[place] for x, place in pairs]
            ctx.save_for_backward(*(needed[i] for i in call.saved))
            ctx.positions = call.saved
            ctx.others = [None if i in call.saved else x for i, x in enumerate(needed)]

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            needed = list(ctx.others)
            for i, x in zip(ctx.positions, ctx.saved_tensors, strict=True):
                needed[i] = x
            mode = torch.is_grad_enabled()
            with torch.set_grad_enabled(mode):
                return None, *_listed(run_backward(mode, *gradients, *needed))

    def apply(
        *inputs: Any,
        non_differentiable_idx: Sequence[int],
        saved_for_backward_idx: Sequence[int],
        dirty_idx: Sequence[int] = (),
    ) -> Any:
        call = _Call(dirty_idx, non_differentiable_idx, saved_for_backward_idx)
        try:
            return Function.apply(call, *inputs)  # type: ignore[no-untyped-call]
        finally:
            call.needed = ()

    return apply


def _in_callers_mode(backward: fx.GraphModule) -> fx.GraphModule:
    """Dynamo traces a backward without autograd, which `create_graph=True` would have on.

    The copy first takes whether it is on, and goes back to that wherever `backward` turns it off.
    """
    graph = fx.Graph()
    mode = graph.placeholder("is_grad_enabled")
    graph.output(graph.graph_copy(backward.graph, {}))
    for node in graph.find_nodes(op="call_function", target=set_grad_enabled):
        if node.args == (False,):
            node.args = (mode,)
    return fx.GraphModule(backward, graph)


# For each operator, how many graphs it takes first, and what makes its stand-in of them. Control
# flow is not here: uncompiled code runs those very operators.
_OPERATORS: dict[str | None, tuple[int, Callable[..., Function]]] = {
    "autograd_function_apply": (2, _autograd_function),
    "invoke_subgraph": (1, _region),
    "tag_activation_checkpoint": (1, _checkpoint),
    "wrap_activation_checkpoint": (1, _checkpoint),
}
# These only call a graph, which is the argument at this position and may hold one of the above.
_WRAPPERS: dict[str | None, int] = {
    "wrap": 0,
    "wrap_with_autocast": 4,
    "wrap_with_set_grad_enabled": 1,
}
