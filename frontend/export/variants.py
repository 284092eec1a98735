"""Compiles a bundle's programs: the general one, and a *variant* for some dynamic sizes that are 1.

Tracing often has to assume that a size is not 1, and a product with one row wants another schedule.
So the program is traced again with that size fixed. A decoder thus has one program for its prompt,
and one for a token.
"""

import collections
from dataclasses import dataclass
from typing import Any

import torch

from ...dialects import ops, sizes
from ...dialects.machines import Cpu
from ...dialects.target import Target
from ...runtime.bundles.signature import shared_inputs
from ...runtime.plans.plan import Data
from ...runtime.plans.program import Program
from .. import compilation
from ..capture import lower_attention
from ..capture.tracer import device_of
from ..options import Options
from ..report import log
from . import conditions, manifest
from .subject import Subject, identity
from .trace import Orders, Trace, capture

_CPU_ONLY = ("_for_cpu", "_cpu_", "mkldnn", "onednn", "fbgemm", "nnpack", "aten._slow_conv")
_NO_VARIANT = "remelt: the bundle has no variant for a size of 1, at which the program %s"
_MOST_PROGRAMS = 8  # every combination of three sizes


@dataclass
class Variant:
    data: Data  # its part of the manifest
    program: Program
    device: torch.device
    tensors: dict[
        str, torch.Tensor
    ]  # its state and its constants, by the names to store them under
    fallbacks: set[str]
    wishes: list[
        tuple[frozenset[int], Data]
    ]  # the symbols that want a variant, and where a call has each

    @property
    def shared(self) -> set[str]:
        """The state that it overwrites or hands out, and that therefore cannot be frozen."""
        signature = self.data["signature"]
        found = (
            signature["inputs"][i] for i in shared_inputs(signature, self.data["plans"]["forward"])
        )
        return {value["name"] for value in found if "paths" in value}


def compile_all(
    subject: Subject, is_training: bool, orders: Orders, options: Options, target: Target
) -> list[Variant]:
    """The general one comes first, and each variant after those that lead to it."""
    compiler = _Compiler(subject, is_training, orders, options, target)
    found = [compiler.general()]
    numbers: dict[frozenset[int], int | None] = {frozenset(): 0}
    pending = collections.deque([(frozenset[int](), found[0])])
    while pending:
        ones, parent = pending.popleft()
        for symbols, place in parent.wishes:
            more = ones | symbols
            if more not in numbers and len(found) < _MOST_PROGRAMS:
                variant = compiler.variant(more, found[0], len(found))
                numbers[more] = len(found) if variant else None
                if variant:
                    found.append(variant)
                    pending.append((more, variant))
            if number := numbers.get(more):
                where = {"input": place["input"], "axis": place["axis"], "number": number}
                parent.data["signature"]["variants"].append(where)
    signatures = [each.data["signature"] for each in found]
    _mark_frozen(signatures)
    conditions.warn(signatures[0])
    return found


