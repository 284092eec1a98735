"""Complex arithmetic runs in real kernels, and shares no memory that eager does not."""

import itertools

import pytest
import torch

from support import conversion
from support.compiled import Compiled, check, leaf, observe, twin

INF, NAN = float("inf"), float("nan")


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def agrees(fn, *args, fallbacks=(), **options):
    compiled = Compiled(fn, **options)
    torch.testing.assert_close(observe(compiled, None, twin(args)), observe(fn, None, twin(args)))
    assert sorted({each.op for each in compiled.report.fallbacks}) == list(fallbacks)
    assert compiled.report.kernels
    return compiled


def rotary(x, turns):
    z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(z * turns[None, :, None]).flatten(3).type_as(x)


def test_rotary_embedding_is_one_kernel_each_way(target):
    turns = torch.polar(torch.ones(5, 8), torch.randn(5, 8))
    compiled = check(rotary, leaf(2, 5, 3, 16, dtype=torch.bfloat16), turns, target=target)
    assert len(compiled.schedules("forward")) == len(compiled.schedules("backward")) == 1


FORMULAS = {
    "sums": lambda z, w, r: (z + w, z.sub(w, alpha=2), z + r, r - z, z + 2j, -z),
    "products": lambda z, w, r: (z * w, z * r, z * (1 - 2j), z * w.conj(), z / w, z / 3, r / z),
    "parts": lambda z, w, r: (z.abs(), z.angle(), z.real * w.imag, z.sgn(), torch.complex(r, r)),
    "turns": lambda z, w, r: (torch.polar(r.abs(), r), (1j * r).exp(), z.exp()),
    "movement": lambda z, w, r: (torch.cat([z * w, w]).t()[1:].flip(0), (z * w)[[1, 1]]),
    "sums along": lambda z, w, r: ((z * w).sum(0), z.mean(), z.where(r > 0, w), z.cdouble()),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients(name):
    args = numbers(3, 4), numbers(4, 3).t(), torch.randn(4)
    agrees(FORMULAS[name], *(x.requires_grad_() for x in args))


@pytest.mark.parametrize(
    "fn", [torch.mul, torch.add, torch.div, lambda z, w: z.exp(), lambda z, w: z.abs()]
)
def test_infinities_zeros_and_large_parts(fn):
    parts = (0.0, -1.5, 89.0, INF, -INF, NAN, *([] if fn is torch.mul else [1e30]))  # it may fuse
    values = [complex(*pair) for pair in itertools.product(parts, repeat=2)]
    z, w = torch.tensor(list(itertools.product(values, repeat=2))).unbind(1)
    got = Compiled(fn)(z, w)
    # Eager's vector loops treat these otherwise than its scalar ones, which strided operands take.
    got, expected = (torch.view_as_real(x) if x.is_complex() else x for x in (got, fn(z, w)))
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_calls_give_and_take_complex_tensors():
    def fn(x, filter_):
        return torch.fft.irfft(torch.fft.rfft(x) * filter_.conj())

    calls = ["aten._fft_c2r.default", "aten._fft_r2c.default"]
    agrees(fn, torch.randn(3, 8), numbers(5), fallbacks=calls, dynamic=True)


def test_a_conjugated_tangent():
    z = numbers(4).requires_grad_()
    tangent = numbers(4).conj()
    got, expected = (
        torch.autograd.grad(f(z), z, tangent) for f in (Compiled(lambda z: z * z), torch.square)
    )
    torch.testing.assert_close(got, expected)


def test_a_write_to_an_argument_does_not_reach_what_was_read_before():
    def fn(z, w):
        old = z + 0
        z.mul_(w)
        return old * z, old

    agrees(fn, numbers(6), numbers(6))


def test_what_the_caller_changes_does_not_reach_the_backward():
    def scenario(wrap):
        x, z = leaf(6), numbers(6)
        y = wrap(lambda x, z: ((z + 1) * x).abs())(x, z)
        z.data.zero_()
        return torch.autograd.grad(y.sum(), x)

    torch.manual_seed(1)
    expected = scenario(lambda fn: fn)
    torch.manual_seed(1)
    torch.testing.assert_close(scenario(Compiled), expected)


def test_equal_results_have_memory_of_their_own():
    conversion.check(lambda z: (z * 2, z * 2, z.clone(), (z * 2)[1:]), numbers(4))


def test_the_parts_of_an_empty_gradient_touch_no_memory():
    real, imag = leaf(0, 1, 3), leaf(0, 10, 3)
    z = Compiled(lambda a, b: torch.complex(a, b))(real, imag)
    gradients = torch.autograd.grad(z, (real, imag), torch.ones_like(z))
    assert [x.shape for x in gradients] == [real.shape, imag.shape]
