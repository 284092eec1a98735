"""Counter-based random numbers: a pure function of a seed, a stream and a position."""

from collections.abc import Sequence

from ...dialects.dtypes import BF16, F16, F32, F64, I32, I64, U32, U64, DType
from . import control
from .casts import cast
from .lanes import Lanes

_DIGITS = {BF16: 8, F16: 11, F32: 24, F64: 53}
_PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def uniform(
    seed: Lanes, stream: Lanes | int, position: Lanes, dtype: DType, consecutive: bool = False
) -> Lanes:
    """A multiple of 2^-digits in [0, 1), where `dtype` has that many digits.

    `consecutive` promises that the lanes count up from a multiple of min(width, 4). It saves
    work and changes no result; nor do the width and the type of `position`.
    """
    seed = seed.view(U64)
    key = stream.view(U64) if isinstance(stream, Lanes) else seed.emit.constant(stream, U64)
    position = position.view(U64 if position.dtype.bits == 64 else U32)
    first = _philox_word(seed, key, 0, position, consecutive)
    digits = _DIGITS[dtype]
    if dtype is F64:
        high = cast(first, U64) << 32
        low = cast(_philox_word(seed, key, 1, position, consecutive), U64)
        whole = ((high | low) >> 64 - digits).view(I64)
    else:
        whole = (first >> 32 - digits).view(I32)
    return (cast(whole, dtype.computed_in) * 2.0**-digits).view(dtype)


def as_eager(state: Sequence[Lanes], position: Lanes, consecutive: bool) -> Lanes:
    """The words of `melt.philox`. `consecutive` is as for `uniform`."""
    emit, width = position.emit, position.width
    position = position.view(U64 if position.dtype.bits == 64 else U32)
    seed, used = (x.view(U64) for x in state[:2])
    threads, vector, stride = (cast(x, position.dtype) for x in state[2:])
    shift = emit.imin(vector >> 1, 3)  # its logarithm

    def block_of(position: Lanes) -> tuple[list[Lanes], Lanes]:
        """Four words, and which of them is the element's."""
        turn = position >> shift
        rounds = emit.udiv(turn, threads)
        number = rounds * stride + (position & vector - 1)
        counter = [*_words(used + cast(number >> 2, U64)), *_words(turn - rounds * threads)]
        return philox(counter, list(_words(seed))), number

    def one_by_one() -> list[Lanes]:
        """In a loop, which keeps the code short and the registers few."""

        def lane(number: Lanes, found: list[Lanes]) -> list[Lanes]:
            is_own = emit.iota(I32, width).eq(number)
            own = emit.extract(position, 0)
            for other in range(1, width):
                own = emit.select(number.eq(other), emit.extract(position, other), own)
            return [emit.select(is_own, _chosen(*block_of(own)), found[0])]

        return control.loop(emit, I32, (0, width, 1), lane, [emit.constant(0, U32, width)])

    def together() -> list[Lanes]:
        blocks = [block_of(emit.extract(position, lane)) for lane in range(0, width, 4)]
        if width == 2:
            words, number = blocks[0]
            return [emit.pack([_chosen(words, number), _chosen(words, number | 1)])]
        return [emit.pack([word for words, _ in blocks for word in words])]

    if width == 1 or not consecutive:
        return one_by_one()[0]
    return control.choose(
        vector >= min(width, 4), [emit.constant(0, U32, width)], together, one_by_one
    )[0]


def _chosen(words: Sequence[Lanes], number: Lanes) -> Lanes:
    emit, odd, upper = number.emit, (number & 1).ne(0), (number & 2).ne(0)
    lower_pair = emit.select(odd, words[1], words[0])
    return emit.select(upper, emit.select(odd, words[3], words[2]), lower_pair)


def _words(x: Lanes) -> tuple[Lanes, Lanes]:
    """The low and the high word."""
    if x.dtype is U32:
        return x, x.emit.constant(0, U32)
    return cast(x, U32), cast(x >> 32, U32)


def philox(counter: list[Lanes], key: list[Lanes]) -> list[Lanes]:
    """Philox4x32-10 (Salmon et al., 2011): four words from four of counter and two of key."""
    for _ in range(10):
        low0, high0 = _words(cast(counter[0], U64) * _PHILOX_MULTIPLIERS[0])
        low1, high1 = _words(cast(counter[2], U64) * _PHILOX_MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [word + step for word, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return counter


def _philox_word(
    seed: Lanes, stream: Lanes, draw: int, position: Lanes, consecutive: bool
) -> Lanes:
    """Word `position % 4` of the block whose counter is (position // 4, stream, draw)."""
    emit, width = position.emit, position.width
    leaders = emit.shuffle(position, position, range(0, width, 4)) if consecutive else position
    counter = [*_words(leaders >> 2), cast(stream, U32), emit.constant(draw, U32)]
    words = philox(counter, list(_words(seed)))
    if consecutive and width >= 4:
        return emit.pack([emit.extract(words[lane % 4], lane // 4) for lane in range(width)])
    return _chosen(words, position)
