"""The bundle file: a header, a manifest in JSON, and the sections that the manifest lists.

The header holds the manifest's checksum and the manifest holds each section's, so every byte is
covered. `docs/bundles.md` gives the layout.
"""

import contextlib
import ctypes
import hashlib
import json
import mmap
import os
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import files, overlap, snapshots
from ..files import FilePath
from ..plans.plan import Data
from . import migrations
from .storage import ALIGNMENT

FORMAT = 4
MAGIC = b"\x89REMELT\n"
HEADER = struct.Struct("<8sIQ32s")  # magic, format, the manifest's length and its SHA-256
_CHUNK = 1 << 22  # bytes that are resident while a section is verified

Section = bytes | bytearray | memoryview


class BundleError(ValueError):
    """The file is not a bundle that this machine can run."""


@dataclass(frozen=True)
class Bundle:
    """`mapping` is the file, if it was read. Writes to it stay in this process."""

    manifest: Data
    sections: dict[str, Section]
    mapping: mmap.mmap | None = None

    def release(self, tensor: torch.Tensor) -> None:
        """Its pages need not stay resident. Nobody may have written to them."""
        if self.mapping is not None:
            base = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
            start = snapshots.address(tensor) - base
            if 0 <= start < len(self.mapping):
                _release(self.mapping, start, start + overlap.span(tensor))


def write(path: FilePath, bundle: Bundle) -> None:
    """Whatever happens, `path` holds either its old contents or the whole bundle.

    It is a new file, so a process that has mapped the old one keeps that.
    """
    listing = [
        {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in bundle.sections.items()
    ]
    manifest = bundle.manifest | {"sections": listing}
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    code = sum(len(data) for name, data in bundle.sections.items() if name != "weights")
    text += b" " * (-(HEADER.size + len(text) + code) % ALIGNMENT)
    header = HEADER.pack(MAGIC, FORMAT, len(text), hashlib.sha256(text).digest())
    files.write(path, [header, text, *bundle.sections.values()])


def read(path: FilePath) -> Bundle:
    """The contents in the present format, once every checksum has matched."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BundleError(f"'{path}' is not a Remelt bundle, nor even a regular file")
    with open(path, "rb") as file, interpreting(path):
        header = file.read(HEADER.size)
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise BundleError(f"'{path}' is not a Remelt bundle")
        _require_length(path, "header", HEADER.size, len(header))
        _, version, length, digest = HEADER.unpack(header)
        if version > FORMAT:
            raise BundleError(
                f"'{path}' is in bundle format {version}, but this Remelt reads only up to format "
                f"{FORMAT}: upgrade Remelt"
            )
        if version < 1:
            raise BundleError(f"'{path}' is damaged: there is no bundle format {version}")
        reader = _Reader(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        manifest = json.loads(bytes(reader.take(length, "manifest", digest.hex())))
        sections: dict[str, Section] = {
            entry["name"]: reader.take(entry["bytes"], entry["name"], str(entry["sha256"]))
            for entry in manifest["sections"]
        }
        if reader.position < len(reader.mapping):
            raise BundleError(f"'{path}' is damaged: it goes on after its last section")
        migrations.upgrade(version, manifest, sections)
    return Bundle(manifest, sections, reader.mapping)


@dataclass
class _Reader:
    path: FilePath
    mapping: mmap.mmap
    position: int = HEADER.size

    def take(self, count: int, what: str, checksum: str) -> memoryview:
        start, whole, digest = self.position, memoryview(self.mapping), hashlib.sha256()
        _require_length(self.path, what, count, len(whole) - start)
        self.position += count
        for first in range(start, self.position, _CHUNK):
            last = min(first + _CHUNK, self.position)
            digest.update(whole[first:last])
            _release(self.mapping, first, last)
        if digest.hexdigest() != checksum:
            raise BundleError(
                f"'{self.path}' is damaged: the checksum of its {what} does not match"
            )
        return whole[start : self.position]


def _require_length(path: FilePath, what: str, count: int, left: int) -> None:
    if not 0 <= count <= left:
        raise BundleError(
            f"'{path}' is truncated: its {what} should take {count} bytes, but {left} are left"
        )


def _release(mapping: mmap.mmap, start: int, stop: int) -> None:
    """The whole pages between the two. They are read from the file again when they are needed."""
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        with contextlib.suppress(OSError):  # a process may have locked its memory
            mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError),
    *(ValueError, struct.error),
)


@contextlib.contextmanager
def interpreting(path: FilePath) -> Iterator[None]:
    """Blame the file if its manifest, though it has the right checksum, makes no sense."""
    try:
        yield
    except BundleError:
        raise
    except _MALFORMED as error:
        reason = f"its manifest is malformed ({error!r})"
        is_worded = type(error) in (LookupError, ValueError)  # as our own validation raises them
        raise BundleError(f"cannot load '{path}': {error if is_worded else reason}") from error
