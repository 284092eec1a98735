"""A loaded bundle behaves as the program that was exported does in eager."""

import collections
import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import remelt
from remelt.runtime.bundles import bundle

from support.compiled import leaf

GPU = "cuda:sm_90"
TARGETS = ["cpu", GPU]
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def export(tmp_path):
    """Export and load. The program must have kernels, and no fallback that was not expected."""

    def run(fn, *args, target="cpu", fallbacks=(), **settings):
        path = tmp_path / "program.remelt"
        remelt.export(fn, args, path, target=target, **settings)
        run.manifest = bundle.read(path).manifest
        run.steps = [step for plan in run.manifest["plans"].values() for step in plan["steps"]]
        assert any(step["op"] == "launch" for step in run.steps)
        assert run.manifest["fallbacks"] == list(fallbacks)
        return remelt.runtime.load(path, emulate=target != "cpu")

    return run


def assert_same_gradients(loaded, fn, *args, **tolerances):
    """Compare results, and the gradients of arguments and parameters for random tangents."""
    found = []
    for function in (loaded, fn):
        torch.manual_seed(1)
        results = [x for x in pytree.tree_leaves(function(*args)) if isinstance(x, torch.Tensor)]
        named = dict(function.named_parameters()) if isinstance(fn, nn.Module) else {}
        sources = [*args, *(named[name] for name in sorted(named))]
        sources = [x for x in sources if getattr(x, "requires_grad", False)]
        tracked = [x for x in results if x.requires_grad]
        tangents = [torch.randn(x.shape) for x in tracked]
        gradients = torch.autograd.grad(tracked, sources, tangents, allow_unused=True)
        found.append((results, [x.requires_grad for x in results], gradients))
    assert_close(*found, **tolerances)


@pytest.mark.parametrize("target", TARGETS)
def test_inference(export, target):
    model = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.LayerNorm(9)).eval()
    loaded = export(model, torch.randn(4, 6), target=target)
    x = leaf(4, 6)
    assert_close(loaded(x), model(x))
    assert not loaded(x).requires_grad
    assert_close(loaded.state_dict(), model.state_dict())
    with torch.autocast("cpu"):
        inside = loaded(x)
    with torch.inference_mode():
        assert_close(loaded(input=x), inside)


def test_nested_arguments_and_results(export):
    @dataclasses.dataclass
    class Output:
        total: torch.Tensor
        note: str

    def fn(pair, table, scale, nothing):
        total = (pair.left + table["a"][1]) * scale
        return {"out": Output(total, "hi"), 3: [total, pair.right, None], "top": total.max(0)}

    args = Pair(torch.randn(3), torch.randn(2)), {"a": [1, torch.randn(3)], "b": ()}, 0.5, None
    loaded = export(fn, *args)
    wanted = fn(*args)
    found = loaded(args[0], {"b": [], "a": args[1]["a"]}, nothing=None, scale=0.5)
    assert list(found) == ["out", 3, "top"]
    assert_close(found["out"].total, wanted["out"].total)
    assert found["out"]["note"] == found["out"][1] == "hi"
    assert found[3][0] is found["out"].total and found[3][1] is args[0].right
    assert found[3][2] is None
    assert_close(found["top"].indices, wanted["top"].indices)
    with pytest.raises(ValueError, match=r"'scale' is 0.25, but the bundle was exported for 0.5"):
        loaded(*args[:2], 0.25, None)
    with pytest.raises(ValueError, match=r"'table\['a'\]\[0\]' is a bool"):
        loaded(args[0], {"a": [True, torch.randn(3)], "b": ()}, 0.5, None)
    with pytest.raises(TypeError, match=r"'table' is a dict with the keys \['a'\]"):
        loaded(args[0], {"a": args[1]["a"]}, 0.5, None)
    with pytest.raises(TypeError, match="'pair' is a tuple of 1, but the bundle takes a sequence"):
        loaded(args[0][:1], *args[1:])


def test_one_example_given_twice_is_two_arguments(export):
    x, y = torch.randn(2, 5)
    assert_close(export(torch.sub, x, x)(x, y), x - y)
    loaded = export(torch.sub, x, x, dynamic_shapes=[{0: Dim("n")}] * 2)
    assert_close(loaded(x[1:], y[1:]), (x - y)[1:])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 4), nn.BatchNorm1d(4)
        self.head, self.spare = nn.Linear(4, 7, bias=False), nn.Linear(1, 1)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.scale, self.unread = torch.rand(4), torch.rand(2)

    def forward(self, tokens):
        hidden = self.norm(self.embed(tokens)) * self.frozen * self.scale + self.shift
        return F.cross_entropy(self.head(hidden), tokens), hidden.argmax(1)


