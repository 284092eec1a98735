from dataclasses import dataclass

from torch_mlir import ir

from ...dialects import table, torch_ir
from ...dialects.diagnostics import Diagnostic
from ...dialects.torch_ir import ALIAS, WRITE_BACK, Function, Var, serialize
from ..base import Pass
from .rewriter import Rewriter

_OF_MEMORY = (ALIAS, table.ASSIGN_DATA, table.RESIZE_STORAGE)  # these read no element


@dataclass(frozen=True)
class Functionalize(Pass):
    """Replace writes to tensors, through any view, by operations that return new values.

    It takes a function in the `torch` dialect, as the importer leaves it.

        %row = aten.select %x, 0, 1
        aten.add_ %row, %y
    becomes
        %row = aten.select %x, 0, 1
        %new = aten.add %row, %y
        %all = aten.select_scatter %x, %new, 0, 1
        aten.copy_ %x, %all

    The only writes left copy back into arguments, each where eager writes. A result that shares
    memory with an argument or another result becomes a `remelt.alias` of the tensor that owns it.
    With `remove_views`, each view becomes its copying form, such as `aten.select_copy`.
    """

    name = "functionalize"
    remove_views: bool = False

    def run(self, module: ir.Operation) -> None:
        for function in serialize.functions(module):
            result = Rewriter(serialize.read(function), self.remove_views).run()
            verify(result)
            serialize.replace(function, result)


def verify(function: Function) -> None:
    """Check that the only writes copy into an argument, which is then not computed from."""
    arguments, overwritten = set(function.inputs), set[Var]()
    for op in function.ops:
        if op.writes:
            is_copy = op.name == WRITE_BACK and len(op.args) >= 2 and not op.results
            if not is_copy or not isinstance(op.args[0], Var) or op.args[0] not in arguments:
                message = f"'{op.name}' writes to its operand: run 'functionalize' first"
                raise Diagnostic(message, op.loc)
            overwritten.add(op.args[0])
        elif op.name not in _OF_MEMORY and not overwritten.isdisjoint(torch_ir.vars_in(op.args)):
            message = f"'{op.name}' reads an overwritten argument: run 'functionalize' first"
            raise Diagnostic(message, op.loc)
