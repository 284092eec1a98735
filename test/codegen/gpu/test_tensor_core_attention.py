"""Attention on the emulator's tensor cores, against the same in f64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from remelt.runtime.emulator import emulated_driver

from support.compiled import Compiled, assert_close, leaf, observe, twin

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

EMULATE, BF16, F16 = "emulate:sm_80", torch.bfloat16, torch.float16
DOCUMENTS = torch.arange(512) // 70
# Rounding the weights and the result to 16 bits gives about half of these, in the L2 norm.
ERRORS = {BF16: 6e-3, F16: 8e-4}

MASKS = {
    "none": lambda b, h, i, j: i >= 0,
    "causal": lambda b, h, i, j: i >= j,
    "window": lambda b, h, i, j: (i >= j) & (i - j < 40),
    "band": lambda b, h, i, j: (i - j).abs() <= 20,
    "blocks": lambda b, h, i, j: i // 48 == j // 48,
    "prefix": lambda b, h, i, j: (j < 20 * (h + 1)) | (j <= i),
    "strided": lambda b, h, i, j: ((i - j) % 3 == 0) & ~(j > i + 7),
    "documents": lambda b, h, i, j: (DOCUMENTS[i] == DOCUMENTS[j]) & (i >= j),
    "empty rows": lambda b, h, i, j: i - 70 > j,
    "wrapping": lambda b, h, i, j: i <= j + (2**63 - 100),
}


def plain(score, b, h, i, j):
    return score


def alibi(score, b, h, i, j):
    return score + (j - i) * (h + 1) / 64


def capped(score, b, h, i, j):
    return 2 * torch.tanh(score / 2)


def exact(score_mod, mask_mod):
    def fn(q, k, v):
        k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        scores = q.double() @ k.mT / math.sqrt(q.size(-1))
        at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        logits = torch.where(mask_mod(*at), score_mod(scores, *at), -math.inf)
        return (torch.ops.aten._safe_softmax(logits, -1) @ v).to(q.dtype)

    return fn


def flex(score_mod, mask_mod, q, k):
    mask = create_block_mask(mask_mod, None, q.size(1), q.size(2), k.size(2), "cpu")
    return lambda *x: flex_attention(*x, score_mod, mask, enable_gqa=True)


def operands(queries, keys, depth, values=None, heads=(2, 2), dtype=BF16):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, values or depth)
    return [leaf(1, *shape, dtype=dtype) for shape in shapes]


def agree(compiled, reference, args):
    """Gives the launches of attention."""
    with emulated_driver(80).record() as launches:
        got = observe(compiled, None, twin(args))
    expected = observe(reference, None, twin(args))
    for ours, theirs in zip(got[0] + got[1], expected[0] + expected[1], strict=True):
        ours, theirs = ours.detach().double(), theirs.detach().double()
        assert (ours - theirs).norm() <= ERRORS[args[0].dtype] * theirs.norm()
    launches = [launch for launch in launches if launch.kernel.startswith("attention")]
    assert len(launches) == (2 if args[0].requires_grad else 1)
    assert not compiled.report.fallbacks and not any(x.bank_conflicts for x in launches)
    return launches


def check(score_mod, mask_mod, args, **options):
    compiled = Compiled(flex(score_mod, mask_mod, *args[:2]), EMULATE, **options)
    return agree(compiled, exact(score_mod, mask_mod), args)


@pytest.mark.sampled
@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    check(alibi, MASKS[name], operands(150, 200, 16))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((64, 128, 64), F16),
        ((33, 71, 32, 48), BF16),
        ((70, 40, 20), F16),
        ((40, 40, 13, 7), BF16),
        ((32, 32, 80, 80, (4, 2)), BF16),
        ((32, 48, 256, 256, (1, 1)), BF16),
    ],
    ids=str,
)
def test_shapes(shape, dtype):
    check(capped, MASKS["causal"], operands(*shape, dtype=dtype))


@pytest.mark.long
def test_a_warp_holds_two_fragments_once_the_device_is_full():
    forward, backward = check(plain, MASKS["causal"], operands(128, 128, 16, heads=(108, 108)))
    assert (forward.grid[0], backward.grid[0]) == (108, 216)


@pytest.mark.parametrize("name", ["window", "documents"])
def test_hidden_tiles_are_not_read(name):
    args = [x.detach() for x in operands(384, 384, 16, heads=(1, 1))]
    args[2][:, :, -1] = math.nan
    compiled = Compiled(flex(plain, MASKS[name], *args[:2]), EMULATE)
    assert compiled(*args)[:, :, :320].isfinite().all()
    with emulated_driver(80).record() as launches:
        compiled(*args)
    copies = [n.bytes for site, n in launches[-1].accesses.items() if "cp.async" in site[2]]
    assert 0 < sum(copies) < 0.5 * 6 * 2 * args[1].nbytes


def test_operands_that_are_not_aligned_take_the_general_variant():
    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    args = [x.detach() for x in operands(40, 50, 24)]
    compiled = Compiled(flex(alibi, MASKS["causal"], *args[:2]), EMULATE)
    with emulated_driver(80).record() as launches:
        assert_close(compiled(*map(shifted, args)), compiled(*args))
    assert [launch.kernel.endswith("_general") for launch in launches] == [True, False]


@pytest.mark.long
def test_dynamic_lengths():
    def causal(score, b, h, i, j):
        return torch.where(i >= j, score, -math.inf)

    compiled = Compiled(lambda *x: flex_attention(*x, causal), EMULATE, dynamic=None)
    for length in 96, 50, 131:
        agree(compiled, exact(causal, MASKS["none"]), operands(length, length + 3, 16))
    assert compiled.graphs == 2


def test_written_out_with_a_learnt_bias_and_checked():
    def fn(q, k, v, bias):
        return (q @ k.mT / 4 + bias).float().softmax(-1).to(v.dtype) @ v

    args = [*operands(40, 36, 16, dtype=F16), leaf(2, 40, 36, dtype=F16)]
    compiled = Compiled(fn, EMULATE, check=True)
    agree(compiled, fn, args)


def test_a_row_of_huge_negative_logits_is_an_even_mix():
    def low(score, b, h, i, j):
        return torch.where(i == 3, torch.finfo(torch.float32).min, score)

    q, k, v = (x.detach() for x in operands(32, 32, 16))
    got = Compiled(lambda: flex_attention(q, k, v, low), EMULATE)()
    torch.testing.assert_close(got[:, :, 3], v.mean(2))


def test_dropout_has_one_mask_both_ways():
    def fn(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.3) @ v

    q, k, _ = operands(32, 32, 32)
    v = torch.eye(32, dtype=BF16).repeat(1, 2, 1, 1).requires_grad_()
    compiled = Compiled(fn, EMULATE)
    weights = compiled(q, k, v)
    (gradient,) = torch.autograd.grad(weights, v, v.detach())
    assert 0.2 < (weights == 0).float().mean() < 0.4 and "attention" in compiled.schedules()
    torch.testing.assert_close(gradient, weights.mT)


@pytest.mark.parametrize(
    ("dtype", "target", "reason"),
    [(torch.float32, EMULATE, "one 16-bit type"), (F16, "emulate:sm_75", "sm_80 or later")],
)
def test_what_tensor_cores_cannot_take_stays_written_out(dtype, target, reason):
    compiled, args = Compiled(flex_attention, target), operands(32, 32, 16, dtype=dtype)
    args = [x.detach() for x in args]
    torch.testing.assert_close(compiled(*args), exact(plain, MASKS["none"])(*args))
    assert reason in str(compiled.report) and not compiled.report.fallbacks


def test_a_factor_that_only_starts_at_a_constant():
    def fn(q, k, v):
        is_seen = torch.arange(150) * torch.arange(1, 49)[:, None] >= 100
        return torch.where(is_seen, q @ k.mT, -math.inf).softmax(-1) @ v

    args = [x.detach() / 2 for x in operands(48, 150, 16)]
    agree(Compiled(fn, EMULATE), lambda *x: fn(*map(torch.Tensor.double, x)), args)


def test_under_a_budget():
    check(plain, MASKS["causal"], operands(32, 32, 16), memory_budget=0)


def test_a_result_that_stays_f32_keeps_its_precision():
    def fn(q, k, v):
        return (q.float() @ k.float().mT).softmax(-1) @ v.float()

    args = [x.detach() for x in operands(32, 32, 16)]
    torch.testing.assert_close(Compiled(fn, EMULATE)(*args), fn(*args))


@pytest.mark.parametrize("target", [EMULATE, "cpu"])
def test_the_log_sum_exp_comes_from_the_same_kernel(target):
    def hides(score, b, h, i, j):
        return torch.where(i > j, score, -math.inf)

    def fn(q, k, v):
        out, aux = flex_attention(q, k, v, hides, return_aux=AuxRequest(lse=True))
        return out * aux.lse.sigmoid()[..., None]  # an attention sink

    def reference(q, k, v):
        scores = hides(
            q.double() @ k.double().mT / 4, 0, 0, torch.arange(40)[:, None], torch.arange(40)
        )
        return (F.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ v.double()).float()

    compiled, args = Compiled(fn, target), operands(40, 40, 16)
    got, expected = (observe(side, None, args) for side in (compiled, reference))
    for ours, theirs in zip(got[0] + got[1], expected[0] + expected[1], strict=True):
        assert (ours - theirs).float().norm() <= ERRORS[BF16] * theirs.float().norm()
    assert all("attention" in compiled.schedules(phase) for phase in ("forward", "backward"))
