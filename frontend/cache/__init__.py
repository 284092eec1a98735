"""Keeps compiled graphs on the disk, so that a later process skips tracing and every pass.

A hit gives the very program that compiling would, with the same guards and the same warnings.
"""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ...runtime import floats
from ...runtime.plans.program import launches
from .. import sources
from ..calling.traced import Traced
from ..fallback import Eager
from ..options import Options
from ..report import Fallback, Report, announce
from ..torch_internals import dynamo
from . import folder, key

# It is told whether to look for its imported graph in the cache.
Compile = Callable[[bool], tuple[Traced | None, Callable[..., Any] | None]]

log = logging.getLogger("remelt.cache")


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
    eager: Eager,
) -> Callable[..., Any] | None:
    """`compile_` is to add its fallbacks to `report`."""
    if torch.compiler.config.force_disable_caches or not options.is_cacheable:
        log.info("bypass: an option or a setting asks for the passes to run")
        return compile_(False)[1]
    try:
        digest = key.digest(gm, arguments, options)
    except key.Unkeyable as reason:
        log.info("bypass: %s", reason)
        return compile_(True)[1]
    if data := folder.read(digest):
        log.info("hit: %s", digest)
        return _revive(pickle.loads(data), gm, eager)
    log.info("miss: %s", digest)

    lines = list(_lines(gm))  # tracing adds nodes
    with dynamo.watching_guards() as guards:
        traced, function = compile_(False)
    if traced is None or traced.caller is None:
        log.info("not kept: it runs in eager, or on merged arguments or tensor subclasses")
    elif guards.has_others:
        log.info("not kept: it depends on where its arguments lie in their storages")
    elif guards.has_new_symbols:
        log.info("not kept: a guard has a symbol that only tracing makes")
    else:
        keep(digest, _Entry(traced, guards.conditions, report.fallbacks, lines))
    return function


def keep(digest: str, entry: object) -> None:
    if not key.is_source_unchanged():
        log.info("not kept: Remelt's source has changed since it was imported")
        return
    try:
        data = pickle.dumps(entry)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        log.info("not kept: %s", error)
    else:
        folder.write(digest, data)


def _revive(entry: _Entry, gm: fx.GraphModule, eager: Eager) -> Callable[..., Any]:
    for condition in entry.conditions:
        dynamo.guard(condition)
    moved = dict(zip(entry.lines, _lines(gm), strict=True))
    for step in launches(entry.traced.program.plans):
        step["source"] = moved.get(step["source"], step["source"])
    for fallback in entry.fallbacks:
        announce(replace(fallback, source=moved.get(fallback.source, fallback.source)))
    return entry.traced.function(eager)


def _lines(gm: fx.GraphModule) -> Iterator[str]:
    """The key leaves them out, so that an edit elsewhere in a file costs no compile."""
    for node in gm.graph.nodes:
        line = sources.line_of(node)
        yield "{}:{}".format(*line) if line else ""
        if node.op == "get_attr" and isinstance(getattr(gm, node.target, None), fx.GraphModule):
            yield from _lines(getattr(gm, node.target))
