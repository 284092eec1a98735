"""Both entry points capture attention whole, and lowering it gives what eager computes."""

import functools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

import remelt
from remelt.frontend.capture import lower_attention
from remelt.frontend.capture.operators import attention
from remelt.runtime.bundles import bundle

from support.compiled import Compiled, assert_close, leaf, observe, twin

aten = torch.ops.aten
FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
SHAPE = (2, 4, 5, 8)


class Lowering:
    """What the captured graph calls, before and after its attention is lowered."""

    def __init__(self, monkeypatch):
        lower = lower_attention.lower

        def calls(graph):
            return [(x.target, x.args, x.meta) for x in graph.nodes if x.op == "call_function"]

        def watched(graph):
            self.before = calls(graph)
            lower(graph)
            self.after = calls(graph)

        monkeypatch.setattr(lower_attention, "lower", watched)

    def captured(self, target):
        return [args for found, args, _ in self.before if found is target]

    def lowered(self, target):
        return [meta for found, _, meta in self.after if found is target]


@pytest.fixture
def lowering(monkeypatch):
    return Lowering(monkeypatch)


@pytest.fixture(params=["compile", "export"])
def build(request, tmp_path):
    def compiled(fn, args, dynamic=False):
        def call(*args):
            results = function(*args)
            assert function.report.kernels
            assert not any("whole graph" in each.op for each in function.report.fallbacks)
            return results

        function = Compiled(fn, dynamic=dynamic)
        return call

    def exported(fn, args, dynamic=False):
        path = tmp_path / "program.remelt"
        training = any(getattr(x, "requires_grad", False) for x in args)
        shapes = [{2: Dim.DYNAMIC}] * len(args) if dynamic else None
        remelt.export(fn, args, path, training=training, dynamic_shapes=shapes)
        return remelt.runtime.load(path)

    return compiled if request.param == "compile" else exported


def assert_as_eager(function, fn, args):
    found = []
    for each in (function, fn):
        torch.manual_seed(1)
        results, rest = observe(each, None, twin(args))
        found.append([*results, *rest, torch.rand(3)])
    for ours, eagers in zip(*found, strict=True):
        assert_close(ours, eagers)
    assert found[0][0].stride() == found[1][0].stride()


def attend(q, k, v, mask=None, **settings):
    return F.scaled_dot_product_attention(q.sin(), k, v, mask, **settings) * 3


# The shape of the key and the value, the mask, the settings, and whether ATen has a kernel for it.
CASES = {
    "causal": (SHAPE, None, {"is_causal": True, "scale": 0.3}, True),
    "grouped": ((2, 2, 5, 8), torch.ones(5, 5).tril().bool(), {"enable_gqa": True}, True),
    "learned bias": (SHAPE, leaf(4, 5, 5), {}, False),
    "dropout": (SHAPE, None, {"dropout_p": 0.5}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_is_one_operator_each_way(build, lowering, case):
    shape, mask, settings, has_kernel = CASES[case]

    def fn(q, k, v, mask):
        return attend(q.transpose(1, 2), k, v, mask, **settings)

    args = leaf(2, 5, 4, 8), leaf(*shape), torch.randn(shape), mask
    assert_as_eager(build(fn, args), fn, args)
    [forward], [backward] = map(lowering.captured, (attention.FORWARD, attention.BACKWARD))
    options = {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False} | settings
    wanted = [0, 1, 3] if case == "learned bias" else [0, 1]
    assert forward[4:] == (*options.values(), wanted) and (forward[3] is None) == (mask is None)
    assert backward[2:6] == forward[:4]
    assert not lowering.captured(FLASH) and not lowering.captured(aten.bmm.default)
    assert not lowering.lowered(attention.FORWARD) and not lowering.lowered(attention.BACKWARD)
    assert bool(lowering.lowered(FLASH)) == has_kernel


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_of_torchs_own_without_a_backward(build, lowering, mode):
    layer = torch.nn.MultiheadAttention(8, 2)

    def fn(x):
        with mode():
            return layer(x, x, x, need_weights=False)[0].sin()

    x = torch.randn(5, 2, 8)
    assert_close(build(fn, [x])(x), fn(x))
    assert [args[-1] for args in lowering.captured(attention.FORWARD)] == [[]]


def test_each_call_keeps_its_own_choice_of_kernel_and_type(build, lowering):
    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = attend(x, x, x)
        with torch.autocast("cpu", torch.bfloat16):
            return attend(y, x, x)

    args = [leaf(*SHAPE)]
    function = build(fn, args)
    assert_close(function(*args), fn(*args))
    gradients = [torch.autograd.grad(f(*args).sum(), args)[0].bfloat16() for f in (function, fn)]
    assert_close(*gradients)
    assert len(lowering.captured(attention.FORWARD)) == 2
    assert [meta["val"][0].dtype for meta in lowering.lowered(FLASH)] == [torch.bfloat16]


@pytest.mark.sampled
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_dynamic_sizes(build, lowering, dropout):
    fn = functools.partial(attend, dropout_p=dropout)
    function = build(lambda q, k, v: fn(q, k, v), [leaf(*SHAPE) for _ in "qkv"], dynamic=True)
    for length in (5, 7):
        assert_as_eager(function, fn, [leaf(2, 4, length, 8) for _ in "qkv"])
    assert lowering.captured(attention.BACKWARD)


def overwrite(dropout):
    def fn(x):
        return F.scaled_dot_product_attention(x.sin(), x, x, dropout_p=dropout).add_(x).cos()

    return fn


def test_a_result_that_eager_does_not_save_may_be_overwritten(build, lowering):
    fn, args = overwrite(0.5), [leaf(*SHAPE)]
    assert_as_eager(build(fn, args), fn, args)
    assert not lowering.captured(attention.BACKWARD), "it would read the overwritten result"


def test_a_result_that_eager_saves_may_not(tmp_path):
    fn, x = overwrite(0.0), leaf(*SHAPE)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        Compiled(fn)(x).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        remelt.export(fn, [x], tmp_path / "program.remelt", training=True)


def penalty(x, bias):
    y = attend(x, x * 2, x.cos(), bias, dropout_p=0.5)
    gradient, _ = torch.autograd.grad(y.square().sum(), (x, bias), create_graph=True)
    return y + gradient.square()


@pytest.mark.long
def test_a_second_derivative_within_a_bundle(tmp_path):
    args, path = [leaf(*SHAPE), leaf(5, 5)], tmp_path / "program.remelt"
    remelt.export(penalty, args, path, training=True)
    assert_as_eager(remelt.runtime.load(path), penalty, args)
    with pytest.raises(NotImplementedError, match="attention has no second derivative"):
        remelt.export(penalty, args, path, training=True, target="cuda:sm_90")


@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_a_selective_checkpoint_is_asked_about_atens_operator(lowering, policy):
    def choose(ctx, op, *args, **kwargs):
        return checkpoint.CheckpointPolicy[policy if op is FLASH else "PREFER_RECOMPUTE"]

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, choose)

    def fn(x):
        return checkpoint.checkpoint(attend, x, x, x, use_reentrant=False, context_fn=contexts)

    assert_as_eager(Compiled(fn), fn, [leaf(*SHAPE)])
    assert len(lowering.captured(attention.FORWARD)) == 1
    assert [meta["recompute"].name for meta in lowering.lowered(FLASH)] == [policy]


def in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: attend(x, x, x), lambda x: attend(x, x, -x), (x,))


