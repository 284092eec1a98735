"""Reads a report off the compiled functions."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..dialects import ops, sizes, table
from ..dialects.graph import Graph, Node, Value
from ..pipelines.compiler import Compiled
from ..pipelines.plans import source_of
from ..runtime import collectives
from ..runtime.plans.plan import Data
from ..runtime.plans.program import launches
from ..transforms.analysis import aliases, peak
from . import attention_reports, product_reports
from .product_reports import is_product, op_of, plain_shape
from .report import (
    Call,
    Collective,
    Details,
    Fallback,
    Kernel,
    Launch,
    Loop,
    Moment,
    Operand,
    Recomputed,
    Report,
    Saved,
)

# How the calls start that are no fallback: work on numbers, a generator, a branch, a stream.
_OURS = (
    *("operator.", "math.", "builtins.", "torch.", "aten._assert_scalar.", table.CHECK),
    *(table.RESERVE, table.CONTROL_FLOW, table.FOR_BLOCKS, table.SCALAR, table.ASSIGN_DATA),
    *(table.SNAPSHOT, table.AS_REAL, table.AS_COMPLEX, table.SETTLE_TIES, "streams."),
)
_WORKING = ops.Fusion, ops.Draw, ops.Call  # on the host
_COMPUTING = (
    ops.Elementwise,
    ops.Reduce,
    ops.Scan,
    ops.Random,
    ops.Philox,
    ops.Gather,
    ops.Bilinear,
    ops.Attention,
    ops.Call,
)
_LARGE_RESULT = 1 / 8  # of the peak; its gradient and what is saved of it take as much again
_Facts = tuple[str, tuple[int | str, ...], int, str, str]  # dtype, shape, bytes, op and source


def describe(compiled: Compiled) -> Report:
    needs = (step.get("workspace", 0) for step in launches(compiled.program.plans))
    workspace = peak.workspace(needs, torch.get_num_threads())
    report = Report(peak=peak.of_step(*compiled.fused.values()) + workspace, workspace=workspace)
    for phase, graph in compiled.fused.items():
        for node, host in zip(graph.nodes, compiled.hosts[phase].nodes, strict=True):
            if isinstance(node, ops.Fusion) and isinstance(host, ops.Launch):
                report.products += product_reports.generated(graph, node, host.kernel)
            elif isinstance(node, ops.Call) and is_product(node.target):
                report.products.append(product_reports.called(graph, node))
            report.attention += attention_reports.describe(graph, node, host)
            if isinstance(host, ops.Launch):
                report.kernels.append(_kernel(graph, node, host))
            elif isinstance(node, ops.Call) and node.is_library:
                report._library[node.target.rpartition(".")[0]] += 1
            elif isinstance(node, ops.Call) and not node.target.startswith(_OURS):
                report.fallbacks.append(Fallback(node.target, phase, source_of(node.loc)))
        saved = graph.saved
        for i, reason in enumerate(graph.saved_reasons):
            listed = report.snapshots if i in graph.snapshots else report.saved
            if saved[i].node:
                listed.append(_saved(graph, saved[i], reason))
        report.collectives += _collectives(graph)
        report.loops += _loops(graph, compiled.fused)
    if "backward" in compiled.fused:
        report.returned += _returned(compiled.fused["forward"], report.peak - workspace)
        report.recomputed += _recomputed(compiled.fused["forward"], compiled.fused["backward"])
    return report


def details(compiled: Compiled, report: Report, device: torch.device) -> Details:
    kernels, steps = iter(report.kernels), launches(compiled.program.plans)
    products = iter(report.products)
    loops = {loop.body for loop in report.loops}
    found: dict[Node, Launch] = {}

    def runs(graph: Graph) -> int:
        return -(-graph.estimate(graph.rows) // graph.block_rows) if graph.name in loops else 1

    def launch(graph: Graph, node: ops.Launch, fusion: Node) -> Launch:
        operands, given = _operands(graph, node), tuple(map(graph.estimate, node.sizes))
        has_sizes = all(name.startswith("s") for name in _symbols(node))
        own = tuple(next(products) for _ in fusion.body.all(ops.Bilinear)) if fusion.body else ()
        makers = [x.node for x in map(aliases.base, node.inputs[: -len(node.outputs)]) if x.node]
        producers = tuple(found[n].kernel if n in found else _label(n) for n in makers if _label(n))
        kernel, step = next(kernels), next(steps)
        return Launch(kernel, step, operands, given, has_sizes, producers, own, runs(graph))

    def call(graph: Graph, node: ops.Call, step: Data) -> Call:
        return Call(
            node.target,
            graph.name,
            source_of(node.loc),
            node.is_library,
            step,
            _operands(graph, node) if _can_run_alone(node) else None,
            {name: graph.estimate(sizes.symbol(name)) for name in _symbols(node)},
            runs(graph),
            next(products) if is_product(node.target) else None,
        )

    memory, calls = [], []
    curves = peak.timeline(*compiled.fused.values())
    for graph, curve in zip(compiled.hosts.values(), curves, strict=True):
        fused = compiled.fused[graph.name].nodes
        own = compiled.program.plans[graph.name]["steps"]
        call_steps = (step for step in own if _is_listed(step.get("target")))
        for node, original, held in zip(graph.nodes, fused, curve[1:], strict=True):
            if isinstance(node, ops.Launch):
                found[node] = launch(graph, node, original)
            elif isinstance(node, ops.Call) and _is_listed(node.target):
                calls.append(call(graph, node, next(call_steps)))
            if not graph.branch and (label := _label(node)):  # its caller counts it
                total = held + report.workspace
                memory.append(Moment(graph.name, label, source_of(node.loc), total))
    return Details(compiled.program, device, list(found.values()), calls, memory, compiled.stages)


def _is_listed(target: str | None) -> bool:
    """Whether a call is a library's or a fallback."""
    return target is not None and not target.startswith(_OURS) and target not in collectives.HELPERS


