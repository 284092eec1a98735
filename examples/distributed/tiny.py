"""The small transformer that the distributed examples train, once eagerly and once compiled."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH, STEPS = 96, 48, 4, 12, 4, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def train(model, seed):
    """The losses of learning one batch by heart. Ranks with the same `seed` have the same batch."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, foreach=False)
    losses = []
    for _ in range(STEPS):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(run, backend="remelt"):
    """`run(compile_)` trains a fresh model and gives its losses. Both ways must give the same."""
    eager = run(lambda module: module)
    compiled = run(lambda module: module.compile(backend=backend) or module)
    torch.testing.assert_close(compiled, eager, rtol=1e-5, atol=0)
    assert compiled[-1] < 0.9 * compiled[0], "it has learnt nothing"
    return eager, compiled


def main(run):
    dist.init_process_group("gloo")
    losses = compare(run)
    if dist.get_rank() == 0:
        print("step     eager    remelt")
        for step, (eager, compiled) in enumerate(zip(*losses, strict=True)):
            print(f"{step:4} {eager:9.5f} {compiled:9.5f}")
    dist.destroy_process_group()
