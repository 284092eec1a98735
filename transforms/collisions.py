"""Which views of one tensor have elements in common, as far as eager looks.

Eager compares the first and last addresses of views without gaps, and lets any others pass.
"""

from ..dialects import sizes
from ..dialects.sizes import Size
from ..dialects.torch_graph import Var


def _common_bytes(a: Var, b: Var) -> Size:
    """Zero or less if they are apart."""
    (a_start, a_end), (b_start, b_end) = a.bytes, b.bytes
    if sizes.is_nonnegative(b_start - a_end) or sizes.is_nonnegative(a_start - b_end):
        return 0
    return sizes.minimum(a_end, b_end) - sizes.maximum(a_start, b_start)


def collide(a: Var, b: Var) -> bool:
    """Whether they are known to have an element in common."""
    if 0 in a.shape or 0 in b.shape:
        return False
    is_gapless = a.order is not None and b.order is not None
    return a.bytes[0] == b.bytes[0] or (
        is_gapless and sizes.is_nonnegative(_common_bytes(a, b) - 1)
    )


def compatibility(a: Var, b: Var) -> Size:
    """Zero where they overlap other than element for element, and otherwise positive."""
    if 0 in a.shape or 0 in b.shape or a.order is None or b.order is None:
        return 1
    shift = sum((sizes.maximum(x - y, y - x) for x, y in zip(a.bytes, b.bytes, strict=True)), 0)
    is_permuted = a.shape == b.shape and a.order != b.order
    return sizes.maximum(1 - sizes.minimum(_common_bytes(a, b), shift + is_permuted), 0)
