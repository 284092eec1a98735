"""The geometry of the chart of memory over a step."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ...frontend.report import Moment

WIDTH, HEIGHT = 1000, 200


@dataclass(frozen=True)
class Chart:
    bars: list[tuple[float, float, Moment]]  # x and y of the top left corner
    bar_width: float
    ticks: list[tuple[float, int]]  # y and bytes
    phases: list[tuple[float, str]]  # where each starts
    peak: Moment


def lay_out(moments: Sequence[Moment]) -> Chart | None:
    peak = max(moments, key=lambda moment: moment.bytes, default=None)
    if peak is None or not peak.bytes:
        return None
    tick = 1 << max(peak.bytes.bit_length() - 2, 0)
    top, width = -(-peak.bytes // tick) * tick, WIDTH / len(moments)
    bars = [(i * width, HEIGHT * (1 - m.bytes / top), m) for i, m in enumerate(moments)]
    ticks = [(HEIGHT * (1 - count / top), count) for count in range(0, top + 1, tick)]
    runs = itertools.groupby(bars, key=lambda bar: bar[2].phase)
    return Chart(bars, width, ticks, [(next(run)[0], phase) for phase, run in runs], peak)
