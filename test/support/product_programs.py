"""Draws programs of a matrix product or a few, with work before and after. It needs no Remelt.

An argument is written where it is used, as its sizes in angle brackets: `<B m k>` is a batch of
M x K matrices. After a colon comes its kind, unless it has the program's own type `T`.
"""

import math
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

MOST_TERMS, MOST_ELEMENTS = 1e8, 1.5e6
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

# Each gives an operand of {r} rows and {c} columns.
VIEWS = """
<B {c} {r}>.mT
<B {r} {c}>.flip(-1)
<B {r} {c}>.flip(-2)
F.pad(<B {r} {c}>, (1, 2))[..., :-3]
F.pad(<B {r} {c}>[..., 1:, :], (0, 0, 0, 1), value=1)
torch.cat([<B {r} {c}/2>, <B {r} {c}/2>], -1)
<B 2 {r} {c}/2>.transpose(-2, -3).flatten(-2)
<B {c}/16 {r} 16>.transpose(-2, -3).flatten(-2)
<B {r}/3 {c} 3>.mT.flatten(-3, -2)
<B {r} {c}/4>.repeat_interleave(4, -1)
<B 3 {c}>.index_select(-2, <{r}:index>)
<B {r} {c}>.tril(2)
<B {r} {c}>.relu()
(<B {r} {c}> + 1)
(<B {r} {c}> * <{c}>)
(<B {r} {c}> - <{r} 1>)
<B {r} {c}:int8>.to(T)
"""
OF_FLOATS = """
<B {r} {c}:float>.to(T)
(<B {r} {c}> + <B {r} {c}>)
F.dropout(<B {r} {c}>, 0.5)
(<{r} {c}:int8>.to(T) * <{c}:scale>)
(<{c} {r}:int8>.to(T) * <{c} 1:scale>).mT
(<{c} {r}/32 32:int8>.to(T) * <{c} {r}/32 1:scale>).flatten(-2).mT
(<{r}/8 8 {c}:int8>.to(T) * <{r}/8 1 {c}:scale>).flatten(0, 1)
(interleaved(<{c} {r}/32 16:nibbles>).to(T) * <{c} {r}/32 1:scale>).flatten(-2).mT
(interleaved(<{r} {c}/2:nibbles>).to(T) * <{r} 1:scale>)
(halved(<{c} {r}/64 32:nibbles>).to(T) * <{c} {r}/64 1:scale>).flatten(-2).mT
"""
# Each makes a new `y` of the last. {u} is a further product, which shares one operand.
EPILOGUES = """
y + <n>
y * <m 1>
y + <n/4>.repeat_interleave(4)
y + <B m n>
y - <n m>.mT
y.relu()
y.tril(1)
y + <3 n>.index_select(0, <m:index>)
y + <3 n>[<m:index>].flip(-1)
y + F.pad(<n>, (2, 0))[:-2]
y.flip(-1)
F.dropout(y, 0.5)
y.masked_fill(<m n> == 1, 3)
y * {u}.clamp(-2, 2)
y + {u}
"""
EXACT_RESULTS = """
y
{u}
y.double()
y.gt(0)
y.mT.contiguous()
(y + <n/2 2>.flatten()).unflatten(-1, (2, -1)).transpose(-2, -3).contiguous()
torch.cat(torch.broadcast_tensors(y, {u}), -1)
torch.cat([y, y.relu()], -2)
torch.stack([y, -y], -1)
F.pad(y, (1, 2))
y[..., ::2].neg()
y.argmax(-1)
y.gt(1).any(-1)
y.detach().amax(-1)
y.detach().amax(-2)
"""
ROUNDED_RESULTS = """
y.sum(-1)
y.sum(-2)
y.flatten(0, -2).sum(0)
y.float().square().mean()
y.float().var(-1, correction=0)
y.float().logsumexp(-1)
F.gelu(y / 16)
(y / 16).softmax(-1)
F.layer_norm(y, y.shape[-1:], <n>, <n>, eps=100)
"""
_ARGUMENT = re.compile(r"<([\w /]+)(?::(\w+))?>")


def interleaved(x):
    """Two numbers of four bits from each byte, as neighbours."""
    return torch.stack([x & 15, x >> 4], -1).flatten(-2).to(torch.int8) - 8


def halved(x):
    """The low four bits of each byte, and then the high ones."""
    return torch.cat([x & 15, x >> 4], -1).to(torch.int8) - 8


