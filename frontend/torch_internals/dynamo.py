"""What Dynamo knows of the graph that it is having compiled, and what we ask of it.

Dynamo gives each node an *example*: a fake tensor, or a number, which may be symbolic. A *guard* is
a condition that it tests before each call, to see whether the compiled graph still applies.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import eval_frame
from torch._dynamo import compiled_autograd, convert_frame, graph_bytecode_inputs, symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch._guards import ChainedSource, TracingContext
from torch._subclasses import FakeTensor
from torch.amp import autocast_mode
from torch.autograd import grad_mode
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.singleton_int import SingletonInt

from ...runtime import forks
from ...runtime.torch_internals import pytree, version_of
from .patching import replaced

TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # none is a subclass of the user's
_functions: Any = torch._C._functions
# What its graphs call for `x.data`, and for the start of `with torch.autocast(...)`.
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
ENTER_AUTOCAST = autocast_mode._enter_autocast
_MODELESS = (operator.setitem, torch._C._log_api_usage_once)  # calls that have no value
hint_of = operator.attrgetter("node.hint")  # what a symbolic number is in the call that is traced

compile_lock = convert_frame.compile_lock  # held during each compile, and re-entrant
# A child that was forked in the middle of another thread's compile could never compile itself.
forks.wait_for(compile_lock, is_outermost=True)


def held(gm: fx.GraphModule) -> dict[str, torch.Tensor]:
    """The graph's own tensors, such as an optimizer's state. They come before its arguments."""
    parameters = gm.named_parameters(remove_duplicate=False)
    return dict([*parameters, *gm.named_buffers(remove_duplicate=False)])


def ends_in_break(gm: fx.GraphModule) -> bool:
    """Whether its function goes on after it."""
    reason = getattr(gm, "compile_subgraph_reason", None)  # DDP's pieces have none
    return bool(reason and reason.graph_break)


def graphs(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """`gm` and the graphs that it holds, such as a checkpoint's."""
    return [module for module in gm.modules() if isinstance(module, fx.GraphModule)]


def attribute(gm: torch.nn.Module, node: Any) -> Any:
    """What a `get_attr` or `call_module` node names."""
    return operator.attrgetter(node.target)(gm)


def argument_nodes(gm: fx.GraphModule) -> dict[fx.Node, int]:
    """For each node that reads an argument or a held tensor, the position of that."""
    own = {name: i for i, name in enumerate(held(gm))}
    found = {x: own[str(x.target)] for x in gm.graph.find_nodes(op="get_attr") if x.target in own}
    inputs = gm.graph.find_nodes(op="placeholder")
    return found | {node: i for i, node in enumerate(inputs, len(own))}


def managed_by_fsdp(gm: fx.GraphModule) -> list[int]:
    """The positions of the arguments that come from such a module."""
    sources = {i: getattr(node, "_dynamo_source", None) for node, i in argument_nodes(gm).items()}
    return [i for i, source in sources.items() if source and source.guard_source.is_fsdp_module()]


def unify_data_assignments(gm: fx.GraphModule) -> None:
    """Make each `x.data = value` one call of `_assign_data`, whose example is that of `x`.

    Torch 2.13 has a `set_`, which would cut `x` off from the gradients of its earlier uses, and a
    node that takes back its change of version. Torch 2.14 has an operator, and gives an argument
    `x` a detached example.
    """
    for module in graphs(gm):
        for node in list(module.graph.nodes):
            name = getattr(node.target, "__name__", "")
            if name == "_lower_version_count_by_1":
                node.args[0].target = _assign_data
                module.graph.erase_node(node)
            elif name == "shallow_copy_data_":
                node.target, node.args[0].meta["example_value"] = _assign_data, example(node)
        if data_assignments(module):
            module.recompile()


