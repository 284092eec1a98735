"""Turns torch's symbolic integers, each a SymPy expression inside, into our size expressions."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...dialects import sizes
from ...dialects.sizes import Size

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": sizes.floordiv,
    "CleanDiv": sizes.floordiv,
    "Mod": sizes.mod,
    "PythonMod": sizes.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}


def is_symbol(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and number.node.expr.is_Symbol


def fixed_float(number: Any) -> float | None:
    """The value of a symbolic float, if a guard has fixed it."""
    is_fixed = isinstance(number, torch.SymFloat) and number.node.expr.is_Float
    return float(number.node.expr) if is_fixed else None


class Symbols:
    """Names, in order of appearance, each integer that cannot be computed from earlier ones."""

    def __init__(self) -> None:
        self.symints: dict[str, torch.SymInt] = {}
        self.hints: dict[str, int] = {}
        self._known: dict[Any, Size] = {}

    def nested(self) -> "Symbols":
        """For a branch: what it learns stays its own, but its names are not used again."""
        inner = copy.copy(self)
        inner._known = dict(self._known)
        return inner

    @property
    def in_scope(self) -> list[Size]:
        return [size for size in dict.fromkeys(self._known.values()) if sizes.as_symbol(size)]

    def find(self, number: int | torch.SymInt) -> Size | None:
        """`number` in terms of the symbols so far, if it can be written so."""
        if not isinstance(number, torch.SymInt):
            return int(number)
        if number.node.is_nested_int():
            raise NotImplementedError("cannot compile a nested tensor's ragged size")
        return self._convert(number.node.expr, number.node.shape_env)

    def bind(self, number: int | torch.SymInt) -> Size:
        """Like `find`, but what cannot be written becomes a new symbol."""
        if (found := self.find(number)) is not None:
            return found
        assert isinstance(number, torch.SymInt)
        node = number.node
        prefix = "s" if node.shape_env.bound_sympy(node.expr).lower >= 1 else "u"
        name = f"{prefix}{sum(known[0] == prefix for known in self.symints)}"
        self.symints[name] = number
        if node.hint is not None:
            self.hints[name] = int(node.hint)
        self._known[node.expr] = sizes.symbol(name)
        return sizes.symbol(name)

    def define(self, number: torch.SymInt, size: Size) -> None:
        """Learn the one symbol of `number` that is not known yet from the value of the whole."""
        expr, shape_env = number.node.expr, number.node.shape_env
        for symbol in expr.free_symbols - self._known.keys():
            if (rest := self._convert(expr - symbol, shape_env)) is not None:
                self._known[symbol] = size - rest

    def _convert(self, expr: Any, shape_env: Any) -> Size | None:
        if expr.is_Integer:
            return int(expr)
        if expr in self._known:
            return self._known[expr]
        name, args = type(expr).__name__, expr.args
        if name == "Max" and args[0] == 1 and len(args) == 2:  # as in every contiguous stride
            args = args[1:] if shape_env.bound_sympy(args[1]).lower >= 1 else args
        if name == "Pow" and args[1].is_Integer and args[1] > 0:
            name, args = "Mul", args[:1] * int(args[1])
        if name not in _FUNCTIONS:
            return None
        parts = [part for arg in args if (part := self._convert(arg, shape_env)) is not None]
        if len(parts) < len(args):
            return None
        self._known[expr] = functools.reduce(_FUNCTIONS[name], parts)
        return self._known[expr]
