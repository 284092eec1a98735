"""Imports an FX graph into the `torch` dialect, with its writes and views still in it.

A *joint* graph holds a forward and its backward. It takes the forward's arguments, the *primals*,
and then the gradients of its results, the *tangents*.
"""

import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch_mlir import ir

from ...dialects import sizes, table, torch_ir
from ...dialects.graph import Tagged
from ...dialects.sizes import Shape, Size
from ...dialects.target import Target
from ...dialects.torch_ir import Function, Op, Var, serialize
from ...runtime.plans import calls
from ...runtime.torch_internals import HigherOrderOperator, OpOverload, pytree, schema_of
from ...transforms.torch_to_melt.memory import views
from .. import sources
from ..capture import checkpoints, exposed, gates, tracer
from ..torch_internals import dynamo
from ..torch_internals.symbols import Symbols, fixed_float, is_symbol
from . import pure_forms, schemas

_KINDS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
}
_ITEM = torch.ops.aten._local_scalar_dense.default
_WINDOWS = (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int)
_RECOMPUTE = {"MUST_RECOMPUTE": "must", "PREFER_RECOMPUTE": "must", "MUST_SAVE": "never"}


@dataclass(frozen=True)
class Imported:
    """A module of one function, after its branches, and what cannot be written into it."""

    module: ir.Module
    constants: dict[str, torch.Tensor]  # by their keys in the IR
    slots: list[int | None]  # for each FX output, which result of the function it is
    symints: dict[str, torch.SymInt]  # by the names of their symbols


def import_graph(
    gm: fx.GraphModule, target: Target, device: torch.device, forward_outputs: int | None
) -> Imported:
    """Import into the current context. `forward_outputs` is None unless the graph is joint.

    Raises NotImplementedError for what cannot even be called, such as an `associative_scan`.
    """
    importer = _Importer(gm, device, is_joint=forward_outputs is not None)
    function = importer.function
    placeholders = list(gm.graph.find_nodes(op="placeholder"))
    tangents = gates.tangents_of(gm.graph) if importer.is_joint else []
    primals = placeholders[: len(placeholders) - len(tangents)]
    importer.arguments(primals)
    repetitions = checkpoints.repetitions(gm.graph) if importer.is_joint else {}
    for node in gm.graph.nodes:
        if node.op in ("get_attr", "call_function"):
            # A tangent's size may be one that only the forward reveals, so it is read late.
            if tangents and not set(node.all_input_nodes) <= importer.values.keys():
                importer.arguments(tangents)
                tangents = []
            if repeated := repetitions.get(node):
                importer.recompute(*repeated)
            importer.node(node)
    importer.arguments(tangents)

    slots: list[int | None] = []
    outputs = pytree.tree_leaves(gm.graph.output_node().args[0])
    for output in outputs:
        data = importer.argument(output)
        slots.append(None if data is None else len(function.outputs))
        if data is not None:
            function.outputs.append(data)
    if forward_outputs is not None:
        results = [x for x in outputs[:forward_outputs] if x is not None]
        function.forward_inputs, function.forward_outputs = len(primals), len(results)
        function.attrs |= exposed.attributes(gm.graph, primals, results)
        function.forward_replays = bool(gm.meta.get("may_be_replayed"))
    module = ir.Module.create()
    for each in (*importer.branches, function):
        each.attrs |= target.attrs
        each.hints = importer.symbols.hints
        each.deterministic = torch.are_deterministic_algorithms_enabled()
        serialize.write(each, ir.InsertionPoint(module.body), mutable=True)
    return Imported(module, importer.constants, slots, importer.symbols.symints)


def _feeds_later_checkpoint(node: fx.Node) -> bool:
    """Such a value must be saved, or each region would recompute all those before it."""
    own = node.meta.get("ac_graph_id", 0)
    items = (user for user in node.users if user.target is operator.getitem)
    users = [*node.users, *(user for item in items for user in item.users)]
    return any(user.meta.get("ac_graph_id", own) > own for user in users)


def _only_for(reach: int) -> dict[str, Any]:
    positions = tuple(i for i in range(reach.bit_length()) if reach >> i & 1)
    return {"only_for": positions} if positions else {}


def _draws(function: Function) -> bool:
    return any(op.attrs.get("effects") == "random" for op in function.ops)


def _location(name: str, node: fx.Node) -> ir.Location:
    line = sources.line_of(node)
    return ir.Location.name(name, ir.Location.file(*line, 0) if line else None)