@pytest.mark.parametrize("target", TARGETS)
def test_an_optimizer_trains_it(export, target):
    model, tokens = Network(), torch.randint(7, (3, 10))
    before = copy.deepcopy(model.state_dict())
    loaded = export(model, tokens[0], target=target, training=True)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert loaded.head.weight is loaded.embed.weight
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert not hasattr(loaded, "unread")
    for module in (model, loaded):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for batch in tokens:
            optimizer.zero_grad()
            loss, best = module(batch)
            loss.backward()
            optimizer.step()
        assert module.spare.weight.grad is None and not best.requires_grad
    assert loaded.norm.num_batches_tracked == 3
    assert_close(loaded.state_dict(), model.state_dict())


def test_state_can_be_replaced_but_is_checked(export):
    model, other, x = nn.LayerNorm(4), nn.LayerNorm(4), torch.randn(3, 4)
    nn.init.normal_(other.weight)
    loaded = export(model, x)
    twin = copy.deepcopy(loaded)
    twin.load_state_dict(other.state_dict(), assign=True)
    assert_close(twin(x), other(x))
    assert_close(loaded(x), model(x))
    with pytest.raises(TypeError, match=r"'weight' has the dtype torch\.float16"):
        loaded.half()(x)


def test_backward_follows_autograds_rules(export):
    def fn(x, unused, fixed):
        y = (x * fixed).exp()
        return y, y.t(), x

    x, unused, fixed = leaf(3, 4), leaf(2), torch.randn(4)
    loaded = export(fn, x, unused, fixed, training=True)
    assert_same_gradients(loaded, fn, x, unused, fixed)

    loss = loaded(x, unused, fixed)[0].sum()  # its tangent is expanded, and the other is missing
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 2 * fixed * fn(x, unused, fixed)[0])
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()
    with pytest.raises(RuntimeError, match="only its compiled backward"):
        torch.autograd.grad(loaded(x, unused, fixed)[0].sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="'fixed' requires a gradient, but did not"):
        loaded(x, unused, leaf(4))
    with torch.no_grad():
        assert not loaded(x, unused, leaf(4))[0].requires_grad

    loss = loaded(x, unused, fixed)[0].sum()
    fixed.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_saved_view_of_a_result_makes_no_cycle(export):
    def fn(x, weight):
        y = x @ weight
        return y.t(), y @ weight

    args = leaf(3, 4), leaf(4, 4)
    loaded = export(fn, *args, training=True)
    assert any(step["op"] == "view" for step in export.steps)
    alive = weakref.ref(loaded(*args)[0].untyped_storage())
    gc.collect()
    assert alive() is None


def test_custom_gradients_and_hooks_are_kept(export):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def fn(x):
        y = x.sin()
        y.register_hook(lambda gradient: gradient * 3)
        return StraightThrough.apply(y * 4)

    loaded = export(fn, leaf(5), training=True, dynamic_shapes=({0: Dim("n")},))
    assert_same_gradients(loaded, fn, leaf(9))


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_dropout_draws_one_mask_for_both_passes(export, use_reentrant):
    def fn(x):
        if use_reentrant is None:
            return F.dropout(x, 0.25)
        return checkpoint(F.dropout, x, 0.25, use_reentrant=use_reentrant)

    x = leaf(4000)
    loaded = export(fn, x, training=True)
    torch.manual_seed(3)
    y = loaded(x)
    y.sum().backward()
    assert_close(y, x * x.grad)
    assert 0.22 < (y == 0).float().mean() < 0.28
    assert not torch.equal(loaded(x), y)
    torch.manual_seed(3)
    assert torch.equal(loaded(x), y)


