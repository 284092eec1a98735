"""Respells float literals, which MLIR's LLVM prints in forms that llvmlite's cannot read.

`f0x3A800000`, `-inf`, `+qnan`, `+nan(0x1)` and decimals that are not exact in their type all
become the hexadecimal form that every LLVM accepts.
"""

import functools
import re
import struct

# The bits of exponent and of mantissa.
_FORMATS = {"half": (5, 10), "bfloat": (8, 7), "float": (8, 23), "double": (11, 52)}
_LITERAL = r"f0x[0-9A-F]+|[+-](?:inf|qnan|s?nan\(0x[0-9A-Fa-f]+\))|-?\d+\.\d+(?:[eE][+-]?\d+)?"
_TOKEN = re.compile(
    rf'"[^"]*"|;.*|(?<![^ (\[<])(?:(?P<type>half|bfloat|float|double)\b|(?P<literal>{_LITERAL}))'
)


def respell(llvm_ir: str) -> str:
    """Rewrite every literal outside strings and comments. Its type is the last one named."""
    kind = "double"

    def replace(match: re.Match[str]) -> str:
        nonlocal kind
        kind = match["type"] or kind
        return _hexadecimal(match["literal"], kind) if match["literal"] else match[0]

    return _TOKEN.sub(replace, llvm_ir)


def _bits(literal: str, kind: str) -> int:
    exponent, mantissa = _FORMATS[kind]
    if literal.startswith("f0x"):
        return int(literal[3:], 16)
    if literal[1] in "iqsn":
        sign = 1 << exponent + mantissa if literal[0] == "-" else 0
        quiet = 1 << mantissa - 1 if literal[1] in "qn" else 0
        payload = int(literal[literal.index("(") + 1 : -1], 16) if "(" in literal else 0
        return sign | (1 << exponent) - 1 << mantissa | quiet | payload
    code = {"half": ">e", "double": ">d"}.get(kind, ">f")
    bits = int.from_bytes(struct.pack(code, float(literal)))
    if kind == "bfloat":  # the upper half of a float, rounded to even
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits


@functools.lru_cache(maxsize=1024)
def _hexadecimal(literal: str, kind: str) -> str:
    bits = _bits(literal, kind)
    if kind in ("half", "bfloat"):
        return f"0x{'H' if kind == 'half' else 'R'}{bits:04X}"
    if kind == "float":  # spelled as the double of the same value
        if bits >> 23 & 0xFF == 0xFF:
            bits = bits >> 31 << 63 | 0x7FF << 52 | (bits & 0x7FFFFF) << 29
        else:
            bits = int.from_bytes(struct.pack(">d", *struct.unpack(">f", bits.to_bytes(4))))
    return f"0x{bits:016X}"
