"""Fake tensors, wrapper subclasses and symbolic sizes still behave as we take them to."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from remelt.frontend.torch_internals import fake_tensors
from remelt.frontend.torch_internals.fake_tensors import UNBOUNDED, FakeTensorMode, ShapeEnv


@pytest.fixture
def env():
    return ShapeEnv(specialize_zero_one=False, duck_shape=False, allow_scalar_outputs=True)


def size(env, example, low=1, high=UNBOUNDED):
    symbol = fake_tensors.new_symbol(env, f"size{example}", example, low, high)
    return env.create_symintnode(symbol, hint=example)


def test_a_modes_dispatch_sees_each_operator():
    seen = []

    class Mode(FakeTensorMode):
        def dispatch(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().dispatch(func, types, args, kwargs)

    with Mode() as mode:
        x = torch.empty(2).sin()
        assert fake_tensors.dispatch_modes() == [mode] and mode.is_infra_mode()
    assert type(x) is fake_tensors.FakeTensor and fake_tensors.mode_of([x]) is mode
    assert torch.ops.aten.sin.default in seen and fake_tensors.dispatch_modes() == []
    assert mode.is_our_fake(x) and torch.ops.aten.lift_fresh.default in mode.lift_fns


def test_a_wrapper_is_taken_apart_and_mapped():
    a, b, c, d = torch.arange(4.0).split(1)
    nested = TwoTensor(TwoTensor(a.clone(), b.clone()), TwoTensor(c.clone(), d.clone()))
    assert fake_tensors.is_wrapper(nested) and not fake_tensors.is_wrapper(a)
    doubled = fake_tensors.map_wrapped(nested, lambda name, inner: inner * 2)
    assert [x.item() for x in fake_tensors.unwrapped(doubled)] == [0, 2, 4, 6]


def test_a_symbol_has_its_range_and_example(env):
    n, m = size(env, 1), size(env, 5, 3, 9)
    assert [env.var_to_range[x.node.expr].upper for x in (n, m)] == [UNBOUNDED, 9]
    assert env.backed_var_to_val == {n.node.expr: 1, m.node.expr: 5}
    assert fake_tensors.is_known(m >= 3) and not fake_tensors.is_known(n == 1)
    assert fake_tensors.has_example(n) and not env.guards


def test_a_requirement_is_a_guard_that_can_fix_a_symbol(env):
    n = size(env, 5)
    symbol = n.node.expr
    with env.suppress_guards():
        assert n > 2
    assert not env.guards
    assert n < 7
    fake_tensors.require(n == 5)
    assert env.guards[0].expr == (symbol < 7) and env.replace(symbol) == n.node.expr == 5
    assert fake_tensors.original_expression(n) == symbol
    with pytest.raises(RuntimeError):
        fake_tensors.require(n == 6)


def test_a_size_from_data_is_checked_at_run_time(env):
    with env.ignore_fresh_unbacked_symbols():
        n = env.create_unbacked_symint()
    assert not fake_tensors.has_example(n)
    with pytest.raises(fake_tensors.UndecidableSize):
        bool(n != 1)
    fake_tensors.require(n != 1)
    assert env.deferred_runtime_asserts and not env.guards


def test_a_size_has_an_upper_end(env):
    assert fake_tensors.upper_end(2 * size(env, 3, high=9), 100) == 18
    assert fake_tensors.upper_end(size(env, 4), 100) == 100


def test_the_order_of_a_dense_tensor_with_symbolic_sizes(env):
    with FakeTensorMode(shape_env=env):
        x = torch.empty(size(env, 5), 3, size(env, 7))
        assert fake_tensors.dense_order(x.permute(1, 2, 0)) == [2, 0, 1]
        assert fake_tensors.dense_order(x[:, :2]) is None


def test_sizes_from_data_can_be_allowed_for_a_while():
    env = ShapeEnv(allow_dynamic_output_shape_ops=False, allow_scalar_outputs=False)
    with FakeTensorMode(shape_env=env):
        with fake_tensors.sizes_from_data(env, reads_numbers=True):
            assert not fake_tensors.has_example(len_of := torch.empty(3).nonzero().shape[0])
            assert isinstance(torch.empty(()).long().item(), type(len_of))
        with pytest.raises(RuntimeError, match="nonzero"):
            torch.empty(4).nonzero()


def test_a_subclass_of_the_mode_can_run_a_cond(env):
    class Mode(FakeTensorMode):
        pass

    with Mode(shape_env=env) as mode:
        args = (
            torch.empty((), dtype=torch.bool),
            lambda x: (x + 1,),
            lambda x: (-x,),
            (torch.empty(3),),
        )
    (result,) = fake_tensors.run_higher_order(mode, torch.ops.higher_order.cond, (), args, {})
    assert result.shape == (3,)
