"""The workspace of products, as the predicted peak and a budget see it."""

import re

import pytest
import torch

import remelt
from remelt.frontend.cache import folder
from remelt.frontend.report import Report
from remelt.runtime.plans.program import launches

from support.compiled import leaf
from support.threads import running_on


def layer(x, w):
    return (x @ w.T).tanh()


def operands():
    """On any CPU, the blocks of these take more than a small workspace."""
    return torch.randn(768, 2048), leaf(768, 2048)


def least_budget():
    with pytest.raises(Exception, match="cannot be met") as raised:
        remelt.explain(layer, *operands(), options={"memory_budget": "1KiB"})
    return int(re.search(r"the least that can is '(\d+)B'", str(raised.value))[1])


def test_a_budget_and_the_peak_count_the_workspace_of_the_very_launches():
    with running_on(1):
        alone = least_budget()
    with running_on(3):
        least = least_budget()
        report = remelt.explain(layer, *operands(), options={"memory_budget": f"{least}B"})
    (details,) = report._details
    each = max(step.get("workspace", 0) for step in launches(details.program.plans))
    assert (report.peak, report.workspace) == (
        least,
        3 * each,
    ) and least == alone + 2 * each > alone
    assert max(moment.bytes for moment in details.memory) == least


def test_graphs_share_one_workspace():
    report = Report(peak=10, workspace=3)
    report._extend(Report(peak=20, workspace=5))
    assert (report.peak, report.workspace) == (7 + 15 + 5, 5)


def test_only_under_a_budget_do_the_threads_reach_the_ir_and_the_cache(tmp_path):
    def entries_after(threads, **options):
        torch._dynamo.reset()
        with running_on(threads):
            torch.compile(torch.neg, backend="remelt", options=options)(torch.ones(4))
        return len(list(folder.folder().glob("*")))

    assert [entries_after(threads) for threads in (1, 2)] == [1, 1]
    assert [entries_after(threads, memory_budget="1MiB") for threads in (1, 2, 1)] == [2, 3, 3]
    for budget in (None, "1MiB"):
        entries_after(3, dump=tmp_path, memory_budget=budget)
    plain, bounded = (path.read_text() for path in sorted(tmp_path.glob("*/00-import.mlir")))
    assert "melt.threads" not in plain and "melt.threads = 3" in bounded
