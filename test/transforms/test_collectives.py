"""Collectives on real gloo groups, against eager. Each `on_...` function is the body of a rank."""

import contextlib
import datetime
import importlib
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from remelt.frontend import compilation
from remelt.frontend.backend import compile_dynamo_graph
from remelt.frontend.options import Options
from remelt.frontend.report import Report

from support.compiled import Compiled, agree, assert_close, check, tensors
from support.ranks import Ranks
from sweeps import random_collectives

BUCKETS = {"bucket_collectives": True}


@pytest.fixture(scope="module")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


def local(*shape, grad=True):
    generator = torch.Generator().manual_seed(hash((dist.get_rank(), shape)))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def wire(compiled):
    return [(c.phase, c.kind, c.bucket) for c in compiled.report.collectives]


def agreed(results):
    assert all(result == results[0] for result in results)
    return results[0]


def on_every_kind(target):
    world, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    sends = [(rank + 2 * peer) % 3 for peer in range(size)]
    receives = [(peer + 2 * rank) % 3 for peer in range(size)]

    def fn(x, rows, flat):
        x = funcol.all_reduce(x.sin(), "sum", world).tanh()
        x = funcol.all_gather_single(x, 1, world).softmax(-1)
        x = funcol.reduce_scatter_single(x.exp(), "sum", 1, world).cos()
        x = funcol.reduce_scatter_single(funcol.all_gather_single(x, 0, world) * 3, "sum", 0, world)
        traded = funcol.all_to_all_single(rows * 2, receives, sends, world)
        passed = funcol.permute_tensor(flat, [(peer + 1) % size for peer in range(size)], world)
        told = funcol.broadcast(x.detach() + rank, size - 1, world)
        return x * 2, traded.sin(), passed.exp(), told + 1

    return wire(check(fn, local(5, 7), local(sum(sends), 3), local(9), target=target))


@pytest.mark.sampled
@pytest.mark.parametrize("size, target", [(1, "cpu"), (2, "emulate:sm_90"), (3, "cpu")])
def test_every_kind_forward_and_backward(ranks, size, target):
    sent = agreed(ranks.run(size, on_every_kind, target))
    assert [phase for phase, _, _ in sent] == ["forward"] * 8 + ["backward"] * 7


def on_every_reduction():
    world = dist.group.WORLD

    def fn(x, bits):
        floats = ("sum", "avg", "product", "min", "max")
        results = [funcol.all_reduce(x + 1, op, world) for op in floats]
        results += [funcol.reduce_scatter_single(x.t(), op, 0, world) for op in floats]
        results += [funcol.all_reduce(bits, op, world) for op in ("sum", "band", "bor", "bxor")]
        results += [funcol.all_reduce(x.bfloat16(), "sum", world)]
        results += [funcol.all_gather_single(x[0] > 0, 0, world)]
        results += [
            funcol.all_reduce(x.sum(), "sum", world),
            funcol.all_reduce(x[:0], "sum", world),
        ]
        return [result * 2 for result in results]

    check(fn, local(3, 4, grad=False), (local(6, grad=False) * 99).long())


def test_every_reduction_and_type(ranks):
    ranks.run(2, on_every_reduction)


def on_buckets(target):
    world, size = dist.group.WORLD, dist.get_world_size()

    def fn(a, b, w):
        reduced = funcol.all_reduce_coalesced([a * 2, b, w @ w.t(), a.sum(0)], "sum", world)
        gathered = funcol.all_gather_single_coalesced([a.exp(), b, w], world)
        tall = [x.repeat(size, 1).sin() for x in (a, w)]
        scattered = funcol.reduce_scatter_single_coalesced(tall, "sum", [0, 0], world)
        kept = b.tanh()  # it is sent, and also read afterwards
        told = [funcol.broadcast(x.detach(), 1, world) for x in (kept, a)]
        return [x.sin() for x in (*reduced, *gathered, *scattered, *told)], kept * told[0]

    return wire(check(fn, local(5, 3), local(7), local(4, 6), target=target, **BUCKETS))


