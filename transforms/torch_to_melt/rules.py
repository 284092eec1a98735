"""The table of conversion rules, and what a rule is given.

A rule takes a `Context` and then the operator's arguments in the order of its schema, with
tensors as `Tensor`s. It returns a result or a list of them, which need only have the right
elements: each is then cast and reshaped to its type. It may raise `Decline` instead.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...dialects.builder import Builder
from ...dialects.dtypes import DType
from ...dialects.graph import Value
from ...dialects.machines import Machine
from ...dialects.sizes import Shape
from ...dialects.torch_ir import Op, Var
from .tensor import Decline, Operand, Tensor, lift

Results = Tensor | Sequence[Tensor | None]
Rule = Callable[..., Results]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}
STOCK: dict[str, Rule] = {}  # the same, before anyone but this package has registered a rule


def rule(names: str) -> Callable[[_R], _R]:
    """Register for operators such as `max.dim`, or such as `max` for all other overloads."""

    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def short_rules(rows: dict[str, Rule]) -> None:
    """Register rules that are one expression each."""
    for names, function in rows.items():
        rule(names)(function)


def find(op: Op) -> Rule | None:
    name = op.base_name
    if name not in RULES and name.endswith("_copy"):
        name = name.removesuffix("_copy")  # a value has no memory to share or to copy
    if name.startswith("_foreach_"):
        return RULES["_foreach"]
    return RULES.get(f"{name}.{op.name.rpartition('.')[2]}") or RULES.get(name)


@dataclass(frozen=True)
class Context:
    """One operator being converted."""

    b: Builder
    op: Op
    argument_under: Callable[[Var], Value | None]  # that whose memory a tensor has in eager
    facts: dict[tuple[str, Value], Any]  # what earlier rules know about their results

    @property
    def result(self) -> Var:
        var = next(filter(None, self.op.results), None)
        if var is None:
            raise Decline
        return var

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> DType:
        return self.result.dtype

    @property
    def machine(self) -> Machine:
        return self.b.graph.target.machine

    @property
    def is_gpu(self) -> bool:
        return self.b.graph.target.is_gpu

    def wrap(self, value: Value) -> Tensor:
        return Tensor(self.b, value)

    def lift(self, x: Operand, dtype: DType | None = None) -> Tensor:
        """`x` in the type that the result is computed in, or else in `dtype`."""
        return lift(self.b, x, dtype or self.dtype.computed_in)

    def full(self, x: Operand, shape: Shape | None = None) -> Tensor:
        return self.lift(x, self.dtype).broadcast(self.shape if shape is None else shape)

    def apply(self, function: Rule, args: Sequence[Any]) -> list[Tensor | None]:
        """Run a rule and give its results their types."""
        found = function(self, *args)
        found = [found] if isinstance(found, Tensor) else found
        pairs = zip(found, self.op.results, strict=True)
        return [self._conform(x, var) if var else None for x, var in pairs]

    def _conform(self, x: Tensor | None, var: Var) -> Tensor:
        if 0 in var.shape or x is None:  # None stands for a result that nothing may read
            return self.wrap(self.b.constant(0, var.shape, var.dtype))
        x = x.to(var.dtype)
        if x.rank == len(var.shape) and sum(map(operator.ne, x.shape, var.shape)) == 1:
            estimate = self.b.graph.estimate
            if all(estimate(a) == estimate(b) for a, b in zip(x.shape, var.shape, strict=True)):
                return x.view(var.shape, x.index({}))  # one size, spelled in two ways
        return x.reshape(var.shape)
