"""Between a schedule's dataclasses and the plain data of an attribute.

As for an operation's attributes, the annotations say what a field may hold: see `dialects.schema`.
A field that has its default is left out.
"""

import contextlib
import dataclasses
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from ...dialects import schema, sizes

Flag = Annotated[bool, schema.AttributeType("true or false", lambda data: type(data) is bool)]


def power_of_two(least: int, most: int) -> schema.AttributeType:
    return schema.AttributeType(
        f"a power of two from {least} to {most}",
        lambda n: type(n) is int and least <= n <= most and n.bit_count() == 1,
    )


class FieldError(Exception):
    """A field of a schedule cannot be obeyed. `path` is like "nests[0].width"."""

    def __init__(self, path: str, problem: str) -> None:
        self.path, self.problem = path, problem


@contextlib.contextmanager
def inside(path: str) -> Iterator[None]:
    """The fields that errors name meanwhile lie within `path`."""
    try:
        yield
    except FieldError as error:
        raise FieldError(f"{path}.{error.path}", error.problem) from None


def require(holds: bool, field: str, value: Any, problem: str) -> None:
    if not holds:
        shown = list(value) if type(value) is tuple else value
        text = str(shown).lower() if type(shown) is bool else repr(shown)
        raise FieldError(field, f"is {text}, but {problem}")


def require_among(field: str, value: Any, allowed: Iterable[Any]) -> None:
    """`value` may be a tuple, whose items must then differ."""
    options = list(allowed)
    if type(value) is not tuple:
        problem = f"must be one of {options}" if options else "nothing in the nest allows that"
        return require(value in options, field, value, problem)
    for number, name in enumerate(value):
        require_among(f"{field}[{number}]", name, options)
        require(name not in value[:number], f"{field}[{number}]", name, "it is named before")


def require_length(field: str, items: Sequence[Any], count: int, each: str) -> None:
    if len(items) != count:
        raise FieldError(field, f"needs one entry for each {each}: {count}, not {len(items)}")


def to_data(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(to_data, value))
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, sizes.Expr) else value
    pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: to_data(own) for field, own in pairs if own != field.default}


def from_data(cls: Any, data: dict[str, Any], kinds: Mapping[str, type]) -> Any:
    """`kinds` gives the subclass to read, wherever a dataclass has the field `kind`."""
    if "kind" in cls.__dataclass_fields__ and "kind" in data:
        require_among("kind", _field("kind", str, data["kind"], kinds), kinds)
        cls = kinds[data["kind"]]
    declared = {field.name: field for field in dataclasses.fields(cls)}
    if missing := [n for n in declared if n not in data and not hasattr(cls, n)]:  # no default
        raise FieldError(missing[0], "is missing")
    if unknown := [name for name in data if name not in declared]:
        raise FieldError(unknown[0], f"is unknown; expected {', '.join(sorted(declared))}")
    return cls(**{name: _field(name, declared[name].type, data[name], kinds) for name in data})


def _field(path: str, annotation: Any, data: Any, kinds: Mapping[str, type]) -> Any:
    if typing.get_origin(annotation) is tuple:
        require(type(data) is tuple, path, data, "must be a list")
        each = typing.get_args(annotation)[0]
        return tuple(_field(f"{path}[{i}]", each, item, kinds) for i, item in enumerate(data))
    if dataclasses.is_dataclass(annotation):
        require(type(data) is dict, path, data, "must be a dictionary")
        with inside(path):
            return from_data(annotation, data, kinds)
    type_ = schema.type_of(annotation)
    require(type_.admits(data), path, data, f"must be {type_.description}")
    try:
        return type_.parse(data)
    except ValueError:
        raise FieldError(path, f"is {data!r}, but must be {type_.description}") from None
