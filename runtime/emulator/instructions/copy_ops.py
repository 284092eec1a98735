"""`cp.async`, from global into shared memory."""

import numpy as np

from ..errors import Violation, forbid
from ..threads import Threads
from .isa import Array, Semantics, Shape, family, instruction
from .memory_ops import locate

_SIZES = {"ca": (4, 8, 16), "cg": (16,)}


def _read(threads: Threads, address: Array, size: int, lengths: Array) -> Array:
    """Zeros follow each thread's `lengths` bytes. With a length of 0, nothing is read."""
    data, running = np.zeros((address.size, size), "u1"), threads.running
    if (reads := lengths > 0).any():
        threads.running = threads.ids[reads]
        cells, index = locate(threads, "global", "load", address[reads], size)
        threads.running = running
        data[reads] = cells.take(index).view("u1").reshape(-1, size)
    data[np.arange(size) >= lengths[:, None]] = 0
    return data


@family("cp.async.(ca|cg).shared(?:::cta)?.global(?:.L2::(?:64|128|256)B)?")
def _copy(shape: Shape, cache: str) -> Semantics:
    def fn(threads: Threads, *operands: Array) -> None:
        target, source = (threads.each(operands[i] + operands[i + 1]) for i in (0, 2))
        size, lengths = int(operands[4][0]), threads.each(operands[-1])
        if size not in _SIZES[cache]:
            raise Violation(f"'cp.async.{cache}' cannot copy {size} bytes")
        forbid(lengths > size, "an asynchronous copy reads more than it writes")
        data = _read(threads, source, size, lengths)
        cells, index = locate(threads, "shared", "store", target, size)
        threads.copies.start(threads.ids, index, data.reshape(-1).view(cells.dtype))

    operands = ["address"] * 4 + ["u32"] * (2 if len(shape) == 4 else 1)
    return Semantics(fn, [], operands, True, converts=True, shared_access=_SIZES[cache][0])


@instruction("cp.async.commit_group", "=", stateful=True)
def _commit(threads: Threads) -> None:
    threads.copies.commit(threads.ids)


@instruction("cp.async.wait_group", "= u32", stateful=True)
def _wait(threads: Threads, spared: Array) -> None:
    """To the other threads, what arrives is a store that takes a barrier."""
    for copy in threads.copies.wait(threads.ids, int(spared[0])):
        size = copy.data.itemsize
        threads.races.access("store", copy.cells, size, threads.layout.within[copy.threads])
        threads.memories["shared"].cells[size][copy.cells] = copy.data


@instruction("cp.async.wait_all", "=", stateful=True)
def _wait_for_all(threads: Threads) -> None:
    _commit(threads)
    _wait(threads, np.zeros(1, "u4"))
