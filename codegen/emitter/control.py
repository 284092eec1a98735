"""Loops, branches and calls, as Python control flow around an `Emitter`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch_mlir import ir

from ...dialects.dtypes import DType
from .lanes import Emitter, Lanes
from .pointers import Pointer

Bound = Lanes | int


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


def opaque(x: Lanes) -> Lanes:
    """The same integer, of which LLVM knows nothing.

    Its strength reduction would express each address of an inner loop through all the loops around
    it. In a deep nest that takes longer than the rest of code generation, and gains nothing.
    """
    texts = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=r,0")}
    return (
        x if x.known is not None else x.emit.build("llvm.inline_asm", x.dtype, 1, [x.ir], **texts)
    )


def while_(
    carried: Sequence[Lanes],
    goes_on: Callable[..., Lanes],
    body: Callable[..., Sequence[Lanes]],
) -> list[Lanes]:
    """`while goes_on(*carried): carried = body(*carried)`, where that gives a scalar."""
    emit = carried[0].emit
    types = [emit.type(x.dtype, x.width) for x in carried]
    op = emit.op("scf.while", types, [x.ir for x in carried], regions=2)
    test, step = (r.blocks.append(*types, arg_locs=[op.location] * len(types)) for r in op.regions)
    with ir.InsertionPoint(test):
        condition = goes_on(*_like(list(test.arguments), carried))
        emit.op("scf.condition", [], [condition.ir, *test.arguments])
    with ir.InsertionPoint(step):
        emit.op("scf.yield", [], [x.ir for x in body(*_like(list(step.arguments), carried))])
    return _like(list(op.results), carried)


def repeat(
    carried: Sequence[Lanes],
    is_running: Callable[..., Lanes],
    body: Callable[..., Sequence[Lanes]],
) -> list[Lanes]:
    """The same, for each lane on its own."""
    emit = carried[0].emit

    def step(*before: Lanes) -> list[Lanes]:
        pairs, running = zip(body(*before), before, strict=True), is_running(*before)
        return [emit.select(running, new, old) for new, old in pairs]

    return while_(carried, lambda *state: emit.any(is_running(*state)), step)


def choose(
    condition: Lanes, models: Sequence[Lanes], *sides: Callable[[], Sequence[Lanes]]
) -> list[Lanes]:
    """What the first side builds if a scalar holds, and else the second, typed like `models`."""
    emit = condition.emit
    types = [emit.type(x.dtype, x.width) for x in models]
    first, second = sides
    yielding = lambda: [x.ir for x in first()], lambda: [x.ir for x in second()]
    return _like(emit.branch(condition, types, *yielding), models)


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


def call(name: str, operands: Sequence[Lanes | Pointer], *results: ir.Type) -> ir.Operation:
    attrs = {"callee": ir.FlatSymbolRefAttr.get(name)}
    return ir.Operation.create("func.call", results, [x.ir for x in operands], attrs)
