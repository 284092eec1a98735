"""What autograd's node for a compiled graph does with its gradients, whoever made that node.

Kernels give first derivatives of ordinary gradients. Anything else takes a *replay*: the graph runs
again in eager, and autograd differentiates that.

A *tangent* is the gradient that arrives for a result. A graph's `reach` says which results lead to
which inputs, as plain data. Its sets of results are bit masks, by the positions of their tangents:

    tangents  for each result that takes a gradient, itself as a set
    inner     for each of those, the other results that are computed from it
    shared    likewise, the results whose backward frees a tensor that it needs
    inputs    for each input, the results from which it gets a gradient
    gates     as `missing_tangents` describes them
    on_host   for each tensor among the tangents, whether it stays on the CPU
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.autograd import forward_ad

from ..plans.plan import Data
from ..torch_internals import current_transform, dual_level, keeps_graph
from . import routing

_NONES = itertools.repeat(None)
_unpack_dual: Any = forward_ad.unpack_dual


class Replay(Protocol):
    def note(self, inputs: Sequence[Any]) -> Any:
        """What it must know of a call besides the saved tensors, taken before the call."""

    def run(self, note: Any, saved: Sequence[torch.Tensor], cause: str) -> routing.Stepwise: ...


class Derivative:
    """`tangents` are the positions, among `count` results, of those that take a gradient."""

    def __init__(
        self,
        compiled: routing.Backward,
        count: int,
        tangents: Sequence[int],
        reach: Data | None,
        replay: Replay | None,
    ) -> None:
        self.compiled, self.tangents, self.replay = compiled, tangents, replay
        self.routes = None if reach is None else routing.Routes(reach, count, tangents)

    def begin(self, ctx: Any, inputs: Sequence[Any]) -> None:
        """In the node's `forward`, before the graph runs."""
        if self.routes:
            ctx.set_materialize_grads(False)
        if self.replay:
            ctx.note = self.replay.note(inputs)

    def route(self, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """The node's results as the caller is to get them."""
        routes = self.routes
        if not routes or routes.is_uniform or (node := results[self.tangents[0]].grad_fn) is None:
            return results
        return routing.Call(node, routes, self.backward, self._stepwise).route(inputs, results)

    def backward(self, ctx: Any, gradients: list[Any]) -> Sequence[Any]:
        """It may empty the list, so as to free the gradients early."""
        unused = 0
        if self.routes and not all(map(operator.is_not, gradients, _NONES)):
            unused = sum(self.routes.results[i] for i in self.tangents if gradients[i] is None)
            if unused == self.routes.every_result:
                return [None] * len(self.routes.inputs)
        if cause := _beyond_kernels(gradients):
            return self._replayed(ctx, cause).backward(gradients)
        if not keeps_graph():
            ctx.note = None
        found = self.compiled(ctx, gradients)
        if self.routes and unused:
            pairs = zip(found, self.routes.inputs, strict=True)
            return [gradient if results & ~unused else None for gradient, results in pairs]
        return found

    def _stepwise(self, ctx: Any) -> routing.Stepwise:
        return self._replayed(ctx, "the gradient of a result that it also uses is asked for")

    def _replayed(self, ctx: Any, cause: str) -> routing.Stepwise:
        if self.replay is None:
            raise RuntimeError(f"a Remelt bundle has only its compiled backward, but {cause}")
        saved, note = ctx.saved_tensors, ctx.note
        ctx.maybe_clear_saved_tensors()
        if not keeps_graph():
            ctx.note = None
        return self.replay.run(note, saved, cause)


def _beyond_kernels(gradients: Sequence[Any]) -> str | None:
    """Why this backward takes a replay, if it does."""
    if torch.is_grad_enabled():
        return "it is differentiated with create_graph=True"
    if current_transform() is not None:
        return "it is differentiated under vmap or another transform"
    may_be_dual = dual_level() >= 0
    for gradient in gradients:
        if gradient is None:
            continue
        if gradient.layout is not torch.strided and not gradient.is_nested:
            return "it is given a sparse gradient"
        if may_be_dual and _unpack_dual(gradient).tangent is not None:
            return "it is given a gradient with a forward-mode derivative"
    return None
