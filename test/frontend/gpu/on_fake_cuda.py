"""Compiles for fake CUDA tensors. `test_fake_cuda.py` gives this a process of its own."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch._dynamo.backends.distributed import DDPOptimizer
from torch.nn.attention.flex_attention import flex_attention
from workloads import MODELS, TINY

from remelt.codegen.emission import ptx

from support import fake_cuda

fake_cuda.install()
FIRST, SECOND, HOST = map(torch.device, ("cuda:0", "cuda:1", "cpu"))
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def mode():
    global MODE
    MODE = fake_cuda.fake()


def on(device, *shape, **kinds):
    with MODE:
        return torch.empty(shape, device=device, **kinds)


def moved(module):
    """Its state and arguments, as fake tensors on the first GPU."""
    state = dict([*module.named_parameters(), *module.named_buffers()])
    return {name: like(x) for name, x in state.items()}


def like(x):
    return on(FIRST, *x.shape, dtype=x.dtype, requires_grad=x.requires_grad)


def assembles(outcome):
    for result in outcome.results if ptx.find_ptxas() else ():
        assert ptx.assemble(result.program.code.decode(), "sm_90")[1]


@pytest.mark.parametrize(
    ("name", "is_autocast"),
    [
        ("tiny_llama", True),
        *(pytest.param(name, x, marks=pytest.mark.long) for name in MODELS for x in (False, True)),
    ],
)
def test_the_models(name, is_autocast):
    module, args = (TINY | MODELS)[name]()

    def call(state, *args):
        with torch.autocast("cuda", BF16, enabled=is_autocast):
            return torch.func.functional_call(module, state, args)

    outcome = fake_cuda.compile_(call, moved(module), *map(like, args))
    assert outcome.steps("backward") and outcome.report.kernels and not outcome.report.fallbacks
    assembles(outcome)


def test_autocast():
    def fn(x, w):
        with torch.autocast("cuda", BF16):
            return F.layer_norm(F.dropout(x @ w, 0.1), (64,)).softmax(-1)

    outcome = fake_cuda.compile_(fn, on(FIRST, 32, 64), on(FIRST, 64, 64, requires_grad=True))
    plan = outcome.results[0].program.plans["forward"]
    (product,) = (x for x in plan["steps"] if x.get("is_library"))
    assert product["outs"][0]["dtype"] == "bfloat16" and not outcome.report.fallbacks
    assert "remelt.reserve_philox" in outcome.steps()
    assembles(outcome)


def test_ddp_splits_the_graph_at_its_buckets():
    def split(backend):
        return DDPOptimizer(bucket_bytes_cap=1 << 20, backend_compile_fn=backend).compile_fn

    with MODE, FIRST:
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)), torch.nn.GELU())
    outcome = fake_cuda.compile_(model, on(FIRST, 8, 512), wrap=split)
    assert len(outcome.results) > 1 and not outcome.report.fallbacks
    assert all("aten.mm.default" in outcome.steps("backward", i) for i in range(2))


def test_no_bucket_mixes_devices():
    def fn(*gradients):
        return [funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + 1 for x in gradients]

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    try:
        gradients = [on(device, 64) for device in (FIRST, FIRST, FIRST, HOST, SECOND)]
        steps = fake_cuda.compile_(fn, *gradients, bucket_collectives=True).steps()
    finally:
        dist.destroy_process_group()
    assert steps.count("remelt.all_reduce") == 1
    assert steps.count("_c10d_functional.all_reduce.default") == 2


def counts(x, steps):
    steps += 1
    return x * 2


def offloads(x, host):
    host.copy_(x * 2)
    return x + 1


def logs(x, host):
    host[3] = x.sum().cpu()
    return x + 1


def caches(x, cache):
    cache[:, 3] = (x * 2).to(SECOND)
    return x + 1


def splits(x, a, b):
    return ((x @ a).relu().to(SECOND) @ b).relu()


MIXED = {
    "counter": (counts, (FIRST, 64), (HOST,)),
    "offloading": (offloads, (FIRST, 64), (HOST, 64)),
    "log": (logs, (FIRST, 64), (HOST, 64)),
    "cache": (caches, (FIRST, 64), (SECOND, 64, 8)),
    "scalar": (lambda x, s: x * s, (FIRST, 64), (HOST,)),
    "host product": (lambda x, a: x + (a @ a.T).to(FIRST), (FIRST, 1024, 1024), (HOST, 1024, 8)),
    "host convolution": (
        lambda x, a: x + F.conv2d(a, a).to(FIRST),
        (FIRST, 1),
        (HOST, 2, 3, 8, 8),
    ),
    "two products": (splits, *[(FIRST, 1024, 1024)] * 2, (SECOND, 1024, 1024)),
}


@pytest.mark.parametrize("is_cut", [True, False], ids=["cut", "whole"])
@pytest.mark.parametrize("name", MIXED)
def test_each_kernel_gets_memory_of_its_device(name, is_cut):
    fn, *shapes = MIXED[name]
    options = {} if is_cut else {"memory_budget": 1.0}
    assert fake_cuda.compile_(fn, *(on(*shape) for shape in shapes), **options).report.kernels


def test_a_write_to_the_host_is_made_and_counts_as_one():
    outcome = fake_cuda.compile_(counts, on(FIRST, 64), on(HOST))
    assert "remelt.store" in outcome.steps()
    assert len(outcome.results[0].program.plans["forward"]["overwritten"]) == 1


def test_a_model_over_two_cards_has_kernels_on_both():
    weights = [on(device, 16, 16, requires_grad=True) for device in (FIRST, SECOND)]
    outcome = fake_cuda.compile_(splits, on(FIRST, 16, 16), *weights)
    assert [result.device for result in outcome.results] == [FIRST, SECOND]
    assert all("pointwise" in outcome.steps("backward", graph) for graph in (0, 1))
    assert {each.op for each in outcome.report.fallbacks} == {"aten._to_copy.default"}


def test_large_work_on_the_host_gets_kernels_of_its_own():
    def fn(gradient, weight):
        return (weight - 0.1 * (gradient * 2).cpu()).to(FIRST)

    outcome = fake_cuda.compile_(fn, on(FIRST, 1 << 17), on(HOST, 1 << 17))
    assert [result.device for result in outcome.results] == [FIRST, HOST, FIRST]
    assert outcome.steps(graph=1) == ["pointwise"]


def test_a_mask_on_the_host_is_saved_as_it_is():
    def fn(x, limits):
        return (x * 2).cpu().masked_fill(limits > 0, 0)

    outcome = fake_cuda.compile_(fn, on(FIRST, 8192, requires_grad=True), on(HOST, 8192))
    assert outcome.steps("backward").count("pointwise") == 1


def test_equal_results_on_the_host_stay_apart():
    outcome = fake_cuda.compile_(lambda x: (x * 2, x.cpu(), x.cpu()), on(FIRST, 64))
    plan = outcome.results[0].program.plans["forward"]
    assert len(set(plan["outputs"])) == 3 and "view" not in [x["op"] for x in plan["steps"]]


@pytest.mark.parametrize("trains", [False, True])
def test_events_order_the_kernels_around_them(trains):
    streams = torch.ops.streams

    def fn(x, buffer, prefetched):
        buffer.copy_(x.detach() * 2)
        streams.record_event(1, 0)
        y = x.sin()
        streams.wait_event(2, 0)
        y = y + prefetched
        streams.synchronize_device("cuda", 0)
        return y

    x = on(FIRST, 4096, requires_grad=trains)
    outcome = fake_cuda.compile_(fn, x, on(FIRST, 4096), on(FIRST, 4096))
    steps = [step for step in outcome.steps() if step != "remelt.snapshot"]
    calls = [f"streams.{x}.default" for x in ("record_event", "wait_event", "synchronize_device")]
    assert steps == [step for call in calls for step in ("pointwise", call)]
    assert not outcome.report.fallbacks


def test_memory_that_another_stream_uses_is_not_reused():
    def fn(x):
        y = x.sin()
        torch.ops.streams.record_stream(y, 1)
        return (y @ y).cos() @ x

    plan = fake_cuda.compile_(fn, on(FIRST, 512, 512)).results[0].program.plans["forward"]
    marking, *later = (x for x in plan["steps"] if x["op"] == "call")
    (marked,) = marking["operands"]
    assert later[0]["operands"] == [marked, marked] and marked not in later[1]["operands"]


def test_cudnn_attention_need_not_give_what_nothing_reads():
    def fn(q):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, q, q, None, False)[0] * 2

    plan = fake_cuda.compile_(fn, on(FIRST, 2, 4, 16, 8, dtype=BF16)).results[0].program.plans
    (call,) = (x for x in plan["forward"]["steps"] if x["op"] == "call")
    _, *others = (x for x in call["outs"] if "dtype" in x)
    assert others and all(x["mismatch"] == "ignore" for x in others)


def test_flex_attention_runs_on_tensor_cores():
    def fn(q):
        return flex_attention(q, q, q, lambda s, b, h, i, j: torch.where(i >= j, s, -torch.inf))

    outcome = fake_cuda.compile_(fn, on(FIRST, 2, 4, 64, 32, dtype=BF16, requires_grad=True))
    assert "attention" in outcome.steps() and "attention" in outcome.steps("backward")
    assert not outcome.report.fallbacks


@pytest.mark.parametrize(("capability", "target"), [((10, 7), "sm_103"), ((7, 0), None)])
def test_a_card_that_is_not_listed(monkeypatch, capability, target):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    outcome = fake_cuda.compile_(lambda x: x.sin(), on(FIRST, 4))
    assert [x.program.target for x in outcome.results] == ([f"cuda:{target}"] if target else [])
    assert target or "sm_70 is too old" in outcome.report.fallbacks[0].op
