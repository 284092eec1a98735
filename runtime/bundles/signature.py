"""Turns a bundle's signature into one straight-line function that validates a call and makes it.

    inputs      the forward plan's: the arguments' leaves, nameless sizes, and the state
    arguments   for each, its `name` and its `tree` (see `structure`)
    symbols     the dynamic sizes: `scale * name + offset` is the `field` and `axis` of an `input`
    conditions  comparisons of sizes that tracing relied on
    modes       the values of `training` that the program read from its modules, if that is known
    variants    each runs instead if the `axis` of an `input` has the size 1
    sources     the inputs that the plan `prepare` takes
    derived     the packing, or None, of each of its results; the forward takes them last
    reads_strides   whether other strides of an argument could change what the program does
    result      a tree, whose leaves are the forward's results or (`input`) its arguments

State that `is_frozen`, and perhaps has a `packing`, comes from `frozen`, which looks after it.
The function tests the usual case itself, and leaves any other to `validation`. As in a plan, no
text reaches its code but validated size expressions.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import overlap, snapshots, torch_internals
from ..plans import calls
from ..plans.expressions import python, python_tuple
from ..plans.plan import Data, Function, refuse_tracing
from ..plans.script import Script
from . import structure, validation

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_AN_INT = "'{}' is a {.__name__}, but the bundle takes an int"
_OTHER_SIZE = "{} is {}, but the bundle takes {}"
_NO_GRADIENT = (
    "'{}' requires a gradient, but did not when the bundle was exported: detach it, or export again"
)


def build(
    signature: Data,
    number: int,
    plan: Data,
    run: Function,
    variants: Mapping[int, Callable[..., Any]],
    device: torch.device,
) -> Callable[..., Any]:
    """A `forward` method for a module whose `_tables` hold its state, one for each path.

    This is variant `number`, and `plan` is its forward's.
    """
    writer, written = _Writer(signature, device), set(plan["overwritten"])
    # Dynamo must not trace through the addresses that kernels are given.
    is_traced = writer.known(torch.compiler.is_dynamo_compiling)
    hide = writer.known(torch.compiler.disable)
    writer.line(f"if {is_traced}(): return {hide}(forward)(self, *args, **kwargs)")
    has_modes = writer.call(torch_internals.dispatch_mode_count)
    is_jit = writer.call(torch_internals.is_jit_tracing)
    writer.line(f"if {has_modes} or {is_jit}: {writer.call(refuse_tracing)}")
    writer.arguments()
    writer.variants(variants)
    writer.state(number, written)
    writer.sizes()
    writer.tensors(shared_inputs(signature, plan))
    writer.tangents()
    writer.writes(written)
    inputs = ", ".join(f"x{i}" for i in range(len(signature["inputs"]) + len(signature["derived"])))
    writer.line(f"results = {writer.known(run)}([{inputs}])")
    writer.line(f"return {writer.result(signature['result'])}")
    return writer.define("forward", "self, /, *args, **kwargs", "signature")


def shared_inputs(signature: Data, plan: Data) -> set[int]:
    """Those that the forward overwrites, or whose memory a result may share."""
    found = set(plan["outputs"][: signature.get("backward", {}).get("results")])
    for step in reversed(plan["steps"]):
        if "of" in step and step["out"]["id"] in found:
            found.add(step["of"])
    return {*plan["overwritten"], *(i for i in found if i < len(signature["inputs"]))}


def condition_text(condition: Data, spell: Callable[[Any], str] = str) -> str:
    op, operands = condition["op"], condition["operands"]
    if op in COMPARISONS:
        left, right = operands
        return f"{spell(left)} {op} {spell(right)}"
    joiner = {"and": " and ", "or": " or "}[op]
    return joiner.join(f"({condition_text(operand, spell)})" for operand in operands)


def symbol_place(symbol: Data, name: str) -> str:
    """Python for the number that the symbol is solved from, if its input is called `name`."""
    forms = {"shape": "{}.shape[{:d}]", "strides": "{}.stride({:d})", "size": "{}"}
    return forms[symbol["field"]].format(name, symbol["axis"])


def symbol_range(symbol: Data) -> str:
    """The numbers that may stand in that place."""
    scale, offset, high = symbol["scale"], symbol["offset"], symbol["max"]
    steps = "" if scale == 1 else f", in steps of {scale}"
    if symbol["min"] is None:
        return "any integer" if high is None else f"{scale * high + offset} or less{steps}"
    end = "or more" if high is None else f"to {scale * high + offset}"
    return f"{scale * symbol['min'] + offset} {end}{steps}"


class _Writer(Script):
    def __init__(self, signature: Data, device: torch.device) -> None:
        super().__init__()
        self.signature, self.device = signature, device
        self.inputs: list[Data] = signature["inputs"]
        self.validated = {i: x for i, x in enumerate(self.inputs) if not x.get("is_frozen")}
        self.originals: set[int] = set()  # those that may be copies; `given3` is that of `x3`

    def arguments(self) -> None:
        arguments = self.signature["arguments"]
        bind = self.call(structure.bind, "args, kwargs", [each["name"] for each in arguments])
        self.line(f"if kwargs or len(args) != {len(arguments)}: args = {bind}")
        self.unpack("args", [(each["tree"], each["name"]) for each in arguments])

    def variants(self, forwards: Mapping[int, Callable[..., Any]]) -> None:
        for variant in self.signature["variants"]:
            x, axis = f"x{variant['input']:d}", f"{variant['axis']:d}"
            is_plain = f"type({x}) in {self.known(_PLAIN)} and not {x}.is_nested"
            is_one = f"{is_plain} and {x}.dim() > {axis} and {x}.size({axis}) == 1"
            self.line(f"if {is_one}: return {self.known(forwards[variant['number']])}(self, *args)")

    def state(self, number: int, written: set[int]) -> None:
        frozen = [i for i, value in enumerate(self.inputs) if value.get("is_frozen")]
        frozen += range(len(self.inputs), len(self.inputs) + len(self.signature["derived"]))
        if frozen:
            self.line(f"[{', '.join(f'x{i}' for i in frozen)}] = self._frozen.inputs({number:d})")
        paths = [(i, path) for i, x in self.validated.items() for path in x.get("paths", ())]
        if paths:
            self.line("tables = self._tables")
        for i, path in paths:
            table, name = f"tables[{self.known(path)}]", path.rpartition(".")[2]
            read = self.call(dict.__getitem__, table, name)
            first = self.inputs[i]["paths"][0]
            if path == first:
                self.line(f"x{i} = {read}")
            else:
                changes = i in written, bool(self.inputs[i]["requires_grad"])
                call = self.call(validation.require_tied, f"x{i}, {read}", first, path, *changes)
                self.line(f"if {read} is not x{i}: {call}")

    def unpack(self, code: str, children: list[tuple[Data, str]]) -> None:
        variables = [
            f"x{tree['index']:d}" if tree["kind"] == "leaf" else f"t{len(self.lines)}_{i}"
            for i, (tree, _) in enumerate(children)
        ]
        self.line(f"[{', '.join(variables)}] = {code}")
        for variable, (tree, name) in zip(variables, children, strict=True):
            if tree["kind"] == "constant":
                constant = structure.decode_constant(tree["value"])
                call = self.call(structure.require_constant, variable, constant, name)
                self.line(f"if {variable} is not {self.known(constant)}: {call}")
            elif tree["kind"] != "leaf":
                keys = structure.keys(tree)
                names = (structure.child_name(tree, name, key) for key in keys)
                items = self.call(structure.items, variable, tree["kind"], keys, name)
                self.unpack(items, list(zip(tree["items"], names, strict=True)))

    def sizes(self) -> None:
        """Solve for the symbols, so that what is asked of each tensor is then known."""
        symbols = self.signature["symbols"]
        holders = {symbol["input"] for symbol in symbols}
        for i, value in enumerate(self.inputs):
            if "dtype" not in value and value["name"]:
                fields = self.known(value["name"]), f"type(x{i})"
                self.refuse(f"type(x{i}) is not int", TypeError, _NOT_AN_INT, *fields)
            elif i in holders:
                rank = len(value["shape"])
                differs = f"type(x{i}) is not {self.known(torch.Tensor)} or x{i}.dim() != {rank}"
                call = self.call(validation.require_rank, f"x{i}", rank, value["name"])
                self.line(f"if {differs} or x{i}.is_nested: {call}")
        places = {}
        for symbol in symbols:
            name, scale, offset = python(symbol["name"]), symbol["scale"], symbol["offset"]
            read = symbol_place(symbol, f"x{symbol['input']:d}")
            place = symbol_place(symbol, self.inputs[symbol["input"]]["name"])
            places[symbol["name"]] = place
            tests = []
            if symbol["min"] is not None:
                tests.append(f"{name} < {symbol['min']:d}")
            if symbol["max"] is not None:
                tests.append(f"{name} > {symbol['max']:d}")
            if (scale, offset) == (1, 0):
                self.line(f"{name} = {read}")
            else:
                self.line(f"{name}, rest = divmod({read} - {offset:d}, {scale:d})")
                tests.append("rest")
            if tests:
                wanted = self.known(place), read, self.known(symbol_range(symbol))
                self.refuse(" or ".join(tests), ValueError, _OTHER_SIZE, *wanted)
        for condition in self.signature["conditions"]:
            text = condition_text(condition)
            used = [name for name in places if name in re.findall(r"\w+", text)]
            text += "".join(f" ({name} from {places[name]})" for name in used)
            values = ", ".join(f"{name} is {{}}" for name in used)
            message = f"the bundle holds only where {{}}, but {values}"
            test = f"not ({condition_text(condition, python)})"
            self.refuse(test, ValueError, message, self.known(text), *map(python, used))

    def tensors(self, shared: set[int]) -> None:
        """Whether eager would write to a `shared` one, or view it, may depend on its strides."""
        for i, value in self.validated.items():
            if "dtype" in value:
                if not (i in shared or "paths" in value or self.signature["reads_strides"]):
                    self.originals.add(i)
                    self.line(f"given{i} = x{i}")
                self.tensor(f"x{i}", value, may_copy=i in self.originals)
            elif not value["name"]:
                self.line(f"x{i} = {python(value['size'])}")
            else:
                name, size = self.known(value["name"]), python(value["size"])
                self.refuse(f"x{i} != {size}", ValueError, _OTHER_SIZE, name, f"x{i}", size)

    def tensor(self, x: str, value: Data, may_copy: bool) -> None:
        shape, strides = python_tuple(value["shape"]), python_tuple(value["strides"])
        dtype = calls.named("dtype", value["dtype"])
        device = torch.device("cpu") if value["is_on_host"] else self.device
        tests = [
            f"type({x}) not in {self.known(_PLAIN)}",
            f"{x}.dtype is not {self.known(dtype)}",
            f"not {x}.is_cpu" if device.type == "cpu" else f"{x}.device != {self.known(device)}",
            f"not {x}.{snapshots.ADDRESS}()",
            f"{x}.shape != {shape}",
            f"{x}.stride() != {strides}",
            f"{x}.is_neg()",
        ]
        if dtype.is_complex:
            tests.append(f"{x}.is_conj()")
        facts = dtype, device, value["name"]
        validate = validation.conformed if may_copy else validation.require_tensor
        call = self.call(validate, f"{x}, {shape}, {strides}", *facts)
        self.line(f"try: is_amiss = {' or '.join(tests)}")
        self.line("except RuntimeError: is_amiss = True")  # it has no strides or no storage
        self.line(f"if is_amiss: {x} = {call}" if may_copy else f"if is_amiss: {call}")
        can_have_gradient = dtype.is_floating_point or dtype.is_complex
        if "backward" in self.signature and can_have_gradient and not value["requires_grad"]:
            test = f"{x}.requires_grad and {self.call(torch.is_grad_enabled)}"
            self.refuse(test, ValueError, _NO_GRADIENT, self.known(value["name"]))

    def tangents(self) -> None:
        names = {f"{self.given(i)}, ": x["name"] for i, x in self.validated.items() if "dtype" in x}
        call = self.call(validation.require_no_tangents, f"({''.join(names)})", [*names.values()])
        self.line(f"if {self.known(torch_internals.dual_level)}() >= 0: {call}")

    def writes(self, written: set[int]) -> None:
        if not written:
            return
        followed = {i for i, _ in self.signature.get("backward", {}).get("rewritten", ())}
        for i in sorted(written):
            name, is_state = self.inputs[i]["name"], "paths" in self.inputs[i]
            call = self.call(validation.require_writable, f"x{i}", name, i in followed)
            # State keeps no history, so only inference mode can stand in the way.
            self.line(f"if x{i}.is_inference(): {call}" if is_state else call)
        tensors = {i: value for i, value in self.validated.items() if "dtype" in value}
        given, spans = [], []
        for i, value in tensors.items():
            pairs = zip(value["shape"], value["strides"], strict=True)
            last = "".join(f" + ({python(n)} - 1) * {python(stride)}" for n, stride in pairs)
            span = f"{calls.named('dtype', value['dtype']).itemsize} * (1{last})"
            given.append(f"{self.given(i)}, ")
            spans.append(
                f"{self.call(overlap.span, f'given{i}') if i in self.originals else span}, "
            )
        code = f"({''.join(given)}), ({''.join(spans)})"
        names = [value["name"] for value in tensors.values()]
        positions = {position for position, i in enumerate(tensors) if i in written}
        self.line(self.call(validation.require_apart, code, names, overlap.Watch(positions)))

    def given(self, i: int) -> str:
        return f"given{i:d}" if i in self.originals else f"x{i:d}"

    def result(self, tree: Data) -> str:
        kind = tree["kind"]
        if kind == "leaf":
            return self.given(tree["input"]) if "input" in tree else f"results[{tree['index']:d}]"
        if kind == "constant":
            return self.known(structure.decode_constant(tree["value"]))
        items, keys = [self.result(item) for item in tree["items"]], structure.keys(tree)
        if kind in ("dict", "record"):
            pairs = ", ".join(f"{self.known(k)}: {v}" for k, v in zip(keys, items, strict=True))
            display = f"{{{pairs}}}"
            return self.call(structure.Record, display) if kind == "record" else display
        listed = "".join(f"{item}, " for item in items)
        if kind == "named":
            return self.call(structure.named_tuple(tree["name"], tuple(keys)), listed)
        return {"tuple": f"({listed})", "list": f"[{listed}]"}[kind]
