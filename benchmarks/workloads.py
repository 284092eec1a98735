"""The programs that we measure. Each function builds `(callable, arguments)`.

BLOCKS are the memory-bound pieces of real networks; `shrink` divides their batch. MODELS are
Hugging Face architectures at their published widths, with random weights and few enough layers
for two cores, and MORE_MODELS are of other kinds. TINY ones are for checking results.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.before, self.after = before, after

    def forward(self, x, skip):
        return self.after(self.before(x) + skip)


def bias_gelu(shrink=1):
    return (lambda x, bias: F.gelu(x + bias)), (leaf(2048 // shrink, 3072), leaf(3072))


def dropout_add_layer_norm(shrink=1):
    rows = 4096 // shrink
    return Residual(nn.Dropout(0.1), nn.LayerNorm(768)), (leaf(rows, 768), leaf(rows, 768))


def add_rms_norm(shrink=1, dtype=torch.float32):
    def block(x, skip, weight):
        h = (x + skip).float()
        return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    shapes = (4096 // shrink, 1024), (4096 // shrink, 1024), (1024,)
    return block, tuple(leaf(*shape, dtype=dtype) for shape in shapes)


def swiglu(shrink=1):
    def block(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return block, (leaf(1024 // shrink, 5632),)


def masked_softmax(shrink=1):
    def block(scores, mask):
        return (scores * 0.125).masked_fill(mask, float("-inf")).softmax(-1)

    mask = torch.ones(250, 250, dtype=torch.bool).triu(1)
    return block, (leaf(8 // shrink, 12, 250, 250), mask)


def cross_entropy(shrink=1):
    rows = 512 // shrink
    return (lambda x, y: F.cross_entropy(x, y)), (leaf(rows, 50257), torch.randint(50257, (rows,)))


def batch_norm_relu(shrink=1, layout=torch.contiguous_format):
    images = (torch.randn(32 // shrink, 64, 56, 56).to(memory_format=layout) for _ in range(2))
    return Residual(nn.BatchNorm2d(64), nn.ReLU()), tuple(x.requires_grad_() for x in images)


def group_norm_silu(shrink=1):
    return nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU()), (leaf(4, 320, 64 // shrink, 64),)


def rotary(shrink=1):
    def block(q, cos, sin):
        q = q.transpose(1, 2)
        return q * cos + torch.cat((-q[..., 32:], q[..., :32]), -1) * sin

    return block, (leaf(8 // shrink, 512, 16, 64), torch.randn(512, 64), torch.randn(512, 64))


def transpose_add(shrink=1):
    side = 2000 // shrink // 8 * 8
    return (lambda a, b: (a + b.t()).relu()), (leaf(side, side), leaf(side, side))


def adamw_step(shrink=1):
    def step(parameters, gradients, means, squares):
        for p, g, m, v in zip(parameters, gradients, means, squares, strict=True):
            p.mul_(1 - 1e-5)
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)
        return parameters[0].sum()

    shapes = [(768 // shrink, 768), (768,), (3072 // shrink, 768), (3072,)] * 3
    return step, tuple([torch.rand(shape) for shape in shapes] for _ in range(4))


def small_lstm_cell(shrink=1):
    def cell(gates, state):
        i, f, g, o = gates.chunk(4, 1)
        return o.sigmoid() * (f.sigmoid() * state + i.sigmoid() * g.tanh()).tanh()

    return cell, (leaf(8, 512), leaf(8, 128))


BLOCKS = {
    "bias_gelu": bias_gelu,
    "dropout_add_layer_norm": dropout_add_layer_norm,
    "add_rms_norm": add_rms_norm,
    "add_rms_norm_bf16": partial(add_rms_norm, dtype=torch.bfloat16),
    "swiglu": swiglu,
    "masked_softmax": masked_softmax,
    "cross_entropy": cross_entropy,
    "batch_norm_relu": batch_norm_relu,
    "batch_norm_relu_nhwc": partial(batch_norm_relu, layout=torch.channels_last),
    "group_norm_silu": group_norm_silu,
    "rotary": rotary,
    "transpose_add": transpose_add,
    "adamw_step": adamw_step,
    "small_lstm_cell": small_lstm_cell,
}


class Loss(nn.Module):
    """A Hugging Face model as a function from inputs and labels to its loss."""

    def __init__(self, architecture, **settings):
        import transformers

        super().__init__()
        model = getattr(transformers, architecture)
        self.model = model(model.config_class(**settings))
        if architecture.startswith("GPT2"):  # the default logs a warning, which breaks the graph
            self.model.loss_type = "ForCausalLM"

    def forward(self, inputs, labels):
        return self.model(inputs, labels=labels).loss


def _language_model(architecture, tokens, **settings):
    ids = torch.randint(settings["vocab_size"], tokens)
    return Loss(architecture, use_cache=False, **settings), (ids, ids)


def gpt2(tokens=(2, 256), **settings):
    settings = {"vocab_size": 50257, "n_layer": 6} | settings
    return _language_model("GPT2LMHeadModel", tokens, **settings)


def llama(tokens=(2, 256), **settings):
    defaults = {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    }
    return _language_model("LlamaForCausalLM", tokens, **defaults | settings)


def _encoder(architecture, width, heads, **settings):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    return Loss(architecture, num_hidden_layers=6, **sizes, **settings)


def minilm():
    model = _encoder("BertForSequenceClassification", 384, 12)
    return model, (torch.randint(30522, (8, 128)), torch.randint(2, (8,)))


def vit():
    model = _encoder("ViTForImageClassification", 192, 3, num_labels=10)
    return model, (torch.randn(8, 3, 224, 224), torch.randint(10, (8,)))


def resnet18(side=224, **settings):
    defaults = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
    model = Loss("ResNetForImageClassification", layer_type="basic", **defaults | settings)
    return model, (torch.randn(8, 3, side, side), torch.randint(10, (8,)))


MODELS = {build.__name__: build for build in (gpt2, minilm, llama, vit, resnet18)}


class UNet(nn.Module):
    """Three levels, which pool on the way down and have transposed convolutions on the way up."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def twice(inputs, width):
            pairs = (inputs, width), (width, width)
            parts = (
                (nn.Conv2d(*x, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for x in pairs
            )
            return nn.Sequential(*(layer for part in parts for layer in part))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        self.rise = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, image):
        skips = [self.down[0](image)]
        for level in self.down[1:]:
            skips.append(level(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for rise, level in zip(self.rise, self.up, strict=True):
            x = level(torch.cat([rise(x), skips.pop()], 1))
        return F.mse_loss(self.head(x), image)


def unet():
    return UNet(), (torch.randn(4, 3, 128, 128),)


def _classifier(architecture, **settings):
    model = Loss(f"{architecture}ForImageClassification", num_labels=10, **settings)
    return model, (torch.randn(8, 3, 224, 224), torch.randint(10, (8,)))


def t5():
    settings = {"num_layers": 3, "vocab_size": 32128, "decoder_start_token_id": 0}
    return _language_model("T5ForConditionalGeneration", (4, 128), **settings)


def whisper():
    model = Loss(
        "WhisperForConditionalGeneration", encoder_layers=2, decoder_layers=2, use_cache=False
    )
    return model, (torch.randn(2, 80, 3000), torch.randint(51865, (2, 64)))


MORE_MODELS = {
    "unet": unet,
    "mobilenet": partial(_classifier, "MobileNetV2"),
    "convnext": partial(_classifier, "ConvNext", depths=[1, 1, 3, 1]),
    "t5": t5,
    "whisper": whisper,
}


class Features(nn.Module):
    """A Hugging Face model as a function from one tensor to its first result."""

    def __init__(self, family, **settings):
        import transformers

        super().__init__()
        config = getattr(transformers, f"{family}Config")(**settings)
        self.model = getattr(transformers, f"{family}Model")(config)
        for module in self.modules():  # or the activations of a deep network would die away
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, nn.BatchNorm2d):
                nn.init.ones_(module.weight)

    def forward(self, inputs):
        return self.model(inputs)[0]


_SMALL = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}


def _embedder(*shape):
    return Features("Bert", num_attention_heads=12, **_SMALL), torch.randint(30522, shape)


def _backbone(family, **settings):
    return Features(family, **settings), torch.randn(1, 3, 224, 224)


# For inference. Each gives a model and its one argument.
SERVED = {
    "embed_query": partial(_embedder, 1, 16),
    "embed_passages": partial(_embedder, 8, 128),
    "vit": partial(_backbone, "ViT", num_attention_heads=6, **_SMALL),
    "resnet50": partial(_backbone, "ResNet"),
    "convnext": partial(_backbone, "ConvNext"),
    "mobilenet": partial(_backbone, "MobileNetV2"),
    "efficientnet": partial(_backbone, "EfficientNet", **_B0),
}

_NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
_SMALL_VOCABULARY = {"vocab_size": 211, "bos_token_id": 0, "eos_token_id": 0}
TINY = {
    "tiny_gpt2": partial(
        gpt2, (3, 24), n_layer=2, n_embd=64, n_head=2, **_SMALL_VOCABULARY, **_NO_DROPOUT
    ),
    "tiny_llama": partial(
        llama,
        (3, 24),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        **_SMALL_VOCABULARY,
    ),
    "tiny_resnet": partial(resnet18, 32, depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8),
}

# Activations outweigh weights here.
deep_llama = partial(
    llama,
    (8, 256),
    vocab_size=2048,
    hidden_size=256,
    intermediate_size=704,
    num_hidden_layers=12,
    num_attention_heads=4,
    num_key_value_heads=4,
    tie_word_embeddings=False,
)
