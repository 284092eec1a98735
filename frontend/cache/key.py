"""Spells out everything that decides what Dynamo's graph compiles to, and hashes it.

A stale entry would be a silent wrong answer. So this knows a list of things that it can spell in
full, and raises `Unkeyable` for any other.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import struct
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import fx

from ...runtime import torch_internals
from ...runtime.torch_internals import HigherOrderOperator, OpOverload, OpOverloadPacket
from ..calling import overlaps
from ..options import Options
from ..sources import TORCH_FOLDER
from ..torch_internals import dynamo, modes, operators

_PACKAGE = __name__.partition(".")[0]
_FOLDERS = ("codegen", "dialects", "frontend", "pipelines", "runtime", "transforms")
_DEPENDENCIES = ("remelt", "torch-mlir", "llvmlite", "numpy", "sympy", "nvidia-nvvm")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *_SYMBOLIC,
)
# What these trace to follows from their arguments, the settings and the version of torch.
_MODULES = {
    *("builtins", "math", "_operator", "torch", "torch.functional", "torch.autograd.grad_mode"),
    *("torch.nn.functional", "torch.nn.init", "torch.nn.attention", "torch.amp.autocast_mode"),
}
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, type)
_COLLECTIVES = ("_c10d_functional.", "_c10d_functional_autograd.")
_NAMESPACES = ("aten.", "prims.", *_COLLECTIVES)
_HIGHER_ORDER = (
    *("autograd_function_apply", "flex_attention", "tag_activation_checkpoint"),
    *("cond", "while_loop", "scan", "map_impl"),
)


class Unkeyable(Exception):
    """Says what the key cannot cover."""


def digest(gm: fx.GraphModule, arguments: Sequence[Any], options: Options) -> str:
    _require_stock_compiler()
    if dynamo.shape_env() is None:
        raise Unkeyable("the graph does not come from Dynamo")
    parts = [
        *dynamo.symbol_facts(),  # tracing relies on them, and schedules go by the first values
        _installation(),
        repr(options),
        repr(_threads(options)),
        _spell(_settings()),
        *map(_argument, arguments),
        repr(overlaps.sharing(arguments)),
        repr(dynamo.managed_by_fsdp(gm)),
        *_graph(gm, list(dynamo.held(gm))),
    ]
    return _hashed(parts)


def digest_of_ir(text: str, options: Options) -> str:
    """For an imported graph, which has all that tracing has read."""
    _require_stock_compiler()
    tag = torch.compiler.config.cache_key_tag
    return _hashed([_installation(), repr(options), repr(tag), text])


def _hashed(parts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


def _read_source() -> str:
    root, sha = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for folder in _FOLDERS for path in (root / folder).rglob("*.py")):
        with contextlib.suppress(FileNotFoundError):  # such as an editor's lock, a broken link
            sha.update(repr((path.relative_to(root), path.stat().st_size)).encode())
            sha.update(path.read_bytes())
    return sha.hexdigest()


_SOURCE = _read_source()  # before the compiler is imported


def is_source_unchanged() -> bool:
    """If not, the code that runs may be neither the old nor the new."""
    return _read_source() == _SOURCE


@functools.cache
def _installation() -> str:
    parts = [_SOURCE, sys.version, platform.machine(), torch.__version__, torch.version.git_version]
    parts += [llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()]
    parts.append(torch.backends.cpu.get_cpu_capability())
    for name in _DEPENDENCIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{name} {importlib.metadata.version(name)}")
    return repr(parts)


def _require_stock_compiler() -> None:
    """What nobody has imported, nobody has changed."""
    for operator, key in operators.overridden():
        raise Unkeyable(f"the {key} kernel of '{operator}' is not torch's own")
    registry = sys.modules.get(f"{_PACKAGE}.pipelines.registry")
    if registry and registry.is_altered():
        raise Unkeyable("the pipeline has been changed")
    if not (rules := sys.modules.get(f"{_PACKAGE}.transforms.torch_to_melt.rules")):
        return
    for name in rules.RULES | rules.STOCK:
        if rules.RULES.get(name) is not rules.STOCK.get(name):
            raise Unkeyable(f"the rule for '{name}' is not Remelt's own")


def _threads(options: Options) -> int | None:
    """No kernel depends on their number, but their workspaces count against a budget."""
    return None if options.memory_budget is None else torch.get_num_threads()


def _settings() -> list[Any]:
    """Those that tracing reads."""
    if torch_internals.dispatch_mode_count() or torch_internals.current_transform():
        raise Unkeyable("a dispatch mode or a torch.func transform is active")
    if dynamo.is_under_compiled_autograd():
        raise Unkeyable("compiled autograd is on")
    cuda: Any = torch.backends.cuda
    return [
        *modes.hidden_settings(),
        dynamo.is_split_by_ddp(),
        torch.get_default_device(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        *(torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        _gpus(),
        torch.compiler.config.cache_key_tag,
    ]


def _gpus() -> list[Any]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    models = [(card.name, card.major, card.minor) for card in cards]
    return [models, torch.cuda.current_device()]


def _argument(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return _spell(x)
    if type(x) not in dynamo.TENSORS or x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise Unkeyable(f"an argument is a {type(x).__name__} that is not a plain tensor")
    flags = (x.requires_grad, x.is_leaf, torch_internals.is_view(x), x.is_inference())
    lazy = (x.is_conj(), x.is_neg(), torch_internals.is_zero_tensor(x))
    gradient = x.grad_dtype if x.is_leaf and x.requires_grad else "no gradient"
    return repr((type(x), x.dtype, x.device, x.shape, x.stride(), flags, lazy, gradient))


def _graph(gm: Any, held: Sequence[str]) -> Iterator[str]:
    """Names are left out, so that the same code under other names has the same key."""
    if not isinstance(gm, fx.GraphModule):
        raise Unkeyable("the graph holds a constant of the user's")
    if dynamo.checkpoint_context(gm) or dynamo.has_saved_tensors_hooks(gm):
        raise Unkeyable("a checkpoint's policy or a hook decides what is saved")
    numbers = {node: number for number, node in enumerate(gm.graph.nodes)}
    places = {name: position for position, name in enumerate(held)}
    for node in numbers:
        yield f"{node.op} {_spell([node.args, node.kwargs, node.meta.get('custom')], numbers)}"
        yield _symbols_of(dynamo.example(node))
        if node.op == "get_attr" and node.target in places:
            yield str(places[node.target])
        elif node.op == "call_function":
            yield _function(node.target)
            if str(node.target).startswith(_COLLECTIVES):
                yield _group(node)
        elif node.op == "call_method":
            yield f"{node.target} {_function(getattr(torch.Tensor, node.target, None))}"
        elif node.op == "get_attr":
            yield from _graph(getattr(gm, node.target, None), ())
        elif node.op == "call_module":
            raise Unkeyable(f"the graph calls the module '{node.target}'")


def _symbols_of(x: Any) -> str:
    """Which symbol stands for what. A graph serves any plain offset, unless tracing guards it."""
    if not isinstance(x, torch.Tensor):
        return repr(x) if isinstance(x, _SYMBOLIC) else ""
    if x.layout != torch.strided or x.is_nested:
        raise Unkeyable("the graph has a sparse or a nested tensor")
    offset = x.storage_offset()
    return repr((x.shape, x.stride(), offset if isinstance(offset, _SYMBOLIC) else None))


def _group(collective: fx.Node) -> str:
    """A derivative may ask the group, which the last text names, for its size or for our rank."""
    texts: list[Any] = [
        x for x in (*collective.args, *collective.kwargs.values()) if isinstance(x, str)
    ]
    if not texts:
        return ""
    try:
        group = torch_internals.process_group(texts[-1])
    except RuntimeError as error:
        raise Unkeyable(f"there is no process group '{texts[-1]}'") from error
    return f"rank {group.rank()} of {group.size()}"


def _function(function: Any) -> str:
    if isinstance(function, OpOverload | OpOverloadPacket):
        name, is_known = repr(function), str(function).startswith(_NAMESPACES)
    elif isinstance(function, HigherOrderOperator):
        name, is_known = function.__name__, function.__name__ in _HIGHER_ORDER
    else:
        module = str(getattr(getattr(function, "__objclass__", function), "__module__", None))
        name = f"{module}.{getattr(function, '__name__', type(function).__name__)}"
        is_known = module in _MODULES or dynamo.is_private_module(module)
        # A patch that `functools.wraps` has made takes the name of what it replaces.
        code = getattr(function, "__code__", None)
        is_known &= (
            code.co_filename.startswith(TORCH_FOLDER) if code else isinstance(function, _NATIVE)
        )
    if not is_known:
        raise Unkeyable(f"'{name}' may change without a change in the graph")
    return name


def _spell(data: Any, numbers: dict[fx.Node, int] | None = None) -> str:
    if isinstance(data, fx.Node) and numbers:
        return f"%{numbers[data]}"
    if type(data) is float:
        return struct.pack("d", data).hex()  # NaNs too have signs
    if type(data) in _LITERALS:
        return repr(data)
    if isinstance(data, slice):
        items: Any = (data.start, data.stop, data.step)
    elif isinstance(data, list | tuple | dict):
        items = data.items() if isinstance(data, dict) else data
    else:
        raise Unkeyable(f"it depends on an object of the type {type(data).__name__}")
    return f"{type(data).__name__}({', '.join(_spell(item, numbers) for item in items)})"
