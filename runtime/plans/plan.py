"""Turns a launch plan, which is plain data, into one straight-line Python function.

A plan has `inputs`, `steps`, `outputs` and `overwritten`. Autograd is not to notice a write to the
inputs that it lists as `unversioned`. Values are numbered. A tensor is described by `id`, `dtype`,
`shape` and `strides`, and any other value by `id` and perhaps `size`. A size that is a symbol not
seen before is read from the value that it describes.

    empty    `out`, in new memory
    alias    `out`, in the memory of `of` from `offset` elements on
    view     `out` is the tensor `of`, made a view of `base` for autograd to see
    global   `out` is the constant `key`
    size     `out` is the integer that describes it
    launch   run `kernel` on `operands` and `sizes`, once its `limits` are checked
    call     `outs` are the `results` of `target` on `args` and `kwargs`; with `columns`, that is
             a matrix product to be made in blocks; with `only_for`, a collective that is left out
             if those tangents are missing
    free     forget `values`

A call's result with other strides is copied. One that is missing, or has another type or shape, is
an error, unless its `mismatch` says otherwise:

    ignore   only ATen reads it
    keep     likewise, but it is saved for the backward, and so must not be None
    convert  as autograd does with a gradient: None is zeros, and the type is changed
    restart  nothing has had an effect yet, so the error is one that lets eager start again

No text of a plan reaches the source but checked size expressions.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import torch

from .. import collectives, snapshots
from . import calls, expressions, pages
from .expressions import source, tuple_source
from .script import Script

Data = dict[str, Any]
Function = Callable[[list[Any]], list[Any]]

missing_tangents = contextvars.ContextVar("of the running backward, as a bit mask", default=0)

_fast: Any = torch._C._dynamo.guards  # C functions, which do not import Dynamo


class Kernels(Protocol):
    """Loaded code for one device."""

    device: torch.device
    takes_tensors: bool  # as operands of a launch, rather than their addresses

    def begin(self) -> Any:
        """Called once for each run of a plan. Each launch is given what it returns."""

    def launcher(self, step: Data) -> Callable[..., None]:
        """A function of that, each operand, and each size."""


def build(
    plan: Data,
    kernels: Kernels,
    constants: Mapping[str, torch.Tensor],
    functions: Mapping[str, Function] = MappingProxyType({}),
) -> Function:
    """The function takes its arguments in a list and empties it, so that it can free them.

    `functions` are the branches that it may call, which need not be there until it runs.
    """
    writer = _Writer(kernels, constants, functions)
    inputs = plan["inputs"]
    if plan["name"] == "backward":  # whoever calls a forward has looked already
        modes = writer.known(torch._C._len_torch_dispatch_stack)
        writer.line(f"if {modes}(): {writer.known(_refuse_fake_tensors)}()")
    if any(step["op"] == "call" for step in plan["steps"]):  # its types are settled already
        writer.line(f"if {writer.known(torch._C._is_any_autocast_enabled)}():")
        writer.line(f"    with {writer.known(torch._C._DisableAutocast)}(): return run(arguments)")
    writer.line(f"[{', '.join(_name(value['id']) for value in inputs)}] = arguments")
    writer.line("arguments.clear()")
    for value in inputs:
        writer.bind(value)
    for position, value in enumerate(inputs):
        if value.get("is_checked"):
            writer.check(value, f"argument {position} of the {plan['name']}", snapshots.ADDRESS)
    writer.line(f"context = {writer.known(kernels.begin)}()")
    if overwritten := plan["overwritten"]:
        bump = writer.known(torch.autograd.graph.increment_version)
        versioned = [number for number in overwritten if number not in plan.get("unversioned", ())]
        writer.line(f"{bump}([{', '.join(map(_name, versioned))}])")
        for number in overwritten:  # a snapshot that shares its memory must stop doing so
            writer.line(f"{_name(number)}.data_ptr()")
    with writer.settling_collectives(plan["steps"]):
        for step in plan["steps"]:
            _STEPS[step["op"]](writer, step)
    writer.line(f"return [{', '.join(map(_name, plan['outputs']))}]")
    return writer.define("run", "arguments", "launch plan")


def _name(number: int) -> str:
    return f"v{number:d}"


def _geometry(value: Data) -> str:
    return f"{tuple_source(value['shape'])}, {tuple_source(value['strides'])}"


def _refuse_fake_tensors() -> None:
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        raise RuntimeError("a compiled backward needs memory, which FakeTensorMode does not give")


def _too_large(kernel: str) -> None:
    raise RuntimeError(
        f"a tensor is too large for the 32-bit indices of kernel '{kernel}': "
        "compile with the option index_width=64"
    )


class _Writer(Script):
    def __init__(
        self,
        kernels: Kernels,
        constants: Mapping[str, torch.Tensor],
        functions: Mapping[str, Function],
    ) -> None:
        super().__init__()
        self.kernels, self.constants, self.functions = kernels, constants, functions
        self.bound: set[str] = set()
        self.limits: set[str] = set()

    def dtype(self, value: Data) -> str:
        return self.known(calls.named("dtype", value["dtype"]))

    def bind(self, value: Data) -> None:
        name = _name(value["id"])
        reads = [(value.get("size", 0), name)]
        for field, method in (("shape", "size"), ("strides", "stride")):
            reads += (
                (size, f"{name}.{method}({i})") for i, size in enumerate(value.get(field, ()))
            )
        for size, read in reads:
            if expressions.is_symbol(size) and size not in self.bound:
                self.bound.add(size)
                self.line(f"{source(size)} = {read}")

    def check(self, value: Data, what: str, address: str | None) -> None:
        """The method `address` finds its memory. Without one, only strides are in doubt."""
        if "dtype" not in value:
            return
        name, conform = _name(value["id"]), self.known(calls.conform)
        wanted = f"{_geometry(value)}, {self.dtype(value)}, {self.known(what)}"
        fix = f"{name} = {conform}({name}, {wanted})"
        doubts = [f"{name}.stride() != {tuple_source(value['strides'])}"]
        if address:
            doubts += [f"{name}.shape != {tuple_source(value['shape'])}", f"{name}.is_neg()"]
            doubts += [f"{name}.dtype is not {self.dtype(value)}", f"not {name}.{address}()"]
        self.line(f"if {' or '.join(doubts)}: {fix}")

    @contextlib.contextmanager
    def settling_collectives(self, steps: Sequence[Data]) -> Iterator[None]:
        """If a step raises, wait for what has started: its peers count on it, and it writes."""
        if not any(step.get("target") == collectives.WAIT for step in steps):
            yield
            return
        self.line("pending = {}")
        with self.block("try"):
            yield
        with self.block("except Exception"):
            self.line(f"{self.known(collectives.settle)}(pending.values())")
            self.line("raise")

    def empty(self, step: Data) -> None:
        out, device = step["out"], self.kernels.device
        allocate, where = _fast._empty_strided_cpu, ""
        if device.type != "cpu":
            allocate, where = torch.empty_strided, f", device={self.known(device)}"
        dtype = f"{'dtype=' * bool(where)}{self.dtype(out)}"
        self.line(f"{_name(out['id'])} = {self.known(allocate)}({_geometry(out)}, {dtype}{where})")
        sizes = [calls.named("dtype", out["dtype"]).itemsize, *out["shape"]]
        is_small = all(type(n) is int for n in sizes) and math.prod(sizes) < pages.WORTHWHILE
        if device.type == "cpu" and not is_small:
            advise = f"{self.known(pages.prefer_large)}({_name(out['id'])})"
            self.line(f"if {' * '.join(map(source, sizes))} >= {pages.WORTHWHILE}: {advise}")

    def alias(self, step: Data) -> None:
        out, reinterpret = step["out"], self.known(_fast._reinterpret_tensor)
        arguments = f"{_name(step['of'])}, {_geometry(out)}, {source(step['offset'])}"
        self.line(f"{_name(out['id'])} = {reinterpret}({arguments})")

    def view(self, step: Data) -> None:
        out, offset = step["out"], f"{_name(step['of'])}.storage_offset()"
        self.line(
            f"{_name(out['id'])} = {_name(step['base'])}.as_strided({_geometry(out)}, {offset})"
        )

    def global_(self, step: Data) -> None:
        self.line(f"{_name(step['out']['id'])} = {self.known(self.constants[step['key']])}")

    def size(self, step: Data) -> None:
        self.line(f"{_name(step['out']['id'])} = {source(step['out']['size'])}")

    def free(self, step: Data) -> None:
        self.line(f"del {', '.join(map(_name, step['values']))}")

    def launch(self, step: Data) -> None:
        for limit in step.get("limits", ()):
            if limit not in self.limits:
                self.limits.add(limit)
                complaint = f"{self.known(_too_large)}({self.known(step['kernel'])})"
                self.line(f"if {source(limit)} >= {2**31}: {complaint}")
        suffix = "" if self.kernels.takes_tensors else f".{snapshots.ADDRESS}()"
        operands = [_name(number) + suffix for number in step["operands"]]
        arguments = ", ".join(["context", *operands, *map(source, step["sizes"])])
        self.line(f"{self.known(self.kernels.launcher(step))}({arguments})")

    def call(self, step: Data) -> None:
        target, operands = step["target"], [_name(number) for number in step["operands"]]
        outs = [_name(out["id"]) for out in step["outs"]]
        count = len(outs) - len(step["writes"])
        for position, out in zip(step["writes"], step["outs"][count:], strict=True):
            strides = tuple_source(out["strides"])
            copy = f"{self.known(snapshots.copy)}({operands[position]}, {strides})"
            operands[position] = _name(out["id"])
            self.line(f"{operands[position]} = {copy}")
        arguments = [self.argument(data, operands) for data in step["args"]]
        if step["kwargs"]:
            pairs = (
                f"{self.known(k)}: {self.argument(v, operands)}" for k, v in step["kwargs"].items()
            )
            arguments.append(f"**{{{', '.join(pairs)}}}")
        function = calls.resolve(target)
        if target == collectives.WAIT:
            self.line(f"del pending[{step['operands'][0]:d}]")
        if "columns" in step:
            function = functools.partial(calls.multiply_by_columns, step["columns"])
        text = f"{self.known(function)}({', '.join(arguments)})"
        if "only_for" in step:
            results = self.known(sum(1 << position for position in step["only_for"]))
            text = f"{text} if {results} & ~{self.known(missing_tangents)}.get() else None"
        if (
            step["is_library"]
            and step["results"] == [0]
            and target.endswith(("mm.default", "mm.out"))
        ) or function is snapshots.take:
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
        # A later kernel may write into a result, which therefore must not be copy-on-write.
        is_trusted = step["is_library"] or function is snapshots.take
        for out in step["outs"]:
            what = f"a result of '{target}'"
            if not self.settles_mismatch(out, what, is_trusted):
                self.check(out, what, None if is_trusted else "data_ptr")

    def settles_mismatch(self, out: Data, what: str, is_trusted: bool) -> bool:
        """Look after a result's presence, type and shape. True if its strides do not matter."""
        name, policy = _name(out["id"]), out.get("mismatch")
        if policy == "keep":
            self.line(f"if {name} is None: {name} = {self.known(torch.empty)}(0)")
        if policy in ("ignore", "keep"):
            return True
        if "dtype" in out and not is_trusted:
            shape, dtype = tuple_source(out["shape"]), self.dtype(out)
            doubt = f"{name} is None or {name}.dtype is not {dtype} or {name}.shape != {shape}"
            facts = ", ".join(map(self.known, (self.kernels.device, policy, what)))
            mended = f"{self.known(calls.mend)}({name}, {shape}, {dtype}, {facts})"
            self.line(f"if {doubt}: {name} = {mended}")
        return False

    def argument(self, data: Any, operands: Sequence[str]) -> str:
        if isinstance(data, list):
            return f"[{', '.join(self.argument(item, operands) for item in data)}]"
        if not isinstance(data, dict):
            return self.known(data)
        ((tag, value),) = data.items()
        if tag == "operand":
            return operands[value]
        if tag == "size":
            return source(value)
        if tag == "function":
            return f"{self.known(self.functions)}[{self.known(value)}]"
        if tag == "device":
            return self.known(self.kernels.device if value == "target" else torch.device(value))
        if tag in ("float", "complex"):  # spelled as text, since JSON has no infinities
            return self.known(float(value) if tag == "float" else complex(value))
        return self.known(calls.named(tag, value))


_STEPS: dict[str, Callable[[_Writer, Data], None]] = {
    "empty": _Writer.empty,
    "alias": _Writer.alias,
    "view": _Writer.view,
    "global": _Writer.global_,
    "size": _Writer.size,
    "free": _Writer.free,
    "launch": _Writer.launch,
    "call": _Writer.call,
}
