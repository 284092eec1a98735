"""All our use of AOTAutograd, whose hooks are private.

`tracing` has it trace a graph, and gives a `Traced`, which is plain data. That becomes a function
without the compiler: no other module here but `shells` may import MLIR.
"""

import torch
from torch import fx
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensor

from ...runtime.checks import PLAIN

ORDINARY = (*PLAIN, FakeTensor, int, torch.SymInt)  # the arguments that need no wrapper


class Refused(Exception):
    """The graph holds something that we can neither generate nor call."""


def held(gm: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The graph's own tensors, such as an optimizer's state. They come before its arguments."""
    parameters = gm.named_parameters(remove_duplicate=False)
    return dict([*parameters, *gm.named_buffers(remove_duplicate=False)])


def is_under_compiled_autograd() -> bool:
    return compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd
