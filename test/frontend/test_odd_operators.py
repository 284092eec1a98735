"""An operator or an argument that kernels cannot take costs one call, and not the graph."""

import pytest
import torch
import torch.nn.functional as F

from support.compiled import Compiled, leaf, observe, twin

MAKES_SPARSE = "aten._sparse_coo_tensor_with_dims_and_tensors.default"


def agrees(fn, args, fallbacks, **options):
    compiled = Compiled(fn, **options)
    for _ in range(2):
        got, expected = observe(compiled, None, args()), observe(fn, None, args())
        torch.testing.assert_close(got, expected)
    assert sorted({each.op for each in compiled.report.fallbacks}) == fallbacks
    assert compiled.report.kernels
    return got


LOOKUPS = {
    "one": (lambda w, i, x: (F.embedding(i, w, sparse=True) * x).sin(), [MAKES_SPARSE]),
    "two results": (lambda w, i, x: (F.embedding(i, w, sparse=True) * x, x.sin()), [MAKES_SPARSE]),
    "twice": (
        lambda w, i, x: F.embedding(i, w, sparse=True) * F.embedding(i // 2, w, sparse=True) * x,
        [MAKES_SPARSE, "aten.add.Tensor"],
    ),
    "bags": (
        lambda w, i, x: F.embedding_bag(i, w, mode="sum", sparse=True).sin() * x,
        ["aten._embedding_bag_backward.default"],
    ),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_sparse_lookup(name):
    args = leaf(7, 4), torch.randint(7, (3, 5)), leaf(4)
    _, (gradient, *_) = agrees(LOOKUPS[name][0], lambda: twin(args), LOOKUPS[name][1])
    assert gradient.is_sparse


def test_a_sparse_gradient_keeps_its_values_through_later_steps():
    table, x = leaf(7, 64), torch.randn(300, 64)
    compiled = Compiled(lambda i: (F.embedding(i, table, sparse=True) * x).sin().sum(0).cos())
    (first,) = torch.autograd.grad(compiled(torch.randint(7, (300,))).sum(), table)
    before = first.to_dense()
    compiled(torch.randint(7, (300,))).sum().backward()
    assert torch.equal(first.to_dense(), before)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_lazily_conjugated_and_negated_arguments(requires_grad):
    z, w = torch.randn(2, 4, 4, dtype=torch.complex64)

    def args():
        own = z.clone().requires_grad_(requires_grad)
        return own.conj(), w.conj().imag, w

    def fn(conjugated, negated, plain):
        return (
            (conjugated * plain).abs() + negated.exp(),
            conjugated.conj() + 1,
            conjugated.imag * 2,
        )

    agrees(fn, args, ["aten.clone.default"])


@pytest.mark.parametrize("fn", [lambda z: z.mul_(2j) + 1, lambda z: (z[1:], z * 2)])
def test_such_an_argument_is_not_copied_where_that_would_show(fn):
    ours, theirs = (torch.ones(3, dtype=torch.complex64).conj() for _ in range(2))
    compiled = Compiled(fn)
    torch.testing.assert_close([compiled(ours), ours], [fn(theirs), theirs])
    assert ["conjugated" in each.op for each in compiled.report.fallbacks] == [True]
