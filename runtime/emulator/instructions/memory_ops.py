"""Loads, stores and atomics."""

from collections.abc import Callable

import numpy as np

from ...launchers.driver import DeviceAssertion
from ..errors import Violation, forbid
from ..memory import MAX_ACCESS
from ..threads import Threads
from ..traffic import Banks
from . import float_ops, integer_ops, isa, rounding
from .isa import DTYPES, Array, Function, Semantics, Shape, family, instruction

# A generic address has the number of its space in its top bits. Constants live among the globals.
_WINDOWS, _WINDOW_BITS = ("global", "shared", "local"), 60

_Access = Callable[..., Array | None]

_ORDERING = "(?:.(?:weak|volatile|relaxed|acquire|release|acq_rel))?(?:.(?:cta|gpu|sys))?"
_SPACE = "(?:.(global|const|shared|local|param)(?:(?<=shared)::cta|(?<=param)::entry)?)?"
_HINTS = (
    "((?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::evict_(?:normal|unchanged|first|last)"
    "|L1::no_allocate|L2::(?:64|128|256)B|L2::cache_hint))*)"
)
_DATA = "(?:.v([248]))?.([bsu](?:8|16|32|64)|b128|f32|f64)"


def locate(
    threads: Threads, space: str, kind: str, address: Array, size: int, by_warp: bool = False
) -> tuple[Array, Array]:
    """Validate and record an access. Gives the memory as cells of `size` bytes, and indices.

    An access `by_warp` reads for all the threads of a warp, whichever gives the address.
    """
    memory = threads.memories["global" if space == "const" else space]
    if space == "local":
        index = memory.locate(address, size, threads.ids)
    elif space == "shared":
        index = memory.locate(address, size, threads.block)
        threads.copies.require_arrived(index, size)
        threads.races.access(kind, index, size, threads.within)
        if by_warp:  # as a second reader, which any writer then differs from
            threads.races.access(kind, index, size, threads.within ^ 1)
        if threads.record:
            banks = threads.record.shared.setdefault((kind, *threads.site), Banks())
            banks.count(threads.warp, threads.lane, threads.each(address), size)
    else:
        index = memory.locate(address, size)
        if kind != "load":
            threads.stores.add(address, size)
        if threads.record and space == "global":
            threads.record.count((kind, *threads.site), threads.warp, address, size)
    return memory.cells[size], index


def _in_any_space(
    access: _Access, threads: Threads, address: Array, *values: Array
) -> Array | None:
    """An access by generic address. Threads that name different spaces go one space at a time."""
    window, running, ids = address >> _WINDOW_BITS, threads.running, threads.ids
    window = np.where((window > 0) & (window < len(_WINDOWS)), window, 0)
    address = address - (window << _WINDOW_BITS)
    if (window == window[0]).all():
        return access(threads, _WINDOWS[window[0]], address, *values)
    parts = []
    for number in np.unique(window):
        threads.running = ids[chosen := window == number]
        theirs = (value[chosen] if value.size > 1 else value for value in values)
        if (part := access(threads, _WINDOWS[number], address[chosen], *theirs)) is not None:
            parts.append(part)
    threads.running = running
    if not parts:
        return None
    return np.concatenate(parts, axis=-1).take(window.argsort(kind="stable").argsort(), axis=-1)


def _semantics(
    access: _Access, results: list[str], operands: list[str], space: str, size: int
) -> Semantics | None:
    """`access` takes the threads, a state space, the address and the other operands."""

    def fn(threads: Threads, base: Array, offset: Array, *values: Array) -> Array | None:
        address = base + offset if offset[0] else base
        if space:
            return access(threads, space, address, *values)
        return _in_any_space(access, threads, address, *values)

    if size > MAX_ACCESS:
        return None
    types, shared = ["address", "address", *operands], size if space in ("shared", "") else 0
    return Semantics(fn, results, types, stateful=True, converts=True, shared_access=shared)


@family(f"ld{_ORDERING}{_SPACE}{_HINTS}{_DATA}")
def _load(_: Shape, space: str, hints: str, vector: str, type_: str) -> Semantics | None:
    count, dtype = int(vector or 1), DTYPES[type_]
    size, is_coherent = count * dtype.itemsize, ".nc" not in hints

    def access(threads: Threads, space: str, address: Array, *_: Array) -> Array:
        cells, index = locate(threads, space, "load", address, size)
        if not is_coherent:
            threads.stores.require_untouched(address, size)
        values = cells.take(index)
        return values.view(dtype) if count == 1 else isa.apart(values, type_, count)

    return _semantics(access, [type_] * count, _policy(hints), space, size)


@family(f"st{_ORDERING}(?!.const|.param){_SPACE}{_HINTS}{_DATA}")
def _store(_: Shape, space: str, hints: str, vector: str, type_: str) -> Semantics | None:
    count = int(vector or 1)
    size = count * DTYPES[type_].itemsize

    def access(threads: Threads, space: str, address: Array, *values: Array) -> None:
        cells, index = locate(threads, space, "store", threads.each(address), size)
        cells[index] = stored = isa.joined(values[:count], index.size).view(cells.dtype)
        if space == "shared" and cells.take(index).tobytes() != stored.tobytes():
            forbid(cells[index] != stored, "shared-memory race: threads write different values")

    return _semantics(access, [], [type_] * count + _policy(hints), space, size)


