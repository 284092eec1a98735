"""Values that must be eager's exactly, and errors that only a call reveals."""

import copy

import pytest
import torch
import torch.nn.functional as F

import remelt

from support import conversion
from support.compiled import Compiled, agree, check

INF, NAN = float("inf"), float("nan")
CONSTANTS = torch.tensor([0.1, 3.3, -1234.567, 7e-9, 1e9 / 3])
EXACT = {"rtol": 0, "atol": 0}


def each(cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases)


def generated(fn, *args, **options):
    compiled = Compiled(fn, **options)
    results = compiled(*args)
    assert compiled.report.kernels
    assert not compiled.report.fallbacks
    return results


@pytest.mark.parametrize(
    ("target", "length", "dynamic"),
    [
        ("cpu", 7, False),
        ("cpu", 768, True),
        ("cpu", 5003, False),
        ("cpu", 70_001, False),
        ("emulate:sm_90", 777, False),
        ("emulate:sm_90", 9001, False),
    ],
)
def test_constant_row_has_no_spread(target, length, dynamic):
    """The lengths take two sweeps, one sweep, and several parts."""

    def fn(x):
        return F.layer_norm(x, x.shape[1:], eps=1e-12), *torch.var_mean(x, 1), x.std(1)

    rows = CONSTANTS[:, None].repeat(1, length)
    results = generated(fn, rows, target=target, dynamic=dynamic)
    torch.testing.assert_close(results, fn(rows), **EXACT)
    assert not results[0].any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_constant_channel_normalises_to_zero(layout):
    def fn(x):
        batch = F.batch_norm(x, None, None, training=True)
        return batch, F.group_norm(x, 5), F.instance_norm(x), x.var((0, 2, 3))

    images = CONSTANTS[:, None, None].expand(3, 5, 13, 9).contiguous(memory_format=layout)
    for result in generated(fn, images):
        assert not result.any()


def test_mean_beside_a_variance_keeps_an_infinity():
    x = torch.tensor([[1, 2, INF], [1, 2, -INF], [1, NAN, 3], [1e-30, 2e-30, 4e-30]])
    check(lambda x: torch.std_mean(x, 1), x)


def optimizers(kind, dtype, **settings):
    ours = torch.linspace(-1, 1, 6, dtype=dtype).requires_grad_()
    theirs = copy.deepcopy(ours)
    ours.grad = theirs.grad = torch.tensor([0, 1, 0, -2, 0.5, 0], dtype=dtype)
    return (ours, kind([ours], **settings)), (theirs, kind([theirs], **settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.Adam, {"amsgrad": True, "lr": torch.tensor(0.0)}),
        (torch.optim.Adam, {"foreach": True}),
    ],
)
def test_warm_up_from_a_rate_of_zero(kind, settings):
    (ours, compiled), (theirs, eager) = optimizers(kind, torch.float32, **{"lr": 0.0} | settings)
    step, start = Compiled(lambda: compiled.step(), dynamic=None), ours.detach().clone()
    step(), eager.step()
    assert torch.equal(ours, start)
    for rate in (0.1, 0.0):
        compiled.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = eager.defaults["lr"] + rate
        step(), eager.step()
        torch.testing.assert_close(ours, theirs)
    assert step.report.kernels
    assert not step.report.fallbacks


def test_adam_takes_a_small_step_in_f16():
    """Dividing by the rate would overflow."""
    (ours, compiled), (theirs, eager) = optimizers(torch.optim.Adam, torch.half, lr=1e-6, eps=1e-3)
    with torch.no_grad():
        ours.zero_(), theirs.zero_()
    generated(lambda: compiled.step()), eager.step()
    assert theirs.any()
    torch.testing.assert_close(ours, theirs, **EXACT)


@pytest.mark.parametrize("first", [0, 1e-200, INF])
@pytest.mark.parametrize("length", [9, 600])
def test_products_are_formed_in_eagers_order(first, length):
    """A scan keeps that order. Of whole products, only short ones are generated."""
    x = torch.full((length, 3), 1e-100 if first == INF else 1e100, dtype=torch.float64)
    x[:2] = first
    calls = ["aten.prod.dim_int"] if length > 16 else []
    check(lambda x: (x.cumprod(0) + 0, x.prod(0)), x, fallbacks=calls)


