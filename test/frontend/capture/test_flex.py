"""`flex_attention` on the CPU. Eager gives the values, and a form in f64 the gradients."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

import remelt
from remelt.frontend.capture import Refused, untraceable
from remelt.frontend.capture.flex import mods

from support.compiled import Compiled, assert_close, check, leaf, observe, tensors, twin

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

DOCUMENTS = torch.arange(16) // 5


def causal(b, h, i, j):
    return i >= j


def same_document(b, h, i, j):
    return DOCUMENTS[i] == DOCUMENTS[j]


def blocks(mask_mod, queries=12, keys=12, batch=None):
    return create_block_mask(mask_mod, batch, None, queries, keys, "cpu")


def ranges(*shape):
    return list(map(torch.arange, shape))


def coordinates(shape):
    return torch.meshgrid(*ranges(*shape), indexing="ij")


def written_out(q, k, v, score_mod, block_mask, return_aux=None):
    """The mods run on whole grids of coordinates."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.size(-1))
    at = coordinates(scores.shape)
    is_seen = block_mask.mask_mod(*at)
    weights = torch.where(is_seen, score_mod(scores, *at).exp(), 0)
    total = weights.sum(-1, keepdim=True)
    total = torch.where(is_seen.any(-1, keepdim=True), total, 1)
    lse = torch.where(is_seen.any(-1), total.squeeze(-1).log(), -math.inf)
    return (weights / total @ v, lse) if return_aux else weights / total @ v


def grouped(*args, **kwargs):
    return flex_attention(*args, enable_gqa=True, **kwargs)


def assert_trains(function, model, *args):
    """`function` is `model(grouped, ...)`, compiled."""
    results, gradients = observe(function, None, twin(args))
    doubles = [x.detach().double().requires_grad_() for x in args]
    expected = observe(lambda *args: model(written_out, *args), None, doubles)
    for a, b in zip([*results, *gradients], [*expected[0], *expected[1]], strict=True):
        assert_close(a, b.to(a.dtype))


def trained(model, *args, **options):
    compiled = Compiled(lambda *args: model(grouped, *args), **options)
    assert_trains(compiled, model, *args)
    return compiled


def assert_generated(compiled):
    assert compiled.report.kernels
    assert [fallback.op for fallback in compiled.report.fallbacks] == []


def test_layouts_groups_batches_and_empty_rows_are_eagers():
    mask = blocks(lambda b, h, i, j: (i - j > 2 + b) & (i - j < 7), 9, 12, batch=2)

    def fn(q, k, v):
        asked = AuxRequest(lse=True)
        result, aux = grouped(q, k, v, None, mask, scale=0.7, return_aux=asked)
        return result, aux.lse

    q = torch.randn(2, 9, 4, 8).transpose(1, 2)
    check(fn, q, torch.randn(1, 2, 12, 8), torch.randn(1, 2, 12, 5))


def test_autocast_and_a_block_mask_made_in_the_graph():
    def fn(q):
        mask = blocks(and_masks(causal, same_document))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return flex_attention(q, q, q, block_mask=mask)

    assert check(fn, torch.randn(1, 2, 12, 8)).graphs == 1


def test_only_the_mask_mod_of_a_block_mask_counts_as_in_eager():
    one_block_each = torch.ones(1, 1, 2, dtype=torch.int32)
    diagonal = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(one_block_each, diagonal, BLOCK_SIZE=4)
    check(lambda q: flex_attention(q, q, q, block_mask=mask), torch.randn(1, 1, 8, 4).double())


MASK = blocks(lambda b, h, i, j: (i > j) & same_document(b, h, i, j))  # some rows see nothing


def biased(attend, q, k, v, slopes, table):
    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) - slopes[h] * (i - j).abs() + table[h, i - j]

    result, aux = attend(q, k, v, score_mod, MASK, return_aux=AuxRequest(lse=True))
    return result, tensors(aux)[0]


def biased_operands():
    return leaf(2, 4, 12, 8), leaf(2, 2, 12, 8), leaf(2, 2, 12, 6), leaf(4), leaf(4, 23)


def test_it_trains_with_captured_tensors():
    assert_generated(trained(biased, *biased_operands()))


def test_a_bundle_trains(tmp_path):
    args, path = biased_operands(), tmp_path / "flex.remelt"
    remelt.export(lambda *args: biased(grouped, *args), args, path, training=True)
    assert_trains(remelt.runtime.load(path), biased, *args)


