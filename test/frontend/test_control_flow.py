"""Branches and loops: each body is compiled once, forward and backward."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_slices
from torch._higher_order_ops import scan

import remelt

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


def until_large(x, w):
    def body(steps, x):
        return steps + 1, (x @ w).tanh() + x.abs()

    steps, x = torch.while_loop(lambda _, x: x.sum() < 40, body, (torch.tensor(0), x))
    return x * 2, steps


def recurrent(x, w):
    def step(h, row):
        return (h @ w + row).tanh(), h * row

    last, rows = scan(step, x[0] * 0, x.t().contiguous().t(), reverse=True)
    return rows + last


def mapped(x, w):
    return map_slices(lambda row, w: (row @ w).softmax(-1), x, w).log()


def branching(x, w):
    return gated(x, w, 0.0)


def bodies(report):
    return {kernel.phase for kernel in report.kernels if kernel.phase.startswith("branch")}


def test_a_while_loop_runs_as_often_as_its_data_says():
    reads_step = ["aten._local_scalar_dense.default"]  # in the backward
    compiled = check(until_large, leaf(3, 4), leaf(4, 4), fallbacks=reads_step)
    agree(compiled, until_large, (leaf(3, 4) * 0 + 3, leaf(4, 4)))
    assert len(bodies(compiled.report)) == 4
    assert compiled.graphs == 1


def test_a_loop_without_a_step_copies_what_it_is_given():
    x = torch.full((3, 4), 9.0)
    compiled = Compiled(lambda x: torch.while_loop(lambda x: x.sum() < 0, lambda x: (x * 2,), (x,)))
    (result,) = compiled(x)
    assert torch.equal(result, x)
    assert result.data_ptr() != x.data_ptr()
    assert not compiled.report.fallbacks


def test_a_loop_may_carry_an_integer():
    def fn(x):
        count, y = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() + i), (0, x))
        return y * count

    check(fn, torch.randn(4))


@pytest.mark.parametrize("fn", [recurrent, mapped])
@pytest.mark.sampled
def test_a_body_serves_any_number_of_slices(fn, target):
    compiled = check(fn, leaf(5, 4), leaf(4, 4), dynamic=True, target=target)
    agree(compiled, fn, (leaf(9, 4), leaf(4, 4)))
    assert len(bodies(compiled.report)) == 2
    assert compiled.graphs == 1


@pytest.mark.parametrize("fn", [branching, until_large, recurrent, mapped])
def test_a_bundle_has_them_too(fn, tmp_path):
    remelt.export(fn, (leaf(4, 4), leaf(4, 4)), tmp_path / "flow.remelt", training=True)
    loaded = remelt.runtime.load(tmp_path / "flow.remelt")
    for sign in (1, -1):
        agree(loaded, fn, ((torch.rand(4, 4) * sign).requires_grad_(), leaf(4, 4)))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, self.mix, lambda x: self.norm(x) * 2, (x,))
        _, rows = scan(lambda h, row: (self.mix(h + row).tanh(), h * 2), y[0], x)
        return rows + self.mix(y)


def test_a_body_of_a_bundle_may_call_modules(tmp_path):
    cell, rows = Cell(), {"x": {0: torch.export.Dim("rows")}}
    remelt.export(cell, (leaf(3, 4),), tmp_path / "cell.remelt", training=True, dynamic_shapes=rows)
    loaded = remelt.runtime.load(tmp_path / "cell.remelt")
    with torch.no_grad():
        for module in (cell, loaded):
            module.get_parameter("mix.weight").mul_(2)
    for sign in (1, -1):
        agree(loaded, cell, ((torch.rand(6, 4) * sign).requires_grad_(),), loaded)
