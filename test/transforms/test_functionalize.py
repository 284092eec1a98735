"""Programs that write, compared with eager through the reference interpreter."""

import random

import pytest
import torch

from remelt.dialects import melt
from remelt.dialects.target import Target
from remelt.dialects.torch_ir import serialize
from remelt.frontend import importer
from remelt.transforms.functionalize import Functionalize

from support.compiled import Compiled, duplicate
from support.conversion import check, run, trace

aten = torch.ops.aten
both_modes = pytest.mark.parametrize("remove_views", [False, True])


def numbers(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * 4).to(dtype)


LAYOUTS = {
    "contiguous": lambda: numbers(4, 6),
    "transposed": lambda: numbers(6, 4).t(),
    "with gaps": lambda: numbers(6, 15)[1:5, 2:14:2],
}
VIEWS = {
    "select": lambda x: x[-2],
    "slice": lambda x: x[1:, -5::2],
    "empty slice": lambda x: x[3:1],
    "narrow": lambda x: x.narrow(1, -4, 3),
    "transpose": lambda x: x.t()[2:],
    "permute": lambda x: x[None].permute(2, 0, -2)[1],
    "unflatten": lambda x: x.unflatten(1, (2, 3))[:, 1],
    "squeeze": lambda x: x[:1].squeeze(),
    "expand": lambda x: x.expand(3, 4, 6)[1],
    "diagonal": lambda x: x.diagonal(1),
    "lower diagonal": lambda x: x.diagonal(-1, 1, 0)[1:],
    "split": lambda x: x.split(4, 1)[1],
    "split with sizes": lambda x: x.split([1, 2, 1], -2)[1],
    "chunk": lambda x: x.chunk(3, -1)[2],
    "unbind": lambda x: x.unbind(1)[4],
    "unfold with gaps": lambda x: x.unfold(1, 2, 3),
    "one of overlapping windows": lambda x: x.unfold(1, 3, 1)[:, 2],
    "as_strided": lambda x: x.as_strided((3,), (sum(x.stride()),)),
    "dtype": lambda x: x.view(torch.int32)[1],
    "detach": lambda x: x.detach()[0],
}
NOT_DIFFERENTIABLE = ("dtype", "detach", "split", "split with sizes", "chunk", "unbind")


@both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.sampled
def test_write_through_a_view(view, layout, remove_views):
    def fn(x):
        y = x * 2
        earlier = x[:, 1], y.t()
        VIEWS[view](x).add_(3)
        VIEWS[view](y).sub_(1)
        return earlier[0] + 1, earlier[1], y, VIEWS[view](x)

    calls = ["aten.view.dtype"] * (view == "dtype")  # for the result that shares memory
    check(fn, LAYOUTS[layout](), calls=calls, remove_views=remove_views, reparse=remove_views)


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_kept_or_become_their_copying_forms(view):
    def fn(x, row):
        part = VIEWS[view](x)
        x.copy_(row)
        return part.add_(1) * 2, aten.copy(x, row[:1])

    def functionalized(remove_views):
        gm = trace(fn, [numbers(4, 6), numbers(6)])
        with melt.new_context():
            module = importer.import_graph(gm, Target(), torch.device("cpu"), None).module.operation
            Functionalize(remove_views).run(module)
            return serialize.read(next(iter(serialize.functions(module)))).ops

    kept, removed = functionalized(False), functionalized(True)
    views = [op.base_name for op in kept if "aliases" in op.attrs]
    assert views.count("expand") >= 2  # the broadcasts of the two copies
    assert not any("aliases" in op.attrs for op in removed)
    copies = [op.base_name for op in removed if op.base_name.endswith("_copy")]
    assert copies == [f"{name}_copy" for name in views]


@pytest.mark.parametrize("view", [name for name in VIEWS if name not in NOT_DIFFERENTIABLE])
def test_gradient_of_a_write_through_a_view(view):
    def fn(x, gain):
        y = x * 2
        VIEWS[view](y).add_(gain.sin())
        return y.cos()

    check(fn, numbers(4, 6), numbers(1)[0], grad=True, dynamic=True)


