"""`CudaDriver` on a substitute for cuda-bindings' functions, with the bindings' own types."""

import ctypes
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runtime.emulator.test_emulator import RESULT, kernel

from remelt.runtime.emulator import EmulatedDriver, InvalidPtx
from remelt.runtime.launchers import driver
from remelt.runtime.launchers.driver import DriverError

cuda = pytest.importorskip("cuda.bindings.driver", reason="the cuda extra is not installed")

Status, Mode = cuda.CUresult, cuda.CUstreamCaptureMode
STATIC_SHARED, MOST_SHARED = 1024, 227 << 10
CODE = kernel("mov.u32 %r1, %r0;" + RESULT)
ONE = (1, 1, 1)


class Refusal(Exception):
    pass


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.mode = [0], Mode.CU_STREAM_CAPTURE_MODE_GLOBAL


class Gpu:
    """Two devices that keep the driver API's documented rules, and run kernels on the emulator.

    A stream capture is always under way somewhere, so setting up needs the relaxed mode.
    """

    def __init__(self):
        self.thread, self.emulator = Thread(), EmulatedDriver(90)
        self.word = ctypes.c_uint32(0xDEAD)
        self.objects, self.launches, self.calls = [None], [], []
        self.failing, self.operands, self.stream, self.dynamic_shared = None, None, 0, 48 << 10

    def __getattr__(self, name):
        real = getattr(cuda, name)
        if not name.startswith("cu"):
            return real
        method = object.__getattribute__(self, f"_{name}")
        has_result = name not in (
            "cuInit",
            "cuCtxPushCurrent",
            "cuFuncSetAttribute",
            "cuLaunchKernel",
        )

        def call(*arguments):
            self.calls.append(name)
            try:
                self.require(len(self.calls) != self.failing, "UNKNOWN")
                return (Status.CUDA_SUCCESS, method(*arguments))[: 1 + has_result]
            except Refusal as refusal:
                return (refusal.args[0], None)[: 1 + has_result]

        return call

    def require(self, condition, error="INVALID_VALUE"):
        if not condition:
            raise Refusal(getattr(Status, f"CUDA_ERROR_{error}"))

    def create(self, thing):
        self.require(self.thread.contexts[-1], "INVALID_CONTEXT")
        is_relaxed = self.thread.mode == Mode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.require(is_relaxed, "STREAM_CAPTURE_UNSUPPORTED")
        self.objects.append((self.thread.contexts[-1], thing))
        return len(self.objects) - 1

    def find(self, handle):
        context, thing = self.objects[int(handle)]
        self.require(context == self.thread.contexts[-1], "INVALID_HANDLE")
        return thing

    def _cuInit(self, flags):
        self.require(flags == 0)

    def _cuGetErrorString(self, status):
        return b"in words"

    def _cuDeviceGet(self, index):
        self.require(index < 2, "INVALID_DEVICE")
        return cuda.CUdevice(index)

    def _cuDeviceGetAttribute(self, key, device):
        return {97: MOST_SHARED - int(device)}[key.value]

    def _cuDevicePrimaryCtxRetain(self, device):
        return cuda.CUcontext(100 + int(device))

    def _cuCtxGetCurrent(self):
        return cuda.CUcontext(self.thread.contexts[-1])

    def _cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return cuda.CUcontext(self.thread.contexts.pop())

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.thread.mode = self.thread.mode, mode
        return previous

    def _cuMemHostAlloc(self, size, flags):
        self.require(size == 4 and flags & cuda.CU_MEMHOSTALLOC_DEVICEMAP)
        self.create(self.word)
        return ctypes.addressof(self.word)

    def _cuMemHostGetDevicePointer(self, host, flags):
        self.require(host == ctypes.addressof(self.word) and flags == 0)
        return cuda.CUdeviceptr(0xABC0)

    def _cuStreamCreate(self, flags):
        self.require(flags == 1)  # it does not wait for the default stream
        return cuda.CUstream(self.create("a stream"))

    def _cuModuleLoadDataEx(self, image, count, keys, values):
        options = {key.name: value for key, value in zip(keys, values, strict=True)}
        log = options["CU_JIT_ERROR_LOG_BUFFER"]
        assert (count, options["CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"]) == (len(keys), len(log))
        try:
            return cuda.CUmodule(self.create(self.emulator.load(image[: image.index(0)])))
        except InvalidPtx as error:
            log[: len(str(error))] = str(error).encode()
            raise Refusal(Status.CUDA_ERROR_INVALID_PTX) from None

    def _cuModuleGetFunction(self, module, name):
        self.require(name == b"kernel", "NOT_FOUND")
        return cuda.CUfunction(self.create(self.emulator.function(self.find(module), "kernel")))

    def _cuFuncGetAttribute(self, key, function):
        self.find(function)
        return {"CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES": STATIC_SHARED}[key.name]

    def _cuFuncSetAttribute(self, function, key, value):
        self.find(function)
        assert key.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        self.require(STATIC_SHARED + value <= MOST_SHARED)
        self.dynamic_shared = value

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
        function, params = self.find(function), b""
        self.require(shared <= self.dynamic_shared and not pointers)
        if extra:
            words = (ctypes.c_uint64 * 5).from_address(extra)
            settings = dict(zip(words[:4:2], words[1::2], strict=True))
            assert words[4] == 0  # the list's end; 1 is the key of the buffer, 2 of its size
            params = ctypes.string_at(settings[1], ctypes.c_size_t.from_address(settings[2]).value)
        self.launches.append((stream, params))
        if self.operands:
            self.emulator.launch(
                function, (gx, gy, gz), (bx, by, bz), shared, params, *self.operands
            )


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", gpu)
    monkeypatch.setattr(driver, "_api", driver._api.__wrapped__)
    monkeypatch.setattr(driver, "_drivers", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda i: gpu.stream * (i + 1), False
    )
    return gpu


def prepare(index=0):
    device = driver.cuda_driver(index)
    return device, device.function(device.load(CODE), "kernel")


def test_a_kernel_runs(gpu):
    device, function = prepare()
    out = torch.zeros(3, 40, dtype=torch.int32)
    gpu.operands, params = [out], struct.pack("QQ", 0, out.data_ptr())
    device.launch(function, (3, 1, 1), (40, 1, 1), MOST_SHARED - STATIC_SHARED, params)
    assert out.tolist() == [list(range(40))] * 3


def test_each_device_has_one_driver_and_loads_an_image_once(gpu):
    first, second = driver.cuda_driver(0), driver.cuda_driver(1)
    assert first is driver.cuda_driver(0)
    assert (first.max_shared, second.max_shared) == (MOST_SHARED, MOST_SHARED - 1)
    assert first.load(CODE) is first.load(CODE.encode()) is not second.load(CODE)


def test_parameters_go_whole_to_the_current_stream(gpu):
    device, function = prepare(1)
    for gpu.stream, params in (0, bytes(range(256)) * 127 + bytes(252)), (35, b"\1\0\2"), (0, b""):
        device.launch(function, ONE, ONE, 0, params)
        assert gpu.launches[-1] == (70 if gpu.stream else int(cuda.CU_STREAM_LEGACY), params)


def test_a_launch_makes_two_calls(gpu):
    device, function = prepare()
    gpu.thread.contexts, gpu.calls = [100], []
    device.launch(function, ONE, ONE, 0, b"")
    assert device.take_error() == 0 and gpu.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


@pytest.mark.parametrize("context", [0, 100, 101], ids=["none", "ours", "another"])
def test_a_thread_keeps_its_context_and_capture_mode(gpu, context):
    gpu.thread.contexts = [context]
    device, function = prepare()
    device.launch(function, ONE, ONE, 0, b"")
    assert len(gpu.launches) == 1
    assert (gpu.thread.contexts, gpu.thread.mode) == ([context], Mode.CU_STREAM_CAPTURE_MODE_GLOBAL)


def test_threads_do_not_share_a_parameter_buffer(gpu):
    both_have_packed, launch = threading.Barrier(2, timeout=30), gpu._cuLaunchKernel
    gpu._cuLaunchKernel = lambda *arguments: (both_have_packed.wait(), launch(*arguments))
    device, function = prepare()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda params: device.launch(function, ONE, ONE, 0, params), [b"a", b"bc"]))
    assert sorted(params for _, params in gpu.launches) == [b"a", b"bc"]


def test_every_status_is_checked(gpu):
    def use():
        gpu.calls, gpu.thread = [], Thread()
        driver._drivers.clear()
        device, function = prepare()
        device.launch(function, ONE, ONE, 0, b"")

    use()
    for number, name in enumerate(gpu.calls, 1):
        gpu.failing = number
        with pytest.raises(DriverError, match="CUDA_ERROR_UNKNOWN"):
            use()
        assert gpu.thread.contexts == [0] or name == "cuCtxPopCurrent"


def test_each_new_stream_is_another(gpu):
    device = driver.cuda_driver(0)
    first, second = device.new_stream(), device.new_stream()
    assert first != second and gpu.objects[first] == (100, "a stream")


def test_the_fault_word(gpu):
    device = driver.cuda_driver(0)
    assert (device.error_address, device.take_error()) == (0xABC0, 0)
    gpu.word.value = 2
    assert [device.take_error(), device.take_error()] == [2, 0]


def test_errors_name_their_cause(gpu):
    device, function = prepare()
    with pytest.raises(
        DriverError, match=r"cuda:0: CUDA_ERROR_INVALID_PTX \(in words\)\nthe PTX has"
    ):
        device.load("")
    with pytest.raises(DriverError, match=r"kernel 'absent' failed.*NOT_FOUND"):
        device.function(device.load(CODE), "absent")
    with pytest.raises(DriverError, match=r"grid \(1, 1, 1\).* 999999 bytes of shared memory"):
        device.launch(function, ONE, ONE, 999999, b"")
    with pytest.raises(DriverError, match="cuda:2: CUDA_ERROR_INVALID_DEVICE"):
        driver.cuda_driver(2)


def test_what_is_missing_is_named(gpu, monkeypatch):
    def fails_with(message):
        with pytest.raises(DriverError, match=message):
            driver.cuda_driver(0)

    def without_libcuda(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    fails_with("install a CUDA build of torch")
    gpu._cuInit = lambda flags: gpu.require(False, "NO_DEVICE")
    fails_with("no usable GPU: CUDA_ERROR_NO_DEVICE")
    gpu._cuInit = without_libcuda
    fails_with("found no NVIDIA driver")
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    fails_with("pip install cuda-bindings")
