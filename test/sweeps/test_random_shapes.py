"""One seed of each family of awkward shapes, and proof that their checks can fail."""

import platform

import pytest

from remelt.codegen.emitter.pointers import Prefix

from sweeps.random_shapes import FAMILIES, check_seed

TARGETS = "cpu", "cpu:x86-64-v2"  # the second has no masked loads or stores


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_random_shapes(seed):
    check_seed(seed, TARGETS[: 1 + (platform.machine() == "x86_64")])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for an older x86")
def test_a_tail_that_is_not_stored_is_found(monkeypatch):
    monkeypatch.setattr(Prefix, "pieces", [])
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        for seed in range(len(FAMILIES)):
            check_seed(seed, TARGETS[1:])
