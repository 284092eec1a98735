"""Seeded random programs with collectives, against eager. Ranks differ in how they compile them.

python -m sweeps.random_collectives FIRST COUNT [RANKS]
"""

import random
import sys

import torch
import torch.distributed as dist

from support import collective_programs
from support.compiled import Compiled, agree
from support.ranks import Ranks


def run(seed):
    rank = dist.get_rank()
    private = random.Random(f"{seed} {rank}")
    program, args = collective_programs.generate(seed, private)
    options = {"memory_budget": private.choice([None, 0]), "dynamic": private.random() < 0.3}
    options["overlap_collectives"] = private.random() < 0.8
    options["bucket_collectives"] = has_buckets = seed % 2 == 0
    torch._dynamo.reset()
    compiled = Compiled(program, **options)
    agree(compiled, program, args)
    if not has_buckets:
        agree(compiled if rank else program, program, args)
    assert compiled.graphs == 1 and not compiled.report.fallbacks, str(compiled.report)
    return sorted((c.phase, c.kind, c.bucket) for c in compiled.report.collectives)


def check(ranks, size, seed):
    first, *others = ranks.run(size, run, seed)
    assert first and all(other == first for other in others)


if __name__ == "__main__":
    start, count, size = (*map(int, sys.argv[1:]), 2)[:3]
    pool, failures = Ranks(), 0
    for seed in range(start, start + count):
        try:
            check(pool, size, seed)
        except AssertionError as error:
            failures += 1
            print(f"seed {seed}: {error}", flush=True)
    sys.exit(f"{failures} of {count} failed" if failures else None)
