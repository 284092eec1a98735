"""The light view of a function in the `torch` dialect, with its reader and writer.

An operation is a `torch.operator` with one operand for each argument of its schema. Attributes
say what passes would otherwise have to ask torch:

    layouts = [{sizes = ["s0", 8], strides = [1, "s0"], offset = 2, device = "cpu"}]
                       for each result, what its type leaves out; `melt.layout` on an argument
    keywords = ["alpha"]      the names of the last operands, which torch takes only by name
    aliases = [0, -1]         for each result, the operand whose memory it shares, if any
    writes = [0]              the operands, tensors or lists of them, that it overwrites
    pure = "aten.add.Tensor"  the same computation without the writes
    pure_type = "f64"         what that gives, if not the type of the destination
    pointwise                 eager raises if an operand overlaps a part of what it overwrites
    updates = [0]             it overwrites copies of these operands, which follow its results
    reveals                   a size of its results is known only once it has run
    effects, phase, recompute     as in `melt`

An offset counts from the first element of the tensor that owns the memory. `torch_exported` reads
the form that torch-mlir's own importer prints.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from . import dtypes, encoding, serialize, sizes
from .diagnostics import Diagnostic
from .dtypes import OBJECT, DType
from .graph import Tagged, Value
from .sizes import Expr, Shape, Size

CONSTANT = "remelt.constant"  # the tensor that the runtime knows by the name in its operand
ALIAS = "remelt.alias"  # a result of the function that shares its operand's memory
COLLECTIVE = "remelt.collective"  # with the attributes of `melt.collective`
WRITE_BACK = "aten.copy_.default"
_LITERAL = "remelt.literal"


class Unsupported(Diagnostic, NotImplementedError):
    """A valid program that we cannot compile, so that the whole graph has to run as it is."""


@dataclass(eq=False)
class Var:
    """A tensor as eager lays it out, or a Python object of some `kind`: int, float, bool, any.

    `device` is empty for a strided tensor on the device that the graph runs on.
    """

    shape: Shape = ()
    dtype: DType = OBJECT
    strides: Shape = ()
    offset: Size = 0
    device: str = ""
    kind: str = ""
    expr: Size | None = None

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not OBJECT

    @property
    def is_generated(self) -> bool:
        return self.dtype.is_generated and not self.device

    @property
    def order(self) -> list[int] | None:
        """Its axes, slowest first, if it has neither gaps nor overlaps."""
        left = [axis for axis, size in enumerate(self.shape) if size != 1]
        found: list[int] = []
        step: Size = 1
        while left and 0 not in self.shape:
            axis = next((axis for axis in left if self.strides[axis] == step), None)
            if axis is None:
                return None
            left.remove(axis)
            found.insert(0, axis)
            step *= self.shape[axis]
        return [axis for axis in range(len(self.shape)) if axis not in found] + found

    @property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements are known to share memory."""
        axes = [(step, n) for n, step in zip(self.shape, self.strides, strict=True) if n != 1]
        if 0 in self.shape or any(step == 0 for step, _ in axes):
            return 0 not in self.shape
        return any(
            (steps := sizes.exact_div(outer, inner)) is not None and sizes.is_below(steps, n)
            for (inner, n), (outer, _) in itertools.permutations(axes, 2)
        )

    @property
    def bytes(self) -> tuple[Size, Size]:
        """Where it starts and ends in the memory that it shares."""
        end = self.offset + self.to_value().span
        return self.offset * self.dtype.bytes, end * self.dtype.bytes

    def to_value(self) -> Value:
        return Value(self.shape, self.dtype, self.strides, self.expr)


@dataclass(eq=False)
class Op:
    """An argument is a `Var`, a size, a literal or a tuple of those. A result may be None."""

    name: str
    args: tuple[Any, ...]
    results: list[Var | None]
    attrs: dict[str, Any] = field(default_factory=dict)
    loc: ir.Location | None = None

    @property
    def base_name(self) -> str:
        """`add` for aten.add.Tensor. Other namespaces than aten stay in the name."""
        return self.name.removeprefix("aten.").rpartition(".")[0]

    def operands_at(self, key: str) -> list[Var]:
        """The tensors in the arguments that the attribute `key` lists."""
        return [var for i in self.attrs.get(key, ()) for var in vars_in(self.args[i])]


@dataclass
class Function:
    name: str
    inputs: list[Var] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    result_attrs: dict[int, dict[str, Any]] = field(default_factory=dict)
    loc: ir.Location | None = None


