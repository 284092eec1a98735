"""Compares memory-bound programs with eager, at awkward sizes and under any schedule they admit.

python -m sweeps.random_shapes FIRST COUNT [TARGET ...]     a long run, which prints each failure

Each nest takes a drawn one of its candidates, and not the cost model's favourite. Kernels for an
AArch64 TARGET run under QEMU.
"""

import math
import random
import sys
from unittest import mock

import torch
import torch.nn.functional as F

from remelt.codegen.cpu import choice
from remelt.codegen.cpu.staging import choice as staging

from support import arm, guards
from support.compiled import Compiled, assert_close, observe, twin
from sweeps.seeds import sweep

SIDES = [1, 2, 3, 4, 5, 6, 7, 9, 12, 16, 17, 23, 32, 33, 40, 70]


def _image(rng, least=1):
    elements, shape = rng.choice([3_000, 40_000, 300_000]), [math.inf]
    while math.prod(shape) > elements:
        shape = [rng.choice(SIDES), *(rng.choice([n for n in SIDES if n >= least]) for _ in "hw")]
    x = torch.randn(elements // math.prod(shape), *shape)
    match rng.randrange(6):
        case 0 | 1:
            return x.contiguous(memory_format=torch.channels_last)
        case 2:
            return F.pad(x, (1, 2))[..., 1:-2]
    return x


def _small(rng, x):
    axes = rng.sample(range(4), rng.randint(1, 2))
    return torch.randn([n if axis in axes else 1 for axis, n in enumerate(x.shape)])


def norm(rng):
    x, axes = _image(rng), rng.sample(range(1, 4), rng.randint(1, 2))

    def fn(x, gain, bias):
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        return (x - mean) * (variance + 1).rsqrt() * gain + bias

    return fn, x, _small(rng, x), _small(rng, x)


def group_norm(rng):
    x = _image(rng, 2)
    groups = rng.choice([n for n in range(1, 9) if x.shape[1] % n == 0])
    return (lambda x, w, b: F.group_norm(x, groups, w, b, 1.0)), x, *torch.randn(2, x.shape[1])


def softmax(rng):
    x, axis = _image(rng), rng.randrange(4)
    return (lambda x, heat: (x * heat).softmax(axis) * x), x, _small(rng, x)


def reductions(rng):
    x = _image(rng)
    kinds = [torch.sum, torch.amax, torch.amin, torch.logsumexp, torch.mean]
    drawn = [(rng.choice(kinds), rng.sample(range(4), rng.randint(1, 3))) for _ in "abc"]
    return (lambda x, y: [kind(x + y, axes) for kind, axes in drawn]), x, _small(rng, x)


def gate(rng):
    x = _image(rng)
    return (lambda x, a, b: (x * a).sin() * b), x, _small(rng, x), _small(rng, x)


def permutation(rng):
    x, order = _image(rng), rng.sample(range(4), 4)
    return (
        lambda x: (x.permute(order).relu().contiguous(), (x > 0).permute(order).contiguous())
    ), x


def joining(rng):
    x, axis, shift = _image(rng), rng.randrange(1, 4), rng.randint(-3, 3)
    last = rng.choice([1, None])

    def fn(x):
        parts = x.relu(), x.roll(shift, axis), x.flip(axis).narrow(axis, 0, last or x.shape[axis])
        return torch.cat(parts, axis)

    return fn, x


def steps(rng):
    x, step = _image(rng, 6), rng.randint(2, 5)
    starts = [rng.randrange(step) for _ in range(rng.randint(1, 3))]

    def fn(x):
        count = x.shape[-1] // step
        parts = [x[..., start::step][..., :count] for start in starts]
        return torch.stack([part * parts[0] for part in parts], -1).flatten(-2) + 1

    return fn, x


def pooling(rng):
    x, kind = _image(rng, 4), rng.choice([F.max_pool2d, F.avg_pool2d])
    window = rng.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0), (2, 1, 0), (4, 3, 2)])
    return (lambda x: kind(x.relu(), *window)), x


def resizing(rng):
    x, mode = _image(rng, 4), rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    settings = rng.choice([{"scale_factor": rng.choice([0.5, 1.5, 2, 3])}, {"size": (11, 20)}])
    if mode.startswith("bi"):
        settings["align_corners"] = rng.random() < 0.3
    return (lambda x: F.interpolate(x, mode=mode, **settings)), x


def border(rng):
    x, mode = _image(rng, 4), rng.choice(["reflect", "replicate", "constant", "circular"])
    widths, scale = [rng.randint(0, 3) for _ in range(4)], rng.choice([1, 2])
    return (lambda x: F.pad(F.interpolate(x, scale_factor=scale), widths, mode)), x


def lookups(rng):
    x, axis = _image(rng), rng.randrange(4)
    source, target = torch.randint(x.shape[axis], (2, rng.choice([5, 2 * x.shape[axis]])))
    return (lambda x, i, j: x.index_add(axis, j, x.index_select(axis, i) * 2)), x, source, target


def scan(rng):
    x, axis = _image(rng), rng.randrange(4)
    if rng.random() < 0.3:
        return (lambda x: (x.detach() / 64 + 1).cumprod(axis) * x), x
    return (lambda x, a: (x * a).cumsum(axis) - x.sum(axis, keepdim=True)), x, _small(rng, x)


FAMILIES = [
    norm, group_norm, softmax, reductions, gate, permutation, joining, steps, pooling, resizing,
    border, lookups, scan,
]  # fmt: skip
EXACT = permutation, joining, steps  # they also run in bf16


def check_seed(seed, targets=("cpu",)):
    """Returns the kinds of the schedules that were drawn."""
    rng, family, kinds = random.Random(seed), FAMILIES[seed % len(FAMILIES)], set()
    torch.manual_seed(seed)
    fn, *args = family(rng)
    dtype = rng.choice([torch.float32] * 3 + [torch.bfloat16 if family in EXACT else torch.float64])
    args = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in args]
    target, is_dynamic = rng.choice(targets), rng.choice([False, False, False, None, True])
    fence = rng.choice([None, "before", "after"])

    def any_schedule(nest, machine):
        found = [*choice.usual_candidates(nest, machine), *staging.candidates(nest, machine)]
        schedule = rng.choice(found).build()
        kinds.add(schedule.kind)
        return schedule

    torch._dynamo.reset()
    compiled, ours = Compiled(fn, target, is_dynamic), twin(args)
    if is_dynamic is None:
        torch._dynamo.maybe_mark_dynamic(ours[0], 0)
    guarded = arm.emulated if arm.is_arm(target) else guards.guarded
    try:
        with mock.patch.object(choice, "_choose_nest", any_schedule), guarded(fence):
            got = observe(compiled, None, ours)
        expected = observe(fn, None, twin(args))
        for a, b in zip([*got[0], *got[1]], [*expected[0], *expected[1]], strict=True):
            assert_close(a, b)
        calls = {fallback.op for fallback in compiled.report.fallbacks}
        assert all("upsample" in call for call in calls), calls
    except Exception as error:
        error.add_note(f"{family.__name__}, {target}, {dtype}, dynamic={is_dynamic}, {kinds}")
        error.add_note(str([(list(x.shape), x.stride()) for x in args]))
        raise
    return kinds


if __name__ == "__main__":
    first, count, *given = sys.argv[1:]
    sys.exit(sweep(first, count, lambda seed: check_seed(seed, given or ["cpu"])))
