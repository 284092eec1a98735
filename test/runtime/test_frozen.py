"""What a served bundle does once with its weights follows every change, and costs no memory."""

import copy
import ctypes
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import remelt
from remelt.runtime import load
from remelt.runtime.bundles import bundle, packing


def build():
    model = nn.Sequential(
        *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 100, 1)),
        *(nn.Flatten(2), nn.Linear(196, 100)),
    )
    model[1].running_var.uniform_(1, 2)
    return model.eval()


X = torch.linspace(-2, 2, 16 * 256).sin().view(1, 16, 16, 16)
FROZEN = ["0.weight", "1.weight", "1.running_var", "3.weight", "5.weight"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("frozen") / "model.remelt", build()
    remelt.export(model, (X,), path)
    return path, model


@pytest.fixture
def pair(exported):
    path, model = exported
    module = load(path)
    module(X)
    return module, copy.deepcopy(model)


def agree(module, model):
    assert_close(module(X), model(X).detach(), rtol=1e-4, atol=1e-4)


def at(module, path):
    child, name = path.split(".")
    return getattr(module, child), name


def test_weights_are_packed_and_prepared_from(exported):
    signature = bundle.read(exported[0]).manifest["signature"]
    values = {value["name"]: value for value in signature["inputs"]}
    assert all(values[name]["is_frozen"] for name in FROZEN)
    assert [name for name in FROZEN if "packing" in values[name]] == ["3.weight", "5.weight"]
    assert any(signature["derived"]), "the filter's transform is not packed"


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((100, 6), (0, 48, 1)),
        ((6, 96), (1, 48, 1)),
        ((50, 8), (0, 16, 2)),
        ((5, 3, 2, 2), (0, 8, 1)),
    ],
)
def test_packing_is_undone(shape, layout):
    tensor = torch.randn(shape)
    packed = packing.pack(tensor, layout)
    assert list(packed.shape) == packing.shape_of(shape, layout)
    assert packed.count_nonzero() == tensor.numel()
    assert packing.unpack(packed, layout, shape, tensor.stride()).equal(tensor)


def test_the_state_is_what_was_exported_and_can_be_loaded(pair):
    module, model = pair
    assert_close(module.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True)
    for assign in (False, True):
        other = build()
        module.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        agree(module, other)
        assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def through_storage(owner, name):
    storage = getattr(owner, name).untyped_storage()
    return lambda: torch.empty(0).set_(storage).mul_(1.5)


def replacing(owner, name):
    def write():
        old = getattr(owner, name)
        setattr(
            owner, name, nn.Parameter(old * 1.5) if isinstance(old, nn.Parameter) else old * 1.5
        )

    return write


# Each takes hold of a tensor in some way, and gives a function that multiplies it by 1.5.
WRITES = {
    "in place": lambda owner, name: lambda: getattr(owner, name).mul_(1.5),
    "held": lambda owner, name: partial(getattr(owner, name).mul_, 1.5),
    "data": lambda owner, name: partial(getattr(owner, name).data.mul_, 1.5),
    "new data": lambda o, name: lambda: setattr(getattr(o, name), "data", getattr(o, name) * 1.5),
    "numpy": lambda owner, name: partial(getattr(owner, name).detach().numpy().__imul__, 1.5),
    "state_dict": lambda owner, name: partial(owner.state_dict()[name].mul_, 1.5),
    "storage": through_storage,
    "replaced": replacing,
}


