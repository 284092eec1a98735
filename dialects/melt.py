"""The operations of the `melt` dialect.

Values are immutable tensors. An *index map* has one size expression for each axis of the tensor
that it addresses, in terms of d0, d1, ..., the index of the element being computed.

Optional attributes of any operation:

    phase = "forward" | "backward"     the half of a joint graph that it must run in
    recompute = "must" | "never"       what an activation checkpoint asks of its results
    may_fail                           eager might raise here, so it runs whole and keeps its place
                                       among the effects; `= "backward"` in a joint graph's backward

`ext` reads the annotations below as objects, so this module cannot postpone their evaluation.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects import torch as torch_dialect

from . import mixed_types, serialize, verifiers
from .diagnostics import Diagnostic
from .encoding import Melt, ObjectType

# Each operation lookup first tries this import, and a failure is slow and is not remembered.
sys.modules["torch_mlir.dialects.melt"] = sys.modules[__name__]

Tensor = ir.RankedTensorType


def _hook(check: Callable[[ir.Operation], None]) -> Callable[[ir.OpView], bool]:
    """A verifier as MLIR calls it. No exception may unwind through MLIR."""

    def hook(op: ir.OpView) -> bool:
        try:
            with op.context:
                check(op.operation)
            return True
        except (ValueError, Diagnostic) as error:
            op.location.emit_error(f"'{op.operation.name}' op {error}")
        except Exception as error:
            op.location.emit_error(f"'{op.operation.name}' op is malformed: {error!r}")
        return False

    return hook


def _before_irdl(op: ir.Operation) -> None:
    parent = op.parent
    if parent is not None and parent.name == "melt.fusion":
        mixed_types.restore(parent)  # now, since its second hook does not run if this op is invalid
    elif parent is not None and op.name == "melt.yield":
        raise ValueError("must end a 'melt.fusion'")
    mixed_types.hide(op)


def _after_irdl(op: ir.Operation) -> None:
    mixed_types.restore(op)
    if op.name != "melt.yield":
        reader = serialize.Reader()
        node = reader.node(op, [reader.value(operand) for operand in op.operands])
        if node.op == "fusion":
            node.body = reader.body(op)
        verifiers.verify(node)


class _Verified(Melt.Operation):
    verify_invariants = staticmethod(_hook(_before_irdl))
    verify_region_invariants = staticmethod(_hook(_after_irdl))


class ConstantOp(_Verified, name="constant", traits=[ext.Pure]):
    """Every element is `value`, rounded to the element type."""

    out: ext.Result[Tensor]
    value: Any


class IotaOp(_Verified, name="iota", traits=[ext.Pure]):
    """Each element is the size expression `expr` of its own index."""

    out: ext.Result[Tensor]
    expr: ir.StringAttr | ir.IntegerAttr


class ElementwiseOp(_Verified, name="elementwise", traits=[ext.Pure]):
    """`fn`, a row of `table.FUNCTIONS`, of operands that have the result's shape."""

    out: ext.Result[Tensor]
    fn: ir.StringAttr
    inputs: Sequence[ext.Operand[Tensor]]


class CastOp(_Verified, name="cast", traits=[ext.Pure]):
    """Converts each element as torch does. A narrower float always rounds."""

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class BitcastOp(_Verified, name="bitcast", traits=[ext.Pure]):
    """Reads the bits of each element as another type of the same width."""

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class RandomOp(_Verified, name="random", traits=[ext.Pure]):
    """Uniform in [0, 1): Philox of `seed`, `stream` and the element's row-major position."""

    out: ext.Result[Tensor]
    stream: ir.IntegerAttr
    seed: ext.Operand[Tensor]


class DrawOp(_Verified, name="draw"):
    """The next `count` words of torch's default CPU generator, as a vector of ui32.

    With `threshold` it takes two words for each of `count` bits, packed as by `pack_bits`. A bit is
    set if the low 53 bits of its words are below that. Once memory is planned, an operand says
    where the result is written.
    """

    out: ext.Result[Tensor]
    count: ir.StringAttr | ir.IntegerAttr
    destination: Sequence[ext.Operand[Tensor]]


