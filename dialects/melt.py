"""Registers the operations of `ops` with MLIR as the `melt` dialect, and verifies them.

MLIR is told only each one's name and whether it is pure. All that makes an operation valid comes
from its declaration.

IRDL, on which a Python-defined dialect rests, wants one type for a whole variadic group of operands
or results, and offers no way to opt out. But it runs between an operation's two verifier hooks: the
first hides mixed types from it in an attribute, and the second puts them back and checks them.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.dialects import torch as torch_dialect

from . import ops, serialize
from .diagnostics import Diagnostic
from .encoding import Melt
from .graph import OPERATIONS, Node
from .schema import Operands

# Each operation lookup first tries this import, and a failure is slow and is not remembered.
sys.modules["torch_mlir.dialects.melt"] = sys.modules[__name__]
_KEPT = "melt.hidden_types"


@functools.lru_cache(maxsize=1)
def _reader(context: ir.Context) -> serialize.Reader:
    """One for all the operations of a context, which decodes each type and attribute once."""
    return serialize.Reader()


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
    if parent is not None and parent.name.startswith("melt."):
        _restore_types(parent)  # now, since its second hook does not run if this op is invalid
    elif parent is not None and op.name == "melt.yield":
        raise ValueError("must end a 'melt.fusion'")
    if _KEPT in op.attributes:
        raise ValueError(f"has the reserved attribute '{_KEPT}'")
    operands, results = [v.type for v in op.operands], [v.type for v in op.results]
    if len(set(operands)) > 1 or len(set(results)) > 1:
        op.attributes[_KEPT] = ir.TypeAttr.get(ir.FunctionType.get(operands, results))
        stand_in = ir.RankedTensorType.get([], ir.IntegerType.get_signless(1), loc=op.location)
        for value in (*op.operands, *op.results):
            value.set_type(stand_in)


def _restore_types(op: ir.Operation) -> None:
    if _KEPT in op.attributes:
        kept = op.attributes[_KEPT].value
        del op.attributes[_KEPT]
        types = (*kept.inputs, *kept.results)
        for value, type_ in zip((*op.operands, *op.results), types, strict=True):
            value.set_type(type_)


def _after_irdl(op: ir.Operation) -> None:
    _restore_types(op)
    if op.name != "melt.yield":
        reader = _reader(op.context)
        verify(reader.node(op, [reader.value(operand) for operand in op.operands]))


def verify(node: Node) -> None:
    """Raises ValueError with the rest of a sentence. Reading it has checked its attributes."""
    for operand in node.operands:
        if not isinstance(operand, Operands) and operand.position >= len(node.inputs):
            raise ValueError(f"needs the operand '{operand.name}'")
    if len(node.inputs) > (most := sum(operand.most for operand in node.operands)):
        raise ValueError(f"has {len(node.inputs)} operands, but takes at most {most}")
    if node.traits.results not in (None, len(node.outputs)):
        raise ValueError(f"has {len(node.outputs)} results, but gives {node.traits.results}")
    values = [*node.inputs, *node.outputs]
    if not node.traits.takes_objects and not all(value.is_tensor for value in values):
        raise ValueError("works on tensors only")
    for value in values if node.role in ("compute", "root") else ():
        if not value.dtype.is_generated:
            raise ValueError(f"cannot compute on {value.dtype}")
    is_kernel_work = node.role in ("compute", "root") or isinstance(node, ops.Fusion | ops.Launch)
    for value in values if is_kernel_work else ():
        if value.device:
            raise ValueError(f"cannot compute on a tensor on '{value.device}'")
    node.verify()


class _Verified(Melt.Operation):
    verify_invariants = staticmethod(_hook(_before_irdl))
    verify_region_invariants = staticmethod(_hook(_after_irdl))


def _register(name: str, traits: list[type], **fields: Any) -> None:
    annotations = {"inputs": Sequence[ext.Operand[Any]], **fields}
    settings = {"name": name, "traits": traits}
    types.new_class(
        name, (_Verified,), settings, lambda body: body.update(__annotations__=annotations)
    )


def _register_all() -> None:
    _register("yield", [ir.IsTerminatorTrait, ext.Pure])
    results = Sequence[ext.Result[Any]]
    for name, operation in OPERATIONS.items():
        if operation.traits.has_body:
            _register(name, [ir.IsIsolatedFromAboveTrait], outs=results, body=ext.Region)
        else:
            is_pure = operation.traits.is_pure or operation.traits.role != "host"
            _register(name, [ext.Pure] if is_pure else [], outs=results)


_register_all()


@contextlib.contextmanager
def new_context() -> Iterator[ir.Context]:
    """Enter a fresh context in which `melt` and `torch` are known."""
    with ir.Context(load_on_create_dialects=["func", "irdl"]) as context, ir.Location.unknown():
        context.enable_multithreading(False)  # verifiers and passes are Python
        torch_dialect.register_dialect(context)
        Melt.load()
        yield context
