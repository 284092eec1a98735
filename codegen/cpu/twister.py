"""The kernel of `melt.draw`: the Mersenne Twister of torch's CPU generator, as vector code.

Its words follow `x[k + 624] = twist(x[k], x[k + 1], x[k + 397])`. The nearest of those lies 227
back, so a vector of them can be made at once. A thread has a buffer that starts with a block of 624
words. It appends a *chunk* of further words, turns as many into output, and keeps the last block.

The stream is serial, but skipping a word costs only half as much as using it. So each thread runs
through the words of those before it, and takes a share that is half as large as its predecessor's.
"""

from collections.abc import Callable

from ...dialects.dtypes import I32, I64, U8, U32, U64
from ..emitter import casts, control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Pointer, on_stack

BLOCK, MIDDLE = 624, 397
CHUNK = 4 * BLOCK  # with one block more it fills a third of a first-level cache
LANES = 16  # divides a block, and gives whole bytes of a mask
MOST_THREADS = 4  # a fifth would get a thirtieth of the work

# Where `torch.Generator.get_state` has them, in bytes. It holds each word in 64 bits.
_LEFT, _NEXT, _WORDS = 8, 16, 24


def words_for(count: Lanes, is_mask: bool) -> Lanes:
    """Eager compares 53 bits of two words for each element of a mask."""
    return count * 2 if is_mask else count


class Twister:
    """Builds one thread's share of `count` words, or bits of a mask if there is a `threshold`."""

    def __init__(self, out: Pointer, count: Lanes, threshold: Lanes | None) -> None:
        self.emit, self.out, self.threshold = out.emit, out, threshold
        self.words = words_for(count, threshold is not None)
        self.buffer = on_stack(self.emit, U32, BLOCK + CHUNK + 2 * LANES)

    def build(self, before: Pointer, after: Pointer, thread: Lanes, threads: Lanes) -> None:
        """`before` is the generator's state. The last share leaves the new one in `after`."""
        emit, chunks = self.emit, self.emit.udiv(self.words + (CHUNK - 1), CHUNK)
        sharing = emit.imin(threads, MOST_THREADS)
        whole = emit.constant(1, I64) << sharing
        first, stop = (
            emit.udiv(chunks * (whole - (whole >> emit.imin(t, sharing))), whole - 1)
            for t in (thread, thread + 1)
        )
        with control.when(first < stop):
            used = self._read_state(before)

            def chunk(number: Lanes, _: list[Lanes]) -> None:
                length = emit.imin(self.words - number * CHUNK, CHUNK)
                end = used + length
                last_block = emit.udiv(end - 1, BLOCK) * BLOCK
                is_last = number.eq(chunks - 1)
                self._twist(emit.select(is_last, last_block, CHUNK))
                with control.when(number >= first):
                    self._emit_output(used, length, number * CHUNK)
                with control.when(is_last):
                    self._write_state(after, last_block, end - last_block)
                with control.when(~is_last):
                    self._each(BLOCK, lambda k: self._store(k, self._load(k + CHUNK)))

            control.loop(emit, I64, (0, stop, 1), chunk)

    def _each(self, stop: Lanes | int, body: Callable[[Lanes], None]) -> None:
        control.loop(self.emit, I64, (0, stop, LANES), lambda k, _: body(k))

    def _load(self, position: Lanes) -> Lanes:
        return self.buffer.at(position).read(LANES)

    def _store(self, position: Lanes, words: Lanes) -> None:
        self.buffer.at(position).write(words)

    def _read_state(self, state: Pointer) -> Lanes:
        """Returns how many words of the block have been used. Torch counts down from 625."""

        def copy(k: Lanes) -> None:
            self._store(k, casts.cast(state.at(k * 8 + _WORDS).view(U64).read(LANES), U32))

        self._each(BLOCK, copy)
        return BLOCK + 1 - casts.cast(state.at(_LEFT).view(I32).read(), I64)

    def _write_state(self, state: Pointer, block: Lanes, used: Lanes) -> None:
        def copy(k: Lanes) -> None:
            wide = casts.cast(self._load(block + k), U64)
            state.at(k * 8 + _WORDS).view(U64).write(wide)

        self._each(BLOCK, copy)
        state.at(_LEFT).view(I32).write(casts.cast(BLOCK + 1 - used, I32))
        state.at(_NEXT).view(I64).write(used)

    def _twist(self, count: Lanes) -> None:
        def step(k: Lanes) -> None:
            high, low, middle = (self._load(k + offset) for offset in (0, 1, MIDDLE))
            mixed = (high & 0x80000000 | low & 0x7FFFFFFF) >> 1 ^ middle
            odd = ((low << 31).view(I32) >> 31).view(U32)
            self._store(k + BLOCK, mixed ^ odd & 0x9908B0DF)

        self._each(count, step)

    def _emit_output(self, start: Lanes, length: Lanes, done: Lanes) -> None:
        """Use `length` words of the buffer from `start` on, which follow `done` in the draw."""
        emit, step = self.emit, LANES * (1 if self.threshold is None else 2)
        whole = length & -step

        def vector(k: Lanes, left: Lanes | None) -> None:
            if self.threshold is None:
                mask = None if left is None else emit.iota(I32, LANES) < casts.cast(left, I32)
                self.out.view(U32).at(done + k).write(_tempered(self._load(start + k)), mask)
            else:
                self._put_bits(done + k >> 4, self._kept(start + k, self.threshold), left)

        control.loop(emit, I64, (0, whole, step), lambda k, _: vector(k, None))
        with control.when(whole < length):
            vector(whole, length - whole)

    def _kept(self, position: Lanes, threshold: Lanes) -> Lanes:
        """The second word of a pair matters only if the first ties: once in two million times."""
        emit, pairs = self.emit, (self._load(position), self._load(position + LANES))
        high, low = (casts.cast(part, U32) for part in (threshold >> 32, threshold))

        def word(which: int) -> Lanes:
            return _tempered(emit.shuffle(*pairs, range(which, 2 * LANES, 2)))

        top, limit = (word(0) & (1 << 21) - 1).view(I32), high.view(I32)
        return emit.patch(top.eq(limit), [top < limit], lambda: [word(1) < low])[0]

    def _put_bits(self, byte: Lanes, kept: Lanes, words_left: Lanes | None) -> None:
        emit, count, mask = self.emit, LANES // 8, None
        if words_left is not None:
            elements = casts.cast(words_left >> 1, I32)
            kept &= emit.iota(I32, LANES) < elements
            mask = emit.iota(I32, count) * 8 < elements
        self.out.at(byte).write(emit.build("llvm.bitcast", U8, count, [kept.ir]), mask)


def _tempered(x: Lanes) -> Lanes:
    x ^= x >> 11
    x ^= x << 7 & 0x9D2C5680
    x ^= x << 15 & 0xEFC60000
    return x ^ x >> 18
