"""A compiled graph as data, and how it is loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from ..launchers.cpu import CpuKernels
from . import plan


@dataclass(frozen=True)
class Program:
    """`code` is an ELF object for a CPU target, and PTX for a GPU."""

    target: str
    code: bytes
    plans: dict[str, plan.Data]  # "forward", "backward" if it is differentiable, and branches

    @property
    def kernel_names(self) -> list[str]:
        return list(dict.fromkeys(step["kernel"] for step in launches(self.plans)))

    def kernels(self, device: torch.device) -> plan.Kernels:
        """GPU code with the CPU as its `device` runs in the emulator."""
        if self.target.startswith("cpu"):
            return CpuKernels(self.code, self.kernel_names)
        from ..launchers.gpu import GpuKernels

        return GpuKernels(self.code, device, self.target)

    def load(self, constants: plan.Constants, device: torch.device) -> dict[str, plan.Function]:
        """A function for each plan."""
        kernels = self.kernels(device)
        functions: dict[str, plan.Function] = {}
        for name, data in self.plans.items():
            functions[name] = plan.build(data, kernels, constants, functions)
        return functions


def launches(plans: Mapping[str, plan.Data]) -> Iterator[plan.Data]:
    return (step for each in plans.values() for step in each["steps"] if step["op"] == "launch")
