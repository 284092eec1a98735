"""A graph that uses `.data` advances the versions that eager advances."""

import pytest
import torch

from support.compiled import Compiled, assert_close, leaf


@pytest.mark.parametrize("budget", [None, 0.5], ids=["replayable", "under a budget"])
def test_a_write_before_an_assignment_is_seen_by_autograd(budget):
    def fn(x, state):
        state.mul_(2)
        state.data = state + 1
        return x.sin().sin()

    compiled, states = Compiled(fn, memory_budget=budget), []
    for function in (fn, compiled):
        other, state = leaf(3), torch.ones(3)
        saves_state = other * state
        function(leaf(3), state)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saves_state.sum().backward()
        states.append(state)
    assert_close(*states)
    assert compiled.report.kernels and not compiled.report.fallbacks
