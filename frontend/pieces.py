"""Cuts Dynamo's graph into pieces, each a graph of its own, as after a graph break.

The body of a repeated `nested_compile_region` is then compiled once:

    embed, region(layer 0), region(layer 1), head     ->     three pieces, of which one runs twice

A piece also ends where the device or the stream changes. Where a cut could show there is none.
Then regions are inlined, and ATen does the work of all devices but one.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import placement
from .placement import Place
from .torch_internals import dynamo, fake_tensors

Function = Callable[..., Any]

_REGION = torch.ops.higher_order.invoke_subgraph
_FEWEST_SPARED = 48  # operators, whose compiling repays that of further graphs, and their calls


def cut(gm: fx.GraphModule) -> list[list[fx.Node]] | None:
    """The nodes of each piece, if the graph is to be cut."""
    calls = gm.graph.find_nodes(op="call_function", target=_REGION)
    counts = Counter(dynamo.attribute(gm, call.args[0]) for call in calls)
    if sum(len(body.graph.nodes) * (n - 1) for body, n in counts.items()) < _FEWEST_SPARED:
        calls = []
    places = placement.places(gm)
    if not calls and not places:
        return None
    is_distributed = dynamo.is_split_by_ddp() or dynamo.managed_by_fsdp(gm)
    has_collectives = any("c10d" in module.code for module in dynamo.graphs(gm))
    if is_distributed or has_collectives or dynamo.held(gm) or dynamo.data_assignments(gm):
        return None
    if any(user.target is not operator.getitem for call in calls for user in call.users):
        return None
    pieces = [piece for piece in _pieces(gm, set(calls), places) if piece]
    starts = {*calls, *(piece[0] for piece in pieces[1:] if places)}
    if dynamo.has_saved_tensors_hooks(gm) or not dynamo.are_in_entry_modes(gm, starts):
        return None
    passed = {node for piece in pieces for node in (*_inputs(piece), *_outputs(piece))}
    may_be_written = not calls and not any(map(_changes_geometry, gm.graph.nodes))
    return pieces if all(_can_be_passed(node, may_be_written) for node in passed) else None


def _changes_geometry(node: fx.Node) -> bool:
    """As `x.t_()` does. Dynamo's example of `x` then has the shape that it has in the end."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    is_in_place = node.op.startswith("call_") and name.endswith("_") and not name.endswith("__")
    packet = getattr(torch.ops.aten, name, None) if is_in_place else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _pieces(
    gm: fx.GraphModule, regions: set[fx.Node], places: dict[fx.Node, Place]
) -> Iterator[list[fx.Node]]:
    """A region's has its call, and the nodes that take its results apart."""
    piece, taken = list[fx.Node](), set[fx.Node]()
    for node in gm.graph.nodes:
        if node in regions:
            taken.update(node.users)
            yield from (piece, [node, *node.users])
            piece = []
        elif node.op.startswith("call_") and node not in taken:
            if piece and places.get(node) != places.get(piece[0]):
                yield piece
                piece = []
            piece.append(node)
    yield piece


def _inputs(piece: list[fx.Node]) -> list[fx.Node]:
    own = set(piece)
    used = (x for node in piece for x in node.all_input_nodes if x.op != "get_attr")
    return [x for x in dict.fromkeys(used) if x not in own]


def _outputs(piece: list[fx.Node]) -> list[fx.Node]:
    own = set(piece)
    return [node for node in piece if not own.issuperset(node.users)]


def _can_be_passed(node: fx.Node, may_be_written: bool) -> bool:
    x = dynamo.example(node)
    if isinstance(x, torch.SymInt):
        return bool(fake_tensors.has_example(x))
    if type(x) not in dynamo.TENSORS or x.layout != torch.strided:
        return False
    if dynamo.is_written(x) and (x.requires_grad or not may_be_written):
        return False
    symbolic = [n for n in (*x.shape, *x.stride()) if isinstance(n, torch.SymInt)]
    is_described = (
        node.op == "placeholder" or not symbolic or fake_tensors.dense_order(x) is not None
    )
    is_lazy = x.is_conj() or x.is_neg()
    return is_described and not is_lazy and all(map(fake_tensors.has_example, symbolic))


def joined(
    gm: fx.GraphModule,
    pieces: Sequence[list[fx.Node]],
    compile_: Callable[[fx.GraphModule, list[Any]], Callable[[], Function]],
) -> Function:
    """`compile_` takes a graph and its examples. What it gives is asked for each use of that."""
    graph, attributes = fx.Graph(), dict[str, Function]()
    copies = {x: graph.placeholder(x.name) for x in gm.graph.find_nodes(op="placeholder")}
    compiled: dict[object, Callable[[], Function]] = {}
    has_streams = dynamo.has_streams(gm)
    for number, piece in enumerate(pieces):
        inputs, outputs = _inputs(piece), _outputs(piece)
        if (key := _identity(gm, piece, inputs, outputs)) not in compiled:
            examples = list(map(dynamo.example, inputs))
            compiled[key] = compile_(_as_module(gm, piece, inputs, outputs), examples)
        function = compiled[key]()
        if has_streams:
            function = functools.partial(placement.on_stream, dynamo.stream_of(piece[0]), function)
        attributes[f"piece_{number}"] = function
        callee = graph.create_node("get_attr", f"piece_{number}")
        results = graph.call_method("__call__", (callee, *map(copies.__getitem__, inputs)))
        for position, node in enumerate(outputs):
            copies[node] = _as_traced(
                graph.call_function(operator.getitem, (results, position)), node
            )
    graph.node_copy(gm.graph.output_node(), copies.__getitem__)
    return fx.GraphModule(attributes, graph).forward


def _identity(
    gm: fx.GraphModule, piece: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
) -> object:
    """Equal for the pieces that one compiled graph serves."""
    call = piece[0]
    if call.target is not _REGION or set(piece[1:]) != set(call.users):
        return call

    def described(node: fx.Node) -> Any:
        x = dynamo.example(node)
        is_tensor = isinstance(x, Tensor)
        facts = (x.dtype, x.device, x.shape, x.stride(), x.requires_grad) if is_tensor else x
        return inputs.index(node), facts, dynamo.is_weight(node)

    taken = [node.args[1:] for node in outputs]
    return dynamo.attribute(gm, call.args[0]), repr([fx.map_arg(call.args[2:], described), taken])


def _as_module(
    gm: fx.GraphModule, piece: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {x: graph.placeholder(f"{x.name}_in") for x in inputs}
    for node in piece:
        held = (x for x in node.all_input_nodes if x not in copies)
        copies.update((x, graph.node_copy(x)) for x in list(held))
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, outputs)))
    module = fx.GraphModule(gm, graph)
    dynamo.describe_inputs(module, inputs)
    for node in module.graph.nodes:
        dynamo.forget_stream(node)
    return module


def _as_traced(result: fx.Node, original: fx.Node) -> fx.Node:
    """Dynamo guards no piece's arguments, and ATen may give other strides than it predicted."""
    x = dynamo.example(original)
    if not isinstance(x, Tensor) or all(user.op == "output" for user in original.users):
        return result
    if all(isinstance(n, int) for n in (*x.shape, *x.stride())):
        return result.graph.call_function(_with_strides, (result, x.stride()))
    return result.graph.call_function(_in_order, (result, fake_tensors.dense_order(x)))


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    pairs = zip(x.shape, x.stride(), strides, strict=True)
    if all(size < 2 or a == b for size, a, b in pairs):
        return x
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(x.shape)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    if (permuted := x.permute(order)).is_contiguous():
        return x
    return permuted.contiguous().movedim(list(range(len(order))), order)