def vars_in(data: Any) -> Iterator[Var]:
    if isinstance(data, Var):
        yield data
    elif type(data) is tuple:
        for item in data:
            yield from vars_in(item)


def map_vars(data: Any, replace: Callable[[Var], Any]) -> Any:
    if type(data) is tuple:
        return tuple(map_vars(item, replace) for item in data)
    return replace(data) if isinstance(data, Var) else data


def functions(module: ir.Operation) -> Iterator[ir.OpView]:
    """The functions that are still in the `torch` dialect."""
    for function in serialize.functions(module):
        first = function.regions[0].blocks[0].operations[0].operation.name
        if first.startswith("torch.") or "!torch." in str(function.attributes["function_type"]):
            yield function


def calls_any(function: ir.OpView, prefixes: tuple[str, ...]) -> bool:
    """Whether it has an operator whose name starts so. This is far quicker than reading it."""
    ops = (view.operation for view in function.regions[0].blocks[0].operations)
    names = (op.attributes["name"].value for op in ops if op.name == "torch.operator")
    return any(name.startswith(prefixes) for name in names)


_TENSOR_TYPE = re.compile(r"!torch\.v?tensor<\[([\d?,]*)\],([\w<>]+)>")
_CONSTANTS = {bool: "bool", int: "int", float: "float", str: "str"}


def _read_var(type_: str, layout: Any) -> Var | None:
    if type_ == "!torch.none":
        return None
    if not isinstance(layout, dict):
        raise ValueError("a layout must be a dictionary")
    if type_ in ("!torch.int", "!torch.float", "!torch.bool", "!torch.any", "!torch.number"):
        expr = encoding.to_size(layout["expr"]) if "expr" in layout else None
        return Var(kind=type_[7:], expr=expr)
    match = _TENSOR_TYPE.fullmatch(type_)
    if not match or (dtype := dtypes.BY_NAME.get(match[2].removeprefix("s"))) is None:
        raise ValueError(f"'{type_}' is not a tensor of known rank and element type")
    stated = [None if n == "?" else int(n) for n in match[1].split(",") if n]
    if None in stated and "sizes" not in layout:
        raise ValueError(f"'{type_}' needs a layout that names its dynamic sizes")
    shape = encoding.to_shape(layout.get("sizes", tuple(stated)))
    strides = encoding.to_shape(layout["strides"]) if "strides" in layout else None
    strides = sizes.row_major(shape) if strides is None else strides
    if len(shape) != len(stated) or len(strides) != len(stated):
        raise ValueError(f"'{type_}' needs one size and one stride for each axis")
    if any(n not in (None, size) for n, size in zip(stated, shape, strict=True)):
        raise ValueError(f"the layout of '{type_}' contradicts its shape")
    if any(isinstance(n, int) and n < 0 for n in (*shape, *strides)):
        raise ValueError(f"'{type_}' has a negative size or stride")
    offset = encoding.to_size(layout.get("offset", 0))
    return Var(shape, dtype, strides, offset, str(layout.get("device", "")))


def _fresh(var: Var | None) -> Var | None:
    return var and Var(**vars(var))


def _check(op: Op) -> None:
    def is_list(key: str, holds: Callable[[Any], bool]) -> bool:
        data = op.attrs.get(key, ())
        return type(data) is tuple and all(map(holds, data))

    def is_operand(i: Any) -> bool:
        return type(i) is int and 0 <= i < len(op.args)

    def is_tensor(data: Any) -> bool:
        return isinstance(data, Var) and data.is_tensor

    for key in ("writes", "updates"):
        if not is_list(key, is_operand) or not all(map(is_tensor, op.operands_at(key))):
            raise ValueError(f"'{key}' must list tensor operands")
    if not is_list("aliases", lambda i: i == -1 or (is_operand(i) and is_tensor(op.args[i]))):
        raise ValueError("'aliases' must list tensor operands, or -1")
    aliases = op.attrs.get("aliases", (-1,) * len(op.results))
    if len(aliases) != len(op.results):
        raise ValueError("'aliases' needs one entry for each result")
    if any(i >= 0 and not is_tensor(v) for i, v in zip(aliases, op.results, strict=True)):
        raise ValueError("only a tensor can alias an operand")
    if len(op.operands_at("updates")) > len(op.results):
        raise ValueError("'updates' needs one result for each tensor that it lists")
    if not is_list("keywords", lambda name: isinstance(name, str)):
        raise ValueError("'keywords' must list names")
    if len(op.attrs.get("keywords", ())) > len(op.args):
        raise ValueError("there are more 'keywords' than operands")
    if not all(isinstance(op.attrs.get(key, ""), str) for key in ("pure", "effects", "phase")):
        raise ValueError("'pure', 'effects' and 'phase' must be strings")
    if op.attrs.get("pure_type", "f32") not in tuple(dtypes.BY_NAME):
        raise ValueError("'pure_type' must name an element type")


