"""FSDP2. Its hooks gather each block's weights around the compiled block.

torchrun --nproc-per-node 2 examples/distributed/fully_sharded.py
"""

import tiny
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def run(compile_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = tiny.Transformer()
    for block in model.blocks:
        fully_shard(compile_(block), mesh=mesh)
    return tiny.train(fully_shard(model, mesh=mesh), seed=dist.get_rank())


if __name__ == "__main__":
    tiny.main(run)
