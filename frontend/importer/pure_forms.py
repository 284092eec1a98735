"""Whether an operator that writes can be replaced by its *pure form*, as `add_` can by `add`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...dialects import torch_ir
from ...dialects.torch_ir import Var
from ...runtime.torch_internals import OpOverload, pytree, schema_of
from ..torch_internals import operators
from . import schemas


def attributes(
    op: OpOverload, given: Sequence[Any], example: Any, known: dict[str, Any]
) -> dict[str, Any]:
    """`pure` and `pure_type`, as `torch_ir` describes them; none if ATen is to run it.

    Finding the types of a pure form takes a run on fake tensors, so they are kept in `known`.
    """
    pure = schemas.pure_form(op)
    if pure is None:
        return {}
    inputs = (x for f, x in zip(schema_of(op).arguments, given, strict=True) if not f.is_out)
    taken = list(zip(schema_of(pure).arguments, inputs, strict=True))
    args = [x for formal, x in taken if not formal.kwarg_only]
    kwargs = {formal.name: x for formal, x in taken if formal.kwarg_only}
    values: Any = fx.node.map_arg((args, kwargs), lambda node: node.meta.get("val"))
    leaves = pytree.tree_leaves(values)
    types = [(x.dtype, x.dim() > 0) if isinstance(x, torch.Tensor) else type(x) for x in leaves]
    key = repr((op, types, [x for x in leaves if isinstance(x, torch.dtype | str)]))
    if key not in known:
        known[key] = operators.result_types(pure, *values)
    found, wanted = known[key], [x.dtype for x in pytree.tree_leaves(example)]
    if found == wanted:
        return {"pure": str(pure)}
    is_one = found and len(found) == len(wanted) == 1 and torch.Tag.pointwise in pure.tags
    if is_one and torch.can_cast(found[0], wanted[0]):  # or else ATen is to raise
        return {"pure": str(pure), "pure_type": schemas.dtype(found[0]).name}
    return {}


def would_grow(destination: Var, operands: tuple[Any, ...]) -> bool:
    """Whether the operands would broadcast the destination, which tracing may let pass."""
    return any(
        len(var.shape) > len(destination.shape)
        or any(
            a == 1 != b and type(b) is int
            for a, b in zip(destination.shape[::-1], var.shape[::-1], strict=False)
        )
        for var in torch_ir.vars_in(operands)
    )
