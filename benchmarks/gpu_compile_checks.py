"""What only `torch.compile` on a real card can show. `gpu.py` runs each of CHECKS."""

import copy

import gpu_checks
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def compiled(fn, **settings):
    torch._dynamo.reset()
    return torch.compile(fn, backend="remelt", **settings)


def network():
    layers = (
        torch.nn.Linear(512, 512),
        torch.nn.GELU(),
        torch.nn.Dropout(0.1),
        torch.nn.LayerNorm(512),
    )
    return torch.nn.Sequential(*layers, *copy.deepcopy(layers)).cuda()


def trains_alike(model, ours, tolerance):
    """`ours` runs a copy of `model`, from the same seed. Gives its last step."""
    losses = []
    for fn in model, ours:
        optimizer = torch.optim.SGD(fn.parameters(), lr=0.1)

        def step(fn=fn, optimizer=optimizer):
            loss = (fn(x := torch.randn(64, 512, device="cuda")) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.manual_seed(0)
        losses.append(torch.stack([step() for _ in range(6)]))
    torch.testing.assert_close(*losses, rtol=tolerance, atol=0)
    return step


def autocast():
    model = network()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        trains_alike(model, compiled(copy.deepcopy(model)), 1e-2)


def ddp_over_nccl():
    gpu_checks.collectives()  # which starts a group of one rank
    model = network()
    wrapped = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
    trains_alike(model, compiled(wrapped), 1e-4)


def reduce_overhead():
    model = network()
    step = trains_alike(model, compiled(copy.deepcopy(model), mode="reduce-overhead"), 1e-4)
    assert gpu_checks.replays(step)


def cudnn_attention_without_gradients():
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True) * 2

    q = torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), torch.no_grad():
        torch.testing.assert_close(compiled(fn)(q), fn(q))


def tensors_on_the_host_and_on_the_last_card():
    last = torch.device("cuda", torch.cuda.device_count() - 1)

    def fn(x, steps, offloaded):
        steps += 1
        offloaded.copy_(x * 2)
        return (x.sin().to(last) * steps).cos() + offloaded.exp().to(last)

    x = torch.randn(1 << 17, device="cuda")
    sides = [(x, torch.zeros(()), torch.zeros(1 << 17)) for _ in range(2)]
    torch.testing.assert_close([compiled(fn)(*sides[0]), sides[0]], [fn(*sides[1]), sides[1]])


def streams_and_events():
    side, ready = torch.cuda.Stream(), torch.cuda.Event()

    def fn(x):
        y = (x @ x).tanh()  # which takes long enough for a missing wait to show
        ready.record()
        with torch.cuda.stream(side):
            ready.wait()
            z = (y @ y).sin()
        torch.cuda.current_stream().wait_stream(side)
        return z + y

    ours = compiled(fn)
    for _ in range(3):
        x = torch.randn(4096, 4096, device="cuda") / 64
        torch.testing.assert_close(ours(x), fn(x), rtol=1e-3, atol=1e-3)


CHECKS = [
    autocast,
    ddp_over_nccl,
    reduce_overhead,
    cudnn_attention_without_gradients,
    tensors_on_the_host_and_on_the_last_card,
    streams_and_events,
]
