"""Each private part of torch that the runtime uses still does what the runtime takes it to do."""

import contextlib
import ctypes
import datetime
import inspect
import struct
import weakref
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from remelt.runtime import torch_internals

from support.compiled import leaf

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


def probed(x, probe, seen):
    """`x` behind a node whose backward adds to `seen` what `probe(gradient)` gives."""
    y = x.clone()
    y.grad_fn.register_prehook(lambda gradients: seen.append(probe(gradients[0])))
    return y


def test_the_kinds_of_operator():
    kinds = [
        torch_internals.OpOverload,
        torch_internals.OpOverloadPacket,
        torch_internals.HigherOrderOperator,
    ]
    for kind, op in zip(
        kinds, [aten.add.Tensor, aten.add, torch.ops.higher_order.cond], strict=True
    ):
        assert [each for each in kinds if isinstance(op, each)] == [kind]


def test_a_schema_tells_of_defaults_writes_and_aliases():
    schema = torch_internals.schema_of(aten.add.out)
    x, _, alpha, out = schema.arguments
    assert (schema.name, schema.is_mutable) == ("aten::add", True)
    assert isinstance(x.type, torch.TensorType) and x.alias_info is None and not x.is_out
    assert (alpha.name, alpha.default_value, alpha.kwarg_only) == ("alpha", 1, True)
    assert out.is_out and out.alias_info.is_write
    assert [result.alias_info.before_set for result in schema.returns] == [{"a"}]
    assert out.alias_info.before_set == {"a"}


def test_a_pytree_keeps_none_as_a_leaf_and_a_dict_in_its_order():
    tree = {"b": [1, None], "a": (2,)}
    leaves, spec = torch_internals.pytree.tree_flatten(tree)
    assert leaves == torch_internals.pytree.tree_leaves(tree) == [1, None, 2]
    assert torch_internals.pytree.tree_unflatten(leaves, spec) == tree


def test_a_view_shares_its_bases_version_and_storage():
    x = torch.zeros(4)
    view, other = x[1:][1:], x.clone()
    view.add_(1)
    assert list(map(torch_internals.version_of, (x, view, other))) == [1, 1, 0]
    assert torch_internals.base_of(view) is x and torch_internals.base_of(x) is None
    assert list(map(torch_internals.is_view, (x, view))) == [False, True]
    assert [torch_internals.is_alias_of(x, y) for y in (view, x.data, other)] == [True, True, False]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, FakeTensorMode])
def test_a_storage_has_an_identity_even_without_memory(mode):
    with mode():
        x, other = torch.zeros(0), torch.zeros(0)
        own, views, others = map(torch_internals.storage_identity, (x, x[1:], other))
    assert own == views != others


def test_whether_another_tensor_has_the_storage():
    x = torch.zeros(2)
    view, storage = x[1:], x.untyped_storage()
    assert torch_internals.shares_storage(x)
    del view
    assert not torch_internals.shares_storage(x) and storage is x.untyped_storage()


def test_the_parts_of_a_wrapper():
    a, b = torch.zeros(2), torch.ones(2)
    assert torch_internals.parts_of(a, "x") == {"x": a}
    assert torch_internals.parts_of(TwoTensor(a, b), "x") == {"x.a": a, "x.b": b}


def test_tensors_without_memory():
    x, inside = torch.zeros(2, 2), []
    torch.vmap(lambda row: inside.append(torch_internals.has_storage(row)) or row)(x)
    assert inside == [False]
    assert torch_internals.has_storage(x) and not torch_internals.has_storage(x.to_sparse())
    assert torch_internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not torch_internals.is_zero_tensor(x)


@pytest.mark.parametrize("write", [lambda x: x.data.zero_(), lambda x: x.data_ptr()])
def test_a_lazy_clone_keeps_the_memory_when_the_original_is_written(write):
    x = torch.ones(8)
    clone, address = torch_internals.lazy_clone(x), x.const_data_ptr()
    assert clone.const_data_ptr() == address
    write(x)
    assert clone.const_data_ptr() == address != x.const_data_ptr()
    assert clone.tolist() == [1] * 8


def test_the_last_owner_of_lazily_cloned_memory_takes_it_back_without_a_copy():
    x = torch.ones(8)
    address = x.data_ptr()
    torch_internals.lazy_clone(x)
    assert torch._C._is_cow_tensor(x)
    assert x.data_ptr() == address and not torch._C._is_cow_tensor(x)


def test_a_borrowed_storage_keeps_its_attributes_for_as_long_as_a_tensor_uses_it():
    x = torch.arange(4.0)
    storage = torch_internals.borrowed_storage(x.data_ptr() + 4, x.device, 8)
    storage.owner, owner = x, weakref.ref(x)
    borrower = torch.empty(0).set_(storage)
    del x, storage
    assert borrower.tolist() == [1, 2] and owner() is not None
    del borrower
    assert owner() is None


