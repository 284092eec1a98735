"""On a GPU, random operators give eager's numbers. Here its kernels are acted out."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from remelt.pipelines.check import generators
from remelt.runtime.plans import calls, philox

from support.compiled import Compiled, leaf

EMULATE, THREADS, SEED, USED = "emulate:sm_90", 512, 2**40 + 7, 2**32 - 2


@pytest.fixture(autouse=True)
def small_card(monkeypatch):
    """It holds two blocks, and its generator is always at the same place."""

    def reserve(*args):
        return torch.cat([torch.tensor(place), real(*args)[2:]])

    real, place = philox.reserve, [SEED, USED]
    monkeypatch.setitem(calls._HELPERS, "remelt.reserve_philox", reserve)
    monkeypatch.setattr(philox, "_resident_threads", lambda _: THREADS)
    return place


def eager_words(count, vector=1):
    """Each thread takes `vector` neighbours, and then moves on by the grid."""
    threads, words = min(-(-count // 256) * 256, THREADS), np.zeros(count, "i8")
    for thread in range(threads):
        places = [
            p + i for p in range(thread * vector, count, threads * vector) for i in range(vector)
        ]
        counters = np.arange(len(places) // 4 + 1, dtype="u8") + USED
        stream = generators._blocks(SEED, counters, np.full_like(counters, thread)).ravel()
        words[places] = stream[: len(places)]
    return torch.from_numpy(words)


def fractions(count, vector=1):
    return eager_words(count, vector).float() * 2.0**-32 + 2.0**-33


def run(fn, *args, fallbacks=(), **options):
    compiled = Compiled(fn, EMULATE, check=True, **options)
    result = compiled(*args)
    assert [each.op for each in compiled.report.fallbacks] == list(fallbacks)
    return result


def test_the_numbers_that_a_card_prints(small_card):
    """`torch.rand(5, device="cuda")` after `torch.manual_seed(0)`, as many a tutorial shows."""
    small_card[:] = 0, 0
    expected = torch.tensor([0.3990, 0.5167, 0.0249, 0.9401, 0.9459])
    torch.testing.assert_close(run(lambda: torch.rand(5)), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("count", "dtype", "offset", "vector"),
    [
        (5000, torch.float32, 0, 4),
        (9000, torch.bfloat16, 0, 8),
        (4996, torch.float16, 0, 4),
        (2998, torch.float32, 0, 2),
        (3000, torch.float32, 2, 2),
        (3000, torch.float32, 1, 1),
        (2999, torch.float32, 0, 1),
    ],
)
def test_dropout_takes_the_vectors_that_its_operand_allows(count, dtype, offset, vector):
    x = torch.randn(count + offset).to(dtype)[offset:]
    got, mask = run(lambda x: torch.native_dropout(x, 0.3, True), x)
    assert torch.equal(mask, fractions(count, vector) < 0.7)
    assert torch.equal(got, (x.float() * mask * (1 / float(np.float32(0.7)))).to(dtype))


def test_dropout_follows_memory_unless_that_has_gaps():
    def fn(x):
        y = x * 2
        return [torch.native_dropout(z, 0.5, True)[1] for z in (y.T, y[:, :40], y[1:])]

    turned, gapped, shifted = run(fn, torch.randn(60, 50))
    assert torch.equal(turned.T.flatten(), fractions(3000, 4) < 0.5)
    assert torch.equal(gapped.flatten(), fractions(2400) < 0.5)
    assert torch.equal(shifted.flatten(), fractions(2950, 2) < 0.5)


def test_dropout_at_dynamic_sizes_and_its_gradient():
    compiled = Compiled(lambda x: F.dropout(x, 0.5).sum(1), EMULATE, dynamic=True)
    for rows, columns, vector in (40, 64, 4), (33, 62, 2), (7, 301, 1):
        x = leaf(rows, columns)
        compiled(x).sum().backward()
        assert torch.equal(x.grad.flatten(), 2.0 * (fractions(x.numel(), vector) < 0.5))
    assert compiled.graphs == 1 and not compiled.report.fallbacks


def test_distributions():
    def fn(x):
        wide = x.half().uniform_(-1, 3)
        return torch.rand_like(x.T), wide, x.bernoulli(0.2), torch.randint(-3, 1000, (3000,))

    turned, wide, coins, integers = run(fn, torch.zeros(60, 50))
    drawn = fractions(3000)
    scaled = (drawn.double() * 4 - 1).float().half()
    assert torch.equal(turned.T.flatten(), drawn)
    assert torch.equal(wide.flatten(), scaled.where(scaled != 3, -1))
    assert torch.equal(coins.flatten(), (drawn < 0.2).float())
    assert torch.equal(integers, eager_words(3000) % 1003 - 3)


def test_what_is_not_matched_is_atens_call():
    def fn(x):
        return torch.randn_like(x) + torch.rand(8, dtype=torch.float64)

    run(fn, torch.zeros(8), fallbacks=["aten.randn_like.default", "aten.rand.default"])


@pytest.mark.parametrize(
    ("count", "itemsize", "words"), [(0, 0, 0), (1, 0, 4), (2048, 4, 4), (2052, 4, 8), (4096, 2, 8)]
)
def test_the_generator_advances_as_in_eager(monkeypatch, count, itemsize, words):
    offsets = [12]
    generator = types.SimpleNamespace(
        initial_seed=lambda: 2**64 - 1, get_offset=lambda: offsets[-1], set_offset=offsets.append
    )
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *_, **__: x)
    monkeypatch.setitem(philox._found_exact, 8, True)
    assert philox.reserve(count, torch.device("cuda:0"), itemsize)[:2].tolist() == [-1, 3]
    assert offsets == [12, 12 + words]


def test_under_capture_the_state_comes_from_the_device(monkeypatch):
    reserved = torch.tensor([99]), torch.tensor([40]), torch.tensor([8])
    monkeypatch.setattr(philox.torch_internals, "reserve_under_capture", lambda *_: reserved)
    state = philox._under_capture(None, 4, [256, 4, 4], torch.device("cpu"))
    assert state.tolist() == [99, 12, 256, 4, 4]
