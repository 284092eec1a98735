"""Takes an imported module through every pass, to a program that the runtime can load."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from ..codegen import emission
from ..codegen.emission import llvm, ptx
from ..dialects import serialize
from ..dialects.diagnostics import Diagnostic
from ..dialects.graph import Graph
from ..dialects.target import Target
from ..runtime import floats
from ..runtime.plans.plan import Data
from ..runtime.plans.program import Program, launches
from ..transforms.base import Pass
from . import manager, opaque, pipeline_text, plans, progress, reproducers
from .pipeline_text import Step
from .reproducers import InternalError

VERIFY = False  # after every pass; the tests turn it on, and so does a dump


@dataclass(frozen=True)
class Compiled:
    """`fused` and `hosts` are the functions before and after their kernels were generated."""

    program: Program
    fused: dict[str, Graph]
    hosts: dict[str, Graph]
    timings: dict[str, float]
    stages: dict[str, str]  # the text of each, under the name of its dump, if it was asked for


@floats.default_mode()
def compile_module(
    module: ir.Module,
    target: Target,
    settings: Sequence[Pass] = (),
    dump: Path | None = None,
    keeps_stages: bool = False,
) -> Compiled:
    """Compile in the module's own context. Every stage is written into the folder `dump`.

    `settings` take the places of the pipelines' passes of the same classes.
    Raises `Diagnostic` for a program that a pass refuses, and `InternalError` if we are at fault.
    """
    job = _Job(module, target, {type(s): s for s in settings}, dump, keeps_stages or bool(dump))
    fused = job.functions_after("torch-to-melt,melt-optimize,choose-schedules")
    hosts = job.functions_after("lower-kernels")
    with job.guarded("writing the launch plan"):
        unchecked = opaque.values(hosts)
        # Dynamo guards only the forward's arguments. Hooks may change what the backward is given.
        data: dict[str, Data] = {
            name: plans.plan_of(graph, name != "forward", unchecked)
            for name, graph in hosts.items()
        }
        if (forward := hosts.get("forward")) and forward.budget is not None:
            data["forward"]["budget"] = plans.budget_of(fused, data)
    code = job.code() if any(launches(data)) else b""
    program = Program(target.name, code, data)
    return Compiled(program, fused, hosts, job.timings, job.stages)


@dataclass
class _Job:
    """Remembers the module as it came and the steps since, which together reproduce a failure."""

    module: ir.Module
    target: Target
    settings: dict[type, Pass]
    dump: Path | None
    keeps_stages: bool

    def __post_init__(self) -> None:
        self.original = self.module.operation.clone(ip=False)
        self.steps: list[Step] = []
        self.timings: dict[str, float] = {}
        self.stages: dict[str, str] = {}
        self.record_module("import")

    def record(self, name: str, text: str) -> None:
        name = f"{len(self.stages):02}-{name}"
        self.stages[name] = text
        if self.dump:
            (self.dump / name).write_text(text, encoding="utf-8")

    def record_module(self, name: str) -> None:
        if self.keeps_stages:
            self.record(f"{name}.mlir", self.module.operation.get_asm(enable_debug_info=True))

    @contextlib.contextmanager
    def guarded(self, activity: str, emit_code: str = "") -> Iterator[None]:
        try:
            with progress.shown(activity):
                yield
        except (Diagnostic, OSError):  # about the program, or a tool that is not installed
            raise
        except Exception as error:
            problem = f"{activity} failed: {type(error).__name__}: {error}"
            problem = str(error) if isinstance(error, manager.PassError) else problem
            text = reproducers.write(self.original.operation, self.steps, emit_code)
            raise InternalError(problem, text, ".mlir", self.dump) from error

    def run(self, pipeline: str) -> None:
        verify = VERIFY or bool(self.dump)
        for step in pipeline_text.parse(pipeline):
            self.steps.append(self.settings.get(type(step), step))
            name = pipeline_text.name_of(step)
            with self.guarded(f"running {name.partition('+')[0]}"):
                manager.run(self.module, self.steps[-1:], verify=verify, timings=self.timings)
            self.record_module(name)

    def functions_after(self, pipeline: str) -> dict[str, Graph]:
        self.run(pipeline)
        with self.guarded("reading the functions"):
            graphs = map(serialize.read, serialize.functions(self.module.operation))
            return {graph.name: graph for graph in graphs}

    def code(self) -> bytes:
        target, name = self.target, self.target.name
        self.run(emission.lowering(target))
        with self.guarded("translating to LLVM IR", name):
            text = emission.llvm_ir(self.module, target)
        if self.keeps_stages:
            self.record("kernels.ll", text)
        with self.guarded("emitting PTX" if target.is_gpu else "emitting machine code", name):
            code = _machine_code(text, target)
        if self.keeps_stages and target.is_gpu:
            self.record("kernels.ptx", code.decode())
        elif self.dump:  # which takes as long again as the object did
            self.record("kernels.s", llvm.emit_assembly(text, target))
        return code


@functools.lru_cache(maxsize=32)
def _machine_code(text: str, target: Target) -> bytes:
    return ptx.emit_ptx(text, target).encode() if target.is_gpu else llvm.emit_object(text, target)
