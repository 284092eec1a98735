"""Arguments that share memory, which Dynamo does not guard."""

import pytest
import torch

from support.compiled import Compiled, leaf


def test_arguments_that_overlap_only_later_get_eagers_result():
    def fn(a, b):
        return a.sub_(1.5) * b

    compiled = Compiled(fn)
    compiled(torch.randn(6), torch.randn(6))
    ours = torch.randn(12)
    theirs = ours.clone()
    assert torch.equal(compiled(ours[:6], ours[6:]), fn(theirs[:6], theirs[6:]))
    assert not compiled.report.fallbacks
    assert torch.equal(compiled(ours[:6], ours[3:9]), fn(theirs[:6], theirs[3:9]))
    assert "overlaps another" in compiled.report.fallbacks[0].op


def test_arguments_that_overlap_when_traced():
    def fn(grid, rows):
        grid.mul_(-3)
        return rows[1], rows.sum(0)

    compiled = Compiled(fn)
    for start in (2, 1):
        ours = torch.randn(7, 5)
        theirs = ours.clone()
        got, expected = compiled(ours, ours[start:][:5]), fn(theirs, theirs[start:][:5])
        torch.testing.assert_close(got, expected)
    assert compiled.report.kernels


@pytest.mark.parametrize("dynamic", [False, True])
def test_separate_storages_over_one_array_overlap(dynamic):
    def fn(a, b):
        return a.add_(1) * b

    def run(fn, start):
        array = torch.arange(12.0).numpy()
        return fn(torch.from_numpy(array[:6]), torch.from_numpy(array[start:][:6]))

    compiled = Compiled(fn, dynamic=dynamic)
    for start in (6, 5, 0):
        assert torch.equal(run(compiled, start), run(fn, start))
        assert bool(compiled.report.fallbacks) == (start < 6)


def test_a_write_under_autograd_overlaps_only_later():
    def fn(a, b):
        return a.mul_(2) + b

    compiled, x = Compiled(fn), leaf(9)
    compiled(x[:6] * 1, x[3:] * 1)
    ours, theirs = x * 1, x * 1
    assert torch.equal(compiled(ours[:6], ours[3:]), fn(theirs[:6], theirs[3:]))
    assert compiled.graphs == 1


def test_a_copy_of_an_overwritten_argument_with_gaps_stays_a_copy():
    compiled, x = Compiled(lambda x: x.mul_(2).t().contiguous()), torch.ones(8)[::2]
    y = compiled(x)
    x.zero_()
    assert y.eq(2).all()
    assert "takes a copy" in compiled.report.fallbacks[0].op
