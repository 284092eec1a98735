"""Integer expressions, for symbolic sizes and for index arithmetic alike.

A `Size` is a plain int or an `Expr`: a polynomial, in canonical form, over symbols and over
`//`, `%`, `min` and `max` of further sizes. Equal polynomials compare equal. The text form is
Python's, and division rounds down as in Python.

A symbol that starts with `s` is at least 1. Any other, such as the data-dependent `u0`, may be
any integer, unless it is an index listed in a `Ranges`, where `{"d0": n}` means 0 <= d0 < n.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

MAX_TEXT = 20_000  # characters in one expression
MAX_TERMS = 2_000  # terms in one product, once multiplied out


class Atom(str):
    """A symbol (`fn` is empty) or a non-polynomial function of sizes. The string is its text."""

    fn: str
    args: tuple["Size", ...]
    symbols: frozenset[str]


Monomial = tuple[Atom, ...]


class Expr:
    """A non-constant size."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        self.symbols: frozenset[str] = frozenset().union(*(a.symbols for m in terms for a in m))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: "Size") -> "Size":
        result = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            result[monomial] = result.get(monomial, 0) + coefficient
        return _from_terms(result)

    def __mul__(self, other: "Size") -> "Size":
        if len(self.terms) * len(terms(other)) > MAX_TERMS:
            raise ValueError(f"size expression has more than {MAX_TERMS} terms")
        result: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                result[monomial] = result.get(monomial, 0) + a * b
        return _from_terms(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return floordiv(self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return floordiv(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return mod(self, other)

    def __rmod__(self, other: "Size") -> "Size":
        return mod(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms.items(), key=lambda t: (not t[0], t[0])):
            factors = monomial if abs(coefficient) == 1 else (*monomial, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + ("*".join(factors) or "1")
        return text[3:] if text[1] == "+" else "-" + text[3:]


Size = int | Expr
Shape = tuple[Size, ...]
Ranges = Mapping[str, Size]
_NO_RANGES: Ranges = {}


def terms(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def constant_term(size: Size) -> int:
    return terms(size).get((), 0)


def _from_terms(raw: dict[Monomial, int]) -> Size:
    kept = {monomial: c for monomial, c in raw.items() if c}
    return Expr(kept) if any(kept) else kept.get((), 0)


@functools.lru_cache(maxsize=4096)
def symbol(name: str) -> Expr:
    atom = Atom(name)
    atom.fn, atom.args, atom.symbols = "", (), frozenset([name])
    return Expr({(atom,): 1})


def _apply(fn: str, a: Size, b: Size) -> Expr:
    left, right = (str(x) if isinstance(x, int) or as_atom(x) else f"({x})" for x in (a, b))
    atom = Atom(f"{fn}({a}, {b})" if fn.isalpha() else f"({left}{fn}{right})")
    atom.fn, atom.args, atom.symbols = fn, (a, b), symbols(a) | symbols(b)
    return Expr({(atom,): 1})


def dims(rank: int) -> Shape:
    """The symbols d0, d1, ... by which an index map names the axes of its result."""
    return tuple(symbol(f"d{axis}") for axis in range(rank))


def dim_ranges(shape: Shape) -> dict[str, Size]:
    return {f"d{axis}": size for axis, size in enumerate(shape)}


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def as_symbol(size: Size) -> str | None:
    atom = as_atom(size)
    return str(atom) if atom and not atom.fn else None


def symbols(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def depend_on_data(*sizes: Size) -> bool:
    """Any other symbol starts with `s`, and is known before a function runs."""
    return not all(name.startswith("s") for name in symbols(*sizes))


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of `size`, innermost first."""
    for monomial in terms(size):
        for atom in monomial:
            for argument in atom.args:
                yield from atoms(argument)
            yield atom


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def dot(left: Sequence[Size], right: Sequence[Size]) -> Size:
    return functools.reduce(operator.add, map(operator.mul, left, right), 0)


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def exact_div(a: Size, b: Size) -> Size | None:
    """`a / b` if it is a polynomial with integer coefficients."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0:
        return None
    divisor, scale = _leading(b)
    quotient: Size = 0
    while a != 0:
        monomial, coefficient = _leading(a)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % scale:
            return None
        step = _from_terms({tuple(rest): coefficient // scale})
        quotient, a = quotient + step, a - step * b
    return quotient


def _leading(size: Size) -> tuple[Monomial, int]:
    return max(terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def coefficients(size: Size, indices: Iterable[str]) -> dict[Size, Size]:
    """Write `size` as a sum of part * coefficient, where only the parts mention `indices`.

    With indices d0 and d1, `d0*s0 - d0 + d1//2 + 3` gives {d0: s0 - 1, d1//2: 1, 1: 3}.
    """
    names = frozenset(indices)
    grouped: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in terms(size).items():
        part = tuple(atom for atom in monomial if atom.symbols & names)
        rest = tuple(atom for atom in monomial if not atom.symbols & names)
        grouped.setdefault(part, {})[rest] = coefficient
    return {_from_terms({part: 1}): _from_terms(rest) for part, rest in grouped.items()}


def slope(size: Size, name: str) -> Size | None:
    """How much `size` grows when `name` grows by one, or None if that varies with `name`."""
    if not isinstance(size, Expr) or name not in size.symbols:
        return 0
    parts = coefficients(size, [name])
    parts.pop(1, None)
    return parts[symbol(name)] if list(parts) == [symbol(name)] else None


def is_nonnegative(size: Size, ranges: Ranges = _NO_RANGES) -> bool:
    """True if `size >= 0` can be proved."""
    if isinstance(size, int):
        return size >= 0
    if size.symbols & ranges.keys():
        low = bounds(size, ranges)[0]
        return low is not None and is_nonnegative(low)
    shifted: Size = 0  # each atom written as its least value plus something non-negative
    for monomial, coefficient in size.terms.items():
        least = [_least(atom) for atom in monomial]
        if None in least:
            return False
        factors = (Expr({(a,): 1}) + (n or 0) for a, n in zip(monomial, least, strict=True))
        shifted += product(factors) * coefficient
    return all(c >= 0 for c in terms(shifted).values())


@functools.lru_cache(maxsize=65536)  # or nested atoms take exponential time
def _least(atom: Atom) -> int | None:
    if not atom.fn:
        return 1 if atom.startswith("s") else None
    a, b = atom.args
    if atom.fn in ("min", "max"):
        holds = all if atom.fn == "min" else any
        return next((n for n in (1, 0) if holds(is_nonnegative(x - n) for x in (a, b))), None)
    return 0 if is_nonnegative(b) and (atom.fn == "%" or is_nonnegative(a)) else None


def bounds(size: Size, ranges: Ranges) -> tuple[Size | None, Size | None]:
    """Inclusive bounds of `size` that mention no index of `ranges`; None where unknown."""
    low: Size | None = 0
    high: Size | None = 0
    for part, coefficient in coefficients(size, ranges).items():
        ends = (1, 1) if part == 1 else _part_bounds(part, ranges)
        if part != 1 and not is_nonnegative(coefficient):
            if not is_nonnegative(-coefficient):
                return None, None
            ends = ends[::-1]
        low = None if low is None or ends[0] is None else low + ends[0] * coefficient
        high = None if high is None or ends[1] is None else high + ends[1] * coefficient
    return low, high


def _part_bounds(part: Size, ranges: Ranges) -> tuple[Size | None, Size | None]:
    atom = as_atom(part)
    if atom is None:
        return None, None
    if not atom.fn:
        return 0, ranges[atom] - 1
    a, b = atom.args
    left = bounds(a, ranges)
    if atom.fn in ("min", "max"):
        pick, known = _FUNCTIONS[atom.fn], []
        for end, pair in enumerate(zip(left, bounds(b, ranges), strict=True)):
            found = [x for x in pair if x is not None]
            one_suffices = found and end == (atom.fn == "min")
            usable = len(found) == 2 or one_suffices
            known.append(pick(found[0], found[-1], _NO_RANGES) if usable else None)
        return known[0], known[1]
    if symbols(b) & ranges.keys() or not is_nonnegative(b):
        return None, None
    if atom.fn == "%":
        return 0, b - 1
    low, high = (None if end is None else floordiv(end, b) for end in left)
    return low, high


def is_below(size: Size, limit: Size, ranges: Ranges = _NO_RANGES) -> bool:
    """True if `0 <= size < limit` can be proved."""
    return is_nonnegative(size, ranges) and is_nonnegative(limit - 1 - size, ranges)


def _split(a: Size, b: Size, ranges: Ranges) -> tuple[Size, Size]:
    """(q, r) with a = q*b + r, where q takes the parts of `a` that `b` divides."""
    quotient: Size = 0
    for part, coefficient in coefficients(a, ranges).items():
        whole = exact_div(coefficient, b)
        if whole is None:
            pieces = (exact_div(_from_terms({m: c}), b) for m, c in terms(coefficient).items())
            whole = sum((piece for piece in pieces if piece is not None), start=0)
        quotient += part * whole
    rest = a - quotient * b
    if isinstance(b, int) and b > 0:
        carry = constant_term(rest) // b
        if carry > 0 or isinstance(rest, int):
            return quotient + carry, rest - carry * b
    return quotient, rest


def _common_factor(a: Size, b: Size, ranges: Ranges) -> tuple[Size, Size, Size, Size] | None:
    """(g, x, y, b/g) with a = g*x + y and 0 <= y < g, for some factor g > 1 of `b`."""
    for coefficient in coefficients(a, ranges).values():
        factor = coefficient
        if isinstance(b, int):
            factor = math.gcd(b, *terms(coefficient).values())
        if factor == 1 or not is_nonnegative(factor) or (rest := exact_div(b, factor)) is None:
            continue
        x, y = _split(a, factor, ranges)
        if is_below(y, factor, ranges):
            return factor, x, y, rest
    return None


def floordiv(a: Size, b: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if b == 0:
        return 0  # only the index arithmetic of an empty tensor divides by zero
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = _split(a, b, ranges)
    if rest == 0 or is_below(rest, b, ranges):
        return quotient
    if found := _common_factor(rest, b, ranges):  # (g*x + y) // (g*n) = x // n
        return quotient + floordiv(found[1], found[3], ranges)
    inner = as_atom(rest)
    if inner and inner.fn == "//" and is_nonnegative(b):  # (x // m) // n = x // (m*n)
        return quotient + floordiv(inner.args[0], inner.args[1] * b, ranges)
    return quotient + _apply("//", rest, b)


def mod(a: Size, b: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    rest = _split(a, b, ranges)[1]
    if rest == 0 or is_below(rest, b, ranges):
        return rest
    if found := _common_factor(rest, b, ranges):  # (g*x + y) % (g*n) = g*(x % n) + y
        return found[0] * mod(found[1], found[3], ranges) + found[2]
    return _apply("%", rest, b)


def minimum(a: Size, b: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if is_nonnegative(b - a, ranges):
        return a
    return b if is_nonnegative(a - b, ranges) else _apply("min", *sorted((a, b), key=str))


def maximum(a: Size, b: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if is_nonnegative(a - b, ranges):
        return a
    return b if is_nonnegative(b - a, ranges) else _apply("max", *sorted((a, b), key=str))


_FUNCTIONS: dict[str, Callable[[Size, Size, Ranges], Size]] = {
    "//": floordiv,
    "%": mod,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, values: Mapping[str, Size], ranges: Ranges = _NO_RANGES) -> Size:
    """Replace symbols all at once, and simplify given the `ranges` of those that remain."""
    if isinstance(size, int):
        return size
    result: Size = 0
    for monomial, coefficient in size.terms.items():
        term: Size = coefficient
        for atom in monomial:
            if atom.fn:
                a, b = (substitute(argument, values, ranges) for argument in atom.args)
                term *= _FUNCTIONS[atom.fn](a, b, ranges)
            else:
                term *= values[atom] if atom in values else symbol(str(atom))
        result += term
    return result


def evaluate(
    size: Size, values: Mapping[str, Any], functions: Mapping[str, Callable[[Any, Any], Any]]
) -> Any:
    """`size` in other arithmetic, such as that of tensors. `functions` are its `min` and `max`."""
    operators = {"//": operator.floordiv, "%": operator.mod, **functions}

    def factor(atom: Atom) -> Any:
        if not atom.fn:
            return values[atom]
        return operators[atom.fn](*(evaluate(side, values, functions) for side in atom.args))

    return sum(math.prod(map(factor, monomial), start=n) for monomial, n in terms(size).items())


def estimate(size: Size, hints: Mapping[str, int], unknown: int = 64) -> int:
    """The value of `size` at the sizes that tracing saw. It guides choices, never results."""
    if isinstance(size, int):
        return size
    result = substitute(size, {name: hints.get(name, unknown) for name in size.symbols})
    assert isinstance(result, int)
    return result


def row_major(shape: Shape) -> Shape:
    return dense_strides(shape, range(len(shape)))


def dense_strides(shape: Shape, order: Iterable[int]) -> Shape:
    """The strides of a gapless tensor whose axes, slowest first, are `order`."""
    strides: list[Size] = [0] * len(shape)
    step: Size = 1
    for axis in reversed(list(order)):
        strides[axis] = step
        step *= shape[axis] if shape[axis] != 0 else 1
    return tuple(strides)


def flatten(index: Shape, strides: Shape, ranges: Ranges) -> Size:
    """The offset of `index`, with (x // n)*n + x % n put back together as x."""
    offset = dot(index, strides)
    while True:
        parts = coefficients(offset, ranges)
        for part, scale in parts.items():
            if (atom := as_atom(part)) and atom.fn == "%":
                x, n = atom.args
                quotient = floordiv(x, n, ranges)
                if quotient != 1 and parts.get(quotient) == scale * n:
                    offset += (x - quotient * n - part) * scale
                    break
        else:
            return offset


def unflatten(position: Size, shape: Shape, ranges: Ranges) -> Shape:
    """The index of the element at row-major `position`, which is taken to be in bounds."""
    index: list[Size] = []
    for axis, (size, stride) in enumerate(zip(shape, row_major(shape), strict=True)):
        quotient = floordiv(position, stride, ranges) if size != 1 else 0
        is_outermost = all(outer == 1 for outer in shape[:axis])
        index.append(quotient if is_outermost else mod(quotient, size, ranges))
    return tuple(index)


# Python's parser would also take comments, hexadecimals and look-alike letters, or warn of `1if`.
_TOKENS = re.compile(r"(?:\d++(?!\w)|[a-zA-Z_]\w*+|[-+*/%(),\s])*+", re.ASCII)
_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floordiv,
    ast.Mod: mod,
}


@functools.lru_cache(maxsize=65536)
def parse(text: str) -> Size:
    """Read the text form. Raises ValueError for anything else."""
    if len(text) > MAX_TEXT:
        raise ValueError(f"size expression is longer than {MAX_TEXT} characters")
    try:
        if not _TOKENS.fullmatch(text):
            raise SyntaxError
        return _from_ast(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:80]!r} is not a size expression") from None


def _from_ast(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value) if type(value) is int:
            return value
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_from_ast(operand)
        case ast.BinOp():
            steps = []  # a long sum nests to the left, deeper than Python recurses
            while isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                steps.append(node)
                node = node.left
            if steps:
                return functools.reduce(_apply_step, reversed(steps), _from_ast(node))
        case ast.Call(ast.Name("min" | "max" as fn), [left, right], []):
            return _FUNCTIONS[fn](_from_ast(left), _from_ast(right), _NO_RANGES)
    raise SyntaxError


def _apply_step(left: Size, node: ast.BinOp) -> Size:
    right = _from_ast(node.right)
    if right == 0 and isinstance(node.op, ast.FloorDiv | ast.Mod):
        raise ValueError("size expression divides by zero")
    return _OPERATORS[type(node.op)](left, right)
