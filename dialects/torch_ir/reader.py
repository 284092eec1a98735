"""Decodes and checks the operations of the `torch` dialect, as our importer writes them."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from .. import dtypes, encoding, ops, schema
from ..graph import Tagged
from . import COLLECTIVE, CONSTANT, LITERAL, Op, Var

_TENSOR_TYPE = re.compile(r"!torch\.v?tensor<\[([\d?,]*)\],([\w<>]+)>")


def _read_var(type_: str, layout: Any) -> Var | None:
    if type_ == "!torch.none":
        return None
    if not isinstance(layout, dict):
        raise ValueError("a layout must be a dictionary")
    if type_ in ("!torch.int", "!torch.float", "!torch.bool", "!torch.any", "!torch.number"):
        expr = schema.to_size(layout["expr"]) if "expr" in layout else None
        return Var(kind=type_[7:], expr=expr)
    match = _TENSOR_TYPE.fullmatch(type_)
    if not match or (dtype := dtypes.BY_NAME.get(match[2].removeprefix("s"))) is None:
        raise ValueError(f"'{type_}' is not a tensor of known rank and element type")
    stated = [None if n == "?" else int(n) for n in match[1].split(",") if n]
    if None in stated and "sizes" not in layout:
        raise ValueError(f"'{type_}' needs a layout that names its dynamic sizes")
    shape = schema.to_shape(layout.get("sizes", tuple(stated)))
    strides = encoding.checked_strides(type_, len(stated), shape, layout)
    if any(n not in (None, size) for n, size in zip(stated, shape, strict=True)):
        raise ValueError(f"the layout of '{type_}' contradicts its shape")
    offset = schema.to_size(layout.get("offset", 0))
    return Var(shape, dtype, strides, offset, str(layout.get("device", "")))


def _verify(op: Op) -> None:
    """Ours for a collective has the attributes of `melt.collective`."""
    for key, data in op.attrs.items():
        try:
            (ops.Collective if op.name == COLLECTIVE else Op).decode(key, data)
        except ValueError as error:
            raise ValueError(f"'{op.name}' {error}") from None

    def is_tensor(data: Any) -> bool:
        return isinstance(data, Var) and data.is_tensor

    for key, positions in (("writes", op.writes), ("updates", op.updates)):
        is_in_range = all(i < len(op.args) for i in positions)
        if not is_in_range or not all(map(is_tensor, op.operands_at(positions))):
            raise ValueError(f"'{key}' must list tensor operands")
    if op.aliases is not None:
        if not all(i == -1 or (i < len(op.args) and is_tensor(op.args[i])) for i in op.aliases):
            raise ValueError("'aliases' must list tensor operands, or -1")
        if len(op.aliases) != len(op.results):
            raise ValueError("'aliases' needs one entry for each result")
        if any(i >= 0 and not is_tensor(v) for i, v in zip(op.aliases, op.results, strict=True)):
            raise ValueError("only a tensor can alias an operand")
    if len(op.operands_at(op.updates)) > len(op.results):
        raise ValueError("'updates' needs one result for each tensor that it lists")
    if len(op.keywords) > len(op.args):
        raise ValueError("there are more 'keywords' than operands")


class Reader:
    def __init__(self) -> None:
        self.values: dict[ir.Value, Any] = {}
        self.known: dict[tuple[ir.Type, str], Var | None] = {}
        self.data = functools.cache(encoding.from_attribute)

    def define(self, values: Sequence[ir.Value], layouts: Any) -> list[Var | None]:
        if type(layouts) is not tuple or len(layouts) != len(values):
            raise ValueError("'layouts' needs one entry for each result")
        found = []
        for value, layout in zip(values, layouts, strict=True):
            if (key := (value.type, repr(layout))) not in self.known:
                self.known[key] = _read_var(str(value.type), layout)
            found.append((known := self.known[key]) and replace(known))
            self.values[value] = found[-1]
        return found

    def results(self, op: ir.Operation, layouts: Any) -> list[Var | None]:
        return self.define(list(op.results), layouts)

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
        elif name.startswith("torch.constant.") or name == LITERAL:
            if len(results) != 1:
                raise ValueError("a literal has one result")
            data = attrs.get("value")
            if isinstance(data, Tagged) and data.tag == "size":
                data = schema.to_size(data.value)
            self.values[results[0]] = data
        else:
            if name.startswith("aten.") and name.count(".") == 1:
                name += ".default"
            layouts = attrs.pop("layouts", ({},) * len(results))
            found = Op(name, args, self.results(op, layouts), attrs, op.location)
            if attrs:
                _verify(found)
            return found
        return None
