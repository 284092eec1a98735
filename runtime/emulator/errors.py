"""What the emulator raises."""

import numpy as np
from numpy.typing import NDArray

from ..launchers.driver import DriverError


class InvalidPtx(DriverError):
    """Text that is not PTX, or that uses something the emulator does not know."""


class KernelFault(DriverError):
    """A kernel did something whose outcome is undefined on a GPU."""


class Violation(Exception):
    """Becomes a `KernelFault` in the machine, which knows the instruction and the thread."""

    def __init__(self, problem: str, position: int = 0) -> None:
        super().__init__(problem)
        self.position = position  # among the threads that are running


def forbid(offenders: NDArray[np.bool_], problem: str) -> None:
    if offenders.any():
        raise Violation(problem, int(offenders.argmax()))
