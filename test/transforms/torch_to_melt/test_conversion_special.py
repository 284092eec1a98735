"""Special functions, which are expanded into primitives, against references in f64."""

from functools import partial

import mpmath
import pytest
import torch
from torch import special

from support import compiled
from support.conversion import check, fallbacks, run

INF, NAN = float("inf"), float("nan")
MAGNITUDES = torch.cat([torch.logspace(-6, 4, 300), torch.linspace(0.013, 11.9, 500)]).double()
SIGNED = torch.cat([MAGNITUDES, -MAGNITUDES[MAGNITUDES < 30]])
BETWEEN_POLES = SIGNED[(SIGNED > 0) | ((SIGNED - SIGNED.round()).abs() > 0.05)]
SMALL = SIGNED[SIGNED.abs() < 80]
UNIT = torch.cat([torch.logspace(-37, -0.01, 300), 1 - torch.logspace(-7, -0.01, 300)]).double()

# The points, and the magnitude below which the error is absolute, because there are roots nearby.
FUNCTIONS = {
    "lgamma": (torch.lgamma, MAGNITUDES, 0),
    "lgamma, reflected": (torch.lgamma, SIGNED, 3),
    "mvlgamma": (partial(torch.mvlgamma, p=3), MAGNITUDES + 1, 1),
    "digamma": (torch.digamma, SIGNED, 2),
    "tetragamma": (partial(torch.polygamma, 2), BETWEEN_POLES, 16),
    "hexagamma": (partial(torch.polygamma, 5), BETWEEN_POLES, 0),
    "erfinv": (torch.erfinv, torch.cat([UNIT, -UNIT]), 0),
    "ndtri": (special.ndtri, UNIT, 0),
    "erfcx": (special.erfcx, SIGNED[SIGNED > -9], 0),
    "log_ndtr": (special.log_ndtr, -SIGNED, 1e-2),
    "i0": (special.i0, SMALL, 0),
    "i1": (special.i1, SMALL, 0),
    "i0e": (special.i0e, SIGNED, 0),
    "i1e": (special.i1e, SIGNED, 0),
    "k0": (special.modified_bessel_k0, SMALL.abs(), 0),
    "k1": (special.modified_bessel_k1, SMALL.abs(), 0),
    "k0e": (special.scaled_modified_bessel_k0, MAGNITUDES, 0),
    "k1e": (special.scaled_modified_bessel_k1, MAGNITUDES, 0),
    "j0": (special.bessel_j0, SMALL[::5], 0.3),
    "j1": (special.bessel_j1, SMALL[::5], 0.3),
    "y0": (special.bessel_y0, SMALL.abs()[::13], 0.3),
    "y1": (special.bessel_y1, SMALL.abs()[::13], 0.3),
    "spherical j0": (special.spherical_bessel_j0, SMALL, 0),
}
# Eager has only six digits of these, even in f64, where they are therefore left to it.
EXACT = {f"{k}{n}": partial(getattr(mpmath, f"bessel{k}"), n) for k in "jy" for n in (0, 1)}


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 3e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled
def test_error_is_bounded(name, dtype, bound):
    fn, points, floor = FUNCTIONS[name]
    x = points.to(dtype)
    if name in EXACT and dtype is torch.float64:
        check(fn, x, calls=[f"aten.special_bessel_{name}.default"], rtol=0, atol=0)
        return
    (got,), graph = run(fn, [x])
    want = fn(x.double())
    if name in EXACT:
        want = torch.tensor([float(EXACT[name](point)) for point in x.tolist()], dtype=want.dtype)
    assert ((got - want).abs() / want.abs().clamp(min=floor))[got != want].max() < bound
    assert not fallbacks(graph)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name):
    x = torch.tensor([0, -0.0, 1, -1, 2, -2, -7.5, 1e30, INF, -INF, NAN], dtype=torch.float64)
    check(FUNCTIONS[name][0], x[x != 1e30].float() if name in EXACT else x)


def test_lgamma_has_a_pole_where_its_reflection_overflows():
    check(torch.lgamma, torch.tensor([-3e38, 3e38]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_operators_on_bits_are_exact(dtype):
    info = torch.finfo(dtype)
    values = [0, 1, 0.3, 7.5, info.max, info.tiny, info.tiny * info.eps, INF, NAN]
    x = torch.tensor(values + [-value for value in values], dtype=dtype)
    check(lambda x: (x.nextafter(x[:, None]), *x.frexp()), x, rtol=0, atol=0)


POLYNOMIALS = [name for name in special.__all__ if "_polynomial_" in name]


@pytest.mark.parametrize("name", POLYNOMIALS)
@pytest.mark.sampled
def test_orthogonal_polynomials(name):
    edges = torch.tensor([0, 1, -1, 0.5, 1e300, INF, -INF, NAN], dtype=torch.float64)
    x = torch.cat([edges, torch.linspace(-1.3, 2.1, 41, dtype=torch.float64)])
    degrees = torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 8, 9, 10, 31, 513, INF, NAN])
    check(getattr(special, name), x[:, None], degrees, rtol=1e-9, atol=1e-9)


def test_each_lane_of_a_kernel_stops_at_its_own_degree(target):
    def fn(x, n):
        kinds = ("chebyshev_polynomial_v", "hermite_polynomial_h", "laguerre_polynomial_l")
        return [getattr(special, kind)(x, n) for kind in kinds]

    x, n = torch.linspace(-1.5, 1.5, 75), torch.arange(75) * 7 % 15 - 2
    ours = compiled.check(fn, x, n, target=target)
    for got, want in zip(ours(x, n), fn(x.double(), n), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_gcd_and_lcm(target, dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([0, 1, 2, 6, 35, 89, 55, 120, info.max]).to(dtype)
    x = torch.cat([x, -x])
    compiled.check(lambda x: (x.gcd(x[:, None]), x.lcm(x[:, None])), x, target=target)