def under_grad(x):
    return torch.func.grad(lambda x: attend(x, x, x).square().sum())(x.detach())


@pytest.mark.parametrize("fn", [in_a_branch, under_grad])
def test_what_has_rules_only_for_aten_gets_atens_operators(lowering, fn):
    compiled = Compiled(fn)
    assert_as_eager(compiled, fn, [leaf(*SHAPE)])
    assert compiled.report.kernels and not lowering.captured(attention.FORWARD)


def test_saved_tensors_hooks_get_what_aten_saves(tmp_path):
    def fn(x, scale):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x * scale, lambda x: x):
            return F.scaled_dot_product_attention(x, x, x).sum(-1)

    args, path = [leaf(*SHAPE), torch.tensor(0.9)], tmp_path / "program.remelt"
    remelt.export(fn, args, path, training=True)
    assert_as_eager(remelt.runtime.load(path), fn, args)


def test_a_batch_of_gradients_has_a_bundle_traced_with_atens_operators(tmp_path):
    def fn(x):
        rows = torch.autograd.functional.jacobian(
            lambda x: attend(x, x, x).sum((1, 2)), x, vectorize=True
        )
        return rows.sum(1) * x

    args, path = [leaf(1, 2, 3, 4)], tmp_path / "program.remelt"
    remelt.export(fn, args, path, training=True)
    assert_as_eager(remelt.runtime.load(path), fn, args)


@pytest.mark.parametrize("is_operand", [True, False], ids=["operands", "only the gradient"])
def test_a_tensor_subclass(is_operand):
    def fn(x, pair):
        y = x * pair if is_operand else x
        return attend(y, y, y) * pair

    compiled, x, pair = Compiled(fn), leaf(*SHAPE), TwoTensor(torch.randn(8), torch.randn(8))
    ours, eagers = (torch.autograd.grad(f(x, pair).sum(), x)[0] for f in (compiled, fn))
    assert_close(ours.b, eagers.b)
    assert compiled.report.kernels and not compiled.report.fallbacks


@pytest.mark.long
def test_tracing_again_repeats_no_write_and_leaves_no_mode_behind(recwarn):
    def fn(x, count):
        count.add_(1)
        product, wide = x @ x.mT, x.double()  # autocast would change the first alone
        with torch.autocast("cpu"):
            return product, penalty(wide, wide[0, 0, :, :5]).float() * count

    compiled = Compiled(fn)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_as_eager(compiled, fn, [leaf(*SHAPE), torch.ones(())])
    assert compiled.graphs == 1 and compiled.report.kernels
    assert not any("whole graph" in each.op for each in compiled.report.fallbacks)
    assert not [each for each in recwarn if "Error detected" in str(each.message)]
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_bundle_names_the_line_that_calls_attention(tmp_path, target):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).sin()

    remelt.export(Layer(), [torch.randn(SHAPE)], tmp_path / "program.remelt", target=target)
    steps = bundle.read(tmp_path / "program.remelt").manifest["plans"]["forward"]["steps"]
    line = Layer.forward.__code__.co_firstlineno + 1
    assert {step["source"] for step in steps if "source" in step} == {f"test_attention.py:{line}"}
