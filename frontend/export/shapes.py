"""A bundle's dynamic sizes: fake arguments that have them, and what a call must then satisfy.

An `ExportedProgram` says which sizes are dynamic, but reasons as if none could be 1, which would
let a kernel read `x[1]` of a single row. So we trace with our own symbols, whose ranges are true.
"""

from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.export.graph_signature import InputKind

from ...pipelines.plans import plain
from ...runtime.plans.plan import Data
from ...runtime.torch_internals import HigherOrderOperator, pytree
from ..capture.tracer import is_control_flow
from ..torch_internals import fake_tensors
from ..torch_internals.fake_tensors import UNBOUNDED, FakeTensorMode, ShapeEnv
from ..torch_internals.symbols import Symbols
from .dims import Free
from .subject import Subject

_JOINERS = {sympy.And: "and", sympy.Or: "or"}
_SQUEEZES = {
    getattr(op, overload)
    for op in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)
    for overload in ("default", "dim", "dims")
}


class _Mode(FakeTensorMode):  # type: ignore[no-untyped-call]
    """Torch's own would really run `tensor.add_(1)` on a tensor that the program has captured."""

    supports_higher_order_operators = True
    checks_squeezes = True

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            if not is_control_flow(func):
                raise NotImplementedError(f"cannot export the higher-order operator '{func}'")
            return fake_tensors.run_higher_order(self, func, types, args, kwargs or {})
        takes_tensor = func not in self.lift_fns and args and isinstance(args[0], torch.Tensor)
        if takes_tensor and not self.is_our_fake(args[0]):
            args = (self.from_tensor(args[0], static_shapes=True), *args[1:])
        if func in _SQUEEZES and self.checks_squeezes:
            _settle_squeezed(*args, **(kwargs or {}))
        return super().dispatch(func, types, args, kwargs or {})


