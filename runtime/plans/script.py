"""Builds one Python function, line by line."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Script:
    """Data reaches the function as objects, through `known`, and never as text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        self.depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        yield
        self.depth -= 1

    def known(self, anything: Any) -> str:
        """The name under which the function sees a Python object."""
        name = f"k{id(anything)}"
        self.names[name] = anything
        return name

    def call(self, function: Callable[..., Any], code: str = "", *objects: Any) -> str:
        """A call whose first arguments are the Python `code`, and whose last are the `objects`."""
        return f"{self.known(function)}({', '.join([code, *map(self.known, objects)])})"

    def refuse(self, test: str, error: type[Exception], message: str, *values: str) -> None:
        """Raise if `test` holds. The `values` are Python code for the fields of the `message`."""
        text = self.call(message.format, ", ".join(values))
        self.line(f"if {test}: raise {self.call(error, text)}")

    def define(self, name: str, parameters: str, origin: str) -> Callable[..., Any]:
        """A traceback shows `origin` in the place of a file."""
        text = "\n    ".join([f"def {name}({parameters}):", *self.lines])
        exec(compile(text, f"<remelt {origin}>", "exec"), self.names)
        function: Callable[..., Any] = self.names[name]
        return function
