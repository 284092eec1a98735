"""Products and convolutions whose weights are prepared ahead, and those that stream theirs."""

import contextlib
import copy
import platform
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import remelt
from remelt.codegen import choose_schedules
from remelt.runtime import load
from remelt.runtime.bundles import bundle
from remelt.runtime.launchers.cpu import CpuKernels

from support import arm, guards
from support.compiled import assert_close
from support.products import Generated

PORTABLE = ["cpu:x86-64", "cpu:x86-64-v3"] if platform.machine() == "x86_64" else []
TARGETS = ["cpu", *PORTABLE, pytest.param("cpu:neoverse-n1", marks=arm.needs_qemu)]


class Served:
    """A bundle that runs between guard bytes, on three threads."""

    def __init__(self, folder, model, *args, target="cpu", **settings):
        self.model, self.schedules, choose = model, [], choose_schedules.choose
        path = folder / "served.remelt"

        def choosing(*given):
            self.schedules.append((found := choose(*given)).nests[0])
            return found

        with mock.patch.object(choose_schedules, "choose", choosing):
            remelt.export(model, args, path, target=target, **settings)
        self.manifest = bundle.read(path).manifest
        self.signature = self.manifest["signature"]
        assert not self.manifest["fallbacks"]
        with contextlib.ExitStack() as stack:
            stack.enter_context((arm.emulated if arm.is_arm(target) else guards.guarded)("after"))
            stack.enter_context(mock.patch.object(CpuKernels, "begin", lambda _: 3))
            self.module = load(path)

    @property
    def packed(self):
        return [value["name"] for value in self.signature["inputs"] if "packing" in value]

    def check(self, x):
        wide = x.double() if x.is_floating_point() else x
        got, expected = self.module(x), copy.deepcopy(self.model).double()(wide).detach()
        assert_close(got, expected.to(got.dtype))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products_read_panels_where_they_lie(tmp_path, target, dtype):
    model = nn.Sequential(nn.Linear(70, 200), nn.GELU(), nn.Linear(200, 131)).to(dtype)
    shapes = ({0: torch.export.Dim("rows", min=2)},)
    served = Served(
        tmp_path, model, torch.randn(9, 70, dtype=dtype), target=target, dynamic_shapes=shapes
    )
    assert served.packed == ["0.weight", "2.weight"]
    assert [own.packing[1].placement for own in served.schedules] == ["direct"] * 2
    for rows in (2, 9, 150):
        served.check(torch.randn(rows, 70, dtype=dtype))


class Product(nn.Module):
    """A weight as `linear` or as GPT-2 stores it, perhaps cut into pieces as a projection is."""

    def __init__(self, inner, columns, pieces, is_turned):
        super().__init__()
        shape = (inner, pieces * columns) if is_turned else (pieces * columns, inner)
        self.weight = nn.Parameter(torch.randn(shape) / inner**0.5)
        self.bias, self.pieces, self.is_turned = (
            nn.Parameter(torch.randn(columns)),
            pieces,
            is_turned,
        )

    def forward(self, x):
        whole = self.weight if self.is_turned else self.weight.t()
        return sum(x @ piece for piece in whole.chunk(self.pieces, 1)) + self.bias


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled
def test_drawn_products(tmp_path, seed):
    rng = random.Random(seed)
    rows, inner = rng.choice([1, 3, 5, 16, 31, 100]), rng.choice([1, 7, 64, 301, 1300, 9000])
    columns, pieces = rng.choice([9, 48, 64, 96, 100, 257]), rng.choice([1, 1, 3])
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.float16])
    model = Product(inner, columns, pieces, rng.random() < 0.5).to(dtype)
    x = torch.randn(*rng.choice([(), (2,)]), rows, inner, dtype=dtype)
    Served(tmp_path, model, x, target=rng.choice(["cpu", "cpu", *PORTABLE])).check(x)


def test_a_weight_that_is_also_returned_or_streamed_stays_as_it_is(tmp_path):
    layer, x = nn.Linear(64, 96), torch.randn(16, 64)
    assert Served(tmp_path, layer, x).packed == ["weight"]
    assert not Served(tmp_path, layer, x[:1]).packed
    assert not Served(tmp_path, lambda x: (layer(x), layer.weight[1]), x).packed


