"""Turns a launch plan, which is plain data, into one straight-line Python function.

A plan has `inputs`, `steps`, `outputs` and `overwritten`. Autograd is not to notice a write to the
inputs that it lists as `unversioned`. Values are numbered. A tensor is described by `id`, `dtype`,
`shape` and `strides`, and a `device` if that is not the plan's. Any other value has an `id` and
perhaps a `size`. A size that is a symbol not seen before is read from the value that it describes.

    empty    `out`, in new memory; within a run, that may be the `arena` from `offset` bytes on
    alias    `out`, in the memory of `of` from `offset` elements on
    view     `out` is the tensor `of`, made a view of `base` for autograd to see
    global   `out` is the constant `key`
    size     `out` is the integer that describes it
    launch   run `kernel` on `operands` and `sizes`, if its `limits` fit in 32 bits; on a CPU it may
             borrow `workspace` bytes for each thread
    call     `outs` are the `results` of `target` on `args` and `kwargs`; with `columns`, that is
             a matrix product to be made in blocks; with `only_for`, a collective that is left out
             if those tangents are missing
    free     forget `values`

A forward may have a `budget` of `bytes`. The step's peak is the greatest of its `peaks`, plus a
`workspace` for each thread. Each is checked as soon as its symbols are known: see `budgets`.

On a CPU, launches with no other work between them are one native call: see `runs`.

A call's result with other strides is copied. One that is missing, or has another type or shape, is
an error, unless its `mismatch` says otherwise:

    ignore   only ATen reads it
    keep     likewise, but it is saved for the backward, and so must not be None
    convert  as autograd does with a gradient: None is zeros, and the type is changed
    restart  nothing has had an effect yet, so the error is one that lets eager start again

An input that `is_checked` is treated like a result without a `mismatch`. No text of a plan reaches
the function's code but validated size expressions.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from .. import budgets, collectives, snapshots, torch_internals
from ..launchers.cpu import CpuKernels
from ..torch_internals import without_autocast
from . import blocks, calls, expressions, pages, runs
from .expressions import python, python_tuple
from .script import Script

Data = dict[str, Any]
Function = Callable[[list[Any]], list[Any]]
Constants = Mapping[str, torch.Tensor]
Branches = Mapping[str, Function]  # by name

_TOO_LARGE = (
    "a tensor is too large for the 32-bit indices of kernel '{}': "
    "compile with the option index_width=64"
)

_TRUSTED = (snapshots.take, calls.as_real, blocks.for_blocks)

is_timed = contextvars.ContextVar("plans built now note the `seconds` of each call", default=False)
missing_tangents = contextvars.ContextVar("of the running backward, as a bit mask", default=0)


class Kernels(Protocol):
    """Loaded code for one device."""

    device: torch.device
    takes_tensors: bool  # as operands of a launch, rather than their addresses

    def begin(self) -> Any:
        """Called once for each run of a plan. Each launch is given what it returns."""

    def launcher(self, step: Data) -> Callable[..., None]:
        """A function of that, each operand, and each size."""


def build(plan: Data, kernels: Kernels, constants: Constants, functions: Branches) -> Function:
    """The function takes its arguments in a list and empties it, so that it can free them.

    `functions` are the branches that it may call, which need not be there until it runs.
    """
    writer = _Writer(kernels, constants, functions)
    inputs = plan["inputs"]
    if plan["name"] == "backward":  # whoever calls a forward has looked already
        has_modes = writer.call(torch_internals.dispatch_mode_count)
        writer.line(f"if {has_modes}: {writer.call(refuse_tracing)}")
    if any(step["op"] == "call" for step in plan["steps"]):  # its types are settled already
        with writer.block(f"if {writer.call(torch_internals.is_any_autocast_enabled)}"):
            writer.line(f"with {writer.call(without_autocast)}: return run(arguments)")
    writer.line(f"[{', '.join(_name(value['id']) for value in inputs)}] = arguments")
    for value in inputs:
        writer.bind(value)
    if budget := plan.get("budget"):
        account = writer.call(budgets.Account, f"arguments, {python(budget['results'])}", budget)
        writer.line(f"account = {account}")
        writer.peaks = list(budget["peaks"])
        writer.check_budget()
    writer.line("arguments.clear()")
    for position, value in enumerate(inputs):
        if value.get("is_checked") and "dtype" in value:
            what = f"argument {position} of the {plan['name']}"
            writer.ensure_type(value, what)
            writer.ensure_layout(value, what, snapshots.ADDRESS)
    writer.line(f"context = {writer.known(kernels.begin)}()")
    if overwritten := plan["overwritten"]:
        bump = writer.known(torch.autograd.graph.increment_version)
        versioned = [number for number in overwritten if number not in plan.get("unversioned", ())]
        writer.line(f"{bump}([{', '.join(map(_name, versioned))}])")
        for number in overwritten:  # a snapshot that shares its memory must stop doing so
            writer.line(f"{_name(number)}.data_ptr()")
    with writer.draining_collectives(plan["steps"]):
        if isinstance(kernels, CpuKernels) and kernels.takes_runs:
            writer.write_with_runs(kernels, plan)
        else:
            for step in plan["steps"]:
                writer.write(step)
    outputs = f"[{', '.join(map(_name, plan['outputs']))}]"
    if budget:
        writer.line(f"account.close({outputs})")
    writer.line(f"return {outputs}")
    return writer.define("run", "arguments", "launch plan")


def refuse_tracing() -> None:
    """Kernels go past the dispatcher, so a tracer would record only their empty results."""
    if torch_internals.is_under_fake_mode():
        raise RuntimeError("Remelt's kernels need memory, which FakeTensorMode does not give")
    if torch_internals.is_under_make_fx() or torch_internals.is_jit_tracing():
        raise RuntimeError("make_fx and torch.jit.trace cannot record Remelt's kernels")


def _name(number: int) -> str:
    return f"v{number:d}"


def _geometry(value: Data) -> str:
    return f"{python_tuple(value['shape'])}, {python_tuple(value['strides'])}"


class _Writer(Script):
    """Has a `write_` method for each kind of step. The value with the `id` 3 is called `v3`."""

    def __init__(self, kernels: Kernels, constants: Constants, functions: Branches) -> None:
        super().__init__()
        self.kernels, self.constants, self.functions = kernels, constants, functions
        self.bound: set[str] = set()
        self.limits: set[str] = set()
        self.peaks: list[expressions.Expression] = []  # that are still to be checked
        self.unnamed: set[int] = set()  # the values that only a run has used, by their addresses

    def dtype(self, value: Data) -> str:
        return self.known(calls.named("dtype", value["dtype"]))

    def assign(self, value: Data, code: str) -> None:
        self.line(f"{_name(value['id'])} = {code}")

    def bind(self, value: Data) -> None:
        """Read from the value each symbol that it is the first to have."""
        name = _name(value["id"])
        reads = [(value.get("size", 0), name)]
        for field, method in (("shape", "size"), ("strides", "stride")):
            for i, size in enumerate(value.get(field, ())):
                reads.append((size, f"{name}.{method}({i})"))
        for size, read in reads:
            if expressions.is_symbol(size) and size not in self.bound:
                self.bound.add(size)
                self.line(f"{python(size)} = {read}")

    def check_budget(self) -> None:
        if known := [x for x in self.peaks if expressions.symbols(x) <= self.bound]:
            self.peaks = [x for x in self.peaks if x not in known]
            self.line(f"account.require(max({python_tuple(known)}))")

    def ensure_type(self, value: Data, what: str) -> None:
        """The tensor is to be there, with its dtype and shape. Or else its `mismatch` decides."""
        name, shape, dtype = _name(value["id"]), python_tuple(value["shape"]), self.dtype(value)
        differs = f"{name} is None or {name}.dtype is not {dtype} or {name}.shape != {shape}"
        device = torch.device(value.get("device", self.kernels.device))
        if device.type != "cpu":  # a meta function may be wrong even about this
            differs += f" or {name}.device != {self.known(device)}"
        facts = device, value.get("mismatch"), what
        repaired = self.call(calls.repair, f"{name}, {shape}, {dtype}", *facts)
        self.line(f"if {differs}: {name} = {repaired}")

    def ensure_layout(self, value: Data, what: str, address: str | None) -> None:
        """Copy it if its strides differ, or if the method `address` does not find its values."""
        name = _name(value["id"])
        differs = f"{name}.stride() != {python_tuple(value['strides'])}"
        if address:
            differs += f" or {name}.is_neg() or not {name}.{address}()"
        wanted = f"{name}, {_geometry(value)}, {self.dtype(value)}"
        self.line(f"if {differs}: {name} = {self.call(calls.conform, wanted, what)}")

    @contextlib.contextmanager
    def draining_collectives(self, steps: Sequence[Data]) -> Iterator[None]:
        """If a step raises, wait for what has started: its peers count on it, and it writes."""
        if not any(step.get("target") == collectives.WAIT for step in steps):
            yield
            return
        self.line("pending = {}")
        with self.block("try"):
            yield
        with self.block("except Exception"):
            self.line(f"{self.known(collectives.drain)}(pending.values())")
            self.line("raise")

    def write(self, step: Data) -> None:
        getattr(self, f"write_{step['op']}")(step)

    def write_with_runs(self, kernels: CpuKernels, plan: Data) -> None:
        items = list(runs.grouped(plan["steps"]))
        needed = runs.needed_after(items, plan["outputs"])
        for item in items:
            if isinstance(item, runs.Run):
                self.run(kernels, item, needed[item])
            else:
                self.write(item)

    def run(self, kernels: CpuKernels, run: runs.Run, needed: set[int]) -> None:
        for step in run.steps:
            if step["op"] in ("global", "size"):
                self.write(step)
        given: dict[str, int] = {}  # Python for each word, and its position

        def operand(number: int) -> tuple[int | None, int]:
            base, known, varying = run.place(number)
            text = f"{_name(base)}.{snapshots.ADDRESS}(){varying}"
            return given.setdefault(text, len(given)), known

        def size(number: expressions.Expression) -> tuple[int | None, int]:
            if type(number) is int:
                return None, number
            return given.setdefault(python(number), len(given)), 0

        arguments = []
        for step in run.launches:
            self.check_limits(step)
            arguments.append([*map(operand, step["operands"]), *map(size, step["sizes"])])
        runner = kernels.runner(run.launches, arguments, len(given))
        self.line(f"{self.known(runner)}({', '.join(['context', *given])})")
        self.unnamed.update(run.places)
        for step in run.steps_for(needed):
            self.unnamed.remove(step["out"]["id"])
            if step["op"] == "alias":
                self.write_alias(step)
            else:
                self.in_arena(step)
        for step in run.steps:
            if step["op"] == "free":
                self.write(step)

    def in_arena(self, step: Data) -> None:
        out = step["out"]
        memory = f"{_name(step['arena'])}[{python(step['offset'])}:].view({self.dtype(out)})"
        self.assign(out, self.call(torch_internals.reinterpret, f"{memory}, {_geometry(out)}, 0"))

    def write_empty(self, step: Data) -> None:
        out, device = step["out"], self.kernels.device
        if device.type == "cpu":
            allocate, settings = torch_internals.empty_strided_cpu, self.dtype(out)
        else:
            allocate = torch.empty_strided
            settings = f"dtype={self.dtype(out)}, device={self.known(device)}"
        self.assign(out, self.call(allocate, f"{_geometry(out)}, {settings}"))
        sizes = [calls.named("dtype", out["dtype"]).itemsize, *out["shape"]]
        is_small = all(type(n) is int for n in sizes) and math.prod(sizes) < pages.WORTHWHILE
        if device.type == "cpu" and not is_small:
            advise = self.call(pages.prefer_large, _name(out["id"]))
            self.line(f"if {' * '.join(map(python, sizes))} >= {pages.WORTHWHILE}: {advise}")

    def write_alias(self, step: Data) -> None:
        arguments = f"{_name(step['of'])}, {_geometry(step['out'])}, {python(step['offset'])}"
        self.assign(step["out"], self.call(torch_internals.reinterpret, arguments))

    def write_view(self, step: Data) -> None:
        out, offset = step["out"], f"{_name(step['of'])}.storage_offset()"
        self.assign(out, f"{_name(step['base'])}.as_strided({_geometry(out)}, {offset})")

    def write_global(self, step: Data) -> None:
        self.assign(step["out"], self.known(self.constants[step["key"]]))

    def write_size(self, step: Data) -> None:
        self.assign(step["out"], python(step["out"]["size"]))

    def write_free(self, step: Data) -> None:
        if values := [number for number in step["values"] if number not in self.unnamed]:
            self.line(f"del {', '.join(map(_name, values))}")

    def check_limits(self, step: Data) -> None:
        for limit in step.get("limits", ()):
            if limit not in self.limits:
                self.limits.add(limit)
                test = f"{python(limit)} >= {2**31}"
                self.refuse(test, RuntimeError, _TOO_LARGE, self.known(step["kernel"]))

    def write_launch(self, step: Data) -> None:
        self.check_limits(step)
        suffix = "" if self.kernels.takes_tensors else f".{snapshots.ADDRESS}()"
        operands = [_name(number) + suffix for number in step["operands"]]
        arguments = ", ".join(["context", *operands, *map(python, step["sizes"])])
        self.line(f"{self.known(self.kernels.launcher(step))}({arguments})")

    def write_call(self, step: Data) -> None:
        target, operands = step["target"], [_name(number) for number in step["operands"]]
        outs = [_name(out["id"]) for out in step["outs"]]
        count = len(outs) - len(step["writes"])
        for position, out in zip(step["writes"], step["outs"][count:], strict=True):
            strides = python_tuple(out["strides"])
            self.assign(out, self.call(snapshots.copy, f"{operands[position]}, {strides}"))
            operands[position] = _name(out["id"])
        is_product = step["is_library"] and target.split(".")[1] in calls.PRODUCTS
        if step["is_library"] and not is_product and self.kernels.device.type != "cpu":
            operands = [self.call(calls.aligned, operand) for operand in operands]
        arguments = [self.argument(data, operands) for data in step["args"]]
        if step["kwargs"]:
            given = step["kwargs"].items()
            pairs = (f"{self.known(k)}: {self.argument(v, operands)}" for k, v in given)
            arguments.append(f"**{{{', '.join(pairs)}}}")
        function = calls.resolve(target)
        if target == collectives.WAIT:
            self.line(f"del pending[{step['operands'][0]:d}]")
        if "columns" in step:
            function = functools.partial(calls.multiply_by_columns, step["columns"])
        called = calls.timed(function, step) if is_timed.get() else function
        text = f"{self.known(called)}({', '.join(arguments)})"
        if "only_for" in step:
            results = self.known(sum(1 << position for position in step["only_for"]))
            text = f"{text} if {results} & ~{self.known(missing_tangents)}.get() else None"
        if (is_product and step["results"] == [0]) or function is snapshots.take:  # one tensor
            self.line(f"{outs[0]} = {text}")
        else:
            self.line(f"results = {self.known(calls.leaves)}({text})")
            for name, position in zip(outs[:count], step["results"], strict=True):
                self.line(f"{name} = results[{position:d}]")
            self.line("del results")
        if function in collectives.STARTS:
            self.line(f"pending[{step['outs'][0]['id']:d}] = {outs[0]}")
        for out in step["outs"]:
            self.bind(out)
        self.check_budget()
        is_trusted = is_product or function in _TRUSTED
        for out in step["outs"]:
            self.ensure_result(out, f"a result of '{target}'", is_trusted)

    def ensure_result(self, out: Data, what: str, is_trusted: bool) -> None:
        """Of a trusted call, only the strides can differ from what tracing saw."""
        name, policy = _name(out["id"]), out.get("mismatch")
        if policy == "keep":
            self.line(f"if {name} is None: {name} = {self.known(torch.empty)}(0)")
        if policy in ("ignore", "keep") or "dtype" not in out:
            return
        if is_trusted:
            self.ensure_layout(out, what, None)
        else:
            self.ensure_type(out, what)
            # A later kernel may write into it, and this method ends any copy-on-write.
            self.ensure_layout(out, what, "data_ptr")

    def argument(self, data: Any, operands: Sequence[str]) -> str:
        if isinstance(data, list):
            return f"[{', '.join(self.argument(item, operands) for item in data)}]"
        if not isinstance(data, dict):
            return self.known(data)
        ((tag, value),) = data.items()
        if tag == "operand":
            return operands[value]
        if tag == "size":
            return python(value)
        if tag == "function":
            return f"{self.known(self.functions)}[{self.known(value)}]"
        if tag == "device":
            return self.known(self.kernels.device if value == "target" else torch.device(value))
        return self.known(calls.named(tag, value))
