"""Element types."""

import sys
from dataclasses import dataclass
from typing import Literal

Kind = Literal["float", "signed", "unsigned", "bool", "foreign", "object"]


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Kernels handle every kind but `foreign`, which only calls touch.

    `object` marks a value that is no tensor: a Python int or something opaque.
    """

    name: str  # as MLIR spells it
    torch: str  # as torch spells it
    kind: Kind
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_generated(self) -> bool:
        return self.kind not in ("foreign", "object")

    @property
    def computed_in(self) -> "DType":
        """The type that arithmetic on this one runs in."""
        return F32 if self in (F16, BF16) else self

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return float("-inf")
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return float("inf")
        return (1 << self.bits) - 1 + self.lowest

    @property
    def largest(self) -> int | float:
        """The highest value that is finite."""
        return _LARGEST_FLOATS.get(self.name, self.highest)


_LARGEST_FLOATS = {
    "f16": 65504.0,
    "bf16": 255 * 2.0**120,
    "f32": (2**24 - 1) * 2.0**104,
    "f64": sys.float_info.max,
}


BOOL = DType("i1", "bool", "bool", 1)
U8 = DType("ui8", "uint8", "unsigned", 8)
U16 = DType("ui16", "uint16", "unsigned", 16)
U32 = DType("ui32", "uint32", "unsigned", 32)
U64 = DType("ui64", "uint64", "unsigned", 64)
I8 = DType("i8", "int8", "signed", 8)
I16 = DType("i16", "int16", "signed", 16)
I32 = DType("i32", "int32", "signed", 32)
I64 = DType("i64", "int64", "signed", 64)
F16 = DType("f16", "float16", "float", 16)
BF16 = DType("bf16", "bfloat16", "float", 16)
F32 = DType("f32", "float32", "float", 32)
F64 = DType("f64", "float64", "float", 64)
OBJECT = DType("object", "object", "object", 0)

ALL = (
    *(BOOL, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64),
    DType("complex<f16>", "complex32", "foreign", 32),
    DType("complex<f32>", "complex64", "foreign", 64),
    DType("complex<f64>", "complex128", "foreign", 128),
    DType("f8E4M3FN", "float8_e4m3fn", "foreign", 8),
    DType("f8E4M3FNUZ", "float8_e4m3fnuz", "foreign", 8),
    DType("f8E5M2", "float8_e5m2", "foreign", 8),
    DType("f8E5M2FNUZ", "float8_e5m2fnuz", "foreign", 8),
    DType("f8E8M0FNU", "float8_e8m0fnu", "foreign", 8),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_TORCH_NAME = {dtype.torch: dtype for dtype in ALL}
