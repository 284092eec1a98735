"""Torch still spells arithmetic on symbolic integers with the functions that we know."""

import pytest
import torch

from remelt.dialects import sizes
from remelt.frontend.torch_internals import symbols

from support.dynamo_graphs import inside

ARITHMETIC = [
    lambda a, b: 3 * a * b - b + 1,
    lambda a, b: a * a // b,
    lambda a, b: a % b + (a - 20) % b,
    lambda a, b: torch.sym_min(a, b) + torch.sym_max(a - b, 1),
]


def with_two_symbols(probe):
    """They stand for 11 and 4."""

    def on_sizes(_, inputs):
        return probe(*(x for x in inputs if isinstance(x, torch.SymInt)))

    return inside(on_sizes, lambda x: x + 1, torch.ones(11, 4), dynamic=True)


def test_arithmetic_is_written_in_the_first_symbols():
    def probe(a, b):
        known = symbols.Symbols()
        assert symbols.is_symbol(a) and not symbols.is_symbol(a + b) and known.find(a) is None
        assert [known.bind(a), known.bind(b)] == [sizes.symbol("s0"), sizes.symbol("s1")]
        return known.hints, [known.find(compute(a, b)) for compute in ARITHMETIC]

    hints, found = with_two_symbols(probe)
    assert hints == {"s0": 11, "s1": 4}
    for a, b in [(11, 4), (3, 7)]:
        values = [sizes.substitute(size, {"s0": a, "s1": b}) for size in found]
        assert values == [compute(a, b) for compute in ARITHMETIC]


def test_a_size_that_data_decides_may_be_zero_and_has_no_first_value():
    def probe(a, _):
        known = symbols.Symbols()
        return known.bind(a.node.shape_env.create_unbacked_symint()), known.hints

    assert with_two_symbols(probe) == (sizes.symbol("u0"), {})


def test_a_float_is_fixed_by_a_guard():
    def probe(a, _):
        number = a / 2
        before = symbols.fixed_float(number)
        int(a)
        return before, symbols.fixed_float(a / 2)

    assert with_two_symbols(probe) == (None, 5.5)


def test_a_ragged_size_is_refused():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    with pytest.raises(NotImplementedError, match="ragged"):
        symbols.Symbols().find(jagged.shape[1])
