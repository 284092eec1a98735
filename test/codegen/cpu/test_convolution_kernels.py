"""The kernels of convolutions. `sweeps.random_convolutions` tries many more."""

import functools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from remelt.dialects import ops

from support import arm, convolutions
from support.attention import step
from support.compiled import check
from support.convolutions import Case, check_case
from support.products import Generated, can_run

WINOGRAD = Case(channels=72, columns=40, size=(19, 22))
DEPTHWISE = Case(channels=1, columns=1, groups=37)
LINE = {"size": (301,), "taps": (4,), "strides": (1,), "padding": (2,), "dilations": (3,)}
CUBE = {"size": (5, 6, 7), "taps": (2, 3, 1), "strides": (1, 2, 2), "padding": (1, 1, 0)}
CASES = {
    "winograd": ("cpu", replace(WINOGRAD, surrounding="norm")),
    "stem": ("cpu", Case(channels=3, size=(40, 37), taps=(7, 7), strides=(2, 2), padding=(3, 3))),
    "patches": ("cpu:znver3", Case(channels=3, taps=(4, 4), strides=(4, 4), padding=(0, 0))),
    "transposed": ("cpu", Case(is_transposed=True, strides=(2, 3), dilations=(2, 2), extra=1)),
    "depthwise": ("cpu", replace(DEPTHWISE, strides=(2, 1), dtype=torch.bfloat16)),
    "narrow groups": ("cpu", Case(channels=4, columns=2, groups=9, channels_last=(True, False))),
    "groups in a line": ("cpu:x86-64", Case(channels=16, columns=32, groups=2, **LINE)),
    "padded plane": ("cpu", Case(1, 3, 8, (3, 32, 32), (1, 3, 3), *[(1, 1, 1)] * 3)),
    "cube": ("cpu", Case(dilations=(1, 1, 1), dtype=torch.float64, **CUBE)),
}


def methods(compiled):
    fusions = (x for phase in ("forward", "backward") for x in compiled.nodes(ops.Fusion, phase))
    return [node.winograd for fusion in fusions for node in fusion.body.all(ops.Windowed)]


@pytest.mark.parametrize(("target", "case"), CASES.values(), ids=CASES)
def test_it_is_near_the_exact_result_on_any_threads(target, case):
    if not can_run(target):
        pytest.skip(f"this processor cannot run code for {target}")
    assert set(methods(check_case(case, target))) == {4 if case.channels == 72 else 0}


@arm.needs_qemu
def test_on_arm():
    check_case(replace(WINOGRAD, size=(8, 8), dtype=torch.float16), "cpu:neoverse-n1")


def test_winograds_small_tiles_suit_a_small_image():
    case = Case(batch=16, channels=32, columns=32, size=(2, 2), channels_last=(True, True))
    assert methods(check_case(case)) == [2, 2, 2]


def test_dynamic_sizes_need_no_more_code():
    others = replace(WINOGRAD, batch=3, size=(3, 41)), replace(WINOGRAD, batch=5, size=(2, 3))
    assert check_case(WINOGRAD, dynamic=True, others=others).graphs == 1


@pytest.mark.parametrize("seed", range(2))
def test_a_drawn_case_with_a_drawn_schedule(seed):
    rng = random.Random(seed)
    edit = functools.partial(convolutions.scrambled, rng)
    check_case(convolutions.draw(rng), fence="before", edit=edit)


def test_winograds_method_spreads_no_infinity_and_makes_none():
    """The large element overflows in a transform, but in no sum of the definition."""
    case = replace(WINOGRAD, batch=3, has_bias=False)
    x, weight, _ = arguments = case.arguments()
    with torch.no_grad():
        x[0, 5, 6, 7], x[1, 70, 17, 3], x[2, 9, 9, 9] = torch.inf, torch.nan, 1.2e38
    compiled = Generated(case.__call__)
    got, expected = step(compiled, arguments), step(case.exactly, arguments)
    assert methods(compiled) == [4, 4, 4]
    assert (~got[0].isfinite()).sum() == 2 * 9 * len(weight)
    for mine, exact in zip(got, expected, strict=True):
        torch.testing.assert_close(mine, exact.float(), rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("tap", [0, 2])
def test_winograds_error_is_small_at_either_end_of_the_filter(tap):
    x, weight = 0.9 * torch.randn(2, 64, 34, 34).sign(), torch.zeros(64, 64, 3, 3)
    weight[..., tap, tap], weight[0, 0, 1, 1] = 0.7 * torch.eye(64), 0.01
    compiled = Generated(F.conv2d)
    exact = F.conv2d(x.double(), weight.double())
    assert 1e-6 < (compiled(x, weight) - exact).abs().max() / exact.abs().max() < 5e-6


def test_a_filter_of_integers_counts_exactly():
    """As a partial convolution does with its mask."""
    mask, ones = (
        (torch.rand(2, 1, 24, 24) < 0.1).float().repeat(1, 64, 1, 1),
        torch.ones(64, 64, 3, 3),
    )
    compiled = Generated(F.conv2d)
    assert torch.equal(compiled(mask, ones), F.conv2d(mask, ones)) and methods(compiled) == [4]


def test_the_option_winograd_turns_it_off():
    compiled = Generated(F.conv2d, winograd=False)
    compiled(torch.randn(2, 64, 24, 24), torch.randn(64, 64, 3, 3))
    assert methods(compiled) == [0]


def test_the_option_check_covers_both_methods():
    def layers(x, first, second):
        return F.conv_transpose2d(F.conv2d(x, first, padding=1).relu(), second, stride=2)

    x, first, _ = replace(WINOGRAD, size=(8, 12)).arguments()
    second = torch.randn(40, 5, 2, 3, requires_grad=True)
    schedules = [x.schedule for x in check(layers, x, first, second, check=True).report.products]
    assert sum("Winograd" in x for x in schedules) == sum("direct" in x for x in schedules) == 3
