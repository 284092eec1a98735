"""What we share with `torch.export`, and what we patch while we export, is still there."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from remelt.frontend.torch_internals import exporting, fake_tensors, isolation, tracing

aten = torch.ops.aten


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def mode():
    env = fake_tensors.ShapeEnv(specialize_zero_one=False, allow_scalar_outputs=True)
    return fake_tensors.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)


def size(mode, example):
    symbol = fake_tensors.new_symbol(mode.shape_env, "n", example, 1, fake_tensors.UNBOUNDED)
    return mode.shape_env.create_symintnode(symbol, hint=example)


def traced(mode, fn, *inputs):
    """The calls in its graph."""
    with isolation.tracing(), mode:
        gm = tracing.make_fx(lambda inputs: fn(*inputs), [list(inputs)], {})
    return [node for node in gm.graph.nodes if node.op == "call_function"]


def test_compiled_functions_and_modules_are_unwrapped():
    for fn in (nn.Linear(1, 1), lambda x: x):
        assert exporting.uncompiled(torch.compile(fn)) is exporting.uncompiled(fn) is fn


def test_dynamic_shapes_are_checked_and_listed_by_leaves():
    n, arguments = Dim("n"), {"pair": (torch.ones(2), torch.ones(3)), "count": 4}
    wanted = [{0: n}, None, Dim.DYNAMIC]
    for shapes in (({0: n}, None), Dim.DYNAMIC), {"pair": ({0: n}, None), "count": Dim.DYNAMIC}:
        assert exporting.shapes_of_leaves(arguments, shapes) == wanted
    with pytest.raises(Exception, match="dynamic_shapes"):
        exporting.shapes_of_leaves(arguments, {"other": None})


def test_the_kinds_of_dim():
    hints = Dim.AUTO, Dim.DYNAMIC, Dim.STATIC
    assert all(isinstance(hint, exporting.DimHint) for hint in hints)
    assert len({hint.type for hint in hints}) == 3 and Dim.AUTO(min=3).type is Dim.AUTO.type
    assert exporting.plain_dim(torch.export.dynamic_shapes._StaticDim(3)) == 3
    assert exporting.plain_dim(Dim.AUTO) is Dim.AUTO


def test_a_tensor_is_indexed_by_a_number_from_data(mode):
    with mode, exporting.SymbolicIndexing():
        position = torch.empty((), dtype=torch.int64).item()
        assert torch.empty(4, 3)[position].shape == (3,)


def test_only_this_thread_is_told_that_it_exports():
    def answers():
        oblivious = torch.fx.experimental._config.backed_size_oblivious
        return {torch.compiler.is_compiling(), torch.compiler.is_exporting(), oblivious}

    with isolation.tracing():
        assert (answers(), elsewhere(answers)) == ({True}, {False})
    assert answers() == {False}


def test_a_trace_leaves_modules_alone_and_notes_each_forward(mode):
    call = nn.Module.__call__

    def forward(x):
        assert nn.Module.__call__ is call
        return x.sin()

    [node] = traced(mode, forward, mode.from_tensor(torch.ones(2)))
    assert node.target is aten.sin.default and __file__ in node.stack_trace


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_runs_once(use_reentrant):
    runs, x = [], torch.ones(2, requires_grad=True)
    with isolation.tracing():
        y = checkpoint(lambda x: runs.append(1) or x.sin().sin(), x, use_reentrant=use_reentrant)
        y.sum().backward()
    assert runs == [1]


def test_an_lstm_is_traced_without_onednn(mode):
    layer = nn.LSTM(4, 4).requires_grad_(False)
    with torch.no_grad():
        calls = traced(mode, lambda x: layer(x)[0], mode.from_tensor(torch.ones(2, 1, 4)))
    assert calls and not any("mkldnn" in str(node.target) for node in calls)


def test_a_convolution_puts_no_guard_on_its_batch(mode):
    with mode:
        x, weight = torch.empty(size(mode, 2), 3, 5, 5), torch.empty(3, 3, 1, 1)
    assert traced(mode, torch.conv2d, x, weight) and not mode.shape_env.guards


def test_builtins_put_no_guard_on_a_size(mode):
    n = size(mode, 6)
    with isolation.symbolic_builtins():
        found = max(n, 4), min(n, 4), math.pow(n, 2)
        assert elsewhere(lambda: type(math.pow(2, 2))) is float
    assert not mode.shape_env.guards and [x.node.hint for x in found] == [6, 4, 36]


def test_a_modules_attributes_change_for_this_thread_alone():
    module, modes = nn.BatchNorm1d(2), set()
    mean = module.running_mean
    with isolation.private_attributes([module], modes):
        module.running_mean, module.eps, module.weight = None, 1, None
        assert module.training and (module.running_mean, module.eps) == (None, 1)
        assert elsewhere(lambda: module.running_mean) is mean
    assert module.running_mean is mean and module.weight is not None and module.eps < 1
    assert modes == {True}
