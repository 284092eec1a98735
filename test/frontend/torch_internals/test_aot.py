"""AOTAutograd can still be halted between its stages, and tells there what we take it to."""

import contextlib

import pytest
import torch
from torch import fx
from torch._dynamo import exc
from torch._functorch import config, partitioners
from torch.autograd import grad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from remelt.frontend.torch_internals import aot, dynamo, tracing, wrappers

from support.compiled import Compiled, assert_close, leaf
from support.dynamo_graphs import inside

aten = torch.ops.aten


class Backend:
    """Runs AOTAutograd's two stages, with torch's own partition between them."""

    def __init__(self, *, guesses_strides=True):
        self.guesses_strides, self.calls = guesses_strides, []

    def trace(self, function, inputs, **settings):
        self.calls.append("trace")
        return tracing.make_fx(function, inputs, {}, **settings)

    def grad(self, outputs, inputs, **settings):
        if isinstance(inputs, list):
            self.calls.append(sorted(settings))
            self.has_autocast = torch.is_autocast_enabled("cpu")
        return grad(outputs, inputs, **settings)

    def __call__(self, gm, inputs):
        settings = aot.settings(replays_views=True, guesses_strides=self.guesses_strides)
        with settings, contextlib.ExitStack() as stack:
            self.stages = stages = aot.Stages(stack, gm, inputs, self.trace, self.grad)
            stages.run_passes()
            self.nodes = list(stages.graph.graph.nodes)
            if stages.forward_outputs is None:
                stages.graph.recompile()
                return stages.finish(*wrappers.boxed(lambda args: stages.graph(*args), None))
            count = stages.forward_outputs
            stubs = partitioners.default_partition(stages.graph, None, num_fwd_outputs=count)
            functions = (lambda args, stub=stub: stub(*args) for stub in stubs)
            return stages.finish(*wrappers.boxed(*functions), stubs)

    def run(self, fn, *args):
        return torch.compile(fn, backend=self, fullgraph=True)(*args)


def test_a_graph_without_a_backward_keeps_its_writes():
    backend, x = Backend(), torch.ones(3)
    assert backend.run(lambda x: x.add_(1)[1:], x)._base is x and x.tolist() == [2, 2, 2]
    assert backend.calls == ["trace"] and backend.stages.forward_outputs is None
    assert aten.add_.Tensor in [node.target for node in backend.nodes]


def test_a_joint_graph_is_traced_and_differentiated_by_us():
    backend, layer, x = Backend(), torch.nn.Linear(3, 3, bias=False), leaf(2, 3)
    with torch.autocast("cpu"):
        results = backend.run(layer, x), layer(x)
    assert_close(*(grad(y.sum(), x)[0] for y in results))
    assert backend.calls == ["trace", ["allow_unused", "grad_outputs"]] and not backend.has_autocast
    inputs = [node for node in backend.nodes if node.op == "placeholder"]
    assert [node.target for node in inputs] == ["primals_1", "primals_2", "tangents_1"]
    assert [inputs[i].meta["val"].shape for i in backend.stages.weights] == [(3, 3)]
    assert not any(map(aot.is_opaque, inputs))
    products = [node.meta for node in backend.nodes if node.target is aten.mm.default]
    assert [meta["partitioner_tag"] for meta in products] == ["is_forward", *["is_backward"] * 2]
    assert len({meta["seq_nr"] for meta in products}) == 1


@pytest.mark.parametrize(("is_wrapped", "overwritten"), [(False, [1]), (True, [2])])
def test_the_forward_gives_overwritten_inputs_and_results(is_wrapped, overwritten):
    def fn(x, y):
        y.add_(1)
        return x.sin()

    backend = Backend()
    x = TwoTensor(torch.ones(2), torch.ones(2)) if is_wrapped else torch.ones(2)
    backend.run(lambda x, y: fn(x.cos(), y), x, leaf(2).clone())
    assert backend.stages.overwritten == overwritten
    assert backend.stages.forward_outputs == 1 + overwritten[0]


def test_the_forward_gives_the_bases_of_results_that_alias():
    def fn(x):
        y = x.sin()
        return y[:1], y[1:]

    backend = Backend()
    backend.run(fn, leaf(2))
    assert backend.stages.forward_outputs == 3


@pytest.mark.parametrize(("guesses", "strides"), [(True, (1, 3)), (False, (2, 1))])
def test_a_tangent_is_laid_out_like_its_result(guesses, strides):
    backend = Backend(guesses_strides=guesses)
    backend.run(lambda x: x.t().sin(), leaf(2, 3))
    assert backend.nodes[1].meta["val"].stride() == strides


def test_a_users_pass_on_the_joint_graph_runs_once():
    seen = []
    with config.patch(joint_custom_pass=lambda gm, inputs: seen.append(gm) or gm):
        Backend().run(lambda x: x.sin(), leaf(2))
    assert [isinstance(gm, fx.GraphModule) for gm in seen] == [True]


def test_a_checkpoint_is_repeated_in_a_graph_that_runs_its_own_backward():
    def fn(x):
        y = checkpoint(lambda x: x.sin().sin(), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)[0].detach()

    backend, x = Backend(), leaf(3)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_close(backend.run(fn, x), fn(x))
    assert [node.target for node in backend.nodes].count(aten.sin.default) == 3


def test_a_backward_may_run_twice_and_a_float_may_change():
    compiled, x = Compiled(lambda x, p: x.sin().sin().clamp(max=p), dynamic=True), leaf(3)
    for p in (0.25, 0.5, 0.75):
        y = compiled(x, p).sum()
        assert_close(grad(y, x, retain_graph=True)[0], grad(y, x)[0])
    assert compiled.graphs == 1 and compiled.report.kernels


def test_a_signal_has_dynamo_start_again():
    calls = []

    def backend(gm, inputs):
        calls.append(gm)
        if len(calls) == 1:
            raise exc.TensorifyScalarRestartAnalysis
        return gm

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))
    assert len(calls) == 2 and issubclass(exc.TensorifyScalarRestartAnalysis, aot.SIGNALS)


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_dynamos_graph_holds_for_data_and_autocast(dynamic):
    def fn(x):
        with torch.autocast("cpu"):
            return x.data + 1

    def look(gm, inputs):
        *_, argument = gm.graph.find_nodes(op="placeholder")
        return {node.target for node in gm.graph.nodes}, dynamo.was_passed_dynamic(argument)

    targets, is_dynamic = inside(look, fn, torch.ones(3), dynamic=dynamic)
    assert {dynamo.GET_DATA, dynamo.ENTER_AUTOCAST} <= targets and is_dynamic == dynamic
