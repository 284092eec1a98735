"""Layers and operators, converted and then compared with eager by the reference interpreter."""

import pytest
import torch
import torch.nn.functional as F

from remelt.dialects import dtypes, table

from support.conversion import GPU, check, fallbacks, run

INF, NAN = float("inf"), float("nan")
static_and_dynamic = pytest.mark.parametrize("dynamic", [False, True])
close = {"rtol": 1e-4, "atol": 1e-5}


def image(channels_last=False, shape=(3, 4, 7, 6)):
    x = torch.randn(shape)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def each(cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases)


@static_and_dynamic
@pytest.mark.parametrize("channels_last", [False, True])
@each(
    {
        "layer": lambda x, w, b: F.layer_norm(x.movedim(1, -1), (4,), w, b),
        "layer, bare": lambda x, w, b: F.layer_norm(x, x.shape[2:]),
        "rms": lambda x, w, b: F.rms_norm(x.movedim(1, -1), (4,), w),
        "group": lambda x, w, b: F.group_norm(x, 2, w, b),
        "group, bare": lambda x, w, b: F.group_norm(x, 4),
        "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        "batch, no statistics": lambda x, w, b: F.batch_norm(x, None, None, w, None, True),
    }
)
@pytest.mark.sampled
def test_norm(fn, channels_last, dynamic):
    args = image(channels_last), torch.randn(4), torch.randn(4)
    check(fn, *args, grad=True, dynamic=dynamic, **close)


@static_and_dynamic
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_running_statistics(training, channels_last, dynamic):
    def fn(x, w, b, mean, var):
        return F.batch_norm(x, mean, var, w, b, training, 0.3)

    args = image(channels_last), *torch.randn(3, 4).unbind(), torch.rand(4) + 0.5
    check(fn, *args, grad=[True] * 3 + [False] * 2, dynamic=dynamic, **close)


@pytest.mark.parametrize("shape", [(), (0,), (5,)], ids=["0-d", "empty", "repeated"])
@each(
    {
        "index_select": lambda x, i: x.index_select(1, i),
        "index": lambda x, i: x[:, i[None] - 3],
        "two indices": lambda x, i: x[i[None], i[None]],
        "gather": lambda x, i: x[0].gather(0, i),
        "take": lambda x, i: x.t().take(i - 2),
        "put": lambda x, i: x.t().put(i - 2, i * 0.5 * x[0, 0], accumulate=True),
        "embedding": lambda x, i: F.embedding(i, x, padding_idx=1),
        "embedding by frequency": lambda x, i: F.embedding(i, x, scale_grad_by_freq=True),
        "index_add": lambda x, i: x.index_add(0, i, x.index_select(0, i).sin(), alpha=2),
        "index_fill": lambda x, i: x.index_fill(1, i - 3, 2.5),
        "index_put": lambda x, i: x.index_put((i,), x[0].cos(), accumulate=True),
        "scatter_add": lambda x, i: x[0].scatter_add(0, i, x[1].gather(0, i)),
    }
)
def test_indexing(fn, shape):
    check(fn, torch.randn(4, 3), torch.randint(3, shape), grad=True)


@static_and_dynamic
def test_writes_at_distinct_indices(dynamic):
    def fn(x, rows, i):
        return (
            x.index_copy(0, i, rows),
            x.index_put((i - 5,), rows),
            x.scatter(0, i[:, None], rows[:, :1]),
        )

    check(
        fn,
        torch.randn(5, 4),
        torch.randn(3, 4),
        torch.tensor([4, 0, 2]),
        grad=True,
        dynamic=dynamic,
    )


@each(
    {
        "embedding": lambda x, i: F.embedding(i - 5, x),
        "index": lambda x, i: x[i],
        "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
        "cross-entropy": lambda x, i: F.cross_entropy(x[:1], i),
    }
)
def test_bad_index_raises(fn):
    with pytest.raises(IndexError):
        run(fn, [torch.randn(4, 3), torch.tensor([4])])


