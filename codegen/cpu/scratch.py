"""A thread's own memory for the values that one sweep keeps for another."""

import contextlib
from collections.abc import Iterator

from torch_mlir import ir

from ...dialects import sizes
from ...dialects.dtypes import I64, U8
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.scope import NO_MEMORY, Scope
from ..nests import sweeps
from ..nests.nest import Nest, Scalar
from .memory import CpuMemory


class ScratchLayout:
    """Where each kept value starts, in bytes. Rows are padded, so no access needs a mask."""

    def __init__(self, nest: Nest, plan: list[sweeps.Sweep], width: int) -> None:
        extents = [axis.extent for axis in nest.having("row")]
        if nest.axes[-1].role == "row":
            extents[-1] = sizes.ceildiv(extents[-1], width) * width
        else:  # each lane has a row of its own
            extents.append(width)
        names = [sizes.symbol(axis.name) for axis in nest.having("row")]
        self.offset = sizes.dot(names, sizes.row_major(tuple(extents)))
        self.starts: dict[Scalar, Size] = {}
        self.size: Size = 0
        starts: dict[int, Size] = {}
        for scalar, slot in sweeps.share_storage(plan).items():
            if slot not in starts:
                starts[slot] = self.size
                row_bytes = sizes.product(extents) * scalar.dtype.computed_in.bytes
                self.size += sizes.ceildiv(row_bytes, 64) * 64
            self.starts[scalar] = starts[slot]
        if self.starts:  # a peeled sweep's last vector may start at the last element
            self.size += sizes.ceildiv(8 * width, 64) * 64

    def is_within(self, limit: int) -> bool:
        return isinstance(self.size, int) and self.size <= limit


class Scratch:
    def __init__(
        self, scope: Scope, memory: CpuMemory, plan: list[sweeps.Sweep], width: int
    ) -> None:
        self.scope, self.memory, self.width = scope, memory, width
        self.layout = ScratchLayout(scope.nest, plan, width)
        self.base: ir.Value

    @contextlib.contextmanager
    def allocated(self, is_on_stack: bool) -> Iterator[None]:
        emit, pointer, size = self.scope.emit, control.pointer_type(), self.layout.size
        if is_on_stack:
            assert isinstance(size, int)
            if size:
                self.base = self.memory.stack(size)
            yield
            return
        arguments = [emit.constant(64, I64).ir, self.scope.first(size + 64, I64).ir]
        self.base = control.call(emit, "aligned_alloc", arguments, pointer).result
        address = control.address_of(emit, self.base)
        self.memory.error_if(address.eq(0), NO_MEMORY)
        with control.when(address.ne(0)):
            yield
        control.call(emit, "free", [self.base])

    def _address(self, scope: Scope, scalar: Scalar) -> ir.Value:
        start = self.memory.address(self.base, U8, scope.first(self.layout.starts[scalar], I64))
        return self.memory.address(start, scalar.dtype.computed_in, scope.first(self.layout.offset))

    def keep(self, scope: Scope, scalar: Scalar) -> None:
        value = scope.emit.splat(scope.value(scalar), self.width)
        self.memory.write(self._address(scope, scalar), value.view(scalar.dtype.computed_in))

    def reload(self, scope: Scope, scalar: Scalar) -> Lanes:
        held = scalar.dtype.computed_in
        raw = self.memory.read(self._address(scope, scalar), held, scope.width)
        value = scope.emit.from_memory(raw, held, scope.width).view(scalar.dtype)
        is_uniform = scope.lane not in scalar.axes
        return scope.emit.extract(value, 0) if is_uniform else value
