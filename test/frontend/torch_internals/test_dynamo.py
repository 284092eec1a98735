"""What we read from Dynamo, and ask of it, still means what we take it to mean."""

import operator
import threading

import pytest
import torch
from torch import distributed, fx, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

from remelt.frontend.torch_internals import dynamo, versions

from support.compiled import leaf
from support.dynamo_graphs import inside


def counting(graphs, prepare=lambda gm, inputs: None):
    def backend(gm, inputs):
        graphs.append(prepare(gm, inputs))
        return gm.forward

    return backend


def test_only_the_known_releases_are_accepted(monkeypatch):
    for release in versions.TORCH:
        monkeypatch.setattr(torch, "__version__", f"{release}.3+cpu")
        versions.require_torch()
    monkeypatch.setattr(torch, "__version__", "2.1.0")
    with pytest.raises(ImportError, match=r"but this is torch 2\.1\.0"):
        versions.require_torch()


def test_held_tensors_come_before_the_arguments():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(1, 1, bias=False)

        def forward(self, x):
            return x * self.inner.weight

    gm = fx.symbolic_trace(Scale())
    x, weight, *_ = gm.graph.nodes
    assert list(dynamo.held(gm)) == ["inner.weight"]
    assert dynamo.attribute(gm, weight) is gm.inner.weight
    assert dynamo.argument_nodes(gm) == {weight: 0, x: 1}


def test_examples_are_fake_tensors_whose_versions_show_the_writes():
    def probe(gm, _):
        examples = list(map(dynamo.example, gm.graph.find_nodes(op="placeholder")))
        assert all(type(x) is not torch.Tensor and type(x) in dynamo.TENSORS for x in examples)
        return list(map(dynamo.is_written, examples)), dynamo.overwritten(gm)

    written = torch.ones(2).add_(1)  # before the call, which must not count
    found = inside(probe, lambda x, y: x.sin() + y[1:].add_(1), written, torch.ones(3))
    assert found == ([False, True], ([1], []))


def test_an_assignment_to_data_becomes_one_node_with_its_arguments_example():
    def assign(x, y):
        x.data = y
        return y.clone().set_(y)

    def probe(gm, _):
        dynamo.unify_data_assignments(gm)
        (assignment,) = dynamo.data_assignments(gm)
        assert not assignment.users and assignment.args[0].op == "placeholder"
        return assignment, dynamo.example(assignment.args[0])

    x, y = leaf(2), torch.zeros(3)
    assignment, example = inside(probe, assign, x, y)
    assert example is dynamo.example(assignment) and not dynamo.is_written(example)
    assert example.requires_grad and example.shape == (3,)
    assert x.is_set_to(y) and x._version == 0


def test_only_a_subclass_that_dispatches_is_not_plain():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(1)
    found = map(dynamo.is_plain, (x, nn.Parameter(x), x.as_subclass(Tagged), TwoTensor(x, x), 1))
    assert list(found) == [True, True, True, False, False]


def test_a_changing_float_is_passed_as_a_tensor():
    def probe(_, inputs):
        return [dynamo.may_be_a_float(x) for x in inputs if isinstance(x, torch.Tensor)]

    assert inside(probe, lambda x, s: x * s, torch.ones(2), 0.5, dynamic=True) == [False, True]


def test_the_private_modules_of_a_graphs_functions():
    def probe(gm, _):
        return {node.target.__module__ for node in gm.graph.nodes if node.op == "call_function"}

    def program(x):
        return torch.vmap(nn.functional.gelu)(x)

    private = {name for name in inside(probe, program, torch.ones(2, 2)) if "._" in name}
    assert "torch._functorch.predispatch" in private
    assert all(map(dynamo.is_private_module, {*private, torch.Tensor.split.__module__}))
    assert not dynamo.is_private_module("torch.nn.functional")


@pytest.mark.parametrize("has_policy", [False, True])
def test_a_checkpoints_body_has_its_context(has_policy):
    def context():
        return checkpoint.create_selective_checkpoint_contexts([])

    def program(x):
        settings = {"context_fn": context} if has_policy else {}
        return checkpoint.checkpoint(torch.sin, x, use_reentrant=False, **settings)

    def probe(gm, _):
        outer, body = dynamo.graphs(gm)
        assert outer is gm
        return dynamo.checkpoint_context(body)

    assert inside(probe, program, leaf(2)) is (context if has_policy else None)


def test_saved_tensors_hooks_that_are_graphs_join_the_graph():
    def probe(gm, _):
        return dynamo.has_saved_tensors_hooks(gm)

    hooks = fx.symbolic_trace(lambda x: x * 2), fx.symbolic_trace(lambda x: x / 2)
    assert not inside(probe, torch.sin, leaf(2))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert inside(probe, torch.sin, leaf(2))


