"""The thread's floating-point mode, which `torch.set_flush_denormal` changes."""

import contextlib
import ctypes
from collections.abc import Iterator

_libm = ctypes.CDLL("libm.so.6")
_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV
_ENVIRONMENT_BYTES = 64  # `fenv_t` takes 32 on x86-64 and 8 on AArch64


@contextlib.contextmanager
def default_mode() -> Iterator[None]:
    """Keep denormals and round to nearest, for numbers that outlive the caller's mode.

    Python, NumPy and LLVM all compute constants in the mode of the thread that they run on.
    """
    callers = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libm.fegetenv(callers)
    _libm.fesetenv(_DEFAULT)
    try:
        yield
    finally:
        _libm.fesetenv(callers)
