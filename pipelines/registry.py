"""The passes and pipelines that have names. A pass is imported when it is first asked for."""

import copy
import importlib
from typing import TypeVar

from ..transforms.base import Pass

PASSES: dict[str, str | type[Pass]] = {
    "functionalize": "transforms.functionalize:Functionalize",
    "number-collectives": "transforms.collectives:NumberCollectives",
    "convert-torch-to-melt": "transforms.torch_to_melt:ConvertTorchToMelt",
    "simplify": "transforms.simplify:Simplify",
    "form-convolutions": "transforms.form_convolutions:FormConvolutions",
    "form-attention": "transforms.attention:FormAttention",
    "block-rows": "codegen.workspaces:ScheduledBlockRows",
    "hoist-weights": "transforms.weights:HoistWeights",
    "pack-weights": "transforms.weights:PackWeights",
    "assign-layouts": "transforms.assign_layouts:AssignLayouts",
    "plan-products": "transforms.plan_products:PlanProducts",
    "plan-reductions": "transforms.plan_reductions:PlanReductions",
    "partition": "codegen.workspaces:ScheduledPartition",
    "lower-collectives": "transforms.collectives:LowerCollectives",
    "fuse": "transforms.fusion:Fuse",
    "overlap-collectives": "transforms.collectives:OverlapCollectives",
    "plan-memory": "transforms.plan_memory:PlanMemory",
    "plan-runs": "transforms.plan_runs:PlanRuns",
    "choose-schedules": "codegen.choose_schedules:ChooseSchedules",
    "lower-kernels": "codegen.lower_kernels:LowerKernels",
    "drop-host": "codegen.drop_host:DropHost",
}

# Both turn each op of the `math` dialect into a call of libm or libdevice; kernels spell single
# instructions as `llvm.intr` ops. Hoisting happens here because llvmlite offers no LICM pass.
CPU_LOWERING = (
    "cse,loop-invariant-code-motion,convert-math-to-libm,convert-scf-to-cf,"
    "convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts"
)
GPU_LOWERING = (
    "gpu.module(cse,loop-invariant-code-motion,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=1},reconcile-unrealized-casts)"
)

# Each entry is pipeline text: a pass of ours or of upstream's, or another pipeline.
PIPELINES: dict[str, list[str]] = {
    "torch-to-melt": [
        "functionalize",
        "number-collectives",
        "convert-torch-to-melt",
    ],
    "melt-optimize": [
        "form-convolutions",
        "simplify",
        "form-attention",
        "block-rows",
        "hoist-weights",
        "pack-weights",
        "assign-layouts",
        "plan-products",
        "plan-reductions",
        "partition",
        "lower-collectives",
        "fuse",
        "overlap-collectives",
        "plan-memory",
        "plan-runs",
    ],
    "remelt-pipeline": [
        "torch-to-melt",
        "melt-optimize",
        "choose-schedules",
        "lower-kernels",
    ],
    "kernels-to-llvm": ["drop-host", CPU_LOWERING],
    "kernels-to-nvvm": ["drop-host", GPU_LOWERING],
}

_SHIPPED = copy.deepcopy((PASSES, PIPELINES))
_P = TypeVar("_P", bound=type[Pass])


def register(cls: _P) -> _P:
    """Make a pass of your own known to pipeline text under its `name`. Works as a decorator."""
    if cls.name in PIPELINES or PASSES.setdefault(cls.name, cls) is not cls:
        raise ValueError(f"'{cls.name}' already names a pass or a pipeline")
    return cls


def is_altered() -> bool:
    """Whether a user has added a pass or changed a pipeline."""
    return (PASSES, PIPELINES) != _SHIPPED


def pass_class(name: str) -> type[Pass]:
    entry = PASSES[name]
    if not isinstance(entry, str):
        return entry
    module, _, attribute = entry.partition(":")
    found: type[Pass] = getattr(importlib.import_module(f"..{module}", __package__), attribute)
    return found