def test_arguments_are_overwritten(export):
    def fn(cache, row):
        cache[1].add_(row)
        return cache.sum(0)

    loaded = export(fn, torch.randn(3, 4), torch.randn(4))
    cache, row = torch.randn(3, 4), torch.randn(4)
    twin, version = cache.clone(), cache._version
    assert_close((loaded(cache, row), cache), (fn(twin, row), twin))
    assert cache._version > version
    with pytest.raises(ValueError, match="overwrites 'cache', which shares memory with 'row'"):
        loaded(cache, cache[2])
    with pytest.raises(RuntimeError, match="'cache', which requires a gradient"):
        loaded(leaf(3, 4) * 2, row)


def test_interleaved_arguments_do_not_overlap(export):
    matrix = torch.randn(4, 6)
    wanted = matrix[:, :3] * matrix[:, 3:]
    loaded = export(lambda a, b: a.mul_(b), matrix[:, :3], matrix[:, 3:])
    loaded(matrix[:, :3], matrix[:, 3:])
    assert_close(matrix[:, :3], wanted)
    with pytest.raises(ValueError, match="shares memory"):
        loaded(matrix[:, :3], matrix[:, 2:5])


def test_gradients_pass_through_an_overwritten_argument(export):
    def fn(hidden, weight):
        return hidden.mul_(weight).sin()

    def outer(function):
        def run(x, weight):
            hidden = x + 1
            return function(hidden, weight), hidden

        return run

    loaded = export(fn, leaf(5) + 1, leaf(5), training=True)
    assert_same_gradients(outer(loaded), outer(fn), leaf(5), leaf(5))
    with pytest.raises(RuntimeError, match="'hidden', a leaf that requires a gradient"):
        loaded(leaf(5), leaf(5))


def test_a_reassigned_buffer_is_updated(export):
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rate", torch.ones(3))

        def forward(self, x):
            self.last = y = x * self.rate
            self.rate = self.rate / 2
            return y

    model = Decay()
    loaded = export(model, leaf(3), training=True)
    assert not hasattr(model, "last")
    for _ in range(2):
        assert_same_gradients(loaded, model, leaf(3))
    assert loaded.rate.tolist() == [0.25] * 3


def test_a_function_carries_what_it_captures(export):
    layer, hidden = nn.Linear(3, 3), {"scale": leaf(3), "calls": torch.zeros(())}

    def fn(x):
        hidden["calls"].add_(1)
        return (layer(x) * hidden["scale"] + torch.tensor([1.0, 2.0, 3.0])).square().sum()

    x = torch.randn(2, 3)
    loaded = export(fn, x, training=True)
    loaded(x).backward()
    assert hidden["calls"] == 0 and [buffer.item() for buffer in loaded.buffers()] == [1]
    fn(x).backward()
    assert_close(loaded.layer.weight.grad, layer.weight.grad)
    assert_close(loaded.captured_0.grad, hidden["scale"].grad)


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_batch_and_length(export, target):
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Softmax(1))
    shapes = {"input": {0: Dim("batch", max=8), 1: Dim.DYNAMIC}}
    loaded = export(model, leaf(3, 5, 6), target=target, training=True, dynamic_shapes=shapes)
    for batch, length in [(8, 19), (1, 4), (2, 1)]:
        assert_same_gradients(loaded, model, leaf(batch, length, 6))
    for batch in (0, 9):
        with pytest.raises(ValueError, match=rf"input.shape\[0\] is {batch}, but .* takes 1 to 8"):
            loaded(leaf(batch, 5, 6))


def test_derived_sizes_are_checked(export):
    def fn(x, y):
        return x.view(-1, 2).sum(1) * y[1:]

    half = Dim("half", min=3, max=20)
    shapes = ({0: 2 * half}, {0: half + 1})
    loaded = export(fn, torch.randn(8), torch.randn(5), dynamic_shapes=shapes)
    x, y = torch.randn(14), torch.randn(8)
    assert_close(loaded(x, y), fn(x, y))
    with pytest.raises(ValueError, match="is 15, but the bundle takes 6 to 40, in steps of 2"):
        loaded(torch.randn(15), y)
    with pytest.raises(ValueError, match="is 4, but the bundle takes 6 to 40"):
        loaded(torch.randn(4), torch.randn(3))
    with pytest.raises(ValueError, match=r"'y' has the shape \[7\], but the bundle takes \[8\]"):
        loaded(x, y[1:])
    with pytest.raises(ValueError, match=r"'x' has the shape \[\], but the bundle takes 1 axes"):
        loaded(x[0], y)


