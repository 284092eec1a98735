"""A nest's loads and stores on the CPU: whole vectors, masked tails, shuffles and packed bits."""

import contextlib
from collections.abc import Callable, Sequence

from torch_mlir import ir

from ....dialects import sizes
from ....dialects.dtypes import BOOL, I32, I64, U8, U64
from ....dialects.machines.cpus import LINE_BYTES, Cpu
from ....dialects.sizes import Size
from ...emitter import casts, control
from ...emitter.lanes import Lanes
from ...emitter.pointers import Pointer, Prefix
from ...emitter.scope import Scope, below, exact, is_multiple
from ...nests.nest import Buffer, Store
from . import patterns, shuffles

_SEQUENTIALLY_CONSISTENT = 7
_MOST_BITS = 32  # 8 bytes hold any so many in a row

# Gives so many elements from a position on. Unless they are known to exist, some may not.
_Reader = Callable[[Lanes, int, bool], Lanes]


class CpuMemory:
    """Where a load must not touch its element it reads the error flag, which saves a branch."""

    def __init__(self, pointers: dict[Buffer, Pointer], flag: Pointer) -> None:
        self.emit, self.pointers, self.flag = flag.emit, pointers, flag
        machine = self.emit.target.machine
        assert isinstance(machine, Cpu)
        self.machine = machine
        self.streaming: set[Buffer] = set()
        self.is_peeled = False  # then vectors may start anywhere

    def stop(self, code: int) -> None:
        """The kernel runs to its end, and then its launcher raises."""

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        if guard is not None and _is_within(scope, offset, buffer.span):
            guard = None  # it would read nothing that it must not
        stride = scope.stride(offset)

        def read(first: Lanes, count: int, exists: bool) -> Lanes:
            return self.read(scope, buffer, first, count, exists)

        if stride not in (0, 1):
            found = self._shuffled(scope, read, offset, buffer.span, guard is None)
            if found is None and self.machine.can_permute(buffer.dtype):
                found = self._permuted(scope, read, offset)
            if found is not None:
                return found
        where = scope.first(offset) if stride in (0, 1) else scope.index(offset)
        is_updated = stride == 1 and buffer.is_result and not self.machine.has_free_masks
        mask = scope.mask
        if is_updated and (mask is None or (isinstance(mask, Prefix) and mask.rest)):
            return self.pointers[buffer].at(where).read_back(scope.width, mask)
        is_emulated = stride == 1 and not self.machine.can_mask(buffer.dtype)
        if is_emulated and (active := scope.active(guard)) is not None:
            return self.emit.select(active, read(where, scope.width, False), 0)
        pointer = self.pointers[buffer].at(where)
        if stride != 0:
            return pointer.read(scope.width, scope.active(guard))
        if guard is not None:  # one element serves all lanes, and at least one of them exists
            if guard.width > 1 and scope.mask is not None:
                guard &= scope.mask
            pointer = pointer.only_if(self.emit.any(guard), self.flag)
        return pointer.read()

    def read(self, scope: Scope, buffer: Buffer, first: Lanes, count: int, exists: bool) -> Lanes:
        """So many elements in a row. Unless it is known that each `exists`, any may be outside."""
        emit, pointer, span = self.emit, self.pointers[buffer].at(first), scope.first(buffer.span)
        if exists:
            return pointer.read(count)
        if count == 1:
            return pointer.only_if(below(first, span), self.flag).read()

        def masked() -> Lanes:
            return pointer.read(count, below(first + emit.iota(first.dtype, count), span))

        if self.machine.can_mask(buffer.dtype):
            return masked()
        is_whole, type_ = (first >= 0) & (first + count <= span), emit.type(buffer.dtype, count)
        sides = lambda: [pointer.read(count).ir], lambda: [masked().ir]
        return emit.wrap(emit.branch(is_whole, [type_], *sides)[0], buffer.dtype, count)

    def _shuffled(
        self, scope: Scope, read: _Reader, offset: Size, span: Size, is_unguarded: bool
    ) -> Lanes | None:
        """If the lanes' elements always lie alike."""
        stride, width = scope.stride(offset), scope.width
        if scope.lane is None or (self.is_peeled and stride is None):
            return None
        if (pattern := patterns.lane_pattern(scope.nest, offset, scope.lane, width)) is None:
            return None
        low, length = min(pattern), max(pattern) - min(pattern) + 1
        is_whole = is_unguarded and scope.mask is None
        if length <= width:
            count = 1 << (length - 1).bit_length()
            exists = (is_whole and count == length) or (is_unguarded and length == 1)
            run = read(scope.first(offset + low), count, exists)
            is_in_order = count == 1 or pattern == tuple(range(count))
            return run if is_in_order else shuffles.pick([run], [n - low for n in pattern])
        exists = False
        if isinstance(stride, int) and stride > 0:  # x[2*v] and x[2*v + 1] then share their loads
            low = -(sizes.constant_term(offset) % stride)
            ends = offset + low, offset + low + stride - 1
            exists = scope.mask is None and all(_is_within(scope, end, span) for end in ends)
        lanes, first = min(width, self.machine.lanes), scope.first(offset + low)
        starts = range(0, max(pattern) - low + 1, lanes)
        runs = [read(exact("add", first, start), lanes, exists) for start in starts]
        pieces = (pattern[lane : lane + lanes] for lane in range(0, width, lanes))
        return shuffles.joined([shuffles.pick(runs, [n - low for n in piece]) for piece in pieces])

    def _permuted(self, scope: Scope, read: _Reader, offset: Size) -> Lanes | None:
        """If the elements of each register's lanes lie close together."""
        lane, lanes = scope.lane, min(scope.width, self.machine.lanes)
        if (
            lane is None
            or lanes < 8
            or not (ends := patterns.reach(scope.nest, offset, lane, lanes))
        ):
            return None
        varying = offset - sizes.coefficients(offset, [lane]).get(1, 0)
        pieces = []
        for number in range(0, scope.width, lanes):
            at = scope.lanes(lane, exact("add", scope.indices[lane], number), lanes)
            first, starts = at.first(offset + ends[0]), range(0, ends[1] - ends[0] + 1, lanes)
            runs = [read(exact("add", first, start), lanes, False) for start in starts]
            positions = at.index(varying) - at.first(varying + ends[0])
            pieces.append(shuffles.permute(runs, casts.cast(positions, I32)))
        return shuffles.joined(pieces)

    def bit(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        width, stride = scope.width, scope.stride(offset)
        if guard is not None and _is_within(scope, offset, 8 * buffer.span):
            guard = None

        def read(first: Lanes, count: int, _: bool) -> Lanes:
            return self.bits(scope, buffer, first, count)

        if stride == 0 or width > _MOST_BITS:
            return scope.bit_by_bit(buffer, offset, guard)
        if stride != 1:
            found = self._shuffled(scope, read, offset, 8 * buffer.span, guard is None)
            return scope.bit_by_bit(buffer, offset, guard) if found is None else found
        is_whole = guard is None and scope.mask is None and width >= 8
        if not (is_whole and is_multiple(offset, 8, scope.lane)):
            return self.bits(scope, buffer, scope.first(offset), width)
        pointer = self.pointers[buffer].at(scope.first(offset) >> 3)
        word = pointer.load(ir.IntegerType.get_signless(width))
        return self.emit.build("llvm.bitcast", BOOL, width, [word])

    def bits(self, scope: Scope, buffer: Buffer, first: Lanes, count: int) -> Lanes:
        """So many bits of a packed mask in a row, any of which may be outside it."""
        emit, byte, span = self.emit, first >> 3, scope.first(buffer.span)
        pointer, is_inside = self.pointers[buffer].at(byte), (byte >= 0) & (byte + 8 <= span)

        def near_an_end() -> list[Lanes]:
            found = pointer.read(8, below(byte + emit.iota(byte.dtype, 8), span))
            return [emit.build("llvm.bitcast", U64, 1, [found.ir])]

        usual = pointer.only_if(is_inside, self.flag).load(emit.type(U64))
        (whole,) = emit.patch(~is_inside, [emit.wrap(usual, U64)], near_an_end)
        shifted = whole >> casts.cast(first & 7, U64)
        word = emit.op("arith.trunci", [ir.IntegerType.get_signless(count)], [shifted.ir]).result
        return emit.build("llvm.bitcast", BOOL, count, [word])

    def _put_bits(self, scope: Scope, store: Store, value: Lanes) -> None:
        emit, count, mask = self.emit, scope.width // 8, scope.mask
        value = emit.splat(value if mask is None else value & mask, scope.width)
        packed = emit.build("llvm.bitcast", U8, count, [value.ir])
        pointer = self.pointers[store.buffer].at(scope.first(store.offset) >> 3)
        if mask is not None:  # the first lane always exists
            mask = emit.shuffle(mask, mask, range(0, scope.width, 8)) if count > 1 else None
        pointer.write(packed, mask)

    def put(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        emit, width = self.emit, scope.width
        if scope.stride(offset) == -1:
            return self._put_reversed(scope, buffer, offset, emit.splat(value, width))
        is_vector = scope.stride(offset) == 1
        where = scope.first(offset) if is_vector else emit.splat(scope.index(offset), width)
        pointer, value = self.pointers[buffer].at(where), emit.splat(value, width)
        if not (is_vector and buffer in self.streaming and scope.mask is None):
            return pointer.write(value, scope.mask)

        def store(alignment: int, flag: str) -> list[ir.Value]:
            pointer.store(raw, alignment, **{flag: ir.UnitAttr.get()})
            return []

        # A streaming store faults unless it is aligned, which an argument need not be.
        raw, size = emit.to_memory(value), value.dtype.bytes
        alignment = min(width * size, emit.target.vector_bits // 8)
        emit.branch(
            (pointer.address() & alignment - 1).eq(0),
            [],
            lambda: store(alignment, "nontemporal"),
            lambda: store(size, "volatile_"),  # or LLVM would merge the two stores
        )

    def _put_reversed(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        order = range(scope.width)[::-1]
        pointer = self.pointers[buffer].at(scope.first(offset - order[0]))
        pointer.write(shuffles.pick([value], order), _shuffled_mask(scope, order))

    def until_aligned(self, scope: Scope, store: Store, width: int) -> Lanes:
        """How many elements lie between the one that `store` writes here and an aligned vector."""
        address = self.pointers[store.buffer].at(scope.first(store.offset)).address()
        size = store.buffer.dtype.bytes
        gap = (0 - address) & min(width * size, LINE_BYTES) - 1
        return casts.cast(gap >> size.bit_length() - 1, scope.nest.index)

    def fence(self) -> None:
        """Stores that bypass the caches are not ordered with the others."""
        if self.streaming:
            ordering = self.emit.attribute(_SEQUENTIALLY_CONSISTENT, I64)
            self.emit.op("llvm.fence", [], [], ordering=ordering)

    def store(self, scope: Scope, store: Store) -> None:
        """A write at a bad index, which `checked` has turned into 0, goes nowhere."""
        value = scope.value(store.value)
        if store.combine == "bit":
            return self._put_bits(scope, store, value)
        with contextlib.ExitStack() as branches:
            for is_valid in map(scope.is_valid, scope.nest.lookups_in(store.offset)):
                if is_valid.width > 1:
                    scope = scope.only_if(is_valid)
                else:
                    branches.enter_context(control.when(is_valid))
            scope.write(store, value)

    def store_all(self, scope: Scope, stores: Sequence[Store]) -> None:
        """Those that take turns in memory are interleaved in registers first."""
        left = list(stores)
        if scope.lane and scope.width > 1:
            for group in patterns.interleaved(scope.nest, left, scope.lane):
                self._store_interleaved(scope, group)
                left = [store for store in left if store not in group.values()]
        for store in left:
            self.store(scope, store)

    def _store_interleaved(self, scope: Scope, group: dict[int, Store]) -> None:
        emit, (turn, store), width = self.emit, next(iter(group.items())), scope.width
        stride, lanes = scope.stride(store.offset), min(width, self.machine.lanes)
        assert isinstance(stride, int)
        values = [emit.splat(scope.value(group.get(k, store).value), width) for k in range(stride)]
        pointer = self.pointers[store.buffer].at(scope.first(store.offset - turn))
        for start in range(0, width, lanes):
            own = range(start, start + lanes)
            columns = [emit.shuffle(x, x, own) for x in values]
            for number, vector in enumerate(shuffles.interleave(columns)):
                places = range(
                    start * stride + number * lanes, (start * stride + (number + 1) * lanes)
                )
                mask = _shuffled_mask(scope, [p // stride for p in places])
                if len(group) < stride:
                    is_ours = emit.constants([p % stride in group for p in places], I32).ne(0)
                    mask = is_ours if mask is None else mask & is_ours
                pointer.at(places[0]).write(vector, mask)

    def prefetch(
        self, scope: Scope, buffer: Buffer, offset: Size, level: int, count: int | None = None
    ) -> None:
        """Ask for the cache lines of a vector, or of `count` elements. They need not exist."""
        for lane in range(0, count or scope.width, LINE_BYTES // buffer.dtype.bytes):
            self.pointers[buffer].at(scope.first(offset + lane, I64)).prefetch(level)


def _is_within(scope: Scope, offset: Size, span: Size) -> bool:
    """At every point of the nest."""
    return sizes.is_below(offset, span, {axis.name: axis.extent for axis in scope.nest.axes})


def _shuffled_mask(scope: Scope, lanes: Sequence[int]) -> Lanes | None:
    """As words, since masks have no shuffles of their own."""
    if scope.mask is None:
        return None
    return shuffles.pick([scope.emit.splat(casts.cast(scope.mask, I32), scope.width)], lanes).ne(0)
