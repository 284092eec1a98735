"""Dependences, the topological sort and reachability."""

import itertools
import random

import pytest

from remelt.dialects import dtypes
from remelt.transforms.analysis import ordering

from support.graphs import Function


def test_a_node_depends_on_producers_and_on_effects():
    f = Function()
    a = f.draw(8)
    b, c = f.cast(a, dtypes.F32), f.draw(8)
    assert ordering.producers(f.graph)[c.node] == []
    later = ordering.reverse(ordering.dependences(f.graph))
    assert ordering.sort([c.node, b.node, a.node], later) == [a.node, c.node, b.node]


def test_a_cycle_is_left_out_with_what_follows_it():
    assert ordering.sort("abcd", {"a": "b", "b": "ac", "c": "", "d": ""}) == ["d"]


def test_the_frontier_leaves_out_what_the_rest_implies():
    dag = ordering.Dag()
    for item, earlier in {"a": "", "b": "a", "c": "", "d": "abc"}.items():
        dag.add(item, earlier)
    assert dag.frontier(dag.ancestors["d"]) == ["c", "b"]
    assert dag.first(dag.ancestors["d"] & ~dag.bits["a"]) == "b"


@pytest.mark.parametrize("seed", range(10))
def test_a_dag_agrees_with_a_search_while_items_are_merged(seed):
    rng, dag = random.Random(seed), ordering.Dag()
    for item in range(14):
        dag.add(item, rng.sample(range(item), min(item, rng.randrange(3))))
    for _ in range(12):
        kept, gone = rng.sample(list(dag.bits), 2)
        if not dag.has_detour(kept, gone) and not dag.has_detour(gone, kept):
            dag.merge(kept, gone)
        for a, b in itertools.product(dag.bits, repeat=2):
            assert dag.precedes(a, b) == (b in ordering.reachable(dag.after[a], dag.after.get))
    assert len(ordering.sort(list(dag.bits), dag.after)) == len(dag.bits) < 14
