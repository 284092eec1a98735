"""Exporting as a server needs it: keywords, sizes of 1, a decoder, and quantised weights."""

import runpy
import sys
from collections import UserDict
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.testing import assert_close

import remelt
from remelt.runtime import load
from remelt.runtime.bundles import bundle
from remelt.tools import inspect_bundle

from support.compiled import Compiled

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "served.remelt"


def kernels_of(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name[8:] for event in profile.events() if event.name.startswith("remelt::")]


def masked(ids, scale=1.0, mask=None, **others):
    return (ids * mask).sum(1) * scale + others["bias"]


@pytest.mark.parametrize("as_args", [False, True])
def test_keyword_arguments(path, as_args):
    def tokens(batch):
        ids, mask = torch.randn(2, batch, 5)
        return UserDict(bias=torch.randn(()), mask=mask, ids=ids)

    shapes = {"ids": {0: Dim("batch")}, "mask": {0: Dim("batch")}, "bias": None}
    if as_args:
        remelt.export(masked, tokens(3), path, dynamic_shapes=shapes)
    else:
        ids, rest = tokens(3)["ids"], {"bias": torch.ones(()), "mask": torch.ones(3, 5)}
        remelt.export(masked, (ids,), path, kwargs=rest, dynamic_shapes=shapes)
    given = tokens(7)
    assert_close(load(path)(**given), masked(**given))
    with pytest.raises(TypeError, match=r"do not fit.*multiple values"):
        remelt.export(masked, (given["ids"],), path, kwargs=given)


@pytest.mark.sampled
@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("training", [False, True])
def test_a_dynamic_batch_may_be_one(path, example, training, caplog):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).train(training)
    shapes = ({0: Dim("batch", min=1, max=64)},)
    remelt.export(
        model, (torch.randn(example, 5, 16),), path, training=training, dynamic_shapes=shapes
    )
    assert "the bundle needs" not in caplog.text
    module = load(path)
    for batch in (1, 2, 9):
        x = torch.randn(batch, 5, 16)
        results = [each(x) for each in (module, model)]
        assert_close(*(y.detach() for y in results), rtol=1e-4, atol=1e-4)
        if training:
            pairs = zip(results, (module, model), strict=True)
            found = [torch.autograd.grad(y[0, 0, 0], each.linear1.weight) for y, each in pairs]
            assert_close(*found, rtol=1e-4, atol=1e-4)


def test_each_size_of_one_takes_its_own_branch(path):
    def fn(x):
        return x + (1 if x.shape[0] == 1 else 2) + (10 if x.shape[1] > 1 else 20)

    remelt.export(fn, (torch.ones(2, 3),), path, dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    for shape in [(1, 1), (1, 4), (4, 1), (4, 5)]:
        assert_close(load(path)(torch.zeros(shape)), fn(torch.zeros(shape)))
    assert "Forward if x.shape[1] is 1 and x.shape[0] is 1" in inspect_bundle.describe(path)


def test_sizes_that_turn_out_to_be_equal_are_one_together(path):
    def fn(a, b):
        return torch.cat([a, b], 1).sum(1, keepdim=True).squeeze()

    remelt.export(fn, tuple(torch.ones(2, 3, 4)), path, dynamic_shapes=({0: Dim.DYNAMIC},) * 2)
    assert_close(load(path)(*torch.ones(2, 1, 4)), fn(*torch.ones(2, 1, 4)))


def test_a_size_of_one_at_which_the_program_fails_is_refused(path, caplog):
    shapes = ({0: Dim("batch")},)
    remelt.export(nn.BatchNorm1d(4), (torch.randn(3, 4),), path, dynamic_shapes=shapes)
    assert "no variant for a size of 1, at which the program fails (Expected more" in caplog.text
    with pytest.raises(ValueError, match=r"2 or more|holds only where"):
        load(path)(torch.randn(1, 4))


def test_a_decoder_is_one_bundle_with_its_cache(path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES)])
    config = transformers.LlamaConfig(
        vocab_size=500,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=6,
        num_key_value_heads=2,
    )
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(500, (1, 40))
    runpy.run_path(str(EXAMPLES / "export_decoder.py"))["export"](model, path, context=1024)
    weights = bundle.read(path).sections["weights"]
    assert len(weights) < 1.05 * sum(x.nbytes for x in model.parameters())

    decoder, expected = load(path), model(tokens).logits[0].detach()
    for cache in (decoder.keys0, decoder.values0):
        cache[:, :, 96:] = torch.nan  # which would show if it were read
    address = decoder.keys0.data_ptr()
    for start, stop in [(0, 30), (30, 31), (31, 32), (32, 39), (39, 40)]:
        assert_close(decoder(tokens[:, start:stop])[0], expected[stop - 1], rtol=1e-4, atol=1e-4)
    assert decoder.length == 40 and decoder.keys0.data_ptr() == address

    (variant,) = bundle.read(path).manifest["variants"]
    steps = variant["plans"]["forward"]["steps"]
    assert not [step for step in steps if step["op"] == "call"]
    sizes = [torch.Size(step["out"]["shape"]).numel() for step in steps if step["op"] == "empty"]
    assert max(sizes) < decoder.keys0.numel() / 4, "the cache is copied"
    decoder.length.fill_(1024)
    with pytest.raises(IndexError):
        decoder(tokens[:, :1])


