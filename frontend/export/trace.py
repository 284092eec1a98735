"""Has the tracer capture a program for `remelt.export`, and notes what a bundle must know of it.

The Python itself is run, on fake tensors, so custom `autograd.Function`s and tensor hooks count.
An `ExportedProgram` would have lost them.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from ...runtime.plans.plan import Data
from ...runtime.torch_internals import pytree, storage_identity, without_autocast
from ..capture import flex, gates
from ..capture.tracer import Retrace, Tracer, device_of
from ..torch_internals import dynamo, exporting, fake_tensors, isolation, tracing
from ..torch_internals.flex import without_dynamo
from . import trees
from .shapes import Shapes
from .subject import State, Subject, identity, require_plain

Orders = Mapping[int, Sequence[int]]


@dataclass(eq=False)
class Input:
    name: str  # empty for a size that follows from the arguments' sizes
    fake: Any
    state: State | None = None
    is_differentiable: bool = field(init=False)
    reach: int = 0  # the results that its gradient comes from, as a bit mask

    def __post_init__(self) -> None:
        self.is_differentiable = getattr(self.fake, "requires_grad", False)


@dataclass
class Trace:
    """The graph takes `inputs` and then a tangent for each of `tangents`.

    It returns `count` results and then, if any tangents, a gradient or None for each input.
    """

    gm: fx.GraphModule = field(init=False)
    shapes: Shapes = field(init=False)
    inputs: list[Input] = field(default_factory=list)
    arguments: list[Data] = field(default_factory=list)
    result: Data = field(default_factory=dict)
    count: int = 0
    orders: dict[int, Sequence[int]] = field(default_factory=dict)
    tangents: list[int] = field(default_factory=list)
    rewritten: list[tuple[int, int]] = field(default_factory=list)
    reach: Data = field(default_factory=dict)  # as `runtime.autograd.derivative` describes it
    modes: set[bool] | None = None  # the modules' `training` flags that it read, if that is known
    asked_layouts: list[torch.Tensor] = field(default_factory=list)  # as by `x.is_contiguous()`
    detached: list[str] = field(default_factory=list)  # the state that eager leaves with a history


def capture(
    subject: Subject, is_training: bool, is_portable: bool, orders: Orders, ones: frozenset[int]
) -> Trace:
    """`ones` are the numbers of the dynamic sizes that are to be 1."""
    program = _Program(subject, is_training, Tracer(is_portable=is_portable), orders, ones)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_training),
        torch.autograd.set_multithreading_enabled(False),
        isolation.tracing(),
        without_dynamo(),
        flex.writing_out(),
    ):
        if not (subject.program or subject.dims):
            return program.run()
        # Other threads can tell a builtin from its stand-in, so first try to do without.
        with contextlib.suppress(fake_tensors.UndecidableSize):
            if not (found := program.run()).shapes.env.guards:
                return found
        with isolation.symbolic_builtins():
            return program.run()


class _Interior(torch.autograd.Function):
    """Stands for an argument that is no leaf of autograd, which the program may overwrite."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())


