"""Draws programs of views, writes, broadcasts, reductions and indexing. It needs no Remelt.

A program is of one of two kinds. A smooth one is in f64, so that a comparison seldom hangs on
rounding. An exact one mixes all types, on whole numbers so small that nothing is ever rounded.
"""

import contextlib
import random
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support.tensors import duplicate, with_gradients

SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 8, 12, 16, 17, 33, 40, 64, 130, 600]
MAX_ELEMENTS = 200_000
ARGUMENTS = 3
WIDE = [torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES = [*WIDE, torch.int16, torch.float16, torch.bfloat16]
_ILLEGAL = (RuntimeError, IndexError, ValueError, ZeroDivisionError, Warning)

# {x} and {y} are tensors, {a} and {b} axes of x, {n} the size of axis a, and {i} lies in it.
# {t} is a type.
STEPS = """
{x} + {y}
{x} * {y}
{x}.maximum({y})
{x} - {y}.sum({a}, keepdim=True)
torch.where({x} > 0.1, {y}, -{x})
{x} + {y}.transpose({a}, {b})
{x} + {y}.reshape({x}.shape)
{x}.transpose({a}, {b})
{x}.transpose({a}, {b}).contiguous()
{x}.clone()
{x}.flatten({a})
{x}.reshape(-1, {x}.size({a}))
{x}.unflatten({a}, (2, -1))
{x}.unflatten({a}, (-1, 4))
{x}.unsqueeze({a})
{x}.select({a}, {i})
{x}.narrow({a}, {i}, {n} - {i})
{x}.movedim({a}, 0)[{i} % 2 :: 2]
{x}.split({i} + 1, {a})[-1]
{x}.unsqueeze({a}).expand(*{x}.shape[:{a}], 3, *{x}.shape[{a}:])
{x}.diagonal(0, {a}, {b})
{x}.unfold({a}, 2, 1 + {i} % 3)
{x}.as_strided({x}.shape[::-1], {x}.stride()[::-1])
{x}.flip({a})
{x}.roll({i}, {a})
{x}.tril({i} % 3)
{x}.sum({a})
{x}.sum(({a}, {b}), keepdim=True)
{x}.detach().amax({a})
{x}.narrow({a}, 0, min({n}, 40)).cumsum({a})
torch.cat([{x}, {y}], {a})
torch.stack([{x}, {y}, {x}], {a})
F.pad({x}, (1, {i} % 5))
{x}.index_select({a}, torch.arange(5) * 7 % {n})
{x}.index_add({a}, torch.arange({n}) // 2, {y})
{x}.add_({y}.clone())
{x}.copy_({y}.sum({a}, keepdim=True))
{x}.copy_({y}.flip({a}))
{x}.select({a}, {i}).fill_(2)
{x}.narrow({a}, 0, {i}).neg_()
{x}.masked_fill_({y} > 1.1, 0)
{x}.index_copy_({a}, torch.arange(1) + {i}, {y}.sum({a}, keepdim=True))
torch.mul({y}.clone(), 2, out={x})
{x}; torch._foreach_mul_([{x}], 2)
{x}.clone().transpose_({a}, {b})
"""
SMOOTH = """
{x}.sin()
{x}.tanh() * 2
{x}.float().double()
({x} * 3.1).long().double()
({x} > 0.3).double()
{x} * {y}.mean({a}, keepdim=True)
{x}.mean()
{x}.var({a}, keepdim=True, correction=0)
{x}.softmax({a})
{x}.log_softmax({a})
F.layer_norm({x}, {x}.shape[-1:], {y}.flatten(0, -2)[0], eps=0.1)
{x} @ {y}.mT / 8
{x}.mT @ {y} / 8
F.linear({x}, {y}.flatten(0, -2), {y}.flatten(0, -2)[:, 0]) / 8
{x}.copy_({x} @ ({y}.mT @ {x}) / 64)
{x}.mul_(0.5)
"""
EXACT = """
{x}.to({t})
{x}.to({t}) * 2 + {y}
{x}.sum({a}, dtype={t}).to({y}.dtype)
{x} <= {y}
{x} ^ {y}
{x}.abs() % 3
{x}.detach() // 2
{x}.argmax({a})
{x}.any({a}, keepdim=True)
{x}.gather({a}, {y}.long() % {n})
{x}.to(torch.int32).view(torch.int8).to({t})
{x}.copy_({y}.to({t}).clone())
"""


@dataclass
class Program:
    source: str
    fn: object
    calls: list  # of argument lists; those after the first have other sizes
    wanted: list  # whether each argument gets a gradient
    is_exact: bool


def _argument(rng, shape, dtype, is_exact):
    """Perhaps broadcast, permuted, with gaps, or at an offset."""
    stored = [1 if rng.random() < 0.08 else n for n in shape]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    cuts = [rng.choice([(1, 1), (0, 2), (3, 1)]) if rng.random() < 0.12 else (0, 1) for _ in shape]
    whole = [start + n * step for n, (start, step) in zip(stored, cuts, strict=True)]
    x = torch.empty_permuted(whole, list(order), dtype=dtype)
    x = x.copy_(torch.randint(-2 * dtype.is_signed, 3, whole)) if is_exact else x.normal_()
    x = x[tuple(slice(start, None, step) for start, step in cuts)]
    return x.expand(shape) if rng.random() < 0.5 else x


def _define(lines, results):
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
    source = f"def program({', '.join(f'v{i}' for i in range(ARGUMENTS))}):\n{body}"
    names = {"torch": torch, "F": F}
    exec(source, names)
    return source, names["program"]


def _is_writable(x):
    """Eager's writes to a tensor that overlaps itself have no defined result."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += (size - 1) * stride
    return True


def _is_small(x):
    """So that any float holds it, and the sum of two."""
    return bool((x.detach().double().abs() <= 128).all())


def generate(seed):
    """Eager decides which steps are legal."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [MAX_ELEMENTS]
    while torch.Size(shape).numel() > MAX_ELEMENTS // 4:
        shape = rng.choices(SIZES[rng.random() < 0.8 :], k=rng.randint(1, 4))
    is_exact, is_training = rng.random() < 0.5, rng.random() < 0.4
    dtypes = (WIDE if is_training else DTYPES) if is_exact else [torch.float64]
    first = rng.choice(dtypes[:2] if is_training else dtypes)
    types = [first, *(rng.choice([first, rng.choice(dtypes)]) for _ in range(ARGUMENTS - 1))]
    layouts = rng.random()

    def arguments(shape):
        rng = random.Random(layouts)
        return [_argument(rng, shape, dtype, is_exact) for dtype in types]

    args = arguments(shape)
    wanted = [is_training and i < 2 and x.is_floating_point() for i, x in enumerate(args)]
    steps = (STEPS + (EXACT if is_exact else SMOOTH)).replace("\n\n", "\n").strip().splitlines()

    def run(lines, args=args):
        fn = _define(lines, [f"v{i}" for i in range(ARGUMENTS + len(lines))])[1]
        with warnings.catch_warnings(action="error"):  # as when `out=` is resized
            return with_gradients(fn, wanted)(*map(duplicate, args))[0]

    def is_legal(values):
        return all(x.numel() <= MAX_ELEMENTS and (not is_exact or _is_small(x)) for x in values)

    lines, length = [], rng.randint(3, 14)
    values = run(lines)
    for _ in range(10 * length):
        x = max(rng.randrange(len(values)) for _ in range(2))
        alike = [i for i, value in enumerate(values) if value.shape == values[x].shape]
        y = rng.choice(alike if rng.random() < 0.8 else range(len(values)))
        a, b = (rng.randrange(max(values[x].dim(), 1)) for _ in "ab")
        n = values[x].shape[a] if values[x].dim() else 1
        names = {"x": f"v{x}", "y": f"v{y}", "n": f"v{x}.size({a})", "i": rng.randrange(n or 1)}
        step = rng.choice(steps)
        line = f"v{len(values)} = {step.format(a=a, b=b, t=rng.choice(dtypes), **names)}"
        if ("_(" in step or "out=" in step) and not _is_writable(values[x]):
            continue
        try:
            found = run([*lines, line])
        except _ILLEGAL:
            continue
        if is_legal(found):
            values, lines = found, [*lines, line]
        if len(lines) == length:
            break
    calls = [args]
    with contextlib.suppress(*_ILLEGAL):
        larger = arguments([n + 4 * (n > 1) for n in shape])
        calls += [larger] * is_legal(run(lines, larger))
    results = {len(values) - 1, *rng.choices(range(len(values)), k=2)}
    return Program(*_define(lines, [f"v{i}" for i in sorted(results)]), calls, wanted, is_exact)
