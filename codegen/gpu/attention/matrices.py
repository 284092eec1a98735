"""The operands of attention as a pass sees them, and what follows for its blocks."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from ....dialects import sizes
from ....dialects.machines.gpus import WARP
from ....dialects.sizes import Size
from ...nests.nest import Attention, Axis, Nest, Scalar, Sum
from ..tensor_cores import SIDE

STAGES = 2  # of a streamed tile: one is multiplied while the next arrives


@dataclass(frozen=True)
class Matrix:
    """A factor or a result, with a row for each query or key. Its columns are *features*."""

    nest: Nest
    rows: Axis
    features: Axis

    @property
    def element(self) -> Scalar:
        return self.nest.stores[0].value

    @property
    def is_plain(self) -> bool:
        return self.element.kind == "load" and not self.element.needs

    @property
    def depth(self) -> int:
        assert isinstance(self.features.extent, int)
        return self.features.extent

    @property
    def padded(self) -> int:
        """Its depth in a tile, which is filled up with zeros."""
        return -(-self.depth // SIDE) * SIDE

    @property
    def identity(self) -> Hashable:
        """Equal for those that can share a tile, as the keys of the scores and of dQ do."""
        if not self.is_plain:
            return self.element
        names = {self.rows.name: sizes.symbol("v0"), self.features.name: sizes.symbol("v1")}
        return self.element.data, sizes.substitute(self.element.exprs[0], names), self.depth


@dataclass(frozen=True)
class Plan:
    """One pass of a schedule, for a nest."""

    nest: Nest
    sums: tuple[Sum, ...]
    warps: int
    warp_rows: int
    step: int
    uses_vectors: bool
    is_first: bool  # it stores what the block of the operation gives as results

    @property
    def attention(self) -> Attention:
        assert self.nest.attention is not None
        return self.nest.attention

    @property
    def holds_queries(self) -> bool:
        return all(each.axis == "keys" for each in self.sums)

    @property
    def held(self) -> Axis:
        return self.nest.axes[-2 if self.holds_queries else -1]

    @property
    def streamed(self) -> Axis:
        return self.nest.axes[-1 if self.holds_queries else -2]

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def counts(self) -> list[Size]:
        """The shape that its blocks fill. Neighbours stream the same tiles, through the cache."""
        batch = [axis.extent for axis in self.nest.axes[:-2]]
        return [*batch, sizes.ceildiv(self.held.extent, self.block_rows)]

    @property
    def blocks(self) -> Size:
        return sizes.product(self.counts)

    def matrix(self, nest: Nest) -> Matrix:
        return Matrix(replace(nest, index=self.nest.index), *nest.axes[-2:])

    @cached_property
    def pairs(self) -> list[tuple[Matrix, Matrix]]:
        """The held and the streamed factor of each score."""
        both = ((self.matrix(lhs), self.matrix(rhs)) for lhs, rhs in self.attention.scores)
        return [(lhs, rhs) if self.holds_queries else (rhs, lhs) for lhs, rhs in both]

    @cached_property
    def summed(self) -> list[Matrix]:
        """What each sum's weights multiply."""
        turned = (self.matrix(each.rows) for each in self.sums)
        return [Matrix(x.nest, x.features, x.rows) for x in turned]

    @property
    def held_matrices(self) -> list[Matrix]:
        return _distinct([held for held, _ in self.pairs])

    @property
    def streamed_matrices(self) -> list[Matrix]:
        return _distinct([*(streamed for _, streamed in self.pairs), *self.summed])

    @property
    def shared_bytes(self) -> int:
        held = self.block_rows * sum(x.padded for x in self.held_matrices)
        return 2 * (held + STAGES * self.step * sum(x.padded for x in self.streamed_matrices))

    @property
    def registers(self) -> int:
        """About how many a thread needs, for sums, scores, weights and what it loads or draws."""
        columns = len(self.pairs) * self.step * 3 // 2 + sum(x.padded for x in self.summed)
        kinds = {x.kind for x in self.nest.scalars() if self.streamed.name in x.axes}
        if self.attention.logits and kinds & {"load", "bit", "philox"}:  # a backward has room
            columns += self.step if "philox" in kinds else self.step // 2
        return self.warp_rows * columns // WARP


def _distinct(matrices: list[Matrix]) -> list[Matrix]:
    return list({x.identity: x for x in matrices}.values())
