"""The integer expressions of a launch plan, checked before they become Python source."""

import ast
import functools
import re

Expression = int | str
MAX_TEXT = 20_000
_TOKENS = re.compile(r"(?:\d++(?!\w)|[a-zA-Z_]\w*+|[-+*/%(), ])*+", re.ASCII)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)


@functools.lru_cache(maxsize=4096, typed=True)
def source(expression: Expression) -> str:
    """Python for `expression`, in which the symbol `s0` is the variable `n_s0`."""
    if type(expression) is int:
        return str(expression)
    try:
        text = expression if isinstance(expression, str) else ""
        if len(text) > MAX_TEXT or not _TOKENS.fullmatch(text):
            raise SyntaxError
        return _source(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, ValueError):
        raise ValueError(f"{str(expression)[:80]!r} is not a size expression") from None


def _source(node: ast.expr) -> str:
    match node:
        case ast.Constant(value) if type(value) is int:
            return str(value)
        case ast.Name(name):
            return f"n_{name}"
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_source(operand)})"
        case ast.BinOp(left, op, right) if isinstance(op, _OPERATORS):
            sign = ("+", "-", "*", "//", "%")[_OPERATORS.index(type(op))]
            return f"({_source(left)} {sign} {_source(right)})"
        case ast.Call(ast.Name("min" | "max" as name), [left, right], []):
            return f"{name}({_source(left)}, {_source(right)})"
    raise SyntaxError


def is_symbol(expression: Expression) -> bool:
    return isinstance(expression, str) and expression.isidentifier()


def tuple_source(expressions: list[Expression]) -> str:
    return f"({''.join(f'{source(expression)}, ' for expression in expressions)})"
