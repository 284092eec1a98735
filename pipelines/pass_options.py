"""A pass's typed fields as text: `memory-budget=0.5 keep-views label="a b"`."""

import dataclasses
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..dialects.schema import suggestion
from ..transforms.base import Pass

QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*\'"""
_OPTION = re.compile(rf"""\s*([\w-]+)(?:=({QUOTED}|[^\s"']*))?(?:\s+|\Z)""")
_BOOLS = {"true": True, "1": True, "false": False, "0": False}
_READERS: dict[type, tuple[str, Callable[[str], Any]]] = {
    bool: ("true or false", lambda text: _BOOLS[text.lower()]),
    int: ("an integer", int),
    float: ("a number", float),
    str: ("a string", str),
}

Settings = Mapping[str, str | None]  # None for an option that is named without a value


@dataclasses.dataclass(frozen=True)
class Option:
    field: str
    kind: type
    default: Any  # dataclasses.MISSING if the option is required
    choices: tuple[Any, ...] = ()

    def read(self, name: str, text: str | None) -> Any:
        wanted, reader = _READERS[self.kind]
        if self.choices:
            wanted = "one of " + ", ".join(map(str, self.choices))
        if text is None and self.kind is not bool:
            raise ValueError(f"option '{name}' needs a value: {wanted}")
        try:
            value = reader("true" if text is None else text)
            if not self.choices or value in self.choices:
                return value
        except (KeyError, ValueError):
            pass
        raise ValueError(f"option '{name}' must be {wanted}, not {text!r}")


def options(cls: type[Pass]) -> dict[str, Option]:
    """The fields of `cls` that text can set, by their kebab-case names."""
    hints, found = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = next(k for k in typing.get_args(kind) if k is not types.NoneType)
        choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
        kind = type(choices[0]) if choices else kind
        if kind in _READERS:
            found[field.name.replace("_", "-")] = Option(field.name, kind, field.default, choices)
    return found


def split(text: str) -> Settings:
    settings: dict[str, str | None] = {}
    text, position = text.strip(), 0
    while position < len(text):
        match = _OPTION.match(text, position)
        if not match:
            raise ValueError(f"expected 'name=value', found {text[position:][:40]!r}")
        name, value = match.groups()
        if name in settings:
            raise ValueError(f"option '{name}' is given twice")
        if value and value[0] in "\"'":
            try:
                value = json.loads(value, strict=False) if value[0] == '"' else value[1:-1]
            except json.JSONDecodeError:
                raise ValueError(f"option '{name}' has an invalid escape in {value[:40]}") from None
        settings[name], position = value, match.end()
    return settings


def check_known(owner: str, settings: Settings, known: Iterable[str]) -> None:
    names = sorted(known)
    for name in settings:
        if name not in names:
            listing = f"; it has {', '.join(names)}" if names else ""
            hint = suggestion(name, names) or listing
            raise ValueError(f"'{owner}' has no option '{name}'{hint}")


def create(cls: type[Pass], settings: Settings) -> Pass:
    known = options(cls)
    check_known(cls.name, settings, known)
    values = {known[name].field: known[name].read(name, text) for name, text in settings.items()}
    try:
        return cls(**values)
    except TypeError as error:  # a field without a default was left out
        raise ValueError(f"cannot create '{cls.name}': {error}") from None


def spell(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.:+-]+", value):
        return value
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def text_of(pass_: Pass) -> str:
    """The options of `pass_` that differ from their defaults."""
    values = ((name, getattr(pass_, o.field), o) for name, o in options(type(pass_)).items())
    return " ".join(f"{name}={spell(value)}" for name, value, o in values if value != o.default)
