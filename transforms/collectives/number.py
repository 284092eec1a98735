from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from ...dialects import table, torch_ir
from ...dialects.sizes import Expr
from ...dialects.torch_ir import COLLECTIVE, Function, Op, Var, serialize, vars_in
from .. import functionalize
from ..analysis import effects, ordering
from ..base import Pass

_SPACES = ("_c10d_functional.", "_c10d_functional_autograd.")
_WAIT = "_c10d_functional.wait_tensor.default"
# The kind of each operator, and the names of its arguments after the first.
_OPERATORS = {
    "all_reduce": ("all_reduce", "op group"),
    "all_gather_into_tensor": ("all_gather", "ranks group"),
    "reduce_scatter_tensor": ("reduce_scatter", "op ranks group"),
    "all_to_all_single": ("all_to_all", "receives sends group"),
    "broadcast": ("broadcast", "root group"),
}


@dataclass(frozen=True)
class NumberCollectives(Pass):
    """Fix which collectives run, in what order, and which depend on which.

    It needs a functionalized function in the `torch` dialect. It runs before anything is folded,
    since a rank whose shard is empty would lose dependences that the others keep.

        %a = all_reduce %x, "sum", "0"
        %b = wait_tensor %a
        %c = all_reduce %b, "max", "0"
        %d = wait_tensor %c
    becomes
        %b = remelt.collective %x {number = 0, needs = []}
        %d = remelt.collective %b {number = 1, needs = [0]}

    An operator that might communicate on its own, such as a custom one, counts as depending on all
    collectives before it, and all later ones on it. At a `remelt.recompute`, the backward repeats
    the collectives of a checkpoint, and then whatever it needs of what follows from them. A
    coalesced collective is one message, and so stays a call, unless `bucket` lets it be split.
    """

    name = "number-collectives"
    bucket: bool = False

    def run(self, module: ir.Operation) -> None:
        for function in serialize.functions(module):
            if not serialize.calls_any(function, _SPACES):
                continue
            graph = serialize.read(function)
            functionalize.verify(graph)
            _recognise(graph, self.bucket)
            backward = _backward(graph)
            for op in graph.ops:
                if table.is_unknown(op.name) and op.aliases is None:
                    op.effects = op.effects or "ordered"
                    if op in backward:
                        op.phase = op.phase or "backward"
            _repeat_checkpointed(graph, backward)
            _number(graph)
            serialize.replace(function, graph)


def _recognise(graph: Function, splits_coalesced: bool) -> None:
    """Give each tensor of a collective an operation of its own, and drop the waits for them."""
    ops: list[Op] = []
    same: dict[Var, Var] = {}
    makers: dict[Var, Op] = {}  # of the memory under each tensor
    for op in graph.ops:
        op.args = torch_ir.map_vars(op.args, lambda var: same.get(var, var))
        maker = makers.get(op.args[0]) if op.args and isinstance(op.args[0], Var) else None
        if op.name == _WAIT and maker and not table.is_unknown(maker.name):
            same.update(dict.fromkeys(filter(None, op.results), op.args[0]))
            continue
        is_whole = "_coalesced" in op.name and not splits_coalesced
        parts = [] if is_whole else list(_split(op))
        for new in parts or [op]:
            ops.append(new)
            owner = new if new.aliases is None else maker
            if owner:
                makers.update(dict.fromkeys(filter(None, new.results), owner))
    graph.ops = ops
    graph.outputs = list(torch_ir.map_vars(tuple(graph.outputs), lambda v: same.get(v, v)))


def _split(op: Op) -> Iterator[Op]:
    """Nothing, for an operation that is to run through ATen."""
    name = op.name.partition(".")[2].removesuffix(".default").removesuffix("_coalesced")
    if not op.name.startswith(_SPACES) or name not in _OPERATORS or op.reveals:
        return
    kind, names = _OPERATORS[name]
    attrs: dict[str, Any] = dict(zip(names.split(), op.args[1:], strict=False))
    tensors = list(vars_in(op.args[:1]))
    is_static = not list(vars_in(op.args[1:])) and Expr not in map(type, attrs.values())
    is_known = isinstance(attrs.get("group"), str) and attrs.get("op", "sum") in table.REDUCE_OPS
    is_plain = is_static and is_known
    if is_plain and len(tensors) == len(op.results) and all(x.is_generated for x in tensors):
        for x, result in zip(tensors, op.results, strict=True):
            part = op.related(COLLECTIVE, (x,), [result], "phase", "recompute", "only_for")
            yield replace(part, attrs={"kind": kind, **attrs, **part.attrs})


