"""Runs kernels for AArch64 on any Linux machine, under QEMU's user mode.

`arm.check(fn, *args)` is `check` for such a target. Calls of ATen still run in this process.
"""

import contextlib
import os
from unittest import mock

import pytest

from remelt.codegen import targets
from remelt.runtime.launchers import native
from remelt.runtime.plans.program import Program

from support import compiled
from support.arm import guest
from support.arm.kernels import ArmKernels

# Marks a test. Where REMELT_REQUIRE_QEMU is set, as in CI, it fails without QEMU instead.
needs_qemu = pytest.mark.skipif(
    not guest.is_installed() and not os.environ.get("REMELT_REQUIRE_QEMU"), reason=guest.ADVICE
)


def is_arm(target):
    """Whether this name of a target means an AArch64 processor."""
    return targets.architecture(targets.resolve(target)) == "aarch64"


@contextlib.contextmanager
def emulated(fence=None):
    """For the programs that are compiled or loaded meanwhile.

    Their buffers always have guard bytes, and a `fence` as in `support.guards`. Do not use that
    module's `guarded` as well.
    """
    own_kernels, own_mismatch = Program.kernels, native.mismatch

    def kernels(program, device):
        if is_arm(program.target):
            return ArmKernels(program.code, targets.resolve(program.target), fence)
        return own_kernels(program, device)

    def mismatch(target, machine, features):
        return None if machine == "aarch64" else own_mismatch(target, machine, features)

    with (
        mock.patch.object(Program, "kernels", kernels),
        mock.patch.object(native, "mismatch", mismatch),
    ):
        yield


def check(fn, *args, cpu="neoverse-n1", fence=None, **settings):
    """The other `settings` are those of `support.compiled.check`."""
    target = f"cpu:{cpu}"
    assert is_arm(target), f"{cpu!r} is not an AArch64 processor"
    with emulated(fence):
        return compiled.check(fn, *args, target=target, **settings)
