"""The option `memory_budget`."""

import random
import re

import pytest
import torch
from torch import nn

import remelt
from remelt.dialects import sizes
from remelt.transforms.analysis import peak
from remelt.transforms.budget import Budget
from remelt.transforms.partition import sketch

from support.compiled import Compiled, agree, check, leaf
from support.stacks import Stack, allocated, measured_peak
from sweeps.random_budgets import check_seed


def least_in(raised):
    return int(re.search(r"the least that can is '(\d+)B'", str(raised.value))[1])


@pytest.mark.long
def test_a_lower_budget_never_gives_a_higher_peak_and_work_stays_linear():
    model, x, reports = Stack(6), leaf(512, 32), []
    for budget in (1, 0.5, 0.2, 0):
        torch._dynamo.reset()
        reports.append(check(model, x, memory_budget=budget).report)
    peaks = [report.peak for report in reports]
    tensors = [report.peak - report.workspace for report in reports]
    assert peaks == sorted(peaks, reverse=True) and tensors[-1] < tensors[0] / 3
    assert peaks[1] <= (peaks[0] + peaks[-1]) / 2
    assert len(reports[0].products) == 6 * 6 < len(reports[-1].products) <= 8 * 6


def test_a_budget_that_cannot_be_met_names_one_that_can():
    model, x = Stack(2), leaf(512, 32)
    with pytest.raises(Exception, match=r"budget of 1\.0 KiB cannot be met") as raised:
        remelt.explain(model, x, options={"memory_budget": "1KiB"})
    assert remelt.explain(model, x, options={"memory_budget": least_in(raised)}).peak == least_in(
        raised
    )
    with torch.no_grad(), pytest.raises(Exception, match="cannot be met"):
        remelt.explain(model, x, options={"memory_budget": "1KiB"})


@pytest.mark.parametrize("budget", [None, 0])
def test_the_predicted_peak_is_what_the_allocator_sees(budget):
    model, x = Stack(4), leaf(2048, 32)
    compiled = Compiled(model, memory_budget=budget)
    measured = measured_peak(compiled, [x, *model.parameters()], x)
    tensors = compiled.report.peak - compiled.report.workspace  # which is not the allocator's
    assert measured == pytest.approx(tensors, rel=0.01)


def test_a_fraction_holds_the_results_at_other_sizes():
    model = Stack(2)
    compiled = Compiled(model, dynamic=True, memory_budget=0)
    for rows in (300, 77):
        agree(compiled, model, (leaf(rows, 32),), model)
    assert compiled.graphs == 1


def tanh_layers(count):
    return nn.Sequential(*(x for _ in range(count) for x in (nn.Linear(16, 16), nn.Tanh())))


@pytest.mark.long
def test_a_growing_batch_gets_another_cut_and_then_an_error():
    model, budget = tanh_layers(12), 2 << 20
    compiled = Compiled(lambda x: model(x).sum(), dynamic=True, memory_budget=budget)
    for rows, graphs in ((100, 1), (2000, 1), (3500, 2), (100, 2)):
        measured = measured_peak(compiled, list(model.parameters()), torch.randn(rows, 16))
        assert measured <= budget and compiled.graphs == graphs
    with pytest.raises(Exception, match="cannot be met") as raised:
        compiled(torch.randn(20_000, 16))
    assert least_in(raised) > budget


def test_a_bundle_raises_before_it_allocates(tmp_path):
    model, budget = tanh_layers(12), 2 << 20
    settings = {"dynamic_shapes": ({0: torch.export.Dim("rows", min=2)},), "training": True}
    options = {"memory_budget": budget}
    remelt.export(model, (torch.randn(9, 16),), tmp_path / "a", **settings, options=options)
    loaded, x = remelt.runtime.load(tmp_path / "a"), torch.randn(20_000, 16)
    assert measured_peak(lambda x: loaded(x).sum(), list(loaded.parameters()), x[:3000]) <= budget

    def refused():
        with pytest.raises(ValueError, match="cannot be met by this call") as raised:
            loaded(x)
        assert least_in(raised) > budget

    assert allocated(refused) == 0


def test_sizes_that_data_decide_are_checked_once_they_are_known():
    def fn(x):
        return x[x[:, 0] > 0].repeat(1, 512).sin()

    x = -torch.ones(1000, 2)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = Compiled(fn, memory_budget="1MiB")
        assert compiled(x).shape == (0, 1024)
        with pytest.raises(ValueError, match="cannot be met by this call"):
            compiled(-x)


