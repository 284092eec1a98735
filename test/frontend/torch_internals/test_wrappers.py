"""AOTAutograd still makes its run-time wrappers where, and from what, we take it to."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._functorch.compilers import nop
from torch._functorch.partitioners import default_partition
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from remelt.frontend.torch_internals import wrappers

from support.compiled import leaf


def made(fn, *args, on_call=lambda: None):
    """The maker's call, the function for each graph, and the results of a call of the wrappers."""
    calls, functions = [], []

    def compile_(gm, _):
        def run(arguments):
            assert type(arguments) is list
            on_call()
            return list(gm(*arguments))

        functions.append(wrappers.boxed(run, None)[0])
        return run

    with wrappers.around_makers(lambda call: contextlib.nullcontext(calls.append(call))):
        results = aot_function(fn, compile_, partition_fn=default_partition)(*args)
    (call,) = calls
    assert isinstance(call, wrappers.MakerCall)
    return call, functions, results


def overwriting(x, y):
    x.mul_(2)
    return x + y


def two_views(x):
    y = x.sin()
    return x.argmax(), y[:1], y[1:]


def test_fresh_results_need_no_wrappers():
    call, _, _ = made(lambda x: (x.argmax(), x.sin(), x.detach() + 1), leaf(2))
    assert call.is_plain and not call.is_needed and not call.merges_inputs
    assert (call.tangents, call.with_bases) == ([1], [])


def test_autograds_node_gives_overwritten_arguments_then_results_then_bases():
    call, _, _ = made(overwriting, leaf(2).clone(), leaf(2))
    assert call.is_needed and call.tangents == [0, 1]
    assert call.analysis.mutated_inp_runtime_indices == [0]
    assert call.analysis.num_forward_returns == 2
    call, _, _ = made(two_views, leaf(2))
    assert call.is_needed and (call.tangents, call.with_bases) == ([3], [1])


def test_subclasses_and_merged_arguments_show():
    x = torch.ones(4)
    assert not made(torch.sin, TwoTensor(x, x.clone()))[0].is_plain
    assert made(overwriting, x[:2], x[1:3])[0].merges_inputs


def test_an_alias_that_the_graph_does_not_give_shows():
    x = torch.ones(4)
    call, _, _ = made(lambda x: x[1:], x)
    assert not call.invents_aliases([x], [x[1:]])
    assert call.invents_aliases([x], [x[1:].clone()])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_call_that_was_stored_makes_the_same_wrappers(requires_grad):
    def observed(function):
        x = torch.arange(3.0, requires_grad=requires_grad)
        y, view = function(x)
        gradients = torch.autograd.grad(y.sum(), x) if requires_grad else ()
        return [each.tolist() for each in (y, view, *gradients)], view._base is x

    def program(x):
        return x.sin(), x[1:]

    call, functions, (y, _) = made(program, leaf(3).requires_grad_(requires_grad))
    if requires_grad:
        y.sum().backward()  # which compiles the backward
    forward, backward = functions if requires_grad else (*functions, None)
    stored = pickle.loads(pickle.dumps(call.detached()))
    assert observed(stored.repeat(forward, backward)) == observed(program)


def test_the_wrappers_apply_our_subclass_whose_backward_takes_a_list():
    seen = []

    def subclass(theirs):
        class Ours(theirs):
            @staticmethod
            def backward(ctx, gradients):
                seen.append(list(gradients) if type(gradients) is list else "not boxed")
                return theirs.backward(ctx, gradients)

        return Ours

    x = leaf()
    with wrappers.subclassing(subclass):
        _, _, y = made(torch.sin, x)
    y.backward()
    assert seen == [[1]] and x.grad == x.cos()


def test_the_first_call_runs_under_a_dispatch_mode_unless_we_subclass():
    counts = []

    def on_call():
        counts.append(len(_get_current_dispatch_mode_stack()))

    with torch._functorch.config.patch(check_custom_op_aliasing=True):
        for patch in (contextlib.nullcontext(), wrappers.subclassing(lambda theirs: theirs)):
            with patch:
                made(torch.sin, leaf(), on_call=on_call)
    assert counts == [1, 0]


def test_another_thread_gets_torchs_own_wrappers():
    def elsewhere():
        return aot_function(torch.sin, nop, partition_fn=default_partition)(leaf()).requires_grad

    seen = []
    with wrappers.around_makers(seen.append), wrappers.subclassing(seen.append):
        assert ThreadPoolExecutor(1).submit(elsewhere).result()
    assert seen == []


def test_a_marked_axis_is_symbolic_in_the_next_graph():
    def backend(gm, inputs):
        seen.append([isinstance(n, torch.SymInt) for n in inputs[:-1]])
        return gm.forward

    seen, x = [], torch.ones(3, 4)
    wrappers.mark_dynamic(x, {1})
    torch.compile(torch.sin, backend=backend)(x)
    assert seen == [[True]]
