"""The kernels of attention. `sweeps.random_attention` tries many more."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support import arm, attention
from support.attention import Case, check_case
from support.compiled import check
from support.products import can_run

LONG = {"queries": 410, "keys": 397, "batch": 1}
CASES = {
    "causal": ("cpu", Case(mask="causal", size=64, value_size=64, is_transposed=True, **LONG)),
    "groups": ("cpu:znver3", Case(heads=4, group=2, mask="holes", keys=230)),
    "dropout": ("cpu:x86-64", Case(mask="padding", dropout=0.25, value_size=37, queries=101)),
    "trained bias": ("cpu", Case(mask="trained bias", dtype=torch.float64, size=5, value_size=5)),
    "by hand": ("cpu", Case(mask="window", is_by_hand=True, dtype=torch.bfloat16, **LONG)),
}


@pytest.mark.parametrize(("target", "case"), CASES.values(), ids=CASES)
def test_it_is_near_the_exact_result_on_any_threads(target, case):
    if not can_run(target):
        pytest.skip(f"this processor cannot run code for {target}")
    check_case(case, target)


@arm.needs_qemu
def test_on_arm():
    check_case(Case(mask="causal", dtype=torch.float16), "cpu:neoverse-n1")


def test_dynamic_sizes_need_no_more_code():
    case = Case(heads=3, mask="causal", queries=40, keys=50)
    others = replace(case, queries=230, keys=401, batch=3), replace(case, queries=2, keys=3)
    assert check_case(case, dynamic=True, others=others).graphs == 1


def test_a_drawn_case():
    check_case(attention.draw(random.Random(0)), fence="before")


def test_what_the_mask_empties_is_not_read():
    """Forward or backward: a product with these values would be NaN."""
    q, k, v, _ = Case(batch=1, keys=400).arguments()
    mask = (torch.arange(400) < 90)[None]
    with torch.no_grad():
        expected = F.scaled_dot_product_attention(q, k, v, mask)
        v[:, :, 200:] = torch.nan
    compiled = torch.compile(F.scaled_dot_product_attention, backend="remelt")
    result, *gradients = attention.step(compiled, [q, k, v, mask])
    torch.testing.assert_close(result, expected)
    assert all(x.isfinite().all() for x in gradients)
    assert not gradients[2][:, :, 90:].any()


def test_rows_that_see_nothing_or_no_number_are_eagers():
    def both(q, k, v, bias):
        by_hand = (q @ k.mT + bias).softmax(-1) @ v
        return by_hand, F.scaled_dot_product_attention(q, k, v, bias)

    q, k, v, bias = (x.detach() for x in Case(mask="bias", keys=250).arguments())
    bias[0, 0, 3], bias[0, 1, 5, 200], bias[0, 1, 7, 10] = -torch.inf, torch.nan, torch.inf
    compiled = check(both, q, k, v, bias)
    assert attention.kernels(compiled) == ["forward"] * 2
    by_hand, whole = compiled(q, k, v, bias)
    assert by_hand[:, 0, 3].isnan().all() and not whole[:, 0, 3].any()


def test_the_option_check_covers_it():
    case = Case(mask="holes", keys=230)
    compiled = check(case.__call__, *case.arguments(), check=True)
    assert attention.kernels(compiled) == ["forward", "backward"]
