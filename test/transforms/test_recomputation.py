"""What the partitioner saves and recomputes."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

from remelt.dialects import dtypes, ops
from remelt.dialects.builder import Builder
from remelt.dialects.graph import Graph, Tagged, Value
from remelt.transforms.partition.cut import Problem
from remelt.transforms.partition.cut_costs import CutCosts
from remelt.transforms.partition.phases import Phases

from support import lanewise
from support.compiled import Compiled, check, leaf
from support.stacks import Stack

aten = torch.ops.aten
INDEX = torch.arange(63, -1, -1)

# Each gives a 64x64 tensor, or one that broadcasts to that, from the 64x64 argument x.
RECOMPUTABLE = {
    "div": lambda x: x / (x + 9),
    "sign": torch.sign,
    "minimum": lambda x: torch.minimum(x, x.T),
    "maximum": lambda x: torch.maximum(x, x.T),
    "bitwise": lambda x: (x.long() & 5) | 2,
    "logical": lambda x: torch.logical_or(torch.logical_and(x > 0, x < 1), x < -1),
    "isinf_isnan": lambda x: x.isinf() ^ ~x.isnan(),
    "triu": torch.triu,
    "convert_element_type": lambda x: torch.ops.prims.convert_element_type(x, torch.float16),
    "to_copy": lambda x: aten._to_copy(x, dtype=torch.bfloat16),
    "to_type_as": lambda x: x.to(torch.float64).type_as(x) * 2,
    "clone": lambda x: (x * 2).clone(),
    "lift_fresh_copy": lambda x: x + torch.tensor([1.0, 2.0] * 32),
    "select_expand": lambda x: (x * 2)[3].expand(64, 64) + x,
    "permute_views": lambda x: aten._unsafe_view((x * 2).permute(1, 0).reshape(-1), (64, 64)),
    "slice": lambda x: (x * 2)[:, 5:6],
    "as_strided": lambda x: (x * 2).as_strided((64, 64), (1, 64)),
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x[0] * 2, x)[0],
    "full": lambda x: torch.full((64, 64), 2.0) * torch.full_like(x, 3) + x,
    "ones_zeros": lambda x: torch.ones(64, 64) + torch.zeros(64, 64) + x.new_zeros(64, 64) + x,
    "scalar_tensor": lambda x: torch.scalar_tensor(2.0) * x,
    "arange": lambda x: torch.arange(4096).view(64, 64) * x,
    "integer_sum": lambda x: (x > 0).sum(1),
    "any": lambda x: (x > 2).any(1),
    "sum": lambda x: (x * 2).sum(1),
    "mean": lambda x: (x * 2).mean(0),
    "var": lambda x: (x * 2).var(1),
    "std": lambda x: (x * 2).std(),
    "var_mean": lambda x: sum(torch.var_mean(x * 2, 0)),
    "broadcast_in_dim": lambda x: torch.ops.prims.broadcast_in_dim(x[0] * 2, (64, 64), (0,)) + x,
    "argmax": lambda x: x.argmax(1),
    "one_of_two_results": lambda x: x.max(1).values,
    "index": lambda x: x[INDEX],
}


def saved(report):
    return sum(each.bytes for each in report.saved)


@pytest.mark.parametrize("name", RECOMPUTABLE)
def test_recomputable(name):
    def fn(x, weight):
        return checkpoint.checkpoint(lambda: RECOMPUTABLE[name](x) * weight, use_reentrant=False)

    assert not check(fn, torch.randn(64, 64), leaf(64, 64)).report.saved


@pytest.mark.parametrize(
    "reduce", [torch.sum, torch.var, torch.std, lambda *a: torch.var_mean(*a)[0]]
)
def test_only_the_result_of_a_float_reduction_is_saved(reduce):
    compiled = check(lambda x, w: reduce(x * 2, 1).exp() * w, torch.rand(64, 64) / 9, leaf(64, 64))
    assert [each.bytes for each in compiled.report.saved] == [256]


class Echo(torch.autograd.Function):
    """The gradient of `like` is the backward's own copy of `x`."""

    @staticmethod
    def forward(ctx, x, like):
        ctx.save_for_backward(x)
        return x + like

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0] * grad