def test_generate_takes_a_compile_config():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.arange(3, 9)[None]
    settings = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 0}
    expected, found = model.generate(prompt, **settings), []
    compiling = transformers.CompileConfig(backend="remelt", fullgraph=True)
    compiling._compile_all_devices = True  # else it compiles only for an accelerator
    settings |= {"cache_implementation": "static", "compile_config": compiling}
    assert kernels_of(lambda: found.append(model.generate(prompt, **settings)))
    assert found[0].equal(expected)


class Quantised(torch.Tensor):
    """A wrapper in torchao's manner."""

    def __new__(cls, whole, scale):
        return torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=scale.dtype)

    def __init__(self, whole, scale):
        self.whole, self.scale = whole, scale

    def __tensor_flatten__(self):
        return ["whole", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantised(inner["whole"], inner["scale"])

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            x, weight, bias = args
            return x @ weight.whole.t().to(x.dtype) * weight.scale + bias
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.detach.default
        return Quantised(args[0].whole, args[0].scale)


def quantised_layer():
    layer = nn.Linear(256, 320)
    weight = Quantised(torch.randint(-128, 128, (320, 256), dtype=torch.int8), torch.rand(320) / 99)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def test_a_wrapper_is_stored_as_its_parts(path):
    layer, other, x = quantised_layer(), quantised_layer(), torch.randn(1, 256)
    remelt.export(layer, (x,), path)
    module = load(path)
    assert path.stat().st_size < 2 * 320 * 256 and len(kernels_of(lambda: module(x))) == 1
    assert sorted(module.state_dict()) == ["bias", "weight.scale", "weight.whole"]
    assert_close(module(x), layer(x).detach(), rtol=1e-4, atol=1e-4)
    nn.Sequential(module).load_state_dict(nn.Sequential(other).state_dict())
    assert_close(module(x), other(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_torchao_weights_reach_one_kernel(path, bits):
    quantization = pytest.importorskip("torchao.quantization")
    int4 = pytest.importorskip("torchao.prototype.quantization.int4")
    config = quantization.Int8WeightOnlyConfig if bits == 8 else int4.PrototypeInt4WeightOnlyConfig
    model, x = nn.Sequential(nn.Linear(256, 320)), torch.randn(1, 256)
    quantization.quantize_(model, config(set_inductor_config=False))
    remelt.export(model, (x,), path)
    assert not bundle.read(path).manifest["fallbacks"]
    for fn in (load(path), Compiled(model)):
        assert_close(fn(x), model(x), rtol=1e-4, atol=1e-4)
        (kernel,) = kernels_of(lambda fn=fn: fn(x))
        assert kernel.startswith("product")
