"""When values and their memory are needed, and the peak that follows."""

import pytest

from remelt.dialects import ops
from remelt.dialects.graph import Tagged
from remelt.transforms.analysis import liveness, peak
from remelt.transforms.analysis.liveness import Liveness, LiveSet
from remelt.transforms.plan_memory import PlanMemory

from support.graphs import MIB, Function, matrix


def mib(curve):
    return [size / MIB for size in curve]


def test_a_use_of_an_alias_is_a_use_of_its_base():
    f = Function()
    a = f.call(*f.arguments)
    b = f.kernel(f.alias(a, a.shape, (1, 512)))
    c = f.call(b)
    live = Liveness(f.returning(b))
    assert [(live[x].first, live[x].last) for x in (a, b, c)] == [(0, 2), (2, 4), (3, 3)]
    assert mib(live.bytes()) == [1, 1, 2, 2, 1]


@pytest.mark.parametrize(("kind", "last"), [("all_to_all", 3), ("all_reduce", 1)])
def test_a_collective_holds_memory_from_its_start_to_its_wait(kind, last):
    f = Function()
    sent = f.call(*f.arguments)
    token = f.start(sent, kind)
    f.call(*f.arguments)
    received = f.wait(token)
    live = Liveness(f.graph)
    assert (live[sent].last, live[received].first, live[received].last) == (last, 1, 3)


def test_what_an_unknown_operator_sees_is_not_private():
    f = Function()
    seen, unseen = f.kernel(*f.arguments), f.kernel(*f.arguments)
    made, product = f.call(seen, target="my.op.default"), f.call(unseen)
    live = Liveness(f.graph)
    assert [live[x].is_private for x in (seen, made, unseen, product)] == [False, False, True, True]


def test_an_inlined_value_needs_its_operands_until_it_is_used():
    f = Function(2)
    x, y = f.arguments
    cheap = f.elementwise("neg", x)
    graph = f.returning(f.call(f.call(y), cheap))
    assert liveness.last_uses(graph.nodes, graph.outputs)[x] == 0
    assert liveness.last_uses(graph.nodes, graph.outputs, {cheap}.__contains__)[x] == 2


def test_a_live_set_depends_on_the_order():
    f = Function()
    a, b = f.call(*f.arguments), f.call(*f.arguments)
    c, d = f.kernel(a), f.kernel(b)
    graph = f.returning(c, d, *f.arguments)
    broad, deep = LiveSet(graph), LiveSet(graph)
    assert mib(broad.run(x.node) for x in (a, b, c, d)) == [1, 2, 3, 3]
    assert mib(deep.run(x.node) for x in (a, c, b, d)) == [1, 2, 2, 3]


def test_a_kernel_that_frees_nothing_of_a_pending_collective_stays_where_it_is():
    f = Function()
    sent = f.call(*f.arguments)
    token = f.start(sent)
    product, other = f.call(*f.arguments), f.kernel(sent)
    nodes = PlanMemory().transform(f.returning(product, other, f.wait(token))).nodes
    assert nodes.index(product.node) < nodes.index(other.node)


def test_a_planned_buffer_is_held_until_its_last_free():
    f = Function()
    a = f.call(*f.arguments)
    b = f.kernel(a, into=a)
    f.free(a)
    c = f.call(b)
    f.free(b)
    assert mib(*peak.timeline(f.returning(c))) == [0, 1, 1, 1, 2, 1]


@pytest.mark.parametrize(("is_result_too", "after"), [(False, 2), (True, 3)])
def test_the_backward_frees_what_is_saved_unless_the_caller_has_it(is_result_too, after):
    forward, backward = Function(name="forward", saved=1), Function(2, name="backward")
    hidden = forward.call(*forward.arguments)
    result = forward.call(hidden)
    forward.returning(*([result, hidden] if is_result_too else [result]), hidden)
    backward.returning(backward.call(*backward.arguments))
    backward.free(backward.arguments[0])
    curves = peak.timeline(forward.graph, backward.graph)
    assert [mib(curve) for curve in curves] == [[0, 1, 2], [2, 3, after]]


def test_a_branch_counts_while_it_is_called():
    f, branch = Function(), Function(name="taken", branch=None)
    branch.returning(branch.call(branch.call(branch.call(*branch.arguments))))
    args = (Tagged("function", "taken"),)
    chosen = f.append(
        ops.Call([f.call(*f.arguments)], [matrix()], target="higher_order.cond", args=args)
    )
    assert peak.of_step(f.returning(chosen), branch.graph) == 3 * MIB
