"""The instructions that feed and run the tensor cores of sm_80 and later.

A warp multiplies 16x16 by 16x8 floats of 16 bits, and adds the product to 16x8 f32. Each matrix is
spread over the warp as a *fragment*. Of every 8x8 piece, lane `l` has row `l // 4`, and there the
columns `2 * (l % 4)` and the next. Two 16-bit elements share a register.
"""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import llvm

from ...dialects import encoding
from ...dialects.dtypes import F16, F32, I32, DType
from ...dialects.machines.gpus import VECTOR_BYTES
from ..emitter.lanes import Emitter, Lanes
from ..emitter.pointers import Pointer

SIDE = 16  # the rows and the inner axis of one product
PIECE = 8  # the side of a piece, whose row is one vector of 16 bytes


def _fields(emit: Emitter, struct: ir.Value, dtype: DType) -> list[Lanes]:
    places = (ir.DenseI64ArrayAttr.get([i]) for i in range(4))
    return [emit.build("llvm.extractvalue", dtype, 1, [struct], position=at) for at in places]


def _four(emit: Emitter, dtype: DType) -> ir.Type:
    return llvm.StructType.get_literal([emit.type(dtype)] * 4)


def load_pieces(row: Pointer, is_turned: bool = False) -> list[Lanes]:
    """Four pieces from shared memory. Lane `l` points to row `l % 8` of piece `l // 8`."""
    emit = row.emit
    op = emit.op(
        "nvvm.ldmatrix",
        [_four(emit, I32)],
        [row.ir],
        num=emit.attribute(4, I32),
        layout=ir.Attribute.parse(f"#nvvm.mma_layout<{'col' if is_turned else 'row'}>"),
        shape=ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
        eltType=ir.Attribute.parse("#nvvm.ld_st_matrix_elt_type<b16>"),
    )
    return _fields(emit, op.result, I32)


def multiply(
    dtype: DType, lhs: Sequence[Lanes], rhs: Sequence[Lanes], sums: Sequence[Lanes]
) -> list[Lanes]:
    """`sums + lhs @ rhs.T`. The pieces of `lhs` go down first, and those of `rhs` across."""
    emit, factors = sums[0].emit, [x.ir for x in (*lhs, *rhs)]
    if dtype is F16:  # LLVM takes pairs of bf16 as integers, but not these
        factors = [emit.op("llvm.bitcast", [_pair_type(dtype)], [x]).result for x in factors]
    element = ir.Attribute.parse(f"#nvvm.mma_type<{dtype.name}>")
    op = emit.op(
        "nvvm.mma.sync",
        [_four(emit, F32)],
        [*factors, *(x.ir for x in sums)],
        layoutA=ir.Attribute.parse("#nvvm.mma_layout<row>"),
        layoutB=ir.Attribute.parse("#nvvm.mma_layout<col>"),
        multiplicandAPtxType=element,
        multiplicandBPtxType=element,
        shape=ir.Attribute.parse("#nvvm.shape<m = 16, n = 8, k = 16>"),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([4, 2, 4]),
    )
    return _fields(emit, op.result, F32)


def _pair_type(dtype: DType) -> ir.Type:
    return ir.VectorType.get([2], encoding.element_type(dtype))


def rounded_pair(dtype: DType, first: Lanes, second: Lanes) -> Lanes:
    """Two f32 as one register of a fragment."""
    emit = first.emit
    pair = emit.op("arith.truncf", [_pair_type(dtype)], [emit.pack([first, second]).ir])
    return emit.build("llvm.bitcast", I32, 1, [pair.result])


def start_copy(target: Pointer, source: Pointer, exists: Lanes | None) -> None:
    """Of a vector, from global into shared memory. One that does not exist arrives as zeros."""
    emit, operands = target.emit, [target.ir, source.ir]
    if exists is not None:
        operands.append(emit.select(exists, emit.constant(VECTOR_BYTES, I32), 0).ir)
    emit.op(
        "nvvm.cp.async.shared.global",
        [],
        operands,
        size=emit.attribute(VECTOR_BYTES, I32),
        modifier=ir.Attribute.parse("#nvvm<load_cache_modifier cg>"),  # past the first cache
    )


def commit_copies(emit: Emitter) -> None:
    emit.op("nvvm.cp.async.commit.group", [], [])


def wait_for_copies(emit: Emitter) -> None:
    """For those that this thread has committed. The others see them after a barrier."""
    emit.op("nvvm.cp.async.wait.group", [], [], n=emit.attribute(0, I32))