class Reader:
    def __init__(self) -> None:
        self.values: dict[ir.Value, Any] = {}
        self.known: dict[tuple[ir.Type, str], Var | None] = {}
        self.attributes: dict[ir.Attribute, Any] = {}

    def define(self, values: Sequence[ir.Value], layouts: Any) -> list[Var | None]:
        if type(layouts) is not tuple or len(layouts) != len(values):
            raise ValueError("'layouts' needs one entry for each result")
        found = []
        for value, layout in zip(values, layouts, strict=True):
            if (key := (value.type, repr(layout))) not in self.known:
                self.known[key] = _read_var(str(value.type), layout)
            found.append(_fresh(self.known[key]))
            self.values[value] = found[-1]
        return found

    def results(self, op: ir.Operation, layouts: Any) -> list[Var | None]:
        return self.define(list(op.results), layouts)

    def data(self, attribute: ir.Attribute) -> Any:
        if attribute not in self.attributes:
            self.attributes[attribute] = encoding.from_attribute(attribute)
        return self.attributes[attribute]

    def op(self, op: ir.Operation, position: int) -> Op | None:
        name, results = op.name, list(op.results)
        args = tuple(self.values[operand] for operand in op.operands)
        if not name.startswith("torch.") or len(op.regions):
            raise ValueError(f"expected a 'torch' operation without regions, found '{name}'")
        if name in ("torch.vtensor.literal", "torch.tensor.literal"):
            key = f"literal{position}"
            return Op(CONSTANT, (key,), self.define(results, ({},)), {}, op.location)
        attrs = {key: self.data(attribute) for key, attribute in op.attributes.items()}
        name = attrs.pop("name") if name == "torch.operator" else name
        name = name.removeprefix("torch.") if name.startswith("torch.aten.") else name
        if name in ("torch.prim.ListConstruct", "torch.prim.TupleConstruct"):
            self.values[results[0]] = args
        elif name.startswith("torch.constant.") or name == _LITERAL:
            if len(results) != 1:
                raise ValueError("a literal has one result")
            data = attrs.get("value")
            if isinstance(data, Tagged) and data.tag == "size":
                data = encoding.to_size(data.value)
            self.values[results[0]] = data
        else:
            if name.startswith("aten.") and name.count(".") == 1:
                name += ".default"
            layouts = attrs.pop("layouts", ({},) * len(results))
            found = Op(name, args, self.results(op, layouts), attrs, op.location)
            if attrs:
                _check(found)
            return found
        return None


def read(function: ir.OpView) -> Function:
    from .torch_exported import ExportedReader  # which extends this module

    loc = function.location
    result = Function(function.attributes["sym_name"].value, loc=loc)
    try:
        if len(function.regions[0].blocks) != 1:
            raise ValueError("expected a function of one block")
        block = function.regions[0].blocks[0]
        result.attrs = serialize.melt_attributes(function.attributes)
        reader = Reader() if "hints" in result.attrs else ExportedReader(block)  # ours has hints
        if "res_attrs" in function.attributes:
            found = enumerate(map(serialize.melt_attributes, function.attributes["res_attrs"]))
            result.result_attrs = {i: attrs for i, attrs in found if attrs}
        layouts: tuple[Any, ...] = ({},) * len(block.arguments)
        if "arg_attrs" in function.attributes:
            each = map(serialize.melt_attributes, function.attributes["arg_attrs"])
            layouts = tuple(attrs.get("layout", {}) for attrs in each)
        inputs = reader.define(list(block.arguments), layouts)
        result.inputs = [var or Var(kind="any") for var in inputs]
        for view in block.operations:
            op = view.operation
            loc = op.location
            if op.name == "func.return":
                result.outputs = [reader.values[operand] for operand in op.operands]
            elif (decoded := reader.op(op, len(result.ops))) is not None:
                result.ops.append(decoded)
    except ValueError as error:
        raise Diagnostic(str(error), loc) from None
    return result


