"""Builds graphs, folding what is trivial and reusing what has been built already."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch_mlir import ir

from . import dtypes, ops, sizes, table
from .dtypes import DType
from .graph import Graph, Node, Value
from .schema import Number
from .sizes import Shape, Size


def constant_of(value: Value) -> Number | None:
    return value.node.value if isinstance(value.node, ops.Constant) else None


class Builder:
    """Appends to `graph`. New nodes get the location `loc` and the attributes `marks`.

    Marks are the attributes that any node may have. Only one that can fail takes `may_fail`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.loc: ir.Location | None = None
        self.marks: dict[str, Any] = {}
        self._built: dict[tuple[Any, ...], Node] = {}

    def add(self, node: Node) -> list[Value]:
        """Append `node` and give its results, unless an equal one without effects exists."""
        own = repr(sorted(node.attrs.items()))
        node.loc = self.loc
        node.attrs |= self.marks
        if node.may_fail and not node.can_fail:
            node.may_fail = False
        if node.is_fence:
            self._built.clear()  # it may change what they were computed from
        elif not node.has_effects and not node.traits.is_unique:
            types = [value.signature for value in node.outputs]
            key = (node.op, own, self.marks.get("recompute"), *node.inputs, *types)
            known = self._built.setdefault(key, node)
            if known is not node:
                return known.outputs
        self.graph.nodes.append(node)
        return node.outputs

    def discard(self, count: int) -> None:
        """Keep only the first `count` nodes. One that draws or may fail is never dead code."""
        dropped = set(self.graph.nodes[count:])
        if dropped:
            del self.graph.nodes[count:]
            self._built = {key: node for key, node in self._built.items() if node not in dropped}

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """For nodes whose indices are valid by construction, and which so are free to move."""
        marks = self.marks
        self.marks = {name: mark for name, mark in marks.items() if name != "may_fail"}
        try:
            yield
        finally:
            self.marks = marks

    def _one(self, node: Node) -> Value:
        return self.add(node)[0]

    def constant(self, value: Number, shape: Shape, dtype: DType) -> Value:
        value = _as_element(value, dtype)
        return self._one(ops.Constant([], [Value(tuple(shape), dtype)], value=value))

    def iota(self, expr: Size, shape: Shape, dtype: DType = dtypes.I64) -> Value:
        if isinstance(expr, int):
            return self.constant(expr, shape, dtype)
        return self._one(ops.Iota([], [Value(tuple(shape), dtype)], expr=expr))

    def elementwise(self, fn: str, *operands: Value | Number) -> Value:
        """Tensor operands have one shape already. A number takes the type of its neighbours."""
        shape = next(x.shape for x in operands if isinstance(x, Value))
        data = operands[1:] if fn == "where" else operands
        dtype = next(x.dtype for x in data if isinstance(x, Value))
        inputs = [x if isinstance(x, Value) else self.constant(x, shape, dtype) for x in operands]
        known = [constant_of(x) for x in inputs]
        if fn == "where" and (known[0] is not None or inputs[1] is inputs[2]):
            return inputs[1] if known[0] else inputs[2]
        if fn in ("mul", "div") and known[1] == 1:  # x * 1 = x / 1 = x
            return inputs[0]
        if fn == "mul" and known[0] == 1:
            return inputs[1]
        if fn in ("add", "sub") and known[1] == 0 and dtype.is_integer:  # but -0.0 + 0.0 = 0.0
            return inputs[0]
        result = dtypes.BOOL if table.FUNCTIONS[fn].predicate else dtype
        return self._one(ops.Elementwise(inputs, [Value(shape, result)], fn=fn))

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.dtype is dtype:
            return x
        if isinstance(x.node, ops.Cast) and _is_exact(x.node.input.dtype, x.dtype):
            return self.cast(x.node.input, dtype)
        if x.node and x.node.role == "view" and _is_widened(x, dtype):
            narrow = self.cast(x.node.inputs[0], dtype)
            if isinstance(x.node, ops.View):
                return self.view(narrow, x.shape, x.node.map)
            return self.reshape(narrow, x.shape)
        if (known := constant_of(x)) in (0, 1) and str(known) != "-0.0":
            return self.constant(known or 0, x.shape, dtype)
        return self._one(ops.Cast([x], [Value(x.shape, dtype)]))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self._one(ops.Bitcast([x], [Value(x.shape, dtype)]))

    def philox(self, state: Value, position: Size, shape: Shape) -> Value:
        return self._one(ops.Philox([state], [Value(tuple(shape), dtypes.U32)], position=position))

    def draw(self, count: Size, threshold: int | None = None) -> Value:
        if threshold is None:
            return self._one(ops.Draw([], [Value((count,), dtypes.U32)], count=count))
        shape = (sizes.ceildiv(count, 8),)
        return self._one(ops.Draw([], [Value(shape, dtypes.U8)], count=count, threshold=threshold))

    def view(self, x: Value, shape: Shape, index: Sequence[Size]) -> Value:
        """`x[index]`, where `index` is in terms of `sizes.dims(len(shape))`."""
        shape, ranges = tuple(shape), sizes.dim_ranges(tuple(shape))
        unit = {name: 0 for name, size in ranges.items() if size == 1}
        index = tuple(
            0 if size == 1 else sizes.substitute(entry, unit, ranges)
            for entry, size in zip(index, x.shape, strict=True)
        )
        if shape == x.shape and index == identity(shape):
            return x
        if (known := constant_of(x)) is not None:
            return self.constant(known, shape, x.dtype)
        inner = {f"d{axis}": entry for axis, entry in enumerate(index)}
        if isinstance(x.node, ops.Iota):
            return self.iota(sizes.substitute(x.node.expr, inner, ranges), shape, x.dtype)
        if isinstance(x.node, ops.View):
            composed = [sizes.substitute(entry, inner, ranges) for entry in x.node.map]
            return self.view(x.node.input, shape, composed)
        return self._one(ops.View([x], [Value(shape, x.dtype)], map=index))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Expand axes of size 1, and add axes in front."""
        if x.shape == tuple(shape):
            return x
        return self.view(x, shape, sizes.dims(len(shape))[len(shape) - x.rank :])

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        """Axis i of the result is axis order[i] of `x`."""
        names = sizes.dims(x.rank)
        index = [names[order.index(axis)] for axis in range(x.rank)]
        return self.view(x, tuple(x.shape[axis] for axis in order), index)

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        index = list(sizes.dims(x.rank))
        index[axis] = index[axis] * step + start
        return self.view(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]), index)

    def reshape(self, x: Value, shape: Shape) -> Value:
        shape = tuple(shape)
        x = x.under(ops.Reshape)
        if x.shape == shape:
            return x
        if ((known := constant_of(x)) is not None or 0 in shape) and x.is_generated:
            return self.constant(known if known is not None else 0, shape, x.dtype)
        if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
            kept = iter(d for d, n in zip(sizes.dims(len(shape)), shape, strict=True) if n != 1)
            return self.view(x, shape, [0 if n == 1 else next(kept) for n in x.shape])
        return self._one(ops.Reshape([x], [Value(shape, x.dtype)]))

    def pad(self, x: Value, shape: Shape, index: Sequence[Size], value: Number) -> Value:
        shape, ranges = tuple(shape), sizes.dim_ranges(tuple(shape))
        if 0 in x.shape:
            return self.constant(value, shape, x.dtype)
        if all(sizes.is_below(i, n, ranges) for i, n in zip(index, x.shape, strict=True)):
            return self.view(x, shape, index)
        fill = _as_element(value, x.dtype)
        return self._one(ops.Pad([x], [Value(shape, x.dtype)], map=tuple(index), value=fill))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        kept = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        if len(kept) == 1:
            return kept[0]
        shape = list(kept[0].shape)
        shape[axis] = sum((part.shape[axis] for part in kept), start=0)
        return self._one(ops.Concat(list(kept), [Value(tuple(shape), kept[0].dtype)], axis=axis))

    def gather(self, x: Value, indices: Sequence[Value], index: Sequence[Size]) -> Value:
        result = Value(indices[0].shape, x.dtype)
        return self._one(ops.Gather([x, *indices], [result], map=tuple(index)))

    def scatter(
        self,
        base: Value,
        source: Value,
        indices: Sequence[Value],
        index: Sequence[Size],
        combine: str = "set",
    ) -> Value:
        if 0 in source.shape:
            return base
        inputs, result = [base, source, *indices], Value(base.shape, base.dtype)
        return self._one(ops.Scatter(inputs, [result], map=tuple(index), combine=combine))

    def reduce(self, kind: str, x: Value, axes: Iterable[int]) -> list[Value]:
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        outputs = [Value(shape, x.dtype) for _ in table.REDUCTIONS[kind].results]
        if not axes and len(outputs) == 1:
            return [x]
        return self.add(ops.Reduce([x], outputs, kind=kind, axes=axes))

    def scan(self, kind: str, x: Value, axis: int, reverse: bool = False) -> Value:
        if x.shape[axis] == 1:
            return x
        return self._one(
            ops.Scan([x], [Value(x.shape, x.dtype)], kind=kind, axis=axis, reverse=reverse)
        )

    def pack_bits(self, x: Value) -> Value:
        return self._one(ops.PackBits([x], [Value((sizes.ceildiv(x.numel, 8),), dtypes.U8)]))

    def unpack_bits(self, x: Value, count: Size) -> Value:
        return self._one(ops.UnpackBits([x], [Value((count,), dtypes.BOOL)]))

    def place(self, x: Value, strides: Shape, owner: int | None = None) -> Value:
        return self._one(ops.Place([x], [x.like(tuple(strides))], owner=owner))

    def alias(self, x: Value, shape: Shape, strides: Shape, offset: Size = 0) -> Value:
        if (tuple(shape), tuple(strides), offset) == (x.shape, x.strides, 0):
            return x
        result = Value(tuple(shape), x.dtype, tuple(strides), device=x.device)
        return self._one(ops.Alias([x], [result], offset=offset))

    def copy(self, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Append `node` of another graph, on new operands. It takes this builder's marks."""
        clone = node.clone(list(inputs))
        for key in Node.attributes:
            clone.attrs.pop(key, None)
        return self.add(clone)


