"""Loads and stores on the CPU: whole vectors, masked tails, gathers and scratch."""

import contextlib

from torch_mlir import ir

from ...dialects.dtypes import BOOL, I32, I64, U8, U64, DType
from ...dialects.machines.cpus import LINE_BYTES
from ...dialects.sizes import Size
from ..emitter import casts, control, functions
from ..emitter.lanes import Emitter, Lanes
from ..emitter.scope import Scope, is_multiple
from ..nests.nest import Buffer, Store

_LOCALITIES = {1: 3, 2: 2}  # how `llvm.prefetch` names each level of the caches
_SEQUENTIALLY_CONSISTENT = 7


class CpuMemory:
    def __init__(self, emit: Emitter, pointers: dict[Buffer, ir.Value], flag: ir.Value) -> None:
        self.emit, self.pointers, self.flag = emit, pointers, flag
        self.streaming: set[Buffer] = set()

    def address(self, base: ir.Value, dtype: DType, offset: Lanes) -> ir.Value:
        return control.element_pointer(base, self.emit.memory_type(dtype), offset)

    def _access(
        self, scope: Scope, buffer: Buffer, offset: Size, stride: Size | None
    ) -> tuple[ir.Value, bool]:
        is_scattered = stride not in (0, 1)
        where = scope.index(offset) if is_scattered else scope.first(offset)
        return self.address(self.pointers[buffer], buffer.dtype, where), is_scattered

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        emit, dtype, stride = self.emit, buffer.dtype, scope.stride(offset)
        pointer, is_scattered = self._access(scope, buffer, offset, stride)
        if stride == 0:  # one element serves all lanes, and at least one of them exists
            if guard is not None and guard.width > 1:
                guard = scope.active(guard)
            wanted = None if guard is None else emit.any(guard)
            return emit.from_memory(self._read_one(pointer, dtype, wanted), dtype)
        raw = self.read(pointer, dtype, scope.width, scope.active(guard), is_scattered)
        return emit.from_memory(raw, dtype, scope.width)

    def bit(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        emit, width = self.emit, scope.width
        if guard is not None or scope.stride(offset) != 1:
            return scope.bit_by_bit(buffer, offset, guard)
        first = scope.first(offset)
        pointer, bits = (
            self.address(self.pointers[buffer], U8, first >> 3),
            ir.IntegerType.get_signless(width),
        )
        if scope.mask is None and width >= 8 and is_multiple(offset, 8, scope.lane):
            word = emit.op("llvm.load", [bits], [pointer], control.aligned(emit, 1)).result
        else:  # 8 bytes hold any 32 bits in a row, but the last few must not be overrun
            left = scope.first(buffer.span) - (first >> 3)

            def near_the_end() -> list[Lanes]:
                raw = self.read(pointer, U8, 8, emit.iota(left.dtype, 8) < left)
                return [emit.wrap(emit.op("llvm.bitcast", [emit.type(U64)], [raw]).result, U64)]

            safe = emit.op("arith.select", [pointer.type], [(left >= 8).ir, pointer, self.flag])
            usual = emit.op("llvm.load", [emit.type(U64)], [safe.result], control.aligned(emit, 1))
            (whole,) = emit.patch(left < 8, [emit.wrap(usual.result, U64)], near_the_end)
            shifted = whole >> casts.cast(first & 7, U64)
            word = emit.op("arith.trunci", [bits], [shifted.ir]).result
        lanes = emit.op("llvm.bitcast", [emit.type(BOOL, width)], [word]).result
        return emit.wrap(lanes, BOOL, width)

    def _put_bits(self, scope: Scope, store: Store, value: Lanes) -> None:
        emit, count, mask = self.emit, scope.width // 8, scope.mask
        value = emit.splat(value if mask is None else value & mask, scope.width)
        packed = emit.op("llvm.bitcast", [emit.type(U8, count)], [value.ir]).result
        pointer = self.address(self.pointers[store.buffer], U8, scope.first(store.offset) >> 3)
        if mask is not None:  # the first lane always exists
            mask = emit.shuffle(mask, mask, range(0, scope.width, 8)) if count > 1 else None
        self.write(pointer, emit.wrap(packed, U8, count), mask)

    def _read_one(self, pointer: ir.Value, dtype: DType, wanted: Lanes | None) -> ir.Value:
        if wanted is not None:  # read the error flag instead, which saves a branch
            pointer = self.emit.op(
                "arith.select", [pointer.type], [wanted.ir, pointer, self.flag]
            ).result
        return self.read(pointer, dtype, 1)

    def read(
        self,
        pointer: ir.Value,
        dtype: DType,
        width: int,
        mask: Lanes | None = None,
        is_scattered: bool = False,
    ) -> ir.Value:
        """Elements as memory holds them; 0 outside `mask`."""
        emit, type_ = self.emit, self.emit.memory_type(dtype, width)
        if mask is None and not is_scattered:
            return emit.op(
                "llvm.load", [type_], [pointer], control.aligned(emit, dtype.bytes)
            ).result
        name = "llvm.intr.masked.gather" if is_scattered else "llvm.intr.masked.load"
        zero = emit.to_memory(emit.constant(0, dtype, width))
        operands = [pointer, self._mask(mask, width), zero]
        return emit.op(name, [type_], operands, self._alignment(dtype)).result

    def write(
        self,
        pointer: ir.Value,
        value: Lanes,
        mask: Lanes | None = None,
        is_scattered: bool = False,
    ) -> None:
        emit, raw = self.emit, self.emit.to_memory(value)
        if mask is None and not is_scattered:
            emit.op("llvm.store", [], [raw, pointer], control.aligned(emit, value.dtype.bytes))
            return
        name = "llvm.intr.masked.scatter" if is_scattered else "llvm.intr.masked.store"
        emit.op(
            name, [], [raw, pointer, self._mask(mask, value.width)], self._alignment(value.dtype)
        )

    def _mask(self, mask: Lanes | None, width: int) -> ir.Value:
        return self.emit.splat(self.emit.constant(True, BOOL) if mask is None else mask, width).ir

    def _alignment(self, dtype: DType) -> dict[str, ir.Attribute]:
        return {"alignment": ir.IntegerAttr.get(self.emit.type(I32), dtype.bytes)}

    def put(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        stride = scope.stride(offset)
        is_scattered = scope.width > 1 and stride != 1
        where = (
            self.emit.splat(scope.index(offset), scope.width)
            if is_scattered
            else scope.first(offset)
        )
        pointer = self.address(self.pointers[buffer], buffer.dtype, where)
        if buffer in self.streaming and scope.mask is None and scope.width > 1 and stride == 1:
            return self._write_streaming(pointer, self.emit.splat(value, scope.width))
        self.write(pointer, self.emit.splat(value, scope.width), scope.mask, is_scattered)

    def _write_streaming(self, pointer: ir.Value, value: Lanes) -> None:
        """The instruction faults unless it is aligned, which an argument need not be."""
        emit, raw = self.emit, self.emit.to_memory(value)
        alignment = min(value.width * value.dtype.bytes, emit.target.vector_bits // 8)

        def store(alignment: int, flag: str) -> list[ir.Value]:
            attrs = control.aligned(emit, alignment) | {flag: ir.UnitAttr.get()}
            return list(emit.op("llvm.store", [], [raw, pointer], attrs).results)

        emit.branch(
            (control.address_of(emit, pointer) & alignment - 1).eq(0),
            [],
            lambda: store(alignment, "nontemporal"),
            lambda: store(value.dtype.bytes, "volatile_"),  # or LLVM would merge the two stores
        )

    def until_aligned(self, scope: Scope, store: Store, width: int) -> Lanes:
        """How many elements lie between the one that `store` writes here and an aligned vector."""
        emit, dtype = self.emit, store.buffer.dtype
        pointer = self.address(self.pointers[store.buffer], dtype, scope.first(store.offset))
        gap = (0 - control.address_of(emit, pointer)) & min(width * dtype.bytes, LINE_BYTES) - 1
        return casts.cast(gap >> dtype.bytes.bit_length() - 1, scope.nest.index)

    def fence(self) -> None:
        """Stores that bypass the caches are not ordered with the others."""
        if self.streaming:
            ordering = ir.IntegerAttr.get(self.emit.type(I64), _SEQUENTIALLY_CONSISTENT)
            self.emit.op("llvm.fence", [], [], {"ordering": ordering})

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
            if store.combine == "add":
                old = self.load(scope, store.buffer, store.offset, None)
                value = functions.apply("or" if value.dtype is BOOL else "add", old, value)
            self.put(scope, store.buffer, store.offset, value)

    def error_if(self, condition: Lanes, code: int) -> None:
        with control.when(self.emit.any(condition)):
            self.write(self.flag, self.emit.constant(code, I64))

    def stack(self, size: int) -> ir.Value:
        """`size` bytes in the function's frame."""
        emit, count = self.emit, self.emit.constant(size, I64)
        attrs = {"elem_type": ir.TypeAttr.get(emit.type(U8)), **control.aligned(emit, 64)}
        return emit.op("llvm.alloca", [control.pointer_type()], [count.ir], attrs).result

    def prefetch(self, scope: Scope, buffer: Buffer, offset: Size, level: int) -> None:
        """Ask for the cache lines of a vector, which need not exist."""
        emit, dtype = self.emit, buffer.dtype
        hints = {"rw": 0, "hint": _LOCALITIES[level], "cache": 1}
        attrs = {key: ir.IntegerAttr.get(emit.type(I32), n) for key, n in hints.items()}
        for lane in range(0, scope.width, LINE_BYTES // dtype.bytes):
            pointer = self.address(self.pointers[buffer], dtype, scope.first(offset + lane, I64))
            emit.op("llvm.intr.prefetch", [], [pointer], attrs)
