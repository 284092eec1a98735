"""The bundle file: a header, a manifest in JSON, and the sections that the manifest lists.

The header holds the manifest's checksum and the manifest holds each section's, so every byte is
covered. `docs/bundles.md` gives the layout.
"""

import contextlib
import hashlib
import json
import os
import stat
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors
import safetensors.torch
import torch

from .. import files, snapshots
from ..files import FilePath
from ..plans.plan import Data
from . import migrations

FORMAT = 3
MAGIC = b"\x89REMELT\n"
HEADER = struct.Struct("<8sIQ32s")  # magic, format, the manifest's length and its SHA-256


class BundleError(ValueError):
    """The file is not a bundle that this machine can run."""


@dataclass(frozen=True)
class Bundle:
    manifest: Data
    sections: dict[str, bytes]


def write(path: FilePath, bundle: Bundle) -> None:
    """Whatever happens, `path` holds either its old contents or the whole bundle."""
    listing = [
        {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in bundle.sections.items()
    ]
    manifest = bundle.manifest | {"sections": listing}
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    header = HEADER.pack(MAGIC, FORMAT, len(text), hashlib.sha256(text).digest())
    files.write(path, [header, text, *bundle.sections.values()])


def read(path: FilePath) -> Bundle:
    """The contents, once every checksum has matched."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BundleError(f"'{path}' is not a Remelt bundle, nor even a regular file")
    with open(path, "rb") as file, interpreting(path):
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise BundleError(f"'{path}' is not a Remelt bundle")
        file.seek(0)
        _, version, length, digest = HEADER.unpack(_take(file, HEADER.size, "header"))
        if version > FORMAT:
            raise BundleError(
                f"'{path}' is in bundle format {version}, but this Remelt reads only up to format "
                f"{FORMAT}: upgrade Remelt"
            )
        if version < 1:
            raise BundleError(f"'{path}' is damaged: there is no bundle format {version}")
        manifest = json.loads(_take(file, length, "manifest", digest.hex()))
        sections = {
            entry["name"]: _take(file, entry["bytes"], entry["name"], str(entry["sha256"]))
            for entry in manifest["sections"]
        }
        if file.read(1):
            raise BundleError(f"'{path}' is damaged: it goes on after its last section")
        if version == 1:
            migrations.from_format_1(manifest)
    return Bundle(manifest, sections)


def _take(file: BinaryIO, count: int, what: str, checksum: str | None = None) -> bytes:
    left = os.fstat(file.fileno()).st_size - file.tell()
    if not 0 <= count <= left:
        raise BundleError(
            f"'{file.name}' is truncated: its {what} should take {count} bytes, but {left} are left"
        )
    data = file.read(count)
    if checksum is not None and hashlib.sha256(data).hexdigest() != checksum:
        raise BundleError(f"'{file.name}' is damaged: the checksum of its {what} does not match")
    return data


_MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError),
    *(ValueError, struct.error, safetensors.SafetensorError),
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


def pack_weights(tensors: Mapping[str, torch.Tensor]) -> tuple[Data, bytes]:
    """Each tensor's strides, which safetensors does not keep, and the safetensors file."""
    layouts: Data = {}
    dense = {}
    for key, tensor in tensors.items():
        layouts[key] = {"strides": list(tensor.stride()), "is_complex": tensor.is_complex()}
        data = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        dense[key] = (torch.view_as_real(data) if data.is_complex() else data).contiguous()
    return layouts, safetensors.torch.save(dense)


def unpack_weights(
    layouts: Mapping[str, Any], data: bytes, device: torch.device
) -> dict[str, torch.Tensor]:
    dense = safetensors.torch.load(data)
    tensors = {}
    for key, layout in layouts.items():
        tensor = dense.pop(key).to(device)
        try:
            tensor = torch.view_as_complex(tensor) if layout["is_complex"] else tensor
            tensors[key] = snapshots.copy(tensor, layout["strides"])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"weight {key!r} cannot have the layout {layout}") from error
    return tensors
