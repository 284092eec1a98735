"""The section `weights`, whose tensors are used where they lie in the mapped file.

Its table has each tensor's `dtype`, `shape`, `strides` and `offset`. One that is all zeros, as an
empty cache is, has no offset: it takes neither room in the file nor memory until it is written.
"""

import mmap
from collections.abc import Mapping

import torch

from .. import overlap, snapshots
from ..plans import calls
from ..plans.plan import Data

ALIGNMENT = 64  # of the section and of each tensor, in bytes


def store(tensors: Mapping[str, torch.Tensor]) -> tuple[Data, bytearray]:
    """The table and the section."""
    table: Data = {}
    section = bytearray()
    for name, tensor in tensors.items():
        memory = torch.zeros(overlap.span(tensor), dtype=torch.uint8, device="cpu")
        geometry = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
        table[name] = {"dtype": str(tensor.dtype).removeprefix("torch."), **geometry}
        snapshots.copy_into(_view(memory, table[name]), tensor.detach())
        if memory.any():
            section += bytes(-len(section) % ALIGNMENT)
            table[name]["offset"] = len(section)
            section += memory.numpy().data
    return table, section


def tensors(table: Data, section: memoryview) -> dict[str, torch.Tensor]:
    """Each has a storage of its own, and keeps the section's memory alive."""
    found = {}
    for name, entry in table.items():
        size = _bytes(entry, name)
        if not size:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        elif "offset" in entry:
            offset = entry["offset"]
            if not 0 <= offset <= len(section) - size or offset % ALIGNMENT:
                raise ValueError(f"weight {name!r} does not lie in its section")
            memory = torch.frombuffer(section[offset : offset + size], dtype=torch.uint8)
        else:
            try:
                zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise ValueError(f"there is no room for the {size} bytes of {name!r}") from error
            memory = torch.frombuffer(zeros, dtype=torch.uint8)
        found[name] = _view(memory, entry)
    return found


def _bytes(entry: Data, name: str) -> int:
    shape, strides = entry["shape"], entry["strides"]
    is_whole = all(type(n) is int and 0 <= n < 2**63 for n in (*shape, *strides))
    if not is_whole or len(shape) != len(strides):
        raise ValueError(f"weight {name!r} cannot have the layout {entry}")
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else int((last + 1) * calls.named("dtype", entry["dtype"]).itemsize)


def _view(memory: torch.Tensor, entry: Data) -> torch.Tensor:
    """Autograd does not see it as a view."""
    tensor = torch.empty(0, dtype=calls.named("dtype", entry["dtype"]), device="cpu")
    return tensor.set_(memory.untyped_storage(), 0, entry["shape"], entry["strides"])
