"""What torch tells of an operator's registrations, and of its results on fake tensors."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from remelt.frontend.torch_internals import operators

aten = torch.ops.aten


@pytest.mark.filterwarnings("ignore:.*\n.*Overriding a previously registered kernel")
@pytest.mark.parametrize("key", ["CPU", "Autograd"])
def test_only_a_users_kernel_counts_as_an_override(key):
    graph = make_fx(lambda x: x.sinh())(torch.ones(1)).graph
    assert list(operators.overridden()) == []
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x * 3, key)
        assert list(operators.overridden()) == [("aten::sinh", key)]
        operators.refuse_overridden(graph, torch.device("cuda"))
        if key == "CPU":
            with pytest.raises(
                NotImplementedError, match=r"'aten\.sinh\.default' has been replaced"
            ):
                operators.refuse_overridden(graph, torch.device("cpu"))
    assert list(operators.overridden()) == []


def test_printing_has_an_effect():
    assert operators.has_registered_effect(aten._print.default)
    assert not operators.has_registered_effect(aten.sin.default)


def test_result_types_come_without_autocast_or_guards():
    mode, f32 = FakeTensorMode(shape_env=ShapeEnv()), torch.float32
    a, b = map(mode.from_tensor, (torch.ones(4, 5), torch.ones(6)))
    with torch.autocast("cpu"):
        assert operators.result_types(aten.mm.default, [a, a.t()], {}) == [f32]
    before = len(mode.shape_env.guards)
    assert operators.result_types(aten.sort.default, [a], {}) == [f32, torch.int64]
    assert operators.result_types(aten.view.default, [b, [2, 3]], {}) == [f32]
    assert len(mode.shape_env.guards) == before
    assert operators.result_types(aten.mm.default, [a, b], {}) is None
    assert operators.result_types(aten.nonzero.default, [a], {}) is None
    assert operators.result_types(aten.sin.default, [torch.ones(1)], {}) is None