def _assign_data(x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    x.data = value
    return x


def data_assignments(gm: fx.GraphModule) -> list[Any]:
    """The nodes for `x.data = value`, once they are unified."""
    return list(gm.graph.find_nodes(op="call_function", target=_assign_data))


def was_passed_dynamic(argument: fx.Node) -> bool:
    """Whether it came with a dynamic size. Its example changes with an assignment to `.data`."""
    given = getattr(argument.meta.get("grapharg"), "example", None)
    contexts = TracingContext.get().tensor_to_context
    if given is None or given not in contexts:
        return False
    return any(kind is not DimDynamic.STATIC for kind in contexts[given].dynamic_sizes)


def is_plain(x: Any) -> bool:
    """Whether it is a tensor that ATen reads as it lies. Dynamo inlines `__torch_function__`."""
    if type(x) in TENSORS:
        return True
    return isinstance(x, torch.Tensor) and (
        type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def may_be_a_float(x: torch.Tensor) -> bool:
    """Dynamo passes a Python float that changes between calls as a 0-d tensor on the host."""
    return x.dim() == 0 and x.dtype is torch.float64 and x.is_cpu and not x.requires_grad


def is_private_module(name: str) -> bool:
    """Whether it is one of torch's, of which Dynamo leaves calls in its graphs."""
    return name in ("torch._tensor", "torch._functorch.predispatch") or name.startswith("torch._C")


def checkpoint_context(body: fx.GraphModule) -> Any:
    """The `context_fn` of the checkpoint whose body this is, or None."""
    return body.meta.get("_checkpoint_context_fn")


def has_saved_tensors_hooks(gm: fx.GraphModule) -> bool:
    """Whether Dynamo has put the user's hooks into the graph, to be traced with it."""
    return hasattr(gm, "saved_tensors_hooks_pack_0")


def is_written(fake: Any) -> bool:
    """Whether it is a tensor whose version the graph has advanced."""
    return isinstance(fake, torch.Tensor) and not fake.is_inference() and version_of(fake) > 0


def overwritten(gm: fx.GraphModule) -> tuple[list[int], list[torch.Tensor]]:
    """The positions of the arguments whose versions the graph advances, and such held tensors."""
    inputs, own = (gm.graph.find_nodes(op=op) for op in ("placeholder", "get_attr"))
    positions = [i for i, node in enumerate(inputs) if is_written(example(node))]
    return positions, [attribute(gm, node) for node in own if is_written(example(node))]


def is_all_in_inference_mode(gm: fx.GraphModule) -> bool:
    """Whether the graph enters that mode itself, around all that it does."""
    entered: list[Any] = []
    for node in gm.graph.nodes:
        if node.target is grad_mode._enter_inference_mode:
            entered.append(node.args[0])
        elif node.target is grad_mode._exit_inference_mode:
            del entered[-1:]
        elif node.op.startswith("call_") and entered[-1:] != [True]:
            return False
    return bool(gm.graph.find_nodes(op="call_function", target=grad_mode._enter_inference_mode))


def are_in_entry_modes(gm: fx.GraphModule, nodes: Collection[fx.Node]) -> bool:
    """Whether those nodes run in the modes in which the graph is entered.

    A call without a value may set a mode. Only grad mode and autocast are followed.
    """
    has_grad, autocasts = torch.is_grad_enabled(), 0
    for node in gm.graph.nodes:
        if node in nodes and (autocasts or has_grad != torch.is_grad_enabled()):
            return False
        if node.target is torch._C._set_grad_enabled:
            has_grad = bool(node.args[0])
        elif node.target in (ENTER_AUTOCAST, autocast_mode._exit_autocast):
            autocasts += 1 if node.target is ENTER_AUTOCAST else -1
        elif node.op.startswith("call_") and example(node) is None and not _is_modeless(node):
            return False
    return True


def _is_modeless(node: fx.Node) -> bool:
    return node.target in _MODELESS or str(node.target).startswith("streams.")


def stream_of(node: fx.Node) -> int | None:
    """The number of the stream that the program has entered around it. No node does that."""
    number: int | None = node.meta.get("custom", {}).get("stream")
    return number


def has_streams(gm: fx.GraphModule) -> bool:
    return any(stream_of(node) is not None for node in gm.graph.nodes if "call" in node.op)


def forget_stream(node: fx.Node) -> None:
    """AOTAutograd would add waits of its own to the backward."""
    if stream_of(node) is not None:
        node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k != "stream"}


def stream(number: int) -> Any:
    """The one that has this number in the running call."""
    return graph_bytecode_inputs.get_external_object_by_index(number)


def is_weight(node: fx.Node) -> bool:
    """Whether it is the argument for a parameter or a buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def describe_inputs(gm: Any, originals: Sequence[fx.Node]) -> None:
    """Make `gm` like one of Dynamo's graphs. Its arguments stand for nodes of another."""
    gm._param_name_to_source = {}
    for node, original in zip(gm.graph.find_nodes(op="placeholder"), originals, strict=True):
        node.meta, node._dynamo_source = dict(original.meta), None


def has_backward(gm: fx.GraphModule) -> bool:
    values = pytree.tree_leaves([example(node) for node in gm.graph.nodes if "call" in node.op])
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in values)


def has_ragged_sizes() -> bool:
    """Whether a symbol stands for the lengths in a jagged tensor, and so for no one number."""
    env = shape_env()
    return bool(env) and any(isinstance(n, SingletonInt) for n in env.backed_var_to_val.values())


def shape_env() -> Any:
    """None if the graph does not come from Dynamo."""
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def conditions() -> list[Any]:
    """What Dynamo will check of the symbols before each call."""
    env = shape_env()
    return [each.expr for each in (*env.guards, *env.deferred_runtime_asserts.get(None, ()))]


def symbol_facts() -> Iterator[str]:
    """All that is known of the symbols, their first values too, as text that repeats."""
    env = shape_env()
    yield repr(env.settings)
    exact = {symbol: (n, float(n)) for symbol, n in env.backed_var_to_val.items()}
    for facts in (exact, env.var_to_range, env.replacements, env.var_to_hint_override):
        yield repr(sorted(map(repr, facts.items())))
    yield repr(sorted(map(str, conditions())))


@dataclass
class NewGuards:
    """Those that a compile has added."""

    conditions: list[Any] = field(default_factory=list)  # on symbols
    has_new_symbols: bool = False  # whether a condition has one that Dynamo had not made
    has_others: bool = False  # on where the arguments lie in their storages


