"""What a GPU's tensor cores ask of attention: operands of 16 bits, and heads that fit registers.

A program may widen its operands if it rounds its result again, as `flex_attention` does. Then the
kernel takes and gives the narrow ones.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ...dialects import dtypes, ops
from ...dialects.dtypes import DType
from ...dialects.graph import Node, Value
from ...dialects.machines import Gpu
from ...dialects.sizes import Size
from ...dialects.target import Target
from ..analysis import layout, ordering

_FIRST_CAPABILITY = 80


def obstacle(target: Target, types: Collection[DType], depths: Iterable[Size]) -> str | None:
    """Why no kernel multiplies such operands, which have so many features."""
    machine = target.machine
    assert isinstance(machine, Gpu)
    if target.capability < _FIRST_CAPABILITY:
        return f"attention on tensor cores needs sm_{_FIRST_CAPABILITY} or later"
    if set(types) not in ({dtypes.F16}, {dtypes.BF16}):
        return "attention on tensor cores needs operands of one 16-bit type"
    if not all(isinstance(n, int) and n <= machine.deepest_head for n in depths):
        return f"attention on tensor cores needs heads of a fixed size up to {machine.deepest_head}"
    return None


def narrowest(x: Value) -> DType:
    """The type that holds its elements exactly."""
    cast = layout.under_views(x)[0].made_by(ops.Cast)
    is_widened = cast and cast.input.dtype.is_float and cast.input.dtype.bits < x.dtype.bits
    return cast.input.dtype if cast and is_widened else x.dtype


def is_rounded(
    result: Value, dtype: DType, users: Mapping[Value, Sequence[Node]], returned: Collection[Value]
) -> bool:
    """Whether it has that type, or nothing reads it or its views but casts to that."""

    def views(value: Value) -> list[Value]:
        return [user.output for user in users[value] if user.role == "view"]

    seen = ordering.reachable([result], views)
    readers = (user for value in seen for user in users[value] if user.role != "view")
    is_cast = all(isinstance(user, ops.Cast) and user.output.dtype is dtype for user in readers)
    return result.dtype is dtype or (is_cast and seen.isdisjoint(returned))
