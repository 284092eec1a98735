"""Gathers, scatters, windows and random numbers, end to end."""

import pytest
import torch
import torch.nn.functional as F

from support.compiled import Compiled, check, leaf

GATHERS = {
    "index_select": lambda x, i: x.index_select(0, i.flatten()),
    "gather": lambda x, i: x.gather(1, i),
    "index": lambda x, i: x[i - 6, 3:],
    "two_indices": lambda x, i: x[i, i.flip(0)],
    "embedding": lambda x, i: F.embedding(i, x, padding_idx=2),
    "scalar_index": lambda x, i: x.index_select(1, i[0, 0]),
}
SCATTERS = {
    "index_copy": lambda x, i, y: x.index_copy(0, i, y),
    "index_put": lambda x, i, y: x.index_put((i,), y),
    "accumulate": lambda x, i, y: x.index_put((i // 3,), y, accumulate=True),
    "scatter_add": lambda x, i, y: x.scatter_add(1, (i[:, None] + y.abs().long()) % 7, y),
}
WINDOWS = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "pad": lambda x: F.pad(x, (4, 3, -1, 2), value=1.5),
    "reflect": lambda x: F.pad(x, (2, 3, 1, 0), mode="reflect"),
    "cat": lambda x: torch.cat([x.exp(), x[..., :3], -x], -1),
    "rotate": lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1) * x,
}


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_leave_a_gpus_scatters_to_aten(target, deterministic):
    def fn(x, index):
        return F.pad(F.embedding(index, x), (2, 1), mode="reflect").sin()

    fallbacks = [] if target == "cpu" else ["aten.embedding_dense_backward.default"]
    check(fn, leaf(12, 40), torch.randint(12, (5, 7)), target=target, fallbacks=fallbacks)


@pytest.mark.parametrize("name", GATHERS)
def test_gathers_fuse(target, name):
    def fn(x, index):
        return GATHERS[name](x, index).sin()

    compiled = check(fn, leaf(12, 40), torch.randint(12, (5, 7)), target=target)
    assert len(compiled.schedules()) == 1


def test_an_empty_index(target):
    check(
        lambda x, i: x[i].sum(0) + x[0], leaf(4, 6), torch.zeros(0, dtype=torch.long), target=target
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(target, name, dtype):
    x, y = leaf(12, 40, dtype=dtype), leaf(5, 40, dtype=dtype)
    compiled = check(SCATTERS[name], x, torch.randperm(12)[:5], y, target=target)
    assert "scatter" in compiled.schedules()


def test_colliding_additions_repeat_bit_for_bit_on_the_cpu():
    compiled = Compiled(lambda x, i, y: x.index_add(0, i, y))
    args = torch.zeros(3, 700), torch.randint(3, (2000,)), torch.randn(2000, 700)
    assert all(torch.equal(compiled(*args), args[0].index_add(0, *args[1:])) for _ in range(5))


@pytest.mark.parametrize("bad", [12, -13, 2**40])
def test_a_bad_index_raises_and_writes_nowhere(target, bad):
    cache, index = torch.zeros(12, 8), torch.tensor([bad])
    with pytest.raises(IndexError, match=r"index out of range in (\w+, in )?kernel"):
        Compiled(lambda x, i: x[i] + 1, target)(cache, index)
    with pytest.raises(IndexError, match=r"index out of range in (\w+, in )?kernel"):
        Compiled(lambda x, i: x.index_copy_(0, i, torch.ones(1, 8)), target)(cache, index)
    assert not cache.any()


def test_integer_division_by_zero_raises(target):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Compiled(lambda a, b: a // b, target)(torch.arange(40), torch.arange(40) - 33)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.sampled
def test_windows(target, name, layout):
    x = torch.randn(2, 20, 11, 16).to(memory_format=layout).requires_grad_()
    check(lambda x: WINDOWS[name](x * 2).tanh(), x, target=target)


@pytest.mark.parametrize("classes", [10, 20011])
def test_cross_entropy_saves_nothing_as_large_as_its_input(target, classes):
    labels = torch.randint(classes, (130,)).index_fill(0, torch.tensor([3, 4]), -100)
    compiled = check(F.cross_entropy, leaf(130, classes), labels, target=target)
    assert sum(saved.bytes for saved in compiled.report.saved) <= 130 * 16
    assert "scatter" not in compiled.schedules("backward")


def test_dropout_follows_the_seed_and_its_backward_sees_the_same_mask(target):
    compiled, x = Compiled(lambda x: F.dropout(x, 0.25), target), leaf(301, 72)
    torch.manual_seed(5)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(5)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.01
    (gradient,) = torch.autograd.grad(first.sum(), x)
    torch.testing.assert_close(gradient * x, first)
    assert compiled.schedules() == ["draw"] * (target == "cpu") + ["pointwise"]
    assert not compiled.report.fallbacks
