"""Captures `scaled_dot_product_attention` as one operator, and its derivative as another.

    result, recording = remelt.scaled_dot_product_attention(query, key, value, mask, ..., wanted)
    gradients = remelt.scaled_dot_product_attention_backward(recording, gradient, query, ...)

`wanted` are the positions of the operands that take a gradient, and the `recording` stands for
whatever else a kernel keeps for its backward. Autocast has cast the operands already.

ATen would pick a kernel, or decompose the call, before tracing sees it. We have it do so in a graph
on the side, which gives eager's strides and errors. Each of the two nodes carries its part of that
graph as its *expansion*, which `lower_attention` puts in its place. A portable graph has none: it
keeps the two operators, and `runtime.plans.attention` runs them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ....runtime.torch_internals import current_transform, dual_level, is_batched, version_of
from ...torch_internals import dispatcher, dynamo, tracing
from . import attention_shapes

_NAME = "scaled_dot_product_attention"
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"

_library = torch.library.Library("remelt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    f"{_NAME}({_OPERANDS}, float dropout_p, bool is_causal, float? scale, bool enable_gqa, "
    "int[] wanted) -> (Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
_library.define(  # type: ignore[no-untyped-call]
    f"{_NAME}_backward(Tensor recording, Tensor gradient, {_OPERANDS}, Tensor result, "
    "int[] wanted) -> Tensor[]"
)
FORWARD = torch.ops.remelt.scaled_dot_product_attention.default
BACKWARD = torch.ops.remelt.scaled_dot_product_attention_backward.default

# The graph that is to have these operators, and whether it is portable.
_capturing = contextvars.ContextVar[tuple[fx.Graph, bool]]("capturing attention")


class NotWhole(NotImplementedError):
    """Only the backward has shown that a call needs ATen's operators: trace without `capturing`."""


@dataclass(frozen=True)
class Expansion:
    """Nodes of a side graph. Those of a backward also read those of its forward."""

    inputs: dict[int, fx.Node]  # placeholders, by the positions of the operator's arguments
    nodes: list[fx.Node]
    results: list[fx.Node | None]


@contextlib.contextmanager
def capturing(is_portable: bool) -> Iterator[None]:
    """For the graph that is being traced."""
    graph = tracing.current_graph()
    token = _capturing.set((graph, is_portable))
    try:
        yield
    finally:
        _capturing.reset(token)
    # A recording is an object, which neither a schema nor tracing can say.
    for node in graph.find_nodes(op="call_function", target=FORWARD):
        node.meta["val"] = (*node.meta["val"], object())
        recording_of(node).meta["val"] = node.meta["val"][1]


