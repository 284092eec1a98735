"""A thread's coordinates, and shuffles between the threads of a warp."""

from torch_mlir import ir

from ...dialects.dtypes import I32, U32, U64
from ...dialects.machines.gpus import WARP
from ..emitter.casts import cast
from ..emitter.lanes import Emitter, Lanes


def coordinate(emit: Emitter, name: str) -> Lanes:
    """The result of `gpu.thread_id` or `gpu.block_id`."""
    op = emit.op(name, [ir.IndexType.get()], [], dimension=ir.Attribute.parse("#gpu<dim x>"))
    return emit.build("arith.index_castui", I32, 1, [op.result])


def shuffle(x: Lanes, distance: int, group: int = WARP) -> Lanes:
    """The value in the thread whose number differs by the bit `distance`.

    Every thread of the aligned `group` that holds both must get here.
    """
    emit, dtype = x.emit, x.dtype
    if x.width > 1:
        return emit.pack([shuffle(emit.extract(x, i), distance, group) for i in range(x.width)])
    if dtype.bits == 64:
        whole = x.view(U64)
        words = (shuffle(cast(half, U32), distance, group) for half in (whole, whole >> 32))
        low, high = (cast(half, U64) for half in words)
        return (high << 32 | low).view(dtype)
    members = emit.constant((1 << group) - 1, I32)
    if group < WARP:
        members <<= coordinate(emit, "gpu.thread_id") & WARP - group
    word = x.view(U32) if dtype.is_float else cast(x, U32)
    operands = [members, word, emit.constant(distance, I32), emit.constant(WARP - 1, I32)]
    kind = ir.Attribute.parse("#nvvm<shfl_kind bfly>")
    word = emit.build("nvvm.shfl.sync", U32, 1, [operand.ir for operand in operands], kind=kind)
    return word.view(dtype) if dtype.is_float else cast(word, dtype)
