"""Attention of drawn sizes and forms, beside the same written out in f64."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support.products import Generated

MASKS = ("none", "causal", "padding", "window", "holes", "bias", "trained bias")
# Of the largest element: the result is rounded once, and 16-bit forms round some steps before it.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Case:
    batch: int = 2
    heads: int = 2
    group: int = 1
    queries: int = 70
    keys: int = 70
    size: int = 24
    value_size: int = 24
    mask: str = "none"
    dropout: float = 0.0
    is_by_hand: bool = False
    is_transposed: bool = False  # the heads lie side by side, as in a projection
    dtype: torch.dtype = torch.float32

    def arguments(self):
        def tensor(heads, length, size):
            if self.is_transposed:
                return torch.randn(self.batch, length, heads, size).transpose(1, 2)
            return torch.randn(self.batch, heads, length, size)

        sides = self.keys, self.heads // self.group
        found = [tensor(self.heads, self.queries, self.size)]
        found += (tensor(sides[1], sides[0], size) for size in (self.size, self.value_size))
        return [*(x.to(self.dtype).requires_grad_() for x in found), self._mask()]

    def _mask(self):
        queries, keys = torch.arange(self.queries)[:, None], torch.arange(self.keys)
        if self.mask == "padding":
            return keys < torch.randint(1, self.keys + 1, (self.batch, 1, 1, 1))
        if self.mask == "window":
            return (queries * self.keys // self.queries - keys).abs() < 20
        if self.mask == "holes":  # whole blocks, and every fifth query sees nothing
            is_seen = (queries // 50 + keys // 50) % 2 == 0
            return is_seen | (keys == 0) if self.is_by_hand else is_seen & (queries % 5 > 0)
        if self.mask.endswith("bias"):
            bias = torch.randn(1, self.heads, self.queries, self.keys, dtype=self.dtype)
            return bias.requires_grad_(self.mask == "trained bias")
        return None

    def __call__(self, q, k, v, mask):
        if self.is_by_hand:
            return F.dropout(self.logits(q, k, mask).softmax(-1), self.dropout) @ self.repeated(v)
        is_causal = self.mask == "causal"
        return F.scaled_dot_product_attention(
            q, k, v, mask, self.dropout, is_causal, enable_gqa=True
        )

    def repeated(self, x):
        return x.repeat_interleave(self.group, 1) if self.group > 1 else x

    def logits(self, q, k, mask):
        scores = q @ self.repeated(k).mT * self.size**-0.5
        if self.mask == "causal":
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        if mask is None:
            return scores
        return scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask

    def exactly(self, *arguments):
        q, k, v, mask = (
            x.double() if x is not None and x.is_floating_point() else x for x in arguments
        )
        logits = self.logits(q, k, mask)
        is_empty = logits.amax(-1, keepdim=True) == -math.inf
        weights = logits.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        kept = F.dropout(torch.ones(weights.shape, dtype=torch.float64), self.dropout)
        return weights * kept @ self.repeated(v)


def draw(rng):
    def length():
        return rng.choice([rng.randint(32, 100), rng.randint(100, 500), rng.choice([48, 192, 384])])

    group, size = rng.choice([1, 1, 2, 3]), rng.choice([1, 3, 8, 20, 32, 64, 72, 130])
    return Case(
        batch=rng.randint(1, 2),
        heads=group * rng.randint(1, 2),
        group=group,
        queries=length(),
        keys=length(),
        size=size,
        value_size=rng.choice([size, size, rng.randint(1, 90)]),
        mask=rng.choice(MASKS),
        dropout=rng.choice([0.0, 0.0, 0.25]),
        is_by_hand=rng.random() < 0.3,
        is_transposed=rng.random() < 0.5,
        dtype=rng.choice([torch.float32, *TOLERANCES]),
    )


def step(function, arguments):
    """The result and the gradients, with the same random numbers each time."""
    torch.manual_seed(1)
    result = function(*arguments)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    leaves = [x for x in arguments if x is not None and x.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]


def assert_near(got, expected):
    for mine, exact in zip(got, expected, strict=True):
        scale = max(float(exact.detach().abs().max()), 1e-2)
        tolerance = TOLERANCES[mine.dtype] * scale
        torch.testing.assert_close(mine.double(), exact.double(), rtol=0, atol=tolerance)


def kernels(compiled):
    """The phase of each attention that is a kernel."""
    return [each.phase for each in compiled.report.attention if each.kernel]


def check_case(case, target="cpu", dynamic=False, fence="after", others=()):
    """It is one kernel each way, near the exact result, and alike on any number of threads.

    With dynamic sizes, the `others` are cases that the same code then runs.
    """
    compiled = Generated(case.__call__, target, dynamic, fence)
    for each in (case, *others):
        arguments = each.arguments()
        compiled.threads = 1
        got = step(compiled, arguments)
        assert_near(got, step(each.exactly, arguments))
        compiled.threads = 3
        assert all(map(torch.equal, got, step(compiled, arguments)))
    assert kernels(compiled)[:2] == ["forward", "backward"], compiled.report.attention
    assert not compiled.report.fallbacks
    return compiled
