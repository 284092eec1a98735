"""Launches GPU kernels, on a card or in the emulator.

A kernel may be specialised for `aligned` operands, and for sizes at which the expressions `zeros`
vanish. Then it has a *general variant* too, and each launch picks one.
"""

import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import snapshots, torch_internals
from ..plans.expressions import is_symbol, python
from ..plans.script import Script
from . import device_errors, profiling
from .driver import CudaDriver, DeviceAssertion, cuda_driver

if TYPE_CHECKING:
    from ..emulator import EmulatedDriver


class GpuKernels:
    """`code` is PTX or a cubin. With the CPU as its `device`, PTX runs in the emulator."""

    takes_tensors = True

    def __init__(self, code: bytes, device: torch.device, target: str) -> None:
        self.driver: CudaDriver | EmulatedDriver
        if device.type == "cpu":
            from ..emulator import emulated_driver

            self.driver = emulated_driver(int(target.rpartition("_")[2]))
        else:
            index = torch.cuda.current_device() if device.index is None else device.index
            device, self.driver = torch.device("cuda", index), cuda_driver(index)
        self.device = device
        self.module: Any = self.driver.load(code) if code else None

    def begin(self) -> None:
        """Raise what a kernel has reported since the last call. This does not wait for any."""
        code = self.driver.take_error()
        if code and code != device_errors.ZERO_DIVISION:  # which eager lets pass on a GPU
            raise device_errors.error(code, "a GPU kernel of an earlier call")

    def launcher(self, step: dict[str, Any]) -> Callable[..., None]:
        driver, name, count = self.driver, step["kernel"], len(step["operands"])
        if self.module is None:
            raise LookupError(f"there is no code for kernel '{name}'")
        tensors, addresses = ([f"{letter}{i}" for i in range(count)] for letter in "ta")
        sizes = [python(n) if is_symbol(n) else f"c{i}" for i, n in enumerate(step["sizes"])]
        script, is_emulated = Script(), self.device.type == "cpu"
        launch = functools.partial(self._emulate, step) if is_emulated else driver.launch
        script.names |= {
            "start": launch,
            "recorded": functools.partial(profiling.record, name, launch),
            "profiler": torch_internals.profiler_state,
            "pack": struct.Struct(f"{count + 1}Q{len(sizes)}q").pack,
            "error_word": driver.error_address,
            "kernel": driver.function(self.module, name),
        }

        def start(function: str, shape: list[Any]) -> str:
            blocks, threads, shared = map(python, shape)
            packed = f"pack({', '.join([*addresses, 'error_word', *sizes])})"
            operands = ", ".join(tensors) if is_emulated else ""  # to watch its accesses
            geometry = f"(blocks, 1, 1), ({threads}, 1, 1), {shared}"
            call = f"go({function}, {geometry}, {packed}, {operands})"
            return f"(blocks := {blocks}) > 0 and {call}"

        for address, tensor in zip(addresses, tensors, strict=True):
            script.line(f"{address} = {tensor}.{snapshots.ADDRESS}()")
        script.line(f"go = recorded if profiler[{torch_internals.IS_PROFILING!r}] else start")
        if "general" in step:
            script.names["general"] = driver.function(self.module, f"{name}_general")
            unfit = [f"({' | '.join(addresses[i] for i in step['aligned']) or 0}) & 15"]
            unfit += map(python, step["zeros"])
            unfit.append(f"{python(step['shape'][2])} > {driver.max_shared}")
            script.line(f"if {' or '.join(unfit)}: {start('general', step['general'])}")
            script.line(f"else: {start('kernel', step['shape'])}")
        else:
            script.line(start("kernel", step["shape"]))
        if is_emulated:  # the kernel has finished, so its error need not wait
            script.names["finish"] = lambda: self.finish(device_errors.where(step))
            script.line("finish()")
        return script.define("launch", ", ".join(["context", *tensors, *sizes]), "GPU launch")

    def _emulate(self, step: dict[str, Any], *arguments: Any) -> None:
        try:
            self.driver.launch(*arguments)
        except DeviceAssertion as failure:
            kind = type(device_errors.error(self.driver.take_error(), ""))
            raise kind(f"{failure}, in {device_errors.where(step)}") from None

    def finish(self, where: str) -> None:
        """Wait for the kernels that have been started, and raise what they have reported."""
        if self.device.type != "cpu":
            torch.cuda.synchronize(self.device)
        if code := self.driver.take_error():
            raise device_errors.error(code, where)
