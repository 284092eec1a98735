"""Lends the state of torch's default CPU generator to a kernel that draws from it."""

import ctypes
from collections.abc import Callable

import torch

from .. import forks
from ..torch_internals import GENERATOR_STATE_BYTES

_lock = forks.RenewedLock()


def advance(draw: Callable[[int, int], None]) -> None:
    """`draw` takes the addresses of the state, and of a copy in which it is to leave the next one.

    Torch's own lock is out of reach. So if another thread's eager code has drawn meanwhile, this
    draws again. One that draws between that comparison and the update gets numbers that we took.
    """
    generator = torch.default_generator
    with _lock.current:
        while True:
            before, after = generator.get_state(), generator.get_state()
            seen = _contents(before)
            draw(before.data_ptr(), after.data_ptr())
            if _contents(generator.get_state()) == seen:
                generator.set_state(after)
                return


def _contents(state: torch.Tensor) -> bytes:
    if state.nbytes != GENERATOR_STATE_BYTES:
        raise RuntimeError(f"kernels cannot draw from the generator of torch {torch.__version__}")
    return ctypes.string_at(state.data_ptr(), GENERATOR_STATE_BYTES)