def test_running_total_may_leave_the_range_of_f32_and_return():
    def fn(x):
        return x.cumsum(1), x.cumprod(1)

    x = torch.tensor([[3e38, 3e38, -3e38, 0], [1e-30, 1e-30, 1e30, 1e30]])
    torch.testing.assert_close(generated(fn, x), fn(x), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("number", [6.3, torch.tensor(6.3)], ids=["number", "0-d"])
def test_number_is_rounded_where_eager_rounds_it(number, dtype):
    def fn(x):
        remainders = x % number, x.fmod(number), torch.remainder(number, x)
        return *remainders, x - number, number - x, x * number, x / number, x // number

    x = torch.cat([torch.linspace(-300, 300, 64), torch.linspace(6, 7, 64)]).to(dtype)
    conversion.check(fn, x, **EXACT)
    conversion.check(lambda x: (x**number, number**x), (x / 100).abs())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_bounds_are_rounded_where_eager_rounds_them(dtype):
    x = torch.tensor([0, 0.25, 0.3, 0.31, 0.99, 1]).to(dtype)
    conversion.check(lambda x: x.logit(1e-6), x, grad=True)
    conversion.check(lambda x: (F.softshrink(x, 0.3), F.hardshrink(x, 0.3)), x, grad=True)
    conversion.check(lambda x: x.addmv(x[:, None] * 0 + 1, x[-1:], alpha=-0.3), x, **EXACT)


def test_a_compiled_softshrink_has_this_releases_limit():
    x = torch.tensor([0.25, 0.3, 0.31, -0.3, 1]).bfloat16()
    compiled = Compiled(lambda x: F.softshrink(x, 0.3))
    assert torch.equal(compiled(x), F.softshrink(x, 0.3))
    assert compiled.report.kernels and not compiled.report.fallbacks


def test_changing_number_is_rounded_too():
    compiled, x = Compiled(lambda x, y: x % y, dynamic=None), torch.arange(256.0).bfloat16()
    for divisor in (1.1, 6.3, 0.7):
        assert torch.equal(compiled(x, divisor), x % divisor)
    assert compiled.graphs == 2
    assert not compiled.report.fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
@each(
    {
        "copysign": lambda x, y: (x.copysign(y), y.copysign(x)),
        "floor": lambda x, y: (x // y, y // x, y.div(x, rounding_mode="floor")),
        "logarithms": lambda x, y: (x.xlogy(y), y.xlogy(x), x.logaddexp(y), y.logaddexp(x)),
        "others": lambda x, y: (2**y, y.ldexp(x), x.heaviside(y), F.logsigmoid(y)),
    }
)
def test_operands_of_two_layouts_give_eagers_strides(fn, dynamic):
    conversion.check(fn, torch.rand(3, 4) + 1, torch.rand(4, 3).t() + 1, dynamic=dynamic)


@each(
    {
        "reflection": lambda x: F.pad(x, (1, 1, 2, 0, 1, 1), mode="reflect"),
        "replication": lambda x: F.pad(x, (1, 1, 2, 0, 1, 1), mode="replicate"),
        "group norm": lambda x: F.group_norm(x.transpose(0, 2), 2),
    }
)
def test_permuted_image_gives_eagers_strides(fn):
    conversion.check(fn, torch.randn(2, 4, 5, 6).movedim(-1, 1))


def test_one_hot_is_contiguous():
    calls = ["aten._assert_async.msg"]
    conversion.check(lambda x: F.one_hot(x, 3), torch.randint(3, (4, 5)).t(), calls=calls)


def test_idle_dropout_returns_its_operand():
    def fn(x):
        y = F.dropout(x[:, ::2], 0.5, training=False)
        y += 1
        return F.dropout(y, 0.0)

    check(fn, torch.randn(3, 4))


def test_copy_that_tracing_takes_for_a_view_runs_in_eager():
    def fn(x, y):
        z = x.copysign(y)
        return z.t(), z.contiguous()[1:]

    compiled = Compiled(fn)
    agree(compiled, fn, (torch.randn(4, 3).t().requires_grad_(), torch.randn(3, 4)))
    assert "a whole graph" in compiled.report.fallbacks[0].op


def test_angle_of_a_transposed_complex_tensor_is_contiguous():
    z = torch.randn(3, 4, dtype=torch.complex64).t()
    conversion.check(lambda z: z.angle() * 2, z)


@pytest.fixture
def sizes_from_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


@each(
    {
        "max": lambda x: x.max(),
        "amin": lambda x: x.amin(0),
        "argmax": lambda x: x.argmax(),
        "min along an axis": lambda x: x.min(0).values,
        "norm": lambda x: torch.linalg.vector_norm(x, INF),
    }
)
def test_extreme_of_an_empty_selection_raises_before_later_writes(fn, sizes_from_data):
    def step(x, steps):
        extreme = fn(x[x > 5])
        steps += 1
        return extreme

    compiled, steps, x = Compiled(step), torch.zeros(()), torch.arange(4.0)
    assert compiled(x + 4, steps) == fn(torch.tensor([6.0, 7]))
    for run in (step, compiled):  # for some of them, Dynamo asserts that there are elements
        with pytest.raises((IndexError, RuntimeError), match=r"identity|numel|size|assertion"):
            run(x, steps)
    assert steps == 1
    assert compiled.graphs == 1
    assert [fallback.op for fallback in compiled.report.fallbacks] == ["aten.nonzero.default"]


@pytest.mark.parametrize(
    ("fn", "dtype", "numbers"),
    [
        (lambda x, n: x.masked_fill_(x > 0, n), torch.half, (-1.0, -2.0, -1e9)),
        (lambda x, n: x.add_(torch.full_like(x, n)), torch.int8, (2, 3, 300)),
        (lambda x, n: x.clamp_(max=n), torch.half, (0.5, 0.25, 1e5)),
        (lambda x, n: x.masked_fill_(x > 0, n), torch.half, torch.tensor([1, -INF, 1e9])),
    ],
    ids=["float", "int", "bound", "0-d"],
)
def test_changing_number_that_overflows_raises_and_writes_nothing(fn, dtype, numbers):
    compiled = Compiled(fn, dynamic=None)
    *fitting, large = numbers
    for number in fitting:
        x = torch.arange(4).to(dtype)
        assert torch.equal(compiled(x.clone(), number), fn(x.clone(), number))
    graphs = compiled.graphs
    for run in (fn, compiled):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(x, large)
    assert x.tolist() == [0, 1, 2, 3]
    assert compiled.graphs == graphs
    assert not compiled.report.fallbacks


def test_bundle_checks_for_an_empty_selection(tmp_path):
    remelt.export(lambda x: x[x > 5].max(), (torch.arange(8.0),), tmp_path / "peak.remelt")
    peak = remelt.runtime.load(tmp_path / "peak.remelt")
    assert peak(torch.arange(8.0)) == 7
    with pytest.raises(RuntimeError, match="no elements"):
        peak(torch.zeros(8))


@each(
    {
        "shift": lambda x: x[:, 1:].copy_(x[:, :-1]),
        "running sum": lambda x: x[:, 1:].add_(x[:, :-1]),
        "own column": lambda x: x.sub_(x[:, :1]),
    }
)
def test_write_that_depends_on_the_order_of_eagers_loop_is_left_to_it(fn):
    compiled, x = Compiled(fn), torch.randn(3, 5)
    assert torch.equal(compiled(x.clone()), fn(x.clone()))
    assert "reads memory that it writes" in compiled.report.fallbacks[0].op


@pytest.mark.parametrize("dynamic", [False, True])
@each(
    {
        "shift back": lambda x: x[:, :-1].copy_(x[:, 1:]),
        "columns": lambda x: x[:, 0].mul_(x[:, -1]),
        "the rest": lambda x: x[:, 1:].sub_(x[:, :1]),
        "halves": lambda x: x[:, 2:4].add_(x[:, :2]),
        "pairs": lambda x: x.view(-1, 2)[:, 1].add_(x.view(-1, 2)[:, 0]),
    }
)
def test_write_between_interleaved_views_is_generated(fn, dynamic):
    conversion.check(fn, torch.randn(3, 6), dynamic=dynamic)


def test_write_that_overlaps_only_at_a_later_size_raises():
    def fn(x):
        return x[:, -3:].add_(x[:, :3]).sum()

    compiled = check(fn, torch.randn(4, 8), dynamic=True)
    agree(compiled, fn, (torch.randn(4, 6),))
    with pytest.raises(RuntimeError, match="clone"):
        compiled(torch.randn(4, 5))


def test_last_assignment_at_colliding_indices_wins():
    def fn(x, i, rows):
        return x.index_put((i,), rows), x.index_copy(0, i, rows), x[0].scatter(0, i, rows[:, 0])

    check(fn, torch.zeros(3, 20), torch.randint(3, (50,)), torch.randn(50, 20))


def test_empty_is_filled_if_algorithms_are_to_be_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        check(lambda x: (torch.empty_like(x), x.new_empty(3, dtype=torch.int16)), torch.ones(4))
    finally:
        torch.use_deterministic_algorithms(False)


def test_matrix_rank_writes_its_out():
    compiled = Compiled(lambda x, out: torch.linalg.matrix_rank(x, out=out))
    out = torch.tensor(0)
    assert compiled(torch.eye(3), out) == out == 3
    assert compiled.report.kernels


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: F.group_norm(x, 2),
        lambda x, y: F.group_norm(y, 2),
        lambda x, y: F.batch_norm(y, None, None, training=True),
        lambda x, y: torch.copysign(y, x) + torch.logaddexp(y, x),
        lambda x, y: 2**y,
    ],
)
def test_strides_are_corrected_with_dynamic_sizes_too(fn):
    x, y = torch.randn(3, 4, 6, 6), torch.randn(3, 6, 6, 4).permute(0, 3, 1, 2)
    check(fn, x.requires_grad_(), y.requires_grad_(), dynamic=True)