class ViewOp(_Verified, name="view", traits=[ext.Pure]):
    """`input[map]`, which is in bounds: a permutation, broadcast, slice, diagonal or window."""

    out: ext.Result[Tensor]
    map: ir.ArrayAttr
    input: ext.Operand[Tensor]


class ReshapeOp(_Verified, name="reshape", traits=[ext.Pure]):
    """The same elements in row-major order, under another shape."""

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class PadOp(_Verified, name="pad", traits=[ext.Pure]):
    """`input[map]` where that is in bounds, and `value` elsewhere."""

    out: ext.Result[Tensor]
    map: ir.ArrayAttr
    value: Any
    input: ext.Operand[Tensor]


class ConcatOp(_Verified, name="concat", traits=[ext.Pure]):
    """The operands one after another along `axis`."""

    out: ext.Result[Tensor]
    axis: ir.IntegerAttr
    inputs: Sequence[ext.Operand[Tensor]]


class GatherOp(_Verified, name="gather", traits=[ext.Pure]):
    """`source[map]`, with the source first and then index tensors of the result's shape.

    An entry of the map that is `i0`, `i1`, ... takes that index tensor's element, which raises
    unless it is within the axis. Negative indices do not wrap.
    """

    out: ext.Result[Tensor]
    map: ir.ArrayAttr
    inputs: Sequence[ext.Operand[Tensor]]


class ScatterOp(_Verified, name="scatter", traits=[ext.Pure]):
    """`base` with each element of `source` put at `map`; then index tensors, as for a gather.

    `combine` is "set" or "add". The map is in terms of the source's index.
    """

    out: ext.Result[Tensor]
    map: ir.ArrayAttr
    combine: ir.StringAttr
    inputs: Sequence[ext.Operand[Tensor]]


class ReduceOp(_Verified, name="reduce", traits=[ext.Pure]):
    """Folds `axes` to size 1 by `kind`, a row of `table.REDUCTIONS`.

    With the unit attribute `partial`, the results have one more axis, in front. Each element of
    the operand goes into one position along it; which one is for the kernel to choose.
    """

    outs: Sequence[ext.Result[Tensor]]
    kind: ir.StringAttr
    axes: ir.ArrayAttr
    input: ext.Operand[Tensor]


class PackBitsOp(_Verified, name="pack_bits", traits=[ext.Pure]):
    """A vector of i1 as bytes: bit k of byte j is element 8*j + k."""

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class UnpackBitsOp(_Verified, name="unpack_bits", traits=[ext.Pure]):
    """The inverse of `pack_bits`."""

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class PlaceOp(_Verified, name="place", traits=[ext.Pure]):
    """Its operand, in memory with the strides of the result's type. Copies only if it must.

    With `owner = n` the result shares storage with no argument and with no other owner's. With
    `order` it is a copy, which nests its axes so, slowest first.
    """

    out: ext.Result[Tensor]
    input: ext.Operand[Tensor]


class AliasOp(_Verified, name="alias", traits=[ext.Pure]):
    """The operand's memory from `offset` elements on, with the result's sizes and strides."""

    out: ext.Result[Tensor]
    offset: ir.StringAttr | ir.IntegerAttr
    input: ext.Operand[Tensor]


class GlobalOp(_Verified, name="global", traits=[ext.Pure]):
    """The constant tensor that the runtime knows as `key`."""

    out: ext.Result[Tensor]
    key: ir.StringAttr


class SizeOp(_Verified, name="size", traits=[ext.Pure]):
    """The Python integer that its type states."""

    out: ext.Result[ObjectType]


class CallOp(_Verified, name="call"):
    """`torch.ops.<target>(*args, **kwargs)`, whose flattened results are this op's.

    `args` and `kwargs` hold literals and tagged entries such as `{torch.operand = 0}`. Tensor
    operands are in memory: arguments, or results of `place`, `alias`, `global` or `call`.

    results = [0, 2]     which of the flattened results these are, if not all of them
    effects = "random" | "ordered"     it runs exactly once, in order with others that have effects
    columns = 1024       a matrix product into `out` that runs as products of so many columns
    writes = [1]         it overwrites (copies of) these operands, which follow its results
    """

    outs: Sequence[ext.Result[Any]]
    target: ir.StringAttr
    args: ir.ArrayAttr
    inputs: Sequence[ext.Operand[Any]]


