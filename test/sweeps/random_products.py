"""Checks the random programs of `support.product_programs`, with guard bytes around all memory.

python -m sweeps.random_products FIRST COUNT [TARGET ...]     prints each failure

Each seed takes one of the targets: by default all those below that this machine can run. Results
are compared with those of products in f64. Their bits must then stay the same with any number of
threads, and for every second seed with random schedules.
"""

import faulthandler
import functools
import logging
import random
import sys
import traceback
from collections import Counter

import torch

from remelt.pipelines import compiler

from support import arm, product_programs
from support.compiled import assert_close
from support.products import Generated, assert_same, can_run, exact_product, scrambled
from support.tensors import duplicate, with_gradients

CPUS = ("x86-64", "sandybridge", "haswell", "znver3", "alderlake", "skylake-avx512", "neoverse-n1")
TARGETS = ("cpu", "cpu", *(f"cpu:{name}" for name in CPUS))
EMULATED_TERMS = 3e6  # which QEMU multiplies in a fraction of a second


def _observe(program, fn, args):
    """What must be exact, which includes the arguments; and then the other results."""
    args = list(map(duplicate, args))
    torch.manual_seed(0)
    results, gradients = with_gradients(fn, program.wanted)(*args)
    pairs = zip(
        gradients, (x for x, flag in zip(args, program.wanted, strict=True) if flag), strict=True
    )
    gradients = [torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs]
    return [*args, *results[: program.exact]], [*results[program.exact :], *gradients]


def _check_values(program, compiled, args):
    expected = _observe(program, program.function(exact_product), args)
    exact, rounded = _observe(program, compiled, args)
    assert_same(exact, expected[0])
    for ours, theirs in zip(rounded, expected[1], strict=True):
        assert_close(ours, theirs)


def check_seed(seed, target, most_terms=product_programs.MOST_TERMS):
    """Returns the functions that it has compiled."""
    rng = random.Random(f"checks {seed}")
    most_terms = min(most_terms, EMULATED_TERMS) if arm.is_arm(target) else most_terms
    program, is_dynamic = product_programs.generate(seed, most_terms), rng.random() < 0.2
    fence, edits = rng.choice([None, "before", "after"]), [None]
    if seed % 2:
        edits.append(functools.partial(scrambled, rng))
    torch._dynamo.reset()
    torch.manual_seed(seed)
    made = [Generated(program.function(), target, is_dynamic, fence, edit) for edit in edits]
    for sizes in program.sizes if is_dynamic else program.sizes[:1]:
        whole, real = program.arguments(sizes), program.arguments(sizes, is_whole=False)
        try:
            found = []
            for compiled in made:
                compiled.threads = 1  # whose workspace then ends at the guard
                _check_values(program, compiled, whole)
                found.append(_observe(program, compiled, real))
                compiled.threads = rng.choice([2, 3, 7])
                assert_same(_observe(program, compiled, real), found[-1])
                assert not compiled.report.fallbacks and compiled.blocked
            # The schedule of an epilogue decides in which order it reduces.
            assert_same(found[-1][0], found[0][0])
        except Exception as error:
            types = [(x.dtype, list(x.shape), x.stride(), x.storage_offset()) for x in whole]
            error.add_note(f"{target}, dynamic {is_dynamic}, {sizes}, gradients {program.wanted}")
            error.add_note(f"{types}\n{program.source}{compiled.blocked}")
            raise
    return made


def _features(schedule):
    yield from (f"packing '{packing.placement}'" for packing in schedule.packing)
    yield "swapped" if schedule.swapped else "not swapped"
    yield f"{len(schedule.packing)} factors"


def main(first, count, *targets):
    compiler.VERIFY = True
    faulthandler.enable()
    logging.disable(logging.WARNING)
    targets = targets or list(filter(can_run, TARGETS))
    failures, seen = 0, Counter()
    for seed in range(int(first), int(first) + int(count)):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # in case it ends the process
        target = random.Random(f"target {seed}").choice(targets)
        try:
            made = check_seed(seed, target)
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(-3)}", flush=True)
            continue
        seen[target] += 1
        for compiled in made:
            seen.update(feature for schedule in compiled.blocked for feature in _features(schedule))
    for feature, times in sorted(seen.items()):
        print(f"{times:6} x {feature}")
    print(f"{failures} of {count} programs failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