def _example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _unless_empty(stride: Size, shape: Shape) -> Size:
    """`stride`, with n for each factor max(1, n) that is otherwise only in an empty tensor."""
    if isinstance(stride, int):
        return stride
    for atom in {atom for monomial in stride.terms for atom in monomial if atom.fn == "max"}:
        size = atom.args[1] if atom.args[0] == 1 else atom.args[0]
        rest = sizes.exact_div(stride, sizes.maximum(size, 1))
        if 1 in atom.args and rest and sizes.exact_div(sizes.product(shape), size):
            stride = rest * size
    return stride


class _Importer:
    def __init__(self, gm: fx.GraphModule, device: torch.device, is_joint: bool) -> None:
        self.gm, self.device, self.is_joint = gm, device, is_joint
        self.function = Function("joint" if is_joint else "forward")
        self.branches: list[Function] = []
        self.symbols = Symbols()
        self.constants: dict[str, torch.Tensor] = {}
        self.values: dict[fx.Node, Any] = {}
        self.origins: dict[Var, Any] = {}  # the storage offset of the tensor that owns its memory
        self.borrowed: set[Var] = set()  # arguments and their views
        self.pure_types: dict[str, Any] = {}  # as `pure_forms` keeps them
        self.phase = "forward"

    def is_target(self, device: torch.device) -> bool:
        indices = {device.index, self.device.index} - {None}
        return device.type == self.device.type and len(indices) <= 1

    def arguments(self, nodes: Sequence[fx.Node]) -> None:
        examples = [_example(node) for node in nodes]
        for example in examples:  # plain symbols first, so that the rest is written in them
            is_strided = isinstance(example, torch.Tensor) and example.layout == torch.strided
            for number in (*example.shape, *example.stride()) if is_strided else (example,):
                if is_symbol(number):
                    self.symbols.bind(number)
        for node, example in zip(nodes, examples, strict=True):
            var = self.var(example) or Var(kind="any")
            self.function.inputs.append(var)
            self.borrowed.add(var)
            self.values[node] = var if var.expr is None else var.expr
            if isinstance(example, torch.Tensor) and (example.is_conj() or example.is_neg()):
                self.values[node] = self.resolved(var, node)

    def resolved(self, var: Var, node: fx.Node) -> Var:
        """ATen's copy of an argument whose memory does not hold its values."""
        result = self.copy(var, node)
        var.device = var.device or "lazy"
        return result

    def var(self, example: Any, base: Var | None = None) -> Var | None:
        """A new value of the example's type. With a `base`, it is a view of that."""
        if example is None:
            return None
        if not isinstance(example, torch.Tensor):
            kind = next((k for k, types in _KINDS.items() if isinstance(example, types)), "any")
            return Var(kind=kind, expr=self.symbols.bind(example) if kind == "int" else None)
        if example.layout != torch.strided:
            return Var(kind="any")
        shape, dtype = tuple(map(self.symbols.bind, example.shape)), schemas.dtype(example.dtype)
        strides = (_unless_empty(self.symbols.bind(n), shape) for n in example.stride())
        var = Var(shape, dtype, tuple(strides))
        var.device = "" if self.is_target(example.device) else str(example.device)
        self.origins[var] = offset = example.storage_offset()
        if base in self.origins:
            origin = self.origins[base] * base.dtype.bytes // dtype.bytes
            found = self.symbols.find(offset - origin)
            if found is None:
                raise NotImplementedError(f"cannot compile a view at storage offset {offset}")
            self.origins[var], var.offset = origin, found
            if base in self.borrowed:
                self.borrowed.add(var)
        return var

    def argument(self, data: Any) -> Any:
        if isinstance(data, fx.Node):
            return self.values[data]
        if isinstance(data, list | tuple):
            return tuple(self.argument(item) for item in data)
        if data is None or type(data) in (bool, int, float, str):
            return data
        if isinstance(data, torch.SymInt) and (size := self.symbols.find(data)) is not None:
            return size
        if isinstance(data, complex):
            return Tagged("complex", (data.real, data.imag))
        if isinstance(data, torch.device):
            return Tagged("device", "target" if self.is_target(data) else str(data))
        if type(data) in calls.NAMED:
            return Tagged(calls.NAMED[type(data)], str(data).removeprefix("torch."))
        raise NotImplementedError(f"cannot compile an argument of type {type(data).__name__}")

    def node(self, node: fx.Node) -> None:
        tag = node.meta.get("partitioner_tag")
        self.phase = self.phase if tag is None else tag.rpartition("_")[2]
        example, target = _example(node), node.target
        if node.op == "get_attr":
            self.constant(node)
        elif target is operator.getitem and type(self.argument(node.args[0])) is tuple:
            self.values[node] = self.argument(node.args[0])[node.args[1]]
        elif (known := self.known(node)) is not None:
            self.values[node] = known
        elif isinstance(target, OpOverload):
            self.operator(node, target)
        elif tracer.is_control_flow(target):
            self.control_flow(node)
        elif isinstance(target, HigherOrderOperator):
            raise NotImplementedError(f"cannot compile the higher-order operator '{target}'")
        else:
            module = str(target.__module__).lstrip("_").partition(".")[0]
            name = f"{module}.{getattr(target, '__name__', target)}"
            self.emit(node, name, self.argument(node.args), example, {})

    def recompute(self, collectives: list[fx.Node], reach: int) -> None:
        results = tuple(calls.leaves(self.argument(collectives)))
        attrs = {"effects": "ordered", "phase": "backward"} | _only_for(reach)
        loc = _location("checkpoint", collectives[0])
        self.function.ops.append(Op(torch_ir.RECOMPUTE, results, [], attrs, loc))

    def known(self, node: fx.Node) -> Any:
        """The value of arithmetic on sizes, if it takes no call to compute."""
        example = _example(node)
        if (number := fixed_float(example)) is not None:
            return number
        if isinstance(node.target, OpOverload) and not str(node.target).startswith("aten.sym_"):
            return None
        if isinstance(example, torch.SymInt):
            return self.symbols.find(example)
        return example if type(example) in (bool, int, float) else None

    def constant(self, node: fx.Node) -> None:
        data = dynamo.attribute(self.gm, node)
        if isinstance(data, fx.GraphModule):
            self.values[node] = data
            return
        if not isinstance(data, torch.Tensor):
            user = next(iter(node.users), node).target
            raise NotImplementedError(f"cannot compile '{user}' of a {type(data).__name__}")
        key = next((k for k, known in self.constants.items() if known is data), None)
        key = key or f"constant{len(self.constants)}"
        self.constants[key] = data
        self.emit(node, torch_ir.CONSTANT, (key,), data, {})

    def control_flow(self, node: fx.Node) -> None:
        """Each body becomes a function of the sizes that are known here, and of its operands."""
        name, known = getattr(node.target, "__name__", ""), self.symbols.in_scope
        args = self.argument(node.args)
        if node.kwargs:
            raise NotImplementedError(f"cannot compile a '{name}' that writes to its operands")
        bodies = [x for x in args if isinstance(x, fx.GraphModule)]
        functions = [self.branch(body, known, name) for body in bodies]
        if self.phase == "backward" and any(map(_draws, self.branches)):
            # Eager's backward runs a body again, with all of its draws. Tracing keeps only some.
            raise NotImplementedError(f"the body of a differentiated '{name}' draws random numbers")
        attrs = {}
        if any("effects" in op.attrs for function in functions for op in function.ops):
            attrs = {"effects": "ordered"} | ({"phase": self.phase} if self.is_joint else {})
        names = [Tagged("function", function.name) for function in functions]
        if name == "cond":
            args = args[0], *names, (*known, *args[-1])
        elif None in calls.leaves(args):
            raise NotImplementedError(f"cannot compile a '{name}' that carries None")
        else:
            args = *names, tuple(known), *args[len(bodies) :]
        self.emit(node, table.CONTROL_FLOW + name, args, _example(node), attrs)
        op = self.function.ops[-1]
        op.results = [var for var in op.results if var]  # as in its functions

    def branch(self, gm: fx.GraphModule, known: list[Size], name: str) -> Function:
        inner = _Importer(gm, self.device, is_joint=False)
        inner.symbols, inner.constants = self.symbols.nested(), self.constants
        inner.branches, function = self.branches, inner.function
        function.inputs = [Var(kind="int", expr=size) for size in known]
        inner.arguments(gm.graph.find_nodes(op="placeholder"))
        for node in gm.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                inner.node(node)
        written = (var for op in function.ops for var in op.operands_at(op.writes))
        if not inner.borrowed.isdisjoint(written):
            raise NotImplementedError(f"the body of a '{name}' writes to an operand")
        for data in calls.leaves(inner.argument(gm.graph.output_node().args[0])):
            if isinstance(data, Var) and data.is_tensor:
                function.outputs.append(inner.copy(data, gm.graph.output_node()))
            elif data is not None:
                function.outputs.append(data)
        function.name, function.branch = f"branch{len(self.branches)}", True
        self.branches.append(function)
        return function

    def copy(self, var: Var, node: fx.Node) -> Var:
        """A call's results share no memory. This costs nothing where the value has its own."""
        strides = sizes.row_major(var.shape) if var.order is None else var.strides
        result = Var(var.shape, var.dtype, strides, device=var.device)
        attrs = {"keywords": ("memory_format",)}
        self.function.ops.append(
            Op("aten.clone.default", (var, None), [result], attrs, _location("clone", node))
        )
        return result

    def operator(self, node: fx.Node, op: OpOverload) -> None:
        formals = schema_of(op).arguments
        given = schemas.arguments(op, node.args, node.kwargs)
        args, example = self.argument(given), _example(node)
        is_proved = op is torch.ops.aten._assert_scalar.default and args[0] is True
        if is_proved or op is torch.ops.aten._assert_tensor_metadata.default:  # tracing checked it
            return
        reads_argument = op is _ITEM and given[0].op == "placeholder"
        if reads_argument and dynamo.may_be_a_float(_example(given[0])):
            self.emit(node, "builtins.float", args, example, {})
            return
        attrs: dict[str, Any] = {
            "keywords": tuple(formal.name for formal in formals if formal.kwarg_only),
            "writes": schemas.writes(op, args),
            "effects": schemas.effects(op, args),
        }
        if not schema_of(op).returns:
            example = ()
        aliases = schemas.aliases(op, len(calls.leaves(example)))
        attrs["aliases"] = aliases if any(i >= 0 for i in aliases) else None
        if attrs["writes"]:
            attrs["pointwise"] = schemas.rejects_overlap(op)
            is_in_place = attrs["pointwise"] and attrs["writes"] == (0,)
            if not (is_in_place and pure_forms.would_grow(args[0], args[1:])):  # then ATen raises
                attrs |= pure_forms.attributes(op, given, example, self.pure_types)
        self.locate(op, args, example)
        if "as_strided" in op.__name__ and given[-1] is not None and args[0] in self.borrowed:
            dynamo.guard_storage_offsets()
            self.origins[args[0]] = int(self.origins[args[0]])
        if self.is_joint and (attrs["writes"] or attrs["effects"]):
            attrs["phase"] = self.phase
        if checkpoints.is_collective(node):
            attrs |= _only_for(node.meta.get("reach", 0))
        self.emit(node, str(op), args, example, {k: v for k, v in attrs.items() if v})

    def locate(self, op: OpOverload, args: tuple[Any, ...], example: Any) -> None:
        """Write out a slice's length and offset if data gives them: torch has only new symbols."""
        if op not in _WINDOWS or args[0] not in self.origins:
            return
        base, axis, start, *rest = args
        first = views.start_of(start, base.shape[axis])
        if self.symbols.find(example.storage_offset()) is None:
            offset = base.offset + sizes.minimum(first, base.shape[axis]) * base.strides[axis]
            self.symbols.define(example.storage_offset() - self.origins[base], offset)
        if rest and self.symbols.find(example.shape[axis]) is None:
            end, step = rest
            last = base.shape[axis] if end in (None, sys.maxsize) else end
            last = sizes.minimum(views.start_of(last, base.shape[axis]), base.shape[axis])
            length = sizes.maximum(sizes.ceildiv(last - first, step), 0)
            self.symbols.define(example.shape[axis], length)

    def emit(
        self, node: fx.Node, name: str, args: tuple[Any, ...], example: Any, attrs: dict[str, Any]
    ) -> None:
        leaves = calls.leaves(example)
        count = len(self.symbols.symints)
        bases = [args[i] if i >= 0 else None for i in attrs.get("aliases", [-1] * len(leaves))]
        results = [self.var(leaf, base) for leaf, base in zip(leaves, bases, strict=True)]
        if len(self.symbols.symints) > count:
            attrs["reveals"] = None
        if policy := _RECOMPUTE.get(getattr(node.meta.get("recompute"), "name", "")):
            attrs["recompute"] = "never" if _feeds_later_checkpoint(node) else policy
        short = name.split(".")[1].strip("_").removeprefix("native_")
        self.function.ops.append(Op(name, args, results, attrs, _location(short, node)))
        seen = (var if var is None or var.expr is None else var.expr for var in results)
        self.values[node] = _nested_like(example, seen)


def _nested_like(data: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(data, list | tuple):
        return tuple(_nested_like(item, leaves) for item in data)
    return next(leaves)
