"""The `number-collectives` pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from ...dialects import table, torch_ir
from ...dialects.sizes import Expr
from ...dialects.torch_ir import COLLECTIVE, Function, Op, Var, serialize, vars_in
from .. import functionalize
from ..analysis import ordering
from ..base import Pass

_SPACES = ("_c10d_functional.", "_c10d_functional_autograd.")
_WAIT = "_c10d_functional.wait_tensor.default"
_INHERITED = ("phase", "recompute", "only_for")  # attributes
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

    It needs a functionalized function, and runs before any folding: a rank whose shard is empty
    loses dependences that the others keep. At a `remelt.recompute`, the backward repeats the
    collectives of a checkpoint, and from then on what it needs of all that follows from them. An
    operator that might communicate on its own, such as a custom one, counts as depending on all
    collectives before it, and all later ones on it. A coalesced collective is one message, and so
    stays a call, unless `bucket` lets it be split.

        %a = all_reduce %x, "sum", "0"         %b = remelt.collective %x {number = 0, needs = []}
        %b = wait_tensor %a              =>    %d = remelt.collective %b {number = 1, needs = [0]}
        %c = all_reduce %b, "max", "0"
        %d = wait_tensor %c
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
                if table.is_unknown(op.name) and "aliases" not in op.attrs:
                    phase = {"phase": "backward"} if op in backward else {}
                    op.attrs = {"effects": "ordered"} | phase | op.attrs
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
        for new in [op] if is_whole else list(_split(op)) or [op]:
            ops.append(new)
            if owner := maker if "aliases" in new.attrs else new:
                makers.update(dict.fromkeys(filter(None, new.results), owner))
    graph.ops = ops
    graph.outputs = list(torch_ir.map_vars(tuple(graph.outputs), lambda v: same.get(v, v)))


def _split(op: Op) -> Iterator[Op]:
    """Nothing, for an operation that is to run through ATen."""
    name = op.name.partition(".")[2].removesuffix(".default").removesuffix("_coalesced")
    if not op.name.startswith(_SPACES) or name not in _OPERATORS or "reveals" in op.attrs:
        return
    kind, names = _OPERATORS[name]
    attrs: dict[str, Any] = dict(zip(names.split(), op.args[1:], strict=False))
    tensors = list(vars_in(op.args[:1]))
    is_plain = not list(vars_in(op.args[1:])) and isinstance(attrs.get("group"), str)
    is_plain &= attrs.get("op", "sum") in table.REDUCE_OPS and Expr not in map(type, attrs.values())
    if is_plain and len(tensors) == len(op.results) and all(x.is_generated for x in tensors):
        attrs |= {key: data for key, data in op.attrs.items() if key in _INHERITED}
        for x, result in zip(tensors, op.results, strict=True):
            yield Op(COLLECTIVE, (x,), [result], {"kind": kind, **attrs}, op.loc)


def _has_effects(op: Op) -> bool:
    return op.name == COLLECTIVE or "effects" in op.attrs or "writes" in op.attrs


def _backward(graph: Function) -> set[Op]:
    """The operations that neither the forward's results nor its effects need."""
    if "forward_outputs" not in graph.attrs:
        return set()
    needed, found = set(vars_in(tuple(graph.outputs[: graph.attrs["forward_outputs"]]))), set()
    for op in reversed(graph.ops):
        is_pinned = _has_effects(op) and op.attrs.get("phase") != "backward"
        if is_pinned or "reveals" in op.attrs or not needed.isdisjoint(op.results):
            needed.update(vars_in(op.args))
        else:
            found.add(op)
    return found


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
                attrs = {key: data for key, data in old.attrs.items() if key != "recompute"}
                if _communicates(old):
                    attrs |= {key: data for key, data in op.attrs.items() if key == "only_for"}
                    attrs["phase"] = "backward"
                ops.append(Op(old.name, redirect(old.args), [], attrs, old.loc))
                again.update((var, replace(var)) for var in old.results if var)
                ops[-1].results = [var and again[var] for var in old.results]
            op.args = redirect(op.args)
        elif op.attrs.get("recompute") == "must" and "reveals" not in op.attrs:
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
    """Sets of collectives are bit masks. `needs` leaves out what follows from the rest of it."""
    sources: dict[Var, int] = {}
    ancestors: list[int] = []
    before_all = before_effects = 0  # what every later operation waits for, or every effect
    for op in graph.ops:
        found = before_all
        for var in vars_in(op.args):
            found |= sources.get(var, 0)
        if op.name == COLLECTIVE:
            needs, left = [], found
            while left:
                needs.append(left.bit_length() - 1)
                left &= ~(1 << needs[-1] | ancestors[needs[-1]])
            op.attrs |= {"number": len(ancestors), "needs": tuple(reversed(needs))}
            ancestors.append(found)
            found |= 1 << op.attrs["number"]
        elif "effects" in op.attrs:
            if table.is_unknown(op.name):
                found = before_all = (1 << len(ancestors)) - 1
            found = before_effects = found | before_effects
        if "reveals" in op.attrs:
            before_all = found
        sources.update(dict.fromkeys(filter(None, op.results), found))
