"""Keeps what the passes make of an imported graph, where Dynamo's graph can have no key.

What a custom operator or a tensor subclass traces to may change while Dynamo's graph stays the
same. So such a graph is traced in every process. The IR then says all that the passes depend on.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir

from ...dialects import serialize
from ...dialects.graph import Graph
from ...runtime.plans.program import Program
from ..options import Options
from ..report import Report
from . import folder, keep, key, log


@dataclass(frozen=True)
class Lowered:
    """What loading needs of the passes' work."""

    program: Program
    hosts: dict[str, Graph]
    report: Report
    fused: dict[str, Graph]  # which only an export needs, and the cache does not keep


def load_or_lower(module: ir.Module, options: Options, lower: Callable[[], Lowered]) -> Lowered:
    try:
        digest = key.digest_of_ir(module.operation.get_asm(enable_debug_info=True), options)
    except key.Unkeyable:
        return lower()
    if data := folder.read(digest):
        log.info("hit after tracing: %s", digest)
        program, text, report = pickle.loads(data)
        hosts = map(serialize.read, serialize.functions(ir.Module.parse(text).operation))
        return Lowered(program, {graph.name: graph for graph in hosts}, report, {})
    log.info("miss after tracing: %s", digest)
    lowered, written = lower(), ir.Module.create()
    for graph in lowered.hosts.values():
        serialize.write(graph, ir.InsertionPoint(written.body))
    keep(digest, (lowered.program, str(written), lowered.report))
    return lowered
