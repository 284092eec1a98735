"""Products on tensor cores, and the loads of their fragments. A whole warp runs each of them."""

import functools

import numpy as np

from ..errors import Violation
from ..races import WARP
from ..threads import Threads
from . import rounding
from .isa import Array, Semantics, Shape, family
from .memory_ops import locate

_ROW_BYTES = 16  # of an 8x8 piece of 16-bit elements


def _require_whole_warps(threads: Threads) -> None:
    if threads.ids.size % WARP or not threads.are_warps_whole:
        raise Violation("divergent warp operation: not all 32 threads run it")


def _piece(lanes: Array) -> Array:
    """The 8x8 matrices of which lane `l` has row `l // 4`, from column `2 * (l % 4)` on."""
    return lanes.reshape(-1, 8, 8)


@family("ldmatrix.sync.aligned.m8n8.x([124])(.trans)?.shared(?:::cta)?.b16")
def _load_matrices(_: Shape, number: str, transposes: str) -> Semantics:
    count = int(number)

    def fn(threads: Threads, base: Array, offset: Array) -> Array:
        _require_whole_warps(threads)
        running, gives_row = threads.running, threads.lane < 8 * count
        address = threads.each(base + offset)[gives_row]
        threads.running = threads.ids[gives_row]
        cells, index = locate(threads, "shared", "load", address, _ROW_BYTES, by_warp=True)
        threads.running = running
        pieces = cells.take(index).view("u2").reshape(-1, count, 8, 8)
        pieces = pieces.swapaxes(2, 3) if transposes else pieces
        registers = np.ascontiguousarray(pieces.swapaxes(0, 1)).view("u4").reshape(count, -1)
        return registers[0] if count == 1 else registers

    operands = ["address", "address"]
    return Semantics(fn, ["b32"] * count, operands, True, converts=True, shared_access=_ROW_BYTES)


@family("mma.sync.aligned.m16n8k(8|16).row.col.f32.(f16|bf16).(f16|bf16).f32")
def _multiply(_: Shape, inner: str, type_: str, other: str) -> Semantics | None:
    """The ISA leaves the order and the rounding of the sum open. Here it is rounded once."""
    depth = int(inner) // 8

    def factor(threads: Threads, register: Array) -> Array:
        halves = np.ascontiguousarray(threads.each(register)).view("u2")
        return _piece(rounding.decode(halves, type_).astype("f8"))

    def fn(threads: Threads, *registers: Array) -> list[Array]:
        _require_whole_warps(threads)
        pieces = list(map(functools.partial(factor, threads), registers[:-4]))
        lhs, rhs = pieces[: 2 * depth], np.concatenate(pieces[2 * depth :], axis=2).swapaxes(1, 2)
        results = []
        for half in (0, 1):
            product = (np.concatenate(lhs[half::2], axis=2) @ rhs).reshape(-1, 2)
            sums = registers[len(registers) - 4 + 2 * half :]
            results += [(product[:, column] + sums[column]).astype("f4") for column in (0, 1)]
        return results

    operands = ["b32"] * 3 * depth + ["f32"] * 4
    return Semantics(fn, ["f32"] * 4, operands, stateful=True) if type_ == other else None