@pytest.mark.sampled
@pytest.mark.parametrize("size, target", [(2, "emulate:sm_90"), (3, "cpu")])
def test_small_collectives_of_one_sort_share_a_bucket(ranks, size, target):
    assert sorted(agreed(ranks.run(size, on_buckets, target))) == [
        ("backward", "all_gather", 2),
        ("backward", "all_reduce", 4),
        ("backward", "reduce_scatter", 3),
        ("forward", "all_gather", 3),
        ("forward", "all_reduce", 4),
        ("forward", "broadcast", 2),
        ("forward", "reduce_scatter", 2),
    ]


def on_writes():
    def fn(x, y, out, z):
        dist.all_reduce(x)
        sent = funcol.all_gather_single(y, 0, dist.group.WORLD) + 1
        y.mul_(2)  # which could be done while the gather is in flight, but for its reading y
        dist.all_gather_into_tensor(out, x.sin())
        dist.all_reduce(z[1], dist.ReduceOp.MAX)
        return sent

    shapes = (6,), (1 << 18,), (12,), (2, 5)
    assert check(fn, *(local(*shape, grad=False) for shape in shapes)).graphs == 1


def test_collectives_that_write_to_arguments(ranks):
    ranks.run(2, on_writes)


def on_pending_tensors():
    def pending(x):
        result = funcol.all_reduce(x, "sum", dist.group.WORLD)
        assert isinstance(result, funcol.AsyncCollectiveTensor)
        return result

    def step(fn):
        x = local(300, 200)
        y = fn(pending(x))
        z = fn(x)
        return y + 0, *torch.autograd.grad([y, z], x, [pending(y.detach()), pending(z.detach())])

    compiled = Compiled(lambda x: x.sin() * x)
    for pair in zip(step(compiled), step(lambda x: x.sin() * x), strict=True):
        assert_close(*pair)
    assert compiled.schedules("backward")


def test_arguments_and_gradients_that_are_still_in_flight(ranks):
    ranks.run(2, on_pending_tensors)


def on_uneven_shards():
    """Rank 0 has no rows, so that all it computes from them folds; only rank 1 is dynamic."""
    world, rank = dist.group.WORLD, dist.get_rank()

    def fn(x, a, b):
        mean = funcol.all_reduce(x.sum(0), "sum", world) / 9
        spread = funcol.all_reduce((x - mean).square().sum(0), "sum", world)
        unread = funcol.all_reduce(x.sum(), "max", world)
        sums = [funcol.all_reduce(v * 2, "sum", world) + 1 for v in (a, b)]
        return spread.sqrt(), sums, unread * 2 if rank else None

    compiled, seen = Compiled(fn, dynamic=rank == 1, **BUCKETS), []
    for width in (10, 11, 70_000):  # the last is too large for a bucket
        x, a, b = (local(*shape, grad=False) for shape in ((4 * rank, 3), (width,), (20,)))
        before = len(wire(compiled))
        agree(compiled, fn, (x, a, b))
        seen.append(sorted(wire(compiled)[before:]))
    return seen


def test_ranks_agree_whatever_their_local_sizes_and_guards(ranks):
    empty, dynamic, static = ranks.run(3, on_uneven_shards)
    assert empty == static and [[n for *_, n in sent] for sent in static] == [
        [1, 1, 3],
        [1, 1, 3],
        [1, 1, 1, 2],
    ]
    assert dynamic == [static[0], [], static[2]]


def on_empty_gradients():
    def fn(x, w):
        scale = funcol.all_reduce(w * 2, "sum", dist.group.WORLD)
        joined = torch.cat([x * scale, (x * scale).repeat(2)])
        return funcol.all_reduce(joined.sin().sum(), "sum", dist.group.WORLD) * 2

    return wire(check(fn, local(3 * dist.get_rank()), local(1), **BUCKETS))


def test_an_empty_shard_keeps_the_dependences_of_its_backward(ranks):
    assert [n for *_, n in agreed(ranks.run(2, on_empty_gradients))] == [1] * 4


def on_a_dtensor_result():
    mesh = init_device_mesh("cpu", (2,))

    def fn(x):
        return DTensor.from_local(x.sin(), mesh, [Shard(1)]).softmax(1)

    def gradient(run):
        x = local(4, 6)
        return torch.autograd.grad(run(x).to_local().square().sum(), x)[0]

    compiled = Compiled(fn)
    assert_close(gradient(compiled), gradient(fn))
    assert compiled.schedules("backward") and wire(compiled)


