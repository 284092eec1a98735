"""Describes nested arguments and results as the trees of `runtime.bundles.structure`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.bundles import structure
from ...runtime.plans.plan import Data
from ...runtime.torch_internals import pytree

_VARYING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def tree_of(value: Any, name: str, leaf: Callable[[Any, str], Data]) -> Data:
    """`leaf` is given each tensor or symbolic number and its name, and says where it is found."""
    if isinstance(value, _VARYING):
        return {"kind": "leaf", **leaf(value, name)}
    tree, keys, items = _container(value)
    try:
        if not tree:
            return {"kind": "constant", "value": structure.encode_constant(value)}
        if tree["kind"] not in ("tuple", "list"):
            tree["keys"] = [structure.encode_constant(key) for key in keys]
    except TypeError as error:
        raise TypeError(f"cannot export '{name}': {error}") from None
    pairs = zip(keys, items, strict=True)
    tree["items"] = [tree_of(x, structure.child_name(tree, name, key), leaf) for key, x in pairs]
    return tree


def _container(value: Any) -> tuple[Data, list[Any], list[Any]]:
    """The start of its tree, which is empty if it is no container, its keys and its items."""
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return {"kind": "named", "name": type(value).__name__}, list(fields), list(value)
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"kind": kind}, list(range(len(value))), list(value)
    if isinstance(value, dict):
        kind = "record" if dataclasses.is_dataclass(value) else "dict"
        return {"kind": kind}, list(value), list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = [field.name for field in dataclasses.fields(value)]
        return {"kind": "record"}, keys, [getattr(value, key) for key in keys]
    if pytree.tree_is_leaf(value):
        return {}, [], []
    children, _ = pytree.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)
    steps, items = [path[0] for path, _ in children], [item for _, item in children]
    if all(isinstance(step, pytree.SequenceKey) for step in steps):
        return {"kind": "tuple"}, list(range(len(items))), items
    return {"kind": "record"}, [next(iter(vars(step).values())) for step in steps], items
