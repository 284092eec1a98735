"""Size expressions agree with plain integer arithmetic, however they are simplified."""

import itertools
import math
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from remelt.dialects import sizes
from remelt.runtime.plans import expressions

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
RANGED = {"//": sizes.floordiv, "%": sizes.mod, "min": sizes.minimum, "max": sizes.maximum}
S0, S1 = sizes.symbol("s0"), sizes.symbol("s1")


def trees(*names):
    leaves = st.sampled_from(names) | st.integers(-4, 12)
    join = lambda child: st.tuples(st.sampled_from(list(PLAIN)), child, child)  # noqa: E731
    return st.recursive(leaves, join, max_leaves=7)


size_trees = trees("s0", "s1", "u0")
index_trees = trees("s0", "s1", "u0", "d0", "d1")
extents = st.sampled_from([1, 2, 4, 6, S0, S1, S0 * 2, S0 * S1, S0 + 1, S1 - 1])
shapes = st.lists(extents, min_size=1, max_size=3).map(tuple)
all_ranges = st.fixed_dictionaries({"d0": extents, "d1": extents})


def build(tree, ranges):
    if not isinstance(tree, tuple):
        return sizes.symbol(tree) if isinstance(tree, str) else tree
    fn, a, b = tree[0], build(tree[1], ranges), build(tree[2], ranges)
    return RANGED[fn](a, b, ranges) if fn in RANGED else PLAIN[fn](a, b)


def plain(tree, point):
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    return PLAIN[tree[0]](plain(tree[1], point), plain(tree[2], point))


def value(size, point):
    """Python's own reading of the text form, which owes nothing to the simplifier."""
    return eval(str(size), {"min": min, "max": max}, point)


def points(ranges):
    for s0, s1, u0 in [(1, 1, 0), (1, 3, -5), (2, 2, 7), (3, 1, -1), (4, 3, 2)]:
        point = {"s0": s0, "s1": s1, "u0": u0}
        for index in itertools.product(*(range(value(n, point)) for n in ranges.values())):
            yield point | dict(zip(ranges, index, strict=True))


def samples(tree, ranges):
    """(point, value of `tree` there), wherever it does not divide by zero."""
    for point in points(ranges):
        try:
            yield point, plain(tree, point)
        except ZeroDivisionError:
            continue


@seeded
@given(index_trees, all_ranges)
def test_simplification_keeps_the_value(tree, ranges):
    size = build(tree, ranges)
    later = sizes.substitute(build(tree, {}), {}, ranges)
    for point, expected in samples(tree, ranges):
        assert value(size, point) == value(later, point) == expected
        assert sizes.estimate(size, point) == expected


@seeded
@given(index_trees, all_ranges)
def test_bounds_and_proofs_hold(tree, ranges):
    size = build(tree, {})
    low, high = sizes.bounds(size, ranges)
    is_nonnegative, is_below = sizes.is_nonnegative(size, ranges), sizes.is_below(size, S0, ranges)
    for point, actual in samples(tree, ranges):
        assert low is None or value(low, point) <= actual
        assert high is None or value(high, point) >= actual
        assert not is_nonnegative or actual >= 0
        assert not is_below or 0 <= actual < point["s0"]


@seeded
@given(index_trees)
def test_text_reads_back_as_the_same_expression(tree):
    size = build(tree, {})
    assert sizes.parse(str(size)) == size


@seeded
@given(index_trees, all_ranges)
def test_text_of_an_index_reads_back_with_the_same_value(tree, ranges):
    text = str(build(tree, ranges))
    for point, expected in samples(tree, ranges):
        assert value(sizes.parse(text), point) == expected


@seeded
@given(size_trees, size_trees)
def test_exact_division_undoes_a_product(left, right):
    a, b = build(left, {}), build(right, {})
    assume(b != 0)
    assert sizes.exact_div(a * b, b) == a
    quotient = sizes.exact_div(a, b)
    assert quotient is None or quotient * b == a


@seeded
@given(index_trees)
def test_slope_is_the_step_between_neighbours(tree):
    size = build(tree, {})
    slope = sizes.slope(size, "d0")
    following = sizes.substitute(size, {"d0": sizes.symbol("d0") + 1})
    assert slope is None or following - size == slope


@seeded
@given(shapes, st.randoms(use_true_random=False))
def test_unflatten_finds_the_same_element(shape, rng):
    other = tuple(rng.sample(shape, len(shape)))
    ranges = sizes.dim_ranges(shape)
    position = sizes.dot(sizes.dims(len(shape)), sizes.row_major(shape))
    index = sizes.unflatten(position, other, ranges)
    for point in itertools.islice(points(ranges), 300):
        lengths, flat = [value(n, point) for n in other], value(position, point)
        expected = [flat // math.prod(lengths[k + 1 :]) % n for k, n in enumerate(lengths)]
        assert [value(entry, point) for entry in index] == expected


@pytest.mark.parametrize(
    "template", ["min({}, s{})", "max({} - 1, u{})", "({} + 1)//s{}", "({} + 1)%s{}", "({}+s{})*2"]
)
def test_deep_expressions_are_read_or_refused_without_exponential_work(template):
    text = "s0"
    for n in range(1, 25):
        text = template.format(text, n)
    point = {f"{letter}{n}": n % 3 + 1 for letter in "su" for n in range(25)}
    assert value(sizes.parse(text), point) == value(text, point)


def test_a_long_sum_is_read_by_the_compiler_and_by_the_runtime():
    text = " + ".join(f"s{n}*u{n}" for n in range(1200))
    assert len(sizes.terms(sizes.parse(text))) == 1200
    point = {f"n_{letter}{n}": 2 for letter in "su" for n in range(1200)}
    assert eval(expressions.python(text), point) == 4800


@pytest.mark.parametrize("text", ["(min)(s0, 1)", "min(*s0, 1)", "abs(s0)", "s0(1)", "s0, s1"])
def test_the_runtime_takes_no_other_python_for_a_size(text):
    with pytest.raises(ValueError, match="not a size expression"):
        expressions.python(text)
