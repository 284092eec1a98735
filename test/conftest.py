import gc
import logging
import random
import uuid
from collections import defaultdict

import pytest
import torch

from remelt.pipelines import compiler

from support.compiled import TARGETS, WAYS, Compiler


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="as CI: see the marks in pyproject.toml")


def pytest_configure():
    """Pytest listens to each logger that does not propagate. Torch would then print every graph."""
    trace = logging.getLogger("torch.__trace")
    trace.handlers.clear()
    trace.propagate = True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    left_out, cases = {x for x in items if x.get_closest_marker("long")}, defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases[item.path.name, item.originalname].append(item)
    for (_, name), own in cases.items():
        left_out.update(random.Random(name).sample(own, 2 * len(own) // 3))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Keep the collector off all that has been imported, which took a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Not even a fixture of a wider scope touches the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REMELT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch, tmp_path_factory):
    """Each test has its own seed and no cached graphs, and verifies the IR after every pass."""
    monkeypatch.setattr(compiler, "VERIFY", True)
    monkeypatch.setenv("REMELT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / uuid.uuid4().hex))
    for name in ("REMELT_TARGET", "REMELT_DUMP"):
        monkeypatch.delenv(name, raising=False)
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(params=WAYS)
def any_way(request, tmp_path):
    return Compiler(request.param, tmp_path)


@pytest.fixture(params=WAYS[:2])
def jit(request, tmp_path):
    return Compiler(request.param, tmp_path)


@pytest.fixture
def direct(tmp_path):
    return Compiler("direct", tmp_path)
