"""`remelt.explain`, and its page."""

import os
import re
import runpy
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F

import remelt
from remelt.frontend.report import Collective
from remelt.tools import timing
from remelt.tools.explain import Explanation

from support.compiled import leaf


class Page(HTMLParser):
    """Every tag, and the text of each section."""

    def __init__(self, report, path):
        super().__init__()
        self.tags, self.text, self.section = [], {}, ""
        report.to_html(path)
        self.feed(path.read_text(encoding="utf-8"))
        self.text = {key: " ".join(text.split()) for key, text in self.text.items()}

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.section = dict(attrs)["id"] if tag == "section" else self.section

    def handle_data(self, data):
        self.text[self.section] = f"{self.text.get(self.section, '')} {data}"

    def values(self, key):
        return [attrs[key] for _, attrs in self.tags if key in attrs]


def block(x, w):
    hidden = F.gelu(x @ w)
    centred = hidden - hidden.mean()
    return centred.sort(-1).values * 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.html"


def test_the_page_says_what_became_of_each_line(path):
    report = remelt.explain(block, leaf(256, 64), leaf(64, 512))
    page, first = Page(report, path), block.__code__.co_firstlineno
    assert all(kernel.name in page.text["kernels"] for kernel in report.kernels)
    assert f"{first + 1} hidden = F.gelu(x @ w) A " in page.text["source"]
    assert "A " in page.text["boundaries"] and "a call cannot be part" in page.text["boundaries"]
    refusals = [why for kernel in report.kernels for why in kernel.refusals]
    assert refusals and all(why in page.text["boundaries"] for why in refusals)
    assert f" float32[256, 512] test_page.py:{first + 1}" in page.text["saved"]
    (details,) = report._details
    assert max(moment.bytes for moment in details.memory) == report.peak
    assert len([tag for tag, _ in page.tags if tag == "rect"]) == len(details.memory)
    assert f"aten.sort.default test_page.py:{first + 3}" in page.text["fallbacks"]
    assert all(text in page.text["ir"] for text in ("00-import.mlir", '"melt.fusion"', "define "))
    assert {link[1:] for link in page.values("href")} <= set(page.values("id"))
    assert not page.values("src") and not {"script", "link"} & {tag for tag, _ in page.tags}


def test_recomputed_work_is_told_from_the_backwards_own():
    def fn(x):
        return x.exp().sin()

    report = remelt.explain(fn, leaf(512, 512), options={"memory_budget": 0})
    assert [(x.op, x.bytes, x.is_call) for x in report.recomputed] == [("exp", 1 << 20, False)]
    assert not report.saved


def test_every_kernel_is_timed_and_nothing_else_runs_again():
    def fn(counts, x, index):
        counts.add_(1)
        return x[index].sum(1), index // counts

    counts = torch.ones(3, dtype=torch.int64)
    report = remelt.explain(fn, counts, leaf(100, 64), torch.tensor([7, 8, 9]))
    state = torch.get_rng_state()
    times = timing.measure(*report._details)
    assert len(times) == len(report.kernels) and all(x.seconds and x.copy_seconds for x in times)
    assert counts.tolist() == [2, 2, 2] and torch.equal(state, torch.get_rng_state())


def test_a_kernel_moves_only_what_it_touches():
    table, index = torch.ones(1000, 16), torch.tensor([1, 2])
    (gather,) = remelt.explain(lambda x, i: (x + 1)[i], table, index).kernels
    assert gather.bytes == 2 * 8 + 2 * (2 * 16 * 4)


def test_emulated_kernels_and_sizes_from_data_are_not_timed(path):
    emulated = remelt.explain(torch.tanh, torch.ones(9), options={"target": "emulate:sm_90"})
    page = Page(emulated, path)
    assert "These were not timed" in page.text["kernels"] and ".target sm_90" in page.text["ir"]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = remelt.explain(lambda x: (x > 0).nonzero() * 2, torch.ones(9))
    assert [x is None for x in timing.measure(*report._details)] == [False, True]


def test_the_users_text_stays_text(tmp_path, path):
    name, comment = '"><img src=x>&größe{{7*7}}.py', "# </code><script>alert(1)</script>"
    (tmp_path / name).write_text(f"def fn(x):\n    return x.sin()  {comment}\n", encoding="utf-8")
    fn = runpy.run_path(str(tmp_path / name))["fn"]
    fn.__name__ = "</title><iframe>"
    page = Page(remelt.explain(fn, torch.ones(4)), path)
    assert not {"img", "script", "iframe"} & {tag for tag, _ in page.tags}
    assert name in page.text["source"] and comment in page.text["source"]
    assert "</title><iframe>" in page.text[""]


def test_both_branches_are_shown(path):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.softmax(0), (x,))

    report = remelt.explain(fn, torch.ones(64), options={"check": True})
    assert [kernel.phase for kernel in report.kernels] == ["branch0", "branch1", "forward"]
    assert not report.fallbacks and all(timing.measure(*report._details))
    assert "x.softmax(0), (x,)) A B C" in Page(report, path).text["source"]


def test_collectives_are_listed(path):
    report = Explanation(
        collectives=[Collective("all_reduce", "<i>", "backward", 2048, 3, 5, "a.py:7")]
    )
    assert "backward all_reduce <i> 2.0 KiB 3 5 a.py:7" in Page(report, path).text["collectives"]
    assert "all_reduce  2.0 KiB" in str(report)


def test_a_failed_write_leaves_the_old_page(path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk is full"):
        Explanation().to_html(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_calls_are_timed_and_the_shares_add_up(path):
    ran = []

    @torch.library.custom_op("remelt_test::noted", mutates_args=["x"])
    def noted(x: torch.Tensor) -> None:
        ran.append(x.add_(1))

    def fn(x, counts):
        noted(counts)
        return (x.long() @ x.long().t()) + x.logcumsumexp(1).exp().sum()

    report = remelt.explain(fn, torch.rand(64, 512), torch.zeros(2))
    page, (details,) = Page(report, path), report._details
    timed = {x.op: bool(s) for x, s in zip(details.calls, timing.of_calls(details), strict=True)}
    expected = {"aten.mm.default": True, "aten.logcumsumexp.default": True}
    assert timed == expected | {"remelt_test.noted.default": True} and len(ran) == 1
    rows = re.findall(r"[µm]s (\d+)%", page.text["kernels"] + page.text["calls"])
    assert len(rows) > 2 and abs(sum(map(int, rows)) - 100) <= len(rows)
