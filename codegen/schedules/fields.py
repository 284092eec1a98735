"""Between a schedule's dataclasses and the plain data of an attribute.

The annotations say what a field may hold. A field that has its default is left out.
"""

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...dialects import schema
from ...dialects.sizes import Expr, Size

_ABSENT = object()
_DESCRIPTIONS = {int: "an integer", bool: "true or false", str: "a string"}


class FieldError(Exception):
    """A field of a schedule cannot be obeyed. `path` is like "nests[0].width"."""

    def __init__(self, path: str, value: Any, problem: str) -> None:
        self.path, self.value, self.problem = path, value, problem

    def __str__(self) -> str:
        subject = f"schedule field '{self.path}'"
        if self.value is _ABSENT:
            return f"{subject} {self.problem}"
        shown = list(self.value) if type(self.value) is tuple else self.value
        text = str(shown).lower() if type(shown) is bool else repr(shown)
        return f"{subject} is {text}, but {self.problem}"


def refusal(path: str, problem: str) -> FieldError:
    """An error whose `problem` follows the field's name, with no value between."""
    return FieldError(path, _ABSENT, problem)


@contextlib.contextmanager
def inside(path: str) -> Iterator[None]:
    """The fields that errors name meanwhile lie within `path`."""
    try:
        yield
    except FieldError as error:
        is_nested = error.path and not error.path.startswith("[")
        error.path = f"{path}.{error.path}" if is_nested else path + error.path
        raise


def require(holds: bool, field: str, value: Any, problem: str) -> None:
    if not holds:
        raise FieldError(field, value, problem)


def require_between(field: str, value: int, least: int, most: int) -> None:
    require(least <= value <= most, field, value, f"must be from {least} to {most}")


def require_power_of_two(field: str, value: int, least: int, most: int) -> None:
    holds = least <= value <= most and value.bit_count() == 1
    require(holds, field, value, f"must be a power of two from {least} to {most}")


def require_among(field: str, value: Any, allowed: Iterable[Any]) -> None:
    options = list(allowed)
    problem = f"must be one of {options}" if options else "nothing in the nest allows that"
    require(value in options, field, value, problem)


def require_each_among(field: str, names: Sequence[str], allowed: Iterable[str]) -> None:
    options = list(allowed)
    for number, name in enumerate(names):
        require_among(f"{field}[{number}]", name, options)
        require(name not in names[:number], f"{field}[{number}]", name, "it is named before")


def require_length(field: str, items: Sequence[Any], count: int, each: str) -> None:
    if len(items) != count:
        raise refusal(field, f"needs one entry for each {each}: {count}, not {len(items)}")


def to_data(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(to_data, value))
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, Expr) else value
    pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: to_data(own) for field, own in pairs if own != field.default}


def from_data(type_: Any, data: Any, kinds: Mapping[str, type]) -> Any:
    """`kinds` gives the subclass to read, wherever a dataclass has the field `kind`."""
    if type_ == Size:
        try:
            return schema.to_size(data)
        except ValueError:
            raise FieldError("", data, "must be an integer or a size expression") from None
    if type_ in _DESCRIPTIONS:
        require(type(data) is type_, "", data, f"must be {_DESCRIPTIONS[type_]}")
        return data
    if typing.get_origin(type_) is tuple:
        require(type(data) is tuple, "", data, "must be a list")
        item_type = typing.get_args(type_)[0]
        return tuple(_within(f"[{i}]", item_type, item, kinds) for i, item in enumerate(data))
    require(type(data) is dict, "", data, "must be a dictionary")
    if "kind" in _annotations(type_):
        if "kind" not in data:
            raise refusal("kind", "is missing")
        require_among("kind", data["kind"], kinds)
        type_ = kinds[data["kind"]]
    annotations = _annotations(type_)
    for name in data:
        if name not in annotations:
            raise refusal(name, f"is unknown; expected {', '.join(sorted(annotations))}")
    for field in dataclasses.fields(type_):
        if field.name not in data and field.default is dataclasses.MISSING:
            raise refusal(field.name, "is missing")
    return type_(**{name: _within(name, annotations[name], data[name], kinds) for name in data})


def _within(path: str, type_: Any, data: Any, kinds: Mapping[str, type]) -> Any:
    with inside(path):
        return from_data(type_, data, kinds)


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
