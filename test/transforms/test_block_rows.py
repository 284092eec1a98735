"""Chains that run on blocks of rows."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import remelt
from remelt.transforms.block_rows import chains

from support.compiled import Compiled, agree, assert_close, check, leaf
from support.stacks import measured_peak
from sweeps.random_chains import check_seed

ROWS, WIDTH, CLASSES = (4, 33), 6, 260  # the last block is a short one


def operands(rows=ROWS, classes=CLASSES, width=WIDTH, dtype=torch.float32):
    x, weight = leaf(*rows, width, dtype=dtype), leaf(classes, width, dtype=dtype)
    return x, weight, torch.randint(classes, rows)


def head(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).flatten(0, 1), labels.flatten())


def chosen(x, weight, labels):
    return F.linear(x, weight).log_softmax(-1).gather(-1, labels[..., None])


def capped_and_shifted(x, weight, labels):
    logits = 9 * torch.tanh(F.linear(x, weight, weight[:, 0]) / 9)
    return F.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1
    )


def weighted(x, weight, labels):
    losses = F.cross_entropy(F.linear(x, weight).transpose(1, 2), labels, reduction="none")
    return (losses * labels.sin()).sum()


def tied(x, weight, labels):
    return head(x + F.embedding(labels, weight), weight, labels).exp()


def distilled(x, weight, labels):
    teacher = F.linear(x.cos(), weight.sin()).detach().softmax(-1)
    return F.kl_div(F.linear(x, weight).log_softmax(-1), teacher, reduction="batchmean")


def contrastive(x, weight, labels):
    rows = x.flatten(0, 1)
    scores, own = rows @ rows.cos().T * weight[0, 0].exp(), torch.arange(len(rows))
    return F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)


def by_diagonal(x, weight, labels):
    rows = x.flatten(0, 1)
    scores = rows @ (rows * weight[0]).T
    return (scores.logsumexp(1) - scores.diagonal()).mean()


def wide_mlp(x, weight, labels):
    return F.gelu(F.linear(x, weight)) @ weight


def products_by_loop(report):
    """The phase of each loop, and how many products it has. None may be outside one."""
    assert {x.phase for x in report.products} == {loop.body for loop in report.loops}
    return [
        (loop.phase, sum(x.phase == loop.body for x in report.products)) for loop in report.loops
    ]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (capped_and_shifted, [("forward", 3)]),
        (weighted, [("forward", 3)]),
        (tied, [("forward", 3)]),
        (distilled, [("forward", 4)]),
        (contrastive, [("forward", 1), ("forward", 3)]),
        (by_diagonal, [("forward", 3)]),
        (chosen, [("forward", 1), ("backward", 3)]),
        (wide_mlp, [("forward", 2), ("backward", 5)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_chain_runs_on_blocks(fn, expected):
    assert products_by_loop(check(fn, *operands(), memory_budget=0).report) == expected


def test_the_products_of_a_gpu_are_the_librarys():
    report = check(head, *operands(), target="emulate:sm_90", memory_budget=0).report
    assert products_by_loop(report) == [("forward", 3)]
    assert not any(product.kernel for product in report.products)
    copies = [x.bytes for x in report.kernels if x.phase == "blocks0"]
    assert 2 * CLASSES * WIDTH * 4 not in copies  # the library adds to the gradient where it lies


@pytest.mark.parametrize("seed", [0, 4, 17])
def test_random_chains(seed):
    assert check_seed(seed)[1]


def test_large_logits_go_by_default_and_in_any_size():
    x, weight, labels = operands((4, 512), 8192)
    compiled = Compiled(head, dynamic=True)
    peak = measured_peak(compiled, (x, weight), x, weight, labels)
    assert peak < 2048 * 8192 * 4 / 6
    assert peak == pytest.approx(compiled.report.peak - compiled.report.workspace, rel=0.02)
    for rows in ((2, 3), (3, 171)):  # less than a block, and two blocks and a row
        agree(compiled, head, operands(rows, 300))
    assert compiled.graphs == 1 and products_by_loop(compiled.report) == [("forward", 3)]


def test_only_a_budget_repeats_a_dear_product():
    arguments = operands((2, 512), 8192, 64)
    assert not remelt.explain(chosen, *arguments).loops
    assert len(remelt.explain(chosen, *arguments, options={"memory_budget": "30MiB"}).loops) == 2


def test_a_bad_label_raises_and_no_labels_give_no_gradient():
    compiled, (x, weight, labels) = Compiled(head, memory_budget=0), operands()
    agree(compiled, head, (x, weight, torch.full_like(labels, -100)))
    labels[-1, -1] = CLASSES
    with pytest.raises(IndexError):
        compiled(x, weight, labels)
    assert compiled.report.loops


def test_a_mean_over_weights_of_zero_gives_nan_as_in_eager():
    def fn(x, weight, labels):
        return (chosen(x, weight, labels)[..., 0] * labels).sum() / labels.sum()

    x, weight, labels = operands()
    assert check(fn, x, weight, labels * 0, memory_budget=0).report.loops


def test_a_second_backward_scales_the_same_gradients():
    compiled, (x, weight, labels) = Compiled(head, memory_budget=0), operands()
    loss, (expected,) = (
        compiled(x, weight, labels),
        torch.autograd.grad(head(x, weight, labels), weight),
    )
    for scale in (3.0, -0.5):
        (got,) = torch.autograd.grad(loss, weight, torch.tensor(scale), retain_graph=True)
        assert_close(got, scale * expected)
    assert compiled.report.loops


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


def clipped(x, weight, labels):
    return F.cross_entropy(Clipped.apply(F.linear(x, weight)).flatten(0, 1), labels.flatten())


def checkpointed(*arguments):
    return checkpoint(head, *arguments, use_reentrant=False)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [(clipped, torch.float32), (checkpointed, torch.float32), (head, torch.float16)],
)
def test_some_gradients_must_wait_for_the_backward(fn, dtype):
    """They are not linear, or are not to be held, or would underflow without their scale."""
    report = check(fn, *operands(dtype=dtype), memory_budget=0).report
    assert products_by_loop(report) == [("forward", 1), ("backward", 3)]


def test_narrow_gradients_are_summed_in_f32():
    x, weight, labels = operands((8, 256), dtype=torch.bfloat16)
    exact = torch.autograd.grad(head(x.double(), wide := weight.double(), labels), wide)[0]
    compiled = Compiled(head, memory_budget=0)
    ours, eager = (torch.autograd.grad(f(x, weight, labels), weight)[0] for f in (compiled, head))
    assert compiled.report.loops and (ours - exact).norm() <= 1.1 * (eager - exact).norm()


def test_returned_logits_are_whole_and_the_report_says_so():
    def with_logits(x, weight, labels):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    report = remelt.explain(with_logits, *operands(), options={"memory_budget": 0})
    assert not report.loops and [x.bytes for x in report.returned] == [132 * CLASSES * 4]
    assert "is returned, and so held whole" in str(report).partition("Predicted peak")[2]
    report = remelt.explain(head, *operands(), options={"memory_budget": 0})
    assert not report.returned and "132 rows, 16 at a time" in str(report)


def test_a_loop_in_a_bundle_and_under_the_check(tmp_path):
    arguments = operands()
    remelt.export(head, arguments, tmp_path / "a", training=True, options={"memory_budget": 0})
    agree(remelt.runtime.load(tmp_path / "a"), head, arguments)
    assert b"remelt.for_blocks" in (tmp_path / "a").read_bytes()
    assert check(head, *arguments, memory_budget=0, check=True).report.loops


def test_the_search_for_chains_does_not_walk_a_residual_stream(monkeypatch):
    def stack(x, *weights):
        for weight in weights:
            x = x + x @ weight
        return x

    monkeypatch.setattr(chains, "_MOST_STEPS", 8)
    counted = mock.Mock(wraps=chains.rules.from_result)
    monkeypatch.setattr(chains.rules, "from_result", counted)
    work = []
    for depth in (8, 32):
        counted.reset_mock()
        weights = torch.randn(depth, 32, 32)
        remelt.explain(stack, torch.randn(16384, 32), *weights, options={"memory_budget": 0})
        work.append(counted.call_count)
    assert 0 < work[1] < 6 * work[0]
