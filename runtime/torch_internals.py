"""The private parts of torch that the runtime needs, and those that every layer shares.

The compiler's own are in `frontend/torch_internals`. No other file may name one. Each has a test in
`test/runtime/test_torch_internals.py`, which fails when torch changes it.

Most are torch's own C functions under another name, since a wrapper would slow every call down.
"""

import ctypes
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree

_C: Any = torch._C

# Operators, and the nested containers that they take and give.

OpOverload = torch._ops.OpOverload  # such as `aten.add.Tensor`
OpOverloadPacket = torch._ops.OpOverloadPacket  # such as `aten.add`
HigherOrderOperator = torch._ops.HigherOrderOperator  # one that takes graphs, such as `cond`
schema_of: Callable[[Any], Any] = attrgetter("_schema")  # an overload's arguments and results
pytree = _pytree

# Tensors and their memory.

version_of: Callable[[Tensor], int] = attrgetter("_version")  # each write advances it
base_of: Callable[[Tensor], Any] = attrgetter("_base")  # None unless autograd sees a view
is_view: Callable[[Tensor], bool] = Tensor._is_view
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor  # zeros without memory
has_storage: Callable[[Tensor], bool] = _C._has_storage  # no if sparse, or under torch.func
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
storage_identity: Callable[[Tensor], int] = _C._storage_address  # a fake tensor has one too
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone  # copies only on a write
borrowed_storage = _C._construct_storage_from_data_pointer  # (address, device, bytes)
# These two go past the dispatcher, and do not import Dynamo.
empty_strided_cpu = _C._dynamo.guards._empty_strided_cpu  # (shape, strides, dtype)
reinterpret = _C._dynamo.guards._reinterpret_tensor  # (x, shape, strides, offset from x); no view


def shares_storage(x: Tensor) -> bool:
    """Whether another tensor has its storage. The storage's Python object is one of the users."""
    storage = x.untyped_storage()
    return bool(_C._storage_Use_Count(storage._cdata) > 2)


def parts_of(x: Any, name: str) -> dict[str, Any]:
    """The plain tensors in `x`, by their paths. A *wrapper* is a subclass that holds others."""
    if not hasattr(x, "__tensor_flatten__"):
        return {name: x}
    inner = (parts_of(getattr(x, key), f"{name}.{key}") for key in x.__tensor_flatten__()[0])
    return {path: part for parts in inner for path, part in parts.items()}


# The thread's modes.

set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled  # quicker than the public class
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")  # or -1
current_transform = _C._functorch.peek_interpreter_stack  # None outside torch.func
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled  # for any device
without_autocast = _C._DisableAutocast
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
without_dispatch_modes = _C._DisableTorchDispatch
is_jit_tracing: Callable[[], bool] = _C._is_tracing  # quicker than `torch.jit.is_tracing`


def is_under_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_under_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def compiled_call_state() -> dict[str, Any]:
    """A dictionary that lasts for the running call of a compiled function, across graph breaks.

    It is kept in the frame by which that call has entered Dynamo. Outside one, it is new each time.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        is_entry = frame.f_code.co_name == "compile_wrapper"
        if is_entry and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            state: dict[str, Any] = frame.f_locals.setdefault("remelt's state", {})
            return state
        frame = frame.f_back
    return {}


# The gradients of `is_grads_batched=True`, which hide their batch axis.

is_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def as_stack(batched: Tensor) -> Tensor:
    """The members of a batch, along a first axis."""
    return torch._remove_batch_dim(batched, 1, 0, 0)


def as_batch(stack: Tensor) -> Tensor:
    return torch._add_batch_dim(stack, 0, 1)


# Autograd's engine, as a running backward sees it. A task is one run of the engine.

task_id: Callable[[], int] = _C._current_graph_task_id
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph  # retain_graph
will_run: Callable[[Any], bool] = _C._will_engine_execute_node


def after_task(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def nodes_asked_for() -> list[Any]:
    """Those whose incoming gradients a running `torch.autograd.grad` is to return.

    The engine does not tell a node that, so it is read from the call that has started the engine.
    """
    if torch.autograd._is_checkpoint_valid():  # type: ignore[no-untyped-call]  # it has no `inputs`
        return []
    start_of_engine = torch.autograd.graph._engine_run_backward.__code__
    asked = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is start_of_engine:
                asked += frame.f_locals["args"][3]
            frame = frame.f_back
    nodes = (x.grad_fn if isinstance(x, Tensor) else x.node for x in asked)
    return [node for node in nodes if node is not None]


def new_hook_table(result: Any) -> dict[int, Any]:
    """Where `result.register_hook` will put its hooks. Autograd's node keeps it, not the tensor."""
    hooks = result._backward_hooks = OrderedDict[int, Any]()
    result.grad_fn._register_hook_dict(result)
    return hooks


def bare_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the work that Python adds to it for torch.func."""
    return super(torch.autograd.Function, function).apply


# A module's tables, by name. Unlike `register_buffer` and the like, they take any name.

parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
transient_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
TABLES = "_parameters", "_buffers", "_modules"  # among its attributes


def replace_tables(module: nn.Module, parameters: Any, buffers: Any, children: Any) -> None:
    vars(module).update(zip(TABLES, (parameters, buffers, children), strict=True))


# Process groups. A build of torch may have none.


def process_group(name: str) -> Any:
    """The one that a traced collective names. Raises RuntimeError if there is none."""
    return _C._distributed_c10d._resolve_process_group(name)


def gloo_backend(group: Any) -> Any:
    """What runs the group's collectives on the CPU, if that is gloo, or else None."""
    backend = group._get_backend(torch.device("cpu"))
    return backend if type(backend).__name__ == "ProcessGroupGloo" else None


timeout_of: Callable[[Any], Any] = attrgetter("options._timeout")  # a gloo backend's present one
# A group's methods for one flat tensor. A server's torch may be older than their public names.
all_gather_of: Callable[[Any], Any] = attrgetter("_allgather_base")  # (out, x)
reduce_scatter_of: Callable[[Any], Any] = attrgetter("_reduce_scatter_base")  # (out, x, options)

# What a launch needs.

GENERATOR_STATE_BYTES = 5056  # the CPU generator's, in the layout that kernels draw from
profiler_state, IS_PROFILING = vars(profiler), "_is_profiler_enabled"  # a look-up, and so no call
profiled_range = _C._profiler._RecordFunctionFast  # `record_function`, without the dispatcher


def cuda_stream_getter() -> Callable[[int], int]:
    """What gives the handle of a device's current stream. Only a CUDA build has it."""
    return torch._C._cuda_getCurrentRawStream


def reserve_under_capture(generator: torch.Generator, words: int) -> tuple[Tensor, ...] | None:
    """A replay's seed and offset on the device, and on the host the words that came before."""
    reserve = getattr(torch.ops.inductor_prims, "inductor_reserve_rng_state", None)
    return tuple(reserve(generator, words)) if reserve else None


def openmp_library() -> ctypes.CDLL | None:
    """A library in which to look up the very OpenMP runtime that ATen uses.

    A look-up in torch's also searches what that depends on, whatever the runtime's file is called.
    """
    aten = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    return ctypes.CDLL(str(aten)) if aten.exists() else None
