"""What only a real card can show: our kernels' results there, and the launcher's manners.

`gpu.py` exports each of PROGRAMS, compares it with eager, and then runs each of CHECKS.
"""

import subprocess
import sys
import threading
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from gpu_programs import ATTENTION
from workloads import TINY, leaf

from remelt.runtime.plans import cuda_graphs

# Sizes that `dynamic_norm` is called with: its own, odd ones, and rows too long for registers.
SIZES = [(40, 64), (3, 5), (67, 68), (5, 9000), (3000, 2)]


def dynamic_norm():
    def fn(x, weight):
        return F.layer_norm(x.softmax(0), x.shape[-1:], weight) + x.sum(0)

    return fn, (leaf(40, 64, dtype=torch.float64), leaf(64, dtype=torch.float64))


def reductions(shape, axes):
    def fn(x):
        variance, mean = torch.var_mean(x + 100, axes)
        return torch.stack([x.sum(axes), x.amax(axes), variance, mean, x.logsumexp(axes)])

    return fn, (leaf(*shape, dtype=torch.float64),)


def softmax(shape, axis, dtype=torch.float32):
    return (lambda x: x.softmax(axis)), (leaf(*shape, dtype=dtype),)


def layer_norm(shape, dtype=torch.float32):
    return torch.nn.LayerNorm(shape[-1], dtype=dtype), (leaf(*shape, dtype=dtype),)


def transpose(dtype):
    return (lambda a, b: a * b.T), (leaf(136, 200, dtype=dtype), leaf(200, 136, dtype=dtype))


def embedding(dtype):
    return (lambda x, i: x[i].tanh()), (leaf(50, 40, dtype=dtype), torch.randint(50, (90,)))


def integers():
    def fn(a, b):
        c = (a * 3 + b) // (b | 1)
        return torch.cat([c.amax(1).long(), c.sum(0), (a > b).any(1).long(), c.argmin(1)])

    return fn, tuple(torch.randint(100, (45, 136), dtype=torch.int8) for _ in range(2))


def pooling():
    return (lambda x: F.max_pool2d(F.pad(x, (1, 2)).sin(), 3, 2, 1)), (leaf(2, 5, 30, 31),)


def odd_pointwise():
    return (lambda x: x.sin() * x.exp()), (leaf(100_003),)


def dropout(shape=(301, 700), dtype=torch.float32):
    return (lambda x: F.dropout(x, 0.25)), (leaf(*shape, dtype=dtype),)


def distributions():
    def fn(x):
        return (
            x * torch.rand_like(x)
            + x.detach().bernoulli(0.3)
            + torch.randint_like(x, 9, dtype=torch.int)
        )

    return fn, (leaf(1500, 1001),)


def many_operands():
    return (lambda *xs: torch.stack(xs).sin()), tuple(leaf(4) for _ in range(600))


def collectives():
    """In a world of one rank, which is all that one card allows NCCL."""
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def fn(x, a, b):
        world = dist.group.WORLD
        scale, shift = (funcol.all_reduce(v * 2, "sum", world) for v in (a, b))
        x = funcol.all_gather_tensor(x.sin(), 0, world) * scale + shift.sum()
        x = funcol.all_to_all_single(x.softmax(1), [len(x)], [len(x)], world)
        told = funcol.broadcast(a.detach() + 1, 0, world)
        return funcol.reduce_scatter_tensor(x.exp(), "sum", 0, world) * told

    return fn, (leaf(3000, 701), leaf(701), leaf(5))


_HALVES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
PROGRAMS = {
    **{f.__name__: f for f in (dynamic_norm, integers, pooling, odd_pointwise, dropout)},
    **{f.__name__: f for f in (distributions, many_operands, collectives)},
    # Eager's dropout takes vectors of 8, 2 and 1 for these, and several rounds of its threads.
    "dropout_bf16": partial(dropout, (3000, 1000), torch.bfloat16),
    "dropout_pairs": partial(dropout, (1501, 1002)),
    "dropout_odd": partial(dropout, (1501, 1001)),
    "attention_odd": partial(ATTENTION["window_96"], length=333, heads=(2, 3)),
    "reduce_rows": partial(reductions, (190, 300), (1,)),
    "reduce_columns": partial(reductions, (7000, 36), (0,)),
    "reduce_both_ends": partial(reductions, (60, 10, 900), (0, 2)),
    "reduce_all": partial(reductions, (300, 501), (0, 1)),
    "softmax_short": partial(softmax, (1300, 3), -1),
    "softmax_across": partial(softmax, (3, 20, 64), 1),
    "softmax_long": partial(softmax, (200, 40_000), -1),
    "softmax_long_odd": partial(softmax, (200, 50_257), -1, torch.bfloat16),
    "layer_norm_long": partial(layer_norm, (300, 20_000)),
    **{f"layer_norm_{n}": partial(layer_norm, (333, 1536), t) for n, t in _HALVES.items()},
    **{f"transpose_{n}": partial(transpose, t) for n, t in _HALVES.items()},
    **{f"embedding_{n}": partial(embedding, t) for n, t in _HALVES.items()},
    **TINY,
}
DYNAMIC_SHAPES = {
    "dynamic_norm": ((torch.export.Dim.DYNAMIC,) * 2, (torch.export.Dim.DYNAMIC,)),
}