def test_a_graph_that_falls_back_trains_too(monkeypatch):
    def refuse(*_):
        raise Refused("it is odd")

    monkeypatch.setattr(untraceable, "refuse", refuse)
    compiled = trained(biased, *biased_operands())
    assert [fallback.op for fallback in compiled.report.fallbacks] == ["a whole graph: it is odd"]


def test_dynamic_lengths_and_floats_in_a_checkpoint():
    cap, unmasked = 4.0, blocks(lambda b, h, i, j: i >= 0)

    def model(attend, q):
        def score_mod(score, b, h, i, j):
            return cap * torch.tanh(score / cap) + (i - j) / q.size(2)

        mask = unmasked if attend is written_out else None
        return checkpoint(lambda q: attend(q, q, q, score_mod, mask), q, use_reentrant=False)

    compiled = trained(model, leaf(1, 2, 7, 4), dynamic=True)
    assert_trains(compiled, model, leaf(1, 2, 11, 4))
    assert_generated(compiled)
    assert compiled.graphs == 1


def test_a_second_derivative_is_replayed_and_the_graph_is_cached(monkeypatch):
    def penalty(attend, q):
        result = attend(q, q, q, lambda score, b, h, i, j: score * 2, MASK)
        (slope,) = torch.autograd.grad(result.sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)[0]

    q = leaf(1, 1, 12, 4, dtype=torch.float64)
    expected = penalty(written_out, q)
    assert_close(penalty(torch.compile(flex_attention, backend="remelt"), q), expected)
    torch._dynamo.reset()
    monkeypatch.delattr("remelt.frontend.compilation.compile_or_refuse")
    assert_close(penalty(torch.compile(flex_attention, backend="remelt"), q), expected)


TABLE, HALF, ZERO = torch.randn(3, 6, 7), torch.tensor(0.5).double(), torch.tensor(0)


def updating(score, b, h, i, j):
    score += i
    j -= 1
    return score * TABLE[0, 0, j]


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)


BROADCAST = {
    "chained": lambda s, b, h, i, j: s + TABLE[h][0][j] + TABLE[b][i][j - i],
    "transposed": lambda s, b, h, i, j: s + TABLE[h, j, i],
    "diagonal": lambda s, b, h, i, j: s + TABLE[-1, i, i],
    "captured index": lambda s, b, h, i, j: s + TABLE[ZERO][ZERO, j],
    "promoted": lambda s, b, h, i, j: HALF * s + 2 ** (-h / 2) + i.int() // 2,
    "functions": lambda s, b, h, i, j: torch.where(~(i < j), s.clamp(max=1), torch.max(s, s * s)),
    "in place": updating,
}
VMAPPED = {
    "row": lambda s, b, h, i, j: s + (TABLE[h, i] * TABLE[h][j]).sum(),
    "vector": lambda s, b, h, i, j: (s * TABLE[0, 0]).amax(),
    "reduced scalar": lambda s, b, h, i, j: s.max() + s.sum(),
    "function": lambda s, b, h, i, j: Reversed.apply(s),
}


@pytest.mark.parametrize("name", [*BROADCAST, *VMAPPED])
@pytest.mark.sampled
def test_a_mod_gives_what_it_gives_score_by_score(name, monkeypatch):
    if name in BROADCAST:
        monkeypatch.delattr(torch, "vmap")
    mod, scores = (BROADCAST | VMAPPED)[name], leaf(2, 3, 4, 5)
    places = torch.stack(coordinates(scores.shape), -1).view(-1, 4)
    each = [mod(scores[tuple(at)].clone(), *map(torch.clone, at)) for at in places]
    expected = torch.stack(each).view(scores.shape)
    got = mods.apply(mod, ranges(*scores.shape), scores.clone(), ())
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), scores) for x in (got, expected)))


def test_a_value_has_only_the_axes_that_it_depends_on():
    found = mods.apply(lambda b, h, i, j: TABLE[h][0][i + 1] > 0, ranges(2, 3, 4, 5), None, ())
    assert found.shape == (1, 3, 4, 1)


def test_a_table_that_is_too_short_raises():
    with pytest.raises(IndexError):
        mods.apply(same_document, ranges(1, 1, 17, 17), None, ())
