"""Tensors that have no memory of their own, and their symbolic sizes.

A *fake* tensor has only a type, sizes and strides. A *wrapper* is a tensor subclass, such as
`DTensor`, that holds other tensors. A `ShapeEnv` owns the symbols, their ranges and their guards.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import _guards
from torch._dynamo.source import ConstantSource
from torch._higher_order_ops.utils import registered_hop_fake_fns
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.utils import _python_dispatch
from torch.utils._sympy import numbers

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode  # its `dispatch` runs each operator on fake tensors
mode_of: Callable[[Any], Any] = _guards.detect_fake_mode  # that of these tensors, or Dynamo's
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack  # a fake mode is one

is_wrapper = _python_dispatch.is_traceable_wrapper_subclass
map_wrapped: Callable[..., Any] = _python_dispatch.transform_subclass  # (x, function(name, inner))


def unwrapped(x: Any) -> list[Any]:
    """What a traced graph takes for `x`. A wrapper may hold several tensors, and objects."""
    if not is_wrapper(x):
        return [getattr(x, "real_obj", x)]  # an object is traced as a fake of itself
    return [part for name in x.__tensor_flatten__()[0] for part in unwrapped(getattr(x, name))]


def run_higher_order(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Torch finds some such operators' rules by the mode's very type, and so not for a subclass."""
    if operator in registered_hop_fake_fns:
        return FakeTensorMode.dispatch(mode, operator, types, args, kwargs)
    return operator.python_key_table[FakeTensorMode](mode, *args, **kwargs)


@contextlib.contextmanager
def sizes_from_data(env: Any, *, reads_numbers: bool) -> Iterator[None]:
    """Let `nonzero`, and perhaps `item()`, give a symbol, as they do under `fullgraph=True`."""
    before = env.settings
    scalars = reads_numbers or before.allow_scalar_outputs
    env.settings = replace(
        before, allow_dynamic_output_shape_ops=True, allow_scalar_outputs=scalars
    )
    try:
        yield
    finally:
        env.settings = before


ShapeEnv = symbolic_shapes.ShapeEnv
UNBOUNDED = numbers.int_oo  # the upper end of a range that has none
is_known: Callable[[Any], bool] = symbolic_shapes.statically_known_true  # without a guard
has_example = symbolic_shapes.has_guarding_hint  # no for a size that follows from data
require: Callable[[Any], None] = torch._check  # a guard, or for such a size a check at run time
UndecidableSize = symbolic_shapes.GuardOnDataDependentSymNode  # raised by a branch on such a size


def new_symbol(env: ShapeEnv, name: str, example: int, low: int, high: Any) -> Any:
    symbol: Any = env.create_symbol(
        example, ConstantSource(name), symbolic_shapes.DimDynamic.DYNAMIC
    )
    env.constrain_symbol_range(symbol, low, high)
    return symbol


def original_expression(size: torch.SymInt) -> Any:
    """As it was made. `size.node.expr` has what guards have found since put in."""
    return size.node._expr


def upper_end(size: torch.SymInt, most: int) -> int:
    """The highest value in its range, or else `most`."""
    node: Any = size.node
    return int(min(node.shape_env.bound_sympy(node.expr).upper, most))


def dense_order(x: torch.Tensor) -> list[int] | None:
    """Its axes, slowest first, if it has neither gaps nor overlaps at any size."""
    if x.layout != torch.strided:
        return None
    left = [axis for axis in range(x.dim()) if not is_known(x.shape[axis] == 1)]
    order, step = [axis for axis in range(x.dim()) if axis not in left], 1
    while left:
        if (axis := next((a for a in left if is_known(x.stride(a) == step)), None)) is None:
            return None
        left.remove(axis)
        order.insert(0, axis)
        step *= x.shape[axis]
    return order
