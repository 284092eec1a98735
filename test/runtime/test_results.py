"""Graphs with several results, of which a loss may use some, and some may use others."""

import gc
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from support.compiled import Compiled, Compiler, assert_close, gradients, leaf

WATCHED = "a result that it also uses"


def heads(x, w, v):
    hidden = x.sin()
    return hidden * w, (hidden * 0).sqrt().t() * v, hidden.sum()


def for_each_use(compile_):
    fn, leaves, found = compile_(heads), (leaf(3, 4), leaf(4), leaf(3)), []
    for used in ([0], [2], [0, 2], [0, 1, 2]):
        results = fn(*leaves)
        found.append(gradients(sum(results[i].sum() for i in used), *leaves))
    return found


def test_a_result_that_goes_unused_stays_out_of_the_gradients(any_way):
    any_way.check(for_each_use)


def test_so_it_does_with_dynamic_sizes(tmp_path):
    Compiler("direct", tmp_path, dynamic=True).check(for_each_use)


def test_so_it_does_in_a_graph_of_tensor_subclasses(direct):
    def scenario(compile_):
        x, w, v = (TwoTensor(torch.randn(n), torch.randn(n)) for n in ((3, 4), (4,), (3,)))
        leaves = [each.requires_grad_() for each in (x, w, v)]
        found = gradients(compile_(heads)(*leaves)[0].sum(), *leaves)
        return [each if each is None else (each.a, each.b) for each in found]

    direct.check(scenario)


def test_a_result_goes_unused_beyond_a_graph_break(target):
    def fn(x, v):
        used, unused = x.cos(), (x * 0).sqrt() * v
        torch._dynamo.graph_break()
        return used.sum(), unused * 2

    x, v = leaf(4), leaf(4)
    Compiled(fn, target)(x, v)[0].backward()
    assert_close(x.grad, -x.sin())
    assert v.grad is None


def test_a_function_is_given_zeros_for_its_own_unused_result():
    class Pair(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: (a * 1, b * 1))
        backward = staticmethod(lambda ctx, first, second: (first, second + 1))

    x, v = leaf(2), leaf(2)
    Compiled(lambda x, v: Pair.apply(x * 2, v * 3))(x, v)[0].sum().backward()
    assert (x.grad.tolist(), v.grad.tolist()) == ([2, 2], [3, 3])


def test_nothing_behind_an_unused_result_is_visited(any_way):
    def scenario(compile_):
        a, b, calls = leaf(2), leaf(2), []
        computed = b.exp()
        for name, x in (("a", a), ("b", b), ("computed", computed)):
            x.register_hook(lambda _, name=name: calls.append(name))
            if x.is_leaf:
                x.register_post_accumulate_grad_hook(lambda _, name=name: calls.append(name))
        compile_(lambda a, b: (a * 2, a * b))(a, computed)[0].sum().backward()
        computed.sum().backward()  # its saved tensor is still there
        return calls, a.grad, b.grad

    any_way.check(scenario)


def layers(x, w):
    first = (x @ w).tanh()
    second = first * first
    return first, second, (second * w[0] + first).sum()


@pytest.mark.parametrize("watched", [[0], [1], [0, 1]])
def test_a_result_that_is_also_used_inside_retains_its_whole_gradient(jit, watched):
    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        results = compile_(layers)(x, w)
        for i in watched:
            results[i].retain_grad()
        (results[2] + results[0].sum()).backward()
        return [results[i].grad for i in watched], x.grad, w.grad

    jit.check(scenario, WATCHED)


def test_a_hook_on_such_a_result_changes_what_flows_on(jit):
    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        first, _, loss = compile_(layers)(x, w)
        first.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3))
        del first
        return gradients(loss, x, w)

    jit.check(scenario, WATCHED)


@pytest.mark.parametrize("with_inputs", [False, True])
def test_one_result_is_differentiated_by_another(jit, with_inputs):
    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        first, _, loss = compile_(layers)(x, w)
        return gradients(loss + first.sum(), first, *([w] if with_inputs else []))

    jit.check(scenario, WATCHED)


def test_unless_it_is_watched_the_kernels_do_it_all(any_way):
    def scenario(compile_):
        x, w = leaf(3, 4), leaf(4, 4)
        first, second, loss = compile_(layers)(x, w)
        first.register_hook(lambda gradient: gradient * 0).remove()
        loss.register_hook(lambda gradient: gradient * 2)
        return gradients(loss + first.sum(), x, w, retain_graph=True), gradients(second.sum(), x)

    any_way.check(scenario)


def test_a_bundle_refuses_to_give_a_part_of_such_a_gradient(tmp_path):
    first, _, loss = Compiler("bundle", tmp_path)(layers)(leaf(3, 4), leaf(4, 4))
    first.retain_grad()
    with pytest.raises(RuntimeError, match=f"bundle has only its compiled backward.*{WATCHED}"):
        (loss + first.sum()).backward()


def test_a_call_is_freed_without_the_collector(any_way):
    fn, w = any_way(layers), leaf(4, 4)
    fn(leaf(3, 4), w)
    gc.disable()
    try:
        x = leaf(3, 4)
        results = fn(x, w)
        alive = [weakref.ref(each.untyped_storage()) for each in (x, *results)]
        del x, results
        assert [each() for each in alive] == [None] * 4
    finally:
        gc.enable()


def test_a_second_backward_needs_a_retained_graph(any_way):
    loss = any_way(layers)(leaf(3, 4), leaf(4, 4))[2]
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_results_that_share_nothing_take_a_backward_each(any_way):
    def scenario(compile_):
        x, seen = leaf(5), []
        first, second = compile_(lambda x: ((x + 1).sin().sum(), x.exp().sum()))(x)
        for loss in (first, second):
            loss.backward()
            seen.append(x.grad.clone())
        with pytest.raises(RuntimeError, match="a second time"):
            second.backward()
        return seen

    any_way.check(scenario)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_loss_that_is_kept_after_its_backward_keeps_nothing_else(jit, is_watched):
    def fn(x, w, scale):
        hidden = (x @ w).tanh()
        return hidden, (hidden @ w).sum(), scale.exp()

    run, args, saved = jit(fn), (torch.randn(9, 9), leaf(9, 9), leaf(1)), []

    def pack(x):
        saved.append(weakref.ref(box := x.detach()))
        return box

    run(*args)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        hidden, loss, independent = run(*args)
    if is_watched:
        hidden.retain_grad()
    loss.backward()
    del hidden, independent
    assert saved and [each() for each in saved] == [None] * len(saved)