def _can_run_alone(call: ops.Call) -> bool:
    """Nothing of the program's is to happen twice. A draw is undone."""
    has_sizes = all(name.startswith("s") for name in _symbols_of_operands(call))
    return has_sizes and all(x.is_tensor for x in call.inputs) and call.effects in (None, "random")


def _operands(graph: Graph, node: Node) -> tuple[Operand, ...]:
    def numbers(shape: sizes.Shape) -> tuple[int, ...]:
        return tuple(map(graph.estimate, shape))

    return tuple((x.dtype.torch, numbers(x.shape), numbers(x.strides)) for x in node.inputs)


def _symbols(node: Node) -> frozenset[str]:
    return node.symbols | _symbols_of_operands(node)


def _symbols_of_operands(node: Node) -> frozenset[str]:
    return sizes.symbols(*(n for x in node.inputs for n in x.type_sizes))


def _label(node: Node) -> str:
    """The name of what it runs, if it runs anything."""
    match node:
        case ops.Wait():
            return f"wait for {node.start.kind}"
        case ops.Start():
            return node.kind
        case ops.Launch():
            return node.kernel
        case ops.Call():
            return node.target
    return ""


def _origin(node: Node) -> tuple[str, str]:
    return op_of(node), source_of(node.loc)


def _kernel(graph: Graph, node: Node, host: ops.Launch) -> Kernel:
    """`node` is a fusion, or else it draws random numbers."""
    if isinstance(node, ops.Fusion):
        working = [inner for inner in node.body.nodes if inner.role != "view"]
        traffic, refusals = _traffic(graph, node.body), node.refusals
    else:
        working, traffic, refusals = [node], graph.bytes(node.output), ()
    names = tuple(filter(None, dict.fromkeys(map(op_of, working))))
    lines = tuple(filter(None, dict.fromkeys(source_of(x.loc) for x in working or [node])))
    source = source_of(node.loc) or (lines[-1] if lines else "")  # a snapshot has no location
    return Kernel(host.kernel, graph.name, host.schedules, traffic, names, source, refusals, lines)


