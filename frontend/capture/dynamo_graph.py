"""Captures a graph of Dynamo's, for `torch.compile`.

AOTAutograd stands between that graph and the tracer, since Dynamo's graphs may take tensor
subclasses and arguments that alias, and return views. `loading` has it make the wrappers for those.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.autograd import grad  # by name, as `_Backward` stands in for it

from ...runtime.plans.plan import Data
from ...runtime.torch_internals import pytree
from ..calling import overlaps
from ..report import log
from ..torch_internals import aot, dynamo, fake_tensors, modes, tracing
from . import Refused, checkpoints, gates, lower_attention
from .rewrites import adam, broadcasts, data_attribute, scalar_indices
from .tracer import Tracer, device_of

# AOTAutograd's analysis runs torch's functionalization, which rejects some valid programs.
_UNTRACEABLE = (
    "internal overlap",
    "as_strided_scatter",
    "output has alias annotations",
    "mutation on a view chain",
)


@dataclass(frozen=True)
class Captured:
    gm: fx.GraphModule  # Dynamo's
    arguments: Sequence[Any]  # they begin with the tensors that `gm` holds
    stages: aot.Stages
    through_data: data_attribute.Uses
    reach: Data  # as `runtime.autograd.derivative` has it, but by inputs that require a gradient
    parts: list[list[Any]]  # of each tangent, as `_Backward` has them
    graph: fx.GraphModule  # the traced one

    @property
    def inputs(self) -> list[fx.Node]:
        """Those that AOTAutograd knows of: all but the gates' flags."""
        return [x for x in self.graph.graph.find_nodes(op="placeholder") if "gate" not in x.meta]

    @property
    def outputs(self) -> list[Any]:
        """Their examples."""
        leaves = pytree.tree_leaves(self.graph.graph.output_node().args)
        return [x.meta.get("val") if isinstance(x, fx.Node) else x for x in leaves]

    @property
    def takes_arguments(self) -> bool:
        """Whether the traced graph's are the call's, neither merged nor unwrapped."""
        graph = self.graph.graph
        count = len(graph.find_nodes(op="placeholder")) - len(gates.tangents_of(graph))
        tensors = (x for x in self.arguments if isinstance(x, torch.Tensor))
        return count == len(self.arguments) and all(map(dynamo.is_plain, tensors))


@contextlib.contextmanager
def capturing(gm: fx.GraphModule, arguments: Sequence[Any], has_budget: bool) -> Iterator[Captured]:
    """AOTAutograd waits while this is entered, so the graph must be loaded within it."""
    is_under_compiled_autograd = dynamo.is_under_compiled_autograd()  # AOTAutograd turns it off
    through_data = data_attribute.rewrite(gm)
    scalar_indices.rewrite(gm)
    broadcasts.rewrite(gm)
    adam.rewrite(gm)
    gm.recompile()
    checkpoints.note_settings(gm)

    # Replaying the views of a result would start from the wrong tensor if arguments overlap.
    # A tangent cannot have the strides of a result whose elements overlap, as windows do.
    results = map(dynamo.example, pytree.tree_leaves(gm.graph.output_node().args))
    settings = aot.settings(
        replays_views=not overlaps.sharing(arguments),
        guesses_strides=not any(map(_may_overlap, results)),
    )
    tracer, backward = Tracer(), _Backward()
    with settings, modes.restored_on_error(), contextlib.ExitStack() as stack:
        if env := dynamo.shape_env():  # a derivative may need those where its forward does not
            has_loop = any(map(_has_while_loop, dynamo.graphs(gm)))
            stack.enter_context(fake_tensors.sizes_from_data(env, reads_numbers=has_loop))
        with refusing():
            inputs = [dynamo.stand_in(x) for x in arguments[len(dynamo.held(gm)) :]]
            first_stage = functools.partial(aot.Stages, stack, gm, inputs, tracer.trace, backward)
            stages = tracer.run(first_stage)  # its analysis must see what the tracer sees
        if is_under_compiled_autograd and stages.forward_outputs is not None:
            raise Refused("compiled autograd cannot look into a backward that is compiled already")
        reach = backward.reach
        if reach:
            reach |= gates.lift(stages.graph.graph, device_of(stages.graph))
        lower_attention.lower(stages.graph.graph)
        with refusing():
            stages.run_passes()
        found = Captured(gm, arguments, stages, through_data, reach, backward.parts, stages.graph)
        if stages.forward_outputs is not None:
            _refuse_backward_unlike_eagers(found)
            _mark_inputs(found, has_budget)
        yield found


