"""Operations that move elements, and compute none."""

from collections.abc import Sequence
from typing import Annotated, Any

from .. import sizes
from ..graph import Node, Reference, Value
from ..schema import Number, Operand, Operands, one_of, required
from ..sizes import Shape
from .constraints import fits, known_indices, may_be_equal, require, same_dtype, same_shape
from .memory import HasLoopOrder

# The functions by which a scatter can combine, and torch's names for them.
COMBINATIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


class Indexed(Node):
    """An operation that addresses its first operand through an index map."""

    map: Shape = required("the index map, with an entry for each axis of the first operand")

    def verify_map(self, space: Value, indices: Sequence[Value] = ()) -> None:
        """`space` is the tensor whose index is d0, d1, ..."""
        tensor = self.inputs[0]
        require(len(self.map) == tensor.rank, f"needs a map with {tensor.rank} entries")
        same_dtype(tensor, space, self.output)
        same_shape(space, *indices)
        require(all(index.dtype.is_integer for index in indices), "needs integer indices")
        looked_up = [sizes.symbol(f"i{k}") for k in range(len(indices))]
        known_indices([entry for entry in self.map if entry not in looked_up], space.rank)
        if isinstance(self, Pad) or 0 in space.shape:
            return
        for entry, size in zip(self.map, tensor.shape, strict=True):
            # Only for an affine entry are the bounds reached, and so proof of a fault.
            is_affine = not any(atom.fn for atom in sizes.atoms(entry))
            if is_affine and entry not in looked_up:
                low, high = sizes.bounds(entry, sizes.dim_ranges(space.shape))
                spare = [low, None if high is None else size - 1 - high]
                is_outside = any(isinstance(n, int) and n < 0 for n in spare)
                require(not is_outside, f"index '{entry}' leaves an axis of size {size}")

    def positions(self, r: Reference, x: Any, space: Value, indices: Sequence[Any] = ()) -> Any:
        """The row-major positions in `x` that the map gives, with -1 for a pad's padding."""
        position = r.index(0, space.shape)
        inside = position == 0
        for entry, length in zip(self.map, x.shape, strict=True):
            index = r.index(entry, space.shape, indices)
            position, inside = position * length + index, inside & (index >= 0) & (index < length)
        if not isinstance(self, Pad) and not inside.all():
            raise IndexError("index out of range")
        return position.where(inside, -1).expand(r.shape(space.shape))

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        x, *indices = operands
        return x.reshape(-1)[self.positions(r, x, self.output, indices)]


class View(Indexed, name="view", role="view"):
    """`input[map]`, which is in bounds: a permutation, broadcast, slice, diagonal or window."""

    input = Operand()

    def verify(self) -> None:
        self.verify_map(self.output)


class Reshape(Node, name="reshape", role="view"):
    """The same elements in row-major order, under another shape."""

    input = Operand()

    def verify(self) -> None:
        same_dtype(self.input, self.output)
        is_kept = may_be_equal(self.input.numel, self.output.numel)
        require(is_kept, "cannot change the number of elements")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return operands[0].reshape(r.shape(self.output.shape))


class Pad(Indexed, name="pad", role="compute", cost=2):
    """`input[map]` where that is in bounds, and `value` elsewhere."""

    input = Operand()
    value: Number = required("the elements outside the input")

    def verify(self) -> None:
        fits(self.value, self.output)
        self.verify_map(self.output)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        (x,) = operands
        elements = r.torch.cat([x.reshape(-1), r.scalar(self.value, self.output)[None]])
        return elements[self.positions(r, x, self.output)]


class Concat(Node, name="concat", role="compute", cost=2):
    """The operands one after another."""

    parts = Operands()
    axis: int = required("the axis along which they are joined")

    def verify(self) -> None:
        axis, values = self.axis, [*self.parts, self.output]
        require(self.parts and 0 <= axis < self.output.rank, "needs operands and a valid axis")
        same_dtype(*values)
        others = {(v.rank, v.shape[:axis], v.shape[axis + 1 :]) for v in values}
        require(len(others) == 1, f"needs shapes that differ only along axis {axis}")
        total, length = sum(part.shape[axis] for part in self.parts), self.output.shape[axis]
        require(may_be_equal(total, length), "needs a result as long as its operands")

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        return r.torch.cat(operands, self.axis)


class Gather(Indexed, name="gather", role="compute", cost=8, can_fail=True):
    """`source[map]`, where the map may look positions up in index tensors of the result's shape.

    An entry of the map that is `i0`, `i1`, ... takes that index tensor's element, which raises
    unless it is within the axis. Negative indices do not wrap.
    """

    source = Operand()
    indices = Operands()

    def verify(self) -> None:
        self.verify_map(self.output, self.indices)


class Scatter(Indexed, HasLoopOrder, name="scatter", role="root", cost=8, recomputable=False):
    """`base` with each element of `source` put at `map`, which is in terms of the source's index.

    The map may look positions up in index tensors, as a gather's does.
    """

    base = Operand()
    source = Operand()
    indices = Operands()
    combine: Annotated[str, one_of(("set", *COMBINATIONS))] = required(
        "what happens to the element that is there; a GPU only sets and adds"
    )

    @property
    def can_fail(self) -> bool:
        return bool(self.indices)

    @property
    def iterated(self) -> Value:
        return self.source

    def verify(self) -> None:
        super().verify()
        same_shape(self.base, self.output)
        is_number = self.output.dtype.kind != "bool"
        require(is_number or self.combine in ("set", "add"), "can only set or add bools")
        self.verify_map(self.source, self.indices)

    def evaluate(self, r: Reference, *operands: Any) -> Any:
        base, source, *indices = operands
        positions = self.positions(r, base, self.source, indices).reshape(-1)
        flat, items = base.reshape(-1), source.reshape(-1)
        if self.combine in ("set", "add"):
            return flat.index_put((positions,), items, self.combine == "add").view(base.shape)
        return flat.scatter_reduce(0, positions, items, COMBINATIONS[self.combine]).view(base.shape)
