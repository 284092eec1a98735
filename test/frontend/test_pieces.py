"""A region that repeats is compiled once."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import remelt
from remelt.frontend import pieces
from remelt.pipelines import compiler

from support.compiled import Compiled, agree, check, leaf


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    @torch.compiler.nested_compile_region
    def forward(self, x, mask):
        return x + self.down(self.up(x * mask).relu())


class Model(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.first, self.between = nn.Linear(8, 8), between
        self.layers = nn.ModuleList(Layer() for _ in range(8))

    def forward(self, x):
        with torch.no_grad():
            mask = (x > 0).float()
        x = self.first(x)
        for layer in self.layers:
            x = self.between(layer(x, mask))
        return x.square().sum(-1), x.t()


@pytest.fixture
def compiles(monkeypatch):
    monkeypatch.setattr(compiler, "compile_module", mock.Mock(wraps=compiler.compile_module))
    return compiler.compile_module


def test_layers_share_one_graph_at_any_size(compiles):
    model = Model()
    compiled = check(model, leaf(5, 8), dynamic=True)
    agree(compiled, copy.deepcopy(model), (leaf(11, 8),), model)
    assert compiles.call_count == 3
    assert len([x for x in compiled.report.products if x.phase == "forward"]) == 1 + 2 * 8


def test_a_write_to_a_layers_result_keeps_the_graph_whole(compiles):
    with torch.no_grad():
        check(Model(lambda x: x.mul_(0.5)), torch.randn(5, 8))
    assert compiles.call_count == 1


def test_so_does_a_mode_that_spans_the_layers(compiles):
    model, x = Model(), torch.randn(5, 8)

    def fn(x):
        with torch.no_grad():
            frozen, _ = model(x)
        return frozen, model.first(x)

    assert [y.requires_grad for y in Compiled(fn)(x)] == [False, True]
    assert compiles.call_count == 1


def test_a_result_with_unforeseen_strides_is_copied():
    x = leaf(3, 4).t()
    for y in (pieces._with_strides(x, (3, 1)), pieces._in_order(x, [0, 1])):
        assert y.is_contiguous() and torch.equal(y, x) and y.requires_grad


def test_regions_export(tmp_path):
    model, x = Model().eval(), torch.randn(5, 8)
    remelt.export(model, (x,), tmp_path / "model.remelt")
    torch.testing.assert_close(remelt.runtime.load(tmp_path / "model.remelt")(x), model(x))