def _policy(hints: str) -> list[str]:
    return ["b64"] if "cache_hint" in hints else []


_UPDATES: dict[str, Function] = {
    **integer_ops.BINARY,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.asarray(np.where(old == expected, new, old)),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_ATOMIC = f"(atom|red){_ORDERING}(?!.const|.param|.local){_SPACE}{_ORDERING}"


def _float_sum(type_: str, space: str) -> Function:
    add = float_ops.rounded("add", type_, "rn")
    assert add is not None
    if type_ == "f32" and space == "global":
        return lambda *xs: rounding.flush(add(*(rounding.flush(x, type_) for x in xs)), type_)
    return lambda *xs: add(*(rounding.decode(x, type_) for x in xs))


@family(f"{_ATOMIC}.(add|min|max).([su](?:32|64))()")
@family(f"{_ATOMIC}.(and|or|xor|exch|cas).(b32|b64)()")
@family(f"{_ATOMIC}.(cas).(b16)()")
@family(f"{_ATOMIC}.(inc|dec).(u32)()")
@family(f"{_ATOMIC}.(add).(f32|f64)()")
@family(f"{_ATOMIC}.(add).noftz.(f16|bf16)(x2)?")
def _atomic(_: Shape, form: str, space: str, name: str, lane: str, x2: str) -> Semantics | None:
    """Threads that name the same address take turns, in the order of their numbers."""
    dtype = DTYPES[lane + x2]

    def access(threads: Threads, space: str, address: Array, *operands: Array) -> Array:
        update = _float_sum(lane, space) if "f" in lane else _UPDATES[name]
        update = isa.pairwise(update, lane) if x2 else update
        cells, index = locate(threads, space, "atomic", threads.each(address), dtype.itemsize)
        order, old = index.argsort(kind="stable"), np.empty(index.size, dtype)
        values = [threads.each(value).take(order) for value in operands]
        serve = _serve_changes if name == "cas" else _serve_in_turns
        old[order] = serve(update, cells.view(dtype), index.take(order), values)
        return old

    results = [lane + x2] if form == "atom" else []
    operands = [lane + x2] * (2 if name == "cas" else 1)
    return _semantics(access, results, operands, space, dtype.itemsize)


def _serve_in_turns(update: Function, cells: Array, index: Array, values: list[Array]) -> Array:
    """Update `cells` at the sorted `index`, and give what each thread saw there."""
    old = np.empty(index.size, cells.dtype)
    turn = np.arange(index.size) - index.searchsorted(index)
    for now in np.split(turn.argsort(kind="stable"), np.bincount(turn).cumsum()[:-1]):
        old[now] = seen = cells.take(at := index.take(now))
        cells[at] = update(seen, *(value.take(now) for value in values))
    return old


def _serve_changes(update: Function, cells: Array, index: Array, values: list[Array]) -> Array:
    """The same, where most threads change nothing: a round serves all up to the first that does."""
    old, waiting = np.empty(index.size, cells.dtype), np.arange(index.size)
    while waiting.size:
        old[waiting] = seen = cells.take(at := index.take(waiting))
        new = update(seen, *(value.take(waiting) for value in values))
        changes = new != seen
        earlier = changes.cumsum() - changes
        is_served = earlier == earlier.take(at.searchsorted(at))
        cells[at[is_served & changes]] = new[is_served & changes]
        waiting = waiting[~is_served]
    return old


@family("cvta(.to)?.(global|const|shared|local).u64")
def _convert_address(_: Shape, to: str, space: str) -> Semantics:
    shift = (-1 if to else 1) * _WINDOWS.index(space.replace("const", "global")) << _WINDOW_BITS
    return Semantics((lambda a: a + shift) if shift else (lambda a: a), ["s64"], ["s64"])


@instruction("griddepcontrol.(?:wait|launch_dependents)", "=")
@instruction("membar.(?:cta|gl|sys)", "=")
@instruction("fence(?:.(?:sc|acq_rel|acquire|release))?.(?:cta|gpu|sys)", "=")
def _fence() -> None:
    """Every access takes effect at once and kernels never overlap, so there is nothing to order."""


@family("createpolicy.fractional(?:.L2::evict_(?:normal|unchanged|first|last)){1,2}.b64")
def _create_policy(shape: Shape) -> Semantics:
    """Caches are not modelled, so every policy is the same."""
    return Semantics(lambda *_: np.zeros(1, "u8"), ["b64"], ["f32"] if len(shape) > 1 else [])


@instruction("trap", "=")
def _trap() -> None:
    raise Violation("trap")


@instruction("assertfail", "= address", stateful=True)
def _fail_assertion(threads: Threads, message: Array) -> None:
    """No instruction of PTX: `syntax` puts it for a call of `__assertfail`."""
    memory, text = threads.memories["global"], bytearray()
    while letter := memory.cells[1][memory.locate(message[:1] + len(text), 1)][0]:
        text.append(letter)
    raise DeviceAssertion(text.decode(errors="replace"))
