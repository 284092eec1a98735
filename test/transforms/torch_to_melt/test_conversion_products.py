"""Each operator that multiplies matrices is generated, and keeps eager's special cases."""

import pytest
import torch
import torch.nn.functional as F

from remelt.dialects import ops

from support.compiled import agree, check, leaf
from support.products import Generated, assert_same, can_run, whole

INF, NAN = float("inf"), float("nan")


def generated(fn, *args, products, **settings):
    """Assert that `fn` behaves as in eager, and that kernels compute so many `products`."""
    compiled = Generated(fn, **settings)
    agree(compiled, fn, args)
    assert sum(compiled.counts()) == products
    assert not compiled.nodes(ops.Call) and not compiled.nodes(ops.Call, "backward")
    return compiled


OPERATORS = {
    "mm": (torch.mm, (5, 19), (19, 21)),
    "addmm": (lambda *args: torch.addmm(*args, beta=0.5, alpha=-3), (5, 1), (5, 19), (19, 21)),
    "bmm": (torch.bmm, (3, 5, 19), (3, 19, 7)),
    "baddbmm": (lambda *args: torch.baddbmm(*args, alpha=2), (5, 7), (3, 5, 9), (3, 9, 7)),
    "addbmm": (torch.addbmm, (5, 7), (3, 5, 9), (3, 9, 7)),
    "mv": (torch.mv, (21, 19), (19,)),
    "addmv": (lambda *args: torch.addmv(*args, beta=2), (1,), (21, 19), (19,)),
    "dot": (torch.dot, (37,), (37,)),
    "linear": (F.linear, (2, 3, 19), (7, 19), (7,)),
    "matmul": (torch.matmul, (2, 1, 5, 9), (3, 9, 7)),
    "einsum": (lambda a, b: torch.einsum("bqhd,bkhd->bhqk", a, b), (2, 5, 3, 8), (2, 7, 3, 8)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    """The derivatives are made of the same few operators, so some of them stand for all."""
    fn, *shapes = OPERATORS[name]
    is_trained = name in ("baddbmm", "linear")
    args = [leaf(*shape).requires_grad_(is_trained) for shape in shapes]
    compiled = generated(fn, *args, products=1)
    assert sum(compiled.counts("backward")) == 2 * is_trained


@pytest.mark.parametrize("cpu", ["x86-64", "alderlake", "cascadelake"])
def test_int_mm_is_exact_at_the_extremes(cpu):
    """Pairs of such products would saturate 16 bits, and VNNI takes one operand as unsigned."""
    if not can_run(f"cpu:{cpu}"):
        pytest.skip(f"this processor cannot run code for {cpu}")
    extremes = torch.tensor([-128, 127, -1, 0], dtype=torch.int8)
    a, b = extremes[torch.randint(4, (5, 1027))], extremes[torch.randint(4, (1027, 19))]
    a[0], a[1], b[:, 0], b[:, 1] = -128, 127, -128, 127
    compiled = Generated(torch._int_mm, f"cpu:{cpu}")
    assert_same(compiled(a, b), (a.long() @ b.long()).int())
    (module,) = compiled.modules
    assert (b"4xi8" in module.program.code) == (cpu != "x86-64")  # in the name of its tile


def test_weight_int8pack_mm():
    x, scales = whole(3, 64, dtype=torch.bfloat16), torch.rand(24).bfloat16()
    weight = torch.randint(-128, 128, (24, 64), dtype=torch.int8)
    compiled = Generated(torch._weight_int8pack_mm)
    expected = (x.float() @ weight.float().T * scales.float()).bfloat16()
    assert_same(compiled(x, weight, scales), expected)
    assert compiled.counts() == [1]


def test_beta_0_ignores_a_nan():
    def fn(nan, a, b):
        return (
            torch.addmm(nan, a[0], b[0], beta=0),
            torch.baddbmm(nan, a, b, beta=0, alpha=2),
            torch.addmv(nan, a[0], b[0, :, 0], beta=0),
            torch.addmm(nan, a[0, :, :0], b[0, :0], beta=0),
        )

    args = torch.tensor([NAN]), whole(2, 3, 5), whole(2, 5, 4)
    assert all(y.isfinite().all() for y in generated(fn, *args, products=3)(*args))


def test_empty_sides():
    def fn(a, b, bias):
        return (
            a[:0] @ b[:0],
            a[:, :0] @ b,
            a @ b[..., :0],
            a[..., :0] @ b[:, :0],
            torch.baddbmm(bias, a[..., :0], b[:, :0], beta=2),
        )

    check(fn, leaf(2, 3, 5), leaf(2, 5, 4), leaf(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_infinities_and_nan_reach_only_their_own_row_and_column(dtype):
    """They stand at the edges, which a tile pads with zeros or reads twice."""

    def fn(a, b):
        return a @ b, a[-2:] @ b.T.contiguous().T

    a, b = whole(11, 35, dtype=dtype), whole(35, 19, dtype=dtype)
    a[-1, -1], a[4, 0], b[-1, -1], b[0, 7] = INF, NAN, -INF, INF
    expected = (a.float()[:, :, None] * b.float()).sum(1).to(dtype)
    compiled = Generated(fn)
    assert_same(compiled(a, b), (expected, expected[-2:]))
    assert sum(compiled.counts()) == 2


@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", torch.int64), ("emulate:sm_90", torch.float32)], ids=str
)
def test_a_product_with_a_vector_is_a_reduction_rather_than_a_call(target, dtype):
    def fn(a, v):
        return a @ v, v @ v, torch.addmv(v, a, v, beta=2, alpha=3)

    compiled = check(fn, whole(9, 9, dtype=dtype), whole(9, dtype=dtype), target=target)
    assert not compiled.report.products


def test_what_has_no_kernel_is_a_call():
    def fn(a, x):
        return (a @ a) + 1, torch.addmm(x, x, x, alpha=0) + 1

    fallbacks = Generated(fn)
    agree(fallbacks, fn, (whole(4, 4, dtype=torch.int64), whole(4, 4)))
    assert len(fallbacks.nodes(ops.Call)) == 2 and not any(fallbacks.counts())
