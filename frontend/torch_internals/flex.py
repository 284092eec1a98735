"""The operator behind `flex_attention`, and the check that keeps it from training on the CPU."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.higher_order_ops import FlexAttentionHigherOrderVariable
from torch._higher_order_ops.flex_attention import _permute_strides
from torch.nn.attention import flex_attention as module

from .patching import Function, replaced

_OPERATOR: Any = torch.ops.higher_order.flex_attention
_stand_ins: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()

# Torch's own, even while it is `diverted`.
run_operator: Callable[..., tuple[Any, Any, Any]] = _OPERATOR.__call__


def in_stride_order(result: Tensor, strides: Sequence[Any]) -> Tensor:
    """A copy, laid out as the result is for a query of these strides.

    Their order is not guarded, or a bundle would refuse a length of 1, at which two are equal.
    """
    envs = [stride.node.shape_env for stride in strides if isinstance(stride, torch.SymInt)]
    with envs[0].suppress_guards() if envs else contextlib.nullcontext():
        return _permute_strides(result, tuple(strides))


def diverted(ours: Function) -> contextlib.AbstractContextManager[None]:
    """Have this thread call `ours` in the operator's place."""
    return replaced(type(_OPERATOR), "__call__", lambda _, *args, **kwargs: ours(*args, **kwargs))


def _accept_device(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Torch's raises if one of them requires a gradient."""


def _ordered_to_dense(counts: Tensor, columns: Tensor, width: int) -> Tensor:
    """Which blocks the lists of a block mask name: the first `counts` of each row of `columns`.

    Torch's may raise, so it would run though nothing reads the lists, and the whole mask and two
    sorts with it. This one cannot raise: a column that is out of range goes to a spare one.
    """
    lists = columns.flatten(0, -2)
    rows = torch.arange(lists.size(0), device=lists.device).unsqueeze(-1)
    is_listed = torch.arange(lists.size(1), device=lists.device) < counts.reshape(-1, 1)
    places = torch.where(is_listed & (lists >= 0) & (lists < width), lists, width).long()
    dense = lists.new_zeros(lists.size(0), width + 1, dtype=torch.int32)
    dense = torch.ops.aten._unsafe_index_put(dense, [rows, places], dense.new_ones(()))
    return dense[:, :width].contiguous().view(*counts.shape, width)  # type: ignore[no-any-return]


# What is traced in the place of the module's helpers, if the first argument is on our devices.
_DEVICES = ("cpu", "cuda")
_HELPERS: dict[str, Any] = {
    "_validate_device": _accept_device,
    "_ordered_to_dense": _ordered_to_dense,
}


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Have `flex_attention` hand its mods to the operator as they are, and train on the CPU."""

    def by_device(ours: Function, theirs: Function) -> Function:
        return lambda x, *rest: (ours if x.device.type in _DEVICES else theirs)(x, *rest)

    def compile_nothing() -> contextlib.AbstractContextManager[None]:
        return replaced(torch, "compile", lambda function, **_: function)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(module, "setup_compilation_env", compile_nothing))
        for name, ours in _HELPERS.items():
            stack.enter_context(replaced(module, name, by_device(ours, getattr(module, name))))
        yield


def take_over(backend: Function, ours: Function) -> None:
    """While Dynamo traces for `backend`, let the CPU train, and predict results with `ours`.

    Torch's own prediction differentiates the `score_mod`, which fails if that reads a dynamic size
    or a float that may change between calls. For any other backend nothing changes.
    """
    _install()
    _stand_ins[backend] = ours


@functools.cache
def _install() -> None:
    """Only what Dynamo makes of these objects changes. Eager runs the same code as ever."""
    by_identity = VariableBuilder._id_dispatch()
    by_identity[id(_OPERATOR)] = _track_operator
    for name in _HELPERS:
        by_identity[id(getattr(module, name))] = lambda builder, function: (
            _Helper.create_with_source(function, builder.source)
        )


def _track_operator(builder: Any, operator: Any) -> Any:
    builder.install_guards(GuardBuilder.TYPE_MATCH)  # as for any such operator
    return _Call(operator, source=builder.source)


def _stand_in(translator: Any) -> Function | None:
    """That of the backend which is compiling."""
    backend: Any = eval_frame.innermost_backend(translator.output.compiler_fn)
    if splitter := getattr(
        backend, "__self__", None
    ):  # DDP's, which calls the backend on each part
        backend = eval_frame.innermost_backend(getattr(splitter, "backend_compile_fn", backend))
    if isinstance(backend, torch._TorchCompileWrapper):
        backend = backend.compiler_fn
    return next((ours for known, ours in _stand_ins.items() if known is backend), None)


class _Helper(UserFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        function = UserFunctionVariable(self.fn, source=self.source)
        if _stand_in(tx) and args[0].device.type in _DEVICES:
            function = UserFunctionVariable(_HELPERS[self.fn.__name__])
        return function.call_function(tx, args, kwargs)


class _Call(FlexAttentionHigherOrderVariable):
    def _call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if (ours := _stand_in(tx)) is None:
            return super()._call_function(tx, args, kwargs)

        def predict(*args: Any, **kwargs: Any) -> Any:
            with tx.output.shape_env.ignore_fresh_unbacked_symbols():  # those of such floats
                return ours(*args, **kwargs)

        with diverted(predict):
            return super()._call_function(tx, args, kwargs)
