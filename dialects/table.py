"""What operations choose among: elementwise functions, reductions, collectives and call targets.

Costs are vector instructions per element on a machine with fused multiply-add.
"""

from dataclasses import dataclass

from .dtypes import Kind

_FLOAT: frozenset[Kind] = frozenset(["float"])
_INTEGER: frozenset[Kind] = frozenset(["signed", "unsigned"])
_NUMBER = _FLOAT | _INTEGER
_BITS = _INTEGER | frozenset[Kind](["bool"])
_ANY = _NUMBER | _BITS


@dataclass(frozen=True)
class Function:
    """An elementwise function. Operands share one type, which is also the result's.

    The exceptions: a `predicate` gives a bool, and the first operand of `where` is one.
    """

    arity: int
    kinds: frozenset[Kind]
    cost: int = 1
    predicate: bool = False
    raises_on: frozenset[Kind] = frozenset()  # for some values of these kinds
    is_approximate: bool = False  # a kernel's last bits may differ from the reference's


def _rows(names: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), function)


def _approximate(arity: int, cost: int) -> Function:
    return Function(arity, _FLOAT, cost, is_approximate=True)


FUNCTIONS: dict[str, Function] = {
    **_rows("add sub mul", Function(2, _NUMBER)),
    **_rows("neg abs", Function(1, _NUMBER)),
    **_rows("minimum maximum", Function(2, _ANY, 3)),  # NaN if either is
    **_rows("eq ne lt le gt ge", Function(2, _ANY, predicate=True)),
    **_rows("and or xor", Function(2, _BITS)),
    "not": Function(1, _BITS),
    **_rows("shl shr", Function(2, _INTEGER, 3)),  # as torch: a wild count shifts everything out
    "where": Function(3, _ANY),
    "fma": _approximate(3, 1),  # a*b + c, rounded once
    "div": Function(2, _FLOAT, 16),
    **_rows("floordiv truncdiv", Function(2, _INTEGER, 100, raises_on=_INTEGER)),
    **_rows("remainder fmod", Function(2, _NUMBER, 100, raises_on=_INTEGER)),  # b's sign; a's
    **_rows("floor ceil trunc round", Function(1, _FLOAT, 2)),  # round: ties to even
    "copysign": Function(2, _FLOAT, 2),
    "sqrt": _approximate(1, 20),
    "rsqrt": _approximate(1, 36),
    **_rows("exp exp2", _approximate(1, 14)),
    **_rows("expm1 log log2 log10 log1p", _approximate(1, 24)),
    **_rows("sigmoid tanh erf", _approximate(1, 28)),
    **_rows("sin cos", _approximate(1, 32)),
    **_rows("tan asin acos atan sinh cosh asinh acosh atanh erfc", _approximate(1, 60)),
    **_rows("pow atan2", _approximate(2, 80)),
    "probability": Function(1, _FLOAT, 3, raises_on=_FLOAT),  # its operand, which must be in [0, 1]
    "gcd": Function(2, _INTEGER, 1000),
    # Of (n, p1, a, b, c, d, e): the term p[n] of the series with p[0] = 1 and
    #     (1 + e*k) p[k+1] = (a + b*k) p[k] - (c + d*k) p[k-1]
    # A fraction of n is dropped; an n below 0 or not finite gives 0.
    "recurrence": Function(7, _FLOAT, 400),
}


@dataclass(frozen=True)
class Reduction:
    """A way to reduce axes. `results` names what it returns, all of the operand's type."""

    results: tuple[str, ...]
    kinds: frozenset[Kind]
    cost: int = 1


REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(("sum",), _NUMBER),
    "prod": Reduction(("product",), _NUMBER),
    "max": Reduction(("max",), _ANY, 3),  # NaN if any element is; on bools, `any`
    "min": Reduction(("min",), _ANY, 3),
    "welford": Reduction(("mean", "sum of (x - mean)^2", "count"), _FLOAT, 4),
    "softmax": Reduction(("max", "sum of exp(x - max)"), _FLOAT, 20),
}


@dataclass(frozen=True)
class Collective:
    """A kind of communication, and the attributes that it needs besides `group`."""

    attributes: tuple[str, ...]
    is_in_place: bool = False  # its result takes the place of its operand
    is_even: bool = True  # its operand is as large on every rank
    may_be_direct: bool = False  # the runtime can send each peer just its share


COLLECTIVES: dict[str, Collective] = {
    "all_reduce": Collective(("op",), is_in_place=True),
    "broadcast": Collective(("root",), is_in_place=True),
    "all_gather": Collective(("ranks",), may_be_direct=True),
    "reduce_scatter": Collective(("op", "ranks"), may_be_direct=True),
    "all_to_all": Collective(("sends", "receives"), is_even=False),
}
REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


MATRIX_PRODUCTS = frozenset(
    f"aten.{name}.default" for name in ("mm", "addmm", "bmm", "baddbmm", "addbmm")
)
INTEGER_PRODUCT = "aten._int_mm.default"
CONVOLUTIONS = frozenset(["aten.convolution.default", "aten.convolution_backward.default"])
CONTROL_FLOW = "higher_order."  # how the calls start that run other functions: a `cond`, or a loop
COND = f"{CONTROL_FLOW}cond"
FOR_BLOCKS = "remelt.for_blocks"  # runs a function on blocks of rows: see `block-rows`
RESERVE = "remelt.reserve_philox"  # advances a GPU's generator, and gives `melt.philox` its state
SCALAR = "remelt.scalar"  # brings a Python number or a 0-d host tensor to the device
CHECK = "remelt.check_"  # how the calls start that raise where eager would, and do nothing else
COPY = "remelt.copy"  # into new memory, with given strides
STORE = "remelt.store"  # overwrites an argument that is on another device
SNAPSHOT = "remelt.snapshot"  # a copy that shares its memory until either is written
RETYPE = "aten.view.dtype"  # the same memory, as another type
AS_REAL = "remelt.as_real"  # a snapshot of a complex tensor, with its parts along a last axis
AS_COMPLEX = "remelt.as_complex"  # such memory, as a complex tensor
SETTLE_TIES = "remelt.settle_ties"  # puts equal elements in the order of ATen's `topk` or `sort`
ASSIGN_DATA = "remelt.assign_data.default"  # `x.data = value`, for the caller's tensor in a slot
RESIZE_STORAGE = "inductor.resize_storage_bytes_.default"  # of an argument


def is_unknown(target: str) -> bool:
    """Whether a call might do what its schema does not say: draw, keep state or communicate."""
    local = ("aten.", "prims.", "remelt.", "builtins.", "math.", "operator.", "torch.")
    return not target.startswith(local)


def may_fail(target: str) -> bool:
    """Whether a call might raise for some values of its operands, as a factorisation does."""
    is_ours = target.startswith(("remelt.", "builtins.", "math.", "operator.", "torch.", RETYPE))
    is_total = is_ours or is_library(target) or target == "aten.sort.stable"
    return target.startswith(CHECK) or not is_total


def is_library(target: str) -> bool:
    """Whether a call is one that we leave to a vendor library on purpose: no fallback."""
    target = target.replace(".out", ".default")
    is_product = target in MATRIX_PRODUCTS or target == INTEGER_PRODUCT
    return is_product or target in CONVOLUTIONS or "scaled_dot_product" in target
