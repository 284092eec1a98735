"""A nest's loads and stores on the CPU: whole vectors, masked tails, gathers and packed bits."""

import contextlib

from torch_mlir import ir

from ...dialects.dtypes import BOOL, I64, U8, U64
from ...dialects.machines.cpus import LINE_BYTES
from ...dialects.sizes import Size
from ..emitter import casts, control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Pointer
from ..emitter.scope import Scope, is_multiple
from ..nests.nest import Buffer, Store

_SEQUENTIALLY_CONSISTENT = 7


class CpuMemory:
    """Where a load must not touch its element it reads the error flag, which saves a branch."""

    def __init__(self, pointers: dict[Buffer, Pointer], flag: Pointer) -> None:
        self.emit, self.pointers, self.flag = flag.emit, pointers, flag
        self.streaming: set[Buffer] = set()

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        stride = scope.stride(offset)
        where = scope.first(offset) if stride in (0, 1) else scope.index(offset)
        pointer = self.pointers[buffer].at(where)
        if stride != 0:
            return pointer.read(scope.width, scope.active(guard))
        if guard is not None:  # one element serves all lanes, and at least one of them exists
            if guard.width > 1 and scope.mask is not None:
                guard &= scope.mask
            pointer = pointer.only_if(self.emit.any(guard), self.flag)
        return pointer.read()

    def bit(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        emit, width = self.emit, scope.width
        if guard is not None or scope.stride(offset) != 1 or width > 32:
            return scope.bit_by_bit(buffer, offset, guard)
        first, bits = scope.first(offset), ir.IntegerType.get_signless(width)
        pointer = self.pointers[buffer].at(first >> 3)
        if scope.mask is None and width >= 8 and is_multiple(offset, 8, scope.lane):
            word = pointer.load(bits)
        else:  # 8 bytes hold any 32 bits in a row, but the last few must not be overrun
            left = scope.first(buffer.span) - (first >> 3)

            def near_the_end() -> list[Lanes]:
                found = pointer.read(8, emit.iota(left.dtype, 8) < left)
                return [emit.build("llvm.bitcast", U64, 1, [found.ir])]

            usual = pointer.only_if(left >= 8, self.flag).load(emit.type(U64))
            (whole,) = emit.patch(left < 8, [emit.wrap(usual, U64)], near_the_end)
            shifted = whole >> casts.cast(first & 7, U64)
            word = emit.op("arith.trunci", [bits], [shifted.ir]).result
        return emit.build("llvm.bitcast", BOOL, width, [word])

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

    def prefetch(self, scope: Scope, buffer: Buffer, offset: Size, level: int) -> None:
        """Ask for the cache lines of a vector, which need not exist."""
        for lane in range(0, scope.width, LINE_BYTES // buffer.dtype.bytes):
            self.pointers[buffer].at(scope.first(offset + lane, I64)).prefetch(level)
