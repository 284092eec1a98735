"""Whole Hugging Face models, small enough to train on the emulator too."""

import copy

import pytest
import torch
from steps import Step, error
from workloads import TINY

from support.compiled import Compiled


@pytest.mark.sampled
@pytest.mark.parametrize("name", TINY)
def test_training_and_inference(target, name):
    eager, ours = Step(TINY[name]), Step(TINY[name])
    module, ours.fn = ours.fn, Compiled(ours.fn, target)
    assert error(ours(), eager()) < 2e-5
    assert error([torch.ones(1), *module.buffers()], [torch.ones(1), *eager.fn.buffers()]) < 2e-5
    module.eval(), eager.fn.eval()
    ours.leaves = eager.leaves = []
    assert error(ours(), eager()) < 2e-5
    assert ours.fn.graphs == 2 and ours.fn.report.kernels and not ours.fn.report.fallbacks


@pytest.mark.long
def test_a_second_size_compiles_once_more_and_a_third_does_not():
    model, _ = TINY["tiny_llama"]()
    twin, compiled, graphs = copy.deepcopy(model), Compiled(model, dynamic=None), []
    for shape in [(2, 16), (3, 24), (5, 9), (4, 130)]:
        tokens, results = torch.randint(211, shape), []
        for fn, module in ((compiled, model), (twin, twin)):
            loss = fn(tokens, tokens)
            results.append([loss.detach(), *torch.autograd.grad(loss, list(module.parameters()))])
        assert error(*results) < 2e-5
        graphs.append(compiled.graphs)
    assert graphs == [1, 2, 2, 2] and not compiled.report.fallbacks
