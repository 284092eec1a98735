"""What Dynamo knows of the graph that it is having compiled."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import compiled_autograd
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from ..runtime.checks import PLAIN

TENSORS = (*PLAIN, FakeTensor)  # the types that are no subclass of the user's


def held(gm: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The graph's own tensors, such as an optimizer's state. They come before its arguments."""
    parameters = gm.named_parameters(remove_duplicate=False)
    return dict([*parameters, *gm.named_buffers(remove_duplicate=False)])


def shape_env() -> Any:
    """None if the graph does not come from Dynamo."""
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def conditions() -> list[Any]:
    """What Dynamo will check of the symbols before each call."""
    env = shape_env()
    return [each.expr for each in (*env.guards, *env.deferred_runtime_asserts.get(None, ()))]


def is_under_compiled_autograd() -> bool:
    return compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd


def is_split_by_ddp() -> bool:
    """Then a function that AOTAutograd has made is first called on fake tensors."""
    context = TracingContext.try_get()
    return bool(context and context.fakify_first_call)


def has_layouts(gm: fx.GraphModule, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether these have the strides that Dynamo saw."""

    def layouts(values: Iterable[Any]) -> list[str]:
        return [str(x.stride()) if isinstance(x, torch.Tensor) else "" for x in values]

    inputs = gm.graph.find_nodes(op="placeholder")
    outputs = pytree.tree_leaves(gm.graph.output_node().args)
    ours = [*arguments[len(arguments) - len(inputs) :], *results[: len(outputs)]]
    return layouts(ours) == layouts(map(example, inputs + outputs))


def example(data: Any) -> Any:
    """The fake value of a node. Anything else stands for itself."""
    return data.meta.get("example_value") if isinstance(data, fx.Node) else data
