"""Adds functions to a module of CPU kernels."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from torch_mlir import ir
from torch_mlir.dialects import func

from ...dialects.dtypes import I64, U8
from ...dialects.target import Target
from ..emitter import casts, control
from ..emitter.lanes import Emitter, Lanes
from ..emitter.pointers import Pointer, pointer_type


class Functions:
    def __init__(self, module: ir.Operation, target: Target) -> None:
        self.body, self.target = module.regions[0].blocks[0], target
        self.i32, self.i64 = (ir.IntegerType.get_signless(bits) for bits in (32, 64))
        self.team_type = ir.FunctionType.get([pointer_type()], [])
        self.routines: dict[Hashable, str] = {}

    @functools.cached_property
    def _names(self) -> set[str]:
        return {op.attributes["sym_name"].value for op in self.body if "sym_name" in op.attributes}

    @functools.cached_property
    def _end(self) -> ir.InsertionPoint:
        """Where functions go, once those of the libraries are declared."""
        pointer = pointer_type()
        for name, signature in {
            "GOMP_parallel": ([self.team_type, pointer, self.i32, self.i32], []),
            "GOMP_barrier": ([], []),
            "omp_get_thread_num": ([], [self.i32]),
            "omp_get_num_threads": ([], [self.i32]),
            "aligned_alloc": ([self.i64, self.i64], [pointer]),
            "free": ([pointer], []),
        }.items():
            if name not in self._names:
                func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(self.body))
        return ir.InsertionPoint(self.body)

    def claim(self, name: str) -> bool:
        """Whether the module lacks this function, which the caller is then to define."""
        is_new = name not in self._names
        self._names.add(name)
        return is_new

    @contextlib.contextmanager
    def define(
        self, name: str, pointers: int, integers: int, results: Sequence[ir.Type] = ()
    ) -> Iterator[tuple[list[Pointer], list[Lanes]]]:
        """Gives its parameters: first the addresses of words, and then the integers."""
        types = [pointer_type()] * pointers + [self.i64] * integers
        function = func.FuncOp(name, (types, results), ip=self._end)
        function.attributes["melt.kernel"] = ir.UnitAttr.get()
        block = function.add_entry_block()
        with ir.InsertionPoint(block):
            emit, given = Emitter(self.target, block), list(block.arguments)
            addresses = [Pointer(emit, x, I64) for x in given[:pointers]]
            yield addresses, [emit.wrap(x, I64) for x in given[pointers:]]
            if not results:
                func.ReturnOp([])

    @contextlib.contextmanager
    def define_brief(
        self, name: str, pointers: int, integers: int, results: Sequence[ir.Type] = ()
    ) -> Iterator[tuple[list[Pointer], list[Lanes]]]:
        """One that only passes arguments on, and is not worth the time of optimising."""
        with self.define(name, pointers, integers, results) as parameters:
            names = [ir.StringAttr.get(text) for text in ("optnone", "noinline")]
            ir.InsertionPoint.current.block.owner.attributes["llvm.passthrough"] = ir.ArrayAttr.get(
                names
            )
            yield parameters

    def call_routine(
        self,
        stem: str,
        variant: Hashable,
        build: Callable[[list[Pointer], list[Lanes]], None],
        pointers: Sequence[Pointer],
        integers: Sequence[Lanes | int],
    ) -> None:
        """Call a *routine*, which kernels share. `build` takes its parameters, and runs only once.

        The stem and the variant must say all that its code depends on. A Python integer is built
        into the code, and so makes another variant.
        """
        key = stem, variant, tuple(n if isinstance(n, int) else None for n in integers)
        varying = [casts.cast(n, I64) for n in integers if isinstance(n, Lanes)]
        if key not in self.routines:
            number = 0
            while not self.claim(f"{stem}.{number}"):
                number += 1
            name = self.routines[key] = f"{stem}.{number}"
            with self.define(name, len(pointers), len(varying)) as (addresses, given):
                emit, left = addresses[0].emit, iter(given)
                known = [
                    emit.constant(n, I64) if isinstance(n, int) else next(left) for n in integers
                ]
                build([address.view(U8) for address in addresses], known)
        control.call(self.routines[key], [*pointers, *varying])


def varying(emit: Emitter, numbers: Sequence[Lanes | int]) -> list[Lanes]:
    """Arguments of a routine that are not built into it, so that kernels of all sizes share it."""
    return [emit.constant(n, I64) if isinstance(n, int) else n for n in numbers]