def _layout(var: Var | None) -> dict[str, Any]:
    if var is None:
        return {}
    facts = {
        "sizes": var.shape if sizes.symbols(*var.shape) else None,
        "strides": var.strides if var.strides != sizes.row_major(var.shape) else None,
        "offset": var.offset or None,
        "device": var.device or None,
        "expr": var.expr,
    }
    return {key: fact for key, fact in facts.items() if fact is not None}


class _Writer:
    """Builds each distinct type, attribute and literal once."""

    def __init__(self, tensor: str) -> None:
        self.tensor = tensor
        self.values: dict[Any, ir.Value] = {}
        self.types: dict[str, ir.Type] = {}
        self.attributes: dict[str, ir.Attribute] = {}

    def type(self, name: str) -> ir.Type:
        if name not in self.types:  # the bindings have no constructors for these types
            self.types[name] = ir.Type.parse(f"!torch.{name}")
        return self.types[name]

    def type_of(self, var: Var | None) -> ir.Type:
        if var is None or not var.is_tensor:
            return self.type(var.kind if var else "none")
        shape = ",".join(str(n) if isinstance(n, int) else "?" for n in var.shape)
        sign = "s" if var.dtype.kind == "signed" else ""
        return self.type(f"{self.tensor}<[{shape}],{sign}{var.dtype.name}>")

    def create(
        self,
        name: str,
        types: list[ir.Type],
        operands: Sequence[ir.Value],
        attrs: dict[str, Any],
        loc: ir.Location | None = None,
    ) -> Sequence[ir.Value]:
        encoded = {}
        for key, data in attrs.items():
            if (text := repr(data)) not in self.attributes:
                self.attributes[text] = encoding.to_attribute(data)
            encoded[key] = self.attributes[text]
        return list(ir.Operation.create(name, types, list(operands), encoded, loc=loc).results)

    def operand(self, data: Any) -> ir.Value:
        if isinstance(data, Var):
            return self.values[data]
        items = [self.operand(item) for item in data] if type(data) is tuple else None
        key = repr(data) if items is None else tuple(items)
        if key not in self.values:
            attrs: dict[str, Any] = {}
            if items is not None:
                name = "prim.ListConstruct"
                type_ = "list<int>" if all(type(n) in (int, Expr) for n in data) else "list<any>"
            elif data is None:
                name, type_ = "constant.none", "none"
            elif type(data) in _CONSTANTS and not (type(data) is int and data >= 2**63):
                type_ = _CONSTANTS[type(data)]
                name, attrs = f"constant.{type_}", {"value": data}
            else:
                is_size = isinstance(data, Expr)
                name, type_ = "operator", "int" if is_size or type(data) is int else "any"
                attrs = {"name": _LITERAL, "value": Tagged("size", str(data)) if is_size else data}
            (self.values[key],) = self.create(
                f"torch.{name}", [self.type(type_)], items or [], attrs
            )
        return self.values[key]

    def op(self, op: Op) -> None:
        attrs = {"name": op.name, **op.attrs}
        if any(layouts := [_layout(var) for var in op.results]):
            attrs["layouts"] = layouts
        types, operands = list(map(self.type_of, op.results)), list(map(self.operand, op.args))
        results = self.create("torch.operator", types, operands, attrs, op.loc)
        self.values.update(zip(op.results, results, strict=True))


def write(function: Function, ip: ir.InsertionPoint, *, mutable: bool) -> ir.OpView:
    """Tensors have the type `!torch.tensor` if `mutable`, and otherwise `!torch.vtensor`."""
    writer = _Writer("tensor" if mutable else "vtensor")
    with function.loc or ir.Location.unknown():
        types = [writer.type_of(var) for var in function.inputs]
        op = func.FuncOp(function.name, (types, []), ip=ip)
        block = op.add_entry_block()
        writer.values.update(zip(function.inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for inner in function.ops:
                writer.op(inner)
            results = [writer.operand(output) for output in function.outputs]
            func.ReturnOp(results)
        signature = ir.FunctionType.get(types, [result.type for result in results])
        op.attributes["function_type"] = ir.TypeAttr.get(signature)
        for name, attribute in serialize.prefixed(function.attrs).items():
            op.attributes[name] = attribute
        on_inputs = [{"layout": facts} if facts else {} for facts in map(_layout, function.inputs)]
        on_results = [function.result_attrs.get(i, {}) for i in range(len(results))]
        for name, each in (("arg_attrs", on_inputs), ("res_attrs", on_results)):
            if any(each):
                dictionaries = [ir.DictAttr.get(serialize.prefixed(attrs)) for attrs in each]
                op.attributes[name] = ir.ArrayAttr.get(dictionaries)
    return op
