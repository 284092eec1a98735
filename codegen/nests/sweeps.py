"""Plans the sweeps over a row, and what each one keeps for those after it."""

from dataclasses import dataclass, field

from .loops import Fold, Nest, Scalar, Store, walk


@dataclass(eq=False)
class Sweep:
    """A value is kept by the first sweep that computes it, so loads and arithmetic interleave."""

    folds: list[Fold] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Scalar] = field(default_factory=list)
    reloads: list[Scalar] = field(default_factory=list)

    def roots(self, nest: Nest) -> list[Scalar]:
        stored = (scalar for store in self.stores for scalar in nest.needs(store))
        return [*(fold.input for fold in self.folds), *stored]


def plan_sweeps(nest: Nest, worth_keeping: int, most_kept: int) -> list[Sweep]:
    """A value that a later sweep needs again is rebuilt if that costs less than `worth_keeping`.

    Stores that may overwrite an operand wait for the last sweep.
    """
    stores = [store for store in nest.stores if not store.per_row]
    stages = {store: max(scalar.stage for scalar in nest.needs(store)) for store in stores}
    last = max([*stages.values(), *(fold.input.stage for fold in nest.folds)], default=0)
    sweeps = [Sweep() for _ in range(last + 1)]
    for fold in nest.folds:
        sweeps[fold.input.stage].folds.append(fold)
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
            if scalar in first and scalar not in kept and len(kept) < most_kept:
                rebuilt = [s for s in walk([scalar], kept) if s.axes & row]
                reloaded = {need for s in rebuilt for need in s.needs if need in kept}
                if sum(s.cost for s in rebuilt) + len(reloaded) >= worth_keeping:
                    kept.append(scalar)
                    first[scalar].keeps.append(scalar)
            if scalar in kept:
                sweep.reloads.append(scalar)
            else:
                first.setdefault(scalar, sweep)
                pending += scalar.needs
    return sweeps


def share_storage(sweeps: list[Sweep]) -> dict[Scalar, int]:
    """A slot for each kept value. Sweeps reload before they keep, so a slot may change hands."""
    last = {scalar: number for number, sweep in enumerate(sweeps) for scalar in sweep.reloads}
    holders: list[Scalar] = []
    slots = {}
    for number, sweep in enumerate(sweeps):
        for scalar in sweep.keeps:
            size = scalar.dtype.computed_in.bytes
            free = (
                slot
                for slot, holder in enumerate(holders)
                if last[holder] <= number and holder.dtype.computed_in.bytes == size
            )
            slots[scalar] = next(free, len(holders))
            holders[slots[scalar] : slots[scalar] + 1] = [scalar]
    return slots