def metadata_of_an_intermediate(x):
    y = x + 1
    row = y[0]
    y.t_().unsqueeze_(0).transpose_(0, 2).squeeze_(2)
    y[1].zero_()
    return y, row


def restrided(x):
    y = x.clone()
    y.as_strided_((3, 3), (7, 1), 2).mul_(2)
    return y + 0


def shrunk_and_grown(x):
    y = x.flatten().clone()
    return y.resize_(5) + 1, x.clone().resize_(30)[:24] * 1


def rebound(x):
    y, z = x + 1, x + 2
    y.set_(z)
    y.mul_(3)
    return z


def outs(x):
    wide, index = torch.empty(6, 4, dtype=torch.float64).t(), torch.empty(4, dtype=torch.int64)
    torch.add(x, 0.1, out=wide)
    torch.max(wide, 1, out=(wide.new_empty(4), index))
    torch.cat([x[0, :2] + 1, x[1, :4] + 1], out=x[3])
    torch.sum(x[:2], 0, out=x[2])
    return wide, index


def swapped(x):
    first = x[0].clone()
    x[0], x[1] = x[1], first
    return first


def masked_and_indexed(x):
    x[x > 3] = 0
    x[torch.arange(2) * 2, 1:3] += 1
    x.t().index_fill_(0, torch.arange(1), 5)
    return x.tril_(3)


def foreach_in_order(x):
    a, b = x[0], x[1]
    torch._foreach_add_([a, b], [b, a])
    torch._foreach_mul_([a, a], 2)
    return a * b


def filled_while_overlapping(x):
    x[0].expand(3, 6).fill_(2)
    x.unfold(1, 3, 2)[2].zero_()
    return x + 1


def outputs_that_alias(x):
    y = x + 1
    return y, y, y[1], y.t(), x, x[2:], (x * 3)[1:, ::2], x.sum(0).expand(2, 6), y.clone()


@both_modes
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        metadata_of_an_intermediate,
        restrided,
        rebound,
        outs,
        swapped,
        masked_and_indexed,
        foreach_in_order,
        filled_while_overlapping,
        outputs_that_alias,
    ],
)
def test_program(fn, dynamic, remove_views):
    check(fn, numbers(4, 6), dynamic=dynamic, remove_views=remove_views, reparse=True)


def test_as_strided_of_a_clone_addresses_the_clone():
    check(lambda x: x.contiguous().as_strided((3,), (1,), 9) + 1, numbers(4, 6).t(), dynamic=True)


def test_resize():
    check(shrunk_and_grown, numbers(4, 6))


@pytest.mark.parametrize("first", [0, 1], ids=["with their base", "without"])
def test_outputs_of_another_type_share_memory(first):
    def fn(x):
        y = x + 1
        views = y.view(torch.int32), y.view(torch.uint8)[1:, 3::2], x[1:].view(torch.int64)[1]
        return (y, *views)[first:]

    check(fn, numbers(4, 6), calls=["aten.view.dtype"])


@pytest.mark.parametrize("view", ["transpose", "unfold with gaps", "diagonal", "permute"])
def test_write_through_a_view_of_a_type_that_kernels_lack(view):
    def fn(x):
        part = x[:, 1:]
        VIEWS[view](part).add_(1)
        return part.t()[1] * 2

    ours, theirs = (torch.view_as_complex(numbers(6, 15, 2))[1:5, 2:14:2] for _ in range(2))
    torch.testing.assert_close((*run(fn, [ours])[0], ours._base), (fn(theirs), theirs._base))


def test_write_through_a_narrower_type():
    def fn(x):
        x.view(torch.int16)[1:, ::2].add_(1)
        return x * 1

    check(fn, numbers(4, 6))


@pytest.mark.parametrize(
    "types", ["int32 uint8", "uint8 int64", "float32 bfloat16", "float16 float64", "bool int16"]
)
def test_view_as_a_type_of_another_width(types):
    old, new = (getattr(torch, name) for name in types.split())
    check(lambda x: x.view(new).clone(), numbers(3, 16).to(old), rtol=0, atol=0)


