"""Finds a *chain*: a product with a wide result, and all that must run while that is at hand.

A value is *wide* if its rows are nearer in length to those of the product's result than to those
of its operand. No wide value leaves a chain. Its *exits* do: narrow values, and what accumulates.

A chain runs as one loop for each *stage*. A node belongs to a later stage if it needs all rows of
an exit, or a tangent. That loop computes anew the wide values that it reads.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ...dialects import ops
from ...dialects.graph import Graph, Node, Value
from ...dialects.sizes import Size
from ..analysis import effects, ordering
from . import rows as rules
from .rows import Rows, Step

_BACKWARD = 1 << 20  # the first stage that has the tangents
_MOST_STEPS = 1024  # beyond which each product of a deep model would walk its whole residual stream


class Survey:
    """What all chains of one graph ask about it. The `late` nodes belong to the backward."""

    def __init__(self, graph: Graph, late: Collection[Node]) -> None:
        self.graph, self.late, self.users = graph, late, graph.users()
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.returned = set(graph.outputs)
        self.tangents = set(graph.inputs[graph.forward_inputs :] if graph.is_joint else ())

    def is_late(self, value: Value) -> bool:
        return value in self.tangents or value.node in self.late


@dataclass
class Loop:
    steps: list[Step]  # in an order in which they can run
    own: list[Step]  # those of its stage; the others are repeated, or are light work between them
    exits: list[Step]
    first: int  # the position at which it is to run
    last: int  # that of the last node that it needs


class Chain:
    """Raises `Unblockable` unless all that reads the product's result can do with a block."""

    def __init__(self, survey: Survey, product: ops.Contract, axis: int) -> None:
        self.survey, self.graph, self.product = survey, survey.graph, product
        self.axis = axis
        self.rows: Size = product.output.shape[axis]
        estimate = self.graph.estimate
        width = estimate(product.output.shape[2 * product.output.rank - 3 - axis])
        narrowing = math.sqrt(estimate(product.extents[1]) / width)
        self.least_wide = narrowing * estimate(product.output.numel)
        self.steps: dict[Node, Step] = {}
        self._grow(rules.from_result(product, Rows((axis,))))
        self.steps = dict(sorted(self.steps.items(), key=lambda x: survey.position[x[0]]))
        self._stages: dict[Step, int] = {}
        self._complete: dict[Value, int] = {}
        for is_late in (False, True):
            self._find_stages([n for n in self.steps if (n in survey.late) == is_late])
        stages = {self._stages[step] for step in self.steps.values() if self._must_run(step)}
        self.loops = [self._loop(stage) for stage in sorted(stages)]

    def is_wide(self, value: Value) -> bool:
        return self.graph.estimate(value.numel) >= self.least_wide

    def is_exit(self, step: Step) -> bool:
        return step.result is None or not self.is_wide(step.node.output)

    def _must_run(self, step: Step) -> bool:
        return self.is_exit(step) or step.node.may_fail

    def _grow(self, first: Step | None) -> None:
        """Follow wide values to their readers, and to the products and scatters that feed those.

        Most products start no chain. Going breadth first, we learn that from their neighbours,
        without a walk through the whole model.
        """
        pending, feeding, fed = deque([first]), deque[Step](), set[Step]()
        while pending or feeding:
            if max(len(self.steps), len(fed)) > _MOST_STEPS:
                raise Unblockable
            if not pending:
                makers = [x for x in self._wide_makers(feeding.popleft()) if x not in fed]
                fed.update(makers)
                feeding += makers
                pending += (maker for maker in makers if maker.node.role == "root")
                continue
            step = pending.popleft()
            if step is None or self.steps.get(step.node, step) != step:
                raise Unblockable
            if step.node in self.steps:
                continue
            if step.node.recompute == "never":
                raise Unblockable
            self.steps[step.node] = step
            feeding.append(step)
            for value in () if self.is_exit(step) else step.node.outputs:
                if value in self.survey.returned:
                    raise Unblockable
                assert step.result is not None
                for user in self.survey.users[value]:
                    places = (i for i, x in enumerate(user.inputs) if x is value)
                    pending += (rules.from_operand(user, i, step.result) for i in places)

    def _wide_makers(self, step: Step) -> Iterator[Step]:
        for value, rows in zip(step.node.inputs, step.operands, strict=True):
            is_new = value.node not in self.steps and self.is_wide(value)
            if is_new and rows and value.node and (maker := rules.from_result(value.node, rows)):
                yield maker

    def complete(self, value: Value) -> int:
        """The first stage before which all of the value can be known."""
        return max(self._complete.get(value, 0), _BACKWARD if self.survey.is_late(value) else 0)

    def maker(self, value: Value, rows: Rows | None, stage: int) -> Step | None:
        """How the loop of that stage computes those rows. None if it is given the value."""
        node = value.node
        if node in self.steps and not self.is_exit(self.steps[node]):
            return self.steps[node]
        if node is None or rows is None:
            return None
        if not self.is_wide(value) and self.complete(value) <= stage:
            return None
        if node in self.steps:
            return self.steps[node] if self.steps[node].result == rows else None
        return None if isinstance(node, ops.Bilinear) else rules.from_result(node, rows)

    def _makers(self, step: Step, stage: int) -> list[Step | None]:
        pairs = zip(step.node.inputs, step.operands, strict=True)
        return [self.maker(value, rows, stage) for value, rows in pairs]

    def _in_order(self, steps: Collection[Step]) -> list[Step]:
        return sorted(steps, key=lambda step: (self.survey.position[step.node], repr(step.result)))

    def _find_stages(self, nodes: list[Node]) -> None:
        """Of one phase. Only what lies between its nodes can lead from one to another."""
        if not nodes:
            return
        position, base = self.survey.position, _BACKWARD if nodes[0] in self.survey.late else 0

        def unstaged(step: Step) -> list[Step]:
            return [x for x in self._makers(step, base) if x and x not in self._stages]

        for node in self.graph.nodes[position[nodes[0]] : position[nodes[-1]] + 1]:
            if node.is_fence:
                raise Unblockable
            if node not in self.steps:
                complete = max(map(self.complete, node.inputs), default=0)
            elif (node in self.survey.late) == bool(base):
                for step in self._in_order(ordering.reachable([self.steps[node]], unstaged)):
                    pairs = zip(step.node.inputs, self._makers(step, base), strict=True)
                    needs = (self._stages[m] if m else self.complete(x) for x, m in pairs)
                    self._stages[step] = max([base, *needs])
                complete = self._stages[self.steps[node]] + 1
            else:
                continue
            self._complete.update(dict.fromkeys(node.outputs, complete))

    def _loop(self, stage: int) -> Loop:
        position = self.survey.position
        own = [step for step in self.steps.values() if self._stages[step] == stage]
        wanted = list(filter(self._must_run, own))
        found = ordering.reachable(wanted, lambda x: filter(None, self._makers(x, stage)))
        steps, first = self._in_order(found), position[wanted[0].node]

        def pending(node: Node) -> list[Node]:
            return [x.node for x in node.inputs if x.node and position[x.node] > first]

        # All that it needs moves up to `first`. No effect or error may pass an effect on the way.
        moved = ordering.reachable((step.node for step in wanted), pending)
        last = max((position[node] for node in moved if effects.must_run(node)), default=first)
        if any(node.has_effects for node in self.graph.nodes[first : last + 1]):
            raise Unblockable
        exits = list(filter(self.is_exit, own))
        return Loop(steps, own, exits, first, position[wanted[-1].node])


class Unblockable(Exception):
    """Something needs a wide value as a whole."""
