"""A plugin for pytest, with which the target "cpu" means an AArch64 processor under QEMU.

PYTHONPATH=test pytest -p sweeps.on_arm [--arm-cpu NAME] test/codegen/test_schedules.py

It suits tests that compile and compare in one process, on storages below 2 GiB. Those on the GPU
emulator are left out.
"""

import pytest
import torch

from remelt.codegen import targets
from remelt.codegen.emission import llvm

from support import arm, guards, lanewise
from support.arm import guest


def pytest_addoption(parser):
    parser.addoption("--arm-cpu", default="neoverse-n1", help="LLVM's name for the processor")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "emulate:" not in item.name]


@pytest.fixture(autouse=True)
def on_arm(request, monkeypatch):
    host = targets.resolve(f"cpu:{request.config.getoption('arm_cpu')}")
    monkeypatch.setattr(targets, "host", lambda: host)
    monkeypatch.setattr(lanewise, "compile_kernel", _compile_lanewise)
    monkeypatch.setattr(guards, "guarded", arm.emulated)
    with arm.emulated():
        yield


def _compile_lanewise(body, inputs, width=16, target="cpu"):
    """As `lanewise.compile_kernel`."""
    if not arm.is_arm(target):
        pytest.skip(f"{target} is not an AArch64 processor")
    target = targets.resolve(target)
    text, result = lanewise.build(body, inputs, width, target)
    code = llvm.emit_object(text, target)

    def call(*tensors):
        count, server = len(tensors[0]), guest.running(target)
        padded = [torch.cat([t, t[:1].expand(-count % width)]) for t in tensors]
        out = torch.empty(len(padded[0]), dtype=lanewise.torch_dtype(result))
        kernel, room = server.address(code, "kernel"), 8 * len(out)  # for the widest type
        starts = [room * i for i in range(len(tensors) + 1)]
        with server.shared(starts[-1] + room) as (memory, base):
            for start, x in zip(starts, padded, strict=False):
                memory[start : start + x.nbytes] = x.view(torch.uint8).numpy().tobytes()
            server.call(kernel, len(out) // width, *(base + start for start in starts))
            data = bytearray(memory[starts[-1] : starts[-1] + out.nbytes])
        return torch.frombuffer(data, dtype=out.dtype)[:count]

    return call
