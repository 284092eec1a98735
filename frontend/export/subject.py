"""What is to be exported: a callable, the state that it reads, and stand-ins for its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ...runtime import snapshots
from ...runtime.torch_internals import (
    buffers_of,
    children_of,
    parameters_of,
    parts_of,
    transient_buffers_of,
)
from ..torch_internals import exporting, fake_tensors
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
class Wrapper:
    """A tensor that holds others, as a quantised one does. The bundle carries those `parts`."""

    tensor: torch.Tensor
    path: str
    home: Home
    parts: dict[str, Any]  # by their paths

    def rebuild(self) -> None:
        """Put one like it in its home, around what the parts are now."""

        def around(tensor: Any, path: str) -> Any:
            if path in self.parts:
                return self.parts[path]
            return fake_tensors.map_wrapped(tensor, lambda key, x: around(x, f"{path}.{key}"))

        table, name = self.home
        table[name] = around(self.tensor, self.path)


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

    def state(self) -> tuple[list[State], list[Wrapper]]:
        found: dict[Any, State] = {}
        wrappers = []
        for prefix, module in self.root.named_modules(remove_duplicate=False):
            for table in (parameters_of(module), buffers_of(module), vars(module)):
                for name, whole in table.items():
                    if not isinstance(whole, torch.Tensor):
                        continue
                    path = f"{prefix}.{name}".removeprefix(".")
                    parts = parts_of(whole, path) if _is_local_wrapper(whole) else {path: whole}
                    try:
                        for own, tensor in parts.items():
                            require_plain(tensor, own)
                    except (TypeError, ValueError):
                        if table is vars(module):  # it matters only if the program reads it
                            continue
                        raise
                    homes = {path: (table, name)}
                    if path not in parts:
                        wrappers.append(Wrapper(whole, path, (table, name), dict(parts)))
                        homes = {own: (wrappers[-1].parts, own) for own in parts}
                    for own, tensor in parts.items():
                        is_parameter = table is parameters_of(module) and own == path
                        fresh = State(
                            tensor,
                            "parameter" if is_parameter or tensor.requires_grad else "buffer",
                        )
                        state = found.setdefault(identity(tensor), fresh)
                        state.paths.append(own)
                        state.homes.append(homes[own])
                        state.is_registered |= table is not vars(module)
                        if table is vars(module) or name in transient_buffers_of(module):
                            state.transient.append(own)
        return sorted(found.values(), key=lambda state: state.role != "parameter"), wrappers


def _is_local_wrapper(tensor: torch.Tensor) -> bool:
    """A wrapper that takes a gradient would not get one, and a `DTensor` needs its peers."""
    is_sharded = hasattr(tensor, "device_mesh")
    return fake_tensors.is_wrapper(tensor) and not (tensor.requires_grad or is_sharded)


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


def subject_of(fn: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> Subject:
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args, kwargs = () if args is None else args, {} if kwargs is None else kwargs
    if not isinstance(args, tuple | list):
        raise TypeError(f"args is a {type(args).__name__}, not a tuple of example arguments")
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError(
            f"kwargs is a {type(kwargs).__name__}, not a mapping from names to examples"
        )
    if isinstance(fn, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError(
                "an ExportedProgram has its own dynamic shapes: leave dynamic_shapes out"
            )
        return _from_program(fn, args, kwargs)
    if not callable(fn):
        raise TypeError(f"cannot export a {type(fn).__name__}: it is not callable")
    fn = exporting.uncompiled(fn)
    root = _root(fn)
    names, kwargs = _names(fn.forward if isinstance(fn, nn.Module) else fn, len(args), kwargs)
    dims = free_axes(fn, tuple(args), kwargs, dynamic_shapes)
    return Subject(fn, root, (*args, *kwargs.values()), [*names, *kwargs], len(kwargs), dims=dims)


def _from_program(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Subject:
    examples, keywords = program.example_inputs or (None, {})
    keywords = kwargs or keywords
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


def _names(
    function: Callable[..., Any], count: int, kwargs: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Those of `count` positional arguments, and the others in the order of the parameters."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin
        return [f"arg{i}" for i in range(count)], dict(kwargs)
    try:
        bound = signature.bind(*range(count), **dict.fromkeys(kwargs)).arguments
    except TypeError as error:
        total = count + len(kwargs)
        raise TypeError(f"the {total} example arguments do not fit {signature}: {error}") from None
    names = [name for name, position in bound.items() if isinstance(position, int)]
    ordered = {name: kwargs[name] for name in (*bound, *kwargs) if name in kwargs}
    return [*names, *(f"arg{i}" for i in range(len(names), count))], ordered
