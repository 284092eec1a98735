"""What an operator aliases, writes and affects: its schema, corrected where that is untrue."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...dialects import dtypes, table
from ...runtime.torch_internals import OpOverload, schema_of
from ..torch_internals import operators

# Views of their first argument, whatever the schema says.
_HIDDEN_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
# These overwrite the running statistics exactly when they train.
_BATCH_NORMS = {f"aten::{kind}_batch_norm" for kind in ("native", "cudnn", "miopen")}
_BATCH_NORMS.add("aten::_native_batch_norm_legit")


def dtype(given: torch.dtype) -> dtypes.DType:
    name = str(given).removeprefix("torch.")
    if name not in dtypes.BY_TORCH_NAME:
        raise NotImplementedError(f"cannot compile tensors of type {given}")
    return dtypes.BY_TORCH_NAME[name]


def arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All of a call's, in the order of the schema."""
    rest = schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(formal.name, formal.default_value) for formal in rest)]


def _named(op: OpOverload, args: Sequence[Any]) -> dict[str, Any]:
    return {formal.name: arg for formal, arg in zip(schema_of(op).arguments, args, strict=True)}


def writes(op: OpOverload, args: Sequence[Any]) -> tuple[int, ...]:
    """The arguments whose elements it overwrites."""
    schema = schema_of(op)
    if torch.Tag.inplace_view in op.tags:
        return ()
    found = [i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    if schema.name in _BATCH_NORMS:
        running = [i for i, a in enumerate(schema.arguments) if a.name.startswith("running_")]
        found = [i for i in found if i not in running]
        found = running + found if _named(op, args)["training"] else found
    return tuple(i for i in found if args[i] is not None)


def aliases(op: OpOverload, count: int) -> tuple[int, ...]:
    """For each of `count` flattened results, the argument that it shares memory with, or -1."""
    schema = schema_of(op)
    if schema.name in _HIDDEN_VIEWS:
        return (0,) * count
    if op is torch.ops.aten.set_.source_Tensor:
        return (1,)
    found = []
    for result in schema.returns:
        shared = (
            i
            for i, formal in enumerate(schema.arguments)
            if result.alias_info
            and formal.alias_info
            and isinstance(formal.type, torch.TensorType)
            and result.alias_info.before_set <= formal.alias_info.before_set
        )
        found.append(next(shared, -1))
    if len(found) == 1:
        return tuple(found) * count
    return tuple(found) if len(found) == count else (-1,) * count


def effects(op: OpOverload, args: Sequence[Any]) -> str | None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        is_attention_gradient = "attention" in op.__name__ and "backward" in op.__name__
        is_idle = is_attention_gradient or _named(op, args).get("dropout_p") == 0
        return None if is_idle else "random"
    if table.is_unknown(str(op)) or operators.has_registered_effect(op):
        return "ordered"
    return None if schema_of(op).is_mutable or schema_of(op).returns else "ordered"


def rejects_overlap(op: OpOverload) -> bool:
    """Whether eager raises if an operand overlaps a part of the one tensor that `op` writes."""
    return torch.Tag.pointwise in (pure_form(op) or op).tags and "fill" not in op.__name__


@functools.cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """The operator that returns what the in-place or `out=` operator `op` writes."""
    schema = schema_of(op)
    taken = [formal for formal in schema.arguments if not formal.is_out]
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if op.namespace != "aten" or len(written) != len(schema.returns):
        return None

    def signature(formals: Sequence[Any]) -> list[tuple[str, bool]]:
        return [(str(formal.type), formal.kwarg_only) for formal in formals]

    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packets = (getattr(torch.ops.aten, n, None) for n in (f"{stem}_functional", stem))
    for packet in filter(None, packets):
        for overload in packet.overloads():
            other: OpOverload = getattr(packet, overload)
            found = schema_of(other)
            is_pure = not found.is_mutable and len(found.returns) == len(written)
            if is_pure and signature(found.arguments) == signature(taken):
                return other
    return None
