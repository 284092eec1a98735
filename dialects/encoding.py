"""Types and attributes, between MLIR and plain Python data.

A tensor's symbolic sizes, and its strides unless it is row-major, are its type's encoding:

    tensor<?x8xf32, {sizes = ["s0", 8], strides = [1, "s0"]}>

So is its `device`, if that is not the one that the function runs on.
"""

from collections.abc import Callable
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext

from . import dtypes, sizes
from .graph import Tagged, Value
from .schema import to_shape
from .sizes import Expr, Shape


class Melt(ext.Dialect, name="melt"):
    """The dialect. `melt.py` gives it its operations."""


class ObjectType(Melt.Type, name="object"):
    """A Python value that is no tensor. An integer may state its size expression."""

    expr: ir.StringAttr


_TAGS = frozenset(
    ["operand", "size", "dtype", "layout", "memory_format", "device", "complex", "function"]
)
_FLOATS: dict[str, Callable[[], ir.Type]] = {
    "f16": ir.F16Type.get,
    "bf16": ir.BF16Type.get,
    "f32": ir.F32Type.get,
    "f64": ir.F64Type.get,
    "f8E4M3FN": ir.Float8E4M3FNType.get,
    "f8E4M3FNUZ": ir.Float8E4M3FNUZType.get,
    "f8E5M2": ir.Float8E5M2Type.get,
    "f8E5M2FNUZ": ir.Float8E5M2FNUZType.get,
    "f8E8M0FNU": ir.Float8E8M0FNUType.get,
}


def element_type(dtype: dtypes.DType) -> ir.Type:
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]()
    if dtype.kind == "foreign":
        return ir.ComplexType.get(_FLOATS[f"f{dtype.bits // 2}"]())
    if dtype.kind == "unsigned":
        return ir.IntegerType.get_unsigned(dtype.bits)
    return ir.IntegerType.get_signless(dtype.bits)


def to_type(value: Value) -> ir.Type:
    if not value.is_tensor:
        return ObjectType.get(ir.StringAttr.get("" if value.expr is None else str(value.expr)))
    facts: dict[str, Any] = {"device": value.device} if value.device else {}
    if any(isinstance(size, Expr) for size in value.shape):
        facts["sizes"] = value.shape
    if value.strides != sizes.row_major(value.shape):
        facts["strides"] = value.strides
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [size if isinstance(size, int) else dynamic for size in value.shape]
    encoding = to_attribute(facts) if facts else None
    return ir.RankedTensorType.get(shape, element_type(value.dtype), encoding)


def from_type(type_: ir.Type) -> Value:
    """Raises ValueError for a type that `melt` does not use."""
    if isinstance(type_, ObjectType):
        text = from_attribute(ir.StringAttr(type_.expr))
        return Value((), dtypes.OBJECT, expr=sizes.parse(text) if text else None)
    if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in dtypes.BY_NAME:
        raise ValueError(f"'{type_}' is not a ranked tensor of a type that torch has")
    facts = {} if type_.encoding is None else from_attribute(type_.encoding)
    if not isinstance(facts, dict) or facts.keys() - {"sizes", "strides", "device"}:
        raise ValueError(f"the encoding of '{type_}' may hold only 'sizes', 'strides' and 'device'")
    if not isinstance(device := facts.get("device", ""), str):
        raise ValueError(f"the device of '{type_}' must be a string")
    if "sizes" not in facts and not type_.has_static_shape:
        raise ValueError(f"'{type_}' must name its dynamic sizes, as in {{sizes = [\"s0\", 8]}}")
    shape = to_shape(facts.get("sizes", tuple(type_.shape)))
    strides = checked_strides(type_, type_.rank, shape, facts)
    if any(n >= 0 and n != size for n, size in zip(type_.shape, shape, strict=True)):
        raise ValueError(f"the sizes of '{type_}' contradict its shape")
    return Value(shape, dtypes.BY_NAME[str(type_.element_type)], strides, device=device)


def checked_strides(type_: ir.Type | str, rank: int, shape: Shape, facts: dict[str, Any]) -> Shape:
    strides = to_shape(facts["strides"]) if "strides" in facts else sizes.row_major(shape)
    if len(shape) != rank or len(strides) != rank:
        raise ValueError(f"'{type_}' needs one size and one stride for each axis")
    if any(isinstance(n, int) and n < 0 for n in (*shape, *strides)):
        raise ValueError(f"'{type_}' has a negative size or stride")
    return strides


def to_attribute(data: Any) -> ir.Attribute:
    match data:
        case None:
            return ir.UnitAttr.get()
        case bool():
            return ir.BoolAttr.get(data)
        case int() if data >= 2**63:
            return ir.IntegerAttr.get(ir.IntegerType.get_unsigned(64), data)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), data)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), data)
        case str() | Expr():
            return ir.StringAttr.get(str(data))
        case Tagged(tag, value):
            return ir.DictAttr.get({f"torch.{tag}": to_attribute(value)})
        case tuple() | list():
            return ir.ArrayAttr.get([to_attribute(item) for item in data])
        case dict():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in data.items()})
    raise TypeError(f"{data!r} cannot be an attribute")


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`, but that sizes stay text and lists become tuples."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        try:
            return attribute.value
        except (RuntimeError, UnicodeError):
            raise ValueError(f"attribute '{attribute}' is not UTF-8 text") from None
    if isinstance(attribute, ir.UnitAttr):
        return None
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    if isinstance(attribute, ir.DictAttr):
        named = (attribute[i] for i in range(len(attribute)))
        data = {item.name: from_attribute(item.attr) for item in named}
        for key, value in data.items():
            if key.startswith("torch.") and key[6:] in _TAGS and len(data) == 1:
                return Tagged(key[6:], value)
        return data
    raise ValueError(f"attribute '{attribute}' is not a number, string, list or dictionary")
