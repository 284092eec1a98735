"""The table of instructions: a pattern for each family of mnemonics, and what builds its meaning.

A value is an array with an element for each running thread, or with one element if all threads
agree. No function changes its arguments, so values can be shared freely.
"""

import functools
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import InvalidPtx

Array = NDArray[Any]
Function = Callable[..., Array]
Shape = tuple[int, ...]  # how many items each operand of an instruction has

# How a value of each PTX type is held. 16-bit floats and pairs stay as bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{p}{8 * n}": np.dtype(f"{k}{n}") for p, k in ("bu", "uu", "si") for n in (1, 2, 4, 8)},
    **dict.fromkeys(["f16", "bf16"], np.dtype("u2")),
    **dict.fromkeys(["f16x2", "bf16x2", "s16x2", "u16x2"], np.dtype("u4")),
    "b128": np.dtype("V16"),
    "f32x2": np.dtype("u8"),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    "pred": np.dtype("?"),
    "address": np.dtype("i8"),
}
_UNSIGNED = {n: DTYPES[f"b{8 * n}"] for n in (1, 2, 4, 8, 16)}


@dataclass(frozen=True)
class Semantics:
    """`fn` maps operands of the given types to one result, or to a sequence of them."""

    fn: Callable[..., Any]
    results: Sequence[str]
    operands: Sequence[str]
    stateful: bool = False  # `fn` first takes the running `Threads`
    converts: bool = False  # registers may be wider than the types
    waits: Literal["", "block", "warp"] = ""  # for which other threads
    reads_carry: bool = False  # as one more operand
    writes_carry: bool = False  # as one more result
    shared_access: int = 0  # in bytes, if it may touch shared memory


Builder = Callable[..., Semantics | None]
_TABLE: list[tuple[re.Pattern[str], Builder]] = []


def family(pattern: str) -> Callable[[Builder], Builder]:
    """Register `build(shape, *groups)` for the mnemonics that match. A dot is a literal dot."""

    def register(build: Builder) -> Builder:
        _TABLE.append((re.compile(pattern.replace(".", r"\.")), build))
        return build

    return register


def instruction(pattern: str, types: str, **traits: Any) -> Callable[[Any], Any]:
    """Register `fn(*groups, *operands)`, for a family that needs no builder of its own.

    `types` are like "pred = T T", where `T` is the type that ends the mnemonic.
    """

    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        @family(f"({pattern})")
        def build(_: Shape, mnemonic: str, *groups: str) -> Semantics:
            results, operands = types.replace("T", mnemonic.rpartition(".")[2]).split("=")
            bound = functools.partial(fn, *groups)
            return Semantics(bound, results.split(), operands.split(), **traits)

        return fn

    return register


@functools.cache
def lookup(mnemonic: str, shape: Shape) -> Semantics:
    for pattern, build in _TABLE:
        match = pattern.fullmatch(mnemonic)
        if match and (semantics := build(shape, *match.groups(""))):
            return semantics
    raise InvalidPtx(f"unknown instruction '{mnemonic}'")


def bits(type_: str) -> int:
    return 8 * DTYPES[type_].itemsize


def unsigned(value: Array) -> Array:
    return value.view(_UNSIGNED[value.itemsize])


def pairwise(fn: Function, lane: str) -> Function:
    """`fn` on both halves of packed operands."""

    def packed(*values: Array) -> Array:
        lanes = (np.ascontiguousarray(v).view(DTYPES[lane]) for v in np.broadcast_arrays(*values))
        return fn(*lanes).view(values[0].dtype)

    return packed


def joined(parts: Sequence[Array], threads: int) -> Array:
    """The `parts` of each thread side by side, as a vector is in memory."""
    rows = np.empty((threads, len(parts)), parts[0].dtype)
    for column, part in enumerate(parts):
        rows[:, column] = part
    return rows.ravel()


def apart(vectors: Array, part: str, count: int) -> Array:
    """A row for each of the `count` parts of the threads' vectors."""
    return vectors.view(DTYPES[part]).reshape(-1, count).T.copy()


def literal(text: str, type_: str) -> Array:
    """An immediate operand as an array of one element."""
    dtype, prefix = DTYPES[type_], text[:2].lower()
    try:
        if prefix in ("0f", "0d") and len(text) - 2 == 2 * dtype.itemsize:
            number = int(text[2:], 16)
        elif dtype.kind == "f":
            is_hex = prefix in ("0f", "0d")
            code = ">" + prefix[1:]
            real = struct.unpack(code, bytes.fromhex(text[2:]))[0] if is_hex else float(text)
            return np.array([real], dtype)
        else:
            number = int(text.removesuffix("U"), 0)
    except (ValueError, struct.error):
        raise InvalidPtx(f"'{text}' is neither declared nor a constant of type {type_}") from None
    if type_ == "pred":
        return np.array([number != 0])
    size = dtype.itemsize
    return np.frombuffer((number % (1 << 8 * size)).to_bytes(size, "little"), dtype)
