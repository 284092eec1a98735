"""Which programs become `melt.attention`, and that the others stay right."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from support.attention import Case, assert_near, kernels, step
from support.compiled import Compiled, check, leaf


def operands(queries=40, keys=50):
    return leaf(2, queries, 8), leaf(2, keys, 8), leaf(2, keys, 8)


def also_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def renormalised(q, k, v):
    weights = (q @ k.mT).softmax(-1).square()
    return weights @ v


def quantised(q, k, v):
    return (q @ k.mT).softmax(-1).bfloat16().float() @ v


LOOKALIKES = {
    "weights": (also_its_weights, operands(), "also needed elsewhere"),
    "squares": (renormalised, operands(), "not the softmax times a factor"),
    "rounded": (quantised, operands(), "not the softmax times a factor"),
    "few": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, operands(queries=3), "small enough"),
    "axis": (lambda q, k, v: (q @ k.mT).softmax(1) @ v, operands(), None),
    "mlp": (lambda x, a, b: (x @ a.mT - x[..., :1]).exp().tanh() @ b, operands(), None),
}


@pytest.mark.parametrize(("fn", "args", "reason"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_chain_that_only_looks_like_attention_stays_right(fn, args, reason):
    found = check(fn, *args).report.attention
    assert not any(each.kernel for each in found)
    assert [reason in each.reason for each in found] == ([True] if reason else [])


def test_few_queries_of_a_group_read_their_key_once():
    case = Case(heads=4, group=2, queries=1, keys=200, mask="padding")
    with torch.no_grad():
        compiled = check(case.__call__, *(x.detach() for x in case.arguments()))
    (attention,) = compiled.report.attention
    assert attention.kernel and attention.shape == (2, 2, 2, 200)


def test_a_scaled_product_with_an_addend_and_a_second_one_are_scores():
    def fn(q, k, v, bias, positions):
        return (torch.baddbmm(bias, q, k.mT, beta=0.5, alpha=0.3) + q @ positions).softmax(-1) @ v

    compiled = check(fn, *operands(), torch.randn(2, 1, 50), leaf(2, 8, 50))
    assert kernels(compiled) == ["forward", "backward"]


def test_einsum_over_batch_and_heads_is_attention():
    def fn(q, k, v):
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    compiled = check(fn, leaf(2, 40, 3, 8), leaf(2, 50, 3, 8), leaf(2, 50, 3, 8))
    assert kernels(compiled) == ["forward", "backward"]


def test_a_chain_that_would_need_its_own_result_does_not_hold_up_the_others():
    def fn(q, k, v):
        scores = q @ k.mT
        gated = scores.softmax(-1) * scores.logsumexp(-1, keepdim=True).sigmoid()
        return (gated @ v @ k.mT).softmax(-1) @ v

    compiled = check(fn, *(x.detach() for x in operands()))
    assert kernels(compiled) == ["forward"]
    assert "its own result" in compiled.report.attention[0].reason


def test_a_rounding_that_is_not_for_the_product_stays_in_the_backward():
    def fn(q, k, v):  # autograd rounds the gradient of the scores too
        return (q @ k.mT).bfloat16().float().softmax(-1) @ v

    q, k, v = (x.detach().mul(2).round().requires_grad_() for x in operands())
    k.data = torch.eye(50, 8).repeat(2, 1, 1)  # so the gradient of `q` is some of that
    compiled = Compiled(fn)
    gradient = step(compiled, [q, k, v])[1]
    assert torch.equal(gradient, gradient.bfloat16().float())
    assert kernels(compiled) == ["forward", "backward"]


def test_two_calls_that_share_their_queries_and_keys_keep_no_scores():
    def fn(q, k, v, other):
        return tuple(torch.nn.functional.scaled_dot_product_attention(q, k, x) for x in (v, other))

    compiled = check(fn, leaf(1, 2, 40, 8), *(leaf(1, 2, 50, 8) for _ in range(3)))
    assert kernels(compiled) == ["forward", "forward", "backward"]


def test_no_scores_are_saved_and_heads_are_joined_without_a_copy():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)
    report = check(layer, leaf(2, 150, 32)).report
    assert [each.phase for each in report.attention if each.kernel] == ["forward", "backward"]
    assert max(each.bytes for each in report.saved) < 2 * 4 * 150 * 150
    assert not any("transpose" in kernel.schedules for kernel in report.kernels)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_under_a_checkpoint_the_gradients_keep_their_bits(dropout):
    case = Case(mask="causal", dropout=dropout)
    arguments = case.arguments()
    repeated = Compiled(lambda *args: checkpoint(case, *args, use_reentrant=False).square())
    plain = Compiled(lambda *args: case(*args).square())
    assert all(map(torch.equal, step(repeated, arguments), step(plain, arguments)))
    assert kernels(repeated) == ["forward", "backward", "backward"]


def test_flex_attention_trains_its_captured_tensors():
    document = torch.arange(130) // 45
    mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], 1, 1, 130, 130, "cpu")

    def flex(q, k, v, slopes):
        def score_mod(score, batch, head, i, j):
            return 5 * (score / 5).tanh() - slopes[head] * (i - j).abs()

        return flex_attention(q, k, v, score_mod, mask)

    def written_out(*arguments):
        q, k, v, slopes = (x.double() for x in arguments)
        gaps = (torch.arange(130)[:, None] - torch.arange(130)).abs()
        logits = 5 * (q @ k.mT / 4 / 5).tanh() - slopes[:, None, None] * gaps
        return logits.masked_fill(document[:, None] != document, -torch.inf).softmax(-1) @ v

    arguments = [*(leaf(2, 3, 130, 16) for _ in "qkv"), (torch.rand(3) / 8).requires_grad_()]
    compiled = Compiled(flex)
    assert_near(step(compiled, arguments), step(written_out, arguments))
    assert kernels(compiled) == ["forward", "backward"]


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_an_encoder_layer_reaches_the_kernel_in_inference(activation, norm_first):
    """Its one operator takes a float mask for a bool one."""
    settings = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = torch.nn.TransformerEncoderLayer(32, 2, 48, **settings).eval()
    padding = torch.arange(40) >= torch.tensor([[25], [40]])
    masks = (torch.ones(40, 40).triu(1), None) if norm_first else (None, padding)
    with torch.no_grad():
        compiled = check(layer, torch.randn(2, 40, 32), *masks)
    assert kernels(compiled) == ["forward"]
