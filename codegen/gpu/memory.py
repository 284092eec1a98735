"""Loads and stores in global memory: aligned vectors where possible, else lane by lane."""

from collections.abc import Iterable, Sequence

from torch_mlir import ir

from ...dialects import encoding
from ...dialects.dtypes import BF16, BOOL, F16, I32, I64, U8, U32
from ...dialects.machines.gpus import VECTOR_BYTES
from ...dialects.sizes import Size
from ..emitter import control, functions
from ..emitter.casts import cast
from ..emitter.lanes import Emitter, Lanes
from ..emitter.reductions import tree
from ..emitter.scope import Scope, is_multiple
from ..nests.nest import Buffer, Scalar, Store, walk
from . import accesses, warps
from .accesses import Assumptions

# The values of LLVM's AtomicBinOp and AtomicOrdering.
_ATOMIC_ADD, _ATOMIC_OR, _ATOMIC_FADD, _MONOTONIC = 1, 5, 11, 2


class GpuMemory:
    """A scope's mask is a scalar here: a thread has a whole vector or none."""

    def __init__(
        self, emit: Emitter, pointers: dict[Buffer, ir.Value], flag: ir.Value, assumed: Assumptions
    ) -> None:
        self.emit, self.pointers, self.flag, self.assumed = emit, pointers, flag, assumed

    def _address(self, buffer: Buffer, offset: Lanes) -> ir.Value:
        element = self.emit.memory_type(buffer.dtype)
        return control.element_pointer(self.pointers[buffer], element, offset)

    def _alignment(self, buffer: Buffer, width: int) -> dict[str, ir.Attribute]:
        return control.aligned(self.emit, min(width * buffer.dtype.bytes, VECTOR_BYTES))

    def _is_vector(self, scope: Scope, buffer: Buffer, offset: Size) -> bool:
        """Whether one aligned access serves all lanes. The launch checks what that takes."""
        needed = accesses.remainders(scope.nest, offset, scope.lane, scope.width)
        if scope.stride(offset) != 1 or needed is None:
            return False
        self.assumed.assume_zero(needed)
        self.assumed.aligned.add(buffer)
        return True

    def _each_lane(self, scope: Scope, offset: Size) -> list[Lanes]:
        offsets = scope.index(offset)
        return [self.emit.extract(offsets, lane) for lane in range(scope.width)]

    def load(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        emit, wanted = self.emit, scope.active(guard)
        if scope.stride(offset) == 0:
            return self._read(
                buffer, scope.first(offset), 1, None if wanted is None else emit.any(wanted)
            )
        if (wanted is None or wanted.width == 1) and self._is_vector(scope, buffer, offset):
            return self._read(buffer, scope.first(offset), scope.width, wanted)
        return emit.pack(
            [
                self._read(buffer, at, 1, None if wanted is None else emit.extract(wanted, lane))
                for lane, at in enumerate(self._each_lane(scope, offset))
            ]
        )

    def bit(self, scope: Scope, buffer: Buffer, offset: Size, guard: Lanes | None) -> Lanes:
        is_one_byte = scope.stride(offset) == 1 and is_multiple(offset, scope.width, scope.lane)
        if guard is not None or not is_one_byte:
            return scope.bit_by_bit(buffer, offset, guard)
        first = scope.first(offset)
        byte = cast(self._read(buffer, first >> 3, 1, scope.mask), U32) >> cast(first & 7, U32)
        return (byte & self.emit.constants([1 << i for i in range(scope.width)], U32)).ne(0)

    def _put_bits(self, scope: Scope, store: Store, value: Lanes) -> None:
        """Neighbouring threads hold the bits of one byte, and the first of them writes it."""
        emit, width, first = self.emit, scope.width, scope.first(store.offset)
        value = emit.splat(value if scope.mask is None else value & scope.mask, width)
        weights = emit.select(value, emit.constants([1 << i for i in range(width)], U32), 0)
        byte = tree(Lanes.__or__, [emit.extract(weights, i) for i in range(width)])
        byte <<= cast(first & 7, U32)
        group = 8 // width
        for bit in range(group.bit_length() - 1):
            byte |= warps.shuffle(byte, 1 << bit, group)
        with control.when(scope.active((first & 7).eq(0))):
            operands = [cast(byte, U8).ir, self._address(store.buffer, first >> 3)]
            emit.op("llvm.store", [], operands, control.aligned(emit, 1))

    def _read(self, buffer: Buffer, offset: Lanes, width: int, wanted: Lanes | None) -> Lanes:
        emit, dtype, pointer = self.emit, buffer.dtype, self._address(buffer, offset)
        type_, alignment = emit.memory_type(dtype, width), self._alignment(buffer, width)

        def read() -> list[ir.Value]:
            return [emit.op("llvm.load", [type_], [pointer], alignment).result]

        def zero() -> list[ir.Value]:
            return [emit.op("llvm.mlir.zero", [type_], []).result]

        # ptxas turns this branch into a predicate.
        (raw,) = read() if wanted is None else emit.branch(wanted, [type_], read, zero)
        return emit.from_memory(raw, dtype, width)

    def put(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        emit = self.emit
        if scope.width > 1 and self._is_vector(scope, buffer, offset):
            pieces = [(scope.first(offset), emit.splat(value, scope.width))]
        else:
            places = enumerate(self._each_lane(scope, offset))
            pieces = [(at, emit.extract(value, lane)) for lane, at in places]
        with control.when(scope.mask):
            for at, piece in pieces:
                operands = [emit.to_memory(piece), self._address(buffer, at)]
                emit.op("llvm.store", [], operands, self._alignment(buffer, piece.width))

    def store(self, scope: Scope, store: Store) -> None:
        """A write at a bad index, which `checked` has turned into 0, goes nowhere."""
        value = scope.value(store.value)
        if store.combine == "bit":
            return self._put_bits(scope, store, value)
        for lookup in scope.nest.lookups_in(store.offset):
            scope = scope.only_if(scope.is_valid(lookup))
        if store.combine == "add" and scope.nest.having("split"):
            with control.when(scope.mask):
                self._add_atomically(self._address(store.buffer, scope.first(store.offset)), value)
            return
        if store.combine == "add":
            old = self.load(scope, store.buffer, store.offset, None)
            value = functions.apply("or" if value.dtype is BOOL else "add", old, value)
        self.put(scope, store.buffer, store.offset, value)

    def _add_atomically(self, pointer: ir.Value, value: Lanes) -> None:
        emit, dtype, raw = self.emit, value.dtype, self.emit.to_memory(value)
        if dtype in (F16, BF16):
            raw = emit.op("arith.bitcast", [encoding.element_type(dtype)], [raw]).result
        kind = _ATOMIC_FADD if dtype.is_float else _ATOMIC_OR if dtype is BOOL else _ATOMIC_ADD
        attrs = {
            "bin_op": ir.IntegerAttr.get(emit.type(I64), kind),
            "ordering": ir.IntegerAttr.get(emit.type(I64), _MONOTONIC),
            "syncscope": ir.StringAttr.get("device"),
        }
        emit.op("llvm.atomicrmw", [raw.type], [pointer, raw], attrs)

    def error_if(self, condition: Lanes, code: int) -> None:
        emit = self.emit
        with control.when(emit.any(condition)):
            operands = [emit.constant(code, I32).ir, self.flag]
            emit.op("llvm.store", [], operands, control.aligned(emit, 4))


def fetch(points: Sequence[Scope], roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> None:
    """Start the loads of all points before anything waits for one of them."""
    for scalar in walk(roots, [*points[0].values, *skip]):
        if scalar.kind in ("load", "bit"):
            for point in points:
                point.value(scalar)
