"""What the front end must get right across several calls of a function under torch.compile."""

import pytest
import torch

from support.compiled import Compiled, leaf


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {"foreach": True})],
)
def test_changing_learning_rate_builds_no_new_kernel(kind, settings):
    ours = [leaf(5, 3), leaf(4)]
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    compiled, eager = (kind(parameters, lr=0.1, **settings) for parameters in (ours, theirs))
    step = Compiled(lambda: compiled.step(), dynamic=None)
    for i in range(6):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        compiled.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = 0.1 / (i + 1)
        step()
        eager.step()
    torch.testing.assert_close(ours, theirs)
    assert step.graphs == 2  # Dynamo takes a float for a constant until it first changes
    assert step.report.fallbacks == []


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_counts_from_the_start_of_the_storage(dynamic):
    def fn(x):
        return x.as_strided((2,), (1,), 3) * 2

    compiled, storage = Compiled(fn, dynamic=dynamic), torch.arange(12.0)
    for start in (2, 0, 7):
        assert compiled(storage[start : start + 4]).tolist() == [6, 8]
    assert compiled.report.fallbacks == []


def test_write_that_cannot_be_expressed_runs_in_eager_and_is_reported():
    def fn(x):
        x.as_strided((4,), (1,)).zero_()
        return x + 1

    compiled, storage = Compiled(fn), torch.ones(8)
    assert compiled(storage[::2]).tolist() == [1, 1, 2, 2]
    assert storage.tolist() == [0] * 4 + [1] * 4
    assert "outside the elements of an argument" in compiled.report.fallbacks[0].op
