"""Makes what a graph does to an argument's `.data` traceable.

AOTAutograd would lose an assignment `p.data = v`. It becomes an operator:

    p.data = v; y = p * 2     ->     remelt.assign_data(0, v); y = v.detach() * 2
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ....runtime.torch_internals import version_of
from ...calling.replay import Attached
from ...torch_internals import dynamo
from ...torch_internals.fake_tensors import FakeTensor
from .. import Refused, exposed

_library = torch.library.Library("remelt", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("assign_data(int position, Tensor value) -> ()")  # type: ignore[no-untyped-call]
_library.impl("assign_data", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Uses:
    """Positions of arguments."""

    assigned: set[int]
    reused: set[int]  # the graph goes on to use what it has assigned to them
    written: set[int]  # only through `.data`, if at all


def rewrite(gm: fx.GraphModule) -> Uses:
    arguments = dynamo.argument_nodes(gm)
    assignments = _replace_assignments(gm, arguments)
    reused = {node.args[0] for node in assignments if _is_reused(node)}
    return Uses({node.args[0] for node in assignments}, reused, _hide_writes(gm.graph, arguments))


def _hide_writes(graph: fx.Graph, arguments: dict[fx.Node, int]) -> set[int]:
    """AOTAutograd takes `.data` for a view, and would have autograd see a write through it."""
    positions = {id(dynamo.example(node)): i for node, i in arguments.items()}
    reads = graph.find_nodes(op="call_function", target=dynamo.GET_DATA)
    found = {node: dynamo.example(node.args[0]) for node in reads}
    owners = {
        node: x
        for node, x in found.items()
        if id(x) in positions and not x.is_inference() and not version_of(x)
    }
    # An owner's example has the storage that was assigned to it last.
    tracked = {dynamo.example(n).untyped_storage() for n, x in owners.items() if x.requires_grad}
    if tracked:
        _untrack_operations(graph, tracked)
    return {positions[id(x)] for x in owners.values()}


def _untrack_operations(graph: fx.Graph, tracked: set[Any]) -> None:
    """Those on these storages whose operands, unlike the storages' owners, take no gradient."""
    for node in graph.nodes:
        operands = [x for x in map(dynamo.example, node.all_input_nodes) if type(x) is FakeTensor]
        is_on_data = any(
            x.layout == torch.strided and x.untyped_storage() in tracked for x in operands
        )
        is_call = node.op in ("call_function", "call_method") and node.target is not _assign
        if is_call and is_on_data and not any(x.requires_grad for x in operands):
            node.op, node.target = "call_function", _untracked(node.target)


def _untracked(target: Any) -> Callable[..., Any]:
    def untracked(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    return untracked


def _replace_assignments(gm: fx.GraphModule, arguments: dict[fx.Node, int]) -> list[Any]:
    graph = gm.graph
    if any(dynamo.data_assignments(inner) for inner in dynamo.graphs(gm) if inner is not gm):
        raise Refused("it assigns to `.data` inside a checkpoint or another region")

    order = {node: i for i, node in enumerate(graph.nodes)}
    originals: dict[fx.Node, Any] = {}
    for assignment in dynamo.data_assignments(gm):
        target, value = assignment.all_input_nodes[0], assignment.args[1]
        original = originals.get(target, target)
        if original not in arguments or not dynamo.is_plain(dynamo.example(original)):
            raise Refused("it assigns to the `.data` of a tensor that is no plain argument")
        if dynamo.was_passed_dynamic(original):  # Dynamo guards nothing of its sizes after this
            raise Refused("it assigns to the `.data` of a tensor with dynamic sizes")
        assignment.target, assignment.args = _assign, (arguments[original], target, value)
        originals[assignment] = original
        for user in [user for user in target.users if order[user] > order[assignment]]:
            user.replace_input_with(target, assignment)
    for assignment, original in originals.items():  # the caller's tensor has the new data too
        graph.output_node().replace_input_with(assignment, original)
    return list(originals)


def _is_reused(assignment: fx.Node) -> bool:
    return any(user.target not in (_assign, dynamo.GET_DATA) for user in assignment.users)


def replaces_saved_data(joint: fx.Graph, uses: Uses) -> bool:
    """Whether it assigns to a tensor that autograd may save, in this call or an earlier one.

    Eager's backward reads the data that such a tensor has by then.
    """
    data: dict[Any, Any] = dict(enumerate(joint.find_nodes(op="placeholder")))
    replaced = set()
    for node in joint.find_nodes(op="call_function", target=torch.ops.remelt.assign_data.default):
        position, value = node.args
        if exposed.storage_of(value) is not exposed.storage_of(data[position]):
            replaced.add(exposed.storage_of(data[position]))
            if position in uses.reused:
                replaced.add(exposed.storage_of(value))
        data[position] = value
    if not replaced:
        return False
    late = filter(exposed.is_backward, joint.nodes)
    return any(
        exposed.storage_of(x) in replaced for node in late for x in exposed.operands_read(node)
    )


def _assign(position: int, x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """What stands for `x` from now on."""
    value = value.detach()
    torch.ops.remelt.assign_data(position, value)
    if not x.requires_grad:
        return value
    with torch.enable_grad():
        result: torch.Tensor = Attached.apply(x, [value])  # type: ignore[no-untyped-call]
    return result
