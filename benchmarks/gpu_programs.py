"""Programs for the GPU kernels that no library has. Each gives a function and its arguments."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workloads import leaf

_GROUP = 128  # weights that share a scale


def _causal(b, h, i, j):
    return i >= j


def _window(b, h, i, j):
    return (i >= j) & (i - j < 256)


def _alibi(score, b, h, i, j):
    return score + (j - i) * torch.exp2(-(h + 1) / 2)


def _capped(score, b, h, i, j):
    return 30 * torch.tanh(score / 30)


def attention(score_mod, mask_mod, depth, length=2048, heads=(4, 16)):
    devices = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    masks = {x: create_block_mask(mask_mod, None, None, length, length, x) for x in devices}

    def fn(q, k, v):
        return flex_attention(q, k, v, score_mod, masks[q.device.type])

    operands = (leaf(*heads, length, depth, dtype=torch.bfloat16) for _ in range(3))
    return fn, tuple(operands)


ATTENTION = {
    "causal_alibi_64": partial(attention, _alibi, _causal, 64),
    "window_96": partial(attention, None, _window, 96),
    "causal_capped_128": partial(attention, _capped, _causal, 128),
    "causal_256": partial(attention, None, _causal, 256),
}


def _numbers(*shape):
    return torch.randn(shape).to(torch.bfloat16)


def int8(rows, side=4096):
    weights = torch.randint(-128, 128, (side, side), dtype=torch.int8)
    return (
        lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales,
        (_numbers(rows, side), weights, _numbers(side)),
    )


def int4(unpack, dtype, rows, side=4096):
    def fn(x, packed, scales, zeros):
        groups = unpack(packed).reshape(side, -1, _GROUP).to(x.dtype)
        return F.linear(x, ((groups - zeros) * scales).view(side, side))

    packed = torch.randint(256, (side, side // 2), dtype=torch.uint8).view(dtype)
    return fn, (_numbers(rows, side), packed, *(_numbers(side, side // _GROUP, 1) for _ in "sz"))


def _pairs(packed):
    return torch.stack([packed & 15, packed >> 4], -1)


def _halves(packed):
    return torch.cat([packed & 15, packed >> 4], -1)


def _words(packed):
    shifts = torch.arange(0, 32, 4, dtype=packed.dtype, device=packed.device)
    return packed[..., None] >> shifts & 15


DECODING = {
    "int8_1_row": partial(int8, 1),
    "int8_8_rows": partial(int8, 8),
    "int4_pairs_1_row": partial(int4, _pairs, torch.uint8, 1),
    "int4_halves_4_rows": partial(int4, _halves, torch.uint8, 4),
    "int4_words_1_row": partial(int4, _words, torch.int32, 1),
    "int4_words_8_rows": partial(int4, _words, torch.int32, 8),
}