@static_and_dynamic
@pytest.mark.parametrize("shape", [(6, 5), (2, 5, 3), (5,)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "ignore_index": 1},
        {"reduction": "sum", "weight": True},
        {"label_smoothing": 0.2, "ignore_index": 2},
        {"label_smoothing": 0.1, "weight": True, "ignore_index": 0},
        {"probabilities": True, "label_smoothing": 0.1, "weight": True},
    ],
    ids=str,
)
@pytest.mark.sampled
def test_cross_entropy(options, shape, dynamic):
    options = dict(options)
    is_weighted, is_soft = options.pop("weight", False), options.pop("probabilities", False)
    target = (
        torch.rand(shape)
        if is_soft
        else torch.randint(5, (shape[:1] + shape[2:])[: len(shape) - 1])
    )

    def fn(x, target, weight):
        return F.cross_entropy(x, target, weight if is_weighted else None, **options)

    args = torch.randn(shape), target, torch.rand(5)
    graph = check(fn, *args, grad=[True, False, False], dynamic=dynamic, **close)
    assert "scatter" not in {node.op for node in graph.nodes}


def test_cross_entropy_reduces_the_logits_once():
    logits = torch.randn(6, 11)
    graph = check(F.cross_entropy, logits, torch.randint(11, (6,)), grad=True)
    wide = [n for n in graph.nodes if n.op == "reduce" and n.inputs[0].shape == logits.shape]
    assert [node.attrs["kind"] for node in wide] == ["softmax"]


@static_and_dynamic
@each(
    {
        "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        "max, dilated": lambda x: F.max_pool2d(x, (2, 3), 1, 1, (3, 2), ceil_mode=True),
        "max of ties": lambda x: F.max_pool2d(x.relu() * 0, 2, 1, 1, return_indices=True),
        "max, 1-d": lambda x: F.max_pool1d(x[0], 2),
        "max, 3-d": lambda x: F.max_pool3d(x, 2, ceil_mode=True),
        "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "average, with a divisor": lambda x: F.avg_pool2d(x, 2, 3, divisor_override=3),
        "average, large": lambda x: F.avg_pool2d(x.repeat(1, 1, 3, 3), 9, 4, 2),
        "global": lambda x: F.adaptive_avg_pool2d(x, 1),
        "nearest": lambda x: F.interpolate(x, scale_factor=2),
        "constant pad": lambda x: F.pad(x, (2, -1, 0, 3), value=1.5),
        "reflection": lambda x: F.pad(x, (3, 0, 1, 2), mode="reflect"),
        "replication": lambda x: F.pad(x, (1, 2, -1, 2), mode="replicate"),
        "circular": lambda x: F.pad(x, (1, 2, 1, 0), mode="circular"),
        "cat": lambda x: torch.cat([x, x[:, :0], x.double()[:, 1:], x.new_empty(0)], 1),
        "stack": lambda x: torch.stack([x, x.flip(2).roll(2, 3)], -2),
        "repeat": lambda x: x.repeat(2, 1, 1, 1, 3),
        "unfold": lambda x: F.unfold(x, (3, 2), (1, 2), (2, 1), (2, 1)),
        "scan": lambda x: x.cumsum(2),
    }
)
def test_windows_and_movement(fn, dynamic):
    check(fn, image(), grad=True, dynamic=dynamic, **close)


@pytest.mark.parametrize("length", [33, 700, 2500])
@static_and_dynamic
def test_long_scan(length, dynamic):
    args = torch.randint(9, (3, length)), torch.rand(length, 2), torch.randint(4, (length,)) * 2 + 1
    check(lambda x, y, z: (x.cumsum(1), y.cumsum(0), z.cumprod(0)), *args, dynamic=dynamic)


