"""What `remelt.explain` says of matrix products."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import remelt
from remelt.codegen import targets
from remelt.dialects import dtypes
from remelt.tools import fma_limit

from support.compiled import leaf


def test_a_generated_product(tmp_path):
    def layer(x, w, bias):
        return F.linear(x, w.float(), bias).relu()

    report = remelt.explain(layer, torch.ones(32, 64), torch.ones(48, 64).char(), torch.ones(48))
    (product,), (kernel,), (speed,) = report.products, report.kernels, report.speeds()
    assert (product.op, product.type, product.kernel) == ("addmm", "float32 32x64x48", kernel.name)
    assert (product.prologue, product.epilogue) == (("to_copy",), ("bias", "relu"))
    assert re.search(r"tile \d+x\d+, blocks \d+x\d+, lhs \w+, rhs \w+$", product.schedule)
    assert kernel.bytes == 4 * 32 * 64 + 48 * 64 + 4 * 48 + 4 * 32 * 48
    assert speed.rate * speed.seconds == pytest.approx(2 * 32 * 64 * 48) and speed.share > 0
    report.to_html(tmp_path / "page.html")
    for text in (str(report), (tmp_path / "page.html").read_text()):
        assert all(part in text for part in (product.type, product.schedule, "bias, relu"))
        assert speed.limit.startswith("float32") and speed.limit in text


def test_each_call_has_a_reason_and_is_timed():
    def calls(z, n, x):
        return z @ z, n @ n, torch.addmm(x, x, x, alpha=0)

    x = torch.ones(4, 4)
    report = remelt.explain(calls, x.cfloat(), x.long(), x)
    assert [(x.type, x.kernel, x.reason.split()[-2:]) for x in report.products] == [
        ("complex64 4x4x4", "", ["complex64", "matrices"]),
        ("int64 4x4x4", "", ["int64", "matrices"]),
        ("float32 4x4x4", "", ["NaN", "counts"]),
    ]
    *timed, idle = report.speeds()
    assert all(x.seconds > 0 and x.share is None for x in timed) and idle is None
    assert "because:  no kernel multiplies int64 matrices" in str(report)


def test_a_call_of_the_library_is_compared_with_the_limit(monkeypatch):
    monkeypatch.setattr("remelt.transforms.plan_products.why_library", lambda *_: "it is faster")
    report = remelt.explain(torch.bmm, *torch.ones(2, 3, 8, 8).double())
    (product,), (speed,) = report.products, report.speeds()
    assert (product.type, product.reason) == ("float64 3x8x8x8", "it is faster")
    assert speed.limit.startswith("float64") and speed.share > 0


def test_a_gpus_product_is_a_call():
    x = torch.ones(4, 4)
    report = remelt.explain(lambda x: x @ x, x, options={"target": "emulate:sm_90"})
    assert "GPU" in report.products[0].reason and report.speeds() == [None]


def test_a_recomputed_product_is_listed():
    def layer(x, w):
        return checkpoint(lambda: (x @ w).sin(), use_reentrant=False)

    report = remelt.explain(layer, torch.ones(8, 16), leaf(16, 16))
    assert [(x.op, x.shape, x.is_call) for x in report.recomputed] == [("mm", (8, 16), True)]
    assert [x.phase for x in report.products] == ["forward", "backward", "backward"]


@pytest.mark.parametrize(
    ("dtype", "features"), [(dtypes.BF16, {"avx512bf16"}), (dtypes.I8, {"avx512vnni", "avxvnni"})]
)
def test_the_limit_is_that_of_the_types_instruction(dtype, features):
    limit = fma_limit.measure(dtype)
    has_dot = not features.isdisjoint(targets.features(targets.host()))
    assert (limit.name == f"{dtype.torch} dot products") == has_dot
    assert 1e7 < limit.rate / torch.get_num_threads() < 1e13  # or the loop was optimised away
