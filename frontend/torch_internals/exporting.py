"""What `remelt.export` shares with `torch.export`, without the trace that patches the process."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._export import non_strict_utils
from torch.export import dynamic_shapes

from ...runtime.torch_internals import pytree

# A mode in which a tensor may be indexed by a size that follows from data.
SymbolicIndexing = non_strict_utils._NonStrictTorchFunctionHandler
DimHint = dynamic_shapes._DimHint  # the type of `Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC`


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given, if it has made `fn`."""
    fn = fn._orig_mod if isinstance(fn, torch._dynamo.OptimizedModule) else fn
    return getattr(fn, "_torchdynamo_orig_callable", fn)


def shapes_of_leaves(arguments: Mapping[str, Any], shapes: Any) -> Sequence[Any]:
    """For each leaf of the named `arguments`, its part of `dynamic_shapes`, which is checked."""
    named: Any = pytree.tree_map_only(int, dynamic_shapes._IntWrapper, arguments)
    dynamic_shapes._check_dynamic_shapes(named, shapes)
    if not isinstance(shapes, dict):
        named = type(shapes)(named.values())
    return non_strict_utils._flatten_dynamic_shapes(named, shapes)


def plain_dim(dim: Any) -> Any:
    """An integer for a `Dim` whose bounds are equal."""
    return dim.value if isinstance(dim, dynamic_shapes._StaticDim) else dim
