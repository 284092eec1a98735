"""Each schedule, end to end, at sizes that reach its tails, splits and variants."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from remelt.dialects import ops
from remelt.pipelines.registry import PIPELINES
from remelt.transforms.plan_memory import PlanMemory

from support import lanewise
from support.compiled import Compiled, agree, check, leaf

BOTH = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("shape", [(), (3,), (2049,), (7, 33), (40, 256), (2, 9001)], ids=str)
@pytest.mark.sampled
def test_pointwise_with_a_broadcast(target, shape):
    compiled = check(lambda x, b: F.gelu(x + b), leaf(*shape), leaf(*shape[-1:]), target=target)
    assert compiled.schedules() == ["pointwise"]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(target, dtype):
    def fn(x, w):
        return F.rms_norm(x.tanh(), (72,), w).softmax(-1), x.sum(0)

    check(fn, leaf(37, 72, dtype=dtype), leaf(72, dtype=dtype), target=target)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_and_bools(target, dtype):
    def fn(a, b):
        c = (a * 3 + b) // (b | 1)
        return c, c.amax(1), c.sum(0), (a > b).any(1), (a != 7).all(0), c.argmin(1)

    check(fn, *(torch.randint(100, (45, 136), dtype=dtype) for _ in "ab"), target=target)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 1:], lambda x: x[::2, ::3], lambda x: x[:1].expand(9, -1), lambda x: x.T[2:]],
    ids=["offset", "steps", "expanded", "transposed"],
)
def test_any_strides(target, view):
    x = view(torch.randn(20, 65)).requires_grad_()
    compiled = check(lambda x: (x * 2, x.softmax(-1)), x, target=target)
    assert all(saved.op != "clone" for saved in compiled.report.saved)


@BOTH
@pytest.mark.parametrize("shape", [(100, 72), (33, 131), (3, 64, 128)], ids=str)
def test_transpose(target, shape, dynamic):
    a, b = leaf(*shape), leaf(*shape[:-2], shape[-1], shape[-2])
    compiled = check(lambda a, b: (a + b.mT).sin(), a, b, target=target, dynamic=dynamic)
    assert compiled.schedules() == ["transpose"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64], ids=str)
def test_transpose_of_each_size_of_element(target, dtype):
    x = torch.randint(2, (72, 80)).to(dtype)
    assert check(lambda x: x.T.contiguous(), x, target=target).schedules() == ["transpose"]


@pytest.mark.sampled
@BOTH
@pytest.mark.parametrize(
    ("shape", "axes", "launches"),
    [
        ((19, 300), (1,), 1),
        ((300, 3), (1,), 1),
        ((5, 300), (0,), 1),
        ((700, 36), (0,), 2),
        ((3, 90, 20), (1,), 2),
        ((6, 10, 50), (0, 2), 1),
        ((6, 5, 7, 20), (0, 2), 1),
        ((300, 500), (0, 1), 2),
        ((2, 70001), (1,), 2),
    ],
    ids=str,
)
def test_sibling_reductions(target, shape, axes, launches, dynamic):
    def fn(x):
        return x.sum(axes), x.amax(axes), *torch.var_mean(x + 100, axes)

    compiled = check(fn, torch.randn(shape), target=target, dynamic=dynamic)
    assert launches <= len(compiled.report.kernels) <= 2 * launches - 1 + (launches > 1)


@BOTH
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 7, 250), -1), ((130, 3), -1), ((3, 20, 64), 1), ((130, 9004), -1)],
    ids=str,
)
@pytest.mark.sampled
def test_softmax_is_one_kernel_each_way(target, shape, axis, dynamic):
    compiled = check(lambda x: x.softmax(axis), leaf(*shape), target=target, dynamic=dynamic)
    assert compiled.schedules() == compiled.schedules("backward") == ["persistent"]


def test_online_softmax_with_infinities(target):
    x = torch.randn(9, 20000)
    x[0, :15000] = x[1] = float("-inf")
    x[2, 77], x[3, 19999] = float("inf"), float("nan")
    check(lambda x: (x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)), x, target=target)


@pytest.mark.sampled
@BOTH
@pytest.mark.parametrize("shape", [(70, 768), (3, 41, 50), (36, 20000)], ids=str)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norms_backward_sums_rows_and_columns_in_one_sweep(target, norm, shape, dynamic):
    module = norm(shape[-1])
    nn.init.normal_(module.weight)
    compiled = check(module, leaf(*shape), target=target, dynamic=dynamic)
    assert compiled.schedules() == ["persistent"]
    assert compiled.schedules("backward") == ["inner-outer", "reduction"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("is_training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda n: nn.GroupNorm(4, n)], ids=["bn", "gn"])
@pytest.mark.sampled
def test_image_norms(target, norm, is_training, layout):
    module = nn.Sequential(norm(24), nn.SiLU()).train(is_training)
    nn.init.normal_(module[0].weight)
    x = (torch.randn(5, 24, 13, 12) + 3).to(memory_format=layout).requires_grad_()
    check(module, x, target=target)


def test_variance_is_stable_and_sums_are_cascaded(target):
    x = torch.rand(2, 400_000) + 1000
    total, variance, columns = Compiled(
        lambda x: (x.sum(1), x.var(1), x.view(-1, 8).var(0)), target
    )(x)
    exact = x.double()
    torch.testing.assert_close(total.double(), exact.sum(1), rtol=3e-7, atol=0)
    torch.testing.assert_close(variance.double(), exact.var(1), rtol=1e-4, atol=0)
    torch.testing.assert_close(columns.double(), exact.view(-1, 8).var(0), rtol=1e-4, atol=0)


def test_a_producer_under_a_loop_that_its_consumer_does_not_index(target):
    def fn(x, row, column):
        scale, shift = row.exp().sin(), column.cos().exp()
        y = x * scale[:, None] + shift
        return scale, shift, y.sum(1) + scale, y

    check(fn, leaf(30, 50), leaf(30), leaf(50), target=target)


def test_axes_stay_matched_through_reshapes(target):
    def fn(x):
        y = x.view(6, 4, 40).softmax(-1).reshape(3, 8, 2, 20)
        return y * x.view(y.shape), x.view(24, 40).sum(1).view(3, 8) + 1

    assert check(fn, torch.randn(960), target=target).schedules() == ["persistent"]


def test_an_optimizer_step_is_one_launch_and_in_place(target):
    def step(parameters, gradients, means):
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_add_(parameters, means, alpha=-0.5)

    shapes = [(30, 7), (5,), (64, 64), (1,), (3, 3, 3)]
    compiled = check(step, *([torch.randn(s) for s in shapes] for _ in range(3)), target=target)
    assert len(compiled.report.kernels) == 1


def test_later_sizes_reuse_the_dynamic_kernels(target):
    def fn(x, w):
        return F.layer_norm(x.softmax(1), x.shape[-1:], w).mean(0)

    compiled = Compiled(fn, target, dynamic=True)
    for shape in [(40, 6, 64), (3, 2, 5), (67, 9, 68), (2, 3, 3000), (300, 40, 2)]:
        agree(
            compiled, fn, (leaf(*shape, dtype=torch.float64), leaf(shape[-1], dtype=torch.float64))
        )
    assert compiled.graphs == 1


def test_operands_need_no_alignment(target):
    def fn(x):
        return x.exp(), x.softmax(-1)

    compiled = Compiled(fn, target)
    for offset in (0, 1, 2):
        agree(compiled, fn, (torch.randn(515)[offset : offset + 512].view(8, 64),))
    assert compiled.graphs == 1


@pytest.mark.parametrize("index_width", [32, 64])
def test_either_index_width(target, index_width):
    def fn(x, index):
        return x[index].log_softmax(-1).T.contiguous(), x.sum(0)

    check(fn, leaf(50, 40), torch.randint(50, (33,)), target=target, index_width=index_width)


def test_32_bit_indices_are_refused_for_a_large_tensor():
    large = torch.empty(2**31 + 8, dtype=torch.int8)  # untouched, so it takes no memory
    with pytest.raises(Exception, match="index width 32 is too narrow"):
        Compiled(lambda x: x[:: 2**28] + 1, index_width=32)(large)


def test_indices_widen_when_a_dynamic_size_outgrows_32_bits(target):
    compiled = Compiled(lambda x: x[:, -3:] + 1, target, dynamic=True)
    compiled(torch.zeros(4, 10, dtype=torch.int8))
    large = torch.empty(5, 2**29 + 2, dtype=torch.int8)
    large[:, -3:] = torch.arange(15).view(5, 3)
    assert compiled(large).flatten().tolist() == list(range(1, 16))


def test_empty_axes(target):
    def fn(x, y):
        return x.sum(0) + y, x.prod(0), x.mean(0), (x > 0).all(0), x.exp(), x.sum(1)

    check(fn, leaf(0, 5), leaf(5), target=target)
    nothing = Compiled(lambda x: x.exp().sum(1), target)
    assert nothing(torch.empty(0, 5)).shape == (0,) and not nothing.report.kernels
    with pytest.raises(RuntimeError, match="zero-size dimension"):
        Compiled(lambda x: x.amax(0), target)(torch.empty(0, 5))


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(cpu):
    lanewise.require(cpu)

    def fn(x, y, w, index):
        return F.layer_norm((x + y.T)[index], (37,), w).softmax(-1).bfloat16()

    check(fn, leaf(50, 37), leaf(37, 50), leaf(37), torch.randint(50, (45,)), target=f"cpu:{cpu}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_results_that_bypass_the_caches_need_no_alignment(dtype):
    def fn(out, x):
        out.copy_(x * 2)

    count = (13 << 20) // dtype.itemsize
    compiled, x = Compiled(fn), torch.randint(50, (count,), dtype=dtype)
    for offset in (0, 1):
        memory = torch.zeros(count + 1, dtype=dtype)
        compiled(memory[offset:][:count], x)
        assert torch.equal(memory[offset:][:count], x * 2) and memory[offset - 1] == 0


def test_a_librarys_product_in_blocks_of_columns(monkeypatch):
    """No pass asks for that, but a stored program may."""
    plan_memory = PlanMemory.transform

    def in_blocks(self, graph):
        graph = plan_memory(self, graph)
        for call in graph.all(ops.Call):
            call.columns = 1024
        return graph

    passes = [x.replace("products", "products{library}") for x in PIPELINES["melt-optimize"]]
    monkeypatch.setitem(PIPELINES, "melt-optimize", passes)
    monkeypatch.setattr(PlanMemory, "transform", in_blocks)
    args = torch.randn(128, 8), torch.randn(8, 17000)
    compiled = check(lambda a, b: (a @ b).sin(), *args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    assert [event.name for event in profile.events()].count("aten::mm") == 17


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
def test_either_layout_of_a_convolutions_backward(cpu):
    lanewise.require(cpu)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 5, 3, 2, 1, bias=False))
    check(module, leaf(2, 3, 12, 13), target=f"cpu:{cpu}")


def test_results_do_not_depend_on_the_number_of_threads():
    compiled = Compiled(lambda x: (x.sum(), x.sum(0), x.var(1)))
    x, before, results = torch.randn(700, 900), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compiled(x))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_a_sum_over_many_short_rows_does_not_drift():
    x = torch.full((400_003, 4), 0.3)[:, :3]
    got = Compiled(lambda x: (x.sum(), x.mean(0)))(x)
    torch.testing.assert_close(got, (x.double().sum().float(), x[0]), rtol=1e-5, atol=0)
