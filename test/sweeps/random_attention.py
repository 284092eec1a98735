"""Compare attention of drawn sizes and forms with the same written out in f64.

python -m sweeps.random_attention FIRST_SEED COUNT [TARGET ...]
"""

import random
import sys
from dataclasses import replace

import torch

from remelt.pipelines import compiler

from support import attention
from support.products import can_run
from sweeps.seeds import sweep

TARGETS = ("cpu", "cpu", "cpu:znver3", "cpu:x86-64", "cpu:neoverse-n1")


def check_seed(seed, targets):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    case, dynamic = attention.draw(rng), rng.random() < 0.3
    others = (
        [replace(case, queries=rng.randint(2, 300), keys=rng.randint(2, 300))] if dynamic else []
    )
    target, fence = rng.choice(targets), rng.choice(["before", "after"])
    try:
        attention.check_case(case, target, dynamic, fence, others)
    except Exception as error:
        error.add_note(f"{case}, for {target}" + (f", and then {others}" if dynamic else ""))
        raise


def main(first, count, *targets):
    compiler.VERIFY = True
    targets = targets or list(filter(can_run, TARGETS))
    return sweep(first, count, lambda seed: check_seed(seed, targets))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