def test_write_to_bytes_seen_as_bools_is_refused():
    with pytest.raises(NotImplementedError, match="cannot write through"):
        run(lambda x: x.view(torch.bool)[0].fill_(True), [torch.arange(9, dtype=torch.uint8)])


def test_write_to_a_part_of_a_complex_tensor():
    def fn(z):
        z.imag.mul_(2)
        return z.real + 1

    check(fn, torch.view_as_complex(numbers(5, 2)))


def test_in_place_arithmetic_keeps_the_narrower_type():
    check(lambda x, y: x.mul_(y).lt_(y), numbers(9, dtype=torch.float16), numbers(9).double())


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("rows", [0, 5])
def test_in_place_operator_cannot_broadcast_its_destination(rows):
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        Compiled(lambda x, y: x.ge_(y))(numbers(rows, 2)[:, :1], numbers(5))


@both_modes
def test_copy_takes_shape_type_and_strides_from_its_destination(remove_views):
    def fn(counts, table, row):
        counts.copy_(row)
        table.copy_(counts[:1])
        return aten.copy(table, row), counts * 0.5

    counts, table = torch.zeros(3, 7, dtype=torch.int32), torch.zeros(7, 4).double().t()
    check(fn, counts, table, numbers(7), remove_views=remove_views)


def test_copy_holds_the_values_from_before_a_later_write():
    check(lambda old, new: (old.copy_(new), new.add_(1)), numbers(5), numbers(6)[1:])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[:3].add_(x[2:5]),
        lambda x: x[:5].add_(x[-5:]),
        lambda x: x.sub_(x[1:2]),
        lambda x: torch._foreach_add_([x[1:]], [x[:-1]]),
    ],
)
def test_partly_overlapping_operands_raise_as_in_eager(fn, dynamic):
    for attempt in (fn, lambda x: run(fn, [x], dynamic=dynamic)):
        with pytest.raises(RuntimeError, match="single memory location"):
            attempt(numbers(8))


def test_operands_that_overlap_only_at_a_later_size_raise_then():
    def fn(x):
        return x[:5].add_(x[-5:])

    check(fn, numbers(10), dynamic=True, traced_on=[numbers(12)])
    with pytest.raises(RuntimeError, match="single memory location"):
        run(fn, [numbers(9)], dynamic=True, traced_on=[numbers(12)])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.index_copy_(0, torch.arange(8), x),
        lambda x: torch.cat([x[2:], x[:2]], out=x),
        lambda x: shift_by(x, x),
    ],
)
def test_other_operators_that_read_what_they_write_are_refused(fn):
    with pytest.raises(NotImplementedError, match="reads memory that it writes"):
        run(fn, [numbers(8)])


def test_out_of_an_operator_that_writes_more_than_it_returns():
    def fn(x, mean, variance):
        out = torch.empty_like(x), torch.empty_like(mean), torch.empty_like(mean)
        return torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5, out=out)

    check(fn, numbers(3, 2), numbers(2), numbers(2).abs(), calls=["aten.native_batch_norm.out"])


def test_out_forms_of_reductions_are_generated():
    def fn(x, low, high, total):
        return torch.aminmax(x, dim=1, out=(low, high)), torch.nansum(x, 1, out=total)

    x = numbers(3, 5).index_put_((torch.tensor(1), torch.tensor(2)), torch.tensor(torch.nan))
    check(fn, x, numbers(3), numbers(3), numbers(3))


def test_out_may_be_the_operand():
    check(lambda x: torch.cumsum(x, 0, out=x), numbers(8))


