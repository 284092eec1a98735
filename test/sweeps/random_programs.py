"""Compares the random programs of `support.programs` with eager.

python -m sweeps.random_programs FIRST COUNT [TARGET]     a long run, which prints each failure

Kernels for an AArch64 TARGET, such as cpu:neoverse-n1, run under QEMU.
"""

import faulthandler
import logging
import sys
import traceback
from collections import Counter

import torch
from torch.utils import _pytree as pytree

from remelt.pipelines import compiler

from support import arm, conversion, guards
from support.compiled import Compiled, assert_close
from support.programs import generate
from support.tensors import duplicate, with_gradients


def _observe(fn, args, wanted):
    """The arguments and results; then the gradients; then all the memory of the arguments."""
    args = list(map(duplicate, args))
    results, gradients = with_gradients(fn, wanted)(*args)
    memory = [x.new_empty(0).set_(x.untyped_storage()) for x in args]
    return [*args, *results], list(gradients), memory


def _compare(program, compiled, args):
    got, want = (_observe(fn, args, program.wanted) for fn in (compiled, program.fn))
    for ours, theirs in zip(*map(pytree.tree_leaves, (got, want)), strict=True):
        if theirs is None and ours is not None:  # an argument that the results do not use
            theirs = torch.zeros_like(ours)
        assert_close(ours, theirs)
    if program.is_exact:
        torch.testing.assert_close(got[::2], want[::2], rtol=0, atol=0)
    assert conversion.layouts(got[0]) == conversion.layouts(want[0])


def check_seed(seed, target, fence=None):
    """Values, types, strides, aliasing and writes are eager's. Returns the report."""
    program, is_dynamic = generate(seed), seed % 4 == 3
    compiled = Compiled(program.fn, target, is_dynamic)
    guarded = arm.emulated if arm.is_arm(target) else guards.guarded
    torch._dynamo.reset()
    for args in program.calls[: 1 + is_dynamic]:
        try:
            with guarded(fence):
                _compare(program, compiled, args)
        except Exception as error:
            types = [(x.dtype, list(x.shape), x.stride(), x.storage_offset()) for x in args]
            error.add_note(f"{types}, gradients {program.wanted}\n{program.source}")
            raise
    return compiled.report


def main(first, count, target="cpu"):
    compiler.VERIFY = True
    faulthandler.enable()
    logging.disable(logging.WARNING)
    failures, kernels, fallbacks = 0, 0, Counter()
    for seed in range(int(first), int(first) + int(count)):
        print(f"seed {seed}", end="\r", file=sys.stderr)  # in case it ends the process
        # The emulator checks every read itself.
        fence = (None, "before", "after")[seed % 3] if target.startswith("cpu") else None
        try:
            report = check_seed(seed, target, fence)
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(-3)}", flush=True)
        else:
            kernels += len(report.kernels)
            fallbacks.update({fallback.op for fallback in report.fallbacks})
    for op, programs in fallbacks.most_common():
        print(f"{programs} fell back for {op}")
    print(f"{failures} of {count} programs failed; the others had {kernels} kernels")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