def test_inference_mode_and_autograd_show_in_the_graph():
    def wholly(x):
        with torch.inference_mode():
            return x.sin()

    def probe(gm, _):
        return dynamo.is_all_in_inference_mode(gm), dynamo.has_backward(gm)

    assert inside(probe, wholly, leaf(2)) == (True, False)
    assert inside(probe, lambda x: wholly(x) + x, leaf(2)) == (False, True)
    assert inside(probe, torch.sin, torch.ones(2)) == (False, False)


def test_ragged_sizes_show():
    def probe(*_):
        return dynamo.has_ragged_sizes()

    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert inside(probe, lambda x: x + 1, jagged)
    assert not inside(probe, lambda x: x + 1, torch.ones(3), dynamic=True)


def test_the_facts_of_symbols_follow_their_first_values_and_conditions():
    def facts(fn, size):
        return inside(lambda *_: list(dynamo.symbol_facts()), fn, torch.ones(size), dynamic=True)

    def branching(x):
        return x + 1 if len(x) % 2 else x

    assert dynamo.shape_env() is None
    assert facts(branching, 5) == facts(branching, 5) != facts(branching, 7)
    assert facts(branching, 5) != facts(lambda x: x + 1, 5)


def test_a_condition_that_was_watched_can_be_guarded_again():
    def decide(_, inputs):
        with dynamo.watching_guards() as new:
            assert inputs[0] % 3 == 0 and dynamo.hint_of(inputs[0]) == 6
        assert new.conditions == dynamo.conditions()[-1:]
        return new

    def program(x):
        return x + 1

    new, graphs = inside(decide, program, torch.ones(6), dynamic=True), []
    assert isinstance(new, dynamo.NewGuards) and not (new.has_new_symbols or new.has_others)
    torch._dynamo.reset()
    backend = counting(graphs, lambda *_: graphs or dynamo.guard(*new.conditions))
    compiled, counts = torch.compile(program, backend=backend, dynamic=True), []
    for size in (6, 9, 10):
        compiled(torch.ones(size))
        counts.append(len(graphs))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("is_guarded", [False, True])
def test_storage_offsets_are_guarded_only_when_we_ask(is_guarded):
    def prepare(*_):
        with dynamo.watching_guards() as new:
            if is_guarded:
                dynamo.guard_storage_offsets()
        return new.has_others

    graphs, x = [], torch.ones(8)
    compiled = torch.compile(lambda x: x + 1, backend=counting(graphs, prepare), dynamic=False)
    for start in (1, 2, 1):
        compiled(x[start : start + 4])
    assert graphs == ([True, True] if is_guarded else [False])


def test_the_sizes_of_a_views_base_cannot_be_guarded():
    def probe(gm, _):
        x = dynamo.example(gm.graph.find_nodes(op="placeholder")[-1])
        return dynamo.can_guard(x.shape[0]), dynamo.can_guard(x._base.shape[0])

    assert inside(probe, lambda x: x + 1, torch.ones(9)[:4], dynamic=True) == (True, False)


def test_compiled_autograd_shows():
    assert not dynamo.is_under_compiled_autograd()
    with torch._dynamo.config.patch(compiled_autograd=True):
        assert dynamo.is_under_compiled_autograd()
    with torch._dynamo.compiled_autograd._enable(lambda gm: gm):
        assert dynamo.is_under_compiled_autograd()


class Chain(nn.Sequential):
    """Dynamo starts no graph in a `forward` of torch's own."""

    def forward(self, x):
        return super().forward(x)


@pytest.fixture
def one_rank(tmp_path):
    store = f"file://{tmp_path}/store"
    distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_the_pieces_that_ddp_splits_a_graph_into_show(one_rank):
    graphs, model = [], Chain(nn.Linear(600, 600), nn.Linear(600, 600))
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    backend = counting(graphs, lambda *_: dynamo.is_split_by_ddp())
    torch.compile(parallel, backend=backend)(torch.ones(600))
    assert graphs == [True, True]
    assert not inside(lambda *_: dynamo.is_split_by_ddp(), model, torch.ones(600))


