"""The numbers of `melt.random`, `melt.philox` and `melt.draw` without kernels, for a check."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Words = NDArray[np.uint64]  # each below 2^32

_WORD, _LONG = 2**32 - 1, 2**64 - 1


def uniform(seed: int, stream: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    position = np.arange(math.prod(shape), dtype=np.uint64)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    bits = _philox(seed & _LONG, stream, 0, position) << 32
    if digits > 32:
        bits |= _philox(seed & _LONG, stream, 1, position)
    return torch.from_numpy((bits >> 64 - digits) * 2.0**-digits).to(dtype).view(shape)


def draw(generator: torch.Generator, count: int, threshold: int | None = None) -> torch.Tensor:
    """It advances `generator`."""
    words = count if threshold is None else 2 * count
    copy = torch.Generator().set_state(generator.get_state())
    torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=generator)  # a word each
    pairs = torch.empty(-(-words // 2), dtype=torch.int64, device="cpu")
    both = pairs.random_(-(2**63), None, generator=copy).numpy().view(np.uint64)
    if threshold is None:
        return torch.from_numpy(np.stack([both >> 32, both], 1).astype(np.uint32).ravel()[:count])
    return torch.from_numpy(np.packbits(both % 2**53 < threshold, bitorder="little"))


def philox(state: Sequence[int], positions: torch.Tensor) -> torch.Tensor:
    seed, used, threads, vector, stride = state
    turn, lane = np.divmod(positions.numpy().astype(np.uint64).ravel(), vector)
    number = turn // threads * stride + lane
    blocks = _blocks(seed & _LONG, used + (number >> 2), turn % threads)
    words = blocks[np.arange(len(number)), number & 3]
    return torch.from_numpy(words.astype(np.uint32)).view(positions.shape)


def _philox(seed: int, stream: int, draw: int, position: Words) -> Words:
    block = position[::4] >> 2
    return _blocks(seed, block, np.full_like(block, draw << 32 | stream)).ravel()[: len(position)]


def _blocks(seed: int, lower: NDArray[Any], upper: NDArray[Any]) -> Words:
    """Four words for each counter, which has those halves."""
    a, b, c, d = lower & _WORD, lower >> 32, upper & _WORD, upper >> 32
    for turn in range(10):
        low, high = seed + turn * 0x9E3779B9 & _WORD, (seed >> 32) + turn * 0xBB67AE85 & _WORD
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ low, right & _WORD, left >> 32 ^ d ^ high, left & _WORD
    return np.stack([a, b, c, d], 1)