def _traffic(graph: Graph, body: Graph) -> int:
    """Each element counts once. A slice, a gather or a scatter touches only some of a tensor."""
    read = Counter({y: graph.estimate(y.numel) for y in body.outputs})
    for node in reversed(body.nodes):
        for x in aliases.untied_operands(node):
            count = graph.estimate(x.numel)
            if node.role != "root":  # it computes only the elements that are asked of it
                count = min(count, read[node.output])
            read[x] += count
    written = (y.node.source if isinstance(y.node, ops.Scatter) else y for y in body.outputs)
    return sum(map(graph.bytes, written)) + sum(
        min(read[x], graph.estimate(x.numel), graph.estimate(x.span)) * x.dtype.bytes
        for x in body.inputs
    )


def _facts(graph: Graph, value: Value, node: Node) -> _Facts:
    return value.dtype.torch, plain_shape(value.shape), graph.bytes(value), *_origin(node)


def _saved(graph: Graph, value: Value, reason: str) -> Saved:
    node = value.node
    assert node is not None
    if node.body is not None:
        node = node.body.outputs[node.outputs.index(value)].node or node
    return Saved(*_facts(graph, value, node), reason)


def _returned(forward: Graph, peak: int) -> Iterator[Saved]:
    """Large results beside a loss, such as logits, which their caller may well not need."""
    results = [x for x in forward.results if x.is_tensor]
    has_loss = any(x.numel == 1 for x in results)
    for value in dict.fromkeys(map(aliases.base, results if has_loss else ())):
        if value.node and value.numel != 1 and forward.bytes(value) >= _LARGE_RESULT * peak:
            yield _saved(forward, value, "is returned, and so held whole: return only what you use")


def _loops(graph: Graph, functions: Mapping[str, Graph]) -> Iterator[Loop]:
    for call in graph.all(ops.Call):
        if call.target == table.FOR_BLOCKS:
            body = functions[call.args[0].value]
            (rows,) = plain_shape((body.rows,))
            yield Loop(graph.name, body.name, rows, body.block_rows, source_of(call.loc))


def _work(graph: Graph, excluded: set[Value]) -> Iterator[list[Node]]:
    """For each fusion or call, the work in it that depends on none of the `excluded` values."""
    for outer in graph.nodes:
        if isinstance(outer, ops.Empty):  # it does not read the memory that it reuses
            continue
        body, operands = outer.body, outer.inputs
        if body:
            excluded.update(x for x, y in zip(body.inputs, operands, strict=False) if y in excluded)
        found: list[Node] = []
        for node in body.nodes if body else [outer]:
            if not excluded.isdisjoint(node.inputs):
                excluded.update(node.outputs)
            elif isinstance(node, _COMPUTING) and node.outputs:
                found.append(node)
        if body:
            pairs = zip(outer.outputs, body.outputs, strict=True)
            excluded.update(x for x, y in pairs if y in excluded)
        yield found


def _recomputed(forward: Graph, backward: Graph) -> Iterator[Recomputed]:
    """The backward's work that needs no tangent, and that the forward does at the same line."""

    def identity(node: Node) -> tuple[Any, ...]:
        fn = node.fn if isinstance(node, ops.Elementwise) else None
        return _origin(node), node.op, fn, node.output.shape

    earlier = {identity(node) for nodes in _work(forward, set()) for node in nodes}
    for nodes in _work(backward, set(backward.inputs[forward.saved_count :])):
        repeated = [node for node in nodes if identity(node) in earlier]
        repeated.sort(key=lambda node: backward.bytes(node.output))
        heavy = {
            _origin(node)
            for node in repeated
            if isinstance(node, ops.Call | ops.Bilinear | ops.Attention)
        }
        for origin, node in {_origin(node): node for node in repeated}.items():
            yield Recomputed(*_facts(backward, node.output, node), origin in heavy)


def _collectives(graph: Graph) -> Iterator[Collective]:
    done = itertools.accumulate(isinstance(node, _WORKING) for node in graph.nodes)
    steps, waits = dict(zip(graph.nodes, done, strict=True)), ops.waits(graph)
    for start in graph.all(ops.Start):
        wait = waits[start]
        yield Collective(
            start.kind,
            start.group,
            graph.name,
            max(graph.bytes(start.inputs[0]), graph.bytes(wait.output)),
            start.bucket,
            steps[wait] - steps[start],
            source_of(start.loc),
        )