@dataclass
class _Compiler:
    subject: Subject
    is_training: bool
    orders: Orders
    options: Options
    target: Target

    def general(self) -> Variant:
        trace = self._trace(frozenset())
        for name in trace.detached:
            log.warning(
                "remelt: no gradient will pass from one call to the next through '%s'", name
            )
        return self._compile(trace, self._frozen(trace, set()), 0)

    def variant(self, ones: frozenset[int], general: Variant, number: int) -> Variant | None:
        """None if the program does not work so, or if it would not share the state."""
        try:
            trace = self._trace(ones)
        except Exception as error:  # the program's own, as a BatchNorm's for a single value
            first_line, *_ = *str(error).splitlines(), ""
            log.warning(_NO_VARIANT, f"fails ({first_line})")
            return None
        states = [(i, each.name, each.state) for i, each in enumerate(trace.inputs) if each.state]
        for _, name, state in states:
            known = general.tensors.get(name)
            if known is None or identity(known) != identity(state.tensor):
                log.warning(_NO_VARIANT, f"reads another tensor as '{name}'")
                return None
        if attributes := self._frozen(trace, general.shared):
            packings = {x["name"]: x.get("packing") for x in general.data["signature"]["inputs"]}
            attributes["packings"] = tuple((i, *packings[x]) for i, x, _ in states if packings[x])
        variant = self._compile(trace, attributes, number)
        if attributes and (changed := sorted(variant.shared - general.shared)):
            log.warning(
                _NO_VARIANT, f"overwrites or returns '{changed[0]}', which it else only reads"
            )
            return None
        return variant

    def _frozen(self, trace: Trace, shared: set[str]) -> dict[str, Any]:
        if self.is_training or self.target.is_gpu:
            return {}
        inputs = enumerate(trace.inputs)
        return {"frozen": tuple(i for i, x in inputs if x.state and x.name not in shared)}

    def _trace(self, ones: frozenset[int]) -> Trace:
        is_gpu = self.target.is_gpu
        trace = capture(self.subject, self.is_training, is_gpu, self.orders, ones)
        lower_attention.lower(trace.gm.graph)
        device = device_of(trace.gm)
        if device.type != "cpu" and not is_gpu:
            raise ValueError(
                f"the program uses '{device}', but the target is {self.options.target!r}"
            )
        for node in trace.gm.graph.nodes if is_gpu else ():
            if node.op == "call_function" and any(mark in str(node.target) for mark in _CPU_ONLY):
                raise NotImplementedError(
                    f"'{node.target}' runs only on a CPU, not in a GPU bundle"
                )
        return trace

    def _compile(self, trace: Trace, attributes: dict[str, Any], number: int) -> Variant:
        count = trace.count if self.is_training else None
        result = compilation.compile_graph(
            trace.gm, count, self.options, self.target, trace.orders, attributes
        )
        data = manifest.describe(trace, result, self.is_training, f".{number}." if number else ".")
        tensors = {each.name: each.state.tensor for each in trace.inputs if each.state}
        tensors |= {data["constants"][key]: x for key, x in result.imported.constants.items()}
        fallbacks = {fallback.op for fallback in result.report.fallbacks}
        wishes = [
            (numbers, symbol)
            for symbol in data["signature"]["symbols"]
            if (numbers := trace.shapes.may_be_one.get(symbol["name"])) is not None
            and (
                conditions.excludes_one(data["signature"], symbol)
                or self._gains(trace, result, symbol)
            )
        ]
        return Variant(data, result.program, result.device, tensors, fallbacks, wishes)

    def _gains(self, trace: Trace, result: compilation.Result, symbol: Data) -> bool:
        """Whether a weight would then be multiplied by just a few rows."""
        machine, forward = self.target.machine, result.fused["forward"]
        if self.is_training or not isinstance(machine, Cpu):
            return False
        size = trace.inputs[symbol["input"]].fake.shape[symbol["axis"]].node.expr
        names = [name for name, x in result.imported.symints.items() if x.node.expr == size]
        overwritten = result.program.plans["forward"]["overwritten"]
        has_cache = any(trace.inputs[i].state for i in overwritten)

        def has_few_rows(product: ops.Contract) -> bool:
            rows, inner, columns = product.extents
            fewer = sizes.substitute(rows, dict.fromkeys(names, 1))
            is_known = fewer != rows and (has_cache or isinstance(fewer, int))
            is_weight = forward.estimate(inner * columns) >= machine.smallest_streamed_weight
            return is_known and is_weight and forward.estimate(fewer) <= machine.streamed_rows

        bodies = (fusion.body for fusion in forward.all(ops.Fusion))
        return any(has_few_rows(product) for body in bodies for product in body.all(ops.Contract))


def _mark_frozen(signatures: list[Data]) -> None:
    """What one program packs or prepares from, all take from the runtime's `Frozen`."""
    names = {each["inputs"][i]["name"] for each in signatures for i in each["sources"]}
    for value in (value for each in signatures for value in each["inputs"] if "paths" in value):
        if "packing" in value or value["name"] in names:
            value["is_frozen"] = True
