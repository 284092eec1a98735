"""What is to be exported: a callable, the state that it reads, and stand-ins for its arguments."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ...runtime import snapshots
from ...runtime.torch_internals import buffers_of, children_of, parameters_of, transient_buffers_of
from ..torch_internals import exporting
from .dims import Free, free_axes

Home = tuple[dict[str, Any], str]  # a module's table of tensors, and a key in it


@dataclass(eq=False)
class State:
    """A tensor that the bundle carries. One that is tied has several paths."""

    tensor: torch.Tensor
    role: str  # "parameter" or "buffer"
    paths: list[str] = field(default_factory=list)
    transient: list[str] = field(default_factory=list)  # the paths that `state_dict` leaves out
    homes: list[Home] = field(default_factory=list)
    is_registered: bool = False


@dataclass(frozen=True)
class Subject:
    """The last of `arguments`, as many as there are `keywords`, are passed by name."""

    function: Callable[..., Any]
    root: nn.Module
    arguments: tuple[Any, ...]
    names: list[str]
    keywords: int = 0
    program: ExportedProgram | None = None  # it knows which sizes are dynamic
    dims: list[dict[int, Free]] | None = None  # or else these do

    def call(self, arguments: Sequence[Any]) -> Any:
        count = len(arguments) - self.keywords
        named = zip(self.names[count:], arguments[count:], strict=True)
        return self.function(*arguments[:count], **dict(named))

    def state(self) -> list[State]:
        found: dict[Any, State] = {}
        for prefix, module in self.root.named_modules(remove_duplicate=False):
            for table in (parameters_of(module), buffers_of(module), vars(module)):
                for name, tensor in table.items():
                    if not isinstance(tensor, torch.Tensor):
                        continue
                    path = f"{prefix}.{name}".removeprefix(".")
                    try:
                        require_plain(tensor, path)
                    except (TypeError, ValueError):
                        if table is vars(module):  # it matters only if the program reads it
                            continue
                        raise
                    is_trained = table is parameters_of(module) or tensor.requires_grad
                    fresh = State(tensor, "parameter" if is_trained else "buffer")
                    state = found.setdefault(identity(tensor), fresh)
                    state.paths.append(path)
                    state.homes.append((table, name))
                    state.is_registered |= table is not vars(module)
                    if table is vars(module) or name in transient_buffers_of(module):
                        state.transient.append(path)
        return sorted(found.values(), key=lambda state: state.role != "parameter")


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tied tensors, also once `torch.export.load` has made two objects of one."""
    layout = (tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad)
    return (snapshots.address(tensor), layout) if tensor.numel() else id(tensor)


def require_plain(tensor: torch.Tensor, name: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"'{name}' is not initialized: call the module once before exporting it")
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"cannot export '{name}': a bundle takes only plain, dense tensors")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"cannot export '{name}', which is on the device '{tensor.device}'")


def subject_of(fn: Any, args: Any, dynamic_shapes: Any) -> Subject:
    args = () if args is None else args
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}, not a tuple of example arguments")
    if isinstance(fn, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError(
                "an ExportedProgram has its own dynamic shapes: leave dynamic_shapes out"
            )
        return _from_program(fn, args)
    if not callable(fn):
        raise TypeError(f"cannot export a {type(fn).__name__}: it is not callable")
    fn = exporting.uncompiled(fn)
    root = _root(fn)
    names = _names(fn.forward if isinstance(fn, nn.Module) else fn, len(args))
    dims = free_axes(fn, tuple(args), dynamic_shapes)
    return Subject(fn, root, tuple(args), names, dims=dims)


def _from_program(program: ExportedProgram, args: Sequence[Any]) -> Subject:
    examples, keywords = program.example_inputs or (None, {})
    positional, named = program.call_spec.in_spec.children()
    args = args or examples or ()
    if len(args) != positional.num_children or set(keywords) != set(named.context):
        raise TypeError(
            f"the ExportedProgram takes {positional.num_children} arguments by position and "
            f"{named.num_children} by name, but there are examples of {len(args)} and "
            f"{len(keywords)}"
        )
    module = program.module()
    given = program.module_call_graph[0].signature
    names = list((given and given.forward_arg_names) or ())[: len(args)]
    names = names if len(names) == len(args) else [f"arg{i}" for i in range(len(args))]
    arguments = (*args, *(keywords[name] for name in named.context))
    return Subject(module, module, arguments, [*names, *named.context], len(keywords), program)


def _root(fn: Any) -> nn.Module:
    """The module that `fn` is or belongs to, or one that holds the modules it names."""
    for candidate in (fn, getattr(fn, "__self__", None)):
        if isinstance(candidate, nn.Module):
            return candidate
    root = nn.Module()
    if inspect.isfunction(fn):
        variables = inspect.getclosurevars(fn)
        named = sorted({**variables.globals, **variables.nonlocals}.items())
        children_of(root).update((name, x) for name, x in named if isinstance(x, nn.Module))
    return root


def _names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin
        return [f"arg{i}" for i in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise TypeError(f"the {count} example arguments do not fit {signature}: {error}") from None
    names = [name for name, position in bound.items() if isinstance(position, int)]
    return [*names, *(f"arg{i}" for i in range(len(names), count))]
