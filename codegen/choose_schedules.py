from dataclasses import dataclass, replace

from torch_mlir import ir

from ..dialects import encoding, machines, ops, serialize, sizes
from ..dialects.diagnostics import OptionError
from ..dialects.target import Target
from ..transforms.base import Pass
from .cpu import choice as cpu_choice
from .gpu import choice as gpu_choice
from .nests.kernel import Kernel, Wiring, kernel_of
from .nests.nest import Nest
from .schedules import NARROW_INDICES, KernelSchedule, NestSchedule, fields


@dataclass(frozen=True)
class ChooseSchedules(Pass):
    """Decide how each fusion's loops run on the function's target, and write that on the fusion.

    It needs planned memory, and leaves a fusion alone that has a schedule. The choices come from
    the machine model. Indices have 32 bits if that is enough at the sizes that were traced, unless
    `index-width` says 32 or 64. You may edit a schedule before `lower-kernels` obeys it.
    [Schedules](schedules.md) has an example, and every field.

        %y = "melt.fusion"(%x, %destination) ({ ... })
    becomes
        %y = "melt.fusion"(%x, %destination) ({ ... }) {schedule = {nests = [
          {kind = "pointwise", loops = ["v0: parallel 65536"], width = 32, ...}], ...}}
    """

    name = "choose-schedules"
    index_width: int | None = None

    def run(self, module: ir.Operation) -> None:
        check_index_width(self.index_width, module.location)
        chosen: dict[tuple[Wiring, ...], ir.Attribute] = {}
        for function in serialize.functions(module):
            graph = serialize.read(function)
            # Setting an attribute in place is much quicker than writing the function anew.
            for node, op in zip(graph.nodes, function.regions[0].blocks[0], strict=False):
                if not isinstance(node, ops.Fusion) or node.schedule is not None:
                    continue
                kernel = kernel_of(graph, node)
                if kernel.wirings not in chosen:
                    schedule = choose(kernel, graph.target, self.index_width, node.loc)
                    chosen[kernel.wirings] = encoding.to_attribute(fields.to_data(schedule))
                op.attributes["schedule"] = chosen[kernel.wirings]


def check_index_width(index_width: int | None, loc: ir.Location) -> None:
    if index_width not in (None, 32, 64):
        raise OptionError(f"index width is {index_width}, not 32 or 64", loc)


def choose(
    kernel: Kernel, target: Target, index_width: int | None, loc: ir.Location | None
) -> KernelSchedule:
    def with_index(schedule: NestSchedule, nest: Nest) -> NestSchedule:
        fits = schedule.largest_index(nest) < NARROW_INDICES
        if index_width == 32 and not fits:
            spanned = f"a tensor that spans {schedule.largest_index(nest)} elements"
            raise OptionError(f"index width 32 is too narrow for {spanned}", loc)
        # A size that depends on data is known too late to compile again for it.
        is_bounded = not sizes.depend_on_data(*nest.extremes)
        # On a CPU a product's indices are scalars, each of which an address would have to widen.
        is_narrow = fits and is_bounded and (target.is_gpu or not nest.factors)
        return replace(schedule, index_width=index_width or (32 if is_narrow else 64))

    machine = target.machine
    chosen: KernelSchedule
    if isinstance(machine, machines.Gpu):
        chosen = gpu_choice.choose(kernel.nests, machine)
    else:
        chosen = cpu_choice.choose(kernel.nests, machine)
    nests = tuple(map(with_index, chosen.nests, kernel.nests))
    general = tuple(map(with_index, chosen.general, kernel.nests))
    return replace(chosen, nests=nests, general=general)
