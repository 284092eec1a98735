"""Evaluates the scalars of a nest at a point, or at several neighbouring points in lanes."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch_mlir import ir

from ...dialects import sizes
from ...dialects.dtypes import BOOL, I64, U32, U64, DType
from ...dialects.sizes import Atom, Size
from ..nests.nest import Buffer, Nest, Reduction, Scalar, ScalarKind, Store, walk
from . import casts, control, functions, random
from .lanes import Emitter, Lanes
from .pointers import Pointer

# What a kernel tells the runtime; `runtime.launchers.device_errors` has the messages.
BAD_INDEX, ZERO_DIVISION, NO_MEMORY, NO_PROBABILITY = 1, 2, 3, 4


class Memory(Protocol):
    """What differs between targets."""

    flag: Pointer  # where the kernel leaves the code of an error

    def stop(self, code: int) -> None:
        """What follows once the flag has that code."""

    def load(self, scope: "Scope", buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes: ...

    def bit(self, scope: "Scope", buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes: ...

    def put(self, scope: "Scope", buffer: Buffer, offset: Size, value: Lanes) -> None: ...

    def store(self, scope: "Scope", store: Store) -> None: ...


@dataclass
class Scope:
    """The indices that are known at a place in the code, and what has been computed there.

    If `lane` names an axis, the scope covers `width` points along it, from a multiple of `width`
    on, of which only those in `mask` exist. A value that is alike at all of them stays a scalar.
    Only bounds, bits and random numbers rely on the multiple; without them, any start will do.
    """

    emit: Emitter
    nest: Nest
    memory: Memory
    indices: dict[str, Lanes]  # axes and size symbols
    lane: str | None = None
    width: int = 1
    mask: Lanes | None = None
    values: dict[Scalar, Lanes] = field(default_factory=dict)

    def at(self, **indices: Lanes) -> "Scope":
        """A scope inside this one."""
        return replace(self, indices=self.indices | indices, values=dict(self.values))

    def lanes(self, axis: str, first: Lanes, width: int, mask: Lanes | None = None) -> "Scope":
        inner = self.at(**{axis: first})
        inner.lane, inner.width, inner.mask = axis, width, mask
        return inner

    def only_if(self, condition: Lanes) -> "Scope":
        return replace(self, mask=self.active(condition), values=dict(self.values))

    def value(self, root: Scalar) -> Lanes:
        if root not in self.values:
            for scalar in walk([root], self.values):
                self.values[scalar] = self._compute(scalar)
        return self.values[root]

    def hoist(self, roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> None:
        """Compute here whatever `roots` need that no loop further in can change."""
        # With an extent that may be 0, what looks invariant might be read from an empty tensor.
        inner = [axis for axis in self.nest.axes if axis.name not in self.indices]
        if not all(sizes.is_nonnegative(axis.extent - 1) for axis in inner):
            return
        for scalar in walk(roots, [*self.values, *skip]):
            is_known = scalar.kind not in ("reduced", "scan") and scalar.axes <= self.indices.keys()
            if is_known and all(need in self.values for need in scalar.needs):
                self.values[scalar] = self._compute(scalar)

    def finish(self, states: dict[Reduction, list[Lanes]]) -> None:
        """Take in the results of the reductions that a sweep has completed."""
        for scalar in self.nest.scalars():
            if scalar.kind == "reduced" and scalar.data[0] in states:
                self.values[scalar] = states[scalar.data[0]][scalar.data[1]]

    def write(self, store: Store, value: Lanes) -> None:
        """Set the element that `store` points to, or update it if no other thread does."""
        if store.is_update:
            old = self.memory.load(self, store.buffer, store.offset, None)
            value = functions.apply("or" if value.dtype is BOOL else store.combine, old, value)
        self.memory.put(self, store.buffer, store.offset, value)

    def put_partials(self, reduction: Reduction, state: list[Lanes]) -> None:
        for (buffer, offset), value in zip(reduction.partials, state, strict=False):
            self.memory.put(self, buffer, offset, value)

    def error_if(self, condition: Lanes, code: int) -> None:
        with control.when(self.emit.any(condition)):
            self.memory.flag.write(self.emit.constant(code, self.memory.flag.dtype))
            self.memory.stop(code)

    def active(self, guard: Lanes | None) -> Lanes | None:
        if guard is None or self.mask is None:
            return self.mask if guard is None else guard
        return guard & self.mask

    def stride(self, expr: Size) -> Size | None:
        """How `expr` changes from lane to lane, if evenly."""
        if self.lane is None or self.width == 1:
            return 0
        if any(self.value(lookup).width > 1 for lookup in self.nest.lookups_in(expr)):
            return None
        return sizes.slope(expr, self.lane)

    def first(self, expr: Size, dtype: DType | None = None) -> Lanes:
        """The value of an expression in the first lane."""
        return self._evaluate(expr, dtype or self.nest.index, None)

    def index(self, expr: Size, dtype: DType | None = None) -> Lanes:
        """The value of an expression in each lane."""
        return self._evaluate(expr, dtype or self.nest.index, self.lane if self.width > 1 else None)

    def bit_by_bit(self, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        """Read each lane's bit of a packed mask from a byte of its own."""
        byte = self.memory.load(self, buffer, offset // 8, guard)
        return (casts.cast(byte, U32) >> casts.cast(self.index(offset) & 7, U32) & 1).ne(0)

    def is_valid(self, lookup: Scalar) -> Lanes:
        """Whether the index that a `checked` scalar was given lies within its axis."""
        raw = casts.cast(self.value(lookup.args[0]), I64)
        return below(raw, self.first(lookup.exprs[0], I64))

    def _evaluate(self, expr: Size, dtype: DType, lane: str | None) -> Lanes:
        # What changes least comes first, so that LLVM can hoist the partial sums.
        order = {name: position for position, name in enumerate(self.indices)}

        def depth(monomial: tuple[Atom, ...]) -> int:
            return max((order.get(n, len(order)) for a in monomial for n in a.symbols), default=-1)

        total, terms = None, sizes.terms(expr)
        for monomial in sorted(terms, key=depth):
            factors = [self._atom(atom, dtype, lane) for atom in monomial]
            if terms[monomial] != 1 or not factors:
                factors.insert(0, self.emit.constant(terms[monomial], dtype))
            term = functools.reduce(lambda a, b: exact("mul", a, b), factors)
            total = term if total is None else exact("add", total, term)
        return self.emit.constant(0, dtype) if total is None else total

    def _atom(self, atom: Atom, dtype: DType, lane: str | None) -> Lanes:
        emit = self.emit
        if not atom.fn:
            lookup = self.nest.lookups.get(atom)
            value = casts.cast(self.indices[atom] if lookup is None else self.value(lookup), dtype)
            return exact("add", value, emit.iota(dtype, self.width)) if atom == lane else value
        a, b = (self._evaluate(argument, dtype, lane) for argument in atom.args)
        if atom.fn in ("min", "max"):
            return emit.imin(a, b) if atom.fn == "min" else emit.imax(a, b)
        if not sizes.is_nonnegative(atom.args[1] - 1):  # it is 0 only where nothing is computed
            return functions.apply("floordiv" if atom.fn == "//" else "remainder", a, b)
        if sizes.is_nonnegative(atom.args[0], {axis.name: axis.extent for axis in self.nest.axes}):
            return emit.udiv(a, b) if atom.fn == "//" else emit.urem(a, b)
        return emit.floordiv(a, b) if atom.fn == "//" else emit.floormod(a, b)

    def _compute(self, scalar: Scalar) -> Lanes:
        return _COMPUTE[scalar.kind](self, scalar, *(self.values[arg] for arg in scalar.args))

    def _guard(self, scalar: Scalar) -> Lanes | None:
        return self.values[scalar.guard] if scalar.guard else None

    def _fail(self, scalar: Scalar, condition: Lanes, code: int) -> None:
        active = self.active(self._guard(scalar))
        self.error_if(condition if active is None else condition & active, code)

    def _within(self, scalar: Scalar) -> Lanes:
        entry, size = scalar.exprs
        is_uniform = self.stride(entry) == 1 and is_alike_in_lanes(scalar, self.lane, self.width)
        return below(self.first(entry) if is_uniform else self.index(entry), self.first(size))

    def _checked(self, scalar: Scalar, raw: Lanes) -> Lanes:
        is_valid = self.is_valid(scalar)
        self._fail(scalar, ~is_valid, BAD_INDEX)
        return self.emit.select(is_valid, casts.cast(raw, I64), 0)

    def _elementwise(self, scalar: Scalar, *args: Lanes) -> Lanes:
        if scalar.data == "recurrence" and (active := self.active(self._guard(scalar))) is not None:
            # An idle lane may hold anything.
            args = self.emit.select(active, args[0], 0), *args[1:]
        code = NO_PROBABILITY if scalar.data == "probability" else ZERO_DIVISION
        return functions.apply(scalar.data, *args, on_error=lambda x: self._fail(scalar, x, code))

    def _random(self, scalar: Scalar, seed: Lanes) -> Lanes:
        position, stream = scalar.exprs[0], self.first(scalar.exprs[1], I64)
        in_step = self.stride(position) == 1
        in_step &= is_multiple(position, min(self.width, 4), self.lane)
        return random.uniform(seed, stream, self.index(position), scalar.dtype, in_step)

    def _philox(self, scalar: Scalar, *state: Lanes) -> Lanes:
        (position,) = scalar.exprs
        in_step = self.stride(position) == 1
        in_step &= is_multiple(position, min(self.width, 4), self.lane)
        return random.as_eager(state, self.index(position), in_step)

    def _iota(self, scalar: Scalar) -> Lanes:
        is_wide = scalar.dtype.bits == 64 or self.nest.index is I64
        (expr,) = scalar.exprs
        is_small = sizes.as_symbol(expr) in [axis.name for axis in self.nest.axes]
        return casts.cast(self.index(expr, I64 if is_wide and not is_small else None), scalar.dtype)


_COMPUTE: dict[ScalarKind, Callable[..., Lanes]] = {
    "constant": lambda scope, s: scope.emit.constant(s.data, s.dtype),
    "index": Scope._iota,
    "within": Scope._within,
    "checked": Scope._checked,
    "load": lambda scope, s: scope.memory.load(scope, s.data, s.exprs[0], scope._guard(s)),
    "bit": lambda scope, s: scope.memory.bit(scope, s.data, s.exprs[0], scope._guard(s)),
    "elementwise": Scope._elementwise,
    "cast": lambda scope, s, x: casts.cast(x, s.dtype),
    "bitcast": lambda scope, s, x: casts.bitcast(x, s.dtype),
    "random": Scope._random,
    "philox": Scope._philox,
}


def is_multiple(expr: Size, factor: int, lane: str | None) -> bool:
    """Whether `factor` divides `expr` when it divides the index `lane`."""
    return all(lane in monomial or c % factor == 0 for monomial, c in sizes.terms(expr).items())


def is_alike_in_lanes(within: Scalar, lane: str | None, width: int) -> bool:
    """Whether the bounds of a `within` scalar fall between vectors."""
    is_even = lane is not None and sizes.slope(within.exprs[0], lane) == 1
    return is_even and all(is_multiple(expr, width, lane) for expr in within.exprs)


def below(index: Lanes, size: Lanes) -> Lanes:
    """0 <= index < size, in one comparison."""
    unsigned = U64 if index.dtype.bits == 64 else U32
    return index.view(unsigned) < size.view(unsigned)


def exact(name: str, a: Lanes | int, b: Lanes | int) -> Lanes:
    """Add, sub or mul of indices, which do not overflow. LLVM can then widen loop counters."""
    emit = a.emit if isinstance(a, Lanes) else b.emit  # type: ignore[union-attr]
    a, b = emit.unify(a, b)
    if a.known is not None and b.known is not None:
        x, y = int(a.known), int(b.known)
        return emit.constant({"add": x + y, "sub": x - y, "mul": x * y}[name], a.dtype, a.width)
    identity = 1 if name == "mul" else 0
    if b.known == identity:
        return a
    flags = ir.Attribute.parse("#arith.overflow<nsw>")
    return emit.build(f"arith.{name}i", a.dtype, a.width, [a.ir, b.ir], overflowFlags=flags)


def unflatten(scope: Scope, position: Lanes, counts: list[Size]) -> list[Lanes]:
    """The row-major index of `position` in a shape that is not empty."""
    index = []
    for count in reversed(counts[1:]):
        if count == 1:
            index.append(scope.emit.constant(0, position.dtype))
        else:
            size = scope.first(count, position.dtype)
            index.append(scope.emit.urem(position, size))
            position = scope.emit.udiv(position, size)
    return [position, *reversed(index)][: len(counts)]
