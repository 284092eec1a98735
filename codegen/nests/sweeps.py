"""Plans the sweeps over a row, and what each one keeps for those after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .nest import Nest, Reduction, Scalar, Store, walk


@dataclass(eq=False)
class Sweep:
    """A value is kept by the first sweep that computes it, so loads and arithmetic interleave."""

    reductions: list[Reduction] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Scalar] = field(default_factory=list)
    reloads: list[Scalar] = field(default_factory=list)

    def roots(self, nest: Nest) -> list[Scalar]:
        stored = (scalar for store in self.stores for scalar in nest.needs(store))
        return [*(reduction.input for reduction in self.reductions), *stored]


def choose_kept(nest: Nest, worth_keeping: int, most_kept: int) -> tuple[str, ...]:
    """The values that later sweeps need again, and that cost `worth_keeping` or more to rebuild."""
    row = {axis.name for axis in nest.having("row")}

    def is_worth_it(scalar: Scalar, kept: list[Scalar]) -> bool:
        if len(kept) >= most_kept:
            return False
        rebuilt = [s for s in walk([scalar], kept) if s.axes & row]
        reloaded = {need for s in rebuilt for need in s.needs if need in kept}
        return sum(s.cost for s in rebuilt) + len(reloaded) >= worth_keeping

    # A value is kept from its second use on, which may spare a sweep others that were chosen.
    return kept_names(plan_sweeps(nest, kept_names(_plan(nest, is_worth_it))))


def kept_names(sweeps: list[Sweep]) -> tuple[str, ...]:
    return tuple(scalar.name for sweep in sweeps for scalar in sweep.keeps)


def plan_sweeps(nest: Nest, keep: Sequence[str] = ()) -> list[Sweep]:
    """A value that a later sweep needs again is rebuilt there, unless `keep` names it."""
    return _plan(nest, lambda scalar, _: scalar.name in keep)


def _plan(nest: Nest, should_keep: Callable[[Scalar, list[Scalar]], bool]) -> list[Sweep]:
    """Stores that may overwrite an operand wait for the last sweep."""
    stores = [store for store in nest.stores if not store.per_row]
    stages = {store: max(scalar.stage for scalar in nest.needs(store)) for store in stores}
    last = max([0, *stages.values(), *(reduction.input.stage for reduction in nest.reductions)])
    sweeps = [Sweep() for _ in range(last + 1)]
    for reduction in nest.reductions:
        sweeps[reduction.input.stage].reductions.append(reduction)
    for store, stage in stages.items():
        sweeps[last if store.buffer.is_in_place else stage].stores.append(store)

    row = {axis.name for axis in nest.having("row")}
    first: dict[Scalar, Sweep] = {}
    kept: list[Scalar] = []
    for sweep in sweeps:
        seen: set[Scalar] = set()
        pending = sweep.roots(nest)
        while pending:
            scalar = pending.pop()
            if scalar in seen or not scalar.axes & row:
                continue
            seen.add(scalar)
            if scalar in first and scalar not in kept and should_keep(scalar, kept):
                kept.append(scalar)
                first[scalar].keeps.append(scalar)
            if scalar in kept:
                sweep.reloads.append(scalar)
            else:
                first.setdefault(scalar, sweep)
                pending += scalar.needs
    return sweeps


def share_storage(sweeps: list[Sweep]) -> list[list[Scalar]]:
    """The kept values that take each slot in turn. A sweep reloads before it keeps."""
    last = {scalar: number for number, sweep in enumerate(sweeps) for scalar in sweep.reloads}
    slots: list[list[Scalar]] = []
    for number, sweep in enumerate(sweeps):
        for scalar in sweep.keeps:
            size = scalar.dtype.computed_in.bytes
            fitting = (slot for slot in slots if slot[0].dtype.computed_in.bytes == size)
            if free := next((slot for slot in fitting if last[slot[-1]] <= number), None):
                free.append(scalar)
            else:
                slots.append([scalar])
    return slots
