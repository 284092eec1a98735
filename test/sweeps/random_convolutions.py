"""Compare convolutions of drawn sizes and forms with the same in f64.

python -m sweeps.random_convolutions FIRST_SEED COUNT [TARGET ...]
"""

import functools
import random
import sys
from dataclasses import replace

import torch

from remelt.pipelines import compiler

from support import convolutions
from support.products import can_run, in_parallel
from sweeps.seeds import sweep

TARGETS = ("cpu", "cpu", "cpu:znver3", "cpu:x86-64", "cpu:neoverse-n1")


def check_seed(seed, targets):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    case, dynamic = convolutions.draw(rng), rng.random() < 0.3
    others = [convolutions.resized(rng, replace(case, batch=rng.randint(2, 5)))] if dynamic else []
    target, fence = rng.choice(targets), rng.choice(["before", "after"])
    edit = rng.choice([in_parallel, functools.partial(convolutions.scrambled, rng)])
    try:
        convolutions.check_case(case, target, dynamic, fence, others, edit)
    except Exception as error:
        error.add_note(f"{case}, for {target}" + (f", and then {others}" if dynamic else ""))
        raise


def main(first, count, *targets):
    compiler.VERIFY = True
    targets = targets or list(filter(can_run, TARGETS))
    return sweep(first, count, lambda seed: check_seed(seed, targets))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
