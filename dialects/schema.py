"""The vocabulary in which operations and functions declare their operands and attributes.

    class Concat(Node, name="concat", role="compute", cost=2):
        parts = Operands()
        axis: int = required("the axis along which they are joined")

The annotation says what an attribute may hold. A `bool` is a unit attribute, present or absent.
Each declaration is at once an accessor (`node.axis`), an argument of the constructor, a rule for
the parser and the verifier, and a row on the reference page. The data itself stays in the owner's
`attrs` dictionary, under the name that it has in the IR.
"""

import difflib
import functools
import math
import operator
import re
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, replace
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from . import sizes

if TYPE_CHECKING:
    from .graph import Node, Value


def to_size(data: Any) -> sizes.Size:
    if isinstance(data, str):
        return sizes.parse(data)
    if type(data) is not int:
        raise ValueError(f"{data!r} is not a size")
    return data


def to_shape(data: Any) -> sizes.Shape:
    if type(data) is not tuple:
        raise ValueError(f"{data!r} is not a list of sizes")
    return tuple(map(to_size, data))


@dataclass(frozen=True, eq=False)
class AttributeType:
    """`admits` is given plain data from the IR, and `parse` makes the accessor's value of it."""

    description: str
    admits: Callable[[Any], bool]
    parse: Callable[[Any], Any] = lambda data: data


def one_of(choices: Collection[str], description: str = "") -> AttributeType:
    *others, last = map(repr, choices)
    description = description or f"{', '.join(others)} or {last}"
    return AttributeType(description, lambda data: type(data) is str and data in choices)


def integer(least: int, most: int = 2**63 - 1) -> AttributeType:
    limits = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
    return AttributeType(f"an integer {limits}", lambda n: type(n) is int and least <= n <= most)


Positions = tuple[Annotated[int, replace(integer(0), description="a position")], ...]
Count = Annotated[int, integer(0)]
Positive = Annotated[int, integer(1)]
Number = bool | int | float
Sources = tuple[Annotated[int, integer(-1)], ...]  # a position each, or -1 for none
Phase = Annotated[str, one_of(("forward", "backward"))]
Effects = Annotated[str, one_of(("random", "ordered"))]
Recompute = Annotated[str, one_of(("must", "never"))]
_MAY_FAIL = AttributeType("a unit attribute or 'backward'", lambda x: x in (None, "backward"))
MayFail = Annotated[bool, _MAY_FAIL]

_TYPES: dict[Any, AttributeType] = {
    Any: AttributeType("a value", lambda data: True),
    bool: AttributeType("a unit attribute", lambda data: data is None or data is True),
    str: AttributeType("a string", lambda data: type(data) is str),
    int: AttributeType("an integer", lambda data: type(data) is int),
    Number: AttributeType("a number", lambda data: isinstance(data, Number)),
    sizes.Size: AttributeType("a size", lambda data: type(data) in (int, str), to_size),
}


def type_of(annotation: Any) -> AttributeType:
    container, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if container is Annotated:
        return cast(AttributeType, arguments[1])
    if NoneType in arguments:
        others = (each for each in arguments if each is not NoneType)
        return type_of(functools.reduce(operator.or_, others))
    if container not in (tuple, dict):
        return _TYPES[annotation]
    item = type_of(arguments[0] if container is tuple else arguments[1])
    items = re.sub(r"^an? (\w+)", r"\1s", item.description)
    if container is dict:
        return AttributeType(
            f"a dictionary of {items}",
            lambda x: type(x) is dict and all(map(item.admits, x.values())),
        )
    return AttributeType(
        f"a list of {items}",
        lambda data: type(data) is tuple and all(map(item.admits, data)),
        lambda data: tuple(map(item.parse, data)),
    )


@dataclass(eq=False)
class Attribute:
    """One without a default is needed. Given its default, any but a dictionary leaves the IR."""

    doc: str
    default: Any
    key: str = ""  # its name in the IR, if that is not the accessor's

    def __set_name__(self, owner: type, name: str) -> None:
        annotation = owner.__annotations__[name]
        self.name, self.key, self.type = name, self.key or name, type_of(annotation)
        plain = annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation
        if self.default is None and NoneType not in typing.get_args(plain):
            self.default = (typing.get_origin(plain) or plain)()

    def __get__(self, instance: "Declared | None", owner: object) -> Any:
        if instance is None:
            return self
        if self.default is False:  # a flag
            return self.key in instance.attrs
        is_mutable = type(self.default) is dict  # so no two owners may share it
        return instance.attrs.get(self.key, {} if is_mutable else self.default)

    def __set__(self, instance: "Declared", value: Any) -> None:
        if value == self.default and not isinstance(value, dict):
            instance.attrs.pop(self.key, None)
        else:
            instance.attrs[self.key] = None if self.default is False else value


# These give `Any`, so that the annotation beside each tells mypy the accessor's type.
def required(doc: str) -> Any:
    return Attribute(doc, MISSING)


def optional(doc: str, default: Any = None, key: str = "") -> Any:
    """Unless it is given, the default is None where the type allows that, and else empty."""
    return Attribute(doc, default, key)


class Declared:
    """Something with attributes: an operation or a function."""

    attrs: dict[str, Any]
    attributes: ClassVar[dict[str, Attribute]] = {}  # by their names in the IR

    def __init_subclass__(cls) -> None:
        members = (item for base in reversed(cls.__mro__) for item in vars(base).values())
        cls.attributes = {item.key: item for item in members if isinstance(item, Attribute)}

    @classmethod
    def decode(cls, key: str, data: Any) -> Any:
        """The value of an attribute that was read from the IR. Raises ValueError."""
        if is_foreign(key):
            return data
        cls.require_declared([key])
        type_ = cls.attributes[key].type
        if not type_.admits(data):
            raise ValueError(f"needs '{key}' to be {type_.description}, not {data!r}")
        return type_.parse(data)

    @classmethod
    def require_declared(cls, keys: Collection[str]) -> None:
        for key in keys:
            if key not in cls.attributes and not is_foreign(key):
                raise ValueError(f"has no attribute '{key}'{suggestion(key, cls.attributes)}")

    @classmethod
    def require_present(cls, attrs: Mapping[str, Any]) -> None:
        for key, declared in cls.attributes.items():
            if declared.default is MISSING and key not in attrs:
                raise ValueError(f"needs the attribute '{key}'")


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def is_foreign(key: str) -> bool:
    """As in MLIR, a name such as `mine.note` belongs to another dialect. Any pass may drop it."""
    return "." in key and not key.startswith("melt.")


class AnyOperand:
    """Operands take their positions in the order of their declarations."""

    name: str
    position: int
    most: float = 1  # values that it stands for

    def __set_name__(self, owner: "type[Node]", name: str) -> None:
        self.name, self.position = name, len(owner.operands)
        owner.operands = (*owner.operands, self)


class Operand(AnyOperand):
    def __get__(self, node: "Node", owner: object) -> "Value":
        return node.inputs[self.position]


class Operands(AnyOperand):
    """All the remaining operands, of which there may be at most `most`."""

    def __init__(self, most: float = math.inf) -> None:
        self.most = most

    def __get__(self, node: "Node", owner: object) -> "list[Value]":
        return node.inputs[self.position :]
