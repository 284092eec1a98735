"""Writes a report as one page of HTML, with no script and nothing to fetch."""

import os
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import torch

from ... import __version__
from ...frontend.report import Call, Kernel, Product, Report, Speed, spell_rate
from ...pipelines import progress
from ...runtime import files
from ...transforms import budget
from .. import timing
from . import chart
from .listing import Listing, Mark

MAX_STAGE = 1 << 20  # characters of one stage's IR
SMALL = 1 << 16  # bytes; below this the time is that of the call, not of the memory


@dataclass
class _Row:
    """The launches of one kernel from the same lines. Its times are those of all together."""

    label: str
    kernel: Kernel
    producers: dict[str, "_Row"] = field(default_factory=dict)  # by their labels
    calls: dict[str, None] = field(default_factory=dict)  # whose results it reads
    products: set[Product] = field(default_factory=set)
    count: int = 0
    seconds: float = 0.0
    copy_seconds: float = 0.0

    @property
    def share(self) -> float | None:
        is_telling = self.seconds and self.kernel.bytes >= SMALL and not self.products
        return self.copy_seconds / self.seconds if is_telling else None


@dataclass(frozen=True)
class _ProductRow:
    product: Product
    speed: Speed | None
    count: int
    kernel: _Row | None

    @property
    def seconds(self) -> float:
        return self.count * self.speed.seconds if self.speed else 0.0


@dataclass
class _CallRow:
    """The calls of one operator from one line. Its time is that of all together."""

    call: Call
    count: int = 0
    seconds: float = 0.0


def write(report: Report, path: files.FilePath) -> None:
    files.destination(path)
    with progress.shown("timing the kernels"):
        rows = _rows(report)
        products, calls = _product_rows(report, rows), _call_rows(report)
    large = [row for row in rows if row.share]
    seconds = sum(row.seconds for row in large)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=budget.spell,
        duration=_duration,
        rate=spell_rate,
        basename=os.path.basename,
        counted=lambda items: Counter(items).items(),
    )
    text = environment.get_template("page.html").render(
        report=report,
        rows=rows,
        products=products,
        calls=calls,
        share=sum(row.copy_seconds for row in large) / seconds if large else None,
        listing=Listing(_marks(report, rows)),
        charts=[chart.lay_out(details.memory) for details in report._details],
        chart=chart,
        version=__version__,
        threads=torch.get_num_threads(),
        max_stage=MAX_STAGE,
        small=SMALL,
    )
    files.write(path, [text.encode(errors="replace")])


def _rows(report: Report) -> list[_Row]:
    rows: dict[tuple[int, Kernel], _Row] = {}
    for graph, (details, runs) in enumerate(report._details.items()):
        for launch, time in zip(details.launches, timing.measure(details), strict=True):
            row = rows.setdefault((graph, launch.kernel), _Row(_letters(len(rows)), launch.kernel))
            for producer in launch.producers:
                if isinstance(producer, str):
                    row.calls[producer] = None
                else:
                    row.producers[rows[graph, producer].label] = rows[graph, producer]
            row.products.update(launch.products)
            row.count += (count := runs * launch.runs)
            if time:
                row.seconds += count * time.seconds
                row.copy_seconds += count * time.copy_seconds
    return list(rows.values())


def _call_rows(report: Report) -> list[_CallRow]:
    rows: dict[tuple[str, str, str], _CallRow] = {}
    for details, runs in report._details.items():
        for call, seconds in zip(details.calls, timing.of_calls(details), strict=True):
            row = rows.setdefault((call.op, call.phase, call.source), _CallRow(call))
            row.count += runs * call.runs
            row.seconds += runs * call.runs * (seconds or 0)
    return list(rows.values())


def _product_rows(report: Report, rows: list[_Row]) -> list[_ProductRow]:
    kernels = {product: row for row in rows for product in row.products}
    counted = Counter(zip(report.products, timing.speeds(report), strict=True))
    return [_ProductRow(x, speed, count, kernels.get(x)) for (x, speed), count in counted.items()]


def _letters(number: int) -> str:
    """A to Z, then AA. A number would be taken for the one that ends a kernel's name."""
    rest, last = divmod(number, 26)
    return (_letters(rest - 1) if rest else "") + string.ascii_uppercase[last]


def _marks(report: Report, rows: list[_Row]) -> Iterator[tuple[str, Mark]]:
    for row in rows:
        yield from ((at, Mark(row.kernel.phase, row.label, row.label)) for at in row.kernel.lines)
    calls = (x for x in report.products if not x.kernel)
    yield from ((x.source, Mark("kept", "library", "products")) for x in calls)
    yield from ((x.source, Mark("kept", "saved", "saved")) for x in report.saved)
    yield from ((x.source, Mark("kept", "recomputed", "saved")) for x in report.recomputed)
    yield from ((x.source, Mark("kept", x.kind, "collectives")) for x in report.collectives)
    yield from ((x.source, Mark("warning", x.op, "fallbacks")) for x in report.fallbacks)
    yield from ((x.source, Mark("warning", "graph break", "breaks")) for x in report.breaks)


def _duration(seconds: float) -> str:
    number, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    decimals = 1 if number < 100 else 0
    if number < 10 and unit == "ms":
        decimals = 2
    return f"{number:.{decimals}f} {unit}"
