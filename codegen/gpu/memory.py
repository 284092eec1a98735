"""Loads and stores in global memory: aligned vectors where possible, else lane by lane."""

from collections.abc import Iterable, Sequence

from torch_mlir import ir

from ...dialects.dtypes import BOOL, U8, U32
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.casts import cast
from ..emitter.lanes import Lanes
from ..emitter.pointers import Pointer
from ..emitter.reductions import tree
from ..emitter.scope import BAD_INDEX, NO_PROBABILITY, Scope, is_multiple
from ..nests.nest import Buffer, Scalar, Store, walk
from . import accesses, warps
from .accesses import Assumptions

_PROBLEMS = {
    BAD_INDEX: "index out of range",
    NO_PROBABILITY: "a probability is not between 0 and 1",
}


class GpuMemory:
    """A scope's mask is a scalar here: a thread has a whole vector or none."""

    def __init__(
        self, pointers: dict[Buffer, Pointer], flag: Pointer, assume: Assumptions, culprits: str
    ) -> None:
        """`culprits` names the operators that can fail."""
        self.emit, self.pointers, self.flag, self.assumed = flag.emit, pointers, flag, assume
        self.culprits = culprits

    def stop(self, code: int) -> None:
        """An assertion, as in eager's kernels, so that the next synchronisation raises.

        Those have none for an integer division by zero.
        """
        if code in _PROBLEMS:
            message = ir.StringAttr.get(f"{_PROBLEMS[code]} in {self.culprits}")
            never = self.emit.constant(False, BOOL)
            with ir.Location.unknown():  # kernels are shared, and cached whatever their lines
                self.emit.op("cf.assert", [], [never.ir], msg=message)
            self.emit.op("llvm.intr.trap", [], [])  # so no register has to outlive the call

    def is_vector(self, scope: Scope, buffer: Buffer, offset: Size) -> bool:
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
            first = scope.first(offset)
            return self._read(buffer, first, 1, None if wanted is None else emit.any(wanted))
        if (wanted is None or wanted.width == 1) and self.is_vector(scope, buffer, offset):
            return self._read(buffer, scope.first(offset), scope.width, wanted)
        lanes = [
            self._read(buffer, at, 1, None if wanted is None else emit.extract(wanted, lane))
            for lane, at in enumerate(self._each_lane(scope, offset))
        ]
        return emit.pack(lanes)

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
        byte = tree(lambda a, b: a | b, [emit.extract(weights, i) for i in range(width)])
        byte <<= cast(first & 7, U32)
        group = 8 // width
        for bit in range(group.bit_length() - 1):
            byte |= warps.shuffle(byte, 1 << bit, group)
        with control.when(scope.active((first & 7).eq(0))):
            byte = cast(byte, U8)
            self.pointers[store.buffer].at(first >> 3).write(byte)

    def _read(self, buffer: Buffer, offset: Lanes, width: int, wanted: Lanes | None) -> Lanes:
        emit, pointer = self.emit, self.pointers[buffer].at(offset)
        if wanted is None:
            return pointer.read(width)
        type_ = emit.memory_type(buffer.dtype, width)
        (raw,) = emit.branch(  # ptxas turns this into a predicate
            wanted,
            [type_],
            lambda: [pointer.load(type_, width)],
            lambda: [emit.op("llvm.mlir.zero", [type_], []).result],
        )
        return emit.from_memory(raw, buffer.dtype, width)

    def put(self, scope: Scope, buffer: Buffer, offset: Size, value: Lanes) -> None:
        emit = self.emit
        if scope.width > 1 and self.is_vector(scope, buffer, offset):
            pieces = [(scope.first(offset), emit.splat(value, scope.width))]
        else:
            places = enumerate(self._each_lane(scope, offset))
            pieces = [(at, emit.extract(value, lane)) for lane, at in places]
        with control.when(scope.mask):
            for at, piece in pieces:
                raw, pointer = emit.to_memory(piece), self.pointers[buffer].at(at)
                pointer.store(raw, pointer.alignment(piece.width))

    def store(self, scope: Scope, store: Store) -> None:
        """A write at a bad index, which `checked` has turned into 0, goes nowhere."""
        value = scope.value(store.value)
        if store.combine == "bit":
            return self._put_bits(scope, store, value)
        for lookup in scope.nest.lookups_in(store.offset):
            scope = scope.only_if(scope.is_valid(lookup))
        if not (store.combine == "add" and scope.nest.having("split")):
            return scope.write(store, value)
        with control.when(scope.mask):
            pointer = self.pointers[store.buffer].at(scope.first(store.offset))
            pointer.add_atomically(value, syncscope=ir.StringAttr.get("device"))


def fetch(points: Sequence[Scope], roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> None:
    """Start the loads of all points before anything waits for one of them."""
    for scalar in walk(roots, [*points[0].values, *skip]):
        if scalar.kind in ("load", "bit"):
            for point in points:
                point.value(scalar)
