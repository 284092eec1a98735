"""How arguments and results nest, as data that names no class.

leaf      the next tensor or dynamic number, or the one at `index`
constant  `value`, which the program was traced with
tuple     `items` in order; also `list`
dict      `items` under `keys`
named     a named tuple of the type `name`, with `items` under `keys`
record    any other container with `keys`, such as a dataclass
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..plans import calls
from ..plans.plan import Data

_PLAIN = (type(None), bool, int, str)


class Record(dict[str, Any]):
    """A result whose class stayed behind. Its fields are keys, attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, only {list(self)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


def encode_constant(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) in (float, complex):
        return {type(value).__name__: repr(value)}
    if type(value) in calls.NAMED:
        return {calls.NAMED[type(value)]: str(value).removeprefix("torch.")}
    raise TypeError(f"a bundle cannot hold a value of type {type(value).__name__}")


def decode_constant(data: Any) -> Any:
    if type(data) in _PLAIN:
        return data
    ((tag, text),) = data.items()
    return calls.named(tag, text)


def keys(tree: Data) -> list[Any]:
    if "keys" not in tree:
        return list(range(len(tree["items"])))
    return [decode_constant(key) for key in tree["keys"]]


def child_name(tree: Data, name: str, key: Any) -> str:
    return f"{name}.{key}" if tree["kind"] in ("named", "record") else f"{name}[{key!r}]"


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


def items(value: Any, kind: str, keys: Sequence[Any], name: str) -> Sequence[Any]:
    """What the argument `value` holds, if it is the container that `kind` and `keys` describe."""
    found = f"a {type(value).__name__}"
    if kind in ("tuple", "list", "named"):
        if isinstance(value, tuple | list):
            if len(value) == len(keys):
                return value
            found += f" of {len(value)}"
        raise TypeError(f"'{name}' is {found}, but the bundle takes a sequence of {len(keys)}")
    if isinstance(value, Mapping):
        if len(value) == len(keys) and all(key in value for key in keys):
            return [value[key] for key in keys]
        found += f" with the keys {list(value)}"
    elif kind == "record" and all(hasattr(value, key) for key in keys):
        return [getattr(value, key) for key in keys]
    raise TypeError(f"'{name}' is {found}, but the bundle takes the keys {list(keys)}")


def bind(args: Sequence[Any], kwargs: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    """The arguments in the order of `names`."""
    rest = names[len(args) :]
    if len(args) > len(names) or kwargs.keys() != set(rest):
        given = f"{len(args)} by position"
        if kwargs:
            given += f" and {', '.join(kwargs)} by name"
        raise TypeError(f"the bundle takes the arguments ({', '.join(names)}), but got {given}")
    return [*args, *(kwargs[name] for name in rest)]


def require_constant(value: Any, constant: Any, name: str) -> None:
    if type(value) is not type(constant) or repr(value) != repr(constant):  # -0.0 and NaN too
        found = repr(value) if type(value) is type(constant) else f"a {type(value).__name__}"
        raise ValueError(f"'{name}' is {found}, but the bundle was exported for {constant!r}")
