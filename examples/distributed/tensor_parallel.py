"""Tensor and sequence parallelism with DTensor. All its collectives are in our graph.

torchrun --nproc-per-node 2 examples/distributed/tensor_parallel.py
"""

import tiny
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

SEQUENCE = Shard(1)


def parallelize(model, mesh):
    """Norms and residuals see a part of the sequence; products see a part of the weights."""
    gathered = PrepareModuleOutput(
        output_layouts=SEQUENCE, desired_output_layouts=Replicate(), use_local_output=False
    )
    for block in model.blocks:
        plan = dict.fromkeys(("q", "k", "v", "up"), ColwiseParallel())
        plan |= dict.fromkeys(("out", "down"), RowwiseParallel(output_layouts=SEQUENCE))
        parallelize_module(block, mesh, plan | {"norm*": SequenceParallel()})
        parallelize_module(block, mesh, {"norm*": gathered})
    ends = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=SEQUENCE),
        "head": ColwiseParallel(input_layouts=SEQUENCE, output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, ends)


def run(compile_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return tiny.train(compile_(parallelize(tiny.Transformer(), mesh)), seed=0)


if __name__ == "__main__":
    tiny.main(run)