def other_sizes_and_alignments(load):
    ours, (eager, _) = load("dynamic_norm"), dynamic_norm()
    for (rows, columns), offset in zip(SIZES * 2, [0] * 5 + [1] * 5, strict=True):
        memory = torch.randn(rows * columns + 1, dtype=torch.float64, device="cuda")
        x = memory[offset : offset + rows * columns].view(rows, columns).requires_grad_()
        weight = torch.randn(columns, dtype=torch.float64, device="cuda", requires_grad=True)
        upstream, results = torch.randn_like(x), []
        for fn in (ours, eager):
            out = fn(x, weight)
            results.append([out, *torch.autograd.grad(out, (x, weight), upstream)])
        torch.testing.assert_close(*results)


def kernels_follow_the_current_stream_on_any_thread(load):
    ours, (eager, _) = load("odd_pointwise"), odd_pointwise()
    results = []

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(100_003, device="cuda")
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would see the zeros
            x += 1
            results.append((ours(x).cpu(), eager(x).cpu()))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    torch.testing.assert_close(*results[0])


def a_call_waits_for_nothing(load):
    ours, x = load("dropout"), torch.randn(301, 700, device="cuda", requires_grad=True)
    ours(x).sum().backward()
    torch.cuda._sleep(500_000_000)
    ours(x).sum().backward()
    assert not torch.cuda.current_stream().query()


def graph_replays_draw_eagers_masks(load):
    masks, x = [], torch.ones(301, 700, device="cuda")
    for fn in load("dropout"), dropout()[0]:
        fn(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outs = fn(x), fn(x)
        torch.cuda.manual_seed(5)
        masks.append([[graph.replay(), *(out.clone() for out in outs)][1:] for _ in range(2)])
    torch.testing.assert_close(*masks)
    assert not torch.equal(masks[0][0][0], masks[0][1][0])


def a_bundle_replays_and_keeps_its_results(load):
    ours, (eager, _) = load("odd_pointwise", cuda_graph=True), odd_pointwise()
    xs = [torch.randn(100_003, device="cuda", requires_grad=True) for _ in range(8)]
    results = []
    for fn in ours, eager:
        outs = [fn(x) for x in xs[:3]]  # which all wait for their backward
        gradients = [torch.autograd.grad(y.sum(), x) for x, y in zip(xs, outs, strict=False)]
        for x in xs[3:]:
            outs.append(fn(x))
            gradients.append(torch.autograd.grad(outs[-1].sum(), x))
        results.append((outs, gradients))
    torch.testing.assert_close(*results)
    assert replays(lambda: ours(xs[0]))


def replays(call):
    """Whether it launches a CUDA graph."""
    with mock.patch.object(
        cuda_graphs._Recording, "replay", autospec=True, side_effect=cuda_graphs._Recording.replay
    ) as replay:
        call()
    return replay.called


_BAD_INDEX = """
import sys, torch, remelt.runtime
x, index = torch.randn(50, 40, device="cuda"), torch.full((90,), 2**40, device="cuda")
remelt.runtime.load(sys.argv[1])(x, index)
torch.cuda.synchronize()
"""


def a_bad_index_raises_by_the_next_synchronisation(load):
    """In a process of its own, since a failed assertion ends all use of the card."""
    command = [sys.executable, "-c", _BAD_INDEX, load("embedding_f32")._recipe.path]
    run = subprocess.run(command, capture_output=True, text=True)
    said = run.stdout + run.stderr
    assert "device-side assert" in said and "index out of range in index" in said, said


CHECKS = [
    other_sizes_and_alignments,
    kernels_follow_the_current_stream_on_any_thread,
    a_call_waits_for_nothing,
    graph_replays_draw_eagers_masks,
    a_bundle_replays_and_keeps_its_results,
    a_bad_index_raises_by_the_next_synchronisation,
]
