"""Random heads and losses, run on blocks of rows and compared with eager in f64.

python -m sweeps.random_chains FIRST COUNT [TARGET]
"""

import logging
import random
import sys

import torch
import torch.nn.functional as F

from remelt.pipelines import compiler

from support.compiled import Compiled, agree
from sweeps.seeds import sweep

# Each takes the logits (batch, length, classes), the labels, and a number for each class.
MIDDLES = {
    "scale": lambda z, y, v: (z / 3, y, v),
    "cap": lambda z, y, v: (5 * torch.tanh(z / 5), y, v),
    "bias": lambda z, y, v: (z + v, y, v),
    "shift": lambda z, y, v: (z[:, :-1], y[:, 1:], v),
    "prompt": lambda z, y, v: (z[:, 2:], y[:, 2:], v),
    "fewer_classes": lambda z, y, v: (z[..., :-3], y.clamp(max=len(v) - 4), v[:-3]),
    "more_classes": lambda z, y, v: (F.pad(z, (0, 2), value=-1.0), y, F.pad(v, (0, 2))),
    "halves": lambda z, y, v: (torch.cat([z[..., 9:], z[..., :9] * 2], -1), y, v),
    "by_sequence": lambda z, y, v: (z * (1 + y[:, :1, None] % 3), y, v),
    "by_position": lambda z, y, v: (z + torch.arange(z.shape[1])[:, None] * v / 50, y, v),
    "mask": lambda z, y, v: (z.masked_fill(v > 1.5, -9.0), y, v),
    "centre_rows": lambda z, y, v: (z - z.mean(-1, keepdim=True), y, v),
    "centre_columns": lambda z, y, v: (z - z.mean((0, 1)), y, v),
    "time_first": lambda z, y, v: (z.transpose(0, 1), y.T, v),
}


def _picked(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])[..., 0]


LOSSES = {
    "mean": lambda z, y, v: F.cross_entropy(z.flatten(0, 1), y.flatten(), ignore_index=5),
    "smooth": lambda z, y, v: F.cross_entropy(
        z.transpose(1, 2), y, v.detach().abs(), reduction="sum", label_smoothing=0.2
    ),
    "unreduced": lambda z, y, v: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "weighted": lambda z, y, v: (_picked(z, y) * (y % 4)).sum() / 7,
    "perplexity": lambda z, y, v: (-_picked(z, y).mean() / 5).exp(),
    "focal": lambda z, y, v: ((1 - _picked(z, y).exp()) ** 2 * _picked(z, y)).mean(),
    "by_sequence": lambda z, y, v: F.logsigmoid(_picked(z, y).mean(1)).sum(),
    "indexed": lambda z, y, v: z.flatten(0, 1).softmax(-1)[torch.arange(y.numel()), y.flatten()],
    "entropy": lambda z, y, v: (z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "two_results": lambda z, y, v: (z.logsumexp(-1).square().mean(), z.argmax(-1)),
    "over_rows": lambda z, y, v: z.flatten(0, 1).log_softmax(0)[0].sum() + z.amax((0, 1)).sum(),
    "symmetric": lambda z, y, v: F.cross_entropy(
        z.flatten(0, 1).T, torch.arange(len(v)) % y.numel()
    ),
    "projected": lambda z, y, v: F.gelu(z) @ torch.stack([v, v.cos()], 1),
}


def check_seed(seed, target="cpu"):
    """Gives the names of the program's parts, and how many loops it has."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    middles, loss = rng.sample(list(MIDDLES), rng.randint(0, 3)), rng.choice(list(LOSSES))
    batch, length = rng.choice([(4, 32), (5, 27), (7, 19), (6, 40)])
    width, classes, dynamic = rng.choice([4, 6]), rng.choice([96, 131]), rng.random() < 0.3

    def fn(x, weight, vector, labels):
        state = F.linear(x, weight), labels, vector
        for name in middles:
            state = MIDDLES[name](*state)
        return LOSSES[loss](*state)

    compiled = Compiled(fn, target, dynamic, memory_budget=0)
    for more in (0, 9) if dynamic else (0,):
        shapes = (batch, length + more, width), (classes, width), (classes,)
        leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        agree(compiled, fn, (*leaves, torch.randint(classes, (batch, length + more))))
    assert not compiled.report.fallbacks
    return [*middles, loss], len(compiled.report.loops)


def main(first, count, target="cpu"):
    compiler.VERIFY = True
    logging.disable(logging.WARNING)

    def check(seed):
        parts, loops = check_seed(seed, target)
        print(f"seed {seed}: {loops} loops for {', '.join(parts)}", flush=True)

    return sweep(first, count, check)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
