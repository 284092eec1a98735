"""What the launcher needs of a GPU, on the CUDA driver API. The emulator has the same methods."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import torch_internals

Dim3 = tuple[int, int, int]

_MAX_PARAMS = 32764  # bytes; the driver's limit since CUDA 12.1
_LEGACY_STREAM = 1  # the default stream that torch means by 0, however the bindings are set up


class DriverError(RuntimeError):
    """The driver is missing, or it refused a call."""


class DeviceAssertion(DriverError):
    """A kernel's assertion has failed in the emulator. On a card, torch's next wait raises."""


@functools.cache
def _api() -> Any:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DriverError(
            'running on a GPU needs cuda-bindings: run `pip install ".[cuda]"` in the Remelt '
            "checkout, or `pip install cuda-bindings`"
        ) from error
    try:
        (status,) = api.cuInit(0)
    except RuntimeError as error:  # the bindings raise if they cannot find libcuda
        raise DriverError(
            "found no NVIDIA driver (libcuda): install one for CUDA 12 or later, or use the "
            "target 'emulate:sm_90' with CPU tensors"
        ) from error
    if status:
        raise DriverError(f"the NVIDIA driver found no usable GPU: {status.name}")
    return api


class _LaunchBuffer(threading.local):
    """The `extra` list of cuLaunchKernel, the size that it points to, and the parameters.

    The driver copies them before it returns, so each thread needs only one.
    """

    def __init__(self, api: Any) -> None:
        self.memory = (ctypes.c_uint64 * (6 + _MAX_PARAMS // 8 + 1))()
        start = ctypes.addressof(self.memory)
        self.memory[:5] = [
            *(api.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, start + 48),
            *(api.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, start + 40),
            api.CU_LAUNCH_PARAM_END_AS_INT,
        ]
        raw = memoryview(self.memory).cast("B")
        self.parts = start, raw[40:48].cast("Q"), raw[48:]


class CudaDriver:
    """A GPU, in the primary context that torch uses. Kernels go to torch's current stream.

    Modules are never unloaded, since a captured CUDA graph may outlive the code that built it.
    """

    max_shared: int  # the most bytes that one block can have, static and dynamic together
    error_address: int  # of the 32-bit error word, where a kernel stores a device error's code

    def __init__(self, index: int) -> None:
        self._api = api = _api()
        if not torch.cuda.is_available():
            raise DriverError("this PyTorch cannot use the GPU: install a CUDA build of torch")
        torch.cuda.init()  # type: ignore[no-untyped-call]
        self._index = index
        self._current_stream = torch_internals.cuda_stream_getter()
        self._get_context, self._launch = api.cuCtxGetCurrent, api.cuLaunchKernel
        self._buffer = _LaunchBuffer(api)
        self._modules: dict[bytes, Any] = {}
        device = self._call("cuDeviceGet", index)
        key = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.max_shared = int(self._call("cuDeviceGetAttribute", key, device))
        self._context = self._call("cuDevicePrimaryCtxRetain", device)
        self._context_address = int(self._context)
        with self._setting_up():
            flags = api.CU_MEMHOSTALLOC_PORTABLE | api.CU_MEMHOSTALLOC_DEVICEMAP
            host = int(self._call("cuMemHostAlloc", 4, flags))
            self.error_address = int(self._call("cuMemHostGetDevicePointer", host, 0))
        self._error_word = ctypes.c_uint32.from_address(host)
        self._error_word.value = 0

    def load(self, image: str | bytes) -> Any:
        """Load PTX text or a cubin."""
        data = image.encode() if isinstance(image, str) else image
        if data not in self._modules:
            option, log = self._api.CUjit_option, bytearray(4096)
            keys = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
            with self._setting_up():
                status, module = self._api.cuModuleLoadDataEx(
                    data + b"\0", 2, keys, [log, len(log)]
                )
            if status:
                details = log.partition(b"\0")[0].decode(errors="replace")
                raise DriverError(f"{self._error('loading kernels', status)}\n{details}".strip())
            self._modules[data] = module
        return self._modules[data]

    def function(self, module: Any, name: str) -> Any:
        attribute = self._api.CUfunction_attribute
        with self._setting_up():
            status, function = self._api.cuModuleGetFunction(module, name.encode())
            if status:
                raise self._error(f"looking up kernel '{name}'", status)
            key = attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            spare = self.max_shared - self._call("cuFuncGetAttribute", key, function)
            # Without this a launch gets at most 48 KiB. It reserves nothing.
            key = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, key, spare)
        return function

    def launch(self, function: Any, grid: Dim3, block: Dim3, shared: int, params: bytes) -> None:
        """Start a kernel with `shared` bytes of dynamic shared memory. No extent may be zero.

        `params` holds each parameter at its natural alignment, with no padding after the last.
        """
        status, context = self._get_context()
        if status:
            raise self._error("cuCtxGetCurrent", status)
        if int(context) != self._context_address:  # a new thread, or another device
            with self._current():
                return self.launch(function, grid, block, shared, params)
        extra, size, buffer = self._buffer.parts
        size[0] = length = len(params)
        buffer[:length] = params
        stream = self._current_stream(self._index) or _LEGACY_STREAM
        (gx, gy, gz), (bx, by, bz) = grid, block  # a call with stars is slower
        (status,) = self._launch(
            function, gx, gy, gz, bx, by, bz, shared, stream, 0, extra if length else 0
        )
        if status:
            shape = f"grid {grid}, block {block} and {shared} bytes of shared memory"
            raise self._error(f"launching a kernel with {shape}", status)

    def new_stream(self) -> int:
        """The handle of one that is never destroyed, so that no later one has the same."""
        with self._setting_up():
            flags = self._api.CUstream_flags.CU_STREAM_NON_BLOCKING
            return int(self._call("cuStreamCreate", flags.value))

    def take_error(self) -> int:
        """Read and clear the error word, without waiting for kernels that are still running."""
        code = self._error_word.value
        if code:
            self._error_word.value = 0
        return code

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Use our context, and leave the thread with the one it had, which may be none."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """For one-time work, which a stream capture on any thread would otherwise forbid."""
        relaxed = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self._current():
            previous = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", previous)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status:
            raise self._error(name, status)
        return results[0] if results else None

    def _error(self, action: str, status: Any) -> DriverError:
        unknown, text = self._api.cuGetErrorString(status)
        meaning = "" if unknown else f" ({text.decode()})"
        return DriverError(f"{action} failed on cuda:{self._index}: {status.name}{meaning}")


_drivers: dict[int, CudaDriver] = {}


def cuda_driver(index: int) -> CudaDriver:
    """The process's one driver for the GPU that torch calls `cuda:<index>`."""
    return _drivers.get(index) or _drivers.setdefault(index, CudaDriver(index))
