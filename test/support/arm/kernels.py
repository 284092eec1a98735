"""Launches CPU kernels in a guest, on copies of their operands' storages.

The shared memory of a launch has the kernel's words, and then each buffer between two pages that
the guest may not touch. The rest of a buffer's own pages are guard bytes.
"""

import ctypes
import mmap
import struct

import torch

from remelt.runtime.launchers import device_errors
from remelt.runtime.launchers.cpu import with_generator
from remelt.runtime.torch_internals import GENERATOR_STATE_BYTES

from support.arm import guest
from support.guards import FILL, GUARD

PAGE = mmap.PAGESIZE


def _whole_pages(size):
    return -(-size // PAGE) * PAGE


class _Copy:
    """Of `size` bytes at `address`. It lies at `start`, in the pages from `first` to `end`."""

    def __init__(self, address, size, first, fence):
        assert size < 2**31, "a storage of 2 GiB or more is too large to copy to the guest"
        self.address, self.size, self.first = address, size, first
        self.end = first + _whole_pages(size + 3 * GUARD)
        as_aligned = first + GUARD + address % GUARD
        self.start = {None: as_aligned, "before": first, "after": self.end - size}[fence]

    def write(self, memory):
        memory[self.first : self.end] = bytes([FILL]) * (self.end - self.first)
        memory[self.start : self.start + self.size] = ctypes.string_at(self.address, self.size)

    def read(self, memory, kernel):
        stop = self.start + self.size
        guards = {"before": memory[self.first : self.start], "after": memory[stop : self.end]}
        for side, guard in guards.items():
            assert guard.count(FILL) == len(guard), f"kernel '{kernel}' wrote {side} a buffer"
        ctypes.memmove(self.address, memory[self.start : stop], self.size)


class ArmKernels:
    device = torch.device("cpu")
    takes_tensors = True
    begin = staticmethod(torch.get_num_threads)

    def __init__(self, code, target, fence=None):
        self.code, self.target, self.fence = code, target, fence

    def launcher(self, step):
        count = len(step["operands"])

        def launch(threads, *arguments):
            words = [threads, *map(_pointer, arguments[:count]), *arguments[count:]]
            if step.get("workspace"):
                size = -(-threads * step["workspace"] // 64) * 64  # aligned beside a fence too
                workspace = torch.full((size,), FILL, dtype=torch.uint8)
                words.append(_pointer(workspace))
            if step.get("effects") != "random":
                self._run(step, words)
                return

            def draw(*states):
                self._run(step, words + [(state, GENERATOR_STATE_BYTES, 0) for state in states])

            with_generator(draw)

        return launch

    def _run(self, step, words):
        """Each of the `words` is a number, or a pointer as `_pointer` gives it."""
        copies, end = {}, _whole_pages(8 * len(words))
        for address, size, _ in (word for word in words if isinstance(word, tuple)):
            if address not in copies:
                copies[address] = _Copy(address, size, end + PAGE, self.fence)
                end = copies[address].end
        server = guest.running(self.target)
        kernel = server.address(self.code, step["kernel"])
        with server.shared(end + PAGE) as (memory, base):
            for copy in copies.values():
                copy.write(memory)
                server.forbid(base + copy.first - PAGE)
            server.forbid(base + end)
            for word in words:
                if isinstance(word, tuple):
                    address, _, offset = word
                    word = base + copies[address].start + offset
                memory.write(struct.pack("q", word))
            try:
                code = server.call(kernel, base, 0)
            except guest.Crash as crash:
                raise guest.Crash(f"{crash} in {device_errors.where(step)}") from None
            for copy in copies.values():
                copy.read(memory, step["kernel"])
        if code:
            raise device_errors.error(code, device_errors.where(step))


def _pointer(x):
    """The address and size of its storage, and its offset there, all in bytes."""
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes(), x.storage_offset() * x.itemsize
