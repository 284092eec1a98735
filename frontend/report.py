"""What the compiler made of a program, as plain data. Reading it does not load MLIR."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ..runtime.plans.plan import Data
from ..runtime.plans.program import Program
from ..transforms.budget import spell

log = logging.getLogger("remelt")
_announced: set[str] = set()


@dataclass(frozen=True)
class Kernel:
    """One launch. It must move `bytes`; `ops` are the ATen ops that went into it, from `lines`."""

    name: str
    phase: str
    schedules: tuple[str, ...]
    bytes: int
    ops: tuple[str, ...]
    source: str
    refusals: tuple[str, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Fallback:
    """A call that runs through ATen. Matrix products, convolutions and attention are not listed.

    For a graph that runs in eager, `op` is "a whole graph: " and the reason.
    """

    op: str
    phase: str
    source: str


@dataclass(frozen=True)
class GraphBreak:
    """Code that Dynamo does not trace. It runs in eager, and nothing fuses across it."""

    reason: str
    source: str


@dataclass(frozen=True)
class Saved:
    """A tensor that the forward computes and keeps for the backward."""

    dtype: str
    shape: tuple[int | str, ...]
    bytes: int
    op: str
    source: str
    reason: str


@dataclass(frozen=True)
class Recomputed:
    """Work of the forward's `op` that the backward repeats, and the largest value that it makes."""

    dtype: str
    shape: tuple[int | str, ...]
    bytes: int
    op: str
    source: str
    is_call: bool  # or else it is in a kernel, as only the bias of an `addmm` can be


@dataclass(frozen=True)
class Collective:
    """One transfer, for `bucket` of the program's. `overlaps` launches and calls run meanwhile."""

    kind: str
    group: str
    phase: str
    bytes: int
    bucket: int
    overlaps: int
    source: str


@dataclass(frozen=True)
class Launch:
    """What it takes to run a kernel alone. An operand is a dtype, a shape and strides."""

    kernel: Kernel
    step: Data
    operands: tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]
    sizes: tuple[int, ...]
    has_sizes: bool  # they are only guesses if data decides them
    producers: tuple[Kernel | str, ...]  # the kernels and calls whose results it reads


@dataclass(frozen=True)
class Moment:
    """The memory that is held while `label` runs."""

    phase: str
    label: str
    source: str
    bytes: int


@dataclass(frozen=True, eq=False)
class Details:
    """What only the page shows of one graph."""

    program: Program
    device: torch.device
    launches: list[Launch]
    memory: list[Moment]
    stages: dict[str, str]


@dataclass
class Report:
    """Sizes in bytes are those at which the program was traced.

    A graph counts each time that it runs. `peak` is the memory that a step is predicted to add
    to weights and inputs. Over several graphs it is the sum of theirs, and so an upper bound.
    """

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    recomputed: list[Recomputed] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    peak: int = 0
    snapshots: list[Saved] = field(default_factory=list)
    _library: Counter[str] = field(default_factory=Counter, repr=False)
    _details: Counter[Details] = field(default_factory=Counter, repr=False)  # with their runs
    _in_eager: Counter[Fallback] = field(default_factory=Counter, repr=False)  # calls, by reason
    _title: str = field(default="", repr=False)

    def _extend(self, other: "Report") -> None:
        for name, own in vars(self).items():
            own += getattr(other, name)
            setattr(self, name, own)

    def __str__(self) -> str:
        distinct = len({kernel.name for kernel in self.kernels})
        lines = [f"Kernels: {len(self.kernels)} launches of {distinct}"]
        lines += _table((k.phase, k.name, spell(k.bytes), k.source) for k in self.kernels)
        lines.append(f"Library calls: {self._library.total()}")
        lines += _table((op,) for op in self._library.elements())
        if self.collectives:
            lines.append(f"Collectives: {len(self.collectives)}")
            lines += _table(map(_collective_row, self.collectives))
        lines.append(f"Fallbacks to ATen: {len(self.fallbacks)}")
        lines += _table((f.phase, f.op, f.source) for f in self.fallbacks)
        if self.breaks:
            lines.append(f"Graph breaks: {len(self.breaks)}")
            lines += _table((each.reason, each.source) for each in self.breaks)
        lines.append(f"Saved for backward: {spell(sum(s.bytes for s in self.saved))}")
        lines += _table((*_type_and_size(s), s.op, s.reason, s.source) for s in self.saved)
        if self.snapshots:
            lines.append(f"Snapshots of arguments: {len(self.snapshots)}")
            lines += _table((*_type_and_size(s), s.reason) for s in self.snapshots)
        lines.append(f"Predicted peak: {spell(self.peak)}")
        return "\n".join(lines)


def announce(fallback: Fallback) -> None:
    """Nothing falls back silently, but once for each operator is enough."""
    if fallback.op not in _announced:
        _announced.add(fallback.op)
        if fallback.source:
            log.warning("remelt: %s runs through ATen (%s)", fallback.op, fallback.source)
        else:
            log.warning("remelt: falling back to ATen for %s", fallback.op)


def _type_and_size(saved: Saved) -> tuple[str, str]:
    return f"{saved.dtype}{list(saved.shape)}", spell(saved.bytes)


def _collective_row(c: Collective) -> Sequence[str]:
    counts = f"carries {c.bucket}", f"overlaps {c.overlaps}"
    return c.phase, c.kind, spell(c.bytes), *counts, c.source


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    counted = [(f"{count} x", *row) for row, count in Counter(map(tuple, rows)).items()]
    widths = [max(map(len, column)) for column in zip(*counted, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in counted]
