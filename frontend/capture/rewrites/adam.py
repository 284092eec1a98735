"""Gives the last step of torch's Adam the form that it has in eager.

Dynamo traces every optimizer as if it were `capturable`. Adam then divides by its step size, which
makes NaN of a parameter if the rate and the second moment are both 0, and overflows f16:

    p.addcdiv_(m, (root / (correction * size)).add_(eps / size))
 -> p.addcdiv_(m * size, (root / correction).add_(eps))

The same formula in a user's code is what eager runs, so it is left alone.
"""

import operator
from typing import Any

import torch
from torch import fx

_FORMULA = "in _single_tensor_adam"


def rewrite(gm: fx.GraphModule) -> None:
    for step in gm.graph.find_nodes(op="call_method", target="addcdiv_"):
        if _FORMULA in (step.stack_trace or ""):
            _restore(step)


def _operands(node: Any, target: Any) -> tuple[Any, Any]:
    """Those of a binary operation that nothing else uses, or else Nones."""
    is_match = isinstance(node, fx.Node) and node.target == target and len(node.users) == 1
    return node.args if is_match and len(node.args) == 2 and not node.kwargs else (None, None)


def _restore(step: fx.Node) -> None:
    operands: tuple[Any, ...] = step.args
    parameter, mean, denominator = operands
    quotient, scaled_eps = _operands(denominator, "add_")
    root, divisor = _operands(quotient, operator.truediv)
    correction, size = _operands(divisor, operator.mul)
    eps, same_size = _operands(scaled_eps, operator.truediv)
    if step.kwargs or size is None or size is not same_size:
        return
    quotient.args = root, correction
    dtype = torch.promote_types(root.meta["example_value"].dtype, torch.float32)
    with step.graph.inserting_before(step):
        shifted = step.graph.call_method("add_", (quotient, eps))
        wide = step.graph.call_method("to", (mean, dtype))
        scaled = step.graph.call_function(operator.mul, (wide, size))
    shifted.stack_trace = wide.stack_trace = scaled.stack_trace = step.stack_trace
    step.args = parameter, scaled, shifted
    for unused in (denominator, scaled_eps, divisor):
        step.graph.erase_node(unused)
