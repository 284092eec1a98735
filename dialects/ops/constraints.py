"""What the verifiers of several operations share. Each raises the rest of "'melt.x' op ..."."""

from collections.abc import Sequence

from .. import sizes
from ..graph import Value, is_index


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def same_shape(*values: Value) -> None:
    require(len({v.shape for v in values}) <= 1, f"needs one shape, but has {list(values)}")


def same_dtype(*values: Value) -> None:
    require(len({v.dtype for v in values}) <= 1, f"needs one element type, but has {list(values)}")


def distinct_below(positions: Sequence[int], count: int, name: str) -> None:
    is_valid = len(set(positions)) == len(positions) and all(n < count for n in positions)
    require(is_valid, f"needs distinct '{name}' below {count}")


def fits(number: float, result: Value) -> None:
    is_whole = isinstance(number, int)
    require(is_whole or result.dtype.is_float, f"cannot hold {number!r} in {result.dtype}")


def known_indices(expressions: Sequence[sizes.Size], rank: int) -> None:
    for name in sorted(sizes.symbols(*expressions) - sizes.dim_ranges((1,) * rank).keys()):
        require(not is_index(name), f"uses '{name}', but iterates over {rank} axes")


def may_be_equal(a: sizes.Size, b: sizes.Size) -> bool:
    """Symbolic sizes that differ in form may be equal by a guard."""
    gap = a - b
    return gap == 0 or not isinstance(gap, int)


def same_types(these: Sequence[Value], those: Sequence[Value]) -> bool:
    first, second = ([(v.shape, v.dtype, v.strides) for v in side] for side in (these, those))
    return first == second