Rule = Callable[[Builder, Node, list[Value]], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule, new: dict[Value, Value] | None = None) -> Graph:
    """A new graph, in which `rule(builder, node, new operands)` has replaced each node.

    Where the rule returns None the node is kept. Duplicates and dead nodes are dropped.
    `new` is filled with the counterpart of each value.
    """
    inputs = [value.like() for value in graph.inputs]
    result = Graph(graph.name, inputs, [], [], graph.attrs, graph.result_attrs, graph.loc)
    builder, new = Builder(result), {} if new is None else new
    new.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        builder.loc = node.loc
        builder.marks = {key: node.attrs[key] for key in Node.attributes if key in node.attrs}
        operands = [new[value] for value in node.inputs]
        replaced = rule(builder, node, operands)
        outputs = builder.copy(node, operands) if replaced is None else replaced
        new.update(zip(node.outputs, outputs, strict=True))
    result.outputs = [new[value] for value in graph.outputs]
    result.prune()
    return result


def _as_element(value: Number, dtype: DType) -> Number:
    """An integer wraps around, as it does in torch."""
    if dtype.is_integer:
        return (int(value) - int(dtype.lowest)) % (1 << dtype.bits) + int(dtype.lowest)
    return float(value) if dtype.is_float else bool(value)


def identity(shape: Shape) -> Shape:
    """The index map that changes nothing."""
    return tuple(0 if n == 1 else d for d, n in zip(sizes.dims(len(shape)), shape, strict=True))


def _is_widened(x: Value, dtype: DType) -> bool:
    """Whether it is a view of an exact cast from that type."""
    while x.node and x.node.role == "view":
        x = x.node.inputs[0]
    cast = x.made_by(ops.Cast)
    return cast is not None and cast.input.dtype is dtype and _is_exact(dtype, x.dtype)


def _is_exact(source: DType, target: DType) -> bool:
    """Whether a cast keeps every value, so that a second cast could start from `source`."""
    if source.is_float:
        return target.is_float and target.bits > source.bits
    return source is dtypes.BOOL or (
        target.is_integer and target.lowest <= source.lowest and source.highest <= target.highest
    )
