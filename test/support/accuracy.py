"""The promised error of each function of the vector math, and how it is measured."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from remelt.codegen.emitter import functions
from remelt.dialects.table import FUNCTIONS

from support import lanewise

CHUNK = 1 << 18


@dataclass(frozen=True)
class Bound:
    """ULPs in f32 and in f64 (None if it calls a library), and the range to sample densely."""

    single: float
    double: float | None
    dense: tuple[float, float]


BOUNDS = {
    "exp": Bound(2.5, 1.5, (-105, 90)),
    "exp2": Bound(1.5, 1.5, (-152, 130)),
    "expm1": Bound(2, 2, (-20, 90)),
    "log": Bound(1.5, 1.5, (0, 4)),
    "log2": Bound(2, 1.5, (0, 4)),
    "log10": Bound(2, 1.5, (0, 4)),
    "log1p": Bound(2, 2, (-1, 4)),
    "sigmoid": Bound(4, 3, (-90, 20)),
    "tanh": Bound(3, 3, (-10, 10)),
    "erf": Bound(3.5, None, (-4.5, 4.5)),
    "erfc": Bound(5, None, (-4, 10.5)),
    "sin": Bound(2, None, (-70000, 70000)),
    "cos": Bound(2, None, (-70000, 70000)),
    "tan": Bound(4, None, (-70000, 70000)),
    "asin": Bound(3, None, (-1, 1)),
    "acos": Bound(2, None, (-1, 1)),
    "atan": Bound(2, None, (-4, 4)),
    "sinh": Bound(2, None, (-90, 90)),
    "cosh": Bound(2, None, (-90, 90)),
    "asinh": Bound(2.5, 2.5, (-4, 4)),
    "acosh": Bound(2.5, 2.5, (1, 4)),
    "atanh": Bound(2.5, 2.5, (-1, 1)),
    "pow": Bound(2, None, (0, 4)),
    "atan2": Bound(2.5, None, (-4, 4)),
    "rsqrt": Bound(1.5, 1.5, (0, 4)),
}

LONG_DOUBLE = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def special_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny / 2, info.tiny, info.eps, 0.5, 1 - info.eps / 2, 1]
    sizes += [1 + info.eps, 1.5, 2, 3, math.pi / 2, 1 / info.eps + 1, info.max, math.inf]
    sizes += [math.log(info.max) * (1 + k * info.eps) for k in (-1, 0, 1)]
    return torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=torch.float64).to(
        dtype
    )


def random_bits(count, dtype, generator):
    size = torch.empty(0, dtype=dtype).element_size()
    return torch.randint(256, (count * size,), dtype=torch.uint8, generator=generator).view(dtype)


def arguments(name, dtype, count, seed=0):
    """The special values, then a third each: any bit pattern, the dense range, and near zero."""
    generator = torch.Generator().manual_seed(seed)
    low, high = BOUNDS[name].dense
    if dtype == torch.float64 and name.startswith(("exp", "sigmoid")):
        low, high = 8 * low, 8 * high

    def between(low, high, count=count // 3):
        return torch.rand(count, dtype=torch.float64, generator=generator) * (high - low) + low

    def column():
        spread = [between(low, high), between(max(low, -2), 2)]
        return torch.cat([random_bits(count // 3, dtype, generator), torch.cat(spread).to(dtype)])

    special = special_values(dtype)
    if FUNCTIONS[name].arity == 1:
        return [torch.cat([special, column()])]
    x, y = column(), column()
    if name == "pow":  # most exponents are such that the result is neither 0 nor infinite
        y[::2] = (between(-104, 89, len(x)) / x.abs().log()).to(dtype)[::2]
        y[::8] = y[::8].round()
    pairs = torch.cartesian_prod(special, special)
    return [torch.cat([pairs[:, 0], x]), torch.cat([pairs[:, 1], y])]


def errors(name, got, args):
    """ULPs from the true value: infinite if a NaN, an infinity or the sign of a zero is wrong."""
    got, info = got.numpy(), np.finfo(got.numpy().dtype)
    with np.errstate(all="ignore"):
        if got.dtype == np.float32:
            exact = getattr(torch, name)(*(x.double() for x in args)).numpy()
        else:
            exact = (LONG_DOUBLE.get(name) or getattr(np, name))(
                args[0].numpy().astype(np.longdouble)
            )
        rounded = exact.astype(got.dtype)
        unit = np.ldexp(exact.dtype.type(1), np.frexp(exact)[1] - info.nmant - 1)
        unit = np.where(abs(exact) < info.tiny, info.smallest_subnormal, unit)
        error = np.nan_to_num(abs(got - exact) / unit, nan=np.inf, posinf=np.inf)
    error[(got == rounded) & np.isinf(got) | np.isnan(got) & np.isnan(exact)] = 0
    error[(exact == 0) & ((got != 0) | (np.signbit(got) != np.signbit(exact)))] = np.inf
    if name == "sigmoid":  # like eager's, it flushes subnormal results
        error[(exact < info.tiny) & (got == 0)] = 0
    return error


def worst_error(name, dtype, samples, target="cpu", width=None):
    element = lanewise.dtype_of(torch.empty(0, dtype=dtype))
    inputs = [element] * FUNCTIONS[name].arity
    body = partial(functions.apply, name)
    kernel = lanewise.compile_kernel(body, inputs, width or 512 // element.bits, target)
    worst = 0.0
    for seed in range(-(-samples // CHUNK)):
        args = arguments(name, dtype, min(samples, CHUNK), seed)
        worst = max(worst, float(errors(name, kernel(*args), args).max()))
    return worst
