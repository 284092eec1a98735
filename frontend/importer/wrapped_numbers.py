"""Makes a tensor of a Python number that is an operator's only operand.

ATen wraps a number in a tensor, and tracing unwraps it again. Where a batching rule or a derivative
has worked on that tensor alone, the graph is left with `_to_copy(1)` or `_conj(1j)`.
"""

from typing import Any

import torch
from torch import fx

from ...runtime.torch_internals import OpOverload, schema_of

_WRAPPED = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
    (complex,): torch.complex128,
}


def wrap(gm: fx.GraphModule) -> None:
    """In `gm`, a graph of ATen operators, and in its branches."""
    for module in gm.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if dtype := _type_of_lone_number(node):
                    _wrap_first(node, dtype)


def _value(data: Any) -> Any:
    return data.meta.get("val") if isinstance(data, fx.Node) else data


def _type_of_lone_number(node: fx.Node) -> torch.dtype | None:
    op, result = node.target, _value(node)
    if not (isinstance(op, OpOverload) and node.args and isinstance(result, torch.Tensor)):
        return None
    if not isinstance(schema_of(op).arguments[0].type, torch.TensorType):
        return None
    if any(isinstance(_value(x), torch.Tensor) for x in node.all_input_nodes):
        return None
    number = _value(node.args[0])
    dtype = next((dtype for types, dtype in _WRAPPED.items() if isinstance(number, types)), None)
    # Arithmetic on two numbers has the default type, which a float64 tensor would override.
    return result.dtype if dtype and len(node.args) > 1 else dtype


def _wrap_first(node: fx.Node, dtype: torch.dtype) -> None:
    result, make = _value(node), torch.ops.aten.scalar_tensor.default
    with node.graph.inserting_before(node):
        settings = {"dtype": dtype, "device": result.device}
        tensor = node.graph.call_function(make, node.args[:1], settings)
    tensor.meta = node.meta | {"val": result.new_empty((), dtype=dtype, layout=torch.strided)}
    node.update_arg(0, tensor)
