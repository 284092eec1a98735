"""The private readers and setters of a thread's modes agree with torch's public ones."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad, graph
from torch.nn.attention import SDPBackend, sdpa_kernel

from remelt.frontend.torch_internals import modes

from support.compiled import leaf

KERNELS = [kernel for kernel in SDPBackend.__members__.values() if kernel != SDPBackend.ERROR]
SETTINGS = {
    "no_grad": torch.no_grad,
    "no forward mode": functools.partial(forward_ad._set_fwd_grad_enabled, False),
    "autocast": functools.partial(torch.autocast, "cpu", torch.float16, cache_enabled=False),
    **{kernel.name: functools.partial(sdpa_kernel, kernel) for kernel in KERNELS},
}
STACKS = {
    "dual level": forward_ad.dual_level,
    "no hooks": functools.partial(graph.disable_saved_tensors_hooks, "not here"),
    "transform": torch._functorch.eager_transforms.grad_increment_nesting,
}


def observed():
    """All that the modes change, by other routes than those under test where there are any."""
    x = leaf(2, 2)
    return (
        (x @ x).dtype,
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        torch.nn.attention._cur_sdpa_kernel_backends(),
        forward_ad._current_level,
        torch._C._autograd._saved_tensors_hooks_is_enabled(),
        torch._C._are_functorch_transforms_active(),
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_read_and_applied_again(name):
    outside = observed()
    with SETTINGS[name]():
        wanted, expected = modes.settings(), observed()
    assert expected != outside
    with modes.applied(wanted):
        assert observed() == expected
    assert observed() == outside


@pytest.mark.parametrize("name", [*SETTINGS, *STACKS])
def test_a_mode_that_an_error_leaves_open_is_left(name):
    outside = observed()
    with pytest.raises(KeyError), modes.restored_on_error():
        mode = (SETTINGS | STACKS)[name]()
        mode.__enter__()
        assert observed() != outside
        raise KeyError
    assert observed() == outside
    if generator := getattr(mode, "gen", None):  # its own clean-up must not run in a later test
        with contextlib.suppress(RuntimeError):
            generator.close()


@pytest.mark.parametrize(
    "change",
    [
        torch.no_grad,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(sdpa_kernel, KERNELS[::-1], set_priority=True),
        functools.partial(torch._functorch.config.patch, backward_pass_autocast="off"),
        functools.partial(torch.fx.experimental._config.patch, use_duck_shape=False),
    ],
)
def test_the_hidden_settings_follow(change):
    before = modes.hidden_settings()
    with change():
        assert modes.hidden_settings() != before
    assert modes.hidden_settings() == before


def test_the_hidden_settings_leave_out_the_number_of_threads():
    before, threads = modes.hidden_settings(), torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        assert modes.hidden_settings() == before
    finally:
        torch.set_num_threads(threads)


def test_a_function_runs_in_inference_mode():
    assert modes.in_inference_mode(torch.sin)(leaf(1)).is_inference()
    assert not torch.is_inference_mode_enabled()


def test_transforms_are_suspended():
    def row(x):
        with modes.without_transforms():
            noise = torch.rand(())  # which vmap forbids
        return x + noise

    assert len(torch.vmap(row)(torch.zeros(3)).unique()) == 1


def test_a_subclasss_torch_function_is_suspended():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Tagged)
    with modes.without_torch_function():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is Tagged
