"""What makes each `melt` operation valid. A check raises ValueError with the rest of a sentence."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from . import dtypes, sizes, table
from .graph import Node, Tagged, Value, is_index, leaves

MAX_COLLECTIVES = 1 << 20
MAX_TANGENTS = 1 << 20  # likewise


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def _same_shape(values: Sequence[Value]) -> None:
    _require(len({v.shape for v in values}) <= 1, f"needs one shape, but has {list(values)}")


def _same_dtype(values: Sequence[Value]) -> None:
    _require(len({v.dtype for v in values}) <= 1, f"needs one element type, but has {list(values)}")


def _positions(data: Any, count: int, name: str) -> None:
    is_list = type(data) is tuple and all(type(n) is int and 0 <= n < count for n in data)
    _require(is_list and len(set(data)) == len(data), f"needs distinct '{name}' below {count}")


def _literal(node: Node) -> None:
    value = node.attrs["value"]
    allowed = int | float if node.output.dtype.is_float else int
    _require(isinstance(value, allowed), f"cannot hold {value!r} in {node.output.dtype}")


def _known_indices(expressions: Sequence[sizes.Size], rank: int) -> None:
    for name in sorted(sizes.symbols(*expressions) - sizes.dim_ranges((1,) * rank).keys()):
        _require(not is_index(name), f"uses '{name}', but iterates over {rank} axes")


def _index_map(node: Node, tensor: Value, space: Value, indices: Sequence[Value] = ()) -> None:
    entries = node.attrs["map"]
    _require(len(entries) == tensor.rank, f"needs a map with {tensor.rank} entries")
    _same_dtype([tensor, space, node.output])
    _same_shape([space, *indices])
    _require(all(index.dtype.is_integer for index in indices), "needs integer indices")
    looked_up = [sizes.symbol(f"i{k}") for k in range(len(indices))]
    _known_indices([entry for entry in entries if entry not in looked_up], space.rank)
    ranges = sizes.dim_ranges(space.shape)
    for entry, size in zip(entries, tensor.shape, strict=True):
        # Only for an affine entry are the bounds reached, and so proof of a fault.
        is_affine = not any(atom.fn for atom in sizes.atoms(entry))
        if node.op != "pad" and entry not in looked_up and is_affine and 0 not in space.shape:
            low, high = sizes.bounds(entry, ranges)
            spare = [low, None if high is None else size - 1 - high]
            is_outside = any(isinstance(n, int) and n < 0 for n in spare)
            _require(not is_outside, f"index '{entry}' leaves an axis of size {size}")


def _iota(node: Node) -> None:
    _require(node.output.dtype.is_integer, "needs an integer result")
    _known_indices([node.attrs["expr"]], node.output.rank)


def _elementwise(node: Node) -> None:
    name = node.attrs["fn"]
    _require(name in table.FUNCTIONS, f"has no function {name!r}")
    function = table.FUNCTIONS[name]
    _require(len(node.inputs) == function.arity, f"{name!r} takes {function.arity} operands")
    _same_shape([*node.inputs, node.output])
    data = node.inputs[name == "where" :]
    flags = node.outputs if function.predicate else node.inputs[: name == "where"]
    _same_dtype(data if function.predicate else [*data, node.output])
    _require(all(flag.dtype is dtypes.BOOL for flag in flags), f"{name!r} needs an i1 condition")
    _require(data[0].dtype.kind in function.kinds, f"{name!r} is not defined on {data[0].dtype}")


def _bitcast(node: Node) -> None:
    _same_shape([*node.inputs, node.output])
    _require(node.inputs[0].dtype.bits == node.output.dtype.bits, "cannot change the width")


def _random(node: Node) -> None:
    seed = node.inputs[0]
    _require(seed.shape == () and seed.dtype is dtypes.I64, "needs a tensor<i64> seed")
    _require(node.output.dtype in (dtypes.F32, dtypes.F64), "gives f32 or f64")


def _draw(node: Node) -> None:
    count, threshold = node.attrs["count"], node.attrs.get("threshold", 0)
    _require(type(threshold) is int and 0 <= threshold <= 2**53, "needs a threshold from 0 to 2^53")
    _require(len(node.inputs) <= 1, "takes at most a destination")
    wanted = Value((count,), dtypes.U32)
    if "threshold" in node.attrs:
        wanted = Value((sizes.ceildiv(count, 8),), dtypes.U8)
    for x in (*node.inputs, node.output):
        is_right = (x.shape, x.dtype, x.strides) == (wanted.shape, wanted.dtype, wanted.strides)
        _require(is_right, f"needs a dense result of type {wanted}")


def _reshape(node: Node) -> None:
    _same_dtype([*node.inputs, node.output])
    gap = node.inputs[0].numel - node.output.numel  # symbolic sizes may be equal by a guard
    _require(gap == 0 or not isinstance(gap, int), "cannot change the number of elements")


def _pad(node: Node) -> None:
    _literal(node)
    _index_map(node, node.inputs[0], node.output)


def _concat(node: Node) -> None:
    axis, values = node.attrs["axis"], [*node.inputs, node.output]
    _require(node.inputs and 0 <= axis < node.output.rank, "needs operands and a valid axis")
    _same_dtype(values)
    others = {(v.rank, v.shape[:axis], v.shape[axis + 1 :]) for v in values}
    _require(len(others) == 1, f"needs shapes that differ only along axis {axis}")
    gap = sum((v.shape[axis] for v in node.inputs), start=-node.output.shape[axis])
    _require(gap == 0 or not isinstance(gap, int), "needs a result as long as its operands")


def _gather(node: Node) -> None:
    _require(node.inputs, "needs a source")
    _index_map(node, node.inputs[0], node.output, node.inputs[1:])


def _scatter(node: Node) -> None:
    _require(len(node.inputs) >= 2, "needs a base and a source")
    _require(node.attrs["combine"] in ("set", "add"), "combines by 'set' or 'add'")
    _same_shape([node.inputs[0], node.output])
    _index_map(node, node.inputs[0], node.inputs[1], node.inputs[2:])


def _reduce(node: Node) -> None:
    kind, axes, source = node.attrs["kind"], node.attrs["axes"], node.inputs[0]
    _require(kind in table.REDUCTIONS, f"has no kind {kind!r}")
    reduction = table.REDUCTIONS[kind]
    _require(len(node.outputs) == len(reduction.results), f"{kind!r} gives {reduction.results}")
    _require(source.dtype.kind in reduction.kinds, f"{kind!r} is not defined on {source.dtype}")
    is_wide = source.dtype.computed_in is source.dtype or kind in ("max", "min")
    _require(is_wide, f"{kind!r} accumulates in f32 or f64: cast first")
    _positions(axes, source.rank, "axes")
    _same_dtype([source, *node.outputs])
    _same_shape(node.outputs)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    shape = node.output.shape["partial" in node.attrs :]
    _require(shape == kept, f"needs results of shape {list(kept)}")


def _bits(mask: Value, packed: Value) -> None:
    _require(mask.rank == 1 and mask.dtype is dtypes.BOOL, "needs a vector of i1")
    wanted = (sizes.ceildiv(mask.shape[0], 8),), dtypes.U8, (1,)
    _require((packed.shape, packed.dtype, packed.strides) == wanted, "needs a ui8 for every 8 bits")


def _same_tensor(node: Node) -> None:
    _same_shape([*node.inputs, *node.outputs])
    _same_dtype([*node.inputs, *node.outputs])


def _call(node: Node) -> None:
    _require(isinstance(node.attrs.get("kwargs", {}), dict), "needs 'kwargs' to be a dictionary")
    arguments = leaves([node.attrs["args"], node.attrs.get("kwargs")])
    for tag, value in (item for item in arguments if isinstance(item, Tagged)):
        is_operand = type(value) is int and 0 <= value < len(node.inputs)
        _require(tag != "operand" or is_operand, f"has no operand {value}")
        if tag == "size":
            _require(isinstance(value, str), "needs each 'torch.size' to be a string")
            sizes.parse(value)
    writes = node.attrs.get("writes", ())
    _positions(writes, len(node.inputs), "writes")
    _require(len(writes) <= len(node.outputs), "needs a result for each operand that it writes")
    if "results" in node.attrs:
        _positions(node.attrs["results"], 2**31, "results")


def _communication(node: Node) -> None:
    attrs = node.attrs
    _require(attrs["kind"] in table.COLLECTIVES, f"has no kind {attrs['kind']!r}")
    for name in table.COLLECTIVES[attrs["kind"]].attributes:
        _require(name in attrs, f"needs the attribute '{name}'")
    _require(attrs.get("op", "sum") in table.REDUCE_OPS, f"cannot reduce by {attrs.get('op')!r}")
    for name, least in (("ranks", 1), ("root", 0)):
        number = attrs.get(name, least)
        _require(type(number) is int and number >= least, f"needs '{name}' to be at least {least}")
    _positions(attrs.get("only_for", ()), MAX_TANGENTS, "only_for")
    for value in node.inputs:
        _require(_is_row_major(value), "needs its tensors in row-major memory")


def _is_row_major(value: Value) -> bool:
    triples = zip(value.shape, value.strides, sizes.row_major(value.shape), strict=True)
    return 0 in value.shape or all(size == 1 or a == b for size, a, b in triples)


def _received(attrs: dict[str, Any], sent: Value, result: Value) -> None:
    _same_dtype([sent, result])
    _require(_is_row_major(result), "needs its tensors in row-major memory")
    ranks = {attrs["kind"]: attrs.get("ranks", 1)}
    gap = sent.numel * ranks.get("all_gather", 1) - result.numel * ranks.get("reduce_scatter", 1)
    is_right = gap == 0 or not isinstance(gap, int) or not table.COLLECTIVES[attrs["kind"]].is_even
    _require(is_right, f"cannot make {result} of {sent} by {attrs['kind']!r}")


def _collective(node: Node) -> None:
    _communication(node)
    _received(node.attrs, node.inputs[0], node.output)
    _require(
        0 <= node.attrs["number"] < MAX_COLLECTIVES, f"needs a 'number' below {MAX_COLLECTIVES}"
    )
    _positions(node.attrs["needs"], node.attrs["number"], "needs")


def _start(node: Node) -> None:
    _require(1 <= len(node.inputs) <= 2, "takes a tensor and at most one destination")
    is_typed = all(x.is_tensor for x in node.inputs) and not node.output.is_tensor
    _require(is_typed, "takes tensors and gives a token")
    _communication(node)


def _wait(node: Node) -> None:
    _require(node.inputs and not node.inputs[0].is_tensor, "takes a token first")
    _require(all(x.shape == node.output.shape for x in node.destinations), "changes its shape")


def _bucket(node: Node) -> None:
    offsets, whole = node.attrs["offsets"], node.output
    pieces = node.inputs[: len(offsets)]
    _require(len(node.inputs) - len(offsets) in (0, 1), "needs an offset for each piece")
    _same_dtype([*node.inputs, whole])
    _require(all(x.rank == 2 for x in (*pieces, whole)), "takes matrices")
    ends = tuple(itertools.accumulate((x.shape[1] for x in pieces), initial=0))
    is_tiled = (*offsets, whole.shape[1]) == ends and whole.strides == (ends[-1], 1)
    is_alike = all((x.shape[0], x.strides) == (whole.shape[0], whole.strides) for x in pieces)
    _require(is_tiled and is_alike, "needs pieces that fill its memory, side by side")


def _fusion(node: Node) -> None:
    body = node.body
    assert body is not None

    def types(values: Sequence[Value]) -> list[tuple[Any, ...]]:
        return [(v.shape, v.dtype, v.strides) for v in values]

    read, destinations = node.inputs[: len(body.inputs)], node.inputs[len(body.inputs) :]
    _require(types(read) == types(body.inputs), "needs a block argument of each operand's type")
    _require(types(body.outputs) == types(node.outputs), "must yield its results' types")
    is_planned = types(destinations) == types(node.outputs)
    _require(not destinations or is_planned, "needs a destination of each result's type")
    for inner in body.nodes:
        is_kernel_work = inner.role in ("view", "compute", "root") or inner.op == "place"
        _require(is_kernel_work, f"cannot hold 'melt.{inner.op}'")


_CHECKS: dict[str, Callable[[Node], None]] = {
    "constant": _literal,
    "iota": _iota,
    "elementwise": _elementwise,
    "cast": lambda node: _same_shape([*node.inputs, node.output]),
    "bitcast": _bitcast,
    "random": _random,
    "draw": _draw,
    "view": lambda node: _index_map(node, node.inputs[0], node.output),
    "reshape": _reshape,
    "pad": _pad,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "pack_bits": lambda node: _bits(node.inputs[0], node.output),
    "unpack_bits": lambda node: _bits(node.output, node.inputs[0]),
    "place": _same_tensor,
    "alias": lambda node: _same_dtype([*node.inputs, node.output]),
    "size": lambda node: _require(node.output.expr is not None, "needs a size in its type"),
    "call": _call,
    "store": _same_tensor,
    "collective": _collective,
    "start": _start,
    "wait": _wait,
    "bucket": _bucket,
    "fusion": _fusion,
    "empty": lambda node: _require(len(node.inputs) <= 1, "reuses at most one tensor"),
    "launch": lambda node: _require(len(node.inputs) >= len(node.outputs), "lacks destinations"),
}


_CHOICES = {
    "phase": ("forward", "backward"),
    "recompute": ("must", "never"),
    "effects": ("random", "ordered"),
}


def verify(node: Node) -> None:
    for name, choices in _CHOICES.items():
        is_valid = node.attrs.get(name, choices[0]) in choices
        _require(is_valid, f"needs '{name}' to be {' or '.join(map(repr, choices))}")
    if node.op == "place" and "order" in node.attrs:
        _positions(node.attrs["order"], node.output.rank, "order")
        _require(len(node.attrs["order"]) == node.output.rank, "needs every axis in its 'order'")
    if node.op not in ("call", "size", "free", "start", "wait"):
        _require(all(v.is_tensor for v in (*node.inputs, *node.outputs)), "works on tensors only")
    if node.role in ("compute", "root"):
        for value in (*node.inputs, *node.outputs):
            _require(value.dtype.is_generated, f"cannot compute on {value.dtype}")
    if node.op in _CHECKS:
        _CHECKS[node.op](node)
