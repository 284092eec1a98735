"""Advances a GPU's generator as eager's kernel would, and tells ours which words that had drawn.

`melt.philox` describes the state. Eager's kernels run in blocks of 256 threads, and have no more
threads than the card holds at once, so their numbers depend on the card.
"""

import functools
import threading

import torch
from torch import Tensor

from .. import snapshots, torch_internals

_BLOCK, _VECTOR_BYTES = 256, 16
_EMULATED_THREADS = 132 * 2048  # an H100's

_lock = threading.Lock()  # reading an offset and advancing it are two calls
_found_exact: dict[int, bool] = {}


def reserve(
    count: int, device: torch.device, itemsize: int = 0, start: int = 0, base: Tensor | None = None
) -> Tensor:
    """For `count` elements.

    Eager's dropout takes vectors if its operand allows them. Then that has elements of `itemsize`
    bytes, from `start` bytes into `base` or into new memory.
    """
    vector = _VECTOR_BYTES // itemsize if itemsize else 1
    address = start + (0 if base is None else snapshots.address(base))
    while vector > 1 and (count % vector or address % (vector * itemsize)):
        vector //= 2
    threads = min(-(-max(count, 1) // _BLOCK) * _BLOCK, _resident_threads(device))
    is_exact = vector not in (2, 8) or device.type == "cpu" or _is_exact(vector, device)
    each = max(vector, 4) if is_exact else 4
    words = -(-count // (threads * each)) * each
    geometry = [threads, vector, vector if is_exact else max(vector, 4)]
    if device.type == "cpu":  # the emulator has no generator of its own
        seed = int(torch.empty((), dtype=torch.int64, device=device).random_())
        return torch.tensor([seed, 0, *geometry], device=device)
    generator = torch.cuda.default_generators[device.index]
    if torch.cuda.is_current_stream_capturing():
        return _under_capture(generator, words, geometry, device)
    with _lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + words)
    signed = (seed + 2**63) % 2**64 - 2**63
    state = torch.tensor([signed, offset // 4, *geometry], device="cpu")
    return state.to(device, non_blocking=True)  # the driver takes so few bytes at once


def _under_capture(
    generator: torch.Generator, words: int, geometry: list[int], device: torch.device
) -> Tensor:
    """Torch keeps the seed and the offset on the device, and sets them before each replay."""
    state = torch.zeros(5, dtype=torch.int64, device=device)
    if found := torch_internals.reserve_under_capture(generator, words):
        seed, offset, earlier = found
        state[:1].copy_(seed)
        state[1:2].copy_((offset + int(earlier)) // 4)
    else:  # a bundle may run on a torch that lacks it; the numbers are then good, but not eager's
        state[:1].random_()
    for field, number in enumerate(geometry, 2):
        state[field].fill_(number)
    return state


@functools.cache
def _resident_threads(device: torch.device) -> int:
    if device.type == "cpu":
        return _EMULATED_THREADS
    card = torch.cuda.get_device_properties(device)
    return int(
        card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK) * _BLOCK
    )


def _is_exact(vector: int, device: torch.device) -> bool:
    """Whether eager's dropout takes just the words that it uses. Its releases differ in that.

    Some reserve too few for vectors of 8, and some skip two words after each vector of 2. So it is
    tried once, outside any capture, and the generator is set back.
    """
    if vector in _found_exact or torch.cuda.is_current_stream_capturing():
        return _found_exact.get(vector, False)
    generator, threads = torch.cuda.default_generators[device.index], _resident_threads(device)

    def dropped(count: int, dtype: torch.dtype) -> tuple[Tensor, int]:
        with _lock:
            offset = generator.get_offset()
            _, mask = torch.native_dropout(torch.ones(count, dtype=dtype, device=device), 0.5, True)
            words = generator.get_offset() - offset
            generator.set_offset(offset)
        return mask, words

    if vector == 8:
        _found_exact[8] = dropped(8, torch.float16)[1] == 8
    else:  # is the first threads' second pair the rest of their first four words?
        pairs, fours = (dropped(4 * threads + more, torch.float32)[0] for more in (2, 4))
        second = pairs[2 * threads :][: 2 * _BLOCK].view(-1, 2)
        _found_exact[2] = torch.equal(second, fours[: 4 * _BLOCK].view(-1, 4)[:, 2:])
    return _found_exact[vector]
