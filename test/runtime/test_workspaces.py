"""The memory that products borrow: with several threads, across a fork, and from a bundle."""

import ctypes
import os
import platform
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest
import torch

import remelt
from remelt.runtime import BundleError, load
from remelt.runtime.bundles import bundle
from remelt.runtime.launchers import workspaces
from remelt.runtime.plans.program import launches

from support.threads import running_on


def operands():
    """Sums of these are exact."""
    return [torch.randint(-4, 5, (200, 300)).float() for _ in range(2)]


def product(x, w):
    return x @ w.T


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "product.remelt"
    remelt.export(product, tuple(operands()), path)
    (step,) = launches(bundle.read(path).manifest["plans"])
    assert step["workspace"] > 0
    return path


def test_threads_multiply_at_once(made):
    module, pairs = load(made), [operands() for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: module(*pair), pairs))
    assert all(torch.equal(y, product(*pair)) for y, pair in zip(results, pairs, strict=True))


def test_a_thread_keeps_its_largest_workspace_until_it_ends():
    seen = []

    def work():
        small, large = workspaces.borrow(64), workspaces.borrow(3 << 20)
        seen.extend([small is not large, workspaces.borrow(64) is large, weakref.ref(large)])

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    has_grown, is_kept, remains = seen
    assert has_grown and is_kept and remains() is None


def test_a_forked_child_has_a_workspace_of_its_own(made):
    module, pair = load(made), operands()
    expected = product(*pair)
    with running_on(2):
        module(*pair)
        own = workspaces.borrow(64)
        ctypes.memset(own.address, 0xFF, own.size)  # which no launch may rely on
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                os._exit(0 if torch.equal(module(*pair), expected) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert ctypes.string_at(own.address, own.size) == b"\xff" * own.size
        assert torch.equal(module(*pair), expected)


@pytest.mark.parametrize("size", [-64, 100, 1 << 40, 64.0, "64", True, None, [64]], ids=repr)
def test_a_malformed_workspace_is_refused(made, tmp_path, size):
    contents = bundle.read(made)
    next(launches(contents.manifest["plans"]))["workspace"] = size
    bundle.write(tmp_path / "a.remelt", contents)
    with pytest.raises(BundleError, match=r"the workspace of kernel 'product\w+' is .*, not a"):
        load(tmp_path / "a.remelt")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the code is for x86-64")
@pytest.mark.parametrize(
    ("cpu", "multiply", "dtype", "feature"),
    [
        ("znver4", torch.mm, torch.bfloat16, "avx512bf16"),
        ("cascadelake", torch._int_mm, torch.int8, "avx512vnni"),
        ("alderlake", torch._int_mm, torch.int8, "avxvnni"),
    ],
)
def test_a_bundle_needs_its_dot_product(tmp_path, monkeypatch, cpu, multiply, dtype, feature):
    """Not even a processor of the same name will do, if a hypervisor hides the instruction."""
    x, path = torch.ones(1, 64, dtype=dtype), tmp_path / "a.remelt"
    remelt.export(lambda a, b: multiply(a, b.T), (x, x.clone()), path, target=f"cpu:{cpu}")
    present = dict.fromkeys(bundle.read(path).manifest["features"], True) | {feature: False}
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: present)
    with pytest.raises(BundleError, match=f"this CPU lacks {feature}: "):
        load(path)
