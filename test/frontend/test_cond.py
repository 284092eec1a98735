"""`torch.cond`: both sides are compiled, forward and backward."""

import torch

from support.compiled import Compiled, agree, check, leaf


def gated(x, w, limit):
    y = torch.cond(x.sum() > limit, lambda: (x @ w).softmax(-1), lambda: x.sin() * w[0])
    return y.exp() + x


def test_both_sides_are_generated(target):
    x, w = leaf(5, 8), leaf(8, 8)
    compiled = check(gated, x, w, torch.tensor(-1e3), target=target)
    agree(compiled, gated, (x, w, torch.tensor(1e3)))
    assert compiled.graphs == 1
    assert (
        sum(phase.startswith("branch") for phase in {k.phase for k in compiled.report.kernels}) == 4
    )


def test_dynamic_sizes_and_a_predicate_on_them():
    def fn(x):
        doubled = torch.cat([x, x]).t()
        return torch.cond(x.shape[0] > 4, lambda y: y.cos(), lambda y: y * x.shape[1], [doubled])

    compiled = check(fn, leaf(3, 7), dynamic=True, check=True)
    agree(compiled, fn, (leaf(6, 9),))
    assert compiled.graphs == 1


def test_nested_with_writes_inside_and_several_results():
    def inner(x, n):
        y = x * 2
        y[0].zero_()
        return torch.cond(n.max() > 5, lambda: y.tanh(), lambda: y - 1), n + 1

    def fn(x, n):
        return torch.cond(n.min() > 0, inner, lambda x, n: (x.exp(), n * 2), [x, n])

    compiled = check(fn, torch.randn(3, 4), torch.tensor([1, 9]))
    for n in ([1, 2], [0, 2]):
        agree(compiled, fn, (torch.randn(3, 4), torch.tensor(n)))


def test_the_side_not_taken_does_not_run():
    def fn(x, i):
        return torch.cond(i.max() < len(x), lambda: x[i] * 2, lambda: x[:2] * 0) + 1

    check(fn, torch.randn(4), torch.tensor([1, 99]))


def test_sides_of_different_sizes():
    def fn(x):
        return torch.cond(x[0] > 0, lambda: x[:2].sin(), lambda: x.cos()).sum(0, keepdim=True)

    compiled = check(fn, torch.ones(5))
    agree(compiled, fn, (-torch.ones(5),))


def test_a_loop_falls_back_and_says_so():
    def fn(x):
        steps = torch.tensor(0), x
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), steps)[1]

    compiled = Compiled(fn)
    agree(compiled, fn, (torch.randn(4),))
    assert ["while_loop" in fallback.op for fallback in compiled.report.fallbacks] == [True]
