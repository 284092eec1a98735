"""Typed addresses, and the loads and stores through them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import llvm

from ...dialects import encoding
from ...dialects.dtypes import BF16, BOOL, F16, I32, I64, U8, DType
from ...dialects.machines.gpus import VECTOR_BYTES
from .lanes import Emitter, Lanes, Value

_DYNAMIC_INDEX = -(2**31)  # how llvm.getelementptr says that an index is an operand
_ADD, _OR, _FADD, _MONOTONIC = 1, 5, 11, 2  # the values of LLVM's AtomicBinOp and AtomicOrdering
_LOCALITIES = {1: 3, 2: 2}  # how `llvm.prefetch` names each level of the caches


def pointer_type(address_space: int = 0) -> ir.Type:
    return llvm.PointerType.get(address_space)


class Prefix(Lanes):
    """The mask of the first `count` lanes. That is all of them or else `rest`, if it is known."""

    __slots__ = ("count", "rest")

    def __init__(self, mask: Lanes, count: Lanes, rest: int | None) -> None:
        super().__init__(mask.emit, mask.ir, mask.dtype, mask.width)
        self.count, self.rest = count, rest

    @property
    def pieces(self) -> list[range]:
        """The lanes of the rest in powers of two: of 13, first 8, then 4, and then 1."""
        found, done = [], 0
        while done < (self.rest or 0):
            found.append(range(done, done + (1 << ((self.rest or 0) - done).bit_length() - 1)))
            done = found[-1].stop
        return found


@dataclass
class Pointer:
    """The address of elements of `dtype`. Only a CPU's accesses may have a mask, or be scattered.

    On a GPU, a vector must be aligned to its size, or to the widest access.
    """

    emit: Emitter
    ir: Value
    dtype: DType = U8
    is_scattered: bool = False  # each lane has an address of its own

    def view(self, dtype: DType) -> "Pointer":
        return Pointer(self.emit, self.ir, dtype)

    def at(self, offset: Lanes | int) -> "Pointer":
        """The element so many further on."""
        emit, type_ = self.emit, self.ir.type
        index = offset if isinstance(offset, Lanes) else emit.constant(offset, I64)
        op = emit.op(
            "llvm.getelementptr",
            [type_ if index.width == 1 else ir.VectorType.get([index.width], type_)],
            [self.ir, index.ir],
            elem_type=ir.TypeAttr.get(emit.memory_type(self.dtype)),
            rawConstantIndices=ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
        )
        return Pointer(emit, op.result, self.dtype, index.width > 1)

    def only_if(self, condition: Lanes, otherwise: "Pointer") -> "Pointer":
        op = self.emit.op("arith.select", [self.ir.type], [condition.ir, self.ir, otherwise.ir])
        return Pointer(self.emit, op.result, self.dtype)

    def address(self) -> Lanes:
        return self.emit.build("llvm.ptrtoint", I64, 1, [self.ir])

    def alignment(self, width: int) -> int:
        size = self.dtype.bytes
        return min(width * size, VECTOR_BYTES) if self.emit.target.is_gpu else size

    def load(self, type_: ir.Type, width: int = 1, **flags: ir.Attribute) -> Value:
        """The bits at this address as any type."""
        alignment = self.emit.attribute(self.alignment(width), I64)
        return self.emit.op("llvm.load", [type_], [self.ir], alignment=alignment, **flags).result

    def follow(self, dtype: DType) -> "Pointer":
        """The address that is stored at this one."""
        return Pointer(self.emit, self.load(self.ir.type), dtype)

    def store(self, raw: Value, alignment: int, **flags: ir.Attribute) -> None:
        attr = self.emit.attribute(alignment, I64)
        self.emit.op("llvm.store", [], [raw, self.ir], alignment=attr, **flags)

    def read(self, width: int = 1, mask: Lanes | None = None) -> Lanes:
        """Lanes outside `mask` are 0."""
        emit, dtype, type_ = self.emit, self.dtype, self.emit.memory_type(self.dtype, width)
        if mask is None and not self.is_scattered:
            return emit.from_memory(self.load(type_, width), dtype, width)
        zero = emit.to_memory(emit.constant(0, dtype, width))
        operands = [self.ir, self._mask(mask, width), zero]
        op = self._masked("gather" if self.is_scattered else "load", [type_], operands)
        return emit.from_memory(op.result, dtype, width)

    def write(self, value: Lanes, mask: Lanes | None = None) -> None:
        if isinstance(mask, Prefix) and not self.is_scattered and mask.width == value.width:
            return self._write_prefix(value, mask)
        raw = self.emit.to_memory(value)
        if mask is None and not self.is_scattered:
            return self.store(raw, self.alignment(value.width))
        operands = [raw, self.ir, self._mask(mask, value.width)]
        self._masked("scatter" if self.is_scattered else "store", [], operands)

    def _write_prefix(self, value: Lanes, mask: Prefix) -> None:
        """With plain stores."""

        def whole() -> list[Value]:
            self.write(value)
            return []

        def partial() -> list[Value]:
            if mask.rest is None:
                self.write(value, self.emit.wrap(mask.ir, BOOL, mask.width))
            for lanes in mask.pieces:
                self.at(lanes.start).write(self.emit.shuffle(value, value, lanes))
            return []

        self.emit.branch(mask.count >= mask.width, [], whole, partial)

    def read_back(self, width: int, mask: Prefix | None) -> Lanes:
        """Of elements that are being updated, in the pieces that `write` stores.

        A load across several stores would wait until they retire. It is volatile, or else LLVM
        would turn the update by a maximum into a masked store, which is slow on some CPUs.
        """
        emit = self.emit

        def whole() -> Lanes:
            raw = self.load(emit.memory_type(self.dtype, width), width, volatile_=ir.UnitAttr.get())
            return emit.from_memory(raw, self.dtype, width)

        if mask is None:
            return whole()

        def partial() -> list[Value]:
            found = emit.constant(0, self.dtype, width)
            for lanes in mask.pieces:
                piece = self.at(lanes.start).read(len(lanes))
                places = [width + k - lanes.start if k in lanes else k for k in range(width)]
                found = emit.shuffle(found, emit.splat(piece, max(len(lanes), 2)), places)
            return [found.ir]

        sides = lambda: [whole().ir], partial
        (found,) = emit.branch(mask.count >= width, [emit.type(self.dtype, width)], *sides)
        return emit.wrap(found, self.dtype, width)

    def prefetch(self, level: int) -> None:
        """Ask a CPU's cache of that level for this line, which need not exist."""
        hints = {"rw": 0, "hint": _LOCALITIES[level], "cache": 1}
        attrs = {key: self.emit.attribute(n, I32) for key, n in hints.items()}
        self.emit.op("llvm.intr.prefetch", [], [self.ir], **attrs)

    def _mask(self, mask: Lanes | None, width: int) -> Value:
        return self.emit.splat(self.emit.constant(True, BOOL) if mask is None else mask, width).ir

    def _masked(self, name: str, types: list[ir.Type], operands: list[Value]) -> ir.Operation:
        alignment = self.emit.attribute(self.dtype.bytes, I32)
        return self.emit.op(f"llvm.intr.masked.{name}", types, operands, alignment=alignment)

    def add_atomically(self, value: Lanes, **attrs: ir.Attribute) -> Value:
        """Returns the bits that were there before."""
        emit, dtype, raw = self.emit, value.dtype, self.emit.to_memory(value)
        if dtype in (F16, BF16):
            raw = emit.op("arith.bitcast", [encoding.element_type(dtype)], [raw]).result
        kind = _FADD if dtype.is_float else _OR if dtype is BOOL else _ADD
        attrs |= {"bin_op": emit.attribute(kind, I64), "ordering": emit.attribute(_MONOTONIC, I64)}
        return emit.op("llvm.atomicrmw", [raw.type], [self.ir, raw], **attrs).result


def on_stack(emit: Emitter, dtype: DType, count: int) -> Pointer:
    """Room for `count` elements in the function's frame, from the start of a cache line on."""
    size = emit.constant(count * dtype.bytes, I64)
    attrs = {"elem_type": ir.TypeAttr.get(emit.type(U8)), "alignment": emit.attribute(64, I64)}
    return Pointer(emit, emit.op("llvm.alloca", [pointer_type()], [size.ir], **attrs).result, dtype)


class Cells(NamedTuple):
    """An array that holds values as registers do: 16-bit floats as f32."""

    base: Pointer
    dtype: DType

    def read(self, offset: Lanes, width: int = 1) -> Lanes:
        return self.base.view(self.dtype.computed_in).at(offset).read(width).view(self.dtype)

    def write(self, offset: Lanes, value: Lanes) -> None:
        held = self.dtype.computed_in
        self.base.view(held).at(offset).write(value.view(held))