def test_a_result_that_is_a_dtensor(ranks):
    ranks.run(2, on_a_dtensor_result)


def on_one_rank_warm(folder):
    def fn(*xs):
        return [funcol.all_reduce(x.sin(), "sum", dist.group.WORLD).exp() for x in xs]

    args, compiles = [local(n) for n in (3, 4, 5)], []
    for round_ in range(2):
        torch._dynamo.reset()
        os.environ["REMELT_CACHE_DIR"] = f"{folder}/{round_ * dist.get_rank()}"
        with mock.patch.object(
            compilation, "compile_graph", wraps=compilation.compile_graph
        ) as spy:
            agree(torch.compile(fn, backend="remelt", options=BUCKETS), fn, args)
        compiles.append(spy.call_count)
    return compiles


def test_one_rank_warm_and_one_cold(ranks, tmp_path):
    assert ranks.run(2, on_one_rank_warm, tmp_path) == [[1, 0], [1, 1]]


def on_sizes_from_data():
    world, rank = dist.group.WORLD, dist.get_rank()

    def fn(x, counts):
        theirs = funcol.all_to_all_single(counts, None, None, world)
        tokens = funcol.all_to_all_single(x.sin(), theirs.tolist(), counts.tolist(), world)
        return (tokens * 2).sum(0)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = Compiled(fn)
        for counts in ([1, 4], [5, 0]):
            agree(compiled, fn, (local(5, 3), torch.tensor(counts).roll(rank)))
    assert compiled.graphs == 1
    return wire(compiled)


def test_all_to_all_with_splits_from_data(ranks):
    assert len(agreed(ranks.run(2, on_sizes_from_data))) == 3


def layer(x, shard):
    return (x @ funcol.all_gather_single(shard * 0.1, 0, dist.group.WORLD)).tanh()


def layers(x, *shards):
    for shard in shards:
        x = layer(x, shard)
    return x


def on_recomputation():
    def checkpointed(x, *shards):
        for shard in shards:
            x = checkpoint(layer, x, shard, use_reentrant=False)
        return x

    args = local(8, 384), *(local(192, 384) * n for n in (1, 2, 3))
    found = check(layers, *args, memory_budget=0), check(checkpointed, *args)
    return [
        (
            [kind for phase, kind, _ in wire(c) if phase == "backward"],
            sum(s.bytes for s in c.report.saved),
        )
        for c in found
    ]


def test_only_a_checkpoint_repeats_a_collective(ranks):
    (plain, saved), (checkpointed, saved_by_checkpoint) = agreed(ranks.run(2, on_recomputation))
    assert plain == ["reduce_scatter"] * 3 and saved >= 3 * 384 * 384 * 4
    assert sorted(checkpointed) == ["all_gather"] * 3 + plain and saved_by_checkpoint < 384 * 384


def on_overlap():
    args = [local(*shape, grad=False) for shape in [(8, 384)] + [(192, 384)] * 4]
    off = check(layers, *args, overlap_collectives=False).report
    on = check(layers, *args).report
    tight = check(layers, *args, memory_budget=f"{off.peak * 2}B").report
    assert off.peak <= tight.peak <= off.peak * 2 < on.peak, str(on)
    return [sum(c.overlaps for c in report.collectives) for report in (off, tight, on)]


def test_overlap_stays_within_the_budget(ranks):
    off, tight, on = agreed(ranks.run(2, on_overlap))
    assert 0 == off < tight < on


def summed(x):
    return funcol.all_reduce(x, "sum", dist.group.WORLD)


def small_ones(a, b, c):
    gathered = [funcol.all_gather_single(x * 2, 0, dist.group.WORLD).sin() for x in (a, b)]
    return gathered, [x + 1 for x in funcol.all_reduce_coalesced([a, c], "sum", dist.group.WORLD)]


def with_a_break(a, b, c):
    a = summed(a.sin()) + 1
    if dist.get_rank():
        torch._dynamo.graph_break()
    return a, summed(b.cos()) * 2, summed(c) + 1


