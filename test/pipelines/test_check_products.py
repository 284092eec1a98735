"""The option `check` on matrix products: its intervals hold every right kernel, and little else."""

import pytest
import torch
import torch.nn.functional as F

from remelt.codegen.cpu.products.arithmetic import Arithmetic
from remelt.dialects import dtypes, machines, ops
from remelt.dialects.graph import Value
from remelt.pipelines import check
from remelt.pipelines.check import products
from remelt.pipelines.check.intervals import Interval

from support.compiled import Compiled, leaf


def integers(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def specials(dtype):
    """Each row and column of the result meets another kind of number."""
    x, w, tiny = torch.randn(9, 40), torch.randn(40, 17), torch.finfo(torch.float32).tiny
    x[0, 3], x[1, 4], x[2, 5:7] = torch.nan, torch.inf, torch.tensor([torch.inf, -torch.inf])
    x[3], x[4], x[5], x[6] = 3e38 * x[3].sign(), tiny / 4, 1e-25 * x[5], 0
    w[4, 0], w[:, 1], w[:, 2], w[4, 3] = 0, 1e30, 1e-20 * w[:, 2], tiny / 2
    return x.to(dtype), w.to(dtype)


def gated(x, gate, up):
    h = x.tanh()
    return F.silu(h @ gate) * (h @ up)


PROGRAMS = {
    "layer": lambda: (lambda *xs: F.linear(*xs).relu(), (leaf(16, 300), leaf(16, 300), leaf(16))),
    "gated": lambda: (gated, (torch.randn(8, 40), torch.randn(40, 16), torch.randn(40, 16))),
    "parts": lambda: (torch.mm, (torch.randn(8, 40_000), torch.randn(40_000, 16))),
    "dot": lambda: (torch.mv, (torch.randn(5, 3001).double(), torch.randn(3001).double())),
    "int8": lambda: (torch._int_mm, (integers(8, 70), integers(70, 16))),
    "specials": lambda: (torch.mm, specials(torch.float32)),
    "specials_bf16": lambda: (torch.mm, specials(torch.bfloat16)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_right_product_passes(name, caplog):
    fn, args = PROGRAMS[name]()
    compiled = Compiled(fn, check=True)
    result = compiled(*args)
    if result.requires_grad:
        result.backward(torch.randn_like(result))
    found = compiled.report.products
    assert found and all(x.kernel for x in found) and "cannot check" not in caplog.text
    assert ("parts" in found[0].schedule) == (name == "parts")


def test_one_lost_term_in_thousands_is_found(monkeypatch):
    """The fault zeroes each element of one value, and a single one has that."""
    multiply_add = Arithmetic.multiply_add

    def lossy(self, total, left, right):
        return multiply_add(self, total, total.emit.select(left.eq(0.125), 0.0, left), right)

    monkeypatch.setattr(Arithmetic, "multiply_add", lossy)
    x, w, compiled = torch.randn(8, 3072), torch.randn(3072, 32), Compiled(torch.mm, check=True)
    compiled(x, w)
    x[5, 1000] = 0.125
    with pytest.raises(check.Mismatch, match=r"(?s)of 'mm'.* at \[5, \d+\].*rounding allows"):
        compiled(x, w)


@pytest.mark.parametrize("name", ["parts", "int8"])
def test_a_product_that_is_slightly_off_is_found(monkeypatch, name):
    multiply_add = Arithmetic.multiply_add

    def wrong(*operands):
        total = multiply_add(*operands)
        return total | 1 if name == "int8" else total + 1e-4

    monkeypatch.setattr(Arithmetic, "multiply_add", wrong)
    fn, args = PROGRAMS[name]()
    with pytest.raises(check.Mismatch, match=r"of '_?(int_)?mm'"):
        Compiled(fn, check=True)(*args)


def bound(lhs, rhs, cpu="znver3"):
    dtype = dtypes.BY_TORCH_NAME[str(lhs.value.dtype).removeprefix("torch.")]
    a, b = (Value(tuple(x.value.shape), dtype) for x in (lhs, rhs))
    node = ops.Contract([a, b], [Value((a.shape[0], b.shape[1]), dtypes.F32)], chain=128)
    return products.bound(node, lhs, rhs, machines.CPUS[cpu])


def test_the_interval_grows_with_the_chain_and_not_with_the_inner_axis():
    ones = torch.ones(1, 4096)
    found = bound(Interval.point(ones), Interval.point(ones.T))
    assert 128 + 32 < found.slack / found.value * 2**24 < 128 + 32 + 4


def test_doubtful_operands_are_covered():
    a, b = torch.tensor([[1.0, -2.0]]), torch.tensor([[3.0], [-0.25]])
    found = bound(Interval(a, a - 0.5, a + 0.5), Interval(b, b - 0.5, b + 0.5))
    assert found.value + found.slack == pytest.approx(1.5 * 3.5 + 2.5 * 0.75, abs=1e-4)
    assert not found.doubt
    a[0, 1] = torch.inf  # whose factor may have either sign
    assert bound(Interval.point(a), Interval(b, b - 0.5, b + 0.5)).doubt


def test_only_the_dot_product_of_bf16_may_lose_a_denormal():
    a, b = (Interval.point(torch.tensor([[x]], dtype=torch.bfloat16)) for x in (1e-39, 1e30))
    widened, dotted = bound(a, b, "znver3"), bound(a, b, "znver4")
    assert widened.slack < 1e-6 * widened.value and dotted.slack >= dotted.value > 0
