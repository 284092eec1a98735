"""A block of threads: where each one is, its shared memory, and how they merge their results."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from ...dialects import sizes
from ...dialects.dtypes import I32, U8, DType
from ...dialects.machines.gpus import VECTOR_BYTES, WARP
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.casts import cast
from ..emitter.lanes import Lanes
from ..emitter.reductions import REDUCERS, State, tree
from ..emitter.scope import Scope, below
from . import warps
from .schedule import Mapping

_SHARED = "shared_memory"
SHARED_SPACE = 3
_WARP_BITS = WARP.bit_length() - 1


@dataclass(frozen=True)
class Cells:
    """An array in shared memory. It holds values as registers do: 16-bit floats as f32."""

    base: ir.Value
    dtype: DType

    def _access(self, offset: Lanes, width: int) -> tuple[ir.Value, dict[str, ir.Attribute]]:
        emit, held = offset.emit, self.dtype.computed_in
        pointer = control.element_pointer(self.base, emit.memory_type(held), offset)
        return pointer, control.aligned(emit, min(width * held.bytes, VECTOR_BYTES))

    def read(self, offset: Lanes, width: int = 1) -> Lanes:
        emit, held = offset.emit, self.dtype.computed_in
        pointer, alignment = self._access(offset, width)
        raw = emit.op("llvm.load", [emit.memory_type(held, width)], [pointer], alignment).result
        return emit.from_memory(raw, held, width).view(self.dtype)

    def write(self, offset: Lanes, value: Lanes) -> None:
        pointer, alignment = self._access(offset, value.width)
        raw = offset.emit.to_memory(value.view(self.dtype.computed_in))
        offset.emit.op("llvm.store", [], [raw, pointer], alignment)


class Block:
    """`number` counts from the first block of the nest."""

    def __init__(self, scope: Scope, mapping: Mapping, first: Lanes) -> None:
        self.scope, self.emit, self.mapping = scope, scope.emit, mapping
        self.thread = warps.coordinate(self.emit, "gpu.thread_id")
        self._number = warps.coordinate(self.emit, "gpu.block_id") - first
        index = scope.nest.index
        self.number = cast(self._number, index)
        self.x = cast(self.thread if mapping.y == 1 else self.thread & mapping.x - 1, index)
        self.y = cast(self.thread >> mapping.x.bit_length() - 1, index)
        if mapping.y == 1:
            self.y = self.emit.constant(0, index)
        self.shared_bytes: Size = 0
        self._taken: Size = 0

    @staticmethod
    def declare() -> None:
        """The array of no fixed size by which PTX reaches a launch's shared memory."""
        i32, i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        attrs = {
            "sym_name": ir.StringAttr.get(_SHARED),
            "global_type": ir.TypeAttr.get(ir.Type.parse("!llvm.array<0 x i8>")),
            "linkage": ir.Attribute.parse("#llvm.linkage<external>"),
            "addr_space": ir.IntegerAttr.get(i32, SHARED_SPACE),
            "alignment": ir.IntegerAttr.get(i64, VECTOR_BYTES),
        }
        ir.Operation.create("llvm.mlir.global", attributes=attrs, regions=1)

    def is_among(self, blocks: Size) -> Lanes:
        return below(self._number, self.scope.first(blocks, I32))

    def barrier(self) -> None:
        self.emit.op("gpu.barrier", [], [])

    def allocate(self, dtype: DType, count: Size) -> Cells:
        emit, start = self.emit, self._taken
        self._taken += sizes.ceildiv(count * dtype.computed_in.bytes, VECTOR_BYTES) * VECTOR_BYTES
        self.shared_bytes = sizes.maximum(self.shared_bytes, self._taken)
        attrs = {"global_name": ir.FlatSymbolRefAttr.get(_SHARED)}
        base = emit.op("llvm.mlir.addressof", [control.pointer_type(SHARED_SPACE)], [], attrs)
        offset = self.scope.first(start, I32)
        return Cells(control.element_pointer(base.result, emit.type(U8), offset), dtype)

    def reclaim(self) -> None:
        """Wait until all threads are done with shared memory, which can then be given out anew."""
        if self._taken != 0:
            self.barrier()
            self._taken = 0

    def merge(
        self, states: Sequence[tuple[str, State]], along_x: bool, turn: Lanes | None = None
    ) -> list[State]:
        """Merge each state, of the given kind, among the threads of a row or column of the block.

        All of them get the same bits. In a loop, `turn` alternates between 0 and 1, so that one
        trip does not overwrite what a slow warp has yet to read of the trip before.
        """
        x_bits, all_bits = self.mapping.x.bit_length() - 1, self.mapping.threads.bit_length() - 1
        bits = range(x_bits) if along_x else range(x_bits, all_bits)
        near = [bit for bit in bits if bit < _WARP_BITS]
        far = [bit for bit in bits if bit >= _WARP_BITS]
        merged = [self._butterfly(kind, state, near) for kind, state in states]
        if not far or not states:
            return merged

        # A cell's number is that of its thread without the bits that are merged already.
        low, gone = bits[0], len(near)
        cell = self.thread >> low + gone << low | self.thread & (1 << low) - 1
        count = self.mapping.threads >> gone
        if turn is not None:
            cell, count = cell + cast(turn, I32) * count, 2 * count
        arrays = [[self.allocate(x.dtype, count * x.width) for x in state] for state in merged]
        peer = self.thread >> low & (1 << gone) - 1
        with control.when(peer.eq(0) if near else None):
            for cells, state in zip(arrays, merged, strict=True):
                for array, value in zip(cells, state, strict=True):
                    array.write(cell * value.width, value)
        self.barrier()

        # Threads that can shuffle share the reading between them.
        spread = min(gone, len(far))
        start = cell & ~((1 << len(far)) - 1 << low) | (peer & (1 << spread) - 1) << low
        places = [start + (k << spread + low) for k in range(1 << len(far) - spread)]
        results = []
        for (kind, _), cells, state in zip(states, arrays, merged, strict=True):
            found = [
                [a.read(at * x.width, x.width) for a, x in zip(cells, state, strict=True)]
                for at in places
            ]
            results.append(self._butterfly(kind, tree(REDUCERS[kind].merge, found), near[:spread]))
        return results

    def _butterfly(self, kind: str, state: State, bits: Sequence[int]) -> State:
        reducer = REDUCERS[kind]
        for bit in bits:
            other = [warps.shuffle(x, 1 << bit) for x in state]
            if not reducer.is_symmetric:
                is_upper = (self.thread & 1 << bit).ne(0)
                pairs = list(zip(state, other, strict=True))
                state = [self.emit.select(is_upper, theirs, own) for own, theirs in pairs]
                other = [self.emit.select(is_upper, own, theirs) for own, theirs in pairs]
            state = reducer.merge(state, other)
        return state