def test_the_parameters_that_fsdp_manages_show(one_rank):
    from torch.distributed.fsdp import fully_shard

    def probe(gm, inputs):
        return [inputs[i].shape for i in dynamo.managed_by_fsdp(gm)]

    def model():
        return Chain(nn.Linear(2, 3, bias=False))

    graphs, sharded = [], fully_shard(model(), mesh=distributed.init_device_mesh("cpu", (1,)))
    torch.compile(sharded, backend=counting(graphs, probe))(torch.ones(2))
    assert graphs == [[(3, 2)]]
    assert inside(probe, model(), torch.ones(2)) == []


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_pending_collective_has_a_fake_stand_in_that_requires_its_gradient(is_leaf):
    class Pending(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return AsyncCollectiveTensor(x.clone())

    def probe(_, inputs):
        assert dynamo.stand_in(inputs[1]) is inputs[1]
        inner = dynamo.stand_in(inputs[0]).elem
        return type(inner).__name__, inner.requires_grad, inner.is_leaf

    x = AsyncCollectiveTensor(torch.ones(2)).requires_grad_() if is_leaf else Pending.apply(leaf(2))
    assert inside(probe, operator.add, x, torch.ones(2)) == ("FakeTensor", True, is_leaf)


def test_layouts_are_compared_with_the_examples():
    def probe(gm, inputs):
        return [dynamo.has_layouts(gm, inputs, [result]) for result in (x.t(), x)]

    x = torch.ones(2, 2)
    assert inside(probe, lambda x: x.t() + 1, x) == [True, False]


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x + 2


def test_a_break_is_seen_with_its_reason_and_line():
    seen = []
    with dynamo.watching_breaks(lambda reason, frames: seen.append((reason, frames[-1]))):
        torch.compile(broken, backend="eager")(torch.ones(1))
    ((reason, place),) = seen
    assert "graph_break" in reason and "\n" not in reason
    assert place == (__file__, broken.__code__.co_firstlineno + 2)


def test_a_skipped_function_is_traced_again_only_when_we_ask():
    def looping(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x + 1

    def breaks():
        seen = []
        with dynamo.watching_breaks(lambda *found: seen.append(found)):
            torch.compile(looping, backend=counting([]))(torch.ones(1))
        return len(seen)

    assert breaks() > 0 and breaks() == 0
    dynamo.retry_skipped_frames()
    assert breaks() > 0


def test_dynamo_stays_out_of_a_hidden_function_and_what_it_calls():
    def inner(x):
        return x + 1

    def outer(x):
        return inner(x * 2)

    graphs = []
    dynamo.hide(outer)
    assert torch.compile(outer, backend=counting(graphs))(torch.ones(1)) == 3
    assert graphs == []


def test_a_compile_holds_the_lock_which_is_re_entrant():
    def is_free():
        if is_acquired := dynamo.compile_lock.acquire(blocking=False):
            dynamo.compile_lock.release()
        return is_acquired

    def probe(*_):
        found = [is_free()]
        other = threading.Thread(target=lambda: found.append(is_free()))
        other.start()
        other.join()
        return found

    assert inside(probe, torch.sin, torch.ones(1)) == [True, False]


def test_a_graph_says_whether_it_ends_in_a_break():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    found = []
    torch.compile(broken, backend=counting(found, lambda gm, _: dynamo.ends_in_break(gm)))(leaf(2))
    assert found == [True, False]


def test_the_modes_in_which_a_node_runs():
    def fn(x):
        with torch.no_grad():
            x = x.sin()
        with torch.autocast("cpu"):
            x = x.cos()
        return x.exp()

    def probe(gm, _):
        nodes = gm.graph.find_nodes(op="call_method")
        return [dynamo.are_in_entry_modes(gm, [node]) for node in nodes]

    assert inside(probe, fn, torch.ones(2)) == [False, False, True]


def test_another_graph_can_take_over_which_arguments_are_weights():
    def probe(gm, _):
        other, inputs = fx.symbolic_trace(lambda a, b: a * b), gm.graph.find_nodes(op="placeholder")
        dynamo.describe_inputs(other, inputs)
        return sorted(map(dynamo.is_weight, other.graph.find_nodes(op="placeholder")))

    layer = nn.Linear(2, 2, bias=False)
    assert inside(probe, lambda x: layer(x), torch.ones(2)) == [False, True]


def test_only_a_note_on_its_nodes_says_that_a_stream_was_entered():
    side = torch.Stream("cpu")

    def fn(x):
        with side:
            x = x.sin()
        return x.cos()

    def probe(gm, _):
        first, second = gm.graph.find_nodes(op="call_method")
        found = dynamo.stream(dynamo.stream_of(first)), dynamo.stream_of(second)
        assert dynamo.has_streams(gm)
        dynamo.forget_stream(first)
        return *found, dynamo.has_streams(gm)

    assert inside(probe, fn, torch.ones(2)) == (side, None, False)
