"""Device errors: the codes that a kernel can report, as the exceptions that eager raises."""

from typing import Any

ZERO_DIVISION = 2

_BY_CODE: dict[int, tuple[type[Exception], str]] = {
    1: (IndexError, "index out of range"),
    ZERO_DIVISION: (RuntimeError, "ZeroDivisionError: integer division by zero"),
    3: (MemoryError, "out of memory for a row of scratch"),
    4: (RuntimeError, "a probability is not between 0 and 1"),
}


def where(step: dict[str, Any]) -> str:
    return f"kernel '{step['kernel']}'" + (f" ({step['source']})" if step.get("source") else "")


def error(code: int, where: str) -> Exception:
    kind, message = _BY_CODE.get(code, (RuntimeError, f"unknown device error {code}"))
    return kind(f"{message} in {where}")