def under_checkpoints(**settings):
    def region(a, b):
        unneeded = summed(b * 2) + 1
        return summed((summed(a) * b[0]).sin() + unneeded.sum()) + 1

    def fn(a, b, c):
        y = checkpoint(region, a * 1, b * 1, **settings)
        return summed(checkpoint(region, y.tanh(), c * 1, **settings)).exp()

    return fn


def with_unused_results(a, b, c):
    def region(b):
        return summed(b * 2).sqrt()

    shared = summed(a.sin())
    return shared * 2, [
        checkpoint(region, b * shared[0], use_reentrant=False),
        summed(c * shared[1]),
    ]


UNLIKE_RANKS = {
    "unused results": with_unused_results,
    "small ones": small_ones,
    "a graph break": with_a_break,
    "checkpoints": under_checkpoints(use_reentrant=False),
    "whole checkpoints": under_checkpoints(use_reentrant=False, early_stop=False),
    "reentrant checkpoints": under_checkpoints(use_reentrant=True),
}


def on_one_rank_eager(name):
    """Gloo aborts or hangs if ranks differ in the sizes or the number of their messages."""
    fn, found = UNLIKE_RANKS[name], []
    ours = Compiled(fn)
    for run in (fn, fn if dist.get_rank() == 2 else ours):
        args = local(3), local(4), local(5)
        results = run(*args)
        results = [x * 1 for x in tensors(results[0] if name == "unused results" else results)]
        sum(x.sum() for x in results).backward()
        found.append([*results, *(x.grad for x in args)])
    for expected, got in zip(*found, strict=True):
        assert_close(got, expected)
    return len(wire(ours))


@pytest.mark.sampled
@pytest.mark.parametrize("name", UNLIKE_RANKS)
def test_compiled_ranks_agree_with_each_other_and_with_an_eager_one(ranks, name):
    first, second, eager = ranks.run(3, on_one_rank_eager, name, timeout=60)
    assert first == second > eager == 0


def on_an_error_halfway(options):
    def fn(x, table, index):
        gathered = funcol.all_gather_single(x, 0, dist.group.WORLD)
        dist.all_reduce(x)
        return table[index].sum(), gathered + 1, summed(x * 2) + 1

    compiled, rank = Compiled(fn, **options), dist.get_rank()
    for step, index in enumerate([1, 99, 2]):
        x = torch.full((1 << 16,), 10.0 * step + rank)
        time.sleep(0.3 * rank * (index == 99))
        with pytest.raises(IndexError) if index == 99 else contextlib.nullcontext():
            _, gathered, _ = compiled(x, torch.ones(9), torch.tensor([index]))
            assert gathered[[0, -1]].tolist() == [10 * step + 1, 10 * step + 2]
        assert x[-1] == 20 * step + 1
    assert wire(compiled)


@pytest.mark.parametrize("options", [{}, BUCKETS])
def test_ranks_go_on_after_an_error_that_all_catch(ranks, options):
    ranks.run(2, on_an_error_halfway, options, timeout=60)


def on_a_second_derivative():
    x = local(3)
    with pytest.raises(RuntimeError, match="collectives a second time"):
        torch.autograd.grad(Compiled(lambda x: summed(x).sin().sum())(x), x, create_graph=True)


def test_a_graph_with_collectives_is_not_replayed(ranks):
    ranks.run(2, on_a_second_derivative)


def on_an_unused_dtensor():
    mesh = init_device_mesh("cpu", (2,))

    def fn(x):
        x = DTensor.from_local(x, mesh, [Shard(0)])
        return (x * 0).sqrt(), x.sin()

    x = local(4, 6)
    Compiled(fn)(x)[1].to_local().sum().backward()
    assert_close(x.grad, x.cos())


def test_a_dtensor_result_may_go_unused(ranks):
    ranks.run(2, on_an_unused_dtensor)


def on_weights_that_fsdp_frees():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = torch.nn.Parameter(torch.randn(64, 256))

        def forward(self, x):
            return (x + self.shift).sin()

    found = []
    for backend in (None, "remelt"):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Block(), Block())
        for block in model:
            if backend:
                block.compile(backend=backend)
            fully_shard(block)
        fully_shard(model)(local(64, 256)).sum().backward()
        found.append([p.grad.to_local() for p in model.parameters()])
    torch.testing.assert_close(*found)


