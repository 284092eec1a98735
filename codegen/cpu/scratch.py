"""A thread's own memory for the values that one sweep keeps for another."""

import contextlib
from collections.abc import Iterator

from ...dialects import sizes
from ...dialects.dtypes import I64, U8
from ...dialects.sizes import Size
from ..emitter import control
from ..emitter.lanes import Lanes
from ..emitter.pointers import Cells, Pointer, on_stack, pointer_type
from ..emitter.scope import NO_MEMORY, Scope
from ..nests import sweeps
from ..nests.nest import Nest, Scalar


class Scratch:
    """Where each kept value starts, in bytes. Rows are padded, so no access needs a mask."""

    def __init__(self, nest: Nest, plan: list[sweeps.Sweep], width: int, tiles: int = 0) -> None:
        """The first `tiles` bytes are left to those of a staged nest."""
        self.base: Pointer  # once it is allocated
        extents = [axis.extent for axis in nest.having("row")]
        if nest.axes[-1].role == "row":
            extents[-1] = sizes.ceildiv(extents[-1], width) * width
        else:  # each lane has a row of its own
            extents.append(width)
        names = [sizes.symbol(axis.name) for axis in nest.having("row")]
        self.offset = sizes.dot(names, sizes.row_major(tuple(extents)))
        self.starts: dict[Scalar, Size] = {}
        self.size: Size = tiles
        for slot in sweeps.share_storage(plan):
            self.starts |= dict.fromkeys(slot, self.size)
            row_bytes = sizes.product(extents) * slot[0].dtype.computed_in.bytes
            self.size += sizes.ceildiv(row_bytes, 64) * 64
        if self.starts:  # a peeled sweep's last vector may start at the last element
            self.size += sizes.ceildiv(8 * width, 64) * 64

    def is_within(self, limit: int) -> bool:
        return isinstance(self.size, int) and self.size <= limit

    @contextlib.contextmanager
    def allocated(self, scope: Scope, is_on_stack: bool) -> Iterator[None]:
        emit = scope.emit
        if is_on_stack:
            assert isinstance(self.size, int)
            if self.size:
                self.base = on_stack(emit, U8, self.size)
            yield
            return
        arguments = [emit.constant(64, I64), scope.first(self.size + 64, I64)]
        self.base = Pointer(emit, control.call("aligned_alloc", arguments, pointer_type()).result)
        address = self.base.address()
        scope.error_if(address.eq(0), NO_MEMORY)
        with control.when(address.ne(0)):
            yield
        control.call("free", [self.base])

    def _cells(self, scope: Scope, scalar: Scalar) -> Cells:
        return Cells(self.base.at(scope.first(self.starts[scalar], I64)), scalar.dtype)

    def keep(self, scope: Scope, scalar: Scalar, width: int) -> None:
        value = scope.emit.splat(scope.value(scalar), width)
        self._cells(scope, scalar).write(scope.first(self.offset), value)

    def reload(self, scope: Scope, scalar: Scalar) -> Lanes:
        value = self._cells(scope, scalar).read(scope.first(self.offset), scope.width)
        return value if scope.lane in scalar.axes else scope.emit.extract(value, 0)