def test_graphs_of_one_step_share_the_budget():
    first, second, x = tanh_layers(6), tanh_layers(6), torch.randn(4096, 16)
    leaves = [*first.parameters(), *second.parameters()]

    def broken(x):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y).sum()

    alone = remelt.explain(first, x, options={"memory_budget": 0}).peak
    with pytest.raises(Exception, match="earlier graphs") as raised:
        Compiled(broken, memory_budget=alone + 1000)(x)
    torch._dynamo.reset()
    compiled = Compiled(broken, memory_budget=least_in(raised))
    assert measured_peak(compiled, leaves, x) <= least_in(raised)
    kept = compiled(x), compiled(x)  # two steps, of which each has the whole budget
    assert compiled.graphs == 2 and torch.equal(*kept)


def test_a_weight_of_two_graphs_has_two_gradients_and_their_sum():
    def fn(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        return (y.tanh() @ w).sum()

    x, w = torch.randn(2, 256), leaf(256, 256)
    with pytest.raises(ValueError, match="earlier graphs") as raised:
        Compiled(fn, memory_budget=2 * w.nbytes)(x, w)
    torch._dynamo.reset()
    assert measured_peak(Compiled(fn, memory_budget=least_in(raised)), [w], x, w) <= least_in(
        raised
    )


def test_a_graph_that_a_step_runs_again_counts_each_time():
    layers = tanh_layers(2)

    def layer(x):
        y = layers(x)
        torch._dynamo.graph_break()
        return y

    def repeated(x, count):
        for _ in range(count):
            x = layer(x)
        return x

    compiled, x = Compiled(repeated, memory_budget="2MiB"), leaf(4096, 16)
    compiled(x, 2)
    with pytest.raises(ValueError, match="by this call, with the earlier graphs of its step"):
        compiled(x, 12)


def test_what_a_branch_needs_counts():
    def fn(x, w):
        return torch.cond(x[0, 0] > 0, lambda x: (x @ w).sort().values.sum(), torch.sum, (x,))

    with pytest.raises(Exception, match="cannot be met") as raised:
        Compiled(fn, memory_budget="64KiB")(torch.ones(256, 4), torch.ones(4, 256))
    assert least_in(raised) > 3 * 256 * 256 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_librarys_convolution_has_its_workspace_counted(dtype):
    model, x = nn.Conv2d(16, 16, 5, groups=2).to(dtype), leaf(4, 16, 40, 40, dtype=dtype)
    compiled = Compiled(lambda x: model(x).sum(), memory_budget="1GiB")
    assert measured_peak(compiled, [x, model.weight], x) <= compiled.report.peak
    assert not any(product.kernel for product in compiled.report.products)


@pytest.mark.parametrize("seed", [2])
def test_random_budgets(seed):
    assert any(check_seed(seed)[1])


def test_a_few_sizes_stand_for_all_moments():
    s, t, rng = sizes.symbol("s0"), sizes.symbol("s1"), random.Random(0)
    line = [(40 - k) * s + 1000 * k for k in range(40)]
    assert len(peak._envelope(line)) == 2
    others = [
        rng.randrange(40) * s + rng.randrange(9) * s * t + rng.randrange(40_000) for _ in line
    ]
    kept = peak._envelope([*line, *others])
    for _ in range(200):
        hints = {"s0": int(2 ** rng.uniform(0, 14)), "s1": rng.randrange(1, 9)}
        most = [max(sizes.estimate(x, hints) for x in side) for side in (kept, line + others)]
        assert most[0] == most[1]


@pytest.mark.long
def test_a_drop_costs_no_more_in_a_deeper_model(monkeypatch):
    """It counts the values that the search looks at."""
    counts, span = [], sketch.Sketch._span

    def counted(*arguments):
        counts[-1] += 1
        return span(*arguments)

    monkeypatch.setattr(sketch.Sketch, "_span", counted)
    for depth in (8, 32):
        counts.append(0)
        remelt.explain(tanh_layers(depth), torch.randn(512, 16), options={"memory_budget": 0})
    assert 0 < counts[1] < 9 * counts[0]


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GiB", 2 << 30),
        ("2G", 2 * 10**9),
        ("2 GB", 2 * 10**9),
        ("2Gi", 2 << 30),
        ("1.5gib", 3 << 29),
        ("1.5 mb", 1_500_000),
        ("512k", 512_000),
        ("7B", 7),
        (2**31, 2**31),
        ("4096", 4096),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(given, size):
    assert Budget.parse(given).bytes == size


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *(
            (x, "neither a fraction from 0 to 1 nor")
            for x in (-0.1, True, float("nan"), "", "-1GB", [1])
        ),
        *((x, "ambiguous: it is too large for a fraction") for x in (1.5, 2, "500", 4096.5)),
        ("1,5GB", "ambiguous: a comma"),
        ("50%", "ambiguous: it does not say of what"),
        ("2 GiBs", "has the unit 'gibs'"),
    ],
)
def test_a_malformed_budget(given, message):
    with pytest.raises(ValueError, match=message):
        Compiled(torch.sin, memory_budget=given)
