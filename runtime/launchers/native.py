"""Loads object code into this process."""

import contextlib
import ctypes
import functools
import itertools
import os
import platform
import struct
import weakref
from collections.abc import Iterable

import llvmlite.binding as llvm

from .. import forks, torch_internals

# The lock that llvmlite takes for each call. It is re-entrant, which lets the collector free a
# library during a load, and a second lock could be taken in either order with it.
LOCK = llvm.ffi.lib._lock
forks.wait_for(LOCK)

_PAUSE_SOFT = 1  # omp_pause_soft
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_serial = itertools.count()


class Library:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, code: llvm.ResourceTracker, names: Iterable[str]) -> None:
        self._addresses: dict[str, int] = {name: code[name] for name in names}
        weakref.finalize(self, _unload, code).atexit = False

    def __contains__(self, name: str) -> bool:
        return name in self._addresses

    def address(self, name: str) -> int:
        return self._addresses[name]


def load(object_code: bytes, names: Iterable[str], optional: Iterable[str] = ()) -> Library:
    """Link an ELF object against libc, libm and torch's OpenMP runtime, and look up the names."""
    defined, undefined = _symbols(object_code)
    names = [*names, *defined.intersection(optional)]
    if missing := [name for name in names if name not in defined]:
        raise LookupError(f"the object code does not define {', '.join(missing)}")
    builder = llvm.JITLibraryBuilder().add_object_img(object_code)
    for name in undefined:
        builder.import_symbol(name, symbol(name))
    for name in names:
        builder.export_symbol(name)
    with LOCK:
        return Library(builder.link(_jit(), f"remelt{next(_serial)}"), names)


def mismatch(target: str, machine: str, features: Iterable[str]) -> str | None:
    """Why this processor cannot run code for `target`, which has these features of LLVM's."""
    if machine != platform.machine():
        return f"is for {machine}, but this machine is {platform.machine()}"
    present = llvm.get_host_cpu_features()
    if missing := [name for name in features if not present.get(name)]:
        return f"is for {target}, but this CPU lacks {', '.join(missing)}"
    return None


@functools.cache
def symbol(name: str) -> int:
    """The address of a function that kernels may call."""
    libraries = ctypes.CDLL("libm.so.6"), torch_internals.openmp_library(), ctypes.CDLL(None)
    for library in filter(None, libraries):
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    raise LookupError(f"the object code needs {name!r}, which is not in libc, libm or OpenMP")


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections in one mapping. The older linker maps each by itself, and
    # they may then lie beyond the 2 GiB that the code's references to its constants can span.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _end_team() -> None:
    """End this thread's OpenMP workers, for which a forked child would wait forever.

    Kernels start them for less work than ATen does, and so does copying a bundle's weights. The
    next parallel region starts new ones.
    """
    with contextlib.suppress(LookupError):  # this runtime is older than OpenMP 5
        ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(symbol("omp_pause_resource_all"))(_PAUSE_SOFT)


os.register_at_fork(before=_end_team)


def _unload(code: llvm.ResourceTracker) -> None:
    with LOCK:
        code.close()


def _symbols(code: bytes) -> tuple[set[str], set[str]]:
    """The global names that a 64-bit ELF object for this machine defines, and those it needs."""
    if code[:6] != b"\x7fELF\x02\x01":
        raise ValueError("the object code is not a 64-bit ELF file")
    defined: set[str] = set()
    undefined: set[str] = set()
    try:
        machine, table, count = struct.unpack_from("<18xH20xQ12xH", code)
        sections = [struct.unpack_from("<4xI16xQQI20x", code, table + 64 * i) for i in range(count)]
        for kind, start, size, link in sections:
            if kind != 2:  # SHT_SYMTAB
                continue
            for offset, info, section in struct.iter_unpack("<IBxH16x", code[start : start + size]):
                first = sections[link][1] + offset
                if info >> 4:  # not STB_LOCAL
                    name = code[first : code.index(0, first)].decode()
                    (defined if section else undefined).add(name)
    except (struct.error, IndexError, OverflowError, ValueError) as error:
        raise ValueError("the object code is truncated or damaged") from error
    built_for = _ELF_MACHINES.get(machine, f"ELF machine {machine}")
    host = llvm.get_process_triple()
    if not host.startswith(built_for):
        raise ValueError(f"the object code is for {built_for}, but this machine is {host}")
    return defined, undefined - {"_GLOBAL_OFFSET_TABLE_"}