def test_what_tracing_assumed_of_sizes_is_checked(export, caplog):
    def fn(x, count):
        return x[1] * count if x.shape[1] % 3 == 0 else x

    shapes = ({0: Dim("rows"), 1: Dim.AUTO}, Dim.DYNAMIC)
    loaded = export(fn, torch.randn(4, 6), 5, dynamic_shapes=shapes)
    assert "the bundle needs" in caplog.text
    x = torch.randn(2, 9)
    assert_close(loaded(x, 7), fn(x, 7))
    with pytest.raises(ValueError, match=r"holds only where \(s\d%3\) == 0 .*shape\[1\].* is 8"):
        loaded(torch.randn(2, 8), 7)
    with pytest.raises(ValueError, match=r"x.shape\[0\] is 1, but the bundle takes 2 or more"):
        loaded(x[:1], 7)
    with pytest.raises(TypeError, match="'count' is a float, but the bundle takes an int"):
        loaded(x, 7.0)


def test_a_size_that_depends_on_data(export):
    def fn(x):
        return x[x > 0].exp()

    fallbacks = ["aten.nonzero.default"]
    loaded = export(fn, leaf(12), training=True, fallbacks=fallbacks)
    assert_same_gradients(loaded, fn, leaf(12))


def test_an_exported_program_from_a_file(export, tmp_path):
    class Scaled(Network):
        def forward(self, tokens, *, factor):
            return super().forward(tokens)[0] * factor

    model, factor = Scaled(), torch.tensor(2.0)
    shapes = {"tokens": {0: Dim("n", min=3)}, "factor": None}
    tokens = torch.randint(7, (6,))
    program = torch.export.export(model, (tokens,), {"factor": factor}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "program.pt2")
    loaded = export(torch.export.load(tmp_path / "program.pt2"), training=True)
    tokens = torch.randint(7, (11,))
    for module in (model, loaded):
        module(tokens, factor=factor).backward()
    assert loaded.head.weight is loaded.embed.weight
    assert_close(loaded.embed.weight.grad, model.embed.weight.grad)
    assert_close(loaded.norm.running_var, model.norm.running_var)
    with pytest.raises(ValueError, match="takes 3 or more"):
        loaded(tokens[:2], factor=factor)


def test_an_exported_program_keeps_its_guards(export):
    class Branching(nn.Module):
        def forward(self, x):
            return x.double() + 1 if x.shape[0] % 2 else x

    program = torch.export.export(Branching(), (torch.ones(5),), dynamic_shapes=({0: Dim.AUTO},))
    loaded = export(program, torch.ones(5))
    assert_close(loaded(torch.ones(7)), Branching()(torch.ones(7)))
    with pytest.raises(ValueError, match="holds only where"):
        loaded(torch.ones(6))


@pytest.mark.parametrize("training", [False, True])
def test_stride_order_costs_no_copy(export, training):
    def fn(x):
        return None, x.sum(1), {"image": x.relu()}

    x, options = leaf(2, 3, 4, 5), {"stride_order": {1: [3, 0, 2, 1]}}
    export(fn, x, training=training)
    count = sum(step["op"] in ("launch", "call") for step in export.steps)
    loaded = export(fn, x, training=training, options=options)
    assert sum(step["op"] in ("launch", "call") for step in export.steps) <= count
    assert loaded(x)[2]["image"].stride() == (60, 1, 15, 3)
    assert_close(loaded(x), fn(x))
    if training:
        assert_same_gradients(loaded, fn, x)


