"""Reads a function in the `torch` dialect into a `Function`, and writes one back."""

import functools
from collections.abc import Iterator
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from .. import encoding, serialize, sizes
from ..diagnostics import Diagnostic
from ..graph import Tagged
from ..sizes import Expr
from . import LITERAL, Function, Op, Var
from .exported import ExportedReader
from .reader import Reader

_CONSTANTS = {bool: "bool", int: "int", float: "float", str: "str"}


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


def read(function: ir.OpView) -> Function:
    loc = function.location
    result = Function(function.attributes["sym_name"].value, loc=loc)
    try:
        if len(function.regions[0].blocks) != 1:
            raise ValueError("expected a function of one block")
        block = function.regions[0].blocks[0]
        result.attrs = serialize.function_attributes(function)
        reader = Reader() if "hints" in result.attrs else ExportedReader(block)  # ours has hints
        result.result_attrs = serialize.read_marks(function, "res_attrs")
        marks = serialize.read_marks(function, "arg_attrs")
        layouts = tuple(marks.get(i, {}).get("layout", {}) for i in range(len(block.arguments)))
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
        # The bindings have no constructors for these types.
        self.type = functools.cache(lambda name: ir.Type.parse(f"!torch.{name}"))
        self.attributes: dict[str, ir.Attribute] = {}

    def type_of(self, var: Var | None) -> ir.Type:
        if var is None or not var.is_tensor:
            return self.type(var.kind if var else "none")
        shape = ",".join(str(n) if isinstance(n, int) else "?" for n in var.shape)
        sign = "s" if var.dtype.kind == "signed" else ""
        return self.type(f"{self.tensor}<[{shape}],{sign}{var.dtype.name}>")

    def create(
        self, name: str, types: list[ir.Type], operands: list[ir.Value], attrs: dict[str, Any]
    ) -> ir.OpView:
        encoded = {}
        for key, data in attrs.items():
            if (text := repr(data)) not in self.attributes:
                self.attributes[text] = encoding.to_attribute(data)
            encoded[key] = self.attributes[text]
        return ir.Operation.create(f"torch.{name}", types, operands, encoded)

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
                attrs = {"name": LITERAL, "value": Tagged("size", str(data)) if is_size else data}
            self.values[key] = self.create(name, [self.type(type_)], items or [], attrs).result
        return self.values[key]

    def op(self, op: Op) -> None:
        attrs = {"name": op.name, **op.attrs}
        if any(layouts := [_layout(var) for var in op.results]):
            attrs["layouts"] = layouts
        types, operands = list(map(self.type_of, op.results)), list(map(self.operand, op.args))
        with op.loc or ir.Location.current:
            results = self.create("operator", types, operands, attrs).results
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
        layouts = enumerate(map(_layout, function.inputs))
        marks = {i: {"layout": facts} for i, facts in layouts if facts}
        serialize.write_marks(op, "arg_attrs", marks, len(types))
        serialize.write_marks(op, "res_attrs", function.result_attrs, len(results))
    return op


def replace(old: ir.OpView, function: Function) -> None:
    """Put `function`, which has been functionalized, in the place of `old`."""
    write(function, ir.InsertionPoint(old), mutable=False)
    serialize.replace(old)