@each(
    {
        "pool": lambda x: F.max_pool2d(x, 3, 2, 1) + 1,
        "slices": lambda x: torch.cat([x[:, :, -3:], x[:, :, 1::2].flip(2)], 2).cumsum(2),
        "flatten": lambda x: x.transpose(1, 2).reshape(-1).repeat_interleave(3).var(),
    }
)
def test_dynamic_graph_is_right_at_other_sizes(fn):
    check(fn, image(shape=(2, 5, 11, 8)), grad=True, dynamic=True, traced_on=[image()], **close)


@pytest.mark.parametrize(
    "fn", [lambda x: F.dropout(x, 0.25), lambda x: torch.native_dropout(x, 0.25, True)[0]]
)
def test_dropout_shares_its_mask_with_the_backward(fn):
    def step(x):
        x = x.detach().requires_grad_()
        first, second = fn(x), fn(x)
        return first.detach(), second.detach(), *torch.autograd.grad(first.sum(), x)

    (first, second, grad), graph = run(step, [torch.ones(4000)], target=GPU)
    assert 0.72 < (first != 0).float().mean() < 0.78
    torch.testing.assert_close(first, (first != 0) / 0.75)
    assert torch.equal(grad, first)
    assert not torch.equal(first, second)
    assert [node.target for node in graph.nodes if node.op == "call"] == [table.RESERVE] * 2


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_over_no_elements_are_fills():
    def fn(x):
        folds = x.sum(0), x.prod(0), x.mean(0), x.any(0), x.all(), x.logsumexp(0), x.norm(dim=0)
        return *folds, x.var(0), *torch.var_mean(x), x.softmax(0), x.amax(1), x.argmax(1)

    graph = check(fn, torch.randn(0, 5))
    assert "reduce" not in {node.op for node in graph.nodes}


def test_extremes_pick_the_first_nan_or_tie():
    x = torch.tensor([[1, NAN, 3, NAN], [2, 2, -INF, -INF], [INF, 0, INF, 0]])
    check(lambda x: (x.argmax(1), x.argmin(), *x.max(1), *x.min(0)), x)


def test_numbers_take_the_type_of_their_tensors():
    def fn(x):
        return (x * 0.1 + 1e-9) ** 3 / 7, x.lerp(x.sin(), 0.3), F.gelu(x) / x.shape[0], x.var()

    graph = check(fn, torch.randn(9), dynamic=True)
    assert dtypes.F64 not in {value.dtype for node in graph.nodes for value in node.outputs}
    check(fn, torch.randn(9).double(), rtol=1e-14, atol=1e-15)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.bfloat16])