def test_disjoint_and_identical_operands_do_not_raise():
    check(lambda x: (x[:4].copy_(x[4:]), x.add_(x), x[::2].copy_(x[1::2])), numbers(8))


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, row, at: cache[:, :, 5].copy_(row[:, :, 0]),
        lambda cache, row, at: cache[1, :, 7:8].add_(row[0]),
        lambda cache, row, at: cache.index_copy_(2, at, row),
        lambda cache, row, at: cache.transpose(0, 2).index_put_((at,), row.transpose(0, 2)),
        lambda cache, row, at: cache[0].index_copy_(1, at, row[0]),
        lambda cache, row, at: cache.view(6, 50, 4)[:, 9].copy_(row.view(6, 4)),
        lambda cache, row, at: cache.as_strided((2, 4), (600, 1), 12).zero_(),
    ],
)
def test_write_to_one_row_is_one_scatter_of_that_row(write):
    args = numbers(2, 3, 50, 4), numbers(2, 3, 1, 4), torch.tensor([17])
    graph = check(lambda *args: write(*args).sum(), *args)
    (store,) = (node for node in graph.nodes if node.op == "store")
    scatter = store.inputs[1].node
    assert scatter.op == "scatter"
    assert scatter.inputs[0] is graph.inputs[0]
    assert scatter.inputs[1].numel <= args[1].numel()


seen = []


@torch.library.custom_op("remelt_test::shift", mutates_args=["x", "others"])
def shift(x: torch.Tensor, others: list[torch.Tensor], by: float) -> torch.Tensor:
    seen.append(by)
    before = x.sum()
    for tensor in (x, *others):
        tensor.add_(by)
    return before


@torch.library.custom_op("remelt_test::shift_by", mutates_args=["x"])
def shift_by(x: torch.Tensor, other: torch.Tensor) -> None:
    x.add_(1).add_(other)


shift.register_fake(lambda x, others, by: x.new_empty(()))


@both_modes
def test_custom_operators_write_and_keep_their_order(remove_views):
    def fn(x):
        y = x * 2
        shift(y.clone(), [], 1.0)
        return shift(x[1], [y.t(), x[2]], 2.0), y, x + shift(y[:, ::2], [], 3.0)

    seen.clear()
    check(fn, numbers(4, 6), calls=["remelt_test.shift.default"], remove_views=remove_views)
    assert seen == [1.0, 2.0, 3.0] * 2


def test_custom_operator_that_writes_one_tensor_twice_is_refused():
    with pytest.raises(NotImplementedError, match="two operands that share memory"):
        run(lambda x: shift(x, [x], 1.0), [numbers(3)])


def test_write_between_the_elements_of_an_argument_is_refused():
    with pytest.raises(NotImplementedError, match="outside the elements of an argument"):
        run(lambda x: x.as_strided((4,), (1,)).zero_(), [numbers(8)[::2]])


def test_write_to_a_part_of_an_expanded_argument_is_refused():
    with pytest.raises(NotImplementedError, match="argument whose elements share memory"):
        run(lambda x: x[0].add_(1), [numbers(8).expand(2, 8)])


def random_program(seed):
    """Takes views, writes through them and reads them, in a seeded order."""

    def view(rng, x):
        axis = rng.randrange(x.dim()) if x.dim() else None
        n = 0 if axis is None else int(x.shape[axis])
        choices = [lambda: x[None], lambda: x.squeeze(), lambda: x.reshape(-1)]
        if n:
            k = rng.randrange(n)
            choices += [
                lambda: x.select(axis, k),
                lambda: x.movedim(axis, 0)[k :: rng.randint(1, 3)],
                lambda: x.transpose(axis, -1),
                lambda: rng.choice(x.split(k + 1, axis)),
                lambda: x.unfold(axis, k + 1, k + rng.randint(1, 2)),
                lambda: x.diagonal(rng.randint(-1, 1)) if x.dim() > 1 else x.flip(0),
            ]
        return rng.choice(choices)()

    def fn(*args):
        rng, live = random.Random(seed), [*args, args[0] + 1]
        for _ in range(14):
            x, y = rng.choice(live), rng.choice(live)
            if rng.random() < 0.65:
                live.append(view(rng, x))
            elif rng.random() < 0.3:
                live.append(x * 2)
            else:
                rng.choice([x.add_, x.copy_, x.fill_])(y.sum() % 7)
        return rng.sample(live, 4)

    return fn


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled
def test_random_views_and_writes(seed):
    args = [duplicate(make().round_()) for make in LAYOUTS.values()]
    check(random_program(seed), *args, remove_views=seed % 2 == 1, reparse=seed % 5 == 0)
