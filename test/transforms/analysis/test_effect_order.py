"""What must keep its order, though no operand says so."""

from remelt.dialects import ops
from remelt.transforms.analysis import effects
from remelt.transforms.collectives import LowerCollectives

from support.graphs import Function


def positions(graph, found):
    return [sorted({graph.nodes.index(x) for x in found.get(node, ())}) for node in graph.nodes]


def all_reduce(f, x, number):
    attributes = {"kind": "all_reduce", "reduction": "sum", "group": "0", "needs": ()}
    return f.append(ops.Collective([x], [x.like()], number=number, **attributes))


def test_the_four_rules():
    f = Function(2)
    x, table = f.arguments
    f.elementwise("exp", x)
    drawn = f.call(target="aten.rand.default", effects="random")
    f.call(table, target="aten.linalg_inv.default", may_fail=True)
    f.store(x, drawn)
    f.call(target="custom.op.default", effects="ordered")
    f.elementwise("exp", table)
    found = effects.predecessors(f.graph.nodes)
    assert positions(f.graph, found) == [[], [], [1], [0, 1, 2], [0, 1, 2, 3], [4]]


def test_a_pending_collective_reads_its_operand_until_its_wait():
    f = Function(2)
    x, y = f.arguments
    received, store = f.wait(f.start(x)), f.store(x, y)
    assert received.node in effects.predecessors(f.graph.nodes)[store]


def test_a_stored_value_may_lie_in_its_argument_from_the_last_error_to_the_next_store():
    f = Function(2)
    x, y = f.arguments
    f.call(y, target="aten.linalg_inv.default", may_fail=True)
    first = f.store(x, f.kernel(y))
    second = f.store(x, y)
    assert effects.store_windows(f.graph) == {first: (0, 3), second: (0, 4)}


def test_only_a_fence_binds_a_collective_that_waits_for_its_bucket():
    f = Function()
    f.call(target="aten.rand.default", effects="random")
    all_reduce(f, *f.arguments, 0)
    all_reduce(f, *f.arguments, 1)
    f.call(target="custom.op.default", effects="ordered")
    all_reduce(f, *f.arguments, 2)
    found = effects.predecessors_for_buckets(f.graph.nodes)
    assert positions(f.graph, found) == [[], [], [], [0, 1, 2], [3]]


def test_draws_keep_their_order_around_a_write_when_the_first_waits_for_a_bucket():
    f = Function(3)
    x, y, state = f.arguments
    small = f.alias(x, (4,), (1,))
    first = f.call(all_reduce(f, small, 0), target="aten.poisson.default", effects="random")
    f.store(state, y)
    second = f.call(target="aten.rand.default", effects="random")
    graph = f.returning(first, second, all_reduce(f, f.elementwise("exp", small), 1))
    lowered = LowerCollectives(bucket=True).transform(graph)
    assert [start.bucket for start in lowered.all(ops.Start)] == [2]
    assert [call.target for call in lowered.all(ops.Call)] == [
        x.node.target for x in (first, second)
    ]


def test_a_draw_that_a_bucket_needs_passes_an_error_that_waits_for_the_bucket():
    f = Function(2)
    x, state = f.arguments
    received = all_reduce(f, f.alias(x, (4,), (1,)), 0)
    failing = f.call(received, target="aten.linalg_inv.default", may_fail=True)
    drawn = f.call(target="aten.rand.default", effects="random")
    f.store(state, x)
    graph = f.returning(failing, all_reduce(f, f.alias(drawn, (4,), (1,)), 1))
    lowered = LowerCollectives(bucket=True).transform(graph)
    assert [start.bucket for start in lowered.all(ops.Start)] == [2]
    kept = [node for node in lowered.nodes if isinstance(node, ops.Call | ops.Store)]
    assert [node.attrs.get("target") for node in kept] == [
        drawn.node.target,
        failing.node.target,
        None,
    ]