def test_what_depends_only_on_weights_is_computed_once(tmp_path):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(64, 96))
    model, x = nn.Sequential(layer, nn.BatchNorm1d(96)).eval(), torch.randn(16, 64)
    served = Served(tmp_path, model, x)
    served.check(x)
    steps = served.manifest["plans"]["forward"]["steps"]
    assert sum(step["op"] == "launch" for step in steps) == 1
    assert sorted(map(bool, served.signature["derived"])) == [False, False, True]


CONVOLUTIONS = {
    "1x1": lambda: nn.Conv2d(40, 100, 1),
    "strided 1x1": lambda: nn.Conv2d(40, 64, 1, stride=2),
    "3x3": lambda: nn.Conv2d(40, 72, 3, padding=1),
    "strided": lambda: nn.Conv2d(40, 130, (3, 2), stride=2, padding=1),
    "grouped": lambda: nn.Conv2d(64, 128, 3, stride=2, groups=2),
    "depthwise": lambda: nn.Conv2d(40, 40, 5, padding=2, groups=40),
    "transposed": lambda: nn.ConvTranspose2d(40, 70, 3, stride=2),
    "padded apart": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(40, 50, 2, 2)),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, "cpu") for name in CONVOLUTIONS), *(("3x3", target) for target in PORTABLE)],
)
def test_convolutions_read_panels_where_they_lie(tmp_path, name, target):
    layer = CONVOLUTIONS[name]()
    x = torch.randn(2, 15, 13, 64 if name == "grouped" else 40).permute(0, 3, 1, 2)
    served = Served(tmp_path, layer, x, target=target)
    (schedule,) = (own for own in served.schedules if own.kind == "convolution")
    assert schedule.direct and schedule.in_place == name.endswith("1x1")
    assert name != "padded apart" or len(served.schedules) == 1
    served.check(x)


def test_a_transformed_filter_keeps_what_is_not_finite_and_what_is_exact(tmp_path):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, bias=False), torch.randn(1, 32, 24, 24)
    served = Served(tmp_path, layer, x)
    assert served.signature["derived"]
    x[0, 3, 5, 5] = torch.inf
    assert served.module(x).isfinite().equal(layer(x).isfinite())
    counts, x = torch.randint(-3, 4, layer.weight.shape).float(), (x > 0).float()
    served.module.weight.data.copy_(counts)
    assert served.module(x).equal(F.conv2d(x.double(), counts.double(), padding=1).float())


@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (3, 80), (2, 16), (40, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_atens_int4_weights_are_read_as_they_lie(rows, columns, dtype):
    def fn(x, packed, scales):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, 32, scales)

    nibbles = torch.randint(16, (columns, 352), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    args = (
        torch.randn(rows, 352, dtype=dtype),
        packed,
        torch.rand(11, columns, 2, dtype=dtype) - 0.5,
    )
    generated = Generated(fn)
    assert_close(generated(*args), fn(*args))
    assert not generated.report.fallbacks and generated.report.peak < 4 * nibbles.numel() + (
        1 << 19
    )
    assert generated.blocked[0].packing[1].placement == ("inline" if rows <= 4 else "panels")


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled
def test_a_few_queries_read_only_the_filled_part_of_a_cache(target, dtype, queries):
    def fn(q, k, v, filled):
        mask = torch.arange(k.shape[2]) <= filled + torch.arange(queries)[:, None]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, k, v = (torch.randn(1, *shape, 40, dtype=dtype) for shape in [(4, queries), *[(2, 701)] * 2])
    generated = Generated(fn, target)
    for filled in (0, 333, 700):
        args = q, k.clone(), v.clone(), torch.tensor(filled)
        expected = fn(*(x.double() for x in args[:3]), args[3]).to(dtype)
        for cache in args[1:3]:
            cache[:, :, filled + 64 :] = torch.nan
        assert_close(generated(*args), expected)
    (fusion,) = (
        x for x in generated.modules[0].fused["forward"].nodes if "attention" in str(x.attrs)
    )
    assert [own["placement"] for own in fusion.schedule["nests"][0]["packing"][1:]] == [
        "direct"
    ] * 2
