"""Memory-bound programs at sizes, axes and layouts that are drawn from a seed.

`speed.py shapes` and `cost_model.py` time them. Each has about two million elements.
"""

import math
import random
from functools import partial

import torch
import torch.nn.functional as F

ELEMENTS = 2_000_000


def side(rng, least=2):
    """From `least` to 160, with as many short ones as long."""
    return round(least * (160 / least) ** rng.random())


def image(rng, least=2):
    shape = [ELEMENTS]
    while math.prod(shape) > ELEMENTS // 4:
        shape = [side(rng), side(rng, least), side(rng, least)]
    layout = rng.choice([torch.contiguous_format] * 2 + [torch.channels_last])
    x = torch.randn(ELEMENTS // math.prod(shape), *shape)
    return x.contiguous(memory_format=layout).requires_grad_()


def small(rng, x, count):
    """A parameter along so many of the axes of `x`."""
    axes = rng.sample(range(x.dim()), count)
    return torch.randn([n if i in axes else 1 for i, n in enumerate(x.shape)], requires_grad=True)


def layer_norm(rng):
    x = image(rng)
    weight, bias = (torch.randn(x.shape[-1], requires_grad=True) for _ in "wb")
    return (lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-2)), (x, weight, bias)


def unit_length(rng):
    x, axis = image(rng), rng.randrange(1, 4)
    return (lambda x, gain: F.normalize(x, dim=axis) * gain), (x, small(rng, x, 1))


def group_norm(rng):
    x = image(rng)
    groups = rng.choice([n for n in range(1, 33) if x.shape[1] % n == 0])
    weight, bias = (torch.randn(x.shape[1], requires_grad=True) for _ in "wb")
    return (lambda x, w, b: F.silu(F.group_norm(x, groups, w, b))), (x, weight, bias)


def log_softmax(rng):
    x, axis = image(rng), rng.randrange(1, 4)
    return (lambda x, heat: (x * heat).log_softmax(axis)), (x, small(rng, x, 1))


def statistic(rng):
    x, axes = image(rng), rng.sample(range(4), rng.randint(1, 3))
    kind = rng.choice([torch.mean, torch.amax, torch.var])
    return (lambda x, shift: kind((x + shift).square(), axes)), (x, small(rng, x, 1))


def modulation(rng):
    x = image(rng)
    scale, shift = (small(rng, x, rng.randint(1, 2)) for _ in "ab")
    return (lambda x, a, b: torch.tanh(x * a) + b), (x, scale, shift)


def permutation(rng):
    x, order = image(rng), rng.sample(range(4), 4)
    return (lambda x: x.permute(order).relu().contiguous()), (x,)


def differences(rng):
    x, axis = image(rng, 3), rng.randrange(2, 4)
    return (lambda x: torch.cat([x.flip(axis), x.diff(dim=axis)], axis)), (x,)


def interleaving(rng):
    x, count = image(rng), rng.randint(2, 4)

    def block(x):
        parts = [
            x.flatten(2)[..., k : x[0, 0].numel() // count * count : count] for k in range(count)
        ]
        return torch.stack([a * b for a, b in zip(parts, parts[::-1], strict=True)], -1)

    return block, (x,)


def pooling(rng):
    x, kind = image(rng, 6), rng.choice([F.max_pool2d, F.avg_pool2d])
    window = rng.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0)])
    return (lambda x: kind(x, *window)), (x,)


def resizing(rng):
    x, mode = image(rng, 6), rng.choice(["nearest", "bilinear", "bicubic"])
    scale = rng.choice([0.5, 1.5, 2])
    return (lambda x: F.interpolate(x, scale_factor=scale, mode=mode)), (x,)


def border(rng):
    x, mode, width = image(rng, 6), rng.choice(["reflect", "replicate"]), rng.randint(1, 3)
    return (lambda x: F.pad(x * 2, [width] * 4, mode)), (x,)


def neighbours(rng):
    width = side(rng)
    edges, nodes = ELEMENTS // width, ELEMENTS // width // 4
    arguments = torch.randn(nodes, width, requires_grad=True), *torch.randint(nodes, (2, edges))
    return (lambda x, i, j: x.index_add(0, j, x[i].tanh())), arguments


def running_sum(rng):
    x, axis = image(rng), rng.randrange(4)
    return (lambda x: x.square().cumsum(axis) * 0.5), (x,)


FAMILIES = (
    layer_norm, unit_length, group_norm, log_softmax, statistic, modulation, permutation,
    differences, interleaving, pooling, resizing, border, neighbours, running_sum,
)  # fmt: skip


def drawn(seed):
    """A program of each family, by its name."""

    def build(family):
        return family(random.Random(f"{family.__name__} {seed}"))

    return {f"{family.__name__}_{seed}": partial(build, family) for family in FAMILIES}
