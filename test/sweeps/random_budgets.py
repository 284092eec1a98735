"""Random models, budgets and batch sizes. No call that is accepted may pass its budget.

python -m sweeps.random_budgets FIRST COUNT
"""

import logging
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

from support.stacks import measured_peak
from sweeps.seeds import sweep

WIDTH, LENGTH = 32, 16


class Part(nn.Module):
    """A function of the activations and of some layers."""

    def __init__(self, fn, *layers):
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x):
        return x + self.fn(x, *self.layers)


def _attend(x, qkv):
    parts = qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)


def _convolve(x, convolution):
    return convolution(x.mT.unflatten(-1, (4, 4))).relu().flatten(2).mT


def _branch(x, up, down):
    def large(x):
        return down(up(x).tanh())

    return torch.cond(x.detach().square().sum() > 0, large, torch.sin, (x,))


def _broken(x, layer):
    y = layer(x).sin()
    torch._dynamo.graph_break()
    return layer(y).tanh()


def _linear(factor=1):
    return nn.Linear(WIDTH, factor * WIDTH)


PARTS = {
    "mlp": lambda: Part(
        lambda x, up, down: down(F.gelu(up(x))), _linear(4), nn.Linear(4 * WIDTH, WIDTH)
    ),
    "norm": lambda: Part(lambda x, a, b: b(a(x)), nn.LayerNorm(WIDTH), _linear()),
    "dropout": lambda: Part(lambda x, a: F.dropout(a(x).relu()), _linear()),
    "attention": lambda: Part(_attend, _linear(3)),
    "convolution": lambda: Part(_convolve, nn.Conv2d(WIDTH, WIDTH, 3, padding=1)),
    "library": lambda: Part(_convolve, nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=4)),
    "aten": lambda: Part(lambda x, a: a(x).sort(1).values.logcumsumexp(-1), _linear()),
    "branch": lambda: Part(_branch, _linear(8), nn.Linear(8 * WIDTH, WIDTH)),
    "break": lambda: Part(_broken, _linear()),
}


def check_seed(seed):
    """Gives the names of the parts, and for each batch the share of the budget that it took."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    names = rng.choices(list(PARTS), [3, 2, 2, 2, 1, 1, 1, 1, 1], k=rng.randint(2, 4))
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    body = nn.Sequential(*(PARTS[name]() for name in names)).to(dtype)
    head = nn.Linear(WIDTH, rng.choice([8, 512])).to(dtype)

    def loss(x):
        logits = head(body(x)).flatten(0, 1)
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    batches = [torch.randn(n, LENGTH, WIDTH, dtype=dtype) for n in rng.sample(range(8, 200), 3)]
    leaves = [*body.parameters(), *head.parameters()]
    budget = int(measured_peak(loss, leaves, max(batches, key=len)) * rng.uniform(0.2, 0.9))
    compiled = torch.compile(loss, backend="remelt", options={"memory_budget": budget})
    shares = []
    for x in batches:
        try:
            peak = measured_peak(compiled, leaves, x)
        except Exception as error:
            if "cannot be met" not in str(error):
                raise
            shares.append(None)
            continue
        assert peak <= budget, f"{names} took {peak} of {budget} at {len(x)}"
        shares.append(round(peak / budget, 2))
    return names, shares


def main(first, count):
    logging.disable(logging.WARNING)
    return sweep(first, count, lambda seed: print(f"seed {seed}:", *check_seed(seed), flush=True))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