def _has_while_loop(gm: fx.GraphModule) -> bool:
    """Its backward looks up each step's operands by a number that it reads from a tensor."""
    return bool(gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop))


class _Backward:
    """Stands for `torch.autograd.grad`, so that the backward of a joint graph gets its gates."""

    def __init__(self) -> None:
        self.reach: Data = {}
        # What the graph takes for each tangent, which is several things for a tensor subclass.
        # None stands for a tensor.
        self.parts: list[list[Any]] = []

    def __call__(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        tangents = kwargs.get("grad_outputs", ())
        if not _is_the_joint(inputs, tangents):
            return grad(outputs, inputs, *args, **kwargs)
        self.parts, positions = [], []
        for tangent in tangents:
            parts = fake_tensors.unwrapped(tangent)
            parts = [None if isinstance(part, torch.Tensor) else part for part in parts]
            positions.append(sum(map(len, self.parts)) + parts.index(None))
            self.parts.append(parts)
        gradients, self.reach = gates.differentiate(outputs, inputs, tangents, positions)
        return gradients


def _is_the_joint(inputs: Any, tangents: Any) -> bool:
    """Rather than the user's call, or torch's repeating ours for a mode, which passes tuples."""
    graph = tracing.current_graph()
    if not (graph and isinstance(inputs, list) and isinstance(tangents, list) and tangents):
        return False
    parts = [part for tangent in tangents for part in fake_tensors.unwrapped(tangent)]
    nodes = gates.tangents_of(graph)
    return len(parts) == len(nodes) and all(
        tracing.node_of(x) is node
        for x, node in zip(parts, nodes, strict=True)
        if isinstance(x, torch.Tensor)
    )


def _mark_inputs(captured: Captured, has_budget: bool) -> None:
    """Note on a joint graph what the importer must know of its call."""
    joint, inputs, stages = captured.graph, captured.inputs, captured.stages
    for position in stages.overwritten:
        inputs[position].meta["is_overwritten"] = True
    if not captured.takes_arguments:
        return
    for position in dynamo.managed_by_fsdp(captured.gm):  # it frees and refills their storages
        inputs[position].meta["is_resized"] = True
    # Otherwise it does not pay to save the arguments for a replay.
    if not has_budget and not any(map(checkpoints.is_collective, joint.graph.nodes)):
        joint.meta["may_be_replayed"] = True
        for position in stages.weights:
            inputs[position].meta["is_weight"] = True


def _refuse_backward_unlike_eagers(captured: Captured) -> None:
    joint, through_data = captured.graph.graph, captured.through_data
    # Eager raises if it saves such a tensor, and we save other tensors.
    if any(isinstance(x, torch.Tensor) and x.is_inference() for x in captured.arguments):
        raise Refused("it has a backward, and an argument was made in inference mode")
    if checkpoints.writes_outside(joint):
        raise Refused("a checkpoint updates state, which eager's backward does once more")
    if checkpoints.draws_anew(joint):
        raise Refused("a checkpoint draws random numbers, with preserve_rng_state=False")
    if through_data.assigned and not captured.takes_arguments:
        raise Refused("it assigns to `.data`, beside overlapping arguments or tensor subclasses")
    if through_data.assigned.intersection(captured.stages.overwritten):
        raise Refused("it assigns to the `.data` of a tensor that it overwrites under autograd")
    if data_attribute.replaces_saved_data(joint, through_data):
        raise Refused("it assigns to the `.data` of a tensor that its backward reads")


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turn a failure of AOTAutograd's into `Refused`.

    If the program is at fault, eager will raise that in its own words and at its own time.
    """
    try:
        yield
    except (Refused, *aot.SIGNALS):
        raise
    except Exception as error:
        log.debug("remelt: tracing failed", exc_info=error)
        if any(complaint in str(error) for complaint in _UNTRACEABLE):
            raise Refused("AOTAutograd cannot analyse one of its writes or views") from error
        headline = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        raise Refused(f"AOTAutograd cannot trace it: {headline}") from error


def _may_overlap(x: Any) -> bool:
    """With symbolic sizes, a tangent takes only strides that are dense."""
    if type(x) not in dynamo.TENSORS or x.layout != torch.strided:
        return False
    if any(type(n) is not int for n in (*x.shape, *x.stride())):
        return False
    span = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and 0 < stride <= span:
            return True
        span += stride * (size - 1)
    return False