def test_allocating_and_reinterpreting_go_past_the_dispatcher():
    numbers = torch.arange(10.0)[2:]
    with Calls() as calls:
        empty = torch_internals.empty_strided_cpu((2, 3), (1, 4), torch.int16)
        alias = torch_internals.reinterpret(numbers, (2, 2), (1, 3), 1)
    assert calls.seen == []
    assert (empty.shape, empty.stride(), empty.dtype) == ((2, 3), (1, 4), torch.int16)
    assert empty.untyped_storage().nbytes() == 20
    assert alias.tolist() == [[3, 6], [4, 7]] and alias._base is None
    assert alias.untyped_storage() is numbers.untyped_storage()


def test_autograd_is_turned_off_and_on():
    with torch.enable_grad():
        for wanted in (False, True):
            torch_internals.set_grad_enabled(wanted)
            assert (leaf(1) * 2).requires_grad is wanted


def test_forward_mode_and_transforms_show():
    assert (torch_internals.dual_level(), torch_internals.current_transform()) == (-1, None)
    with forward_ad.dual_level():
        assert torch_internals.dual_level() == 0
    seen = []
    torch.vmap(lambda x: seen.append(torch_internals.current_transform()) or x)(torch.ones(2))
    assert seen != [None] and len(seen) == 1


def test_autocast_shows_and_is_suspended():
    x = torch.ones(2, 2)
    assert not torch_internals.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert torch_internals.is_any_autocast_enabled()
        with torch_internals.without_autocast():
            assert not torch_internals.is_any_autocast_enabled()  # or a plan would recurse
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_dispatch_modes_are_counted_and_suspended():
    with FakeTensorMode(), Calls() as calls:
        assert torch_internals.dispatch_mode_count() == 2
        with torch_internals.without_dispatch_modes():
            assert type(torch.tensor(True)) is torch.Tensor
    assert calls.seen == [] and torch_internals.dispatch_mode_count() == 0


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_each_tracer_shows():
    seen = []

    def probe(x):
        is_fake, is_fx = torch_internals.is_under_fake_mode(), torch_internals.is_under_make_fx()
        has_modes = torch_internals.dispatch_mode_count() > 0
        seen.append((has_modes, is_fake, is_fx, torch_internals.is_jit_tracing()))
        return x + 1

    probe(torch.ones(1))
    with FakeTensorMode():
        probe(torch.ones(1))
    make_fx(probe)(torch.ones(1))
    torch.jit.trace(probe, torch.ones(1), check_trace=False)
    assert seen == [(0, 0, 0, 0), (1, 1, 0, 0), (1, 0, 1, 0), (0, 0, 0, 1)]


def test_a_batch_of_gradients_is_taken_apart_and_put_together():
    x, batch, stacks = leaf(2), torch.randn(3, 2), []

    def doubled(gradient):
        assert torch_internals.is_batched(gradient) and gradient.shape == (2,)
        stacks.append(torch_internals.as_stack(gradient))
        return torch_internals.as_batch(2 * stacks[0])

    y = x.clone()
    y.register_hook(doubled)
    (found,) = torch.autograd.grad(y, x, batch, is_grads_batched=True)
    assert not torch_internals.is_batched(stacks[0])
    assert stacks[0].equal(batch) and found.equal(2 * batch)


def test_a_backward_knows_its_task_and_whether_the_graph_is_kept():
    def probe(_):
        torch_internals.after_task(lambda: seen.append("end"))
        return torch_internals.task_id(), torch_internals.keeps_graph()

    seen = []
    y = probed(probed(leaf(), probe, seen), probe, seen)
    y.backward(retain_graph=True)
    y.backward()
    first, second = seen[0][0], seen[-3][0]
    assert first != second
    assert seen == [(first, True)] * 2 + ["end"] * 2 + [(second, False)] * 2 + ["end"] * 2


def test_a_backward_knows_which_nodes_will_run():
    x, w, seen = leaf(), leaf(), []
    a, b = x.sin(), w.sin()
    y = probed(a + b, lambda _: [torch_internals.will_run(z.grad_fn) for z in (a, b)], seen)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [[True, False], [True, True]]


def test_a_backward_knows_which_gradients_are_asked_for():
    x, seen = leaf(), []
    inner = x.sin()
    y = probed(inner, lambda _: torch_internals.nodes_asked_for(), seen)
    for asked in ([inner, x], torch.autograd.graph.get_gradient_edge(inner)):
        torch.autograd.grad(y, asked, retain_graph=True)
    y.backward(inputs=[inner], retain_graph=True)
    y.backward()
    assert seen == [[inner.grad_fn]] * 3 + [[]]


def test_hooks_land_in_the_table_which_outlives_the_tensor():
    x, seen = leaf(), []
    inner = x + 1
    table, y = weakref.ref(torch_internals.new_hook_table(inner)), inner + 1
    assert table() == {}
    inner.register_hook(seen.append)
    del inner
    assert list(table().values()) == [seen.append]
    y.backward()
    assert seen == [1]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_bare_apply_makes_a_node_that_can_free_its_saved_tensors_early(retain_graph):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(slope := 2 * x)
            ctx.slope = weakref.ref(slope)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            found = gradient * ctx.saved_tensors[0]
            ctx.maybe_clear_saved_tensors()
            assert (ctx.slope() is not None) == retain_graph
            return found

    x = leaf()
    torch_internals.bare_apply(Square)(x).backward(retain_graph=retain_graph)
    assert x.grad == 2 * x


