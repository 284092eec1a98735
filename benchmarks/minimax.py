"""Fits the polynomials of the vector math, and prints the module that holds them.

    python benchmarks/minimax.py > codegen/math/coefficients.py

Each fit minimises the greatest weighted error by Lawson's iteration. Coefficients are rounded
one at a time from the constant term up, and the rest refitted to absorb the rounding.
"""

import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np

mp.mp.dps = 60
Real = Callable[[mp.mpf], mp.mpf]
HEADER = '''\
"""Minimax polynomials, lowest term first: for f32, and after an empty line for f64.

Written by benchmarks/minimax.py. Errors are relative, in exact arithmetic.
"""


def _read(table: str) -> dict[int, list[float]]:
    """By the bits of the float type. A term is exact once it is rounded to that type."""
    rows = zip((32, 64), table.split("\\n\\n"), strict=False)
    return {bits: [float(term) for term in row.split()] for bits, row in rows}
'''


@dataclass(frozen=True)
class Fit:
    """P approximates `function` on `interval`; an error in P counts times `weight`."""

    identity: str
    function: Real
    weight: Real
    interval: tuple[float, float]
    terms: dict[int, int]  # by the bits of the float type


def odd_series(name: str, f: Real, end: float, terms: int) -> Fit:
    return Fit(
        f"{name}(x) = x + x^3 P(x^2)",
        lambda s: (f(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: s**1.5 / f(mp.sqrt(s)),
        (0, end**2),
        {32: terms},
    )


def scaled_erfc(q: mp.mpf) -> mp.mpf:
    x = 4 / (1 - q) - 2
    return mp.erfc(x) * mp.exp(x * x) * (x + 2)


FITS = {
    "EXP": Fit(
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: x / mp.exp(x),
        (-0.3467, 0.3467),
        {32: 5, 64: 11},
    ),
    "EXP2": Fit(
        "2^x = 1 + x P(x)",
        lambda x: (2**x - 1) / x,
        lambda x: x / (2**x - 1),
        (-0.5, 0.5),
        {32: 6, 64: 11},
    ),
    "EXPM1": Fit(
        "expm1(x) = x + x^2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-0.3467, 0.3467),
        {32: 5, 64: 10},
    ),
    "LOG1P": Fit(
        "log1p(x) = x + x^2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.3334, 0.3334),
        {32: 8, 64: 20},
    ),
    "ATANH": Fit(
        "atanh(x) = x + x^3/3 + x^5 P(x^2)",
        lambda s: (mp.atanh(mp.sqrt(s)) / mp.sqrt(s) - 1 - s / 3) / s**2,
        lambda s: s**2,
        (0, 0.0401),
        {32: 3},
    ),
    "ERF": Fit(
        "erf(x) = 1 - 2^(x P(x))",
        lambda x: mp.log(mp.erfc(x), 2) / x,
        lambda x: x * mp.log(2) * max(mp.erfc(x), 2e-7) / mp.erf(x),
        (0, 4),
        {32: 8},
    ),
    "ERFC": Fit(
        "erfc(x) = exp(-x^2) P((x - 2) / (x + 2)) / (x + 2)",
        scaled_erfc,
        lambda q: 1 / scaled_erfc(q),
        (-1, 0.675),
        {32: 10},
    ),
    "COS": Fit(
        "cos(x) = 1 + x^2 P(x^2)",
        lambda s: (mp.cos(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.cos(mp.sqrt(s)),
        (0, 0.79**2),
        {32: 4},
    ),
    "SIN": odd_series("sin", mp.sin, 0.79, 3),
    "ASIN": odd_series("asin", mp.asin, 0.5, 5),
    "ATAN": odd_series("atan", mp.atan, 1, 8),
    "SINH": odd_series("sinh", mp.sinh, 1, 4),
    "TANH": odd_series("tanh", mp.tanh, 0.6, 4),
}


def lawson(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    emphasis = np.ones(len(values))
    for _ in range(150):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=None)[0]
        emphasis *= abs(basis @ solution - values) + 1e-300
        emphasis /= emphasis.max()
    return solution


def solve(fit: Fit, bits: int) -> tuple[list[float], float]:
    """The coefficients, lowest first, and the greatest weighted error."""
    low, high = fit.interval
    count, reach = fit.terms[bits], max(-low, high)
    nodes = (1 + np.cos(np.pi * (np.arange(400) + 0.5) / 400)) / 2 * (high - low) + low
    points = [(x, fit.function(x), abs(fit.weight(x))) for x in map(mp.mpf, nodes)]
    basis = np.array([[float(w * (x / reach) ** k) for k in range(count)] for x, _, w in points])
    terms = [mp.mpf(0)] * count

    def residual() -> np.ndarray:
        return np.array([float((y - mp.polyval(terms[::-1], x)) * w) for x, y, w in points])

    for first in (0, *range(count)):  # twice at first, since one solve has only double precision
        for k, step in enumerate(lawson(basis[:, first:], residual()), first):
            terms[k] += mp.mpf(step) / mp.mpf(reach) ** k
        terms[first] = mp.mpf(float(np.dtype(f"float{bits}").type(terms[first])))
    return [float(term) for term in terms], abs(residual()).max()


def row(terms: list[float], bits: int) -> str:
    """The shortest decimals that give the same floats."""
    return " ".join(str(np.dtype(f"float{bits}").type(term)) for term in terms)


def definition(name: str, fit: Fit) -> str:
    solved = {bits: solve(fit, bits) for bits in fit.terms}
    errors = " and ".join(f"{error:.1e}" for _, error in solved.values())
    rows = [row(terms, bits) for bits, (terms, _) in solved.items()]
    code = f'{name} = _read("{rows[0]}")'
    if len(rows) > 1 or len(code) > 100:
        lines = (textwrap.indent(textwrap.fill(row, 96), "    ") for row in rows)
        code = f'{name} = _read("""\n' + "\n\n".join(lines) + '\n""")'
    return f"# {fit.identity}, to within {errors}\n{code}"


def main() -> None:
    print(HEADER, *itertools.starmap(definition, FITS.items()), sep="\n\n")


if __name__ == "__main__":
    main()
