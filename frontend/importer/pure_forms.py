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


class PureForms:
    """Finding the types of a pure form takes a run on fake tensors, so they are remembered."""

    def __init__(self) -> None:
        self.types: dict[str, list[torch.dtype] | None] = {}

    def attributes(self, op: OpOverload, given: Sequence[Any], example: Any) -> dict[str, Any]:
        """`pure` and `pure_type`, as `torch_ir` describes them; none if ATen is to run it."""
        pure = schemas.pure_form(op)
        if pure is None:
            return {}
        formals = schema_of(op).arguments
        taken = {f.name: a for f, a in zip(formals, given, strict=True) if not f.is_out}
        values: Any = fx.node.map_arg(tuple(taken.values()), lambda node: node.meta.get("val"))
        leaves = pytree.tree_leaves(values)
        types = [(x.dtype, x.dim() > 0) if isinstance(x, torch.Tensor) else type(x) for x in leaves]
        key = repr((op, types, [x for x in leaves if isinstance(x, torch.dtype | str)]))
        if key not in self.types:
            self.types[key] = _result_types(pure, values)
        found, wanted = self.types[key], [x.dtype for x in pytree.tree_leaves(example)]
        if found == wanted:
            return {"pure": str(pure)}
        is_one = found and len(found) == len(wanted) == 1 and torch.Tag.pointwise in pure.tags
        if found and is_one and torch.can_cast(found[0], wanted[0]):  # or else ATen is to raise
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


def _result_types(op: OpOverload, values: Sequence[Any]) -> list[torch.dtype] | None:
    """What `op` gives on fake `values`, or None if it cannot run on them."""
    formals = schema_of(op).arguments
    args = [x for f, x in zip(formals, values, strict=True) if not f.kwarg_only]
    kwargs = {f.name: x for f, x in zip(formals, values, strict=True) if f.kwarg_only}
    return operators.result_types(op, args, kwargs)
