"""Scatters that reduce, and bags of embeddings."""

import pytest
import torch
import torch.nn.functional as F

from support import conversion
from support.compiled import Compiled, agree, check, leaf

REDUCTIONS = ("prod", "mean", "amax", "amin")


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_what_a_scatter_reduces_to(reduce, own, dtype):
    def fn(x, index, source):
        rows = x.index_reduce(0, index[:, 0], source, reduce, include_self=own)
        return x.scatter_reduce(0, index, source, reduce, include_self=own), rows

    x, source = ((torch.randn(n, 3) * 4).to(dtype) for n in (9, 7))
    conversion.check(fn, x, torch.randint(9, (7, 3)), source)


@pytest.mark.parametrize(("reduce", "width"), [("amax", 1), ("amin", 19), ("prod", 4), ("mean", 8)])
def test_a_kernel_reduces_elements_that_collide(reduce, width):
    def fn(x, index, source):
        return x.scatter_reduce(0, index.expand_as(source), source, reduce, include_self=False)

    source = torch.randn(60, width)
    source[3, 0] = float("nan")
    check(fn, torch.randn(12, width), torch.randint(11, (60, 1)), source, check=True)


def test_the_gradient_of_a_maximum_is_shared_among_ties():
    def fn(x, index, source):
        return x.scatter_reduce(0, index, source.round(), "amax") * source.sum()

    check(fn, leaf(5), torch.randint(5, (30,)), leaf(30))


def test_a_gpu_calls_aten_for_a_maximum():
    def fn(x, index):
        return x.scatter_reduce(0, index, x * 2, "amax")

    args = torch.randn(5), torch.randint(5, (5,))
    conversion.check(fn, *args, calls=["aten.scatter_reduce.two"], target=conversion.GPU)


@pytest.mark.parametrize(
    ("mode", "padding"), [("sum", None), ("mean", None), ("mean", 2), ("max", None)]
)
def test_bags_of_one_length(mode, padding):
    def fn(table, indices):
        return F.embedding_bag(indices, table, mode=mode, padding_idx=padding)

    indices = torch.randint(6, (9, 4))
    indices[0] = 2
    check(fn, leaf(6, 10), indices)


def test_only_a_leading_nan_is_the_maximum_of_its_bag():
    table = torch.tensor([[1.0], [float("nan")], [2.0]])
    indices = torch.tensor([[0, 1, 2], [1, 0, 2]])
    conversion.check(lambda t, i: F.embedding_bag(i, t, mode="max"), table, indices)


@pytest.mark.parametrize(
    ("mode", "has_end", "dtype", "padding"),
    [
        ("sum", False, torch.int64, 1),
        ("mean", True, torch.int32, 1),
        ("mean", True, torch.int64, None),
        ("max", False, torch.int64, None),
    ],
)
def test_ragged_bags_of_which_some_are_empty(mode, has_end, dtype, padding):
    """Without padding, only the backward is generated."""

    def fn(table, indices, offsets, factors):
        factors = factors if mode == "sum" else None
        settings = {"mode": mode, "per_sample_weights": factors, "include_last_offset": has_end}
        return F.embedding_bag(indices, table, offsets, padding_idx=padding, **settings)

    offsets = torch.tensor([0, 0, 3, 3, 4, 11, 11], dtype=dtype)
    args = leaf(6, 5), torch.randint(6, (11,), dtype=dtype), offsets, leaf(11)
    check(fn, *args, fallbacks=[] if padding else ["aten._embedding_bag.default"])


def test_bad_offsets_and_indices_raise():
    compiled = Compiled(lambda table, i, offsets: F.embedding_bag(i, table, offsets, mode="mean"))
    table, indices = torch.randn(4, 3).double(), torch.tensor([0, 1, 2, 3])
    for offsets in ([1, 2, 3], [0, 3, 2], [0, 2, 5]):
        with pytest.raises(IndexError, match="out of"):
            compiled(table, indices, torch.tensor(offsets))
    with pytest.raises(IndexError, match="out of"):
        compiled(table, indices + 1, torch.tensor([0, 1, 2]))
    assert not compiled.report.fallbacks


def test_one_call_serves_all_uses_of_a_mask():
    def fn(x, scores, w):
        out, mask = torch.zeros_like(x), scores > 0
        out[mask] += (x[mask] @ w).sin() * scores[mask][:, None]
        return out, x[:, scores[0] > 0].sum(1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        args = leaf(3, 5, 4), leaf(3, 5), leaf(4, 4)
        compiled = check(fn, *args, fallbacks=["aten.nonzero.default"])
        agree(compiled, fn, (args[0], (-torch.rand(3, 5)).requires_grad_(), args[2]))
    assert len(compiled.report.fallbacks) == 2


def test_a_row_that_is_put_wherever_a_mask_is_set():
    def fn(x, mask, row):
        x = x * 2
        x[mask] = row
        return x.sin()

    args = leaf(3, 5, 4), torch.rand(3, 5) < 0.5, leaf(4)
    compiled = check(fn, *args, fallbacks=["aten.nonzero.default"])
    assert [each.phase for each in compiled.report.fallbacks] == ["backward"]


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (60, 0, 59), (7, -0.3, 1.1)])
def test_a_histogram(bins, low, high):
    edges = torch.linspace(low, high, bins + 1)
    x = torch.cat([torch.arange(-2.0, 62), edges, torch.randn(99), torch.tensor([torch.nan])])
    compiled = Compiled(lambda x: x.histc(bins, low, high))
    assert torch.equal(compiled(x), x.histc(bins, low, high))
    assert not compiled.report.fallbacks
