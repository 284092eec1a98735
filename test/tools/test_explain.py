"""`remelt.explain` on programs of several graphs, or of none."""

import torch

import remelt

from support.compiled import leaf


def layer(x):
    x = torch.sin(x * 2)
    torch._dynamo.graph_break()
    return x.softmax(-1)


def stack(x, *, depth):
    for _ in range(depth):
        x = layer(x)
    return x


def test_a_graph_counts_each_time_that_it_runs(tmp_path):
    x = leaf(64, 128) + 1
    once, thrice = (remelt.explain(stack, x, depth=depth) for depth in (1, 3))
    assert [kernel.phase for kernel in once.kernels].count("forward") == 2
    assert (len(thrice.kernels), thrice.peak) == (3 * len(once.kernels), 3 * once.peak)
    assert once.saved and thrice.saved == 3 * once.saved
    thrice.to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "2 graphs" in page and page.count('<td class="number">3</td>') >= len(once.kernels)


def test_every_size_is_compiled_however_many_there_are():
    def ragged(rows):
        for row in rows:
            layer(row)

    rows = [torch.ones(n) for n in range(2, 4 + torch._dynamo.config.recompile_limit)]
    assert len(remelt.explain(ragged, rows).kernels) == 2 * len(rows)


def test_a_graph_break_is_reported_at_its_line(tmp_path):
    report = remelt.explain(layer, torch.ones(8))
    (found,) = report.breaks
    assert found.source == f"{__file__}:{layer.__code__.co_firstlineno + 2}"
    assert "graph_break" in found.reason and found.source in str(report)
    report.to_html(tmp_path / "page.html")
    assert "<h2>Graph breaks</h2>" in (tmp_path / "page.html").read_text()
    assert not remelt.explain(torch.sin, torch.ones(8)).breaks


def test_a_function_that_was_given_up_earlier_is_still_reported():
    x, compiled = torch.ones(8), torch.compile(stack, backend="remelt")
    expected = compiled(x, depth=2)
    assert "graph break in loop" in [x.reason for x in remelt.explain(stack, x, depth=2).breaks]
    assert torch.equal(compiled(x, depth=2), expected)


def test_a_module_that_dynamo_gives_up_is_reported():
    report = remelt.explain(torch.nn.LSTM(8, 8), torch.ones(3, 8))
    assert not report.kernels and "LSTM" in report.breaks[0].reason


def test_a_kernel_that_also_copies_a_snapshot_has_the_line_of_its_work():
    def program(x):
        return (x * 2).sin().sin()

    report = remelt.explain(program, leaf(64))
    assert report.snapshots
    line = f"{__file__}:{program.__code__.co_firstlineno + 1}"
    assert [kernel.source for kernel in report.kernels] == [line, line]