@pytest.mark.parametrize("way", WRITES)
@pytest.mark.parametrize("path", ["0.weight", "1.running_var", "5.weight"])
@torch.no_grad()
def test_every_write_is_followed(pair, path, way):
    module, model = pair
    write = WRITES[way](*at(module, path))
    for _ in range(2):
        agree(module, model)
        write()
        getattr(*at(model, path)).mul_(1.5)
    del write
    agree(module, model)
    assert_close(module.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_held", [False, True])
@torch.no_grad()
def test_a_write_that_is_under_way_during_a_call_is_followed_to_its_end(pair, is_held):
    """Another thread's `copy_` has its pointer already, and advances the version last."""
    module, model = pair
    weight, new = getattr(module, "5").weight, model[5].weight.mul_(2)
    pointer = weight.data_ptr()
    module(X)
    ctypes.memmove(pointer, new.data_ptr(), new.nbytes)
    if is_held:
        torch.autograd.graph.increment_version(weight)
    else:
        del weight
    agree(module, model)


def test_a_weight_in_numpys_memory_is_stored_for_each_call(pair, caplog):
    module, model = pair
    array = model[5].weight.detach().numpy()
    getattr(module, "5").weight = nn.Parameter(torch.from_numpy(array))
    for _ in range(2):
        agree(module, model)
        array *= 2
    assert caplog.text.count("'5.weight' shares its memory") == 1


def test_a_shallow_copy_shares_all_the_state(pair):
    module, _ = pair
    twin = copy.copy(module)
    getattr(module, "5").weight.data.mul_(2)
    assert twin(X).equal(module(X))


def test_a_weight_is_on_loan_only_while_it_is_held(pair):
    module, _ = pair
    held, state = getattr(module, "5").weight, module.state_dict()
    held.requires_grad_(False)
    module(X)
    assert len(module._frozen.lent) == len(module._frozen.weights)
    del state
    module(X)
    assert len(module._frozen.lent) == 1 and getattr(module, "5").weight is held
    del held
    module(X)
    assert not module._frozen.lent and not getattr(module, "5").weight.requires_grad


def test_a_weight_of_another_type_is_refused_and_can_be_put_right(pair):
    module, model = pair
    module.double()
    with pytest.raises(TypeError, match=r"has the dtype torch\.float64"):
        module(X)
    agree(module.float(), model)
    del getattr(module, "5").weight
    with pytest.raises(RuntimeError, match=r"'5\.weight' has been removed"):
        module(X)


def test_a_write_to_a_returned_weight_is_followed(tmp_path):
    layer, x = nn.Linear(8, 8), torch.randn(8)
    remelt.export(lambda x: (x * layer.bias.exp(), layer.bias[2:]), (x,), tmp_path / "a.remelt")
    module = load(tmp_path / "a.remelt")
    with torch.no_grad():
        module(x)[1].zero_()
    assert module(x)[0][2:].equal(x[2:])


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    model = nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 200, bias=False))
    model[1].weight, tokens = model[0].weight, torch.arange(0, 200, 10)
    remelt.export(model, (tokens,), tmp_path / "tied.remelt")
    (entry,) = bundle.read(tmp_path / "tied.remelt").manifest["weights"].values()
    assert len(entry["shape"]) == 3, "it is not packed"
    module = load(tmp_path / "tied.remelt")
    first, second = module.children()
    assert first.weight is second.weight
    first.weight.data.mul_(2)
    assert_close(module(tokens), 4 * model(tokens).detach(), rtol=1e-4, atol=1e-3)
    second.weight = nn.Parameter(second.weight + 1)
    with pytest.raises(ValueError, match="were one tensor"):
        module(tokens)


def test_calls_go_on_while_another_thread_reads_the_state(pair):
    module, model = pair
    expected = module(X)

    def work(number):
        if number % 3:
            return module(X).equal(expected)
        return module.state_dict()["5.weight"].equal(model[5].weight)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_has_the_present_state_and_then_its_own(pair, duplicate):
    module, model = pair
    for each in pair:
        getattr(each, "5").weight.mul_(2)
        getattr(each, "5").bias.add_(1)
    twin = duplicate(module)
    for parameter in module.parameters():
        parameter.zero_()
    assert not module(X).any()
    agree(twin, model)
    assert_close(twin.state_dict(), model.state_dict())


def test_a_copy_of_a_training_bundle_trains(tmp_path):
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    remelt.export(model, (x,), tmp_path / "a.remelt", training=True)
    twin = pickle.loads(pickle.dumps(load(tmp_path / "a.remelt")))
    (tmp_path / "a.remelt").unlink()
    for each in (twin, model):
        each(x).square().sum().backward()
    assert twin.training
    assert_close(twin.weight.grad, model.weight.grad)


def test_a_pool_of_workers_takes_a_bundle(pair):
    module, _ = pair
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(module, X).result(timeout=120).equal(module(X))


def test_exporting_over_a_served_file_harms_nobody(exported, tmp_path):
    path = tmp_path / "served.remelt"
    path.write_bytes(exported[0].read_bytes())
    module = load(path)
    getattr(module, "5").bias.data.add_(0)
    assert path.read_bytes() == exported[0].read_bytes()
    remelt.export(torch.sin, (torch.ones(1),), path)
    agree(module, exported[1])


def test_served_weights_are_pages_of_the_file(tmp_path):
    """Private memory is what a second process would need again."""
    model = nn.Sequential(nn.Embedding(8192, 1024), *(nn.Linear(1024, 1024) for _ in range(8)))
    remelt.export(model, (torch.arange(16),), tmp_path / "large.remelt")
    code = """if True:
        import re, sys, torch, remelt.runtime
        from remelt.runtime import load

        def resident():
            text, found = open("/proc/self/smaps").read(), [0, 0]
            for block in re.split(r"\\n(?=[0-9a-f]+-)", text):
                found[0] += int(re.search(r"Anonymous: +(\\d+)", block)[1]) >> 10
                if "large.remelt" in block:
                    found[1] += int(re.search(r"Rss: +(\\d+)", block)[1]) >> 10
            return found

        before = resident()[0]
        module = load(sys.argv[1])
        module(torch.arange(16))
        private, mapped = resident()
        assert private - before < 16 and 31 <= mapped < 48, (private - before, mapped)
        assert not [name for name in sys.modules if name.startswith(("safetensors", "sympy"))]
    """
    command = [sys.executable, "-c", code, tmp_path / "large.remelt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
