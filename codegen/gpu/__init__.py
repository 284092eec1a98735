"""Maps loop nests onto the blocks and threads of a GPU, through the `gpu` and `nvvm` dialects.

A kernel's parameters are the address of each operand, that of the fault word, and the sizes, all
of 64 bits. Its grid and its blocks have one dimension, and each nest takes a range of the blocks.

A kernel may assume aligned operands and convenient sizes. It then has a twin, `<name>_general`,
which assumes nothing. The launch says:

    shape      blocks, threads in a block, and bytes of shared memory
    aligned    the operands whose addresses must be multiples of 16
    zeros      sizes that must be 0, such as `s1 % 4`
    general    the twin's shape
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from ...dialects import sizes
from ...dialects.dtypes import I32, I64
from ...dialects.sizes import Size
from ...dialects.target import Target
from ..emitter import control
from ..emitter.lanes import Emitter
from ..emitter.scope import Scope
from ..nests.loops import Nest
from . import mapping
from .block import Block
from .mapping import Assumptions
from .memory import GpuMemory
from .pointwise import build_pointwise
from .reductions import Reduction

Wired = Sequence[tuple[Nest, Sequence[int]]]
GLOBAL_SPACE = 1


class GpuKernels:
    """Adds kernels to a `gpu.module`, which it makes with the first of them."""

    def __init__(self, module: ir.Operation, target: Target) -> None:
        self.module, self.target = module, target
        self.body: ir.Block | None = None

    def _unit(self) -> ir.Block:
        if self.body is None:
            outer = self.module.regions[0].blocks[0]
            count = sum(op.operation.name == "gpu.module" for op in outer)
            attrs = {"sym_name": ir.StringAttr.get(f"kernels{count or ''}")}
            with ir.InsertionPoint(outer):
                unit = ir.Operation.create("gpu.module", attributes=attrs, regions=1)
            self.body = unit.regions[0].blocks.append()
            with ir.InsertionPoint(self.body):
                Block.declare()
        return self.body

    def add(self, name: str, nests: Wired, operands: int, symbols: list[str]) -> dict[str, Any]:
        """Build the kernel `name` and its twin; return what the launch must know."""
        assumed = Assumptions(is_allowed=True)
        launch: dict[str, Any] = {"shape": self._kernel(name, nests, operands, symbols, assumed)}
        aligned = {i for nest, positions in nests for i in assumed.operands(nest, positions)}
        if aligned or assumed.zeros or assumed.much_shared_memory:
            nothing = Assumptions(is_allowed=False)
            launch["general"] = self._kernel(f"{name}_general", nests, operands, symbols, nothing)
            launch |= {"aligned": tuple(sorted(aligned)), "zeros": tuple(assumed.zeros)}
        return launch

    def _kernel(
        self, name: str, nests: Wired, operands: int, symbols: list[str], assumed: Assumptions
    ) -> tuple[Size, int, Size]:
        fixed = mapping.THREADS if len(nests) > 1 else None
        chosen = [mapping.choose(nest, self.target, assumed, fixed) for nest, _ in nests]
        entry = self._function(name, operands + 1, len(symbols), chosen[0].threads)
        first: Size = 0
        shared: Size = 0
        with ir.InsertionPoint(entry):
            emit, arguments = Emitter(self.target, entry), list(entry.arguments)
            given = arguments[operands + 1 :]
            known = {s: emit.wrap(x, I64) for s, x in zip(symbols, given, strict=True)}
            for (nest, positions), how in zip(nests, chosen, strict=True):
                pointers = {b: arguments[i] for b, i in zip(nest.buffers, positions, strict=True)}
                memory = GpuMemory(emit, pointers, arguments[operands], assumed)
                scope = Scope(emit, nest, memory, known)
                block = Block(scope, how, scope.first(first, I32))
                with control.when(block.is_among(how.blocks) if fixed else None):
                    if nest.folds:
                        Reduction(scope, memory, block).build()
                    else:
                        build_pointwise(scope, memory, block)
                first, shared = first + how.blocks, sizes.maximum(shared, block.shared_bytes)
            emit.op("gpu.return", [], [])
        return first, chosen[0].threads, shared

    def _function(self, name: str, pointers: int, integers: int, threads: int) -> ir.Block:
        types = [control.pointer_type(GLOBAL_SPACE)] * pointers
        types += [ir.IntegerType.get_signless(64)] * integers
        attrs = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            "kernel": ir.UnitAttr.get(),
            "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
        }
        with ir.InsertionPoint(self._unit()):
            function = ir.Operation.create("gpu.func", attributes=attrs, regions=1)
        return function.regions[0].blocks.append(*types)