@contextlib.contextmanager
def watching_guards() -> Iterator[NewGuards]:
    """What it gives is filled in at the end."""
    guards, new = TracingContext.get().guards_context, NewGuards()
    known, symbols = set(conditions()), set(shape_env().backed_var_to_val)
    count = len(guards.aotautograd_guards)
    with mock.patch.object(guards.dynamo_guards, "add", wraps=guards.dynamo_guards.add) as add:
        yield new
    new.conditions = [each for each in conditions() if each not in known]
    new.has_new_symbols = not all(each.free_symbols <= symbols for each in new.conditions)
    new.has_others = add.called or len(guards.aotautograd_guards) > count


def guard(condition: Any) -> None:
    """Add one that holds now, and that `watching_guards` may have seen in another process."""
    shape_env().evaluate_expr(condition)


def can_guard(size: int | torch.SymInt) -> bool:
    """Dynamo does not look at the base of a view, whose sizes AOTAutograd may yet bring in."""
    if not isinstance(size, torch.SymInt):
        return True
    sources = size.node.shape_env.var_to_sources
    each = (sources.get(symbol, ()) for symbol in size.node.expr.free_symbols)
    return not any(all(map(_is_of_a_base, found)) for found in each)


def guard_storage_offsets() -> None:
    """Have Dynamo compile again if an argument starts elsewhere in its storage than it does now.

    It does not by itself, though an offset given to `as_strided` counts from the storage's start.
    """
    env = shape_env()
    if env is None:
        return
    for tracked in env.tracked_fakes or ():
        if type(tracked.fake) is FakeTensor:
            source = TensorPropertySource(tracked.source, TensorProperty.STORAGE_OFFSET)
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _is_of_a_base(source: Any) -> bool:
    while isinstance(source, ChainedSource):
        if isinstance(source, AttrSource) and source.member == "_base":
            return True
        source = source.base
    return False


def is_under_compiled_autograd() -> bool:
    return compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd


def is_split_by_ddp() -> bool:
    """Then a function that AOTAutograd has made is first called on fake tensors."""
    context = TracingContext.try_get()
    return bool(context and context.fakify_first_call)


def watching_breaks(
    note: Callable[[str, Sequence[tuple[str, int]]], None],
) -> contextlib.AbstractContextManager[Any]:
    """Give `note` the reason and the user's stack wherever Dynamo ends a graph or skips a frame."""
    translator = symbolic_convert.InstructionTranslatorBase
    log = translator.log_graph_break

    def logged(self: Any, *args: Any, **kwargs: Any) -> None:
        error = next(x for x in (*args, *kwargs.values()) if isinstance(x, Exception))
        stack = getattr(error, "real_stack", None) or TracingContext.extract_stack()
        reason = getattr(error, "gb_type", None) or str(error).partition("\n")[0]
        note(reason, [(frame.filename, frame.lineno or 0) for frame in stack])
        log(self, *args, **kwargs)

    return replaced(translator, "log_graph_break", logged)


def hide(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of it and all that it calls. Unlike `disable`, this adds no wrapper."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def retry_skipped_frames() -> None:
    """Dynamo gives a function up once and for all backends, and then says no more about it."""
    again = eval_frame._FrameAction.DEFAULT
    for code in filter(None, (seen() for seen in convert_frame.input_codes.seen)):
        if not eval_frame._debug_get_cache_entry_list(code):
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(again, again))


def stand_in(x: Any) -> Any:
    """What to trace for the argument `x`, which is itself unless it is a pending collective's.

    AOTAutograd traces that as the tensor inside it, which may not require the gradient that `x`
    does, and to which it would give symbols that no guard can name.
    """
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if not collectives or type(x) is not collectives.AsyncCollectiveTensor:
        return x
    context: Any = TracingContext.get()
    fake = x
    if x in context.tensor_to_context:
        known = context.tensor_to_context[x]
        fake = context.fake_mode.from_tensor(x, symbolic_context=known, source=known.tensor_source)
    with context.fake_mode, torch.enable_grad():
        inner = fake.elem.detach().requires_grad_(x.requires_grad)
        if not x.is_leaf:
            inner = _functions.DelayedError("a stand-in has no backward", 1)(inner)
    pending = collectives.AsyncCollectiveTensor(inner)
    pending.completed = True
    return pending


def has_layouts(gm: fx.GraphModule, arguments: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether these have the strides that Dynamo saw."""

    def layouts(values: Iterable[Any]) -> list[str]:
        return [str(x.stride()) if isinstance(x, torch.Tensor) else "" for x in values]

    inputs = gm.graph.find_nodes(op="placeholder")
    outputs = pytree.tree_leaves(gm.graph.output_node().args)
    ours = [*arguments[len(arguments) - len(inputs) :], *results[: len(outputs)]]
    return layouts(ours) == layouts(map(example, inputs + outputs))


def example(data: Any) -> Any:
    """The fake value of a node. Anything else stands for itself."""
    return data.meta.get("example_value") if isinstance(data, fx.Node) else data
