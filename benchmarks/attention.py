"""Time attention of drawn lengths, head sizes, groups and masks beside eager's.

    python benchmarks/attention.py [--seed 0] [--count 40] [--dtype float32] [--infer]

Each is a call of `scaled_dot_product_attention`, and unless `--infer` is given also its backward.
Eager's time includes what `torch.compile` itself adds to a call, so that tiny ones compare kernels.
"""

import argparse
import random
import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from products import medians
from speed import keep_freed_memory

LONGEST, MOST_FLOPS, MOST_SCORES = 8192, 3e10, 1 << 26
MASKS = ("none", "causal", "padding", "window", "bias", "dropout")


class Problem(NamedTuple):
    batch: int
    heads: int
    group: int  # heads that share a key
    queries: int
    keys: int
    size: int
    mask: str

    def __str__(self):
        heads = f"{self.heads}" if self.group == 1 else f"{self.heads}/{self.heads // self.group}"
        return f"{self.batch} x {heads} x {self.queries} x {self.keys} x {self.size}, {self.mask}"

    def build(self, dtype, trains):
        shared = self.heads // self.group
        shapes = (self.queries, self.heads), (self.keys, shared), (self.keys, shared)
        leaves = [torch.randn(self.batch, *s, self.size, dtype=dtype) for s in shapes]
        gaps = (
            torch.arange(self.queries)[:, None] + self.keys - self.queries - torch.arange(self.keys)
        )
        lengths = torch.randint(self.keys // 2 + 1, self.keys + 1, (self.batch, 1, 1, 1))
        masks = {
            "padding": lambda: torch.arange(self.keys) < lengths,
            "window": lambda: gaps.abs() < 128,
            "bias": lambda: torch.randn(self.heads, self.queries, self.keys, dtype=dtype)[None],
        }
        mask = masks.get(self.mask, lambda: None)()
        dropout, is_causal = 0.1 if self.mask == "dropout" else 0.0, self.mask == "causal"

        def attend(q, k, v, mask):
            heads = (x.transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(*heads, mask, dropout, is_causal, enable_gqa=True)
            return out.transpose(1, 2).flatten(2)

        return attend, [x.requires_grad_(trains) for x in leaves], mask


def draw(rng):
    while True:
        keys, group = round(LONGEST ** rng.random()), rng.choice([1, 1, 2, 4])
        queries = rng.choice([keys, keys, 1, round(LONGEST ** rng.random())])
        batch, heads = round(64 ** rng.random()), group * rng.randint(1, 12 // group)
        size = rng.choice([8, 16, 20, 32, 40, 64, 64, 80, 96, 128, 256])
        scores = batch * heads * queries * keys
        elements = batch * heads * (queries + keys) * size
        if 4 * scores * size <= MOST_FLOPS and max(scores, 4 * elements) <= MOST_SCORES:
            return Problem(batch, heads, group, queries, keys, size, rng.choice(MASKS))


def measure(problem, dtype, trains):
    torch._dynamo.reset()
    attend, leaves, mask = problem.build(dtype, trains)
    upstream = torch.randn(
        problem.batch, problem.queries, problem.heads * problem.size, dtype=dtype
    )

    def step(backend):
        function = torch.compile(attend, backend=backend, dynamic=False)
        if not trains:
            return lambda: function(*leaves, mask)
        return lambda: torch.autograd.grad(function(*leaves, mask), leaves, upstream)

    return medians([step("remelt"), step("eager")], seconds=0.2, rounds=3)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument(
        "--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32"
    )
    parser.add_argument("--infer", action="store_true", help="the forward alone")
    options = parser.parse_args()
    keep_freed_memory()
    rng, speeds = random.Random(options.seed), {}
    print("| batch x heads x queries x keys x size | ms | speed / eager |\n|---|--:|--:|")
    for problem in [draw(rng) for _ in range(options.count)]:
        ours, eagers = measure(problem, getattr(torch, options.dtype), not options.infer)
        speeds[problem] = eagers / ours
        print(f"| {problem} | {ours * 1e3:.3f} | {speeds[problem]:.2f} |", flush=True)
    slowest, mean = min(speeds, key=speeds.get), statistics.geometric_mean(speeds.values())
    below = sum(speed < 1 for speed in speeds.values())
    print(f"\nSpeed / eager: geometric mean {mean:.2f}, lowest {speeds[slowest]:.2f} ({slowest})")
    print(f"{below} of {len(speeds)} are slower than eager")


if __name__ == "__main__":
    main()