def test_promotion_with_numbers_and_0d_tensors(dtype):
    def fn(x, scale, count):
        compared = x < 300, x > -1, x == 2.0, x >= 1.7, x <= scale, x != count
        return *compared, x * scale, x + count, x * 0.5, 2**x, x.clamp(count // 100), x // 3

    check(fn, torch.arange(0, 60, 2).to(dtype), torch.tensor(2.5).double(), torch.tensor(300))


def test_number_known_only_at_run_time():
    def fn(x, rate):
        rate = rate.item()
        return x.add(x.sin(), alpha=-rate), x.addcdiv(x, x.exp(), value=rate**0.5), x * (1 - rate)

    traced_on = [torch.randn(5), torch.tensor(0.5).double()]
    check(
        fn,
        torch.randn(5),
        torch.tensor(0.3).double(),
        traced_on=traced_on,
        dynamic=True,
    )


@each(
    {
        "add": lambda xs, ys: torch._foreach_add_(xs, ys, alpha=0.5),
        "scalars": lambda xs, ys: torch._foreach_mul(xs, [2, 0.5]),
        "tensor": lambda xs, ys: torch._foreach_div_(xs, ys[0].sum()),
        "addcdiv": lambda xs, ys: torch._foreach_addcdiv_(xs, ys, ys, [0.1, -3]),
        "addcmul": lambda xs, ys: torch._foreach_addcmul(xs, ys, ys, value=2),
        "lerp": lambda xs, ys: torch._foreach_lerp_(xs, ys, 0.9),
        "unary": lambda xs, ys: torch._foreach_sqrt_(torch._foreach_abs(xs)),
        "pow": lambda xs, ys: torch._foreach_pow(0.9, xs),
        "clamp": lambda xs, ys: torch._foreach_maximum_(xs, ys),
        "norm": lambda xs, ys: torch._foreach_norm(xs, 1),
        "max": lambda xs, ys: torch._foreach_max(xs),
        "copy": lambda xs, ys: torch._foreach_copy_(xs, [y.double() for y in ys]),
        "zero": lambda xs, ys: torch._foreach_zero_(xs),
        "wider": lambda xs, ys: torch._foreach_sub_(xs, [y.double() for y in ys]),
    }
)
def test_foreach(fn):
    args = [torch.randn(shape) for shape in [(3, 4), (5,)] * 2]
    check(lambda *args: fn(list(args[:2]), list(args[2:])) or (), *args)


def test_size_expression_that_equals_one_broadcasts():
    def fn(x, y):
        return x[::3] + y, y * x[2:]

    check(fn, torch.randn(3), torch.randn(5), dynamic=True, grad=True)


@each(
    {
        "select": lambda x, i: x.select(1, i.item()) * 2,
        "write": lambda x, i: x.select(1, i.item()).add_(1),
        "nested write": lambda x, i: x[1:].select(1, i.item())[1].zero_(),
    }
)
def test_position_that_data_gives_is_checked(fn):
    x, calls = torch.randn(4, 6), ["aten._local_scalar_dense.default"]
    for position in (4, -2):
        check(fn, x, torch.tensor(position), calls=calls, dynamic=True)
    with pytest.raises(IndexError):
        run(fn, [x, torch.tensor(6)], dynamic=True)


@pytest.mark.parametrize("position", [-9, -2, 0, 3, 9])
def test_slice_that_data_bounds_is_generated(position):
    def fn(x, i):
        y = x * 2
        y[:, i.item() :: 2] = 0
        return y, x[: i.item()].sum(0), y[1:, i.item() : 5].sin()

    args, calls = (torch.randn(4, 6), torch.tensor(position)), ["aten._local_scalar_dense.default"]
    check(lambda x, i: fn(x, i * 1), *args, calls=calls, dynamic=True)


def test_integer_power_wraps_and_truncates():
    bases, exponents = torch.arange(-4, 5)[:, None], torch.tensor([-3, -2, 0, 1, 7, 41, 2**40 + 1])
    check(lambda x, y: (x**y, 2**y, x.char() ** y.char(), x.byte() ** y.byte()), bases, exponents)


@pytest.mark.parametrize(
    ("sample", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: x.uniform_(-1, 3), 1, 4 * 12**-0.5),
        (lambda x: torch.randint(2, x.shape).float(), 0.5, 0.5),
        (lambda x: x.bernoulli_(0.1), 0.1, 0.3),
    ],
)
def test_distribution_on_a_gpu(sample, mean, deviation):
    (drawn,), graph = run(sample, [torch.zeros(40_000)], target=GPU)
    assert abs(drawn.mean() - mean) < 0.025 * deviation
    assert abs(drawn.std() / deviation - 1) < 0.04
    assert not fallbacks(graph)


def test_operator_without_a_rule_is_called_on_eager_layouts():
    calls = ["aten.sort.default", "aten.nonzero.default"]
    check(
        lambda x: (x.t().sin().sort(0), (x > 0).nonzero() * 2),
        torch.randn(4, 5),
        calls=calls,
        dynamic=True,
    )


@pytest.mark.parametrize("axis", [0, 2])
def test_weight_norm(axis):
    gain = torch.randn([n if a == axis else 1 for a, n in enumerate((3, 4, 5))])
    check(
        lambda v, g: torch._weight_norm(v, g, axis), torch.randn(3, 4, 5), gain, grad=True, **close
    )