@pytest.mark.parametrize(
    ("shape", "axes", "reduce"),
    [
        ((24, 777), (1,), torch.sum),
        ((3, 40, 6, 50), (1, 3), torch.mean),
        ((600, 40), (0,), torch.var),
        ((2, 70_000), (1,), torch.std),
    ],
    ids=["rows", "two_axes", "columns", "split"],
)
def test_a_recomputed_sum_has_the_forwards_bits(target, shape, axes, reduce):
    """The forward's kernel also does heavy work in another shape, which would change its loops."""

    def fn(x, like):
        def region(x, like):
            return Echo.apply(reduce(x, axes, keepdim=True), like)

        other = x.unflatten(-1, (7 if x.shape[-1] == 777 else 10, -1))
        heavy = (other.sin() * other[..., :1]).tanh()
        return checkpoint.checkpoint(region, x, like, use_reentrant=False), heavy

    x = torch.randn(shape) * 100
    like = torch.zeros(x.sum(axes, keepdim=True).shape, requires_grad=True)
    compiled = Compiled(fn, target)
    first, _ = compiled(x, like)
    (again,) = torch.autograd.grad(first.sum(), like)
    assert not compiled.report.saved and not compiled.report.fallbacks
    assert torch.equal(again, first)
    torch.testing.assert_close(first, reduce(x, axes, keepdim=True), rtol=1e-4, atol=1e-2)