class _Observer(torch.overrides.TorchFunctionMode):
    """Notes whose layout the program asks for, and refuses what tracing would miss."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise NotImplementedError("cannot export an assignment to `.data`: use `.data.copy_`")
        if func in (torch.Tensor.stride, torch.Tensor.is_contiguous, torch.Tensor.dim_order):
            self.asked.append(args[0])
        return func(*args, **(kwargs or {}))


class _Program:
    """Presents the subject to the tracer as a function of flat inputs."""

    def __init__(
        self,
        subject: Subject,
        is_training: bool,
        tracer: Tracer,
        orders: Orders,
        ones: frozenset[int],
    ) -> None:
        self.subject, self.tracer, self.orders, self.ones = subject, tracer, orders, ones
        self.is_training = is_training
        self.reassigned: set[str] = set()  # as in `self.n = self.n + 1`, by their first paths
        self.modes: set[bool] = set()

    def run(self) -> Trace:
        self.tracer.run(self._attempt)
        gm, env = self.trace.gm, self.trace.shapes.env
        gm.graph.set_codegen(fx.graph.CodeGen())
        self._lift_captured()
        self._lift_tangents()
        if self.is_training:
            self.trace.reach |= gates.lift(gm.graph, device_of(gm))
        # An ExportedProgram asserts dtypes and devices, which tracing has just checked.
        asserted = torch.ops.aten._assert_tensor_metadata.default
        for node in gm.graph.find_nodes(op="call_function", target=asserted):
            gm.graph.erase_node(node)
        if env.deferred_runtime_asserts:
            insert_deferred_runtime_asserts(gm, env, "export", export=True)
        return self.trace

    def _attempt(self) -> None:
        self.trace, self.results, self.captured = Trace(), list[Any](), 0
        with isolation.private_attributes(self.subject.root.modules(), self.modes):
            self._make_inputs()
            own = [each.fake for each in self.trace.inputs]
            with self.trace.shapes.mode:
                self.trace.gm = self.tracer.trace(lambda _: self._joint(), [own])

    def _make_inputs(self) -> None:
        subject, inputs = self.subject, self.trace.inputs
        with_paths, spec = pytree.tree_flatten_with_path(subject.arguments)
        self.trace.shapes = shapes = Shapes(subject, self.is_training, self.ones)
        fakes = []
        for i, (path, example) in enumerate(with_paths):
            if isinstance(example, torch.Tensor):
                name = subject.names[path[0].idx] + pytree.keystr(path[1:])  # type: ignore[attr-defined]
                require_plain(example, name)
            fakes.append(shapes.argument(i, example))
            if self.is_training and getattr(example, "grad_fn", None):
                with shapes.mode:
                    fakes[-1] = _Interior.apply(fakes[-1])  # type: ignore[no-untyped-call]
        self.arguments = pytree.tree_unflatten(fakes, spec)

        def leaf(fake: Any, name: str) -> Data:
            if not any(fake is known for known in fakes):
                raise TypeError(f"cannot export '{name}': register its container as a pytree node")
            inputs.append(Input(name, fake))
            return {"index": len(inputs) - 1}

        for name, argument in zip(subject.names, self.arguments, strict=True):
            tree = trees.tree_of(argument, name, leaf)
            self.trace.arguments.append({"name": name, "tree": tree})
        inputs += (Input("", size) for size in shapes.hidden([each.fake for each in inputs]))
        states, self.wrappers = subject.state()
        for state in states:
            inputs.append(Input(state.paths[0], shapes.tensor(state.tensor), state))

    def _joint(self) -> list[Any]:
        """The results, then the gradients, then the tangents."""
        trace = self.trace
        edges = [(each, _edge(each.fake)) for each in trace.inputs if each.is_differentiable]
        history = [getattr(each.fake, "grad_fn", None) for each in trace.inputs]
        outline = self._outline()
        self._note_results(self._call())
        for name, now in self._outline().items():
            # As text, since comparing symbolic sizes would install guards. Both are spelled only
            # now, as tracing may have found two symbols to be equal.
            if repr(now) != repr(outline[name]):
                raise NotImplementedError(
                    f"the program changes '{name}' other than by writing to a tensor's elements"
                )
        for i, (each, before) in enumerate(zip(trace.inputs, history, strict=True)):
            if not each.state and getattr(each.fake, "grad_fn", None) is not before:
                trace.rewritten.append((i, len(self.results)))
                self.results.append(each.fake)
        trace.count = len(self.results)
        if not self.is_training:
            return self.results
        trace.tangents = [
            i for i, x in enumerate(self.results) if getattr(x, "requires_grad", False)
        ]
        if not trace.tangents:
            raise ValueError(
                "training=True, but no result is computed from a parameter or an example argument "
                "that requires a gradient"
            )
        return [*self.results, *self._backward(edges)]

    def _outline(self) -> dict[str, Any]:
        """A bundle writes into its inputs' memory, and can change none of this."""
        tensors = (each for each in self.trace.inputs if isinstance(each.fake, torch.Tensor))
        found: dict[str, Any] = {each.name: _whereabouts(each.fake) for each in tensors}
        for name, argument in zip(self.subject.names, self.arguments, strict=True):
            leaves, spec = pytree.tree_flatten(argument)
            found[name] = found.get(name), spec, [*map(id, leaves)]
        return found

    def _call(self) -> Any:
        nodes = tracing.current_graph().find_nodes(op="placeholder")
        pairs = zip(self.trace.inputs, nodes, strict=True)
        held = [(each.state, each.fake, node) for each, node in pairs if each.state]
        given = {
            state: x.clone() if state.paths[0] in self.reassigned else x for state, x, _ in held
        }
        for state, fake in given.items():
            for table, name in state.homes:
                table[name] = fake
        for wrapper in self.wrappers:
            wrapper.rebuild()
        self.modes.clear()  # torch too looks at them, before and after
        with exporting.SymbolicIndexing(), _Observer() as observer:
            result = self.subject.call(self.arguments)
        if not self.subject.program:  # which has looked at the modes already
            self.trace.modes = set(self.modes)
        self.trace.asked_layouts = observer.asked
        known = len(self.reassigned)
        for state, fake, node in held:
            found = (table.get(name) for table, name in state.homes)
            new: Any = next((x for x in found if x is not given[state]), given[state])
            if not (state.is_registered or node.users):
                continue
            if getattr(new, "grad_fn", None):
                self.trace.detached.append(state.paths[0])
            if new is fake:
                continue
            is_alike = isinstance(new, torch.Tensor) and new.dtype == fake.dtype
            if not is_alike or new.shape != fake.shape:
                raise ValueError(
                    f"the program replaces '{state.paths[0]}' by a value of another shape or "
                    "dtype, but a bundle's state keeps its own"
                )
            self.reassigned.add(state.paths[0])
            with torch.no_grad():
                fake.copy_(new)
        if len(self.reassigned) > known:
            raise Retrace  # with a copy in the place of each that the program replaces
        return result

    def _note_results(self, result: Any) -> None:
        arguments = {id(each.fake): i for i, each in enumerate(self.trace.inputs) if not each.state}
        positions: dict[Any, int] = {}
        tensors: list[str] = []

        def leaf(value: Any, name: str) -> Data:
            order = None
            if isinstance(value, torch.Tensor):
                order = self.orders.get(len(tensors))
                tensors.append(name)
            if order is None and id(value) in arguments:
                return {"input": arguments[id(value)]}
            index = positions.setdefault((id(value), repr(order)), len(self.results))
            if index == len(self.results):
                self.results.append(value)
            if order is not None:
                if sorted(order) != list(range(value.dim())):
                    raise ValueError(
                        f"stride_order {list(order)} of '{name}' is not a permutation of its "
                        f"{value.dim()} axes"
                    )
                self.trace.orders[index] = order
            return {"index": index}

        self.trace.result = trees.tree_of(result, "result", leaf)
        for position in self.orders:
            if position >= len(tensors):
                raise ValueError(
                    f"stride_order names result {position}, but there are {len(tensors)} tensors"
                )

    def _backward(self, edges: list[tuple[Input, Any]]) -> list[Any]:
        for node in tracing.current_graph().find_nodes(op="get_attr"):
            data = dynamo.attribute(tracing.current_constants(), node)
            if getattr(data, "requires_grad", False) and all(data is not x for _, x in edges):
                edges.append((self._capture(data), data))
        outputs = [self.results[i] for i in self.trace.tangents]
        tangents = [self._tangent(i) for i in self.trace.tangents]
        ends = [x for _, x in edges]
        with without_autocast():
            positions = range(len(outputs))
            found, self.trace.reach = gates.differentiate(outputs, ends, tangents, positions)
        gradients: dict[Input, Any] = {}
        for (each, _), gradient, mask in zip(edges, found, self.trace.reach["inputs"], strict=True):
            each.reach |= mask
            if gradient is not None:
                if gradient.layout != torch.strided:
                    raise NotImplementedError(f"cannot export the sparse gradient of '{each.name}'")
                gradients[each] = gradients[each] + gradient if each in gradients else gradient
        self.differentiated = list(gradients)
        return [*gradients.values(), *tangents]

    def _tangent(self, index: int) -> torch.Tensor:
        result, ranks = self.results[index], self.trace.orders.get(index)
        if ranks is None:
            return torch.empty_like(result)
        order = sorted(range(len(ranks)), key=lambda axis: -ranks[axis])
        return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)

    def _capture(self, tensor: torch.Tensor) -> Input:
        """The input for a tensor that the program reached by some way other than a module."""
        name, key = f"captured_{self.captured}", identity(tensor)
        for each in self.trace.inputs:
            if each.state and identity(each.state.tensor) == key:
                return each
        require_plain(tensor, name)
        state = State(tensor, "parameter" if tensor.requires_grad else "buffer", [name])
        self.trace.inputs.append(Input(name, self.trace.shapes.tensor(tensor), state))
        self.captured += 1
        return self.trace.inputs[-1]

    def _lift_captured(self) -> None:
        """Make inputs of the graph's constants, but for literals such as `torch.tensor([1, 2])`."""
        gm, inputs = self.trace.gm, self.trace.inputs
        found = {}
        for node in gm.graph.find_nodes(op="get_attr"):
            data = dynamo.attribute(gm, node)
            is_literal = any(x.target is torch.ops.aten.lift_fresh_copy.default for x in node.users)
            if isinstance(data, torch.Tensor) and not is_literal:
                found[node] = self._capture(data)
        nodes = list(gm.graph.find_nodes(op="placeholder"))
        nodes += [_placeholder(gm.graph, each.name, each.fake) for each in inputs[len(nodes) :]]
        placeholders = dict(zip(inputs, nodes, strict=True))
        for node, each in found.items():
            node.replace_all_uses_with(placeholders[each])
            gm.graph.erase_node(node)
        for each, node in placeholders.items():
            if each.state and not each.state.is_registered and not node.users:
                inputs.remove(each)  # a plain attribute that is never read
                gm.graph.erase_node(node)

    def _lift_tangents(self) -> None:
        """Tangents were traced as empty tensors, as their shapes were not known beforehand."""
        trace, graph = self.trace, self.trace.gm.graph
        outputs = pytree.tree_leaves(graph.output_node().args[0])
        graph.output_node().args = (outputs,)
        if not self.is_training:
            return
        tangents, phase = outputs[-len(trace.tangents) :], "is_forward"
        for node in graph.nodes:
            if node is tangents[0]:
                phase = "is_backward"
            node.meta["partitioner_tag"] = phase
        gradients = dict(zip(self.differentiated, outputs[trace.count :], strict=False))
        graph.output_node().args = ([*outputs[: trace.count], *map(gradients.get, trace.inputs)],)
        for i, node in enumerate(tangents):
            node.replace_all_uses_with(_placeholder(graph, f"tangents_{i}", node.meta["val"]))
            graph.erase_node(node)
        trace.reach["inputs"] = [each.reach for each in trace.inputs]


def _whereabouts(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage = storage_identity(tensor)
    return storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _edge(tensor: torch.Tensor) -> Any:
    """What to differentiate by: the tensor as it is now, before the program overwrites it."""
    return tensor if tensor.is_leaf else torch.autograd.graph.get_gradient_edge(tensor)


def _placeholder(graph: fx.Graph, name: str, fake: Any) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder(name)
    node.meta["val"] = fake
    return node
