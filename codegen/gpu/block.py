"""A block of threads: where each one is, its shared memory, and how they merge their results."""

from collections.abc import Sequence

from torch_mlir import ir

from ...dialects import sizes
from ...dialects.dtypes import BOOL, I32, DType
from ...dialects.machines.gpus import VECTOR_BYTES, WARP
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.casts import cast
from ..emitter.lanes import Lanes
from ..emitter.pointers import Cells, Pointer, pointer_type
from ..emitter.reductions import REDUCERS, State, tree
from ..emitter.scope import Scope, below, exact, unflatten
from ..nests.nest import Axis
from . import accesses, warps
from .schedule import Mapping

_SHARED = "shared_memory"
SHARED_SPACE = 3
_WARP_BITS = WARP.bit_length() - 1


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

    def locate(self, scope: Scope, axes: list[Axis], position: Lanes) -> Scope:
        """The scope at a row-major `position` among the vectors of `axes`."""
        last, width = scope.nest.axes[-1], self.mapping.width
        counts = [sizes.maximum(n, 1) for n in accesses.counts(scope.nest, axes, width)]
        index = dict(zip(axes, unflatten(scope, position, counts), strict=True))
        inner = scope.at(**{axis.name: i for axis, i in index.items()})
        if last in index:
            inner = inner.lanes(last.name, exact("mul", index[last], width), width, scope.mask)
        return inner

    def points(self, scope: Scope, axes: list[Axis], start: Lanes, step: Size) -> list[Scope]:
        """The positions that a thread has at once. The other threads have those between."""
        mapping = self.mapping
        total = sizes.product(accesses.counts(scope.nest, axes, mapping.width))
        is_even = total != 0 and sizes.exact_div(total, step * mapping.unroll) is not None
        found = []
        for k in range(mapping.unroll):
            position = exact("add", start, scope.first(k * step))
            point = self.locate(scope, axes, position)
            is_early = mapping.is_resident and sizes.is_nonnegative(total - (k + 1) * step)
            if mapping.skew or not (is_even or is_early):
                point = point.only_if(below(position, scope.first(total)))
            found.append(point)
        return found

    def skewed(self, scope: Scope, start: Lanes) -> Lanes:
        """`start`, moved back by as many vectors as the row begins past a sector's first."""
        if (skew := self.mapping.skew) is None:
            return start
        vectors = scope.first(skew.start) >> self.mapping.width.bit_length() - 1
        return exact("sub", start, vectors & skew.period - 1)

    def barrier(self) -> None:
        self.emit.op("gpu.barrier", [], [])

    def any(self, condition: Lanes) -> Lanes:
        """Whether it holds for any thread of the block. This is a barrier too."""
        texts = {"asm_string": "bar.red.or.pred $0, 0, $1;", "constraints": "=b,b,~{memory}"}
        attrs = {key: ir.StringAttr.get(text) for key, text in texts.items()}
        effects = {"has_side_effects": ir.UnitAttr.get()}
        return self.emit.build("llvm.inline_asm", BOOL, 1, [condition.ir], **attrs, **effects)

    def start_over(self) -> None:
        """What follows is for other blocks than what came before, and has all shared memory."""
        self._taken = 0

    def allocate(self, dtype: DType, count: Size) -> Cells:
        emit, start = self.emit, self._taken
        self._taken += sizes.ceildiv(count * dtype.computed_in.bytes, VECTOR_BYTES) * VECTOR_BYTES
        self.shared_bytes = sizes.maximum(self.shared_bytes, self._taken)
        name = ir.FlatSymbolRefAttr.get(_SHARED)
        op = emit.op("llvm.mlir.addressof", [pointer_type(SHARED_SPACE)], [], global_name=name)
        return Cells(Pointer(emit, op.result).at(self.scope.first(start, I32)), dtype)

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