def test_an_unknown_operator_runs_once():
    calls = []

    @torch.library.custom_op("remelt_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    counted.register_fake(torch.empty_like)
    compiled = Compiled(lambda x, w: counted(x) * w, memory_budget=0)
    compiled(torch.randn(99), leaf(99)).sum().backward()
    assert len(calls) == 1
    (result,) = compiled.report.saved
    assert result.reason.endswith("its call has effects")


def test_views_of_one_tensor_are_saved_once():
    def fn(x, w):
        a, b = (x @ w).chunk(2, 1)
        return a.sin() * b.T.cos().T * a

    assert saved(check(fn, leaf(32, 32), leaf(32, 64)).report) == 32 * 64 * 4


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("shape", [(64, 256), (37, 200), (53, 101), (4099,), (9, 8, 72)], ids=str)
@pytest.mark.sampled
def test_a_mask_is_saved_as_bits(target, shape, dynamic):
    def fn(x, y, bias):
        return (x + y + bias).relu() * 2

    args = leaf(*shape), leaf(*shape), leaf(shape[-1])
    (mask,) = check(fn, *args, target=target, dynamic=dynamic).report.saved
    assert mask.bytes == -(-args[0].numel() // 8) and mask.reason.endswith("as bits")


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3"])
@pytest.mark.parametrize("shape", [(64, 72), (53, 101)], ids=str)
def test_bits_in_narrower_vectors(cpu, shape):
    lanewise.require(cpu)
    args = leaf(*shape), leaf(*shape), leaf(shape[-1])
    compiled = check(lambda x, y, b: (x + y + b).relu() * 2, *args, target=f"cpu:{cpu}")
    assert saved(compiled.report) == -(-args[0].numel() // 8)


def test_bits_are_packed_by_the_kernel_that_computes_them(target):
    def fn(x, y):
        return (F.layer_norm(x, (72,)) + y.T).relu() * 2

    x = torch.randn(4, 24, 8, 8).to(memory_format=torch.channels_last).requires_grad_()
    assert len(check(fn, leaf(80, 72), leaf(72, 80), target=target).schedules()) == 1
    assert len(check(lambda x, y: (x + y).relu() * 2, x, x * 1, target=target).schedules()) == 1


def test_a_gpu_redraws_dropout_to_save_memory():
    compiled = Compiled(lambda x: F.dropout(x, 0.5), "emulate:sm_90", memory_budget=0)
    x = leaf(100, 100)
    y = compiled(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2.0)
    assert saved(compiled.report) == 5 * 8  # the state of `melt.philox`


def test_nothing_is_recomputed_from_an_overwritten_argument(target):
    def fn(x, scale):
        y = x * scale.exp()
        scale.add_(1)
        return y

    check(fn, leaf(50, 50), torch.randn(50, 50), target=target, memory_budget=0)


@pytest.mark.parametrize("budget", [None, 0])
def test_a_recomputed_value_has_the_forwards_bits(target, budget):
    class Peak(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh().amax((2, 3))

    check(Peak(6), leaf(5, 6, 17, 9), target=target, memory_budget=budget)


def test_retain_graph(target):
    compiled, x = Compiled(lambda x: (x @ x).tanh().softmax(-1), target), leaf(200, 200)
    compiled(x).square().sum().backward()
    loss = compiled(x).square().sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(first, x.grad)


def products(report):
    return len(report.products)


def test_a_checkpoint_saves_only_its_boundaries():
    wrap = partial(checkpoint.checkpoint, use_reentrant=False)
    plain, marked = (check(Stack(4, wrap=w), leaf(512, 32)).report for w in (None, wrap))
    assert max(each.bytes for each in marked.saved) == 512 * 32 * 4
    assert saved(marked) < saved(plain) / 3 and marked.peak < plain.peak
    assert products(plain) < products(marked) <= products(plain) + 5


def test_a_selective_policy_keeps_what_it_names():
    def policy(context, op, *args, **kwargs):
        kind = checkpoint.CheckpointPolicy
        return kind.MUST_SAVE if op is aten.gelu.default else kind.PREFER_RECOMPUTE

    contexts = partial(checkpoint.create_selective_checkpoint_contexts, policy)
    wrap = partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
    report = check(Stack(2, wrap=wrap), leaf(512, 32)).report
    wide = [(each.op, each.reason) for each in report.saved if each.bytes == 512 * 128 * 4]
    assert wide == [("gelu", "a checkpoint keeps it")] * 2


def test_dropout_in_a_checkpoint_is_drawn_once(target):
    def fn(x):
        return (
            checkpoint.checkpoint(lambda x: F.dropout(x, 0.5).exp(), x, use_reentrant=False) * 1.5
        )

    x = leaf(70, 70)
    y = Compiled(fn, target)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 1.5) * 2 * y)


def random_joint_graph(rng):
    x, tangent = (Value((64, 64), dtypes.F32) for _ in range(2))
    graph = Graph("joint", [x, tangent], attrs={"forward_inputs": 1, "forward_outputs": 1})
    b, values = Builder(graph), [x]
    operand = (Tagged("operand", 0),)
    steps = [
        lambda a, c: b.elementwise("mul", a, c),
        lambda a, c: b.elementwise("pow", a, c),
        lambda a, c: b.elementwise("tanh", a),
        lambda a, c: b.cast(b.elementwise("gt", a, c), dtypes.F32),
        lambda a, c: b.cast(b.cast(a, dtypes.BF16), dtypes.F32),
        lambda a, c: b.add(ops.Call([a], [a.like()], target="my.op.default", args=operand))[0],
    ]
    for _ in range(6):
        values.append(rng.choice(steps)(values[-1], rng.choice(values)))
    for value in rng.sample(values, 3):
        tangent = b.elementwise("mul", tangent, value)
    graph.outputs = [values[-1], tangent]
    return graph


@pytest.mark.parametrize("memory_weight", [0, 4])
@pytest.mark.parametrize("seed", range(12))
def test_the_cut_is_as_cheap_as_any(seed, memory_weight):
    problem = Problem(CutCosts(Phases(random_joint_graph(random.Random(seed)))))
    free = [node for node in problem.nodes if problem.recomputing[node] is not None]
    subsets = itertools.chain(*(itertools.combinations(free, n) for n in range(len(free) + 1)))
    costs = [
        cut.time + memory_weight * cut.memory
        for cut in (problem.solve(memory_weight), *(problem.cut(set(nodes)) for nodes in subsets))
    ]
    assert costs[0] == pytest.approx(min(costs[1:]), abs=10)
