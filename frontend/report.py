"""What the compiler made of a program, as plain data. Reading it does not load MLIR."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..runtime.plans.plan import Data
from ..runtime.plans.program import Program
from ..transforms.budget import spell

Operand = tuple[str, tuple[int, ...], tuple[int, ...]]  # a dtype, a shape and strides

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


@dataclass(frozen=True, kw_only=True)
class Product:
    """A matrix product, or a convolution as the product that it amounts to.

    It is in a `kernel`, or else it is a call, for a `reason`.
    """

    op: str
    phase: str
    source: str
    dtype: str  # of its operands
    shape: tuple[int | str, ...]  # the batch, if any, and then M, K and N
    flops: int  # a multiply-add counts as two
    kernel: str = ""
    prologue: tuple[str, ...] = ()  # the ATen ops that are fused before it ...
    epilogue: tuple[str, ...] = ()  # ... and after it
    schedule: str = ""
    reason: str = ""

    @property
    def type(self) -> str:
        return f"{self.dtype} {'x'.join(map(str, self.shape))}"


@dataclass(frozen=True)
class Attention:
    """Attention, or its backward. It is one `kernel`, or else it is not, for a `reason`."""

    phase: str
    source: str
    shape: tuple[int | str, ...]  # of its scores: the batch, the queries and the keys
    kernel: str = ""
    schedule: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Speed:
    """Of a product that ran alone. For a generated one, all is that of its whole kernel."""

    seconds: float
    rate: float  # operations in a second
    limit: str = ""  # the instructions whose rate is its FMA limit, if it has one
    share: float | None = None  # of that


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
    is_call: bool  # or a generated matrix product; else it is light work in a kernel


@dataclass(frozen=True)
class Loop:
    """A chain that runs on blocks of its rows. Its kernels have the `body` as their phase."""

    phase: str
    body: str
    rows: int | str
    block_rows: int
    source: str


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
    """What it takes to run a kernel alone."""

    kernel: Kernel
    step: Data
    operands: tuple[Operand, ...]
    sizes: tuple[int, ...]
    has_sizes: bool  # they are only guesses if data decides them
    producers: tuple[Kernel | str, ...]  # the kernels and calls whose results it reads
    products: tuple[Product, ...]
    runs: int  # in a step: once, or for each block of rows


@dataclass(frozen=True)
class Call:
    """What it takes to run a library call or a fallback alone."""

    op: str
    phase: str
    source: str
    is_library: bool
    step: Data
    operands: tuple[Operand, ...] | None  # None if it cannot run alone
    sizes: dict[str, int]
    runs: int
    product: Product | None


@dataclass(frozen=True)
class Moment:
    """The memory that is held while `label` runs."""

    phase: str
    label: str
    source: str
    bytes: int


@dataclass(frozen=True, eq=False)
class Details:
    """What only `explain` needs of one graph."""

    program: Program
    device: torch.device
    launches: list[Launch]
    calls: list[Call]
    memory: list[Moment]
    stages: dict[str, str]
    seconds: dict[object, float | None] = field(default_factory=dict)  # of what has been timed


@dataclass
class Report:
    """Sizes in bytes are those at which the program was traced.

    A graph counts each time that it runs. `peak` is the memory that a step is predicted to add
    to weights and inputs. Over several graphs it is the sum of theirs, and so an upper bound.
    It includes the products' `workspace`, which all graphs share.
    """

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    recomputed: list[Recomputed] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    peak: int = 0
    snapshots: list[Saved] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    workspace: int = 0
    loops: list[Loop] = field(default_factory=list)
    returned: list[Saved] = field(default_factory=list)  # results that set the peak
    _library: Counter[str] = field(default_factory=Counter, repr=False)
    _details: Counter[Details] = field(default_factory=Counter, repr=False)  # with their runs
    _in_eager: Counter[Fallback] = field(default_factory=Counter, repr=False)  # calls, by reason
    _title: str = field(default="", repr=False)

    def _extend(self, other: "Report") -> None:
        shared = min(self.workspace, other.workspace)
        for name, own in vars(self).items():
            own += getattr(other, name)
            setattr(self, name, own)
        self.peak -= shared
        self.workspace -= shared

    def __str__(self) -> str:
        return self._text([None] * len(self.products))

    def _text(self, speeds: Sequence[Speed | None]) -> str:
        distinct = len({kernel.name for kernel in self.kernels})
        lines = [f"Kernels: {len(self.kernels)} launches of {distinct}"]
        lines += _table((k.phase, k.name, spell(k.bytes), k.source) for k in self.kernels)
        if self.products:
            lines.append(f"Matrix products: {len(self.products)}")
            lines += _product_rows(zip(self.products, speeds, strict=True))
        if self.attention:
            lines.append(f"Attention: {len(self.attention)}")
            lines += _table(map(_attention_row, self.attention))
        if self.loops:
            lines.append(f"Loops over blocks of rows: {len(self.loops)}")
            lines += _table(map(_loop_row, self.loops))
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
        workspace = f", with {spell(self.workspace)} of workspace" if self.workspace else ""
        lines.append(f"Predicted peak: {spell(self.peak)}{workspace}")
        for x in self.returned:
            lines.append("  ".join(["", *_type_and_size(x), x.op, x.reason, x.source]).rstrip())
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


def spell_rate(rate: float, dtype: str) -> str:
    unit = "FLOP/s" if "float" in dtype else "OP/s"
    return f"{rate / 1e9:,.{0 if rate >= 1e10 else 1}f} G{unit}"


def _product_rows(products: Iterable[tuple[Product, Speed | None]]) -> Iterator[str]:
    counted = Counter(products)
    rows = [
        (f"{count} x", x.phase, x.op, x.type, x.kernel or "a call", x.source)
        for (x, _), count in counted.items()
    ]
    for line, (x, speed) in zip(_aligned(rows), counted, strict=True):
        yield line
        notes = {
            "before": ", ".join(x.prologue),
            "after": ", ".join(x.epilogue),
            "schedule": x.schedule,
            "because": x.reason,
            "speed": spell_rate(speed.rate, x.dtype) if speed else "",
        }
        if speed and speed.share is not None:
            notes["speed"] += f", {speed.share:.0%} of the limit of {speed.limit}"
        yield from (f"    {name + ':':9} {text}" for name, text in notes.items() if text)


def _attention_row(each: Attention) -> Sequence[str]:
    words = each.schedule or f"not one kernel: {each.reason}"
    return each.phase, "x".join(map(str, each.shape)), words, each.source


def _loop_row(loop: Loop) -> Sequence[str]:
    return loop.phase, loop.body, f"{loop.rows} rows, {loop.block_rows} at a time", loop.source


def _collective_row(c: Collective) -> Sequence[str]:
    counts = f"carries {c.bucket}", f"overlaps {c.overlaps}"
    return c.phase, c.kind, spell(c.bytes), *counts, c.source


def _table(rows: Iterable[Sequence[str]]) -> list[str]:
    return _aligned([(f"{count} x", *row) for row, count in Counter(map(tuple, rows)).items()])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