@dataclass
class Argument:
    sides: list  # each is a number, or a size's name and what that is divided by
    kind: str
    dtype: torch.dtype
    layout: float  # a seed

    def make(self, sizes, is_whole):
        """Perhaps broadcast, permuted, with gaps, or at an offset."""
        rng = random.Random(self.layout)
        shape = [n if isinstance(n, int) else sizes[n[0]] // n[1] for n in self.sides]
        is_plain = self.kind == "written" or rng.random() < 0.5
        stored = [n if is_plain or rng.random() < 0.9 else 1 for n in shape]
        cuts = [(0, 1) if is_plain else rng.choice([(0, 1), (0, 1), (3, 1), (0, 2)]) for _ in shape]
        order = sorted(range(len(shape)), key=lambda axis: axis if is_plain else rng.random())
        room = [start + n * step for n, (start, step) in zip(stored, cuts, strict=True)]
        x = torch.empty_permuted(room, order, dtype=self.dtype).copy_(self._data(room, is_whole))
        return x[tuple(slice(start, None, step) for start, step in cuts)].expand(shape)

    def _data(self, shape, is_whole):
        bounds = {"index": (0, 3), "nibbles": (0, 256), "bytes": (-128, 128)}
        if self.kind == "scale" and is_whole:
            return 0.5 ** torch.randint(1, 4, shape)
        if is_whole or not self.dtype.is_floating_point:
            return torch.randint(*bounds.get(self.kind, (-2, 3)), shape)
        return torch.randn(shape, dtype=torch.float64)


@dataclass
class Program:
    """On whole numbers, the products and the first `exact` results are rounded only once."""

    source: str
    dtype: torch.dtype
    parameters: list
    sizes: list  # each gives every name a size; those after the first are for dynamic shapes
    wanted: list  # whether each argument gets a gradient
    exact: int

    def function(self, product=None):
        own = torch._int_mm if self.dtype is torch.int8 else torch.matmul
        names = {"torch": torch, "F": F, "T": self.dtype, "product": product or own}
        names |= {"interleaved": interleaved, "halved": halved}
        exec(self.source, names)
        return names["program"]

    def arguments(self, sizes, is_whole=True):
        return [parameter.make(sizes, is_whole) for parameter in self.parameters]


def _lines(*texts):
    return [line for text in texts for line in text.strip().splitlines()]


def _side(rng, largest):
    """Evenly spread in its logarithm, and as likely prime or round as anything else."""
    n, kind = round(largest ** rng.random()), rng.randrange(3)
    while kind == 0 and any(n % divisor == 0 for divisor in range(2, math.isqrt(n) + 1)):
        n += 1
    spare = max(n.bit_length() - 2, 0) if kind == 1 else 0
    return n >> spare << spare


def _sizes(rng, parameters, is_square, most_terms):
    sides = [side for x in parameters for side in x.sides if not isinstance(side, int)]
    units = {name: math.lcm(*(d for own, d in sides if own == name)) for name, _ in sides}
    largest = {"b": 40, "c": 4, "m": 2500, "k": 40_000, "n": 2500}
    while True:
        sizes = {name: _side(rng, largest[name]) for name in sorted(units)}
        sizes = {name: n + -n % units[name] for name, n in sizes.items()}
        if is_square:
            sizes["k"] = sizes["n"] = sizes["n"] + -sizes["n"] % math.lcm(units["k"], units["n"])
        terms = math.prod(sizes.values())
        if terms <= most_terms and terms / min(sizes[name] for name in "mkn") <= MOST_ELEMENTS:
            return sizes
        most_terms *= 1.001  # the units alone may exceed it


def generate(seed, most_terms=MOST_TERMS):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float32, torch.float32, torch.int8, *FLOATS])
    is_float = dtype.is_floating_point
    is_training, is_square = is_float and rng.random() < 0.3, is_float and rng.random() < 0.1
    batch = [("b", 1), ("c", 1)][: rng.choice([0, 0, 0, 1, 1, 2]) if is_float else 0]
    parameters = []

    def declared(text, own_batch=batch, own_type=dtype if is_float else torch.float32, kind=""):
        def declare(match):
            sides = []
            for word in match[1].split():
                name, _, divisor = word.partition("/")
                side = int(name) if name.isdigit() else (name, int(divisor or 1))
                sides += own_batch if word == "B" else [side]
            types = {"index": torch.int64, "nibbles": torch.uint8, "int8": torch.int8}
            types["float"] = rng.choice(FLOATS)
            found = types.get(match[2], own_type)
            parameters.append(Argument(sides, match[2] or kind, found, rng.random()))
            return f"v{len(parameters) - 1}"

        return _ARGUMENT.sub(declare, text)

    def operand(rows, columns, is_plain=False):
        prologues = _lines(VIEWS, OF_FLOATS) if is_float else _lines(VIEWS)
        text = "<B {r} {c}>" if is_plain or rng.random() < 0.5 else rng.choice(prologues)
        broadcast = [side if rng.random() < 0.8 else 1 for side in batch]
        own_batch = batch if is_plain else rng.choice([batch, batch, broadcast, []])
        kind = "written" if is_plain else "" if is_float else "bytes"
        return declared(text.format(r=rows, c=columns), own_batch, dtype, kind)

    def step(text):
        if "{u}" in text:
            pair = ("a", operand("k", "n")) if rng.random() < 0.7 else (operand("m", "k"), "w")
            text = text.format(u=f"product({', '.join(pair)}){'' if is_float else '.float()'}")
        return declared(text)

    lines = [f"a = {operand('m', 'k', is_square)}", f"w = {operand('k', 'n')}", "y = product(a, w)"]
    results = ["y"]
    if not is_float:
        lines += ["sums = y", "y = y.float()"]
        results = [rng.choice(["sums", "y"])]
    lines += [f"y = {step(rng.choice(_lines(EPILOGUES)))}" for _ in range(rng.randrange(4))]
    if is_square:
        lines.append("y = y + a" if is_training else rng.choice(["y = y + a", "y = a.add_(y)"]))
    elif not is_training and rng.random() < 0.1:
        lines.append(step("y = <B m n:written>.add_(y)"))
    rounded = [step(x) for x in rng.sample(_lines(ROUNDED_RESULTS), rng.choice([0, 0, 1, 1, 2]))]
    if rounded and rng.random() < 0.5:
        results = []
    results += [step(x) for x in rng.sample(_lines(EXACT_RESULTS), rng.choice([0, 1]))]
    lines.append(f"return {', '.join(results + rounded)},")
    names = ", ".join(f"v{i}" for i in range(len(parameters)))
    source = f"def program({names}):\n" + "".join(f"    {line}\n" for line in lines)
    sizes = [_sizes(rng, parameters, is_square, most_terms) for _ in range(3)]
    wanted = [is_training and x.dtype.is_floating_point and rng.random() < 0.8 for x in parameters]
    return Program(source, dtype, parameters, sizes, wanted, len(results))
