"""Arithmetic on `melt` values with Python's operators and torch's broadcasting."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...dialects import dtypes, sizes, table
from ...dialects.builder import Builder, constant_of
from ...dialects.dtypes import DType
from ...dialects.graph import Value
from ...dialects.schema import Number
from ...dialects.sizes import Expr, Shape, Size

INF, NAN = float("inf"), float("nan")
_ON_BOOLS = {"add": "or", "mul": "and"}


class Decline(Exception):
    """The rule does not cover these operands, so the operator is to be called."""


def _operator(name: str, is_reflected: bool = False) -> Callable[["Tensor", "Operand"], "Tensor"]:
    return lambda x, other: fn(name, other, x) if is_reflected else fn(name, x, other)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value and its builder. A `weak` one stands for a Python number in type promotion."""

    b: Builder
    value: Value
    weak: bool = False

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def rank(self) -> int:
        return self.value.rank

    @property
    def known(self) -> Number | None:
        """The value of every element, if it is a constant."""
        return constant_of(self.value)

    def wrap(self, value: Value) -> "Tensor":
        return Tensor(self.b, value)

    def axis(self, axis: int) -> int:
        rank = max(self.rank, 1)
        if type(axis) is not int or not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for rank {self.rank}")
        return axis % rank

    def axes(self, axes: int | Iterable[int] | None) -> list[int]:
        """The axes that a reduction's `dim` names: all of them if it is None or empty."""
        listed = [axes] if isinstance(axes, int) else list(axes or range(self.rank))
        return [self.axis(axis) for axis in listed][: self.rank]

    def resized(self, lengths: Mapping[int, Size]) -> Shape:
        return tuple(lengths.get(axis, size) for axis, size in enumerate(self.shape))

    def to(self, dtype: DType) -> "Tensor":
        return self.wrap(self.b.cast(self.value, dtype))

    def bitcast(self, dtype: DType) -> "Tensor":
        return self.wrap(self.b.bitcast(self.value, dtype))

    def widen(self) -> "Tensor":
        return self.to(self.dtype.computed_in)

    def broadcast(self, shape: Shape) -> "Tensor":
        if self.shape == shape:
            return self
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        differ = any(type(a) is int and type(b) is int and a not in (1, b) for a, b in pairs)
        if differ or self.rank > len(shape):
            raise ValueError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        if not any(map(self.may_be_one, self.shape)):
            return self.wrap(self.b.broadcast(self.value, shape))
        axes = zip(self.shape, sizes.dims(len(shape))[len(shape) - self.rank :], strict=True)
        ranges = sizes.dim_ranges(shape)
        index = [sizes.minimum(d, n - 1, ranges) if self.may_be_one(n) else d for n, d in axes]
        return self.view(shape, index)

    def may_be_one(self, size: Size) -> bool:
        """Whether a size such as `s0 // 2` was 1 when traced, so that torch let it broadcast."""
        return isinstance(size, Expr) and self.b.graph.estimate(size) == 1

    def reshape(self, shape: Iterable[Size]) -> "Tensor":
        shape = tuple(shape)
        if isinstance(gap := sizes.product(shape) - self.value.numel, int) and gap:
            raise ValueError(f"cannot reshape {list(self.shape)} to {list(shape)}")
        return self.wrap(self.b.reshape(self.value, shape))

    def view(self, shape: Shape, index: Sequence[Size]) -> "Tensor":
        if 0 in shape:
            return self.wrap(self.b.constant(0, shape, self.dtype))
        return self.wrap(self.b.view(self.value, shape, index))

    def index(self, entries: Mapping[int, Size]) -> Shape:
        """The index map that has `entries` and leaves the other axes alone."""
        return tuple(entries.get(axis, d) for axis, d in enumerate(sizes.dims(self.rank)))

    def slice(self, axis: int, start: Size, length: Size) -> "Tensor":
        return self.view(self.resized({axis: length}), self.index({axis: dim(axis) + start}))

    def permute(self, order: Sequence[int]) -> "Tensor":
        return self.wrap(self.b.permute(self.value, order))

    def pad(self, shape: Shape, index: Sequence[Size], fill: Number = 0) -> "Tensor":
        if 0 in shape:
            return self.wrap(self.b.constant(0, shape, self.dtype))
        return self.wrap(self.b.pad(self.value, shape, index, fill))

    def scatter(
        self, source: "Tensor", indices: Sequence[Value], index: Sequence[Size], combine: str
    ) -> "Tensor":
        """Write `source` at indices that may collide."""
        if self.b.graph.deterministic and self.b.graph.target.is_gpu:
            raise Decline
        source = source.to(self.dtype)
        return self.wrap(self.b.scatter(self.value, source.value, indices, index, combine))

    def count(self, axes: Iterable[int]) -> Size:
        return sizes.product(self.shape[axis] for axis in axes)

    def reduce(self, kind: str, axes: Sequence[int]) -> "Tensor":
        """Reduce `axes` to size 1. Over no elements, that gives the reduction's neutral value."""
        if self.count(axes) == 0 or 0 in self.shape:
            neutral = {"sum": 0, "prod": 1, "max": self.dtype.lowest, "min": self.dtype.highest}
            shape = self.resized(dict.fromkeys(axes, 1))
            return self.wrap(self.b.constant(neutral[kind], shape, self.dtype))
        if self.dtype is dtypes.BOOL:
            kind = {"sum": "max", "prod": "min"}.get(kind, kind)
        return self.wrap(self.b.reduce(kind, self.value, axes)[0])

    def sum(self, axes: Sequence[int]) -> "Tensor":
        return self.reduce("sum", axes)

    def over(self, count: "Operand") -> "Tensor":
        """Divide by multiplying with a reciprocal, which is computed once."""
        if isinstance(count, int | float):
            return self * (1 / count) if count else self / count
        return self * (1 / lift(self.b, count, self.dtype))

    def __bool__(self) -> bool:
        raise Decline  # a rule has asked at compile time for what is known only at run time

    def __neg__(self) -> "Tensor":
        if self.known is not None:
            return lift(self.b, -self.known, self.dtype).broadcast(self.shape)
        return fn("neg", self)

    def __abs__(self) -> "Tensor":
        return self if self.dtype.kind in ("unsigned", "bool") else fn("abs", self)

    def __invert__(self) -> "Tensor":
        return fn("not", self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    eq, ne = _operator("eq"), _operator("ne")


Operand = Tensor | Number | Expr


def dim(axis: int) -> Size:
    return sizes.symbol(f"d{axis}")


def lift(b: Builder, x: Operand, dtype: DType) -> Tensor:
    """`x` as a tensor of type `dtype`."""
    if isinstance(x, Tensor):
        return x.to(dtype)
    if isinstance(x, Expr):
        return Tensor(b, b.iota(x, ())).to(dtype)
    if not isinstance(x, int | float):
        raise Decline
    return Tensor(b, b.constant(x, (), dtype))


def broadcast_shape(tensors: Iterable[Tensor]) -> Shape:
    shape: Shape = ()
    for tensor in tensors:
        if tensor.shape != shape:
            rank = max(tensor.rank, len(shape))
            left, right = ((1,) * (rank - len(s)) + s for s in (shape, tensor.shape))
            pairs = zip(left, right, strict=True)
            shape = tuple(b if a == 1 or (b != 1 and tensor.may_be_one(a)) else a for a, b in pairs)
    return shape


def fn(name: str, *operands: Operand) -> Tensor:
    """A row of `table.FUNCTIONS`. Numbers take the type of the tensors beside them."""
    skipped = 1 if name == "where" else 0  # its condition
    first = next(x for x in operands[skipped:] if isinstance(x, Tensor))
    b, dtype = first.b, first.dtype
    name = _ON_BOOLS.get(name, name) if dtype is dtypes.BOOL else name
    if dtype.kind not in table.FUNCTIONS[name].kinds:
        raise Decline
    shape = broadcast_shape(x for x in operands if isinstance(x, Tensor))
    inputs = [
        x if isinstance(x, int | float) else
        lift(b, x, dtypes.BOOL if i < skipped else dtype).broadcast(shape).value
        for i, x in enumerate(operands)
    ]  # fmt: skip
    return Tensor(b, b.elementwise(name, *inputs))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return fn("where", condition, a, b)


def fma(a: Tensor, b: Operand, c: Operand) -> Tensor:
    """a*b + c, in one instruction where the type has one."""
    factor = b.known if isinstance(b, Tensor) else b
    if factor == -1 and isinstance(c, Tensor):
        return c - a
    return fn("fma", a, b, c) if a.dtype.is_float and factor != 1 else c + a * b


def add_up(terms: Iterable[Tensor]) -> Tensor:
    """Unlike `sum`, it does not start from a zero, which would turn -0.0 into 0.0."""
    return functools.reduce(operator.add, terms)


def exp(x: Tensor) -> Tensor:
    return fn("exp", x)


def log(x: Tensor) -> Tensor:
    return fn("log", x)


def clamp(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else fn("maximum", x, low)
    return x if high is None else fn("minimum", x, high)


def positions(b: Builder, expr: Size, shape: Shape) -> Tensor:
    """`expr` of each element's index, in 32 bits if it is known to fit."""
    low, high = sizes.bounds(expr, sizes.dim_ranges(shape))
    fits = all(isinstance(end, int) and abs(end) < 2**31 - 1 for end in (low, high))
    return Tensor(b, b.iota(expr, shape, dtypes.I32 if fits else dtypes.I64))


_NUMBERS: dict[type, DType] = {bool: dtypes.BOOL, float: dtypes.F32}
_CATEGORY = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2}


def _join(a: DType, b: DType) -> DType:
    if _CATEGORY[a.kind] != _CATEGORY[b.kind]:
        return max(a, b, key=lambda dtype: _CATEGORY[dtype.kind])
    if a is not b and a.is_float and a.bits == b.bits:
        return dtypes.F32
    if a.kind != b.kind:
        bits = max(2 * x.bits if x.kind == "unsigned" else x.bits for x in (a, b))
        return dtypes.BY_NAME[f"i{min(bits, 64)}"]
    return max(a, b, key=lambda dtype: dtype.bits)


def promote(*operands: Operand) -> DType:
    """Torch's result type: 0-d tensors, and then numbers, count only if of a higher category."""
    tiers: dict[int, DType] = {}
    for x in operands:
        if isinstance(x, Tensor):
            tier = 1 if x.rank == 0 else 0
            if x.weak:
                tier = 2
            dtype = dtypes.F32 if x.weak and x.dtype.is_float else x.dtype
        else:
            tier, dtype = 2, _NUMBERS.get(type(x), dtypes.I64)
        tiers[tier] = _join(tiers.get(tier, dtype), dtype)
    return max((tiers[tier] for tier in sorted(tiers)), key=lambda dtype: _CATEGORY[dtype.kind])
