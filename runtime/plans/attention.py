"""Attention on whichever device a plan runs on.

Torch picks among its fused kernels by device, dtype and shape, and each keeps something else for
its backward. So the forward records torch's own choice as a small autograd graph, and the
backward runs that. The plan owns the operands' memory: the graph holds only their positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph
from torch.nn import functional


@dataclass
class Recording:
    result: Any = None  # these are edges of the graph, which hold no tensor
    operands: list[Any] = field(default_factory=list)
    lent: list[Tensor | None] = field(default_factory=list)  # only during a backward


class _Enter(torch.autograd.Function):
    """Gives a tensor a node to differentiate by. A leaf's node would keep the tensor alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        return boxed[0].detach()


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    wanted: Sequence[int],
) -> tuple[Tensor, Recording | None]:
    """`wanted` are the positions of the operands whose gradients a backward will ask for."""

    def attend(*operands: Any) -> Tensor:
        q, k, v, m = operands
        return functional.scaled_dot_product_attention(
            q, k, v, m, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    operands = [x if x is None else x.detach() for x in (query, key, value, mask)]
    if not wanted or torch.is_inference_mode_enabled():
        return attend(*operands), None
    recording, saved = Recording(), list[list[Any]]()
    lent = recording.lent

    def pack(tensor: Tensor) -> list[Any]:
        saved.append([tensor.detach()])
        return saved[-1]

    def unpack(box: list[Any]) -> Any:
        return lent[box[0]] if isinstance(box[0], int) else box[0]

    anchor = torch.empty(0, device="cpu", requires_grad=True)
    with torch.enable_grad(), graph.saved_tensors_hooks(pack, unpack):
        for i in wanted:
            operands[i] = entered = _Enter.apply(anchor, [operands[i]])  # type: ignore[no-untyped-call]
            recording.operands.append(graph.get_gradient_edge(entered))
        result = attend(*operands)
        recording.result = graph.get_gradient_edge(result)
    for box in saved:
        box[0] = _released(box[0], [*operands, result])
    saved.clear()  # the graph holds `pack`
    return result.detach(), recording


def _released(tensor: Tensor, owned: Sequence[Tensor | None]) -> Tensor | int:
    """What to keep of `tensor`, given that the plan may reuse the memory of those `owned`."""
    memory = tensor.untyped_storage()
    sharing = {i: x for i, x in enumerate(owned) if x is not None and x.untyped_storage() is memory}
    for i, other in sharing.items():
        if tensor.dtype is other.dtype and tensor.is_set_to(other):
            return i
    return tensor.clone() if sharing and memory.nbytes() else tensor


def backward(recording: Recording, gradient: Tensor, *rest: Any) -> list[Tensor]:
    """The `rest` are the forward's query, key, value, mask and result (or copies), and `wanted`."""
    *owned, _ = rest
    recording.lent[:] = [x if x is None else x.detach() for x in owned]
    try:
        found = torch.autograd.grad(
            [recording.result], recording.operands, [gradient], retain_graph=True
        )
    finally:
        recording.lent.clear()
    return list(found)
