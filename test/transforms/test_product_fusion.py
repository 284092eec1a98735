"""What stands around a product shares its kernel, and changes none of its bits."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

from remelt.dialects import ops

from support.compiled import Compiled, agree, check, leaf
from support.product_programs import interleaved
from support.products import Generated, assert_same, whole

M, K, N = 21, 64, 40


def fused(fn, *args, counts=(1,), **settings):
    """Assert that `fn` behaves as in eager, with kernels of so many products and nothing else."""
    compiled = Generated(fn, **settings)
    agree(compiled, fn, args)
    assert compiled.counts() == list(counts) and not compiled.nodes(ops.Call)
    return compiled


def allocated(compiled):
    return [node.output.shape for node in compiled.nodes(ops.Empty)]


def integers(*shape, dtype=torch.int8):
    return torch.randint(256, shape).to(dtype)


PROLOGUES = {
    "views": lambda: (
        lambda x, w: x.transpose(0, 1).flatten(1) @ w[3:, ::2],
        torch.randn(4, M, K // 4),
        torch.randn(K + 3, 2 * N),
    ),
    "casts": lambda: (
        lambda x, w: x.float() @ w.float(),
        torch.randn(M, K).half(),
        torch.randn(K, N).bfloat16(),
    ),
    "pads": lambda: (
        lambda x, w: F.pad(x, (1, 2), value=3) @ F.pad(w, (0, 5)),
        torch.randn(M, K - 3),
        torch.randn(K, N - 5),
    ),
    "pointwise": lambda: (
        lambda x, gain, w: (x * gain + 1).relu() @ w,
        torch.randn(M, K - 1),
        torch.randn(K - 1),
        torch.randn(K - 1, N),
    ),
}


@pytest.mark.parametrize("name", PROLOGUES)
def test_a_prologue_is_in_the_products_kernel(name):
    assert allocated(fused(*PROLOGUES[name]())) == [(M, N)]


def by_channel(x, weight, scales):
    return F.linear(x, weight.to(x.dtype) * scales[:, :1])


def by_group(x, weight, scales):
    groups = weight.unflatten(1, (-1, 32)).to(x.dtype)
    return F.linear(x, (groups * scales[..., None]).flatten(1))


def four_bits(x, weight, scales):
    return by_group(x, interleaved(weight[:, : weight.shape[1] // 2].view(torch.uint8)), scales)


@pytest.mark.parametrize(
    ("fn", "rows", "dtype"),
    [
        (by_channel, 1, torch.float32),
        (by_group, 70, torch.bfloat16),
        (four_bits, 1, torch.bfloat16),
        (four_bits, 20, torch.float32),
    ],
)
def test_quantised_weights_have_no_float_copy(fn, rows, dtype):
    x, scales = torch.randn(rows, 256, dtype=dtype), torch.rand(N, 8, dtype=dtype)
    compiled = fused(fn, x, integers(N, 256), scales, target="cpu:x86-64")
    assert allocated(compiled) == [(rows, N)]


def test_the_backward_dequantises_again():
    compiled = Generated(by_group)
    agree(compiled, by_group, (leaf(70, 256), integers(N, 256), torch.rand(N, 8)))
    assert compiled.counts("backward") == [1]
    assert all(saved.bytes <= N * 256 for saved in compiled.report.saved)


def several_results(y, other):
    return y, F.gelu(y), (y > other).half()


EPILOGUES = {
    "activation": lambda y, other: F.gelu(y),
    "gate": lambda y, other: y * other.sigmoid(),
    "residual": lambda y, other: other + y,
    "in place": lambda y, other: other.add_(y),
    "heads": lambda y, other: y.view(3, -1, 2, N // 2).relu(),
    "several results": several_results,
    "row sums": lambda y, other: (y * other).sum(1),
    "softmax": lambda y, other: (y / 8).softmax(1),
    "layer norm": lambda y, other: F.layer_norm(y + other, (N,)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_is_in_the_products_kernel(name):
    def fn(x, w, bias, other):
        return EPILOGUES[name](F.linear(x, w, bias), other)

    fused(fn, torch.randn(51, K), torch.randn(N, K), torch.randn(N), torch.randn(51, N))


def test_dropout_is_in_the_products_kernel():
    def fn(x, w):
        return F.dropout(x @ w, 0.5)

    compiled, args, found = Generated(fn), (whole(M, K), whole(K, N)), []
    for each in (compiled, fn):
        torch.manual_seed(1)
        found.append(each(*args))
    assert_same(*found)
    assert compiled.counts() == [1]


def test_a_bias_gradient_is_summed_by_the_product_before_it():
    def fn(x, up, bias, down):
        return F.linear(F.linear(x, up, bias).relu(), down)

    args = torch.randn(600, 8), torch.randn(N, 8), leaf(N), torch.randn(9, N)
    compiled = Generated(fn)
    agree(compiled, fn, args)
    first, last = compiled.nodes(ops.Fusion, "backward")
    assert first.body.all(ops.Contract) and first.body.all(ops.Reduce)
    assert not last.body.all(ops.Contract) and last.inputs[0].numel < 600 * N


def test_q_k_and_v_pack_their_operand_once():
    def fn(x, gain, *weights):
        h = x * gain
        return [F.linear(h, w) for w in weights]

    weights = [torch.randn(N, K) for _ in "qkv"]
    compiled = fused(fn, torch.randn(2, M, K), torch.randn(K), *weights, counts=(3,))
    assert len(compiled.blocked[0].packing) == 4


def test_gate_and_up_store_only_what_they_make_together():
    def fn(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    compiled = fused(fn, torch.randn(M, K), torch.randn(N, K), torch.randn(N, K), counts=(2,))
    assert len(compiled.blocked[0].packing) == 3 and allocated(compiled) == [(M, N)]


def test_a_result_never_overwrites_an_operand_of_its_product():
    """Other tiles still have to read it, though the epilogue reads it in step."""

    def fn(x, w):
        h = x.flip(0).sort().values
        return h + h @ w, w.sub_(x.T @ (x @ w))

    args, compiled = (whole(70, 600), whole(600, 600)), Generated(fn)
    assert_same(*(each(*(x.clone() for x in args)) for each in (compiled, fn)))
    assert sum(compiled.counts()) == 3


def test_a_checkpointed_product_has_the_forwards_bits():
    """The gradient of `gain` is the product as the backward has it, with another epilogue."""

    def layer(x, w, gain):
        return (x @ w * gain).sum(1)

    def fn(x, w, gain):
        return checkpoint.checkpoint(layer, x, w, gain, use_reentrant=False), -(x @ w)

    x, w, gain = torch.randn(60, 700), torch.randn(700, 50), leaf(60, 50)
    compiled = Generated(fn)
    y, negated = compiled(x, w, gain)
    assert_same(torch.autograd.grad(y.sum(), gain)[0], -negated)
    assert sum(compiled.counts("backward")) == 1
    assert len({schedule.loops for schedule in compiled.blocked}) == 2


def test_a_budget_that_repeats_products_changes_no_bit():
    def fn(x, w):
        for _ in range(3):
            x = (x @ w).sin() @ w.T
        return x

    x, w = leaf(1000, 150), torch.randn(150, 600) / 20
    plain, tight = Generated(fn), Generated(fn, memory_budget=0)
    assert_same(*(torch.autograd.grad(each(x, w).sum(), x) for each in (plain, tight)))
    assert len(tight.report.products) > len(plain.report.products) == 12


def test_a_write_to_a_weight_is_seen_by_the_next_call():
    """Its packed panels stay in the workspace between calls."""
    layer, x = torch.nn.Linear(K, N, bias=False).requires_grad_(False), whole(70, K)
    compiled, weight = Compiled(layer), layer.weight
    writes = [
        lambda new: weight.copy_(new),
        lambda new: weight.data.copy_(new),
        lambda new: setattr(weight, "data", new),
        lambda new: weight.numpy().__setitem__(..., new.numpy()),
    ]
    for write in writes:
        write(new := whole(N, K))
        assert_same(compiled(x), x @ new.T)
    assert compiled.graphs == 1 and compiled.schedules() == ["product"]


def test_a_gpu_calls_its_library():
    args = torch.randn(M, K), torch.randn(N, K), torch.randn(N)
    compiled = check(lambda *args: F.linear(*args).relu(), *args, target="emulate:sm_90")
    assert compiled.schedules() == ["pointwise"]
