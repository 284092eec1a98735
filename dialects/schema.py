"""The vocabulary in which operations and functions declare their operands and attributes.

    class Concat(Node, name="concat", role="compute", cost=2):
        parts = Operands()
        axis: int = attribute(INTEGER, "the axis along which they are joined")

Each declaration is at once an accessor (`node.axis`), an argument of the constructor, a rule for
the parser and the verifier, and a row on the reference page. The data itself stays in the owner's
`attrs` dictionary, under the name that it has in the IR.
"""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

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


def list_of(item: AttributeType, description: str) -> AttributeType:
    return AttributeType(
        description,
        lambda data: type(data) is tuple and all(map(item.admits, data)),
        lambda data: tuple(map(item.parse, data)),
    )


FLAG = AttributeType("a unit attribute", lambda data: data is None or data is True)
STRING = AttributeType("a string", lambda data: type(data) is str)
INTEGER = AttributeType("an integer", lambda data: type(data) is int)
NUMBER = AttributeType("a number", lambda data: isinstance(data, int | float))
LIST = AttributeType("a list", lambda data: type(data) is tuple)
DICTIONARY = AttributeType("a dictionary", lambda data: type(data) is dict)
SIZE = AttributeType("a size", lambda data: type(data) in (int, str), to_size)
SIZES = list_of(SIZE, "a list of sizes")
STRINGS = list_of(STRING, "a list of strings")
POSITIONS = list_of(integer(0), "a list of positions")


@dataclass(eq=False)
class Attribute:
    """One without a default is needed. Given its default, any but a dictionary leaves the IR."""

    type: AttributeType
    doc: str
    default: Any = MISSING
    key: str = ""  # its name in the IR, if that is not the accessor's

    def __set_name__(self, owner: object, name: str) -> None:
        self.name, self.key = name, self.key or name

    def __get__(self, instance: "Declared | None", owner: object) -> Any:
        if instance is None:
            return self
        if self.default is False:  # a flag
            return self.key in instance.attrs
        return instance.attrs.get(self.key, self.default)

    def __set__(self, instance: "Declared", value: Any) -> None:
        if value == self.default and not isinstance(value, dict):
            instance.attrs.pop(self.key, None)
        else:
            instance.attrs[self.key] = None if self.default is False else value


def attribute(type_: AttributeType, doc: str, *, default: Any = MISSING, key: str = "") -> Any:
    """It gives `Any`, so that the annotation beside it tells mypy the accessor's type."""
    return Attribute(type_, doc, default, key)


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
                near = difflib.get_close_matches(key, cls.attributes, 1)
                hint = f"; did you mean '{near[0]}'?" if near else ""
                raise ValueError(f"has no attribute '{key}'{hint}")

    @classmethod
    def require_present(cls, attrs: Mapping[str, Any]) -> None:
        for key, declared in cls.attributes.items():
            if declared.default is MISSING and key not in attrs:
                raise ValueError(f"needs the attribute '{key}'")


def is_foreign(key: str) -> bool:
    """As in MLIR, a name such as `mine.note` belongs to another dialect. Any pass may drop it."""
    return "." in key and not key.startswith("melt.")


class AnyOperand:
    """Operands take their positions in the order of their declarations."""

    name: str
    position: int

    def __set_name__(self, owner: "type[Node]", name: str) -> None:
        self.name, self.position = name, len(owner.operands)
        owner.operands = (*owner.operands, self)


class Operand(AnyOperand):
    def __get__(self, node: "Node", owner: object) -> "Value":
        return node.inputs[self.position]


class Operands(AnyOperand):
    """All the remaining operands, of which there may be at most `most`."""

    def __init__(self, most: int | None = None) -> None:
        self.most = most

    def __get__(self, node: "Node", owner: object) -> "list[Value]":
        return node.inputs[self.position :]
