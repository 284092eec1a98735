"""The state spaces. Each validates an access, and says where in which array it falls."""

import bisect
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np

from .errors import Violation, forbid
from .instructions.isa import Array

MAX_ACCESS = 32  # bytes
_CELLS = {n: np.dtype(f"u{n}" if n <= 8 else f"V{n}") for n in (1, 2, 4, 8, 16, 32)}


class Spans:
    """The ranges of addresses that may be touched. Ranges that merely adjoin stay apart."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        for start, size in sorted(ranges):
            if self.ends and start < self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], start + size)
            elif size:
                self.starts.append(start)
                self.ends.append(start + size)

    @property
    def total(self) -> int:
        return sum(self.ends) - sum(self.starts)

    @property
    def extent(self) -> int:
        """The end of the last range, rounded up so that any aligned access divides it."""
        return -(-max(self.ends, default=0) // MAX_ACCESS) * MAX_ACCESS

    def validate(self, address: Array, size: int, space: str) -> None:
        if address.size == 1:
            low = high = mixed = int(address[0])
        else:
            low, high = int(address.min()), int(address.max())
            mixed = int(np.bitwise_or.reduce(address))
        if mixed % size:
            forbid(address % size != 0, f"misaligned {size}-byte access to {space} memory")
        nearest = bisect.bisect_right(self.starts, low) - 1
        if nearest >= 0 and high + size <= self.ends[nearest]:
            return
        below = np.searchsorted(self.starts, address, "right") - 1
        outside = (below < 0) | (address > np.array([*self.ends, 0])[below] - size)
        if outside.any():
            position = int(outside.argmax())
            place = self._nearest_range(int(address[position]))
            raise Violation(f"out-of-bounds access to {space} memory{place}", position)

    def room(self, span: int) -> int:
        """The length of a range, widened at both ends so that any aligned access divides it."""
        return (-(-self.ends[span] // MAX_ACCESS) - self.starts[span] // MAX_ACCESS) * MAX_ACCESS

    def split(self, address: Array) -> Iterator[tuple[int, Array]]:
        """Each range that these valid addresses fall in, with their offsets into its `room`."""
        first, last = (bisect.bisect(self.starts, int(a)) for a in (address.min(), address.max()))
        for span in range(first - 1, last):
            start, end = self.starts[span], self.ends[span]
            inside = address if first == last else address[(address >= start) & (address < end)]
            yield span, inside - start // MAX_ACCESS * MAX_ACCESS

    def _nearest_range(self, address: int) -> str:
        ranges = list(zip(self.starts, self.ends, strict=True))
        if not ranges:
            return ""
        start, end = min(ranges, key=lambda r: max(r[0] - address, address - r[1]))
        return f" ({address - start} bytes into the nearest range, which has {end - start})"


class Memory:
    """Bytes from address `base` on. With a `stride`, each owner has that many of its own."""

    def __init__(self, space: str, spans: Spans, data: Array, base: int = 0, stride: int = 0):
        self.space, self.spans, self.base, self.stride = space, spans, base, stride
        self.cells = {size: data.view(cell) for size, cell in _CELLS.items()}

    def locate(self, address: Array, size: int, owners: Array | None = None) -> Array:
        """Validate an access, and give its index in `cells[size]`."""
        self.spans.validate(address, size, self.space)
        offset = address - self.base if owners is None else owners * self.stride + address
        return np.asarray(offset >> size.bit_length() - 1)


def process_memory(spans: Spans) -> Memory:
    """This process's own memory. The array covers the gaps between spans, which nothing touches."""
    base = spans.starts[0] // MAX_ACCESS * MAX_ACCESS
    array = {"version": 3, "typestr": "|u1", "shape": (spans.extent - base,), "data": (base, False)}
    return Memory("global", spans, np.asarray(SimpleNamespace(__array_interface__=array)), base)


def private_memory(space: str, spans: Spans, owners: int) -> Memory:
    """It starts as all ones, which is a NaN in every float format."""
    return Memory(space, spans, np.full(owners * spans.extent, 0xFF, "u1"), stride=spans.extent)
