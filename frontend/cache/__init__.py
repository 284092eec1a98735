"""Keeps compiled graphs on the disk, so that a later process skips tracing and every pass.

A hit gives the very program that compiling would, with the same guards and the same warnings.
"""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._guards import TracingContext

from ...runtime import floats, forks
from ...runtime.plans.program import launches
from .. import sources
from ..calling import replay
from ..calling.traced import Traced
from ..options import Options
from ..report import Fallback, Report, announce
from ..torch_internals import dynamo
from . import folder as disk
from . import key as cache_key
from .key import Unkeyable

Compile = Callable[[], tuple[Traced | None, Callable[..., Any] | None]]

log = logging.getLogger("remelt.cache")

# A child that was forked in the middle of another thread's compile could never compile itself.
forks.wait_for(compile_lock, is_outermost=True)


@dataclass(frozen=True)
class _Entry:
    traced: Traced
    conditions: list[Any]  # on symbols, which compiling added
    fallbacks: list[Fallback]
    lines: list[str]  # of the graph's nodes, as they were then


@floats.default_mode()
def load_or_compile(
    gm: fx.GraphModule,
    arguments: Sequence[Any],
    options: Options,
    report: Report,
    compile_: Compile,
    original: replay.Original,
) -> Callable[..., Any] | None:
    """`compile_` is to add its fallbacks to `report`."""
    try:
        if torch.compiler.config.force_disable_caches or not options.is_cacheable:
            raise Unkeyable("an option or a setting asks for the passes to run")
        key = cache_key.key(gm, arguments, options)
    except Unkeyable as reason:
        log.info("bypass: %s", reason)
        return compile_()[1]
    if data := disk.read(key):
        log.info("hit: %s", key)
        return _revive(pickle.loads(data), gm, original)
    log.info("miss: %s", key)

    lines = list(_lines(gm))  # tracing adds nodes
    guards = TracingContext.get().guards_context
    others, known = len(guards.aotautograd_guards), set(dynamo.conditions())
    symbols = set(dynamo.shape_env().backed_var_to_val)
    with mock.patch.object(guards.dynamo_guards, "add", wraps=guards.dynamo_guards.add) as add:
        traced, function = compile_()
    conditions = [each for each in dynamo.conditions() if each not in known]
    if traced is None or traced.caller is None:
        log.info("not kept: it runs in eager, or on merged arguments or tensor subclasses")
    elif add.called or len(guards.aotautograd_guards) > others:
        log.info("not kept: it depends on where its arguments lie in their storages")
    elif not all(each.free_symbols <= symbols for each in conditions):
        log.info("not kept: a guard has a symbol that only tracing makes")
    else:
        _keep(key, _Entry(traced, conditions, report.fallbacks, lines))
    return function


def _keep(key: str, entry: _Entry) -> None:
    if not cache_key.is_source_unchanged():
        log.info("not kept: Remelt's source has changed since it was imported")
        return
    try:
        data = pickle.dumps(entry)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        log.info("not kept: %s", error)
    else:
        disk.write(key, data)


def _revive(entry: _Entry, gm: fx.GraphModule, original: replay.Original) -> Callable[..., Any]:
    for condition in entry.conditions:
        dynamo.shape_env().evaluate_expr(condition)  # which adds the guard
    moved = dict(zip(entry.lines, _lines(gm), strict=True))
    for step in launches(entry.traced.program.plans):
        step["source"] = moved.get(step["source"], step["source"])
    for fallback in entry.fallbacks:
        announce(replace(fallback, source=moved.get(fallback.source, fallback.source)))
    return entry.traced.function(original)


def _lines(gm: fx.GraphModule) -> Iterator[str]:
    """The key leaves them out, so that an edit elsewhere in a file costs no compile."""
    for node in gm.graph.nodes:
        line = sources.line_of(node)
        yield "{}:{}".format(*line) if line else ""
        if node.op == "get_attr" and isinstance(getattr(gm, node.target, None), fx.GraphModule):
            yield from _lines(getattr(gm, node.target))