ATTENTION = {
    "causal": ((2, 4, 5, 8), None, {"is_causal": True, "scale": 0.3}),
    "grouped": ((2, 2, 5, 8), torch.ones(5, 5).tril().bool(), {"enable_gqa": True}),
    "learned bias": ((2, 4, 5, 8), leaf(4, 5, 5), {}),
    "dropout": ((1, 4, 5, 8), None, {"dropout_p": 0.5}),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_in_a_gpu_bundle_names_no_device(export, case):
    shape, mask, settings = ATTENTION[case]

    def fn(q, k, v, mask):
        q = q.transpose(1, 2).sin()
        return F.scaled_dot_product_attention(q, k * 2, v, mask, **settings).transpose(1, 2) * 3

    args = leaf(2, 5, 4, 8), leaf(*shape), torch.randn(shape), mask
    loaded = export(fn, *args, target=GPU, training=True)
    assert sorted(step["target"] for step in export.steps if step["op"] == "call") == [
        "remelt.scaled_dot_product_attention.default",
        "remelt.scaled_dot_product_attention_backward.default",
    ]
    assert_same_gradients(loaded, fn, *args)
    loss = loaded(*args).sum()
    first = torch.autograd.grad(loss, args[0], retain_graph=True)
    assert_close(torch.autograd.grad(loss, args[0]), first)


def test_a_gpu_export_leaves_attention_as_it_was(export):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x).sin()

    x = leaf(1, 2, 3, 8)
    for target, spaces in [("cpu", set()), (GPU, {"remelt"}), ("cpu", set())]:
        assert_same_gradients(export(fn, x, target=target, training=True), fn, x)
        called = (step["target"] for step in export.steps if step["op"] == "call")
        assert {name.partition(".")[0] for name in called} == spaces


def test_dynamic_batch_of_a_convolution(export):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU())
    loaded = export(model, leaf(2, 2, 5, 5), training=True, dynamic_shapes=({0: Dim("n")},))
    for batch in (1, 17):
        assert_same_gradients(loaded, model, leaf(batch, 2, 5, 5))


def test_torchs_own_layers_stay_portable(export):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)

        def forward(self, x):
            x = self.lstm(x)[0]
            return self.attention(x, x, x, need_weights=False)[0]

    model, x = Layers().eval(), torch.randn(2, 3, 4)
    loaded = export(model, x, target=GPU)
    called = {step["target"] for step in export.steps if step["op"] == "call"}
    assert "remelt.scaled_dot_product_attention.default" in called
    assert_close(loaded(x), model(x))


X = torch.ones(2, 3)
REFUSALS = [
    ((torch.sin, X), {}, TypeError, "args is a Tensor, not a tuple"),
    ((3, (X,)), {}, TypeError, "not callable"),
    ((lambda a, b: a, (X,)), {}, TypeError, "1 example arguments do not fit"),
    ((lambda a, b: a, (X, object())), {}, TypeError, "cannot export 'b'.* type object"),
    ((lambda a: [a, object()], (X,)), {}, TypeError, r"cannot export 'result\[1\]'"),
    ((lambda a: a, (X.to_sparse(),)), {}, TypeError, "'a': a bundle takes only plain, dense"),
    ((lambda a: a.t_() + 1, (X,)), {}, NotImplementedError, "changes 'a' other than by writing"),
    ((lambda a: setattr(a, "data", -a), (X,)), {}, NotImplementedError, "an assignment to"),
    ((lambda a: a.append(-a[0]), ([X],)), {}, NotImplementedError, "changes 'a' other"),
    (
        (lambda a: hints_wrapper(torch.sin, (a,), {}, hints={}), (X,)),
        {},
        NotImplementedError,
        "the higher-order operator 'hints_wrapper'",
    ),
    ((nn.LazyLinear(2), (X,)), {}, ValueError, "'weight' is not initialized"),
    ((torch.sin, (X,)), {"training": True}, ValueError, "no result is computed"),
    ((torch.sin, (X,)), {"target": "tpu"}, ValueError, "unknown target"),
    ((torch.sin, (X,)), {"options": {"check": True}}, ValueError, "'check' needs the compiler"),
    ((torch.sin, (X,)), {"options": {"strideorder": 1}}, ValueError, "mean 'stride_order'"),
    ((torch.sin, (X,)), {"options": {"stride_order": [0, 1]}}, ValueError, "not of the form"),
    ((torch.sin, (X,)), {"options": {"stride_order": {0: [1, 1]}}}, ValueError, "permutation"),
    ((torch.sin, (X,)), {"options": {"stride_order": {1: [0, 1]}}}, ValueError, "names result 1"),
    (
        (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, (X[None, None],) * 3),
        {"target": GPU},
        NotImplementedError,
        "runs only on a CPU",
    ),
]


@pytest.mark.parametrize(("args", "settings", "error", "message"), REFUSALS)
def test_export_refuses(tmp_path, args, settings, error, message):
    with pytest.raises(error, match=message):
        remelt.export(*args, tmp_path / "program.remelt", **settings)
    assert list(tmp_path.iterdir()) == []
    assert torch.is_grad_enabled() and not torch.compiler.is_compiling()
