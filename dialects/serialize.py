"""Reads a function into a `Graph`, and writes one back."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from . import encoding, ops
from .diagnostics import Diagnostic
from .function_attributes import FunctionAttributes
from .graph import OPERATIONS, Graph, Node, Value


def functions(module: ir.Operation) -> Iterator[ir.OpView]:
    """The functions that have a body and are not generated kernels."""
    for op in list(module.regions[0].blocks[0].operations):
        is_defined = op.operation.name == "func.func" and len(op.regions[0].blocks)
        if is_defined and "melt.kernel" not in op.attributes:
            yield op


def holds(function: ir.OpView, operation: type[Node]) -> bool:
    """Whether it has such an operation. This is far quicker than reading it."""
    name = f"melt.{operation.op}"
    return any(op.operation.name == name for op in function.regions[0].blocks[0].operations)


def melt_attributes(attributes: Any) -> dict[str, Any]:
    """The `melt.*` entries of an attribute map or dictionary, without the prefix."""
    named = (attributes[i] for i in range(len(attributes)))
    ours = (item for item in named if item.name.startswith("melt."))
    return {item.name[5:]: encoding.from_attribute(item.attr) for item in ours}


def function_attributes(function: ir.OpView) -> dict[str, Any]:
    found = melt_attributes(function.attributes)
    try:
        return {key: FunctionAttributes.decode(key, data) for key, data in found.items()}
    except ValueError as error:
        raise ValueError(f"the function {error}") from None


def prefixed(attrs: dict[str, Any]) -> dict[str, ir.Attribute]:
    return {f"melt.{key}": encoding.to_attribute(data) for key, data in attrs.items()}


def read_marks(function: ir.OpView, side: str) -> dict[int, dict[str, Any]]:
    """The `melt.*` entries in `arg_attrs` or `res_attrs`, by position."""
    if side not in function.attributes:
        return {}
    found = enumerate(map(melt_attributes, function.attributes[side]))
    return {position: attrs for position, attrs in found if attrs}


def write_marks(
    function: ir.OpView, side: str, marks: Mapping[int, dict[str, Any]], count: int
) -> None:
    if marks:
        each = (prefixed(marks.get(position, {})) for position in range(count))
        function.attributes[side] = ir.ArrayAttr.get([ir.DictAttr.get(attrs) for attrs in each])


class Reader:
    """Decodes operations, and each distinct type and attribute only once."""

    def __init__(self) -> None:
        self.type = functools.cache(encoding.from_type)
        self.attribute = functools.cache(
            lambda name, key, given: OPERATIONS[name].decode(key, encoding.from_attribute(given))
        )

    def value(self, source: ir.Value) -> Value:
        return self.type(source.type).like()

    def node(self, op: ir.Operation, inputs: list[Value]) -> Node:
        name = op.name.removeprefix("melt.")
        attrs = {key: self.attribute(name, key, given) for key, given in op.attributes.items()}
        OPERATIONS[name].require_present(attrs)
        node = OPERATIONS[name].of(inputs, [self.value(x) for x in op.results], attrs)
        node.loc, node.body = op.location, self.body(op) if node.traits.has_body else None
        return node

    def body(self, fusion: ir.Operation) -> Graph:
        blocks = [block for region in fusion.regions for block in region.blocks]
        ops = blocks[0].operations if len(blocks) == 1 else []
        if not len(ops) or ops[-1].operation.name != "melt.yield":
            raise ValueError("needs one block that ends in 'melt.yield'")
        return self.block(blocks[0])

    def block(self, block: ir.Block) -> Graph:
        values = {argument: self.value(argument) for argument in block.arguments}
        graph = Graph(inputs=list(values.values()))
        for view in block.operations:
            op = view.operation
            name = op.name
            try:
                inputs = [values[operand] for operand in op.operands]
            except KeyError:
                message = f"has a '{name}' that uses a value before its definition"
                raise ValueError(message) from None
            if name in ("func.return", "melt.yield"):
                graph.outputs = inputs
            elif name.startswith("melt.") and name.removeprefix("melt.") in OPERATIONS:
                try:
                    node = self.node(op, inputs)
                except ValueError as error:
                    raise Diagnostic(f"'{name}' op {error}", op.location) from None
                values.update(zip(op.results, node.outputs, strict=True))
                graph.nodes.append(node)
            else:
                raise Diagnostic(f"expected a 'melt' operation, found '{name}'", op.location)
        return graph


def read(function: ir.OpView) -> Graph:
    try:
        if len(function.regions[0].blocks) != 1:
            raise ValueError("expected a function of one block")
        graph = Reader().block(function.regions[0].blocks[0])
        graph.attrs = function_attributes(function)
        graph.verify_attributes(len(graph.inputs), len(graph.outputs))
        graph.result_attrs = read_marks(function, "res_attrs")
    except ValueError as error:
        raise Diagnostic(str(error), function.location) from None
    if any(isinstance(node, ops.Start | ops.Wait) for node in graph.nodes):
        ops.verify_pending(graph)
    graph.name, graph.loc = function.attributes["sym_name"].value, function.location
    return graph


class _Writer:
    def __init__(self, loc: ir.Location) -> None:
        self.loc = loc
        self.types: dict[tuple[Any, ...], ir.Type] = {}
        self.attributes: dict[str, ir.Attribute] = {}

    def type(self, value: Value) -> ir.Type:
        key = value.signature
        if key not in self.types:
            self.types[key] = encoding.to_type(value)
        return self.types[key]

    def attribute(self, data: Any) -> ir.Attribute:
        key = repr(data)  # unlike the data, it tells 1 from 1.0 and 0.0 from -0.0
        if key not in self.attributes:
            self.attributes[key] = encoding.to_attribute(data)
        return self.attributes[key]

    def block(self, graph: Graph, region: ir.Region, terminator: str) -> None:
        types = [self.type(value) for value in graph.inputs]
        block = region.blocks.append(*types, arg_locs=[self.loc] * len(types))
        values: dict[Value, ir.Value] = dict(zip(graph.inputs, block.arguments, strict=True))
        end = ir.InsertionPoint(block)
        for node in graph.nodes:
            try:
                node.require_declared(node.attrs)
            except ValueError as error:
                raise Diagnostic(f"'melt.{node.op}' op {error}", node.loc) from None
            op = ir.Operation.create(
                f"melt.{node.op}",
                [self.type(value) for value in node.outputs],
                [values[value] for value in node.inputs],
                {name: self.attribute(data) for name, data in node.attrs.items()},
                regions=int(node.body is not None),
                loc=node.loc or self.loc,
                ip=end,
            )
            if node.body is not None:
                self.block(node.body, op.regions[0], "melt.yield")
            values.update(zip(node.outputs, op.results, strict=True))
        results = [values[value] for value in graph.outputs]
        ir.Operation.create(terminator, [], results, loc=self.loc, ip=end)


def write(graph: Graph, ip: ir.InsertionPoint) -> ir.OpView:
    writer = _Writer(graph.loc or ir.Location.unknown())
    with writer.loc:
        signature = [[writer.type(v) for v in side] for side in (graph.inputs, graph.outputs)]
        function = func.FuncOp(graph.name, tuple(signature), ip=ip)
        for name, attribute in prefixed(graph.attrs).items():
            function.attributes[name] = attribute
        write_marks(function, "res_attrs", graph.result_attrs, len(graph.outputs))
        writer.block(graph, function.regions[0], "func.return")
    return function


def replace(function: ir.OpView, *graphs: Graph) -> None:
    """Put `graphs` in the place of `function`. Nothing else in Remelt erases IR."""
    for graph in graphs:
        write(graph, ir.InsertionPoint(function))
    function.erase()
