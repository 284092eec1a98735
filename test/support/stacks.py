"""A small deep model, and the memory that a step takes."""

import itertools
from functools import partial

import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self, depth=8, dropout=0.0, wrap=None):
        super().__init__()
        parts = nn.LayerNorm, partial(nn.Linear, out_features=128)
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(part(32) for part in parts), nn.GELU(), nn.Dropout(dropout), nn.Linear(128, 32)
            )
            for _ in range(depth)
        )
        self.wrap = wrap

    def forward(self, x):
        for layer in self.layers:

            def block(x, layer=layer):
                return x + layer(x)

            x = self.wrap(block, x) if self.wrap else block(x)
        return x.square().mean()


def allocated(work):
    """The most that torch's allocator holds during `work`, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return max(itertools.accumulate(changes), default=0)


def measured_peak(fn, leaves, *args):
    """Of a step after the first, which compiles."""

    def step():
        torch.autograd.grad(fn(*args), leaves)

    step()
    return allocated(step)
