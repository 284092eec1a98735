"""The schedule of a whole CPU kernel, and the kinds that its nests may have."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from ...dialects.machines import Cpu
from ...dialects.schema import Count, integer
from ..schedules import KernelSchedule, NestSchedule
from ..schedules.fields import FieldError, require
from .attention.schedule import Attending
from .convolutions.schedule import Convolving
from .products.schedule import Blocked
from .schedule import Tiled, Vectorised
from .staging.schedule import Staged


@dataclass(frozen=True, kw_only=True)
class CpuSchedule(KernelSchedule):
    kinds: ClassVar[dict[str, type[NestSchedule]]] = {
        "pointwise": Vectorised,
        "scatter": Vectorised,
        "reduction": Vectorised,
        "persistent": Vectorised,
        "inner-outer": Vectorised,
        "scan": Vectorised,
        "transpose": Tiled,
        "staged": Staged,
        "product": Blocked,
        "attention": Attending,
        "convolution": Convolving,
    }

    shares: Annotated[int, integer(1, 64)]  # for each thread; a free thread takes the next
    parallel_work: Count  # with less work than this, one thread does it all

    def verify(self, machine: Cpu) -> None:
        """What concerns the whole kernel or the machine. Each nest verifies the rest."""
        if self.general:
            raise FieldError("general", "is only for a GPU")
        if any(isinstance(own, Blocked | Attending | Convolving) for own in self.nests):
            require(self.shares == 1, "shares", self.shares, "a product's threads steal instead")
            if len(self.nests) > 1:
                raise FieldError("nests", "has others beside a product, which needs its own kernel")
        for number, own in enumerate(self.nests):
            if machine.is_arm and isinstance(own, Vectorised) and own.streaming:
                raise FieldError(f"nests[{number}].streaming", "is only for x86")
