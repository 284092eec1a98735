"""The `simplify` pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..dialects import dtypes, ops, sizes
from ..dialects.builder import Builder, constant_of, rewrite
from ..dialects.graph import Graph, Node, Tagged, Value, is_index
from ..dialects.target import Target
from .base import GraphPass

_REFOLD: dict[str, Callable[[Builder, Node, list[Value]], Value]] = {
    "view": lambda b, node, x: b.view(x[0], node.output.shape, node.attrs["map"]),
    "reshape": lambda b, node, x: b.reshape(x[0], node.output.shape),
    "pad": lambda b, node, x: b.pad(
        x[0], node.output.shape, node.attrs["map"], node.attrs["value"]
    ),
    "concat": lambda b, node, x: _as_view(b, node, x) or b.concat(x, node.attrs["axis"]),
    "cast": lambda b, node, x: b.cast(x[0], node.output.dtype),
    "elementwise": lambda b, node, x: b.elementwise(node.attrs["fn"], *x),
}


@dataclass(frozen=True)
class Simplify(GraphPass):
    """Fold views and casts, merge duplicates, drop dead code and expose work to fusion.

    It runs before layouts are assigned. Besides what `Builder` folds:

        x + scatter_add(0, y)   ->  scatter_add(x, y)     a tied embedding's gradient
        addmm(bias, a, b)       ->  mm(a, b) + bias       if kernels are all that read it
        cat(chunk(x, n, a), b)  ->  a view of x           as around an all_gather or reduce_scatter
    """

    name = "simplify"

    def transform(self, graph: Graph) -> Graph:
        users = graph.users()
        returned = set(graph.outputs)

        def only_kernels_read(value: Value) -> bool:
            return value not in returned and all(
                only_kernels_read(user.output) if user.role == "view" else user.role != "memory"
                for user in users[value]
            )

        def rule(b: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
            if node.attrs.get("fn") == "add":
                for side in (0, 1):
                    is_private = len(users[node.inputs[side]]) == 1 and inputs[0] is not inputs[1]
                    if is_private and (merged := _accumulate(b, inputs[side], inputs[1 - side])):
                        return [merged]
            if node.attrs.get("target") == "aten.addmm.default" and only_kernels_read(node.output):
                return _split_bias(b, node, inputs)
            return [_REFOLD[node.op](b, node, inputs)] if node.op in _REFOLD else None

        return rewrite(graph, rule)


def _as_view(b: Builder, node: Node, parts: list[Value]) -> Value | None:
    """Equal chunks of one tensor, joined along another axis, are a view with an axis more."""
    views = [x.node for x in parts if x.node and x.op == "view"]
    if len(views) < max(len(parts), 2) or len({(v.inputs[0], v.output.shape) for v in views}) > 1:
        return None
    (source,), shape, axis = views[0].inputs, parts[0].shape, node.attrs["axis"]
    first, second = views[0].attrs["map"], views[1].attrs["map"]
    steps = [late - early for early, late in zip(first, second, strict=True)]
    is_even = all(
        view.attrs["map"] == tuple(a + k * step for a, step in zip(first, steps, strict=True))
        for k, view in enumerate(views)
    )
    is_forward = all(sizes.is_nonnegative(step) for step in steps)
    is_whole = source.numel == node.output.numel and not any(map(is_index, sizes.symbols(*steps)))
    if not (is_even and is_forward and is_whole):
        return None
    names = sizes.dims(len(shape) + 1)
    moved = {f"d{a}": names[a + 1] for a in range(axis, len(shape))}
    index = [
        sizes.substitute(a, moved) + names[axis] * s for a, s in zip(first, steps, strict=True)
    ]
    stacked = b.view(source, (*shape[:axis], len(parts), *shape[axis:]), index)
    return b.reshape(stacked, node.output.shape)


def _accumulate(b: Builder, sparse: Value, dense: Value) -> Value | None:
    node = sparse.node
    if not node or node.attrs.get("combine") != "add" or constant_of(node.inputs[0]) != 0:
        return None
    if node.may_fail:  # it has to stay where it is
        return None
    return b.scatter(dense, node.inputs[1], node.inputs[2:], node.attrs["map"], "add")


def _split_bias(b: Builder, node: Node, inputs: list[Value]) -> list[Value] | None:
    """On the CPU, `addmm` first copies the bias into every row. On the GPU it costs nothing."""
    args, result = node.attrs["args"], node.output
    operands = [inputs[a.value] for a in args if isinstance(a, Tagged) and a.tag == "operand"]
    scales = [*args[3:], *node.attrs.get("kwargs", {}).values()]
    is_plain = len(operands) == 3 and all(scale == 1 for scale in scales)
    if Target.of(b.graph.attrs).is_gpu or not is_plain:
        return None
    if result.dtype not in (dtypes.F32, dtypes.F64):  # 16-bit products would round twice
        return None
    bias, *factors = operands
    positions = (Tagged("operand", 0), Tagged("operand", 1))
    (product,) = b.add(ops.Call(factors, [result.like()], target="aten.mm.default", args=positions))
    return [b.elementwise("add", product, b.broadcast(bias.under(ops.Place), result.shape))]
