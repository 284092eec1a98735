"""Draws programs with collectives. It needs no Remelt."""

import random

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.utils.checkpoint import checkpoint


def _reduced(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD)


def _gathered(x, axis):
    return funcol.all_gather_single(x.contiguous(), axis, dist.group.WORLD)


def _scattered(x, axis):
    return funcol.reduce_scatter_single(x, "sum", axis, dist.group.WORLD)


def _traded(x):
    return funcol.all_to_all_single(x.contiguous(), None, None, dist.group.WORLD)


def _checkpointed(x, y):
    return checkpoint(lambda a, b: (_reduced(a) @ b).tanh(), x, y, use_reentrant=False)


# Each takes two square matrices, and `own`, whose number of rows differs between the ranks.
STEPS = [
    lambda x, y, own: x.sin() + y,
    lambda x, y, own: x @ y / len(x),
    lambda x, y, own: x.t(),
    lambda x, y, own: x.softmax(1) * y,
    lambda x, y, own: _reduced(x).view(x.shape),
    lambda x, y, own: _reduced(x.t() * y) * 0.5,
    lambda x, y, own: _reduced(x @ y) / len(x),
    lambda x, y, own: _reduced(x.sum(0)).tanh() + y,
    lambda x, y, own: _reduced((own * x[0]).sum(0)).sin() * y,
    lambda x, y, own: _gathered(x, 0)[1 : len(x) + 1] * y,
    lambda x, y, own: _gathered(x.cos(), 1).softmax(1)[:, -len(x) :] + y,
    lambda x, y, own: _scattered(_gathered(x, 1).tanh(), 1) + 1,
    lambda x, y, own: _scattered(x.softmax(1), 1).sum(1) + y,
    lambda x, y, own: _scattered(x @ y, 0).mean(0).sin() * y,
    lambda x, y, own: _traded(x) - y,
    lambda x, y, own: funcol.broadcast(x.detach().contiguous(), 0, dist.group.WORLD) * y,
    lambda x, y, own: _checkpointed(x, y),
]


def generate(seed, private):
    """A program and its arguments. `private` draws what differs between the ranks."""
    shared, rank = random.Random(seed), dist.get_rank()
    count, size = shared.randint(4, 12), shared.choice([6, 12, 18, 258])
    steps = [
        (shared.choice(STEPS), shared.randrange(3 + i), shared.randrange(3 + i))
        for i in range(count)
    ]
    kept = shared.sample(range(3, 3 + count), 3)
    is_training, stored = shared.random() < 0.7, shared.randrange(3, 3 + count)

    def program(a, b, c, own, state):
        values = [a, b, c]
        for step, i, j in steps:
            values.append(step(values[i], values[j], own))
        state.copy_(_reduced(values[stored].detach()))
        return sum(values[i] for i in kept).contiguous()

    torch.manual_seed(seed * 10 + rank)
    a, b, c, state = (torch.randn(size, size, dtype=torch.float64) for _ in range(4))
    own = torch.randn(private.choice([0, 1, 5]), size, dtype=torch.float64)
    return program, (*(x.requires_grad_(is_training) for x in (a, b, c)), own, state)
