"""Each rank keeps some rows of every weight, and the graph gathers them.

The backward of a gather is a reduce_scatter, so nothing else is needed to train. Remelt fetches
later weights while earlier layers run.

torchrun --nproc-per-node 2 examples/distributed/sharded_by_hand.py
"""

import tiny
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn


class Sharded(nn.Module):
    def __init__(self, model):
        super().__init__()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.names = [name for name, _ in model.named_parameters()]
        self.shards = nn.ParameterList(p.detach().chunk(ranks)[rank] for p in model.parameters())
        self.skeleton = [model.to("meta")]  # in a list, so that it has no parameters of ours

    def forward(self, tokens):
        whole = [funcol.all_gather_single(shard, 0, dist.group.WORLD) for shard in self.shards]
        weights = dict(zip(self.names, whole, strict=True))
        return torch.func.functional_call(self.skeleton[0], weights, tokens)


def run(compile_):
    return tiny.train(compile_(Sharded(tiny.Transformer())), seed=dist.get_rank())


if __name__ == "__main__":
    tiny.main(run)
