"""Counts accesses to global memory, and conflicts among the banks of shared memory."""

from dataclasses import astuple, dataclass, field

import numpy as np

from .instructions.isa import Array

SECTOR = 32
BANKS, BANK_BYTES = 32, 4
Site = tuple[str, int, str]


@dataclass
class Traffic:
    """A request is one warp's execution of one instruction. Caches are not modelled."""

    bytes: int = 0  # over all threads, so an address that threads share counts for each
    requests: int = 0
    sectors: int = 0  # the distinct 32-byte sectors of each request
    ideal_sectors: int = 0  # the fewest that could hold each request's distinct bytes

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def is_coalesced(self) -> bool:
        return self.sectors == self.ideal_sectors

    def count(self, warps: Array, addresses: Array, size: int) -> None:
        keys = np.sort(warps << 48 | addresses, kind="stable")  # quick if nearly sorted
        keys = keys[np.append(True, keys[1:] != keys[:-1])]
        distinct = np.bincount(keys >> 48)
        self.bytes += size * warps.size
        self.requests += int(np.count_nonzero(distinct))
        self.sectors += 1 + int(np.count_nonzero(np.diff(keys // SECTOR)))
        self.ideal_sectors += int(((distinct * size + SECTOR - 1) // SECTOR).sum())


@dataclass
class Banks:
    """A warp's request is served in *phases*, each for as many lanes as can ask for 128 bytes.

    A phase takes one more turn, a *conflict*, for each further word that its busiest bank gives.
    """

    phases: int = 0
    conflicts: int = 0

    def count(self, warps: Array, lanes: Array, addresses: Array, size: int) -> None:
        words = max(size // BANK_BYTES, 1)  # a wide access is aligned, so its first bank will do
        phases = warps * words + lanes * words // BANKS
        distinct = np.unique(phases << 32 | addresses // BANK_BYTES)
        places = (distinct >> 32) * BANKS + distinct % BANKS
        demand = np.bincount(places, minlength=(phases.max() + 1) * BANKS)
        turns = demand.reshape(-1, BANKS).max(axis=1)
        self.phases += int(np.count_nonzero(turns))
        self.conflicts += int(turns.sum()) - int(np.count_nonzero(turns))


@dataclass
class Launch:
    """One kernel launch. Accesses go by (kind, position in the kernel, instruction)."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    operand_bytes: int  # what its operands span, counting overlaps once
    operands: list[tuple[int, int]] = field(default_factory=list)  # addresses and lengths
    accesses: dict[Site, Traffic] = field(default_factory=dict)
    shared: dict[Site, Banks] = field(default_factory=dict)
    _first_addresses: dict[Site, int] = field(default_factory=dict)

    def count(self, site: Site, warps: Array, addresses: Array, size: int) -> None:
        self.accesses.setdefault(site, Traffic()).count(warps, addresses, size)
        self._first_addresses.setdefault(site, int(addresses[0]))

    def of_operand(self, operand: tuple[int, int], kind: str) -> Traffic:
        """Each instruction counts for the operand that it touched first."""
        start, length = operand
        sites = (s for s, address in self._first_addresses.items() if 0 <= address - start < length)
        return sum((self.accesses[site] for site in sites if site[0] == kind), start=Traffic())

    def _total(self, kind: str) -> Traffic:
        return sum((t for key, t in self.accesses.items() if key[0] == kind), start=Traffic())

    @property
    def bank_conflicts(self) -> int:
        return sum(banks.conflicts for banks in self.shared.values())

    @property
    def loads(self) -> Traffic:
        return self._total("load")

    @property
    def stores(self) -> Traffic:
        return self._total("store")

    @property
    def atomics(self) -> Traffic:
        return self._total("atomic")
