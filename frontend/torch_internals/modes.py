"""Reads, sets and restores the modes of a thread, such as autograd's and autocast.

Dynamo turns a `with` block into one node that enters the mode and one that leaves it. Tracing drops
both, and an exception between the two would leave the thread without autograd, or under autocast.
"""

import contextlib
import functools
import json
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config, pyfunctorch
from torch.autograd import forward_ad
from torch.fx.experimental import _config

from ...runtime.torch_internals import dual_level, set_grad_enabled

_C: Any = torch._C
without_transforms = pyfunctorch.temporarily_clear_interpreter_stack  # those of torch.func
without_torch_function = _C.DisableTorchFunctionSubclass  # that of tensor subclasses

_AUTOCAST = (
    (torch.is_autocast_enabled, torch.set_autocast_enabled),
    (torch.get_autocast_dtype, torch.set_autocast_dtype),
)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _leave_autocast(depth: int) -> None:
    while _autocast_depth() > depth:
        if not torch.autocast_decrement_nesting():
            torch.clear_autocast_cache()


def _leave_dual_levels(level: int) -> None:
    while dual_level() > level:
        forward_ad.exit_dual_level()  # type: ignore[no-untyped-call]


def _forbid_hooks(message: str | None) -> None:
    if message is None:
        _C._autograd._saved_tensors_hooks_enable()
    else:
        _C._autograd._saved_tensors_hooks_disable(message)


# Each is a function that reads a mode, and one that sets it to what was read.
_Mode = tuple[Callable[[], Any], Callable[[Any], Any]]
_STACKS: list[_Mode] = [  # these can only be left
    (
        _C._functorch.get_dynamic_layer_stack_depth,
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth,
    ),
    (dual_level, _leave_dual_levels),
    (_C._autograd._saved_tensors_hooks_get_disabled_error_message, _forbid_hooks),
    (_autocast_depth, _leave_autocast),
]
_SETTINGS: list[_Mode] = [
    (torch.is_grad_enabled, set_grad_enabled),
    (_C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        (functools.partial(read, device), functools.partial(write, device))
        for read, write in _AUTOCAST
        for device in ("cpu", "cuda")
    ),
    *(
        (getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
]
_MODES = [*_STACKS, *_SETTINGS]


def settings() -> list[Any]:
    """Those of the modes that decide what an operator computes."""
    return [read() for read, _ in _SETTINGS]


def hidden_settings() -> list[Any]:
    """What else tracing reads that no public function tells. The number of threads is left out."""
    guarded = json.loads(_C._dynamo.guards.GlobalStateGuard().__getstate__())
    return [
        guarded | {"num_threads": None},
        _C._get_sdp_priority_order(),
        config.get_config_copy(),
        _config.get_config_copy(),  # type: ignore[attr-defined]
    ]


@contextlib.contextmanager
def applied(wanted: list[Any]) -> Iterator[None]:
    before = settings()
    _apply(_SETTINGS, wanted)
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        _leave_autocast(_autocast_depth() - 1)
        _apply(_SETTINGS, before)


def _apply(modes: Sequence[_Mode], states: list[Any]) -> None:
    for (read, write), state in zip(modes, states, strict=True):
        if read() != state:
            write(state)


def in_inference_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """So that its results are inference tensors."""

    def call(*arguments: Any) -> Any:
        with _C._InferenceMode(True):
            return function(*arguments)

    return call


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """Leave the modes that were entered before an exception."""
    was_inference = torch.is_inference_mode_enabled()
    states = [read() for read, _ in _MODES]
    try:
        yield
    except BaseException as error:
        if torch.is_inference_mode_enabled() != was_inference:
            traceback.clear_frames(error.__traceback__)  # it lasts as long as the graph's guard
        _apply(_MODES, states)
        raise
