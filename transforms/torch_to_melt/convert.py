"""The pass: applies rules, calls what no rule covers, and keeps eager's layouts at the boundary."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from ...dialects import dtypes, ops, schema, serialize, sizes, table, torch_ir
from ...dialects.builder import Builder
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Graph, Tagged, Value
from ...dialects.sizes import Expr
from ...dialects.torch_ir import Function, Op, Var
from ...dialects.torch_ir import serialize as torch_serialize
from .. import functionalize, writes
from ..analysis import layout
from ..analysis.effects import is_fence
from ..base import Pass
from . import complex_numbers, rules
from .complex_numbers import Pair
from .rejections import RunTimeChecks, is_rejected
from .tensor import Decline, Tensor

_OPERAND = Tagged("operand", 0)
_TARGET = Tagged("device", "target")
_NUMBERS = {"float": dtypes.F64, "number": dtypes.F64, "int": dtypes.I64, "bool": dtypes.BOOL}
_ITEMS = ("aten._local_scalar_dense.default", "builtins.float")
_CHANGING_VIEWS = ("view_as_complex", "view_as_real", "_conj", "_neg_view")  # of type, or of sign
_UPDATING = (
    "native_batch_norm",
    "_batch_norm_with_update",
    "rrelu_with_noise",
    "_native_batch_norm_legit",
    "_foreach_",
    "polygamma_",
)


@dataclass(frozen=True)
class ConvertTorchToMelt(Pass):
    """Expand ATen operators into `melt` primitives; any other becomes a `melt.call`.

    It needs a functionalized function in the `torch` dialect.

        %y = aten.add %x, %bias, 1
    becomes
        %wide = "melt.view"(%bias) {map = ["d1"]}
        %y = "melt.elementwise"(%x, %wide) {fn = "add"}

    The operands of calls, and the function's results, go through a `melt.place`, which puts them in
    memory with the strides that eager gives them.
    """

    name = "convert-torch-to-melt"

    def run(self, module: ir.Operation) -> None:
        for function in torch_serialize.functions(module):
            source = torch_serialize.read(function)
            functionalize.verify(source)
            serialize.replace(function, _Converter(source).run())


def _marks(function: Function) -> Iterator[dict[str, Any]]:
    """For each operation, the attributes that the nodes of its expansion are to have.

    A backward's indices have been checked by its forward. Its errors matter only if it has effects
    that they must be in order with.
    """
    tangents = set(function.inputs) - set(function.inputs[: function.forward_inputs])
    has_late_effects = any(op.phase == "backward" for op in function.ops)
    phase = "forward"
    for op in function.ops:
        if not tangents.isdisjoint(torch_ir.vars_in(op.args)):
            phase = "backward"
        phase = op.phase or phase
        marks: dict[str, Any] = {"recompute": op.recompute} if op.recompute else {}
        is_checked = not op.base_name.startswith("_unsafe_") and op.base_name != "size"
        if is_checked and phase == "forward":
            marks["may_fail"] = None
        elif is_checked and has_late_effects:
            marks["may_fail"] = "backward"
        yield marks


def _is_covered(op: Op) -> bool:
    """Whether a rule for its name may expand it."""
    is_unsized = op.reveals and op.base_name != "index"  # whose rule calls `nonzero`
    if is_unsized or "out" in op.keywords or is_rejected(op):
        return False
    if op.updates and not op.base_name.startswith(_UPDATING):
        return False
    return all(var.is_generated for var in op.results if var)


def _as_real(z: Value) -> Value:
    return Value((*z.shape, 2), complex_numbers.PARTS[z.dtype], (*(2 * n for n in z.strides), 1))


class _Converter:
    def __init__(self, source: Function) -> None:
        self.source = source
        self.values = {var: var.to_value() for var in source.inputs}
        inputs = list(self.values.values())
        self.graph = Graph(source.name, inputs, [], [], source.attrs, source.result_attrs)
        self.graph.loc = source.loc
        self.b = Builder(self.graph)
        self.arguments = set(source.inputs)
        self.owned: dict[Var, Value] = {}
        self.owners = itertools.count()
        fences = [i for i, op in enumerate(source.ops) if is_fence(op)]
        self.fenced = set(source.ops[: max(fences, default=0)])  # those that a fence follows
        self.aliases: dict[Var, Var] = {}
        self.holders: dict[Var, Var] = {}  # the 0-d tensor that a number was read from
        self.pairs: dict[Var, Pair] = {}  # the parts of the complex tensors that rules have given
        self.locations: dict[Var, ir.Location | None] = {}
        self.bases: dict[Var, Var] = {}  # the tensor whose memory a view has in eager
        self.facts: dict[tuple[str, Value], Any] = {}
        self.checks = RunTimeChecks(self.b, self.values, self.holders)

    def run(self) -> Graph:
        for op, marks in zip(self.source.ops, _marks(self.source), strict=True):
            self.b.loc, self.b.marks = op.loc, marks
            try:
                results = self.convert(op)
                for var, value in zip(op.results, results, strict=True):
                    if var and value:
                        self.values[var], self.locations[var] = value, op.loc
                    if var and op.aliases is not None and isinstance(op.args[0], Var):
                        self.bases[var] = self.bases.get(op.args[0], op.args[0])
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise Diagnostic(f"cannot convert '{op.name}': {error}", op.loc) from error
        self.b.marks = {}
        self.graph.outputs = [self.output(data) for data in self.source.outputs]
        graph = writes.sink(self.graph)
        graph.prune()
        return graph

    def convert(self, op: Op) -> Sequence[Value | None]:
        types = [var.to_value() for var in op.results if var]
        if op.name == torch_ir.CONSTANT:
            return self.b.add(ops.Global([], types, key=str(op.args[0])))
        if op.name == torch_ir.COLLECTIVE:
            return self.collective(op)
        if op.writes:
            self.b.marks = {}
            return self.b.add(ops.Store([self.values[x] for x in op.args[:2]], [], phase=op.phase))
        if op.name == table.ASSIGN_DATA:
            self.b.marks = {}
            inputs, args = [self.output(op.args[1])], (op.args[0], _OPERAND)
            call = ops.Call(inputs, [], target=op.name, args=args)
            call.effects, call.phase = op.effects, op.phase
            return self.b.add(call)
        x = op.args[0] if op.name in _ITEMS else None
        if isinstance(x, Var) and x.is_generated and not x.shape:
            self.holders.update(dict.fromkeys(filter(None, op.results), x))
        if op.name == torch_ir.ALIAS:
            (result,) = filter(None, op.results)
            self.aliases[result] = op.args[0]
            return [self.alias(self.memory(op.args[0]), result)]
        try:
            if complex_numbers.covers(op):
                return [self.expand_complex(op)]
            results = [x.value if x is not None else None for x in self.expand(op)]
        except Decline:
            return self.view_in_memory(op) if op.aliases is not None else self.call(op)
        if op in self.fenced and op.aliases is None:
            pairs = zip(results, op.results, strict=True)
            return [self.apart(x, var) if x and var else None for x, var in pairs]
        return results

    def helper(self, target: str, x: Value, result: Value, *args: Any) -> Value:
        """A call that is no operator of the program's."""
        return self.b.add(ops.Call([x], [result], target=target, args=(_OPERAND, *args)))[0]

    def apart(self, value: Value, var: Var) -> Value:
        """A copy that has folded to its source would show what a fence writes to that."""
        if layout.under_views(value)[0].node:
            return value
        return self.b.place(value, var.strides, owner=next(self.owners))

    def collective(self, op: Op) -> list[Value]:
        x, (result,) = self.values[op.args[0]], filter(None, op.results)
        splits = {k: schema.to_shape(op.attrs[k]) for k in ("sends", "receives") if k in op.attrs}
        payload = self.b.place(x, sizes.row_major(x.shape))
        return self.b.add(
            ops.Collective.of([payload], [Value(result.shape, result.dtype)], op.attrs | splits)
        )

    def alias(self, memory: Value, view: Var) -> Value:
        old, new, offset = memory.dtype, view.dtype, view.offset
        if old is not new:  # only ATen can give memory another type
            unit = max(old.bytes, new.bytes)
            start, end = view.bytes[0] // unit * unit, sizes.ceildiv(view.bytes[1], unit) * unit
            if 0 in view.shape:  # the memory may have no element at its offset
                start = end = offset = 0
            flat = self.b.alias(memory, ((end - start) // old.bytes,), (1,), start // old.bytes)
            retyped = Value(((end - start) // new.bytes,), new, device=memory.device)
            memory = self.helper(table.RETYPE, flat, retyped, Tagged("dtype", new.torch))
            offset -= start // new.bytes
        return self.b.alias(memory, view.shape, view.strides, offset)

    def expand(self, op: Op) -> Sequence[Tensor | None]:
        wanted = len(op.results)
        if op.effects == "random":
            if op.updates == (0,) and op.pure and len(op.results) == 2:
                # The rule of a pure form also serves the operator that fills its first operand.
                op = op.clone(name=op.pure, results=op.results[1:], updates=())
            if op.phase:
                self.b.marks["phase"] = op.phase
        rule = rules.find(op)
        if rule is None or not _is_covered(op):
            raise Decline
        args = torch_ir.map_vars(op.args, self.tensor)
        with self.attempt(op) as context:
            results = context.apply(rule, args)
        self.checks.add(op)
        return [None] * (wanted - len(results)) + results

    @contextlib.contextmanager
    def attempt(self, op: Op) -> Iterator[rules.Context]:
        """What a rule has built is dropped if it declines."""
        count = len(self.graph.nodes)
        try:
            yield rules.Context(self.b, op, self.argument_under, self.facts)
        except Decline:
            self.b.discard(count)
            raise

    def argument_under(self, var: Var) -> Value | None:
        base = self.bases.get(var, var)
        return self.values[base] if base in self.arguments else None

    def expand_complex(self, op: Op) -> Value:
        """The value of a complex result is its memory, which is pruned unless it is read."""
        (var,), is_view = filter(None, op.results), op.aliases is not None
        is_plain_view = is_view and op.base_name not in _CHANGING_VIEWS
        if is_plain_view and op.args[0] not in self.pairs:
            raise Decline
        with self.attempt(op) as context:
            found = complex_numbers.expand(context, torch_ir.map_vars(op.args, self.parts))
        if op in self.fenced and not is_view:
            found = self.parts_apart(found)
        if isinstance(found, Tensor):
            return found.value
        self.pairs[var] = found
        return self.complex_memory(var)

    def parts(self, var: Var) -> Any:
        """An operand as the rules for complex numbers see it."""
        if not complex_numbers.is_complex(var):
            return self.tensor(var)
        if var in self.pairs:
            return self.pairs[var]
        parts = self.helper(table.AS_REAL, self.values[var], _as_real(self.values[var]))
        return Pair.of_last_axis(Tensor(self.b, parts))

    def parts_apart(self, found: Pair | Tensor) -> Pair | Tensor:
        def apart(x: Tensor) -> Tensor:
            return x.wrap(self.apart(x.value, Var(x.shape, x.dtype, sizes.row_major(x.shape))))

        return apart(found) if isinstance(found, Tensor) else found.map(apart)

    def complex_memory(self, var: Var) -> Value:
        """New memory that holds a pair."""
        whole = Value(var.shape, var.dtype, None if var.order is None else var.strides)
        parts = self.pairs[var].along_last_axis().value
        memory = self.b.place(parts, _as_real(whole).strides, owner=next(self.owners))
        return self.helper(table.AS_COMPLEX, memory, whole)

    def tensor(self, var: Var) -> Any:
        """An operand as rules see it."""
        if var.is_generated:
            return Tensor(self.b, self.values[var])
        if var.expr is not None:
            return var.expr
        if (holder := self.holders.get(var)) is not None:
            return Tensor(self.b, self.values[holder], weak=True)
        dtype = _NUMBERS.get(var.kind, var.dtype)
        if not dtype.is_generated or var.shape or var.device not in ("", "cpu"):
            raise Decline
        args = (Tagged("dtype", dtype.torch), _TARGET)
        value = self.helper(table.SCALAR, self.values[var], Value((), dtype), *args)
        return Tensor(self.b, value, weak=not var.is_tensor)

    def memory(self, var: Var) -> Value:
        """An operand as calls see it."""
        value = self.values[var]
        return self.b.place(value, var.strides) if var.is_generated else value

    def view_in_memory(self, op: Op) -> Sequence[Value | None]:
        """A view that no rule takes. A call must not return memory that it does not own."""
        source, results = op.args[0], [var for var in op.results if var]
        value = self.memory(source)
        is_plain = op.base_name not in ("_conj", "_neg_view") and not op.reveals
        is_laid_out = value.strides == source.strides and not source.device
        if is_plain and is_laid_out and all(var.dtype is source.dtype for var in results):
            return [
                self.b.alias(value, v.shape, v.strides, v.offset - source.offset) for v in results
            ]
        dense = [Var(v.shape, v.dtype, sizes.row_major(v.shape), 0, v.device) for v in results]
        if op.name.startswith("aten."):
            name = f"aten.{op.base_name}_copy.{op.name.rpartition('.')[2]}"
            return self.call(op.clone(name=name, results=dense))
        pairs = zip(filter(None, self.call(op)), dense, strict=True)
        return [self.helper("aten.clone.default", view, var.to_value()) for view, var in pairs]

    def call(self, op: Op) -> Sequence[Value | None]:
        inputs: list[Value] = []
        writes: list[int] = []

        def encode(data: Any, is_written: bool) -> Any:
            if type(data) is tuple:
                return tuple(encode(item, is_written) for item in data)
            if isinstance(data, Var):
                if is_written:
                    writes.append(len(inputs))
                inputs.append(self.memory(data))
                return Tagged("operand", len(inputs) - 1)
            return Tagged("size", str(data)) if isinstance(data, Expr) else data

        args = [encode(arg, i in op.updates) for i, arg in enumerate(op.args)]
        if op.base_name.startswith("as_strided"):  # ATen counts offsets from the storage's start
            x = inputs[0]
            inputs[0] = self.helper(table.COPY, x, x.like(), encode(x.strides, False))
        count, types = len(args) - len(op.keywords), [var.to_value() for var in op.results if var]
        call = ops.Call(inputs, types, target=op.name, args=tuple(args[:count]))
        call.effects, call.phase, call.writes = op.effects, op.phase, tuple(writes)
        named = zip(op.keywords, args[count:], strict=True)
        if kwargs := {name: data for name, data in named if data is not None}:
            call.kwargs = kwargs
        returned = op.results[: len(op.results) - len(writes)]
        if None in returned:
            call.results = tuple(i for i, var in enumerate(returned) if var)
        values = iter(self.b.add(call))
        return [next(values) if var else None for var in op.results]

    def output(self, data: Any) -> Value:
        if type(data) in (int, Expr):
            return self.b.add(ops.Size([], [Value((), dtypes.OBJECT, expr=data)]))[0]
        if type(data) in (bool, float):
            name, result = f"builtins.{type(data).__name__}", Value((), dtypes.OBJECT)
            return self.b.add(ops.Call([], [result], target=name, args=(data,)))[0]
        if not isinstance(data, Var):
            raise Diagnostic("a result must be a tensor or a number", self.source.loc)
        self.b.loc = self.locations.get(data)
        if data in self.aliases:
            return self.alias(self.own(self.aliases[data]), data)
        return self.own(data)

    def own(self, var: Var) -> Value:
        value = self.values[var]
        if var in self.arguments or not var.is_tensor or var.device != value.device:
            return value
        if var in self.pairs and var not in self.owned and var.order is not None:
            self.owned[var] = self.complex_memory(var)
        if var not in self.owned:
            self.owned[var] = self.b.place(value, var.strides, owner=next(self.owners))
        return self.owned[var]
