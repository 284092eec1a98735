"""Lets a CPU build of torch compile for fake CUDA tensors, and follows the plans on them.

Autograd asks a device's *guard* for streams, and its *hooks* whether it exists. `install` gives
CUDA both, as tables of functions that LLVM compiles here. That cannot be undone, so it is for a
process of its own.
"""

import contextlib
import ctypes
import re
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from remelt.frontend import backend, loading
from remelt.frontend.capture import flex
from remelt.frontend.options import Options
from remelt.frontend.report import Report
from remelt.runtime.plans import calls
from remelt.runtime.plans.program import Program

_CUDA, _META = 1, 14  # among c10's types of device
_ROOT = Path(torch.__file__).parent

# A device is a type and an index, in 16 bits. A stream is a device and a number.
_FUNCTIONS = """
define i64 @one() { ret i64 1 }
define i64 @two() { ret i64 2 }
define {i64, i64} @stream(ptr %this, i64 %device) {
  %stream = insertvalue {i64, i64} zeroinitializer, i64 %device, 0
  ret {i64, i64} %stream
}
"""
_GUARD = {
    **dict.fromkeys(
        ["type", "exchangeDevice", "getDevice", "record", "block", "queryEvent"], "one"
    ),
    **dict.fromkeys(["getStream", "getDefaultStream", "getNewStream", "exchangeStream"], "stream"),
    "deviceCount": "two",
}
_HOOKS = {"isBuilt": "one", "hasPrimaryContext": "one"}
_kept = []


def _slots(header):
    """The virtual functions in the order of their table, where a destructor takes two places."""
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", (_ROOT / "include" / header).read_text())
    names = re.findall(r"virtual\s[^(]*?([~\w]+)\(", text)
    return [name for name in names for _ in range(2 if name[0] == "~" else 1)]


def _table_like(instance, header, replacements, engine):
    """The address that an object of a subclass would start with."""
    original = ctypes.c_uint64.from_address(instance).value
    table = (ctypes.c_uint64 * 96)(*(ctypes.c_uint64 * 96).from_address(original - 16))
    for slot, name in enumerate(_slots(header), 2):
        if name in replacements:
            table[slot] = engine.get_function_address(replacements[name])
    _kept.append(table)
    return ctypes.addressof(table) + 16


def install():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_FUNCTIONS), machine)
    engine.finalize_object()
    c10, aten = (ctypes.CDLL(str(_ROOT / "lib" / x)) for x in ("libc10.so", "libtorch_cpu.so"))

    registry = (ctypes.c_uint64 * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    header = "c10/core/impl/DeviceGuardImplInterface.h"
    guard = ctypes.c_uint64(_table_like(registry[_META], header, _GUARD, engine))
    registry[_CUDA] = ctypes.addressof(guard)

    find_hooks = aten._ZN2at6detail12getCUDAHooksEv
    find_hooks.restype = ctypes.c_uint64
    table = _table_like(find_hooks(), "ATen/detail/AcceleratorHooksInterface.h", _HOOKS, engine)
    ctypes.c_uint64.from_address(find_hooks()).value = table
    _kept.extend([engine, guard])

    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def fake():
    return FakeTensorMode(allow_non_fake_inputs=True)


class _Finished(BaseException):
    """Dynamo lets it pass."""


@dataclass
class Outcome:
    report: Report = field(default_factory=Report)
    results: list = field(default_factory=list)  # of each graph that has been compiled

    def steps(self, name="forward", graph=0):
        """The kinds of its kernels, and the targets of its calls."""
        steps = self.results[graph].program.plans[name]["steps"]
        working = (x for x in steps if x["op"] in ("call", "launch"))
        return [x.get("target") or x["kernel"].partition("_")[0] for x in working]


def compile_(fn, *args, wrap=lambda backend: backend, **options):
    """Compiles the one graph of `fn`, whose arguments are fake, and checks its plans."""
    outcome, real_load = Outcome(), loading.load

    def load(captured, result, *rest):
        outcome.results.append(result)
        follow(result, [node.meta.get("val") for node in captured.inputs])
        return real_load(captured, result, *rest)

    def without_code(program, *_):
        return {name: lambda arguments: None for name in program.plans}

    def compile_graph(gm, inputs):
        return backend.compile_dynamo_graph(gm, inputs, Options.parse(options), outcome.report)

    @flex.trains_on_cpu
    def compile_and_stop(gm, inputs):
        wrap(compile_graph)(gm, inputs)
        raise _Finished

    torch.compiler.reset()
    with (
        mock.patch.object(loading, "load", load),
        mock.patch.object(Program, "load", without_code),
        mock.patch.object(backend, "FakeTensor", _Finished),  # so that it takes them for real
        contextlib.suppress(_Finished),
    ):
        torch.compile(fn, backend=compile_and_stop, fullgraph=True, dynamic=False)(*args)
    return outcome


def follow(result, examples):
    """Asserts that each kernel is given memory of its device, and each call what it takes."""
    plans, count = result.program.plans, len(result.program.plans["forward"]["inputs"])
    places = [getattr(x, "device", None) for x in examples]
    with fake():
        given = _follow(plans["forward"], places[:count], result)
        if "backward" in plans:
            saved = len(plans["backward"]["inputs"]) - len(places[count:])
            saved = sorted(given[len(given) - saved :], key=lambda place: place is not None)
            _follow(plans["backward"], saved + places[count:], result)


def _follow(plan, places, result):
    device, values = result.device, {}

    def define(data, place):
        values[data["id"]] = data.get("size", 1.0)
        if "dtype" in data:
            assert place == torch.device(data.get("device", device)), (data, place)
            dtype = getattr(torch, data["dtype"])
            tensor = torch.empty_strided(data["shape"], data["strides"], dtype=dtype, device=place)
            values[data["id"]] = tensor

    for data, place in zip(plan["inputs"], places, strict=True):
        define(data, place)
    for step in plan["steps"]:
        operands = [values[number] for number in step.get("operands", ())]
        if step["op"] == "launch":
            assert {x.device for x in operands} == {device}, step["kernel"]
        elif step["op"] == "call":
            for data, place in zip(step["outs"], _call(step, operands, device), strict=True):
                define(data, place)
        elif step["op"] in ("alias", "view"):
            define(step["out"], values[step["of"]].device)
        elif step["op"] == "global":
            define(step["out"], result.imported.constants[step["key"]].device)
        elif step["op"] != "free":
            define(step["out"], device)
    return [getattr(values[number], "device", None) for number in plan["outputs"]]


def _call(step, operands, device):
    """The devices of its results."""

    def argument(data):
        if isinstance(data, list):
            return list(map(argument, data))
        if not isinstance(data, dict):
            return data
        ((tag, value),) = data.items()
        if tag == "device":
            return device if value == "target" else torch.device(value)
        return (
            operands[value]
            if tag == "operand"
            else int(value)
            if tag == "size"
            else calls.named(tag, value)
        )

    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    is_ours = step["target"] in ("remelt.scalar", "remelt.reserve_philox")
    if step["is_library"] and "scaled_dot_product" not in step["target"]:
        assert len({x.device for x in tensors}) == 1, step["target"]
    if is_ours or not step["target"].startswith("aten.") or len(tensors) < len(operands):
        return [tensors[0].device if tensors and not is_ours else device] * len(step["outs"])
    kwargs = {name: argument(data) for name, data in step["kwargs"].items()}
    found = pytree.tree_leaves(calls.resolve(step["target"])(*argument(step["args"]), **kwargs))
    found = [found[i] for i in step["results"]] + [operands[i] for i in step["writes"]]
    return [getattr(x, "device", None) for x in found]
