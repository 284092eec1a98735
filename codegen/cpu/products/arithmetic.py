"""The instruction that multiplies and adds, and the words that it takes."""

from dataclasses import dataclass

from torch_mlir import ir

from ....dialects import dtypes, encoding
from ....dialects.dtypes import BF16, F32, I8, I32, DType
from ....dialects.machines import Cpu
from ...emitter import casts
from ...emitter.lanes import Lanes
from ...math.floats import fma

_SIGN_BITS = 0x80808080  # of four bytes


@dataclass(frozen=True)
class Arithmetic:
    """A *word* is as wide as a sum, and holds a `group` of neighbours along the inner axis.

    Without a dot-product instruction the group is one element, which is widened as it is packed.
    """

    element: DType
    total: DType
    group: int
    lanes: int
    is_fused: bool

    @staticmethod
    def of(element: DType, machine: Cpu) -> "Arithmetic":
        total = I32 if element is I8 else element.computed_in
        group = machine.dot_group(element)
        return Arithmetic(element, total, group, machine.vector_bits // total.bits, machine.has_fma)

    @property
    def word(self) -> DType:
        return self.total if self.group == 1 else I32

    @property
    def name(self) -> str:
        return self.total.name if self.group == 1 else f"{self.group}x{self.element}"

    @property
    def is_offset(self) -> bool:
        """VNNI wants one operand unsigned. So 128 is added to the left, and taken out later."""
        return self.group == 4

    def registers(self, rows: int, vectors: int) -> int:
        """For the sums of a tile, one step of the right operand, and temporaries."""
        rows += self.is_offset
        has_product = self.group == 1 and not (self.is_fused and self.total.is_float)
        return rows * vectors + vectors + 1 + (has_product or self.is_offset)

    def offset(self, left: Lanes) -> Lanes:
        return left ^ _SIGN_BITS if self.is_offset else left

    def multiply_add(self, total: Lanes, left: Lanes, right: Lanes) -> Lanes:
        emit = total.emit
        if self.group == 1:
            return (
                fma(left, right, total)
                if self.is_fused and total.dtype.is_float
                else total + left * right
            )
        name = "avx512bf16.dpbf16ps" if total.dtype is F32 else "avx512.vpdpbusd"
        element = encoding.element_type(BF16) if total.dtype is F32 else emit.type(I8)
        unpacked = ir.VectorType.get([self.lanes * self.group], element)
        factors = [emit.op("llvm.bitcast", [unpacked], [x.ir]).result for x in (left, right)]
        operands = [total, *(emit.wrap(x, self.element, self.lanes * self.group) for x in factors)]
        return emit.intrinsic(f"llvm.x86.{name}.{32 * self.lanes}", total.dtype, *operands)

    def words(self, elements: Lanes, mask: Lanes | None) -> Lanes:
        """Of a vector along the inner axis. Elements outside the mask count as zeros."""
        emit, raw = elements.emit, self._raw(elements)
        raw = raw if mask is None else emit.select(mask, raw, 0)
        return raw if self.group == 1 else emit.build("llvm.bitcast", I32, self.lanes, [raw.ir])

    def interleave(self, vectors: list[Lanes]) -> Lanes:
        """The words of one vector across the inner axis for each place in the group."""
        if self.group == 1:
            return self._raw(vectors[0])
        first, *others = (self._raw(x).convert("arith.extui", I32) for x in vectors)
        for place, other in enumerate(others, 1):
            first |= other << place * self.element.bits
        return first

    def _raw(self, elements: Lanes) -> Lanes:
        if self.group == 1:
            return casts.cast(elements, self.total)
        bits = dtypes.I16 if self.element is BF16 else I8
        return elements.emit.wrap(elements.emit.to_memory(elements), bits, elements.width)