def _settle_squeezed(tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """A dynamic axis stays in place, so a call must check that eager would not have removed it."""
    axes = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    for size in (tensor.shape[axis] for axis in axes if -tensor.dim() <= axis < tensor.dim()):
        if fake_tensors.has_example(size):
            bool(size != 1)  # which adds the guard
        else:
            fake_tensors.require(size != 1)


class Shapes:
    """Symbols are numbered as they are made. Those among `ones` are fixed at 1."""

    def __init__(self, subject: Subject, is_training: bool, ones: frozenset[int]) -> None:
        self.ones, self.from_one = ones, dict[Any, int]()  # the symbols that may be 1, by number
        self.may_be_one: dict[
            str, frozenset[int]
        ] = {}  # those that a signature's symbol stands for
        program, count = subject.program, len(pytree.tree_leaves(subject.arguments))
        self.dims, self.is_training = subject.dims or [{}] * count, is_training
        self.env = ShapeEnv(specialize_zero_one=False, duck_shape=False, allow_scalar_outputs=True)
        self.mode = _Mode(shape_env=self.env, allow_non_fake_inputs=True)
        self.mode.checks_squeezes = not program  # which takes the general branch for 1 throughout
        self.ranges = program.range_constraints if program else {}
        self.traced: list[Any] = [None] * count
        self.symbols: dict[Any, Any] = {}  # ours, by the program's or by the names of `dims`
        self.optional: set[Any] = set()  # those that the program may fix
        if program:
            nodes = program.graph.find_nodes(op="placeholder")
            pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
            self.traced = [n.meta["val"] for n, spec in pairs if spec.kind is InputKind.USER_INPUT]
        if len(self.traced) != count:
            raise TypeError(f"the examples hold {count} values, but the program {len(self.traced)}")

    def argument(self, position: int, example: Any) -> Any:
        """What stands for a leaf: a fake tensor, a symbolic integer, or the constant itself."""
        if axes := self.dims[position]:
            return self._freed(example, axes)
        traced = self.traced[position]
        if isinstance(traced, torch.SymInt):
            return self._size(traced)
        if not isinstance(example, torch.Tensor):
            return example
        if traced is None or not any(isinstance(n, torch.SymInt) for n in traced.shape):
            return self.tensor(example)
        geometry = [[self._size(n) for n in side] for side in (traced.shape, traced.stride())]
        return self.tensor(example, geometry)

    def tensor(self, example: torch.Tensor, geometry: Any = None) -> Any:
        shape, strides = geometry or (example.shape, example.stride())
        with self.mode:
            fake = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
        return fake.requires_grad_(self.is_training and example.requires_grad)

    def hidden(self, fakes: Sequence[Any]) -> list[torch.SymInt]:
        """The symbols that are not by themselves a size of `fakes`, as `n` in a size `2 * n`."""
        sizes = (n for fake in fakes for side in _fields(fake).values() for n in side)
        shown = {n.node.expr for n in sizes if isinstance(n, torch.SymInt)}
        hidden = (x for x in self.symbols.values() if x not in shown and x.is_Symbol)
        return list(map(self._symint, hidden))

    def _freed(self, example: Any, axes: dict[int, Free]) -> Any:
        if not isinstance(example, torch.Tensor):
            return self._free_size(axes[0])
        sizes, steps = example.shape, example.stride()
        shape = [self._free_size(axes[i]) if i in axes else n for i, n in enumerate(sizes)]
        # A stride that spans a faster axis follows that axis. Any other leaves gaps, and is free.
        spans: dict[int, Any] = {0: 0, 1: 1}
        strides: list[Any] = [None] * len(shape)
        is_after_free = False
        for i in sorted(range(len(shape)), key=lambda i: (steps[i], sizes[i] != 1, -i)):
            if steps[i] in spans:
                strides[i] = spans[steps[i]]
            elif is_after_free and sizes[i] != 1:
                gap = Free(None, steps[i], 1, UNBOUNDED, is_optional=True)
                strides[i] = self._free_size(gap)
            else:
                strides[i] = steps[i]
            if steps[i]:
                spans[steps[i] * sizes[i]] = strides[i] * shape[i]
                is_after_free |= i in axes
        return self.tensor(example, (shape, strides))

    def _free_size(self, free: Free) -> Any:
        key = free.name or len(self.symbols)
        if key not in self.symbols:
            self.symbols[key] = self._new_symbol(free.hint, free.low, free.high)
        if free.is_optional:
            self.optional.add(self.symbols[key])
        return self._symint(free.scale * self.symbols[key] + free.offset)

    def _size(self, size: int | torch.SymInt) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        old, expr = size.node.shape_env, size.node.expr
        for symbol in sorted(expr.free_symbols - self.symbols.keys(), key=str):
            self.symbols[symbol] = self._symbol(symbol, old)
        return self._symint(expr.xreplace(self.symbols))

    def _symint(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        return self.env.create_symintnode(expr, hint=int(expr.xreplace(self.env.backed_var_to_val)))

    def _symbol(self, symbol: Any, old: ShapeEnv) -> Any:
        bounds = self.ranges.get(symbol, old.var_to_range[symbol])
        sources = old.var_to_sources.get(symbol, ())
        # For a size that has no `Dim` of its own, 2 is not a bound that anyone asked for.
        is_named = any(source.name in old.source_name_to_debug_name for source in sources)
        is_asked_for = bounds.lower > 2 or (bounds.lower == 2 and is_named)
        low = int(bounds.lower) if is_asked_for else 1
        hint = int(old.backed_var_to_val.get(symbol, max(low, 2)))
        return self._new_symbol(hint, low, bounds.upper)

    def _new_symbol(self, hint: int, low: int, high: Any) -> Any:
        """An example of size 1 would take the program down its branches for that size alone."""
        number = len(self.symbols)
        if number in self.ones:
            return sympy.Integer(1)
        hint = 2 if hint == 1 and high >= 2 else hint
        symbol = fake_tensors.new_symbol(self.env, f"size{number}", hint, low, high)
        if low == 1:
            self.from_one[symbol] = number
        return symbol

    def signature(self, fakes: Sequence[Any], names: Sequence[str]) -> tuple[list[Data], Data]:
        """The geometry of each input, and the `symbols` and `conditions` of a signature.

        An input without a name is not given by the caller.
        """
        table, symbols = Symbols(), []
        places: list[tuple[Any, Data]] = [
            (size, {"input": i, "field": field, "axis": axis})
            for field in ("size", "shape", "strides")
            for i, fake in enumerate(fakes)
            for axis, size in enumerate(_fields(fake).get(field, ()))
            if isinstance(size, torch.SymInt) and names[i]
        ]
        for found, place in sorted(places, key=lambda pair: not pair[0].node.expr.is_Symbol):
            node = found.node
            is_optional = fake_tensors.original_expression(found) in self.optional
            is_required = place["field"] != "strides" and not is_optional
            if node.expr.is_Integer and is_required:
                raise ValueError(
                    f"size {place['axis']} of '{names[place['input']]}' is dynamic, but the "
                    f"program or its backward works only where it is {node.expr}"
                )
            if len(node.expr.free_symbols) != 1 or table.find(found) is not None:
                continue
            (symbol,) = node.expr.free_symbols
            scale, offset = node.expr.coeff(symbol, 1), node.expr.coeff(symbol, 0)
            if scale.is_Integer and offset.is_Integer and scale * symbol + offset == node.expr:
                bounds = self.env.var_to_range[symbol]
                low, high = (int(n) if n.is_Integer else None for n in (bounds.lower, bounds.upper))
                name = str(table.bind(self._symint(symbol)))
                line = {"scale": int(scale), "offset": int(offset), "min": low, "max": high}
                symbols.append({"name": name, **place, **line})
                if place["field"] == "shape" and symbol == node.expr and symbol in self.from_one:
                    equal = (n for x, n in self.from_one.items() if self.env.replace(x) == symbol)
                    self.may_be_one[name] = frozenset(equal)

        def size(number: Any) -> Any:
            found = table.find(number)
            if found is None:
                raise NotImplementedError(f"a bundle cannot check a size such as {number}")
            return plain(found)

        def condition(expr: Any) -> Data:
            if type(expr) in _JOINERS:
                return {"op": _JOINERS[type(expr)], "operands": [condition(x) for x in expr.args]}
            if not expr.is_Relational or not all(side.is_integer for side in expr.args):
                raise NotImplementedError(f"a bundle cannot check that {expr}")
            return {"op": expr.rel_op, "operands": [size(self._symint(x)) for x in expr.args]}

        guards = dict.fromkeys(self.env.replace(guard.expr) for guard in self.env.guards)
        conditions = [condition(expr) for expr in guards if expr is not sympy.true]
        geometry = [
            {field: [*map(size, sizes)] for field, sizes in _fields(fake).items()}
            if isinstance(fake, torch.Tensor)
            else {"size": size(fake)}
            for fake in fakes
        ]
        return geometry, {"symbols": symbols, "conditions": conditions}


def _fields(fake: Any) -> dict[str, Sequence[Any]]:
    if isinstance(fake, torch.Tensor):
        return {"shape": fake.shape, "strides": fake.stride()}
    return {"size": [fake]}
