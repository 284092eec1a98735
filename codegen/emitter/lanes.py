"""Typed scalars and vectors with operators, and the emitter that builds them.

In registers a bool is an i1, integers are signless, and a 16-bit float is an f32 that is
already rounded. No operation carries a fast-math flag, so LLVM neither contracts nor
reassociates, and a lane's result does not depend on the width that it is computed at.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir

from ...dialects import machines
from ...dialects.dtypes import BF16, BOOL, F16, F32, F64, I16, I64, U8, DType
from ...dialects.schema import Number
from ...dialects.target import Target
from . import float16

# The values of arith's predicates on floats, signed and unsigned integers. Only `ne` holds of NaN.
_PREDICATES = {
    "eq": (1, 0, 0),
    "ne": (13, 1, 1),
    "lt": (4, 2, 6),
    "le": (5, 3, 7),
    "gt": (2, 4, 8),
    "ge": (3, 5, 9),
}


def _operator(method: str, name: str) -> Callable[[Lanes, Operand], Lanes]:
    """An operator of `Lanes`, which that method of the `Emitter` builds."""
    return lambda a, b: getattr(a.emit, method)(name, a, b)


class Lanes:
    """An SSA value: a scalar if `width` is 1, else a vector.

    `known` is the value of every lane, if this is a constant. `stored` is the same value as
    memory holds it, if that exists already.
    """

    __slots__ = ("dtype", "emit", "ir", "known", "stored", "width")

    def __init__(self, emit: Emitter, value: Value, dtype: DType, width: int) -> None:
        self.emit, self.ir, self.dtype, self.width = emit, value, dtype, width
        self.known: Number | None = None
        self.stored: Value | None = None

    def __repr__(self) -> str:
        return f"Lanes({self.width} x {self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError("lanes have no truth value while a kernel is being built; use select")

    __add__ = __radd__ = _operator("arithmetic", "add")
    __mul__ = __rmul__ = _operator("arithmetic", "mul")
    __sub__ = _operator("arithmetic", "sub")
    __truediv__ = _operator("arithmetic", "div")
    __and__ = __rand__ = _operator("lanewise", "arith.andi")
    __or__ = __ror__ = _operator("lanewise", "arith.ori")
    __xor__ = __rxor__ = _operator("lanewise", "arith.xori")
    __lshift__ = _operator("lanewise", "arith.shli")
    __lt__ = _operator("compare", "lt")
    __le__ = _operator("compare", "le")
    __gt__ = _operator("compare", "gt")
    __ge__ = _operator("compare", "ge")
    eq = _operator("compare", "eq")
    ne = _operator("compare", "ne")

    def __rsub__(self, other: Number) -> Lanes:
        return self.emit.arithmetic("sub", other, self)

    def __rtruediv__(self, other: Number) -> Lanes:
        return self.emit.arithmetic("div", other, self)

    def __rshift__(self, count: Operand) -> Lanes:
        """As with `<<`, `count` must be less than the type's bits. A sign is kept."""
        name = "arith.shrsi" if self.dtype.kind == "signed" else "arith.shrui"
        return self.emit.lanewise(name, self, count)

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __neg__(self) -> Lanes:
        return self.emit.lanewise("arith.negf", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Lanes:
        if self.dtype.is_float:
            return self.emit.lanewise("llvm.intr.fabs", self)
        return self.emit.imax(self, -self) if self.dtype.kind == "signed" else self

    def convert(self, name: str, dtype: DType) -> Lanes:
        """Apply the conversion op `name`, such as `arith.extui`."""
        return self.emit.build(name, dtype, self.width, [self.ir])

    def view(self, dtype: DType) -> Lanes:
        """The same register read as another type that is held in as many bits."""
        if dtype.is_float == self.dtype.is_float:
            return Lanes(self.emit, self.ir, dtype, self.width)
        return self.convert("arith.bitcast", dtype)


Value: TypeAlias = ir.Value  # in `Lanes`, the name `ir` is taken
Operand = Lanes | Number


def representable(value: Number, dtype: DType) -> Number:
    """`value` as `dtype` holds it: integers wrap, floats round and overflow to infinity."""
    if dtype is BOOL:
        return bool(value)
    if dtype.is_integer:
        lowest = int(dtype.lowest)
        whole = int(value) if isinstance(value, int) or math.isfinite(value) else lowest
        return (whole - lowest) % (1 << dtype.bits) + lowest
    try:
        if dtype is F64 or not math.isfinite(value):
            return float(value)
        single = struct.pack("<f", value)  # torch also reaches 16 bits by way of 32
        if dtype is BF16:
            bits = int.from_bytes(single, "little")
            single = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).to_bytes(4, "little")
        (rounded,) = struct.unpack("<f", single)
        if dtype is F16:
            (rounded,) = struct.unpack("<e", struct.pack("<e", rounded))
        return float(rounded)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


