"""Changes how torch behaves for the thread that exports, and for no other.

Torch keeps its own switches for tracing in globals, and swaps a module's tensors in place. Here
each stand-in asks which thread has called it, and passes any other on to what it stands for.
"""

import builtins
import contextlib
import functools
import importlib
import math
import operator
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx, nn
from torch._decomp import decompositions
from torch._dynamo.eval_frame import skip_code
from torch._export import non_strict_utils
from torch._higher_order_ops import utils
from torch._subclasses import FakeTensor
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import proxy_tensor

from .dynamo import compile_lock
from .patching import Function, replaced

_REGIONS = importlib.import_module(
    "torch._higher_order_ops.invoke_subgraph"
)  # an operator hides it


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """All that differs while a program is traced. Exports and Dynamo's compiles take turns."""
    checkpoint, generator = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    if hasattr(checkpoint, f"{generator}_impl"):  # torch 2.14 leaves a shim under the old name
        generator += "_impl"
    lstm = decompositions.one_layer_lstm  # oneDNN would bring in an operator of its own
    with (
        compile_lock,
        _affirmed(torch.compiler.is_compiling, "_is_compiling_flag"),
        _affirmed(torch.compiler.is_exporting, "_is_exporting_flag"),
        # No size is taken to differ from 1 without a guard. Such a setting is the thread's own.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        replaced(proxy_tensor.PythonKeyTracer, "trace", _trace),
        # We choose what to recompute ourselves. A traced recomputation would draw dropout anew.
        replaced(checkpoint, generator, _run_once),
        replaced(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)),
        replaced(_REGIONS, "invoke_subgraph_placeholder", lambda run, *a, **k: run(*a, **k)),
        replaced(utils, "setup_compilation_env", _unguarded_bodies(utils.setup_compilation_env)),
        replaced(decompositions, "select_one_layer_lstm_function", lambda *_: lstm),
        replaced(torch._C, "_select_conv_backend", _unguarded(torch._C._select_conv_backend)),
    ):
        yield


@contextlib.contextmanager
def symbolic_builtins() -> Iterator[None]:
    """Have `max`, `min` and `math.pow` take dynamic sizes without a condition on them."""
    with contextlib.ExitStack() as stack:
        for name, function in (("max", torch.maximum), ("min", torch.minimum)):
            choices = {"real_callable": getattr(builtins, name), "tensor_callable": function}
            extreme = functools.partial(non_strict_utils._tensor_min_max, **choices)
            stack.enter_context(replaced(builtins, name, extreme))
        stack.enter_context(replaced(math, "pow", operator.pow))
        yield


@contextlib.contextmanager
def _affirmed(question: Any, flag: str) -> Iterator[None]:
    """Have `question` say yes. Its code is replaced, since others import it by name."""

    def ask(*, answer: Callable[[], bool]) -> bool:
        return answer()

    flags = types.SimpleNamespace(read=functools.partial(getattr, torch.compiler, flag))
    code, defaults = question.__code__, question.__kwdefaults__
    skip_code(ask.__code__)
    try:
        with replaced(flags, "read", lambda: True):
            question.__kwdefaults__ = {"answer": flags.read}
            question.__code__ = ask.__code__
            yield
    finally:
        question.__code__ = code
        question.__kwdefaults__ = defaults


def _trace(tracer: Any, function: Function, concrete_args: Any) -> Any:
    """FX's own also patches `nn.Module`, and sets a flag under which compiled functions raise."""
    tracer.root, tracer.graph, tracer.tensor_attrs = nn.Module(), fx.Graph(), {}
    create_node = tracer.create_node

    def create_with_stack_trace(*args: Any, **kwargs: Any) -> Any:
        """Record each `forward` on the stack. FX's own record fails on a path that is not UTF-8."""
        node = create_node(*args, **kwargs)
        lines = [
            f'File "{frame.f_code.co_filename}", line {line}, in forward'
            for frame, line in traceback.walk_stack(None)
            if frame.f_code.co_name == "forward"
        ]
        if lines and not node.stack_trace:
            node.stack_trace = "\n".join(reversed(lines))
        return node

    tracer.create_node = create_with_stack_trace
    function, args = tracer.create_args_for_root(function, False, concrete_args)
    tracer.create_node("output", "output", (tracer.create_arg(function(*args)),), {})
    return tracer.graph


def _run_once(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _unguarded_bodies(setup: Function) -> Function:
    """Torch has Dynamo read the bodies of control flow.

    Its guards would look past `private_attributes`. So it makes none, and compiles for one call.
    """

    @contextlib.contextmanager
    def entered() -> Iterator[Any]:
        settings = {"guard_filter_fn": lambda guards: [False] * len(guards)}
        once = functools.partial(torch.compile, isolate_recompiles=True, options=settings)
        with setup() as backend, replaced(torch, "compile", once):
            yield backend

    return entered


def _unguarded(select: Function) -> Function:
    """The choice of a library looks at sizes, such as a batch of 16, but ATen makes it anew."""

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        fake = next(x for x in (*args, *kwargs.values()) if isinstance(x, FakeTensor))
        env: Any = fake.fake_mode.shape_env
        with env.suppress_guards():
            return select(*args, **kwargs)

    return unguarded


@contextlib.contextmanager
def private_attributes(modules: Iterable[nn.Module], modes: set[bool]) -> Iterator[None]:
    """Give this thread a copy of each module's attributes, which it may change as it likes.

    Each `training` flag that it reads is added to `modes`.
    """
    read, write, delete = object.__getattribute__, nn.Module.__setattr__, nn.Module.__delattr__
    tables = ("_parameters", "_buffers", "_modules")
    originals = {id(module): (module, dict(vars(module))) for module in modules}
    copies = {
        key: attributes | {table: attributes[table].copy() for table in tables}
        for key, (_, attributes) in originals.items()
    }

    def reclaim(module: nn.Module, name: str) -> None:
        """`object.__setattr__` goes past us, and must not leave a fake tensor in the module."""
        shared, (_, before) = read(module, "__dict__"), originals[id(module)]
        if isinstance(shared.get(name), FakeTensor):
            copies[id(module)][name] = shared.pop(name)
            if name in before:
                shared[name] = before[name]

    def is_plain(module: nn.Module, name: str) -> bool:
        copy = copies.get(id(module))
        is_property = hasattr(getattr(type(module), name, None), "__set__")
        return copy is not None and not is_property and all(name not in copy[t] for t in tables)

    def get_attribute(module: nn.Module, name: str) -> Any:
        copy = copies.get(id(module))
        if name == "training":
            modes.add(bool((copy or read(module, "__dict__")).get(name)))
        if copy is None:
            return read(module, name)
        if name == "__dict__":
            return copy
        reclaim(module, name)
        if name in copy and is_plain(module, name):
            return copy[name]
        if name in originals[id(module)][1] and name not in copy:
            raise AttributeError(name)
        return read(module, name)

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        if is_plain(module, name) and not isinstance(value, nn.Parameter | nn.Buffer | nn.Module):
            copies[id(module)][name] = value
        else:
            write(module, name, value)

    def delete_attribute(module: nn.Module, name: str) -> None:
        if is_plain(module, name) and name in copies[id(module)]:
            del copies[id(module)][name]
        else:
            delete(module, name)

    try:
        with (
            replaced(nn.Module, "__getattribute__", get_attribute),
            replaced(nn.Module, "__setattr__", set_attribute),
            replaced(nn.Module, "__delattr__", delete_attribute),
        ):
            yield
    finally:
        for module, _ in originals.values():
            for name in list(read(module, "__dict__")):
                reclaim(module, name)