def recording_of(forward: fx.Node) -> Any:
    """The node that reads it, or None once that has been removed as dead."""
    return next((item for item in forward.users if item.args[1] == 1), None)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def aten(*operands: Any) -> Any:
        return _aten(*operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    operands = (query, key, value, attn_mask)
    graph, is_portable = _capturing.get((None, False))
    is_ours = graph is not None and graph is tracing.current_graph()  # `cond` runs its sides again
    is_hooked = not is_portable and tracing.are_saved_tensors_hooked()
    if not is_ours or is_hooked or not _are_plain(operands):
        return aten(*operands)
    options = (dropout_p, is_causal, scale, enable_gqa)
    if is_portable:
        stand_in = functools.partial(attention_shapes.empty_result, dropout_p, enable_gqa)
        return _Call(operands, None).trace(stand_in, options)
    return _Call(operands, tracing.SideGraph()).trace(aten, options)


def _are_plain(tensors: Sequence[Any]) -> bool:
    """A subclass, a batch, `torch.func` and forward mode have rules only for ATen's operators."""
    if current_transform() is not None or dual_level() >= 0:
        return False
    return all(x is None or (type(x) in dynamo.TENSORS and not is_batched(x)) for x in tensors)


# A torch function mode would miss the calls from within torch's own functions.
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_aten = dispatcher.kernel(_SDPA, dispatcher.COMPOSITE)
dispatcher.divert(_SDPA, dispatcher.COMPOSITE, _attend)


@dataclass(frozen=True)
class _Step:
    """One of the two operators, as it has run on the side."""

    pairs: list[tuple[Tensor, Tensor]]  # each input that takes a gradient, and its twin there
    results: Sequence[Any]


class _Call:
    """One call of attention while it is traced. Without a side graph it is portable."""

    def __init__(self, operands: Sequence[Any], side: tracing.SideGraph | None) -> None:
        self.operands, self.side = operands, side

    def trace(self, attend: Callable[..., Tensor], options: Sequence[Any]) -> Any:
        operands = self.operands
        expansion, twins, results = self._run(lambda *x: [attend(*x)], operands, first=0)
        tracked = [i for i, x in enumerate(operands) if x is not None and x.requires_grad]
        self.wanted = tracked if results[0].requires_grad else []
        self.watched = [x for x in (*operands, *results) if x is not None and not x.is_inference()]
        self.versions = list(map(version_of, self.watched))
        [result] = self._attached(_Step([(operands[i], twins[i]) for i in self.wanted], results))

        call: Any = tracing.record(FORWARD, (*operands, *options, self.wanted), [result])
        self.node, self.result, self.recording = call.node, tracing.node_of(result), call[1].node
        self.node.meta["expansion"] = expansion
        return result

    def trace_backward(self, step: _Step, gradients: Sequence[Any]) -> Sequence[Any]:
        """Of the forward, or for a second derivative, of an earlier backward."""
        used = [
            i for i, x in enumerate(gradients) if x is not None and step.results[i].requires_grad
        ]
        given, inputs = [gradients[i] for i in used], [twin for _, twin in step.pairs]
        if not used:
            return [None] * len(inputs)
        if not _are_plain(given):
            raise NotWhole("attention of plain tensors gets a gradient that is not plain")
        if torch.is_grad_enabled() or list(map(version_of, self.watched)) != self.versions:
            self._note_irregular()

        def differentiate(*given: Tensor) -> Sequence[Any]:
            if not self.side:
                return list(map(torch.empty_like, inputs))
            results, again = [step.results[i] for i in used], torch.is_grad_enabled()
            return torch.autograd.grad(
                results, inputs, given, retain_graph=True, create_graph=again, allow_unused=True
            )

        expansion, twins, results = self._run(differentiate, given, first=1)
        pairs = [(x, twin) for x, twin in zip(given, twins, strict=True) if x.requires_grad]
        results = self._attached(_Step(step.pairs + pairs, results))
        args = (self.recording, *given, *self.operands, self.result, self.wanted)
        tracing.record(BACKWARD, args, results).node.meta["expansion"] = expansion
        return results

    def _note_irregular(self) -> None:
        if not self.side:
            raise NotImplementedError(
                "in a GPU bundle, attention has no second derivative, and its operands and its "
                "result must not be overwritten before its backward"
            )
        self.node.meta["is_irregular"] = True

    def _run(
        self, function: Callable[..., Any], args: Sequence[Any], first: int
    ) -> tuple[Expansion | None, Sequence[Any], Sequence[Any]]:
        """Run it on twins of `args`, the operator's from `first` on. Give those and its results."""
        if not self.side:
            with tracing.untraced():
                return None, args, function(*args)
        count = len(self.side.graph.nodes)
        twins = [x if x is None else self.side.input(x) for x in args]
        with self.side.tracing:
            inputs = {i: tracing.node_of(x) for i, x in enumerate(twins, first) if x is not None}
            results = function(*twins)
            outputs = [x if x is None else tracing.node_of(x) for x in results]
        nodes = [node for node in list(self.side.graph.nodes)[count:] if node.op != "placeholder"]
        return Expansion(inputs, nodes, outputs), twins, results

    def _attached(self, step: _Step) -> Sequence[Any]:
        """Results that share memory and versions with the step's, and that have a backward."""
        with tracing.untraced():
            results = [x if x is None else x.detach() for x in step.results]
            if step.pairs and torch.is_grad_enabled():
                results = _Attached.apply(self, step, results, *(x for x, _ in step.pairs))  # type: ignore[no-untyped-call]
        return results


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, step: _Step, results: list[Any], *inputs: Tensor) -> Any:
        ctx.call, ctx.step = call, step
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, None, *ctx.call.trace_backward(ctx.step, gradients)