class StoreOp(_Verified, name="store"):
    """Overwrites an argument. Later operations that take the argument get its old value."""

    argument: ext.Operand[Tensor]
    value: ext.Operand[Tensor]


class CollectiveOp(_Verified, name="collective"):
    """The result of communicating with the process group named `group`, in row-major memory.

    `kind` is a row of `table.COLLECTIVES`, which names the other attributes that it needs:

    op = "sum"           how it reduces
    ranks = 2            the size of the group; shares lie one after another along the first axis
    root = 0             the rank in the group that broadcasts
    sends, receives      how many rows go to each rank, and come from each

    All ranks give it the same `number`. `needs` are the numbers of those that it depends on.
    It runs exactly once, even if this rank ignores its result. But in a backward, `only_for` may
    list tangents: if all of those are missing, nothing is sent, and the result is undefined.
    """

    out: ext.Result[Tensor]
    kind: ir.StringAttr
    group: ir.StringAttr
    number: ir.IntegerAttr
    needs: ir.ArrayAttr
    input: ext.Operand[Tensor]


class StartOp(_Verified, name="start"):
    """Begins a collective, which has the same attributes, on a tensor in row-major memory.

    Once memory is planned, the last operand is where the result is written; a kind that works in
    place has only that one. `bucket` counts the collectives that share the message. With `direct`,
    the runtime may send other messages than eager would.
    """

    token: ext.Result[Any]
    kind: ir.StringAttr
    group: ir.StringAttr
    inputs: Sequence[ext.Operand[Tensor]]


class WaitOp(_Verified, name="wait"):
    """The result of the start whose token it takes. Each start has exactly one wait.

    Once memory is planned it also takes the start's operands, which keeps them alive. Between the
    two, nothing may overwrite those, or read the one that is being written.
    """

    out: ext.Result[Tensor]
    inputs: Sequence[ext.Operand[Any]]


class BucketOp(_Verified, name="bucket"):
    """Matrices side by side in memory, from the columns `offsets` on, so all have its strides.

    Planning has them computed there, and adds that memory as a last operand.
    """

    out: ext.Result[Tensor]
    offsets: ir.ArrayAttr
    inputs: Sequence[ext.Operand[Tensor]]


class AssumeOp(_Verified, name="assume"):
    """The function is right only while none of `sizes` is negative, and raises otherwise."""

    sizes: ir.ArrayAttr


class YieldOp(_Verified, name="yield", traits=[ir.IsTerminatorTrait, ext.Pure]):
    """Ends a fusion."""

    values: Sequence[ext.Operand[Tensor]]


class FusionOp(_Verified, name="fusion", traits=[ir.IsIsolatedFromAboveTrait]):
    """One kernel. Its block has an argument for each tensor that it reads.

    Once memory is planned, one more operand for each result says where that result is written.
    """

    outs: Sequence[ext.Result[Tensor]]
    inputs: Sequence[ext.Operand[Tensor]]
    body: ext.Region


class EmptyOp(_Verified, name="empty"):
    """Memory for a result: new, or that of the operand, which nothing reads any more."""

    out: ext.Result[Tensor]
    reused: Sequence[ext.Operand[Tensor]]


class LaunchOp(_Verified, name="launch"):
    """Runs the generated `kernel` on its operands and `sizes`; the last operands are its results.

    `limits` are sizes that must be below 2^31 for the kernel's 32-bit indices to be right.
    With `effects = "random"` it is also given the state of torch's default CPU generator.
    """

    outs: Sequence[ext.Result[Tensor]]
    kernel: ir.StringAttr
    sizes: ir.ArrayAttr
    inputs: Sequence[ext.Operand[Tensor]]


class FreeOp(_Verified, name="free"):
    """Drops the program's reference to its operands."""

    inputs: Sequence[ext.Operand[Any]]


@contextlib.contextmanager
def new_context() -> Iterator[ir.Context]:
    """Enter a fresh context in which `melt` and `torch` are known."""
    with ir.Context(load_on_create_dialects=["func", "irdl"]) as context, ir.Location.unknown():
        context.enable_multithreading(False)  # verifiers and passes are Python
        torch_dialect.register_dialect(context)
        Melt.load()
        yield context