class Emitter:
    """Builds operations at the ambient insertion point and location, for one function."""

    def __init__(self, target: Target, entry: ir.Block) -> None:
        self.target, self.entry = target, entry
        self._types: dict[tuple[DType, int], ir.Type] = {}
        self._constants: dict[tuple[str, DType, int], Lanes] = {}
        self._predicates: dict[int, ir.Attribute] = {}
        machine = target.machine
        features = machine.features if isinstance(machine, machines.Cpu) else ()
        self.has_avx512 = target.vector_bits == 512 and "avx512f" in features
        self.has_f16 = "sse2" not in features or "f16c" in features
        self.capability = target.capability

    def op(
        self, name: str, types: Sequence[ir.Type], operands: Sequence[Value], **attrs: Any
    ) -> ir.Operation:
        """`types` are those of its results. `regions=n` gives it so many, and is no attribute."""
        regions = attrs.pop("regions", 0)
        return ir.Operation.create(name, types, operands, attrs, None, regions).operation

    def build(
        self, name: str, dtype: DType, width: int, operands: Sequence[Value], **attrs: ir.Attribute
    ) -> Lanes:
        """The one result of a new operation."""
        op = ir.Operation.create(name, [self.type(dtype, width)], operands, attrs)
        return Lanes(self, op.result, dtype, width)

    def type(self, dtype: DType, width: int = 1) -> ir.Type:
        """The type of a register."""
        found = self._types.get((dtype, width))
        if found is None:
            if width > 1:
                found = ir.VectorType.get([width], self.type(dtype))
            elif dtype.is_float:
                found = ir.F64Type.get() if dtype is F64 else ir.F32Type.get()
            else:
                found = ir.IntegerType.get_signless(dtype.bits)
            self._types[dtype, width] = found
        return found

    def memory_type(self, dtype: DType, width: int = 1) -> ir.Type:
        """The type that is loaded and stored."""
        return self.type(U8 if dtype is BOOL else I16 if dtype in (F16, BF16) else dtype, width)

    def wrap(self, value: Value, dtype: DType, width: int = 1) -> Lanes:
        return Lanes(self, value, dtype, width)

    def constant(self, value: Number, dtype: DType, width: int = 1) -> Lanes:
        key = repr(value), dtype, width  # the text tells the zeros apart, and NaN equals NaN
        found = self._constants.get(key)
        if found is None:
            value = representable(value, dtype)
            attr = self.attribute(value, dtype)
            if width > 1:
                attr = ir.DenseElementsAttr.get_splat(self.type(dtype, width), attr)
            found = self._constants[key] = self._materialize(attr, dtype, width)
            found.known = value
        return found

    def constants(self, values: Sequence[Number], dtype: DType) -> Lanes:
        """A constant with one lane for each of `values`."""
        if len(values) == 1:
            return self.constant(values[0], dtype)
        key = repr(list(values)), dtype, len(values)
        if key not in self._constants:
            elements = [self.attribute(representable(value, dtype), dtype) for value in values]
            attr = ir.DenseElementsAttr.get(elements, self.type(dtype, len(values)))
            self._constants[key] = self._materialize(attr, dtype, len(values))
        return self._constants[key]

    def attribute(self, value: Number, dtype: DType) -> ir.Attribute:
        if dtype.is_float:
            return ir.FloatAttr.get(self.type(dtype), value)
        if dtype is BOOL:
            return ir.BoolAttr.get(bool(value))
        half = 1 << dtype.bits - 1
        return ir.IntegerAttr.get(self.type(dtype), (int(value) + half) % (2 * half) - half)

    def _materialize(self, attr: ir.Attribute, dtype: DType, width: int) -> Lanes:
        with ir.InsertionPoint.at_block_begin(self.entry):
            return self.build("arith.constant", dtype, width, [], value=attr)

    def iota(self, dtype: DType, width: int) -> Lanes:
        return self.constants(range(width), dtype)

    def splat(self, x: Lanes, width: int) -> Lanes:
        if x.width == width:
            return x
        if x.known is not None:
            return self.constant(x.known, x.dtype, width)
        if x.width != 1:
            raise TypeError(f"cannot splat {x} to {width} lanes")
        return self.build("vector.broadcast", x.dtype, width, [x.ir])

    def unify(self, *operands: Operand, width: int = 1) -> list[Lanes]:
        """Give numbers the type of the first `Lanes`, and everything the greatest width."""
        dtype = None
        for x in operands:
            if isinstance(x, Lanes):
                dtype = dtype or x.dtype
                width = max(width, x.width)
        if dtype is None:
            raise TypeError(f"none of {operands} has a type")
        return [
            self.splat(x, width) if isinstance(x, Lanes) else self.constant(x, dtype, width)
            for x in operands
        ]

    def lanewise(self, name: str, *operands: Operand) -> Lanes:
        """Apply an op whose operands and result share a type. Nothing is rounded to 16 bits."""
        lanes = self.unify(*operands)
        dtype, width = lanes[0].dtype, lanes[0].width
        if self.capability and name.startswith("llvm.intr."):  # convert-gpu-to-nvvm refuses these
            return self.intrinsic(name.replace(".intr", ""), dtype, *lanes)
        return self.build(name, dtype, width, [x.ir for x in lanes])

    def arithmetic(self, name: str, a: Operand, b: Operand) -> Lanes:
        a, b = self.unify(a, b)
        if not a.dtype.is_float:
            return self.lanewise(f"arith.{name}i", a, b)
        result = self.lanewise(f"arith.{name}f", a, b)
        return float16.narrow(result.view(F32), a.dtype) if a.dtype.bits == 16 else result

    def compare(self, name: str, a: Operand, b: Operand) -> Lanes:
        a, b = self.unify(a, b)
        kind = a.dtype.kind
        code = _PREDICATES[name][0 if kind == "float" else 1 if kind == "signed" else 2]
        if code not in self._predicates:
            self._predicates[code] = self.attribute(code, I64)
        op_name = "arith.cmpf" if kind == "float" else "arith.cmpi"
        return self.build(op_name, BOOL, a.width, [a.ir, b.ir], predicate=self._predicates[code])

    def select(self, cond: Lanes, a: Operand, b: Operand) -> Lanes:
        a, b = self.unify(a, b, width=cond.width)
        if cond.known is not None:
            return a if cond.known else b
        return self.build("arith.select", a.dtype, a.width, [cond.ir, a.ir, b.ir])

    def shuffle(self, a: Lanes, b: Lanes, mask: Sequence[int]) -> Lanes:
        """Lane i of the result is lane `mask[i]` of `a` followed by `b`."""
        if len(mask) == 1 or a.width == 1 or b.width == 1:
            sources = [(a, i) if i < a.width else (b, i - a.width) for i in mask]
            return self.pack([self.extract(*source) for source in sources])
        attr = ir.DenseI64ArrayAttr.get(list(mask))
        return self.build("vector.shuffle", a.dtype, len(mask), [a.ir, b.ir], mask=attr)

    def extract(self, x: Lanes, lane: int) -> Lanes:
        if x.width == 1:
            return x
        if x.known is not None:
            return self.constant(x.known, x.dtype)
        position = ir.DenseI64ArrayAttr.get([lane])
        return self.build("vector.extract", x.dtype, 1, [x.ir], static_position=position)

    def pack(self, scalars: Sequence[Lanes]) -> Lanes:
        if len(scalars) == 1:
            return scalars[0]
        values = [x.ir for x in scalars]
        return self.build("vector.from_elements", scalars[0].dtype, len(values), values)

    def any(self, cond: Lanes) -> Lanes:
        """Whether any lane is true, as a scalar."""
        if cond.width == 1:
            return cond
        return self.build("llvm.intr.vector.reduce.or", BOOL, 1, [cond.ir])

    def patch(
        self, cond: Lanes, usual: Sequence[Lanes], rare: Callable[[], Sequence[Lanes]]
    ) -> list[Lanes]:
        """Select `rare()` where `cond` holds, and branch round it when that is nowhere."""
        results = self.branch(
            self.any(cond),
            [self.type(x.dtype, x.width) for x in usual],
            lambda: [self.select(cond, a, b).ir for a, b in zip(rare(), usual, strict=True)],
            lambda: [x.ir for x in usual],
        )
        return [self.wrap(r, x.dtype, x.width) for r, x in zip(results, usual, strict=True)]

    def branch(
        self, cond: Lanes, types: Sequence[ir.Type], *sides: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """What the first side builds and returns if a scalar holds, and otherwise the second."""
        op = self.op("scf.if", types, [cond.ir], regions=2)
        for region, side in zip(op.regions, sides, strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                self.op("scf.yield", [], side())
        return list(op.results)

    def intrinsic(self, name: str, dtype: DType, *operands: Lanes) -> Lanes:
        """Call an LLVM intrinsic whose result is as wide as its first operand."""
        attrs = {
            "intrin": ir.StringAttr.get(name),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
        }
        values = [x.ir for x in operands]
        return self.build("llvm.call_intrinsic", dtype, operands[0].width, values, **attrs)

    def from_memory(self, value: Value, dtype: DType, width: int = 1) -> Lanes:
        if dtype is BOOL:
            return self.wrap(value, U8, width).ne(0)
        if dtype in (F16, BF16):
            return float16.widen(self.wrap(value, I16, width), dtype)
        return self.wrap(value, dtype, width)

    def to_memory(self, x: Lanes) -> Value:
        if x.stored is not None:
            return x.stored
        if x.dtype is BOOL:
            return x.convert("arith.extui", U8).ir
        return float16.encode(x).ir if x.dtype in (F16, BF16) else x.ir

    # Index arithmetic. Nothing is guarded: a divisor must be positive.

    def udiv(self, a: Operand, b: Operand) -> Lanes:
        return self.lanewise("arith.divui", a, b)

    def urem(self, a: Operand, b: Operand) -> Lanes:
        return self.lanewise("arith.remui", a, b)

    def ceildiv(self, a: Lanes, b: Operand) -> Lanes:
        return self.udiv(a + (b - 1), b)

    def floordiv(self, a: Lanes, b: Operand) -> Lanes:
        """Of signed integers."""
        sign = a >> a.dtype.bits - 1  # a // b == ~(~a // b), and ~a >= 0 if a < 0
        return self.udiv(a ^ sign, b) ^ sign

    def floormod(self, a: Lanes, b: Operand) -> Lanes:
        return a - self.floordiv(a, b) * b

    def imin(self, a: Operand, b: Operand) -> Lanes:
        a, b = self.unify(a, b)
        return self.lanewise("arith.minsi" if a.dtype.kind == "signed" else "arith.minui", a, b)

    def imax(self, a: Operand, b: Operand) -> Lanes:
        a, b = self.unify(a, b)
        return self.lanewise("arith.maxsi" if a.dtype.kind == "signed" else "arith.maxui", a, b)
