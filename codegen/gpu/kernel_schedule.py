"""The schedule of a whole kernel on a GPU."""

from dataclasses import dataclass
from typing import ClassVar

from ..schedules import KernelSchedule, NestSchedule
from .attention.schedule import Attending
from .schedule import Flat, Teams, Tiled


@dataclass(frozen=True, kw_only=True)
class GpuSchedule(KernelSchedule):
    """`general` may be left out if `nests` assume nothing."""

    kinds: ClassVar[dict[str, type[NestSchedule]]] = {
        "pointwise": Flat,
        "scatter": Flat,
        "reduction": Teams,
        "persistent": Teams,
        "inner-outer": Teams,
        "transpose": Tiled,
        "attention": Attending,
    }
