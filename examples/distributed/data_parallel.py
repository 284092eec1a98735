"""DistributedDataParallel. It reduces the gradients itself, between our graphs.

torchrun --nproc-per-node 2 examples/distributed/data_parallel.py
"""

import tiny
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def run(compile_):
    model = DistributedDataParallel(tiny.Transformer())
    return tiny.train(compile_(model), seed=dist.get_rank())


if __name__ == "__main__":
    tiny.main(run)
