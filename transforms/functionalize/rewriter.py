"""Replays a function with each write as a new value, which is carried up through the views."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...dialects import dtypes, sizes, table, torch_ir
from ...dialects.diagnostics import Diagnostic
from ...dialects.graph import Tagged
from ...dialects.torch_ir import ALIAS, WRITE_BACK, Function, Op, Unsupported, Var
from . import collisions
from .collisions import INDEXED
from .eager import Eager

_RESHAPES = (
    *("alias", "detach", "lift_fresh", "prims.view_of", "set_"),
    *("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"),
)
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
_STRIDED = ("as_strided", "as_strided_", "prims.as_strided", "resize_", "resize_as_")
_REINTERPRETING = {
    "_conj": "_conj",
    "_neg_view": "_neg_view",
    "view_as_real": "view_as_complex",
    "view_as_complex": "view_as_real",
}
_CANONICAL = {
    "aten._unsafe_view.default": "aten.view.default",
    "prims.view_of.default": "aten.alias.default",
    "aten.unsafe_split.Tensor": "aten.split.Tensor",
    "aten.unsafe_split_with_sizes.default": "aten.split_with_sizes.default",
}
_COPY = "aten.copy.default"


def _dense(var: Var) -> Var:
    strides = var.strides if var.order is not None else sizes.row_major(var.shape)
    return replace(var, strides=strides, offset=0)


class Rewriter:
    def __init__(self, source: Function, remove_views: bool) -> None:
        self.source, self.remove_views = source, remove_views
        self.ops: list[Op] = []
        self.tensors = {var: Eager(var, var) for var in source.inputs}
        self.arguments = set(self.tensors.values())
        self.unsaved: dict[Eager, None] = {}  # the roots that the current operation has written
        self.assigned: dict[int, tuple[Eager, Op]] = {}  # what the caller has as `.data`, by slot
        self.current = Op("", (), [])

    def run(self) -> Function:
        for op in self.source.ops:
            self.current = op
            try:
                if op.name == table.ASSIGN_DATA:
                    self.assign_data(op, self.tensors[op.args[1]])
                elif op.name == table.RESIZE_STORAGE:
                    self.resize_storage(op)
                elif op.operands_at(op.writes):
                    self.mutation(op)
                    self.write_back()
                else:
                    self.computation(op)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Diagnostic(f"'{op.name}' has invalid operands: {error}", op.loc) from error
        self.current = Op("", (), [], loc=self.source.loc)
        returned = {self.tensors[v] for v in self.source.outputs if isinstance(v, Var)}
        shared = Counter(tensor.root for tensor in returned)
        shared.update(tensor.root for tensor, _ in self.assigned.values())
        results = functools.cache(lambda tensor: self.output(tensor, shared[tensor.root]))
        outputs = [
            results(self.tensors[data]) if isinstance(data, Var) else data
            for data in self.source.outputs
        ]
        return replace(self.source, ops=self.ops, outputs=outputs)

    def emit(self, name: str, args: Sequence[Any], like: Var) -> Var:
        result = replace(like)
        self.ops.append(self.current.related(name, args, [result], "recompute"))
        return result

    def emit_view(self, name: str, args: Sequence[Any], like: Var) -> Var:
        result = self.emit(name, args, like)
        self.finish_view(self.ops[-1], is_eager=False)
        return result

    def finish_view(self, op: Op, is_eager: bool) -> None:
        """Unless `is_eager`, the strides of its results are not those that the view would have.

        That is harmless for a type that kernels index, but a view of any other must then copy.
        """
        op.name = _CANONICAL.get(op.name, op.name)
        op.aliases = (0,) * len(op.results)
        if op.name.startswith("aten."):
            stem = op.base_name.removesuffix("_")  # `t_` changes only the tensor's metadata
            if self.remove_views or not (is_eager or op.args[0].is_generated):
                stem += "_copy"
                op.aliases = None
                for var in filter(None, op.results):
                    var.strides, var.offset = sizes.row_major(var.shape), 0
            op.name = f"aten.{stem}.{op.name.rpartition('.')[2]}"

    def values(self, data: Any) -> Any:
        return torch_ir.map_vars(data, lambda var: self.read(self.tensors[var]))

    def read(self, tensor: Eager) -> Var:
        """The present elements of `tensor`: a view is taken again if its root has changed."""
        stale = []
        link = tensor
        while link.parent and link.version != link.root.version:
            stale.append(link)
            link = link.parent
        for link in reversed(stale):
            assert link.op and link.parent
            link.value = self.take_view(link.op, link.parent.value)[link.position]
            link.version = link.root.version
        return tensor.value

    def take_view(self, op: Op, source: Var) -> list[Var]:
        results = [replace(var) for var in op.results if var]
        args = (source, *self.values(op.args[1:]))
        self.ops.append(op.clone(args=args, results=[*results], phase=None))
        is_eager = (source.strides, source.offset) == (op.args[0].strides, op.args[0].offset)
        self.finish_view(self.ops[-1], is_eager)
        return results

    def computation(self, op: Op) -> None:
        aliases = set(op.aliases or [-1])
        if op.base_name == "set_" and aliases == {1}:
            op, aliases = Op("aten.alias.default", op.args[1:], op.results, {}, op.loc), {0}
        if aliases == {0}:
            self.view(op)
        elif op.name == _COPY and (var := op.results[0]):
            destination, source = self.values(op.args[:2])
            self.tensors[var] = Eager(var, self.copy(destination, source, var))
        elif aliases <= {-1}:
            self.ops.append(op.clone(args=self.values(op.args), writes=()))
            self.tensors.update({var: Eager(var, var) for var in op.results if var})
        else:
            raise Diagnostic(f"'{op.name}' must be a view of its first operand only", op.loc)

    def view(self, op: Op) -> None:
        parent, var = self.tensors[op.args[0]], op.results[0]
        assert var
        if op.base_name in _STRIDED and not parent.is_plain:
            raise Unsupported(f"cannot compile '{op.name}' of a reinterpreted tensor", op.loc)
        if op.name == ALIAS or op.base_name in _STRIDED:
            parent = parent.root  # these address memory, so they can reach outside their operand
            is_inside = sizes.is_nonnegative(parent.var.bytes[1] - var.bytes[1])
            if op.base_name.startswith("resize") and not is_inside:
                grown = (self.read(parent), var.shape, None)
                self.tensors[var] = Eager(var, self.emit("aten.resize.default", grown, var))
                self.ops[-1].keywords = ("memory_format",)
                return
            args = (parent.var, var.shape, var.strides, var.offset)
            if var.dtype is parent.var.dtype:
                op = op.clone(name="aten.as_strided.default", args=args)
        is_plain = parent.is_plain and op.base_name not in _REINTERPRETING
        is_plain = is_plain and var.dtype is parent.var.dtype
        is_lazy = parent.is_lazy or op.base_name in ("_conj", "_neg_view")
        version = parent.root.version
        for i, value in enumerate(self.take_view(op, self.read(parent))):
            result = op.results[i]
            assert result
            self.tensors[result] = Eager(result, value, parent, op, i, version, is_plain, is_lazy)

    def mutation(self, op: Op) -> None:
        targets = [self.tensors[var] for var in op.operands_at(op.writes)]
        if op.base_name.startswith("_foreach_") and collisions.is_sequential(self.tensors, op):
            for i in range(len(targets)):
                args = tuple(arg[i : i + 1] if type(arg) is tuple else arg for arg in op.args)
                self.mutation(replace(op, args=args))
            return
        aliases = (-1,) * len(op.results) if op.aliases is None else op.aliases
        for var, i in zip(op.results, aliases, strict=True):
            if var and i >= 0:
                tensor = self.tensors[var] = self.tensors[op.args[i]]
                if var.shape != tensor.var.shape and i > 0 and tensor in targets:
                    self.tensors[var] = Eager(var, var)  # `out=` has resized its operand
                    targets[targets.index(tensor)] = self.tensors[var]
        self.ops += collisions.assertions(self.tensors, op, targets, self.source.hints)
        new = [_dense(t.var) if t.parent else replace(t.var) for t in targets]
        is_draw = op.effects == "random"
        if is_draw:  # which numbers an element gets depends on the layout, gaps included
            new = [replace(t.var, offset=0) if t.parent else replace(t.var) for t in targets]
        if op.name == WRITE_BACK:
            new = [self.copy(self.read(targets[0]), self.values(op.args[1]), new[0])]
        elif op.pure and not is_draw and len(new) <= max(len(op.results), 1):
            new = self.pure(op, op.pure, new)  # with fewer results, it would hide some writes
        else:
            kept = [var if i < 0 else None for var, i in zip(op.results, aliases, strict=True)]
            call = op.clone(args=self.values(op.args), results=[*kept, *new], aliases=None)
            call.writes, call.updates = (), op.writes
            if op.pointwise:  # it has no pure form if eager rejects it, so ATen is to raise
                call.effects = op.effects or "ordered"
            self.ops.append(call)
            self.tensors.update({var: Eager(var, var) for var in kept if var})
        for target, value in zip(targets, new, strict=True):
            self.assign(target, value)

    def pure(self, op: Op, name: str, new: list[Var]) -> list[Var]:
        outs = [i for i in op.writes if i >= len(op.args) - len(op.keywords)]
        args = self.values(tuple(arg for i, arg in enumerate(op.args) if i not in outs))
        results = [replace(new[0], dtype=dtypes.BY_NAME[op.pure_type])] if op.pure_type else new
        call = op.related(name, args, results, "effects", "recompute", "reveals")
        call.phase = op.phase if op.effects else None
        call.keywords = op.keywords[: len(op.keywords) - len(outs)]
        self.ops.append(call)
        if not op.pure_type:
            return new
        narrow = (results[0], Tagged("dtype", new[0].dtype.torch))
        return [self.emit("prims.convert_element_type.default", narrow, new[0])]

    def copy(self, destination: Var, source: Any, like: Var) -> Var:
        if isinstance(source, Var) and source.shape != like.shape:
            extra = len(like.shape) - len(source.shape)
            pairs = list(zip(source.shape, like.shape[extra:], strict=False))
            static = [(a, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
            if extra < 0 or any(a not in (1, b) for a, b in static):
                message = f"cannot copy shape {list(source.shape)} to shape {list(like.shape)}"
                raise Diagnostic(message, self.current.loc)
            kept = (0 if n == 1 else s for n, s in zip(source.shape, source.strides, strict=True))
            wide = replace(source, shape=like.shape, strides=(0,) * extra + tuple(kept))
            source = self.emit_view("aten.expand.default", (source, like.shape, False), wide)
        return self.emit(_COPY, (destination, source, False), like)

    def assign(self, target: Eager, value: Var) -> None:
        """Make `value` the elements of `target`, and carry that up to its root."""
        root, chain = target.root, [target]
        while chain[-1].parent:
            chain.append(chain[-1].parent)
        whole = value
        if target.is_plain and not all(map(_has_inverse, chain[:-1])):
            var = target.var
            args = (root.value, value, var.shape, var.strides, var.offset)
            whole = self.emit("aten.as_strided_scatter.default", args, root.var)
        else:
            for link in chain[:-1]:
                whole = self.invert(link, whole)
        if whole.strides != root.var.strides:  # views of the root count on its layout
            whole = self.emit(_COPY, (root.value, whole, False), root.var)
        root.value, root.version = whole, root.version + 1
        # A view that was written only in part is taken again: its own value would be a second copy.
        is_partial = self.current.base_name.startswith(INDEXED) or target.var.overlaps_itself
        if target.parent and not is_partial:
            target.value, target.version = value, root.version
        self.unsaved[root] = None

    def invert(self, view: Eager, value: Var) -> Var:
        """The elements of the parent of `view`, once those of `view` are `value`."""
        op, parent = view.op, view.parent
        assert op and parent
        name, rest = op.base_name.removesuffix("_"), op.args[1:]
        like = _dense(parent.var) if parent.parent else parent.var
        is_lossy = view.var.dtype is dtypes.BOOL is not like.dtype  # a byte would become 0 or 1
        if is_lossy or not _has_inverse(view):
            raise Unsupported(f"cannot write through '{op.name}' of this view", self.current.loc)
        if op.name == "aten.view.dtype":
            return self.emit_view(op.name, (value, Tagged("dtype", like.dtype.torch)), like)
        if name in _REINTERPRETING:
            return self.emit_view(f"aten.{_REINTERPRETING[name]}.default", (value,), like)
        if name in _RESHAPES or name == "expand":
            return self.emit_view("aten.view.default", (value, like.shape), like)
        if name in ("t", "transpose"):
            return self.emit_view(f"aten.{name}.{op.name.split('.')[2]}", (value, *rest), like)
        if name == "permute":
            order = [axis % len(like.shape) for axis in rest[0]]
            back = tuple(order.index(axis) for axis in range(len(order)))
            return self.emit_view(op.name, (value, back), like)
        if name in _SPLITS:
            axis = rest[1]
            start = sum((var.shape[axis] for var in op.results[: view.position] if var), start=0)
            name, rest = "slice", (axis, start, start + view.var.shape[axis], 1)
        elif name == "unbind":
            name, rest = "select", (rest[0], view.position)
        return self.emit(f"aten.{name}_scatter.default", (self.read(parent), value, *rest), like)

    def write_back(self) -> None:
        """Let the caller have what has just been written, since the next operation may raise."""
        for root in filter(self.arguments.__contains__, self.unsaved):
            write = self.current.related(WRITE_BACK, (root.var, root.value, False), [], "phase")
            self.ops.append(write.clone(writes=(0,)))
        for tensor, op in list(self.assigned.values()):
            if tensor.root in self.unsaved and tensor.root not in self.arguments:
                self.assign_data(op, tensor)
        self.unsaved = {}

    def assign_data(self, op: Op, tensor: Eager) -> None:
        """The caller gets the tensor as it would a result: with whatever shares its memory."""
        self.assigned[op.args[0]] = tensor, op
        self.ops.append(replace(op, args=(op.args[0], self.output(tensor, sharers=2))))

    def resize_storage(self, op: Op) -> None:
        root = self.tensors[op.args[0]].root
        if root not in self.arguments:  # such a tensor need not have a storage of its own
            raise Unsupported("cannot resize the storage of a tensor that is no argument", op.loc)
        args = (root.var, *self.values(op.args[1:]))
        self.ops.append(op.related(op.name, args, [], "phase").clone(effects="ordered"))

    def output(self, tensor: Eager, sharers: int) -> Var:
        """`sharers` results have the same root."""
        root, var = tensor.root, tensor.var
        is_argument = root in self.arguments
        if tensor is root:
            return var if is_argument else tensor.value
        is_alone = not is_argument and sharers == 1 and var.order is not None
        if tensor.is_lazy and sharers > 1 and not is_argument:
            message = "cannot return a conjugated or negated view beside its base"
            raise Unsupported(message, self.source.loc)
        if is_alone or tensor.is_lazy or var.device.startswith("torch."):
            value = self.read(tensor)
            if value.strides == _dense(var).strides:
                return value
            return self.emit(_COPY, (value, value, False), _dense(var))
        result = self.emit(ALIAS, (root.var if is_argument else root.value,), var)
        self.ops[-1].aliases = (0,)
        return result


def _has_inverse(view: Eager) -> bool:
    assert view.op and view.parent
    name = view.op.base_name.removesuffix("_")
    if name == "expand":
        return sizes.product(view.var.shape) == sizes.product(view.parent.var.shape)
    others = ("t", "transpose", "permute", "slice", "select", "diagonal", "unbind")
    return name in (*_RESHAPES, *_SPLITS, *_REINTERPRETING, *others)
