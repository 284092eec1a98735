"""`make_fx`, the Python dispatcher and our patches still work as the tracer takes them to."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx

from remelt.frontend.torch_internals import dispatcher, patching, tracing

from support.compiled import leaf

aten = torch.ops.aten


def trace(function, *inputs, decompositions=None, mode="fake"):
    settings = {"tracing_mode": mode, "_allow_non_fake_inputs": True}
    return tracing.make_fx(function, inputs, decompositions or {}, **settings)


def targets(graph):
    return [node.target for node in graph.nodes if node.op == "call_function"]


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_the_graph_can_be_read_while_it_is_traced():
    constant, seen = torch.ones(2), []

    def fn(x):
        with tracing.untraced():
            assert tracing.current_graph() is None
            hidden = x.cos()
        y = x * constant
        [read] = tracing.current_graph().find_nodes(op="get_attr")
        assert getattr(tracing.current_constants(), read.target) is constant
        assert tracing.node_of(hidden) is None
        seen.extend([tracing.current_graph(), tracing.node_of(y)])
        return y

    graph = trace(fn, torch.ones(2)).graph
    assert seen == [graph, graph.output_node().args[0]]
    assert targets(graph) == [aten.mul.Tensor] and tracing.current_graph() is None


def test_a_recorded_operator_gives_the_results_that_it_is_told_to():
    def fn(x):
        with tracing.untraced():
            results = [torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)]
        tracing.record(aten.sort.default, (tracing.node_of(x), 0), results)
        return results[1] + results[1].size(0)

    gm = trace(fn, torch.ones(3), mode="symbolic")
    assert gm(torch.tensor([5.0, 4.0])).tolist() == [3, 2]


def test_a_side_graph_takes_a_forward_and_later_its_backward():
    sides = []

    def fn(x):
        sides.append(side := tracing.SideGraph())
        twin = side.input(x)
        with side.tracing:
            y = twin.sin()
        assert twin.is_leaf and twin.untyped_storage() is x.untyped_storage()
        tangent = side.input(x.neg().detach())
        with side.tracing:
            torch.autograd.grad(y, twin, tangent, retain_graph=True)
        with torch.no_grad():
            x.mul_(2)
        with side.tracing, pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(y, twin, tangent)
        return x

    gm = trace(fn, leaf(2), decompositions={aten.cos.default: torch.exp})
    assert targets(gm.graph) == [aten.neg.default, aten.detach.default, aten.mul_.Tensor]
    assert targets(sides[0].graph) == [aten.sin.default, aten.exp.default, aten.mul.Tensor]


def test_protected_nodes_outlive_each_removal_of_dead_code():
    def fn(x):
        tracing.protect(tracing.current_graph(), lambda node: node.target is aten.sin.default)
        x.sin(), x.cos()
        return x

    graph = trace(fn, torch.ones(2)).graph
    assert graph.eliminate_dead_code() and targets(graph) == [aten.sin.default]


def test_autograds_saving_shows():
    assert tracing.saves_tensors(leaf(2).sin().grad_fn)
    assert not tracing.saves_tensors(leaf(2).neg().grad_fn)
    assert not tracing.are_saved_tensors_hooked()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert tracing.are_saved_tensors_hooked()


def test_a_diverted_kernel_runs_only_for_the_thread_that_asks_and_only_in_tracing(monkeypatch):
    op, x = aten.arcsinh.default, torch.ones(2)
    monkeypatch.setattr(op, "py_kernels", {})
    monkeypatch.setattr(op, "_dispatch_cache", {})

    def traced():
        return targets(trace(lambda x: x.arcsinh(), x).graph)

    assert traced() == [aten.asinh.default]  # which fills the cache
    assert not dispatcher.has_python_kernel(op, dispatcher.COMPOSITE)
    assert dispatcher.cpp_kernel(op, dispatcher.COMPOSITE)(x).equal(x.asinh())
    dispatcher.divert(op, dispatcher.COMPOSITE, torch.neg)
    with dispatcher.diverting():
        assert traced() == [aten.neg.default] and elsewhere(traced) == [aten.asinh.default]
        assert x.arcsinh().equal(x.asinh())
        kernel: dispatcher.Kernel = dispatcher.kernel(op, dispatcher.COMPOSITE)
        assert kernel(x).equal(-x)
    assert traced() == [aten.asinh.default]


def test_the_dispatcher_has_the_kernels_that_we_go_past():
    assert dispatcher.has_python_kernel(aten.upsample_nearest2d.default, dispatcher.Key.Autograd)
    assert dispatcher.has_python_kernel(aten.one_hot.default, dispatcher.COMPOSITE)


def test_the_helpers_of_decompositions_agree_with_eager():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert dispatcher.decompositions_of([aten.trace])[aten.trace.default](torch.eye(3)) == 3
    assert dispatcher.contiguous_strides(x.shape) == x.contiguous().stride()
    assert dispatcher.memory_format_of(x) is torch.channels_last
    resized = torch.nn.functional.interpolate(x, scale_factor=(1.7, 0.5))
    assert [*dispatcher.resized_shape(x.shape, None, [1.7, 0.5])] == [*resized.shape[2:]]


def test_a_replacement_is_seen_by_one_thread_and_for_a_while():
    owner = types.SimpleNamespace(answer=lambda: "theirs")
    with patching.replaced(owner, "answer", lambda: "ours"):
        kept: patching.Function = owner.answer
        assert (kept(), elsewhere(kept)) == ("ours", "theirs")
    assert kept() == owner.answer() == "theirs"


def test_dynamo_makes_no_graph_of_a_stand_in():
    graphs = []

    def backend(gm: fx.GraphModule, inputs):
        graphs.append(gm)
        return gm

    owner = types.SimpleNamespace(function=torch.cos)
    with patching.replaced(owner, "function", torch.sin):
        torch.compile(owner.function, backend=backend)(torch.ones(2))
    assert not graphs
