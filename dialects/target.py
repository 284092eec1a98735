"""The machine that a function is compiled for."""

import re
from dataclasses import dataclass
from typing import Any

from . import machines


@dataclass(frozen=True)
class Target:
    """`cpu:<llvm cpu name>` or `cuda:sm_<nn>`, and the width of the CPU's vector registers."""

    kind: str = "cpu"
    arch: str = "skylake-avx512"
    vector_bits: int = 512

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for a CPU."""
        return int(self.arch.removeprefix("sm_")) if self.is_gpu else 0

    @property
    def machine(self) -> machines.Cpu | machines.Gpu:
        """The model that every threshold comes from."""
        return machines.gpu(self.arch) if self.is_gpu else machines.cpu(self.arch, self.vector_bits)

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.arch}"

    @property
    def attrs(self) -> dict[str, Any]:
        return {"target": self.name, "vector_bits": self.vector_bits}

    @staticmethod
    def of(attrs: dict[str, Any]) -> "Target":
        """Read a function's attributes. Hand-written IR that names no target gets the default."""
        if "target" not in attrs:
            return Target()
        text, bits = attrs["target"], attrs.get("vector_bits", 128)
        if not re.fullmatch(r"cpu:[\w.+-]+|cuda:sm_\d{2,3}", str(text)):
            raise ValueError(f"target {text!r} is neither 'cpu:<name>' nor 'cuda:sm_<nn>'")
        if bits not in (128, 256, 512):
            raise ValueError(f"vector_bits is {bits!r}, not 128, 256 or 512")
        kind, arch = text.split(":")
        return Target(kind, arch, bits)