def test_a_weight_that_fsdp_frees_and_refills_is_not_left_copy_on_write(ranks):
    ranks.run(2, on_weights_that_fsdp_frees)


def on_foreign_calls():
    @torch.library.custom_op("test::summed", mutates_args=())
    def summed(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(result := x.clone())
        return result

    summed.register_fake(torch.empty_like)

    def fn(x):
        first = funcol.all_reduce(x * 2, "sum", dist.group.WORLD)
        middle = summed(x * 3)
        return first + 1, middle, funcol.all_reduce(x * 4, "sum", dist.group.WORLD) + 1

    return wire(check(fn, local(6, grad=False), fallbacks=["test.summed.default"], **BUCKETS))


def test_nothing_moves_across_a_custom_operator(ranks):
    assert agreed(ranks.run(2, on_foreign_calls)) == [("forward", "all_reduce", 1)] * 2


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [0, 1, 2, 52])  # the last also sends a piece of a bucket by itself
def test_random_programs(ranks, seed):
    random_collectives.check(ranks, 2, seed)


def train(run):
    """Whether kernels ran for the model, and the kinds of collective that we lowered."""
    report = Report()

    def backend(gm, inputs):
        return compile_dynamo_graph(gm, inputs, Options(), report)

    example("tiny").compare(run, backend)
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    assert not report.fallbacks
    return {collective.kind for collective in report.collectives}


def example(name):
    sys.path.append(str(Path(__file__).parents[2] / "examples" / "distributed"))
    return importlib.import_module(name)


def on_example(name):
    return train(example(name).run)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name, kinds",
    [
        ("data_parallel", set()),
        ("fully_sharded", set()),
        ("sharded_by_hand", {"all_gather", "reduce_scatter"}),
        ("tensor_parallel", {"all_gather", "reduce_scatter"}),
    ],
)
def test_example_trains_to_eagers_losses(ranks, name, kinds):
    assert agreed(ranks.run(2, on_example, name)) == kinds


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(3))

    def forward(self, x):
        for linear in self.layers:
            x = x + F.gelu(linear(x))
        return x


def on_graphs_cut_by_ddp():
    def gradients(compile_):
        torch.manual_seed(0)
        model = DistributedDataParallel(Wide(), bucket_cap_mb=1)
        run = compile_(model)
        for rows in (4, 4, 6):
            run(local(rows, 512)).square().sum().backward()
        return run, [p.grad for p in model.parameters()]

    (compiled, got), (_, expected) = gradients(Compiled), gradients(lambda model: model)
    for pair in zip(got, expected, strict=True):
        assert_close(*pair)
    assert compiled.report.kernels and not compiled.report.fallbacks, str(compiled.report)
    return compiled.graphs


def test_ddp_with_several_buckets(ranks):
    assert agreed(ranks.run(2, on_graphs_cut_by_ddp)) > 2


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))

    def fn(x, up, down):
        up, down = (funcol.all_gather_single(w, 0, mesh["data"]) for w in (up, down))
        y = funcol.all_reduce(F.gelu(x @ up) @ down, "sum", mesh["model"])
        return funcol.all_reduce(y.square().mean(), "sum", dist.group.WORLD) / 4

    report = check(fn, local(5, 8), local(4, 6), local(3, 8)).report
    assert len({collective.group for collective in report.collectives}) == 3


@pytest.mark.long
def test_subgroups_of_a_two_by_two_mesh(ranks):
    ranks.run(4, on_a_mesh)


def on_a_death(how):
    def gather(x):
        return funcol.all_gather_single(x.sin(), 0, dist.group.WORLD) * 2

    compiled = Compiled(gather)
    compiled(local(4))
    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=2))
    if dist.get_rank():
        os.kill(os.getpid(), how)
    with pytest.raises(RuntimeError, match=r"(?i)connection|timed out"):
        compiled(local(4))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_rank_is_an_exception_for_the_others(ranks, how):
    ranks.run(2, on_a_death, how, dying=[1])
