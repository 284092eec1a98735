"""Finds the effects that eager's backward would repeat under a checkpoint.

When it first needs a tensor that a region did not keep, it runs the region again from its start, up
to the last operator that saves a tensor. That sends the collectives again, and repeats the writes.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from ...runtime.torch_internals import OpOverload, pytree
from ..importer import schemas
from ..torch_internals import dynamo
from . import exposed

# In a node's "custom" notes, which tracing hands on.
_WHOLE = "remelt_repeats_whole_region"
_FORGETFUL = "remelt_forgets_generator"


def note_settings(gm: fx.GraphModule) -> None:
    """On the nodes of each region in Dynamo's graph, since tracing would lose them."""
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    for module in dynamo.graphs(gm):
        for node in module.graph.find_nodes(op="call_function", target=checkpoint):
            notes: dict[str, Any] = {}
            if node.kwargs.get("use_reentrant") is not False:
                notes[_WHOLE] = "at once"
            elif not node.kwargs.get("early_stop", True):
                notes[_WHOLE] = "when needed"
            if not node.kwargs.get("preserve_rng_state", True):
                notes[_FORGETFUL] = True
            if notes:
                for inner in dynamo.attribute(module, node.args[0]).graph.nodes:
                    inner.meta["custom"] = inner.meta.get("custom", {}) | notes


class Repetition(NamedTuple):
    collectives: list[fx.Node]  # of the forward
    reach: int  # the results whose backward repeats them, as a bit mask; 0 if any does


def repetitions(joint: fx.Graph) -> dict[fx.Node, Repetition]:
    """For nodes of the backward, what is repeated just before them."""
    regions: dict[int, list[fx.Node]] = defaultdict(list)
    for node in joint.nodes:
        if is_collective(node) and not exposed.is_backward(node) and "ac_graph_id" in node.meta:
            regions[node.meta["ac_graph_id"]].append(node)
    if not regions:
        return {}

    position = {node: i for i, node in enumerate(joint.nodes)}
    creators: dict[int, fx.Node] = {}  # of autograd's nodes, by their sequence numbers
    triggers: dict[int, fx.Node] = {}  # by region
    ends: dict[int, int] = defaultdict(int)
    reach: dict[int, int] = defaultdict(int)
    for node in joint.nodes:
        if "seq_nr" not in node.meta:
            continue
        if not exposed.is_backward(node):
            creators.setdefault(node.meta["seq_nr"], node)
            continue
        creator = creators.get(node.meta["seq_nr"])
        if creator is None or (region := creator.meta.get("ac_graph_id")) not in regions:
            continue
        saved = [x for x in exposed.operands_read(node) if _is_forward_tensor(x)]
        whole = creator.meta.get("custom", {}).get(_WHOLE)
        if saved or whole == "at once":
            triggers.setdefault(region, node)
            last = len(position) if whole else max(position[x] for x in (creator, *saved))
            ends[region] = max(ends[region], last)
            reach[region] |= node.meta.get("reach", 0)
    found = {}
    for region, trigger in triggers.items():
        if repeated := [node for node in regions[region] if position[node] <= ends[region]]:
            found[trigger] = Repetition(repeated, reach[region])
    return found


def draws_anew(joint: fx.Graph) -> bool:
    """Whether a region draws random numbers, and eager's backward would not draw the same."""
    regions = (node for node in joint.nodes if node.meta.get("custom", {}).get(_FORGETFUL))
    return any(torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in regions)


def writes_outside(joint: fx.Graph) -> bool:
    """Whether a region writes to a tensor that it did not make, as a BatchNorm does."""
    makers: dict[Any, int | None] = {}  # the region of each storage
    for node in joint.nodes:
        region = None if exposed.is_backward(node) else node.meta.get("ac_graph_id")
        if region is not None and isinstance(node.target, OpOverload):
            args = schemas.arguments(node.target, node.args, node.kwargs)
            written = pytree.tree_leaves([args[i] for i in schemas.writes(node.target, args)])
            if any(makers.get(exposed.storage_of(x)) != region for x in written):
                return True
        makers.setdefault(exposed.storage_of(node), region)
    return False


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "").startswith("_c10d_functional")


def _is_forward_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and not exposed.is_backward(node)
