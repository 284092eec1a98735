"""An AArch64 process under QEMU, which calls functions for us in memory that we share with it.

It has Debian's libc, libm and libgomp for AArch64, so a kernel's threads are real ones.
"""

import contextlib
import hashlib
import mmap
import os
import shutil
import signal
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path

from remelt.codegen import targets
from remelt.codegen.emission import llvm

ADVICE = (
    "running Arm's kernels needs Debian's packages qemu-user, binutils-aarch64-linux-gnu, "
    "libc6-arm64-cross and libgomp1-arm64-cross"
)
_QEMU, _LINKER = "qemu-aarch64", "aarch64-linux-gnu-ld"
_ROOT = Path("/usr/aarch64-linux-gnu")
_LOADER = "ld-linux-aarch64.so.1"
_LIBRARIES = [_ROOT / "lib" / name for name in ("libm.so.6", "libgomp.so.1", "libc.so.6", _LOADER)]

# The server first writes the addresses of these functions. Then it answers each request, which is
# an address and six arguments, with the word that the call returns.
_OFFERED = ("mmap", "mprotect", "munmap", "dlopen", "dlsym")
_DECLARATIONS = "\n".join(f"declare void @{name}()" for name in _OFFERED)
_SERVER = f"""
{_DECLARATIONS}
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare void @_exit(i32)

@offered = global [{len(_OFFERED)} x ptr] [{", ".join(f"ptr @{name}" for name in _OFFERED)}]

define void @_start() {{
  %words = alloca [7 x i64]
  call i64 @write(i32 1, ptr @offered, i64 {8 * len(_OFFERED)})
  br label %wait
wait:
  %bytes = call i64 @read(i32 0, ptr %words, i64 56)
  %is_request = icmp eq i64 %bytes, 56
  br i1 %is_request, label %answer, label %end
answer:
  %request = load {{ptr, [6 x i64]}}, ptr %words
  %function = extractvalue {{ptr, [6 x i64]}} %request, 0
  %arguments = extractvalue {{ptr, [6 x i64]}} %request, 1
  %result = call i64 %function([6 x i64] %arguments)  ; in x0 to x5
  store i64 %result, ptr %words
  call i64 @write(i32 1, ptr %words, i64 8)
  br label %wait
end:
  call void @_exit(i32 0)
  unreachable
}}
"""

_guests = {}  # by QEMU's name for their processor


class Crash(RuntimeError):
    """A signal ended the guest."""


def is_installed():
    return all(map(shutil.which, (_QEMU, _LINKER))) and all(path.exists() for path in _LIBRARIES)


def running(target):
    """The guest for this target, which is started if need be.

    Its processor has few features that the target lacks, so that using one is likely to crash.
    """
    processors = {"generic": "cortex-a53", "cortex-a53": "cortex-a53", "neoverse-n1": "neoverse-n1"}
    processor = processors.get(target.machine.name, "max")
    if processor not in _guests or _guests[processor].process.poll() is not None:
        _guests[processor] = Guest(processor)
    return _guests[processor]


class Guest:
    def __init__(self, processor):
        if not is_installed():
            raise FileNotFoundError(ADVICE)
        self._folder, self._libraries = Path(tempfile.mkdtemp(prefix="remelt-arm-")), {}
        self._memory = os.memfd_create("remelt-arm")
        code = llvm.emit_object(_SERVER, targets.resolve("cpu:generic"))
        server = self._link("server", code, "-pie", f"--dynamic-linker=/lib/{_LOADER}")
        listed = subprocess.run([_QEMU, "-cpu", "help"], capture_output=True, text=True).stdout
        if processor not in listed.split():  # an old QEMU has no Neoverse
            processor = "max"
        self.process = subprocess.Popen(
            [shutil.which(_QEMU), "-cpu", processor, "-L", _ROOT, server],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._memory],
            cwd=self._folder,  # where a core is dumped
            env={"OMP_WAIT_POLICY": "passive"},
        )
        weakref.finalize(self, _end, self.process, self._memory, self._folder)
        self._offered = dict(zip(_OFFERED, self._read(len(_OFFERED)), strict=True))

    def call(self, address, *arguments):
        self.process.stdin.write(
            struct.pack(f"{1 + len(arguments)}q", address, *arguments).ljust(56)
        )
        return self._read(1)[0]

    def address(self, code, name):
        """Of the function `name` in the object `code`, which is loaded once."""
        if code not in self._libraries:
            library = self._link(hashlib.sha256(code).hexdigest(), code, "-shared", "-Bsymbolic")
            with self._string(str(library)) as path:
                self._libraries[code] = self.call(self._offered["dlopen"], path, os.RTLD_NOW)
        assert self._libraries[code], "the guest cannot load the object code"
        with self._string(name) as text:
            address = self.call(self._offered["dlsym"], self._libraries[code], text)
        if not address:
            raise LookupError(f"the object code does not define {name}")
        return address

    @contextlib.contextmanager
    def shared(self, size):
        """Gives memory as we see it, and its address in the guest. There is one such at a time."""
        os.ftruncate(self._memory, size)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = self.call(
            self._offered["mmap"], 0, size, access, mmap.MAP_SHARED, self._memory, 0
        )
        assert address != -1, f"the guest cannot map {size} bytes"
        try:
            with mmap.mmap(self._memory, size) as memory:
                yield memory, address
        finally:
            if self.process.poll() is None:
                self.call(self._offered["munmap"], address, size)

    def forbid(self, page):
        """Make the guest crash if it touches the page at this address."""
        assert self.call(self._offered["mprotect"], page, mmap.PAGESIZE, 0) == 0

    @contextlib.contextmanager
    def _string(self, text):
        data = os.fsencode(text) + b"\0"
        with self.shared(len(data)) as (memory, address):
            memory.write(data)
            yield address

    def _read(self, words):
        """A pipe delivers so few bytes whole."""
        data = self.process.stdout.read(8 * words)
        if not data:
            status = self.process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            raise Crash(f"QEMU ended with {cause}")
        return struct.unpack(f"{words}q", data)

    def _link(self, name, code, *flags):
        """As in the runtime's loader, the code may need nothing beyond the three libraries."""
        source, linked = self._folder / f"{name}.o", self._folder / name
        source.write_bytes(code)
        command = [_LINKER, *flags, "--no-undefined", "-o", linked, source, *_LIBRARIES]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{_LINKER} failed:\n{done.stderr}")
        return linked


def _end(process, memory, folder):
    with process:  # closes its pipes, and waits
        process.kill()
    os.close(memory)
    shutil.rmtree(folder)
