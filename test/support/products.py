"""Compiles programs with matrix products, shows what became of those, and edits their schedules."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from remelt.codegen import choose_schedules, targets
from remelt.codegen.cpu.convolutions.schedule import Convolving
from remelt.codegen.cpu.kernel_schedule import CpuSchedule
from remelt.codegen.cpu.products.arithmetic import Arithmetic
from remelt.codegen.cpu.products.schedule import PLACEMENTS, Blocked, contiguous_buffers
from remelt.codegen.cpu.products.workspace import Units, Workspace
from remelt.codegen.schedules import apply_all, fields
from remelt.dialects import ops
from remelt.pipelines import compiler
from remelt.runtime.launchers import native
from remelt.runtime.launchers.cpu import CpuKernels

from support import arm, guards
from support.compiled import Compiled


def can_run(target):
    """Whether the kernels of a CPU target run here, by themselves or under QEMU."""
    if arm.is_arm(target):
        return arm.guest.is_installed()
    resolved = targets.resolve(target)
    return not native.mismatch(target, targets.architecture(resolved), resolved.machine.features)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers. Their products are summed exactly, in whatever order."""
    return torch.randint(-2, 3, shape).to(dtype)


def exact_product(lhs, rhs):
    """Computed in f64, and rounded once."""
    return (lhs.double() @ rhs.double()).to(lhs.dtype if lhs.is_floating_point() else torch.int32)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


class Generated(Compiled):
    """A function whose CPU kernels run between guard bytes, and a `fence` as in `support.guards`.

    `edit(schedule, nest, machine)` gives the schedule for a product or a convolution instead.
    Set `threads` between calls: after `torch.set_num_threads`, Dynamo would compile again.
    """

    def __init__(self, fn, target="cpu", dynamic=False, fence="after", edit=None, **options):
        super().__init__(fn, target, dynamic, **options)
        self.guarded = arm.emulated if arm.is_arm(target) else guards.guarded
        self.launchers = arm.ArmKernels if arm.is_arm(target) else CpuKernels
        self.fence, self.edit, self.threads = fence, edit, 1
        self.modules = []  # what `compile_module` has returned
        self.blocked = []  # the schedule of each distinct nest with either

    def __call__(self, *args):
        choose, compile_module = choose_schedules.choose, compiler.compile_module

        def choosing(kernel, target, *rest):
            schedule = choose(kernel, target, *rest)
            if isinstance(schedule.nests[0], Blocked | Convolving):
                if self.edit:
                    schedule = self.edit(schedule, kernel.nests[0], target.machine)
                self.blocked.append(schedule.nests[0])
            return schedule

        def compiling(*args, **kwargs):
            self.modules.append(compile_module(*args, **kwargs))
            return self.modules[-1]

        with (
            mock.patch.object(choose_schedules, "choose", choosing),
            mock.patch.object(compiler, "compile_module", compiling),
            mock.patch.object(self.launchers, "begin", lambda _: self.threads),
            torch.compiler.config.patch(force_disable_caches=True),
            self.guarded(self.fence),
        ):
            return super().__call__(*args)

    def nodes(self, kind, phase="forward"):
        """Of the fused functions."""
        functions = (module.fused[phase] for module in self.modules if phase in module.fused)
        return [node for function in functions for node in function.all(kind)]

    def kernels(self, phase="forward"):
        """For each kernel, its `melt.contract`s."""
        return [fusion.body.all(ops.Contract) for fusion in self.nodes(ops.Fusion, phase)]

    def counts(self, phase="forward"):
        """How many products each kernel has."""
        return [len(products) for products in self.kernels(phase)]


def in_parallel(schedule, *_):
    """An edit by which even a small product takes all the threads."""
    return replace(schedule, parallel_work=0)


def scrambled(rng, schedule, nest, machine):
    """Try many random edits, and keep those that verify. Any other must raise `FieldError`."""
    for _ in range(60):
        own = schedule.nests[0]
        for _ in range(rng.randint(1, 3)):
            own = replace(own, **_one_edit(rng, own, nest, machine))
        if rng.random() < 0.9:
            own = _with_small_blocks(rng, own, nest, machine)
        data = fields.to_data(replace(schedule, nests=(own,)))
        with contextlib.suppress(fields.FieldError):
            trial = fields.from_data(CpuSchedule, data, CpuSchedule.kinds)
            trial.verify(machine)
            Workspace(*apply_all("nests", trial.nests, [nest]), *trial.nests, machine)
            schedule = trial
    return in_parallel(schedule)


def _one_edit(rng, own, nest, machine):
    def some(names):
        return tuple(name for name in names if rng.random() < 0.5)

    def one_changed(items, **changes):
        chosen = rng.randrange(len(items))
        return tuple(replace(x, **changes) if i == chosen else x for i, x in enumerate(items))

    def placed(packing):
        return replace(packing, placement=rng.choice(PLACEMENTS), ahead=rng.choice([0, 3, 64]))

    lanes = 1 if nest.products.is_dot else Arithmetic.of(nest.products.dtype, machine).lanes
    store = rng.choice(nest.stores) if nest.stores else None
    edits = [
        {"tile": (rng.randint(1, 9), rng.randint(1, 4) * lanes + (rng.random() < 0.05))},
        {"swapped": not own.swapped, "packing": own.packing[::-1]},
        {"swapped": not own.swapped, "packing": tuple(map(placed, own.packing))},
        {"packing": tuple(placed(x) if rng.random() < 0.5 else x for x in own.packing)},
        {"packing": one_changed(own.packing, placement=rng.choice(PLACEMENTS))},
        {"steps_ahead": rng.choice([0, 5])},
        {"depth": rng.randint(1, 4) * nest.products.chain + (rng.random() < 0.05)},
        {"stolen_rows": rng.randint(1, 40)},
        {"prefetch_results": some(contiguous_buffers(nest))},
        {"index_width": rng.choice([32, 64])},
        {"loops": (*rng.sample(own.loops[:-1], len(own.loops) - 1), own.loops[-1])},
        {"block": rng.choice([0, 16, 64])},
        {"width": 1 << rng.randint(0, 5)},
        {"sweeps": one_changed(own.sweeps, unroll=rng.choice([0, 1, 2]))},
        {"scratch": rng.choice(["stack", "heap"]), "keep": some(own.keep)},
    ]
    if store:
        peeled = one_changed(own.sweeps, peel=rng.choice(["", store.name]), unroll=1)
        edits.append({"streaming": (store.buffer.name,), "sweeps": peeled})
    return rng.choice(edits)


def _with_small_blocks(rng, own, nest, machine):
    units = Units(nest, own, Arithmetic.of(nest.products.dtype, machine))
    sides = {"columns": units.columns, "rows": units.rows, "packed_rows": units.rows}
    return replace(own, **{name: unit * rng.randint(1, 3) for name, unit in sides.items()})
