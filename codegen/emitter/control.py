"""Loops, branches and pointers, as Python control flow around an `Emitter`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch_mlir import ir
from torch_mlir.dialects import llvm

from ...dialects.dtypes import I64, DType
from .lanes import Emitter, Lanes

Bound = Lanes | int
_DYNAMIC_INDEX = -(2**31)  # how llvm.getelementptr says that an index is an operand


def loop(
    emit: Emitter,
    dtype: DType,
    bounds: tuple[Bound, Bound, Bound],
    body: Callable[[Lanes, list[Lanes]], Sequence[Lanes] | None],
    carried: Sequence[Lanes] = (),
) -> list[Lanes]:
    """`for i in range(*bounds): carried = body(i, carried)`. A single trip needs no loop."""
    start, stop, step = (x if isinstance(x, Lanes) else emit.constant(x, dtype) for x in bounds)
    if start.known is not None and stop.known is not None and step.known is not None:
        trips = range(int(start.known), int(stop.known), int(step.known))
        if len(trips) <= 1:
            return list((body(start, list(carried)) or ()) if trips else carried)
    types = [emit.type(x.dtype, x.width) for x in carried]
    op = emit.op("scf.for", types, [x.ir for x in (start, stop, step, *carried)], regions=1)
    block = op.regions[0].blocks.append(emit.type(dtype), *types)
    with ir.InsertionPoint(block):
        index, *arguments = block.arguments
        results = body(emit.wrap(index, dtype), _like(arguments, carried)) or ()
        widened = [emit.splat(x, old.width) for x, old in zip(results, carried, strict=True)]
        emit.op("scf.yield", [], [x.ir for x in widened])
    return _like(list(op.results), carried)


def repeat(
    carried: Sequence[Lanes],
    is_running: Callable[..., Lanes],
    body: Callable[..., Sequence[Lanes]],
) -> list[Lanes]:
    """`while is_running(*carried): carried = body(*carried)`, for each lane on its own."""
    emit = carried[0].emit
    types = [emit.type(x.dtype, x.width) for x in carried]
    op = emit.op("scf.while", types, [x.ir for x in carried], regions=2)
    test, step = (r.blocks.append(*types, arg_locs=[op.location] * len(types)) for r in op.regions)
    with ir.InsertionPoint(test):
        goes_on = emit.any(is_running(*_like(list(test.arguments), carried)))
        emit.op("scf.condition", [], [goes_on.ir, *test.arguments])
    with ir.InsertionPoint(step):
        before = _like(list(step.arguments), carried)
        pairs, running = zip(body(*before), before, strict=True), is_running(*before)
        emit.op("scf.yield", [], [emit.select(running, new, old).ir for new, old in pairs])
    return _like(list(op.results), carried)


def _like(values: Sequence[ir.Value], models: Sequence[Lanes]) -> list[Lanes]:
    return [x.emit.wrap(value, x.dtype, x.width) for value, x in zip(values, models, strict=True)]


@contextlib.contextmanager
def when(condition: Lanes | None) -> Iterator[None]:
    """Build what runs only if a scalar holds; with None, always."""
    if condition is None:
        yield
        return
    op = condition.emit.op("scf.if", [], [condition.ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        condition.emit.op("scf.yield", [], [])


def element_pointer(base: ir.Value, element: ir.Type, offset: Lanes) -> ir.Value:
    """`&base[offset]`; a vector of offsets gives a vector of pointers."""
    type_ = base.type if offset.width == 1 else ir.VectorType.get([offset.width], base.type)
    attrs = {
        "elem_type": ir.TypeAttr.get(element),
        "rawConstantIndices": ir.DenseI32ArrayAttr.get([_DYNAMIC_INDEX]),
    }
    return offset.emit.op("llvm.getelementptr", [type_], [base, offset.ir], attrs).result


def address_of(emit: Emitter, pointer: ir.Value) -> Lanes:
    return emit.wrap(emit.op("llvm.ptrtoint", [emit.type(I64)], [pointer]).result, I64)


def call(emit: Emitter, name: str, operands: Sequence[ir.Value], *results: ir.Type) -> ir.Operation:
    return emit.op("func.call", results, operands, {"callee": ir.FlatSymbolRefAttr.get(name)})


def pointer_type(address_space: int = 0) -> ir.Type:
    return llvm.PointerType.get(address_space)


def aligned(emit: Emitter, alignment: int) -> dict[str, ir.Attribute]:
    return {"alignment": ir.IntegerAttr.get(emit.type(I64), alignment)}