def _has_effects(op: Op) -> bool:
    return op.name == COLLECTIVE or bool(op.effects or op.writes)


def _backward(graph: Function) -> set[Op]:
    """The operations that neither the forward's results nor its effects need."""
    if graph.forward_outputs is None:
        return set()
    makers = {var: op for op in graph.ops for var in op.results}

    def producers(args: Sequence[Any]) -> list[Op]:
        return [makers[var] for var in vars_in(tuple(args)) if var in makers]

    pinned = [op for op in graph.ops if op.reveals or (_has_effects(op) and op.phase != "backward")]
    pinned += producers(graph.outputs[: graph.forward_outputs])
    return set(graph.ops) - ordering.reachable(pinned, lambda op: producers(op.args))


def _repeat_checkpointed(graph: Function, backward: set[Op]) -> None:
    """Partitioning cannot choose this: it weighs local sizes, and so ranks might disagree."""
    position = {op: i for i, op in enumerate(graph.ops)}
    makers: dict[Var, Op] = {}  # of the values that the backward may get anew
    awaited: dict[Var, set[Op]] = {}  # for each, the collectives that must be repeated first
    repeated: set[Op] = set()
    again: dict[Var, Var] = {}
    ops: list[Op] = []

    def redirect(args: tuple[Any, ...]) -> Any:
        return torch_ir.map_vars(args, lambda var: again.get(var, var))

    def unrepeated(op: Op) -> list[Op]:
        wanted = (x for x in vars_in(op.args) if x in makers and x not in again)
        return [makers[x] for x in wanted if awaited[x] <= repeated]

    for op in graph.ops:
        if op.name == torch_ir.RECOMPUTE:
            repeated.update(*(awaited.get(x, ()) for x in vars_in(op.args)))
        if op in backward:
            missing = ordering.reachable(unrepeated(op), unrepeated)
            for old in sorted(missing, key=position.__getitem__):
                new = old.clone(args=redirect(old.args), recompute=None)
                if _communicates(old):
                    new.phase = "backward"
                    new.only_for = old.only_for if op.only_for is None else op.only_for
                again.update((var, replace(var)) for var in old.results if var)
                new.results = [var and again[var] for var in old.results]
                ops.append(new)
            op.args = redirect(op.args)
        elif op.recompute == "must" and not op.reveals:
            behind = set[Op]().union(*(awaited.get(x, ()) for x in vars_in(op.args)))
            if _communicates(op):
                behind.add(op)
            if behind and (_communicates(op) or not _has_effects(op)):
                makers.update(dict.fromkeys(filter(None, op.results), op))
                awaited.update(dict.fromkeys(filter(None, op.results), behind))
        if op.name != torch_ir.RECOMPUTE:
            ops.append(op)
    graph.ops = ops


def _communicates(op: Op) -> bool:
    return op.name == COLLECTIVE or op.name.startswith(_SPACES)


def _number(graph: Function) -> None:
    """Sets of collectives are the masks of a `Dag`. `needs` leaves out what the rest implies."""
    dag, sources = ordering.Dag[int](), dict[Var | None, int]()
    before_all = before_effects = 0  # what every later operation waits for, or every effect
    for op in graph.ops:
        mask = before_all
        for var in vars_in(op.args):
            mask |= sources.get(var, 0)
        if op.name == COLLECTIVE:
            number, needs = len(dag.items), dag.frontier(mask)
            op.attrs |= {"number": number, "needs": tuple(sorted(needs))}
            dag.add(number, needs)
            mask |= dag.bits[number]
        elif effects.is_fence(op):
            mask = before_all = before_effects = (1 << len(dag.items)) - 1
        elif op.effects:
            mask = before_effects = mask | before_effects
        if op.reveals:
            before_all = mask
        sources.update(dict.fromkeys(op.results, mask))
