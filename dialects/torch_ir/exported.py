"""Reads the `torch` dialect as torch-mlir's `fx.export_and_import` prints it.

That form has registered operations where ours has `torch.operator`, computes sizes with operations
on integers, and states dynamic sizes apart from the types:

    %n = torch.symbolic_int "s0" {min_val = 1, max_val = 64} : !torch.int
    torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0 * 2)> : !torch.vtensor<[?],f32>
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir

from .. import sizes
from ..sizes import Expr
from . import WRITE_BACK, Op, Var
from .reader import Reader

# Operations that become no `Op`, and the value of each one's result.
_FOLDS: dict[str, Callable[..., Any]] = {
    "torch.aten.size.int": lambda x, axis: x.shape[axis],
    "torch.aten.numel": lambda x: sizes.product(x.shape),
    "torch.tensor_static_info_cast": lambda x: x,
    "torch.derefine": lambda x: x,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "torch.aten.add.int": operator.add,
    "torch.aten.sub.int": operator.sub,
    "torch.aten.mul.int": operator.mul,
    "torch.aten.neg.int": operator.neg,
    "torch.aten.floordiv.int": sizes.floordiv,
    "torch.aten.remainder.int": sizes.mod,
    "torch.aten.Int.bool": int,
}
_STATEMENTS = ("torch.bind_symbolic_shape", "torch.aten._assert_tensor_metadata")  # of types
_RENAMED = {
    "torch.copy.to_vtensor": "aten.clone.default",
    "torch.copy.to_tensor": "aten.clone.default",
    "prims.squeeze.default": "aten.squeeze.dims",
}
# There is no schema to ask which operators draw numbers.
_RANDOM = re.compile(
    r"rand|bernoulli|dropout|nomial|(\.|_)normal(\.|_)|uniform|exponential|geometric|poisson|cauchy"
    r"|rrelu|standard_gamma\.|dirichlet\."
)


class ExportedReader(Reader):
    """Ours may be mixed in, as they are in files written by hand."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__()
        self.shapes: dict[ir.Value, tuple[int | str, ...]] = {}
        self.symbols: set[str] = set()
        for view in block.operations:
            if view.operation.name == "torch.bind_symbolic_shape":
                self.shapes[view.operands[0]] = _bound_shape(view.operation)

    def define(self, values: Sequence[ir.Value], layouts: Any) -> list[Var | None]:
        if layouts == ({},) * len(values):
            layouts = tuple(map(self._layout, values))
        found = super().define(values, layouts)
        self.symbols.update(name for var in found if var for name in sizes.symbols(*var.shape))
        return found

    def _layout(self, value: ir.Value) -> dict[str, Any]:
        if value not in self.shapes and "?" in str(value.type):
            raise ValueError(
                f"'{value.type}' needs a layout that names its dynamic sizes; torch-mlir names "
                "them if it exports with import_symbolic_shape_expressions=True"
            )
        return {"sizes": self.shapes[value]} if value in self.shapes else {}

    def op(self, op: ir.Operation, position: int) -> Op | None:
        name, args = op.name, [self.values[operand] for operand in op.operands]
        is_integral = all(type(arg) in (bool, int, Expr) for arg in args)
        if fold := _FOLDS.get(name) or (_ARITHMETIC.get(name) if is_integral else None):
            try:
                self.values[op.results[0]] = fold(*args)
            except (IndexError, TypeError):
                raise ValueError(f"'{name}' needs a constant axis of its operand") from None
        elif name == "torch.symbolic_int":
            self.values[op.results[0]] = _symbol(op)
        elif name == "torch.overwrite.tensor.contents":
            return Op(WRITE_BACK, (args[1], args[0], False), [], {"writes": (0,)}, op.location)
        elif name == "torch.prim.ListUnpack":
            if type(args[0]) is not tuple or len(args[0]) != len(op.results):
                raise ValueError(f"'{name}' needs a list of {len(op.results)} known items")
            self.values.update(zip(op.results, args[0], strict=True))
        elif name not in _STATEMENTS:
            return self._operator(op, position)
        return None

    def _operator(self, op: ir.Operation, position: int) -> Op | None:
        known = len(self.symbols)
        found = super().op(op, position)
        stated = op.attributes["name"].value if op.name == "torch.operator" else op.name
        if found is None or not stated.startswith("torch.") or "literal" in op.name:
            return found  # it is one of ours
        name = _RENAMED.get(found.name, found.name).removeprefix("torch.")
        if name.count(".") == 1:
            name += ".default"
        found.name = _RENAMED.get(name, name)
        if re.search(r"[^_]_$", found.base_name) and not found.writes:
            raise ValueError(f"'{op.name}' works in place, but does not say what it 'writes'")
        if not op.results or _RANDOM.search(name):
            found.effects = found.effects or ("random" if op.results else "ordered")
        if len(self.symbols) > known:
            found.reveals = True
        return found

    def results(self, op: ir.Operation, layouts: Any) -> list[Var | None]:
        """A list of tensors gets its types from the operation that unpacks it."""
        if len(op.results) == 1 and str(op.results[0].type).startswith("!torch.list<"):
            users = (use.owner for use in op.results[0].uses)
            if unpack := next((u for u in users if u.name == "torch.prim.ListUnpack"), None):
                if not self._splits_a_dynamic_axis(op):
                    self._name_unused_sizes(list(unpack.results))
                found = self.define(list(unpack.results), ({},) * len(unpack.results))
                self.values[op.results[0]] = tuple(found)
                return found
        elif len(op.results) > 1:
            self._name_unused_sizes(list(op.results))
        return super().results(op, layouts)

    def _splits_a_dynamic_axis(self, op: ir.Operation) -> bool:
        """Then one piece's size says nothing of another's, and each decides where the next lies."""
        match [self.values[operand] for operand in op.operands]:
            case [Var(shape), _, int(axis)] if -len(shape) <= axis < len(shape):
                return not isinstance(shape[axis], int)
        return False

    def _name_unused_sizes(self, results: list[ir.Value]) -> None:
        """Torch-mlir states no sizes for a result that nothing uses, such as a pool's indices.

        Its dynamic axes are those of a result that has them, and no value depends on them.
        """
        stated = [self.shapes[result] for result in results if result in self.shapes]
        for result in results:
            if result in self.shapes or list(result.uses) or "?" not in str(result.type):
                continue
            lengths = re.findall(r"[\d?]+", str(result.type).partition("]")[0])
            for shape in stated:
                dynamic = {axis: n for axis, n in enumerate(shape) if isinstance(n, str)}
                if all(axis in dynamic for axis, n in enumerate(lengths) if n == "?"):
                    named = (dynamic[i] if n == "?" else int(n) for i, n in enumerate(lengths))
                    self.shapes[result] = tuple(named)


def _symbol(op: ir.Operation) -> sizes.Size:
    if op.name != "torch.symbolic_int":
        raise ValueError("a shape must be bound to results of 'torch.symbolic_int'")
    return sizes.parse(op.attributes["symbol_name"].value)


def _bound_shape(op: ir.Operation) -> tuple[int | str, ...]:
    owners = (operand.owner for operand in list(op.operands)[1:])
    values = {f"s{i}": _symbol(owner.operation) for i, owner in enumerate(owners)}
    texts = map(str, ir.AffineMapAttr(op.attributes["shape_expressions"]).value.results)
    parsed = (sizes.parse(text.replace("floordiv", "//").replace("mod", "%")) for text in texts)
    shape = (sizes.substitute(size, values) for size in parsed)
    return tuple(size if isinstance(size, int) else str(size) for size in shape)
