"""On the CPU, random numbers are eager's, and the generator is left where eager leaves it."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F

import remelt
from remelt.runtime.launchers.cpu import with_generator
from remelt.transforms.torch_to_melt import rules

from support.compiled import Compiled, leaf, twin


def observe(fn, args, skipped):
    torch.manual_seed(7)
    torch.rand(skipped)  # so that the draw starts elsewhere in a block
    args = twin(args)
    results = fn(*args)
    results = results if isinstance(results, tuple) else (results,)
    roots = [x.sum() for x in results if x.requires_grad]
    gradients = torch.autograd.grad(roots, [x for x in args if x.requires_grad]) if roots else ()
    return [*results, *gradients, *args, torch.get_rng_state()]


def assert_same(compiled, fn, args, skipped=0):
    pairs = zip(observe(compiled, args, skipped), observe(fn, args, skipped), strict=True)
    for got, expected in pairs:
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_stride=got.numel() > 1)


def drawn(fn, *args, fallbacks=(), **options):
    compiled = Compiled(fn, **options)
    assert_same(compiled, fn, args, skipped=5)
    assert sorted({each.op for each in compiled.report.fallbacks}) == sorted(fallbacks)
    assert fallbacks or "draw" in compiled.schedules()
    return compiled


@pytest.mark.parametrize("threads", [1, 2, 3, 6])
def test_any_count_from_any_place_on_any_team(threads):
    def fn(x):
        return F.dropout(x, 0.3), torch.rand_like(x)

    compiled, before = Compiled(fn, dynamic=True), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for count in 2, 7, 8, 17, 311, 312, 313, 624, 1247, 1248, 1249, 2496, 2497, 70_001:
            for skipped in 0, 1, 623, 624:
                assert_same(compiled, fn, [torch.ones(count)], skipped)
    finally:
        torch.set_num_threads(before)
    assert compiled.graphs == 1 and not compiled.report.fallbacks


def test_a_tie_on_the_first_word_is_settled_by_the_second():
    torch.manual_seed(7)
    fraction = torch.rand(40, dtype=torch.float64)[21].item()
    for p, kept in (fraction, 0), (fraction + 2.0**-53, 1):
        compiled = Compiled(lambda x, p=p: torch.bernoulli(x, p))
        torch.manual_seed(7)
        assert compiled(torch.ones(40))[21] == kept
        assert "draw" in compiled.schedules()
        torch._dynamo.reset()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.half], ids=str
)
def test_generated_distributions_in_any_layout(dtype):
    def fn(x, p, gapped):
        gapped[:, ::2].bernoulli_(0.4)
        gapped.t()[1].uniform_()
        torch.rand(3)  # unused, but it moves the generator
        return (
            F.dropout(x.t(), 0.1),
            F.dropout1d(x, 0.5),
            torch.bernoulli(p.t()),
            torch.bernoulli(p.t(), 0.2),
            torch.empty_like(p.t()).bernoulli_(p.t()),
            torch.empty_like(p.t()).uniform_(-1, 1),
            torch.rand_like(p.t()),
            torch.randint(-3, 1000, (70,), dtype=torch.int32),
            F.dropout(x, 1.0),
        )

    drawn(fn, leaf(33, 50, dtype=dtype), torch.rand(41, 37).to(dtype), torch.ones(9, 20).to(dtype))


def test_other_distributions_are_atens():
    def fn(x):
        x[:, ::2].normal_()  # with gaps, eager takes another algorithm
        return F.dropout(x, 0.5), torch.randn_like(x.t()), x.t().clone().uniform_(0.1, 0.8)

    calls = ["aten.normal_.default", "aten.randn_like.default", "aten.uniform_.default"]
    drawn(fn, torch.ones(8, 20), fallbacks=calls)


def test_a_changing_probability():
    def fn(x, p):
        return x.clone().bernoulli_(p)

    compiled = Compiled(fn, dynamic=True)
    for p in 0.25, 0.6, 0.9:
        assert_same(lambda x, p=p: compiled(x, p), lambda x, p=p: fn(x, p), [torch.ones(99)])


def test_attention_and_checkpoints():
    def fn(q):
        def block(q):
            return F.scaled_dot_product_attention(q, q, torch.eye(8).expand_as(q), dropout_p=0.5)

        return torch.utils.checkpoint.checkpoint(block, q, use_reentrant=False)

    compiled, args = Compiled(fn), [leaf(2, 3, 8, 8)]
    torch.testing.assert_close(observe(compiled, args, 0), observe(fn, args, 0))
    assert "draw" in compiled.schedules() and "draw" not in compiled.schedules("backward")


def test_a_mask_is_saved_as_its_bits():
    report = remelt.explain(lambda x: F.dropout(x, 0.5), leaf(64, 64))
    assert [each.bytes for each in report.saved] == [64 * 64 // 8]


def test_a_bundle_and_the_check_draw_alike(tmp_path):
    def fn(x):
        return F.dropout(x, 0.5) + torch.rand(50)

    remelt.export(fn, (leaf(3, 50),), tmp_path / "a.remelt", training=True)
    assert_same(remelt.runtime.load(tmp_path / "a.remelt"), fn, [leaf(3, 50)])
    drawn(fn, leaf(3, 50), check=True)


def test_a_draw_of_another_thread_is_not_undone():
    states = []

    def draw(before, after):
        if not states:
            thread = threading.Thread(target=torch.rand, args=(5,))
            thread.start(), thread.join()
        states.append(torch.get_rng_state())

    with_generator(draw)
    assert len(states) == 2 and torch.equal(torch.get_rng_state(), states[0])


def test_a_dropout_of_everything_draws_as_eagers_does():
    drawn(lambda x: F.dropout(x, 1.0) + torch.native_dropout(x, 1.0, True)[0] + x, leaf(50))


@pytest.mark.parametrize("wrap", [lambda rule: rule, functools.partial], ids=["plain", "partial"])
def test_a_users_rule_for_a_random_operator_is_used(monkeypatch, wrap):
    monkeypatch.setitem(rules.RULES, "bernoulli.default", wrap(lambda c, p, *_: p + 5))
    assert Compiled(lambda p: torch.bernoulli(p))(torch.zeros(2)).tolist() == [5, 5]