def test_a_module_reads_and_writes_its_tables():
    module, weight, child = nn.Module(), nn.Parameter(torch.ones(1)), nn.ReLU()
    tables = (
        {"weight": weight},
        {"kept": torch.ones(1), "transient": torch.ones(1)},
        {"child": child},
    )
    assert vars(module).keys() >= set(torch_internals.TABLES)
    torch_internals.replace_tables(module, *tables)
    torch_internals.transient_buffers_of(module).add("transient")
    assert list(module.state_dict()) == ["weight", "kept"]
    assert module.weight is weight and module.child is child
    module.weight, module.kept, module.child = nn.Parameter(weight), torch.zeros(1), nn.Tanh()
    assert torch_internals.parameters_of(module) is tables[0]
    assert torch_internals.buffers_of(module) is tables[1]
    assert torch_internals.children_of(module) is tables[2]
    assert [next(iter(table.values())) for table in tables] == [
        module.weight,
        module.kept,
        module.child,
    ]


def test_a_process_group_is_found_by_name_with_its_backend(tmp_path):
    store, timeout = f"file://{tmp_path}/store", datetime.timedelta(seconds=77)
    distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        group = torch_internals.process_group(distributed.group.WORLD.group_name)
        assert group is distributed.group.WORLD
        with pytest.raises(RuntimeError):
            torch_internals.process_group("no such group")
        gloo = torch_internals.gloo_backend(group)
        group.set_timeout(timeout)
        assert torch_internals.timeout_of(gloo) == timeout
        assert callable(gloo.send) and callable(gloo.recv)
        x, (gathered, scattered) = torch.arange(3.0), torch.zeros(2, 3)
        options = distributed.ReduceScatterOptions()
        torch_internals.all_gather_of(group)(gathered, x).wait()
        torch_internals.reduce_scatter_of(group)(scattered, x, options).wait()
        assert gathered.tolist() == scattered.tolist() == [0, 1, 2]
    finally:
        distributed.destroy_process_group()


def test_the_generators_state_is_a_mersenne_twister_behind_its_position():
    generator = torch.Generator().manual_seed(5489)
    state = generator.get_state().numpy().tobytes()
    assert len(state) == torch_internals.GENERATOR_STATE_BYTES
    seed, left, _, position, *words = struct.unpack_from("<QiiQ2Q", state)
    assert (seed, left, position, words) == (5489, 1, 0, [5489, 1301868182])
    torch.rand(3, generator=generator)
    _, left, _, position = struct.unpack_from("<QiiQ", generator.get_state().numpy().tobytes())
    assert (left, position) == (622, 3)


def test_the_profiler_shows_and_takes_a_range():
    assert torch_internals.profiler_state[torch_internals.IS_PROFILING] is False
    with torch.profiler.profile() as profile, torch_internals.profiled_range("a kernel"):
        assert torch_internals.profiler_state[torch_internals.IS_PROFILING] is True
    assert "a kernel" in [event.name for event in profile.events()]


def test_the_current_stream_is_read_by_a_devices_index():
    """Without a GPU, only torch's own declaration can tell."""
    stubs = (Path(inspect.getfile(torch)).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in stubs
    if torch.version.cuda:
        assert callable(torch_internals.cuda_stream_getter())
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream(0)):
            assert torch_internals.cuda_stream_getter()(0) == stream.cuda_stream


def test_a_capture_reserves_random_words_as_inductors_does():
    """Without a GPU, only torch's own use can tell."""
    source = (Path(inspect.getfile(torch)).parent / "_inductor" / "inductor_prims.py").read_text()
    assert "seed_t, off_t, intra_t = torch.ops.inductor_prims.inductor_reserve_rng_state(" in source
    if torch.cuda.is_available():
        generator = torch.cuda.manual_seed(7) or torch.cuda.default_generators[0]
        assert list(map(int, torch_internals.reserve_under_capture(generator, 8))) == [7, 0, 0]


def test_the_openmp_runtime_is_the_one_that_torch_sets_up():
    openmp, before = torch_internals.openmp_library(), torch.get_num_threads()
    assert ctypes.cast(openmp["GOMP_parallel"], ctypes.c_void_p).value
    try:
        torch.set_num_threads(before + 1)
        assert openmp.omp_get_max_threads() == before + 1
    finally:
        torch.set_num_threads(before)


def test_a_compiled_call_keeps_its_state_across_graph_breaks():
    states = []

    def backend(gm, inputs):
        return lambda *args: (states.append(torch_internals.compiled_call_state()), gm(*args))[1]

    @torch.compile(backend=backend)
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    broken(torch.ones(2)), broken(torch.ones(2))
    assert states[0] is states[1] is not states[2] is states[3]
