"""The integer expressions of a launch plan, validated before they become Python code."""

import ast
import functools
import re

Expression = int | str
MAX_TEXT = 20_000
_TOKENS = re.compile(r"(?:\d++(?!\w)|[a-zA-Z_]\w*+|[-+*/%(), ])*+", re.ASCII)
_SYMBOL = re.compile(r"\b[a-zA-Z_]\w*+(?! *\()")
_PLAIN = (ast.Name, ast.Load, ast.BinOp, ast.UnaryOp)
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub)


@functools.lru_cache(maxsize=4096, typed=True)
def python(expression: Expression) -> str:
    """Python for `expression`, in which the symbol `s0` is the variable `n_s0`."""
    if type(expression) is int:
        return str(expression)
    try:
        text = expression if isinstance(expression, str) else ""
        if len(text) > MAX_TEXT or not _TOKENS.fullmatch(text):
            raise SyntaxError
        if not all(map(_is_allowed, ast.walk(ast.parse(text, mode="eval").body))):
            raise SyntaxError
        renamed = _SYMBOL.sub(r"n_\g<0>", text)
        return renamed if text.isidentifier() else f"({renamed})"
    except (SyntaxError, RecursionError, MemoryError, ValueError):
        raise ValueError(f"{str(expression)[:80]!r} is not a size expression") from None


def _is_allowed(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) is int
        case ast.Call(ast.Name("min" | "max") as name, [_, _], []):
            return name.col_offset == node.col_offset  # in brackets it would pass for a symbol
    return isinstance(node, (*_PLAIN, *_OPERATORS))


def symbols(expression: Expression) -> set[str]:
    return set(_SYMBOL.findall(str(expression)))


def is_symbol(expression: Expression) -> bool:
    return isinstance(expression, str) and expression.isidentifier()


def python_tuple(expressions: list[Expression]) -> str:
    return f"({''.join(f'{python(expression)}, ' for expression in expressions)})"
