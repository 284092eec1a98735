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

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import grad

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

# The graphs that are to have these operators, and whether each is portable.
capturing = weakref.WeakKeyDictionary[fx.Graph, bool]()


class NotWhole(Exception):
    """Only its backward has shown that a call needs ATen's operators: trace without `capturing`.

    It has a second derivative, a gradient that is not plain, or a tensor that has been overwritten.
    """


@dataclass(frozen=True)
class Expansion:
    """Nodes of a side graph. Those of a backward also read those of its forward."""

    inputs: dict[int, fx.Node]  # placeholders, by the positions of the operator's arguments
    nodes: list[fx.Node]
    results: list[fx.Node | None]


def type_recordings(graph: fx.Graph) -> None:
    """Once it is traced. A recording is an object, which neither a schema nor tracing can say."""
    for node in graph.find_nodes(op="call_function", target=FORWARD):
        [recording] = (item for item in node.users if item.args[1] == 1)
        recording.meta["val"] = object()
        node.meta["val"] = (*node.meta["val"], recording.meta["val"])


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

    operands, graph = (query, key, value, attn_mask), tracing.current_graph()
    if graph not in capturing or not _are_plain(operands):  # a side of `cond` has its own graph
        return aten(*operands)
    options = (dropout_p, is_causal, scale, enable_gqa)
    if capturing[graph]:
        stand_in = functools.partial(attention_shapes.empty_result, dropout_p, enable_gqa)
        return _Call(operands, is_portable=True).trace(stand_in, options)
    if tracing.are_saved_tensors_hooked():
        return aten(*operands)
    return _Call(operands, is_portable=False).trace(aten, options)


def _are_plain(tensors: Sequence[Any]) -> bool:
    """A subclass, a batch, `torch.func` and forward mode have rules only for ATen's operators."""
    if current_transform() is not None or dual_level() >= 0:
        return False
    return all(x is None or (type(x) in dynamo.TENSORS and not is_batched(x)) for x in tensors)


# A torch function mode would miss the calls from within torch's own functions.
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_aten = dispatcher.kernel(_SDPA, dispatcher.COMPOSITE)
dispatcher.divert(_SDPA, dispatcher.COMPOSITE, _attend)


class _Call:
    """One call of attention while it is traced."""

    def __init__(self, operands: Sequence[Any], *, is_portable: bool) -> None:
        self.operands, self.is_portable, self.side = operands, is_portable, tracing.SideGraph()

    def trace(self, attend: Callable[..., Tensor], options: Sequence[Any]) -> Any:
        operands = self.operands
        expansion, self.leaves, [self.root] = self._run(lambda *x: [attend(*x)], operands, first=0)
        tracked = [i for i, x in enumerate(operands) if x is not None and x.requires_grad]
        self.wanted = tracked if self.root.requires_grad else []
        self.watched = [x for x in (*operands, self.root) if x is not None and not x.is_inference()]
        self.versions = list(map(version_of, self.watched))
        with tracing.untraced():
            result = _Attention.apply(self, *(operands[i] for i in self.wanted))  # type: ignore[no-untyped-call]

        call: Any = tracing.record(FORWARD, (*operands, *options, self.wanted), [result])
        self.result, self.recording = tracing.node_of(result), call[1].node
        call.node.meta["expansion"] = expansion
        return result

    def trace_backward(self, gradient: Tensor | None) -> Sequence[Any]:
        leaves = [self.leaves[i] for i in self.wanted]
        if gradient is None:
            return [None] * len(leaves)
        is_irregular = torch.is_grad_enabled() or [*map(version_of, self.watched)] != self.versions
        if is_irregular and self.is_portable:
            raise NotImplementedError(
                "in a GPU bundle, attention has no second derivative, and its operands and its "
                "result must not be overwritten before its backward"
            )
        if is_irregular or not _are_plain([gradient]):
            torch.set_anomaly_enabled(False)  # or autograd would warn of it; the tracer undoes this
            raise NotWhole

        def differentiate(given: Tensor) -> Sequence[Any]:
            if self.is_portable:
                return list(map(torch.empty_like, leaves))
            return grad(self.root, leaves, given, retain_graph=True, allow_unused=True)

        expansion, _, results = self._run(differentiate, [gradient], first=1)
        args = (self.recording, gradient, *self.operands, self.result, self.wanted)
        tracing.record(BACKWARD, args, results).node.meta["expansion"] = expansion
        return results

    def _run(
        self, function: Callable[..., Any], args: Sequence[Any], first: int
    ) -> tuple[Expansion | None, Sequence[Any], Sequence[Any]]:
        """Run it on the side. `args` are the operator's from `first` on, and become `leaves`."""
        count = len(self.side.graph.nodes)
        leaves = [x if x is None else self.side.input(x) for x in args]
        with self.side.tracing:
            inputs = {i: tracing.node_of(x) for i, x in enumerate(leaves, first) if x is not None}
            results = function(*leaves)
            outputs = [x if x is None else tracing.node_of(x) for x in results]
        nodes = [node for node in list(self.side.graph.nodes)[count:] if node.op != "placeholder"]
        return None if self.is_portable else Expansion(inputs, nodes, outputs), leaves, results


class _Attention(torch.autograd.Function):
    """Gives a result with the memory and the version of that on the side, and with a backward."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.root.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        return None, *ctx.call.trace_backward(gradient)
