"""Compiles one traced graph: imports it into MLIR, and runs the pipelines on it."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..codegen.choose_schedules import ChooseSchedules
from ..codegen.workspaces import ScheduledBlockRows, ScheduledPartition
from ..dialects import encoding, melt, serialize
from ..dialects.diagnostics import Diagnostic, OptionError
from ..dialects.graph import Graph
from ..dialects.target import Target
from ..pipelines import check, compiler, plans, progress
from ..pipelines.reproducers import InternalError
from ..runtime.plans.program import Program
from ..runtime.torch_internals import pytree
from ..transforms.collectives import LowerCollectives, NumberCollectives, OverlapCollectives
from ..transforms.form_convolutions import FormConvolutions
from ..transforms.plan_runs import PlanRuns
from . import budgets, capture, importer, report, reporting
from .cache.imported import Lowered, load_or_lower
from .capture import exposed
from .capture.tracer import device_of
from .importer import wrapped_numbers
from .options import Options
from .torch_internals import operators

_FUSED_LSTM_BACKWARD = torch.ops.aten.mkldnn_rnn_layer_backward.default
_SPARSE_GRADIENTS = (
    *("aten._sparse_coo_tensor", "aten._embedding_bag_backward."),
    *("aten.add.", "aten.mul.", "aten._to_copy."),
)
_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class Rejected(ValueError):
    """A pass does not accept the graph, whatever the options are."""


@dataclass(frozen=True)
class Result:
    program: Program
    hosts: dict[str, Graph]
    fused: dict[str, Graph]  # empty if the passes did not have to run
    imported: importer.Imported
    report: report.Report
    device: torch.device


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Python's collector walks a growing graph again and again, which is quadratic."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _quantises(node: fx.Node) -> bool:
    """Tracing takes a quantised tensor for an ordinary one, so only its making shows."""
    types = (x for x in (*node.args, *node.kwargs.values()) if isinstance(x, torch.dtype))
    return any(dtype in _QUANTISED for dtype in types) or "_quantized_tensor" in str(node.target)


def _is_dense_or_a_gradient(node: fx.Node) -> bool:
    """No pass knows the memory of a sparse tensor. A lookup's gradient is only handed on."""
    values = pytree.tree_leaves(node.meta.get("val"))
    if node.op == "output" or all(
        getattr(x, "layout", torch.strided) == torch.strided for x in values
    ):
        return True
    return exposed.is_backward(node) and str(node.target).startswith(_SPARSE_GRADIENTS)


def compile_or_refuse(
    gm: fx.GraphModule, forward_outputs: int | None, options: Options, caches: bool
) -> Result:
    """Raises `Refused` if the graph is to run in eager. Errors in the options stay errors.

    So does a fault of the compiler's, for whoever is testing or debugging it.
    """
    try:
        target = options.target_for(device_of(gm))
        return compile_graph(gm, forward_outputs, options, target, caches=caches)
    except NotImplementedError as error:
        raise capture.Refused(str(error)) from error
    except (InternalError, Rejected) as error:
        if compiler.VERIFY or options.check or options.dump:
            raise
        report.log.error("remelt: %s", error)
        raise capture.Refused(str(error).partition("\n")[0]) from error


def compile_graph(
    gm: fx.GraphModule,
    forward_outputs: int | None,
    options: Options,
    target: Target,
    stride_orders: Mapping[int, Sequence[int]] | None = None,
    attributes: Mapping[str, Any] | None = None,
    caches: bool = False,
) -> Result:
    """`forward_outputs` is None unless the graph is joint. `stride_orders` go by FX output.

    The function is given the further `attributes`. If it `caches`, the passes may not have to run.
    """
    device = device_of(gm)
    _refuse_unsupported(gm, device)
    dump = options.new_dump_folder()
    with melt.new_context(), without_collection(), progress.shown("compiling"):
        try:
            wrapped_numbers.wrap(gm)
            imported = importer.import_graph(gm, target, device, forward_outputs)
        except NotImplementedError:
            raise
        except Exception as error:
            problem = f"importing the graph failed: {type(error).__name__}: {error}"
            text = gm.print_readable(print_output=False, include_stride=True)
            raise InternalError(problem, text, ".py", dump) from error
        if options.memory_budget is not None and not target.is_gpu:
            _record_threads(imported)
        if stride_orders:
            _order_results(imported, stride_orders)
        attributes = {**(attributes or {}), **budgets.attributes(options, imported.symints)}
        for name, attribute in serialize.prefixed(attributes).items():
            imported.module.body.operations[-1].attributes[name] = attribute
        lower = functools.partial(_lower, imported, target, options, dump, device)
        lowered = load_or_lower(imported.module, options, lower) if caches else lower()
    for fallback in lowered.report.fallbacks:
        report.announce(fallback)
    return Result(lowered.program, lowered.hosts, lowered.fused, imported, lowered.report, device)


def _lower(
    imported: importer.Imported,
    target: Target,
    options: Options,
    dump: Path | None,
    device: torch.device,
) -> Lowered:
    compiled = _run_pipelines(imported, target, options, dump)
    summary = reporting.describe(compiled)
    if options._is_explained:
        summary._details[reporting.details(compiled, summary, device)] = 1
    program = check.checked(compiled) if options.check else compiled.program
    return Lowered(program, compiled.hosts, summary, compiled.fused)


def _refuse_unsupported(gm: fx.GraphModule, device: torch.device) -> None:
    if not all(map(_is_dense_or_a_gradient, gm.graph.nodes)):
        raise NotImplementedError("it has a sparse tensor")
    if any(map(_quantises, gm.graph.nodes)):
        raise NotImplementedError("it has a quantised tensor")
    operators.refuse_overridden(gm.graph, device)
    if gm.graph.find_nodes(op="call_function", target=_FUSED_LSTM_BACKWARD):
        raise NotImplementedError("oneDNN's LSTM keeps what its backward needs only under autograd")


def _run_pipelines(
    imported: importer.Imported, target: Target, options: Options, dump: Path | None
) -> compiler.Compiled:
    budget = None if options.memory_budget is None else str(options.memory_budget)
    settings = [
        NumberCollectives(bucket=options.bucket_collectives),
        FormConvolutions(winograd=options.winograd),
        ScheduledBlockRows(budget, bucket=options.bucket_collectives),
        ScheduledPartition(budget, bucket=options.bucket_collectives),
        LowerCollectives(bucket=options.bucket_collectives),
        OverlapCollectives(enabled=options.overlap_collectives),
        PlanRuns(exact=budget is not None),
        ChooseSchedules(options.index_width),
    ]
    try:
        return compiler.compile_module(
            imported.module, target, settings, dump, options._is_explained
        )
    except NotImplementedError:
        raise
    except Diagnostic as error:
        where = plans.source_of(error.loc)
        kind = ValueError if isinstance(error, OptionError) else Rejected
        raise kind(f"{where}: {error}" if where else str(error)) from error


def _record_threads(imported: importer.Imported) -> None:
    """Only a budget decides anything by them. Without one, the IR is the same for any number."""
    threads = encoding.to_attribute(torch.get_num_threads())
    for function in serialize.functions(imported.module.operation):
        function.attributes["melt.threads"] = threads


def _order_results(imported: importer.Imported, orders: Mapping[int, Sequence[int]]) -> None:
    *_, function = imported.module.body.operations
    slots = ((i, slot) for i, slot in enumerate(imported.slots) if slot is not None)
    marks = {slot: {"stride_order": tuple(orders[i])} for i, slot in slots if i in orders}
    serialize.write_marks(function, "res_attrs", marks, len(function.type.results))
