"""Arguments that tracing lets pass and eager rejects.

An operator with such a constant stays a call, so that ATen raises its own error when the program
gets there. A number or a size that only the run reveals is checked by the host.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...dialects import dtypes, ops, sizes, table, torch_ir
from ...dialects.builder import Builder
from ...dialects.dtypes import DType
from ...dialects.graph import Tagged, Value
from ...dialects.sizes import Expr, Size
from ...dialects.torch_ir import Op, Var


@dataclass(frozen=True)
class _Conversion:
    """The arguments that eager converts to the result's type, and rejects if they overflow it."""

    positions: tuple[int, ...]
    reads_tensors: bool = False  # it converts a 0-d tensor there like a number
    spares_one: bool = False  # a single 16-bit element is filled by way of f64, unchecked
    is_factor: bool = False  # a rate or an exponent, which never comes near the range of f32


def _rows(rows: dict[str, Any]) -> dict[str, Any]:
    return {name: row for names, row in rows.items() for name in names.split()}


_CONVERSIONS: dict[str, _Conversion] = _rows(
    {
        "scalar_tensor": _Conversion((0,), spares_one=True),
        "fill full full_like": _Conversion((1,), spares_one=True),
        "new_full": _Conversion((2,), spares_one=True),
        "masked_fill": _Conversion((2,), reads_tensors=True),
        "index_fill": _Conversion((3,), reads_tensors=True),
        "scatter": _Conversion((3,)),
        "constant_pad_nd threshold": _Conversion((2,)),
        "clamp hardtanh": _Conversion((1, 2)),
        "clamp_min clamp_max hardshrink": _Conversion((1,)),
        "add sub rsub": _Conversion((2,), is_factor=True),
        "index_add": _Conversion((4,), is_factor=True),
        "pow": _Conversion((1,), is_factor=True),
    }
)


def _overflows(dtype: DType, number: Any) -> bool:
    """As -1e9 does an f16. An unsigned type takes -1 for its largest value."""
    if dtype is dtypes.BOOL or type(number) not in (int, float):
        return False
    if not math.isfinite(number):
        return dtype.is_integer
    is_wrapped = dtype.kind == "unsigned" and type(number) is int
    return not (-dtype.largest if is_wrapped else _lowest(dtype)) <= number <= dtype.largest


def _lowest(dtype: DType) -> int | float:
    return -dtype.largest if dtype.is_float else dtype.lowest


def _is_below(a: Any, b: Any) -> bool:
    return type(a) in (int, float) and type(b) in (int, float) and a < b


def _is_unknown(x: Any) -> bool:
    return isinstance(x, Expr) or (isinstance(x, Var) and not x.is_tensor)


def _bad_range(dtype: DType, *args: Any) -> bool:
    *low, high = [x for x in args if type(x) is int] or [1]
    return any(_overflows(dtype, x) for x in (*low, high - 1))


# Each takes the type of the result, and then the operator's arguments. These are rare enough
# that ATen may also judge a number that changes.
_TESTS: dict[str, Callable[..., bool]] = _rows(
    {
        "randint randint_like": _bad_range,
        "uniform": lambda dtype, x, low, high, *_: _is_below(high, low),
        "native_dropout": lambda dtype, x, p, *_: _is_below(p, 0) or _is_below(1, p),
        "smooth_l1_loss": lambda dtype, x, y, reduction, beta, *_: _is_below(beta, 0),
        "celu": lambda dtype, x, alpha, *_: alpha == 0 or _is_unknown(alpha),
        "softshrink": lambda dtype, x, limit, *_: (
            _is_below(limit, 0) or _is_below(dtype.largest, limit) or _is_unknown(limit)
        ),
        "pow": lambda dtype, x, exponent, *_: dtype.is_integer and _is_unknown(exponent),
    }
)


def _converted(op: Op, result: Var) -> Iterator[Any]:
    row = _CONVERSIONS.get(op.base_name)
    is_half = result.dtype in (dtypes.F16, dtypes.BF16)
    if row is None or (row.spares_one and is_half and sizes.product(result.shape) == 1):
        return
    for arg in (op.args[i] for i in row.positions if i < len(op.args)):
        if row.reads_tensors or not (isinstance(arg, Var) and arg.is_tensor):
            yield arg


_EXTREMES = ("max", "min", "amax", "amin", "aminmax", "argmax", "argmin")
_NORMS = ("linalg_vector_norm", "norm", "_foreach_norm")


def _reduced_counts(op: Op) -> Iterator[tuple[Size, bool]]:
    """How many elements a reduction without an identity takes in; and if none are an IndexError."""
    name, rest = op.base_name, [*op.args[1:], None, None]
    if name in _NORMS and (rest[0] == math.inf or _is_below(rest[0], 0)):
        axes = rest[1]
    elif name in _EXTREMES and not isinstance(rest[0], Var):
        axes = rest[0]
    else:
        return
    listed = (axes,) if type(axes) is int else axes if type(axes) is tuple else ()
    is_index_error = name.startswith("arg") or (name in _EXTREMES and bool(listed))
    for x in torch_ir.vars_in(op.args[0]):
        lengths = [x.shape[axis] for axis in listed] if listed and x.shape else x.shape
        yield sizes.product(lengths), is_index_error


def is_rejected(op: Op) -> bool:
    result = next(filter(None, op.results), None)
    if result is None:
        return False
    test = _TESTS.get(op.base_name)
    return (
        bool(test and test(result.dtype, *op.args))
        or any(_overflows(result.dtype, number) for number in _converted(op, result))
        or any(count == 0 for count, _ in _reduced_counts(op))
    )


@dataclass(frozen=True)
class RunTimeChecks:
    """Emits calls that have no result. Like any that may fail, they precede all later effects."""

    b: Builder
    values: Mapping[Var, Value]
    holders: Mapping[Var, Var]  # the 0-d tensor that a number was read from

    def add(self, op: Op) -> None:
        """Check what eager would of `op`, which is being expanded."""
        for count, is_index_error in _reduced_counts(op):
            if not sizes.is_nonnegative(count - 1):
                complaint = f"{op.base_name}(): cannot reduce no elements, since it has no identity"
                self.call("nonempty", count, is_index_error, complaint)
        for result in filter(None, op.results):
            dtype = result.dtype
            for number in _converted(op, result):
                is_harmless = _CONVERSIONS[op.base_name].is_factor and dtype.largest > 1e38
                if not is_harmless and self.may_overflow(number, dtype):
                    self.call("fits", number, dtype.torch, _lowest(dtype), dtype.largest)

    def may_overflow(self, number: Any, dtype: DType) -> bool:
        if not isinstance(number, Var | Expr) or dtype is dtypes.BOOL:
            return False
        if isinstance(number, Expr) or number.kind == "int":
            source = dtypes.I64
        elif number.kind == "bool":
            source = dtypes.BOOL
        else:
            source = self.holders.get(number, number).dtype
            source = source if source.is_generated else dtypes.F64
        is_within = _lowest(dtype) <= _lowest(source) and source.largest <= dtype.largest
        return not is_within or (source.is_float and not dtype.is_float)

    def call(self, name: str, subject: Var | Size, *args: Any) -> None:
        if isinstance(subject, Var) and subject.expr is not None:
            subject = subject.expr
        inputs = []
        if isinstance(subject, Var):
            value, first = self.values[subject], Tagged("operand", 0)
            inputs = [self.b.place(value, ()) if subject.is_generated else value]
        else:
            first = Tagged("size", str(subject))
        self.b.add(ops.Call(inputs, [], target=table.CHECK + name, args=(first, *args)))
