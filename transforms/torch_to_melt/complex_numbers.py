"""Complex arithmetic, as real arithmetic on a real and an imaginary part.

Kernels have no complex type. A complex tensor that a rule here gives is a `Pair` of real values,
which fuse like any others. It comes into memory only for a call or as a result, so in

    view_as_real(view_as_complex(x) * turn)

nothing complex is ever stored. As in eager, a real operand counts as x + 0j, so that an infinity
spreads to the other part as a NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dialects import dtypes
from ...dialects.dtypes import DType
from ...dialects.graph import Tagged
from ...dialects.torch_ir import Op, Var, vars_in
from . import rules
from .pointwise import hypot
from .rules import Context
from .tensor import INF, Decline, Tensor, exp, fn, where

PARTS = {dtypes.BY_NAME[f"complex<{part}>"]: dtypes.BY_NAME[part] for part in ("f32", "f64")}

# These do the same to each part. The positions are those of the arguments that hold elements.
_PARTWISE = {
    name: positions
    for names, positions in {
        """view _unsafe_view reshape squeeze unsqueeze alias detach expand permute t transpose slice
        select slice_backward select_backward flip roll repeat index index_select gather embedding
        clone _to_copy cat stack neg _neg_view sum mean zeros_like new_zeros scalar_tensor""": (0,),
        "full": (1,),
        "masked_fill index_put": (0, 2),
        "copy slice_scatter select_scatter": (0, 1),
        "where": (1, 2),
        "zeros": (),
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Pair:
    real: Tensor
    imag: Tensor

    @staticmethod
    def of_last_axis(x: Tensor) -> "Pair":
        real, imag = (x.slice(x.rank - 1, k, 1).reshape(x.shape[:-1]) for k in (0, 1))
        return Pair(real, imag)

    def along_last_axis(self) -> Tensor:
        parts = [x.reshape((*x.shape, 1)).value for x in (self.real, self.imag)]
        return self.real.wrap(self.real.b.concat(parts, self.real.rank))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Pair":
        return Pair(function(self.real), function(self.imag))

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: "Pair") -> "Pair":
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Pair(a * c - b * d, a * d + b * c)


def is_complex(var: Var | None) -> bool:
    return var is not None and var.dtype in PARTS and not var.device


def covers(op: Op) -> bool:
    """Whether it takes or gives complex numbers, and there is a rule for that."""
    operands, results = list(vars_in(op.args)), [var for var in op.results if var]
    is_known = op.base_name in _FORMULAS or op.base_name in _PARTWISE
    is_plain = not (op.reveals or op.updates or "out" in op.keywords) and len(results) == 1
    if not (is_known and is_plain and any(map(is_complex, (*operands, *results)))):
        return False
    if any(0 in var.shape for var in (*operands, *results)):
        return False
    return is_complex(results[0]) or (results[0].is_generated and op.base_name in _FORMULAS)


def expand(c: Context, args: Sequence[Any]) -> Pair | Tensor:
    """The result of an operator that this module `covers`. Its complex operands are pairs."""
    result = replace(c.result, dtype=PARTS.get(c.dtype, c.dtype))
    c = replace(c, op=c.op.clone(results=[result]))
    if c.op.base_name in _PARTWISE:
        return _partwise(c, args)
    found = _FORMULAS[c.op.base_name](c, *args)
    return found.map(lambda x: x.broadcast(c.shape)) if isinstance(found, Pair) else found


def _partwise(c: Context, args: Sequence[Any]) -> Pair:
    if (rule := rules.find(c.op)) is None:
        raise Decline

    def part(x: Any, name: str) -> Any:
        if type(x) is tuple:
            return tuple(part(item, name) for item in x)
        return getattr(_pair(c, x, c.dtype), name)

    def apply(name: str) -> Tensor:
        positions = _PARTWISE[c.op.base_name]
        own = [part(x, name) if i in positions else x for i, x in enumerate(args)]
        (found,) = c.apply(rule, own)
        assert found is not None
        return found

    return Pair(apply("real"), apply("imag"))


def _pair(c: Context, x: Any, dtype: DType) -> Pair:
    if isinstance(x, Pair):
        return x.map(lambda part: part.to(dtype))
    if isinstance(x, Tagged) and x.tag == "complex":
        return Pair(*(c.lift(part, dtype) for part in x.value))
    real = c.lift(x, dtype)
    return Pair(real, c.lift(0, dtype).broadcast(real.shape))


def _on_pairs(formula: Callable[..., Pair | Tensor]) -> Callable[..., Pair | Tensor]:
    return lambda c, *args: formula(*(_pair(c, x, c.dtype) for x in args))


def _divide(x: Pair, y: Pair) -> Pair:
    """Smith's method, which divides by the larger part first, so that no square overflows."""
    is_wide = abs(y.real) >= abs(y.imag)
    large, small = where(is_wide, y.real, y.imag), where(is_wide, y.imag, y.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = where(is_wide, x.real + x.imag * ratio, x.real * ratio + x.imag) * scale
    imag = where(is_wide, x.imag - x.real * ratio, x.imag * ratio - x.real) * scale
    by_zero, is_zero = x.map(lambda part: part / abs(large)), large.eq(0) & small.eq(0)
    return Pair(where(is_zero, by_zero.real, real), where(is_zero, by_zero.imag, imag))


def _exp(z: Pair) -> Pair:
    """In two factors, since exp(real) may overflow where its product with a cosine does not."""
    root = exp(z.real * 0.5)
    real, imag = (root * fn(name, z.imag) * root for name in ("cos", "sin"))
    has_no_angle = ~(abs(z.imag) < INF) & abs(z.real).eq(INF)
    imag = where(z.imag.eq(0), z.imag, where(has_no_angle & (z.real < 0), 0, imag))
    return Pair(where(has_no_angle, root, real), imag)


def _sign(z: Pair) -> Pair:
    length = hypot(z.real, z.imag)
    return z.map(lambda part: where(length.eq(0), 0, part / length))


def _negated(z: Pair) -> Pair:
    return z.map(Tensor.__neg__)


_conjugate = _on_pairs(lambda z: Pair(z.real, -z.imag))


def _equal(c: Context, x: Any, y: Any) -> Tensor:
    types = {z.real.dtype for z in (x, y) if isinstance(z, Pair)}
    if len(types) > 1 or isinstance(x, Tensor) or isinstance(y, Tensor):
        raise Decline
    a, b = (_pair(c, z, *types) for z in (x, y))
    return a.real.eq(b.real) & a.imag.eq(b.imag)


def _quotient(c: Context, x: Any, y: Any, rounding: str | None = None) -> Pair | Tensor:
    if rounding is not None:
        raise Decline
    return _on_pairs(_divide)(c, x, y)


_FORMULAS: dict[str, Callable[..., Pair | Tensor]] = {
    "view_as_complex": lambda c, x: Pair.of_last_axis(x),
    "view_as_real": lambda c, z: z.along_last_axis(),
    "complex": lambda c, real, imag: Pair(real, imag),
    "polar": lambda c, length, angle: Pair(length * fn("cos", angle), length * fn("sin", angle)),
    "_conj": _conjugate,
    "_conj_physical": _conjugate,
    "conj_physical": _conjugate,
    "add": _on_pairs(lambda x, y, alpha: x + alpha * y),
    "sub": _on_pairs(lambda x, y, alpha: x + _negated(alpha) * y),
    "mul": _on_pairs(Pair.__mul__),
    "div": _quotient,
    "exp": _on_pairs(_exp),
    "sgn": _on_pairs(_sign),
    "abs": _on_pairs(lambda z: hypot(z.real, z.imag)),
    "eq": _equal,
    "ne": lambda c, x, y: ~_equal(c, x, y),
    "angle": _on_pairs(lambda z: fn("atan2", z.imag, z.real)),
}
