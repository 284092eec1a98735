"""`remelt.runtime.load`: makes a bundle file into a module that can be called and trained."""

import functools
import logging
import platform
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from .. import floats, snapshots, torch_internals
from ..files import FilePath
from ..launchers import driver, native
from ..plans.plan import Data, refuse_tracing
from . import bundle, holders, storage, variants
from .bundle import BundleError
from .frozen import Frozen, Weight

log = logging.getLogger("remelt")


class _Recipe(NamedTuple):
    """All of a bundle but its state."""

    manifest: Data
    code: dict[str, bytes]  # the sections
    emulate: bool
    path: str  # for messages
    version: int  # of the format that the manifest is in
    cuda_graph: bool = False


@floats.default_mode()
def load(path: FilePath, *, emulate: bool = False, cuda_graph: bool = False) -> nn.Module:
    """A module that runs the bundle, with the exported parameters and buffers under their names.

    It is differentiable if it was exported for training. A GPU bundle goes to the current CUDA
    device, or with `emulate` runs its PTX on CPU tensors. With `cuda_graph`, calls on a GPU are
    replayed from CUDA graphs. A bundle holds machine code, so load only one that you would trust as
    a program.
    """
    refuse_tracing()
    contents = bundle.read(path)
    manifest, sections = contents.manifest, contents.sections
    with bundle.interpreting(path), torch.inference_mode(False):
        code = {name: bytes(data) for name, data in sections.items() if name != "weights"}
        recipe = _Recipe(manifest, code, emulate, str(path), bundle.FORMAT, cuda_graph)
        device = _place(recipe)[0]
        tensors = storage.tensors(manifest["weights"], memoryview(sections["weights"]))
        # Training writes to them all, and saves them by copy-on-write, which needs torch's memory.
        if device.type != "cpu" or "backward" in manifest["plans"]:
            for name, tensor in tensors.items():
                own = torch.device("cpu") if name in manifest["on_host"] else device
                tensors[name] = snapshots.copy(tensor, tensor.stride(), own)
        return _module(recipe, tensors, contents.release)


def _module(
    recipe: _Recipe, tensors: dict[str, torch.Tensor], release: Callable[[torch.Tensor], None]
) -> "_Loaded":
    """`tensors` are in the form in which the file has them."""
    manifest, (device, kind), frozen = recipe.manifest, _place(recipe), Frozen(release)
    state = [value for value in manifest["signature"]["inputs"] if "paths" in value]
    for value in state:
        if value.get("is_frozen"):
            kinds = value["role"] == "parameter", bool(value["requires_grad"])
            frozen.weights[value["name"]] = Weight(frozen, value, tensors[value["name"]], *kinds)
    constants = {name: x for name, x in tensors.items() if name.startswith(".")}
    build = functools.partial(variants.build, manifest, recipe.code, constants, frozen, device)
    try:
        forward = build(kind, recipe.cuda_graph)
    except driver.DriverError:
        if kind != "cubin":
            raise
        forward = build("ptx", recipe.cuda_graph)  # the driver is older than the assembler was
    module: _Loaded = type("Bundle", (_Loaded,), {"forward": forward})()
    module._adopt(state, tensors, frozen)
    module._recipe, module._constants = recipe, constants
    module._modes = tuple(manifest["signature"].get("modes", ["backward" in manifest["plans"]]))
    nn.Module.train(module, "backward" in manifest["plans"])
    module.register_load_state_dict_pre_hook(_unwrap)  # type: ignore[no-untyped-call]
    frozen.inputs(0)
    return module


class _Loaded(nn.Module):
    """Its children only hold state. Each call reads that afresh, so tensors may be replaced."""

    _recipe: _Recipe
    _constants: dict[str, torch.Tensor]
    _modes: tuple[bool, ...] = ()

    def _adopt(
        self, state: list[Data], tensors: Mapping[str, torch.Tensor], frozen: Frozen
    ) -> None:
        places = {}
        for value in state:
            tensor, table_of = tensors[value["paths"][0]], torch_internals.buffers_of
            if value["role"] == "parameter":
                tensor = nn.Parameter(tensor, requires_grad=bool(value["requires_grad"]))
                table_of = torch_internals.parameters_of
            for path in value["paths"]:
                *parents, name = path.split(".")
                owner: nn.Module = self
                for parent in parents:
                    owner = torch_internals.children_of(owner).setdefault(parent, holders.Holder())
                table_of(owner)[name] = tensor
                places[path] = table_of, owner
                if path in value["transient"]:
                    torch_internals.transient_buffers_of(owner).add(name)
        holders.seal(self)  # which replaces the tables
        self._tables = {path: table_of(owner) for path, (table_of, owner) in places.items()}
        self._frozen = frozen
        for weight in frozen.weights.values():
            weight.homes = [(self._tables[x], x.rpartition(".")[2]) for x in weight.value["paths"]]
            weight.put(weight)

    def train(self, mode: bool = True) -> Self:
        """Trainers call this on whatever they are given, so it only warns, and once."""
        if any(mode != exported for exported in self._modes):
            self._modes = ()
            log.warning(
                "remelt: train() and eval() do not change what a bundle computes: dropout and "
                "BatchNorm stay as they were exported. For the other mode, export the model in it"
            )
        return super().train(mode)

    def extra_repr(self) -> str:
        return str(self._recipe.manifest["target"])

    def __copy__(self) -> Self:
        """As for any module, it shares the tables."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """It holds the code and the present state, and so does not need the file."""
        self._frozen.follow()
        weights = self._frozen.weights
        stored = self._constants | {name: weight.stored for name, weight in weights.items()}
        frozen_paths = {path for weight in weights.values() for path in weight.value["paths"]}
        state = {
            path: table[path.rpartition(".")[2]]
            for path, table in self._tables.items()
            if path not in frozen_paths
        }
        rebuilt = {*torch_internals.TABLES, "_tables", "_frozen", "_recipe", "_constants"}
        others = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return _restore, (self._recipe, stored, state, self.training), others


def _unwrap(module: _Loaded, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict`: a tensor that wraps others, as a quantised one does, is those."""
    for name in [name for name in state if name.startswith(prefix)]:
        if name.removeprefix(prefix) not in module._tables:
            state.update(torch_internals.parts_of(state.pop(name), name))


@floats.default_mode()
def _restore(
    recipe: _Recipe, stored: dict[str, torch.Tensor], state: dict[str, Any], is_training: bool
) -> _Loaded:
    if recipe.version != bundle.FORMAT:
        raise BundleError(
            f"this copy of '{recipe.path}' was pickled in format {recipe.version}, and this Remelt "
            f"has format {bundle.FORMAT}: load the bundle's own file"
        )
    with torch.inference_mode(False):
        stand_ins = {path: torch.empty(0, device="cpu") for path in state}
        module = _module(recipe, stand_ins | stored, lambda tensor: None)
    for path, tensor in state.items():
        module._tables[path][path.rpartition(".")[2]] = tensor
    nn.Module.train(module, is_training)
    return module


def _place(recipe: _Recipe) -> tuple[torch.device, str]:
    """Where the bundle runs, and which kind of its code."""
    manifest, code, emulate, path, *_ = recipe
    target = manifest["target"]
    kind, arch = target.split(":")
    if kind == "cpu":
        if emulate:
            raise BundleError(f"'{path}' is for {target}, but emulate=True runs GPU bundles")
        if problem := native.mismatch(target, manifest["machine"], manifest["features"]):
            portable = "generic" if platform.machine() == "aarch64" else "x86-64"
            raise BundleError(
                f"'{path}' {problem}: export it on this machine, or for a portable target such as "
                f"'cpu:{portable}'"
            )
        return torch.device("cpu"), "object"
    if kind != "cuda":
        raise ValueError(f"unknown target {target!r}")
    if emulate:
        return torch.device("cpu"), "ptx"
    if not torch.cuda.is_available():
        raise driver.DriverError(
            f"'{path}' is for {target}, but PyTorch finds no GPU: it needs a CUDA build of torch "
            "and an NVIDIA driver, or else load(..., emulate=True), which runs on CPU tensors"
        )
    device = torch.device("cuda", torch.cuda.current_device())
    major, minor = torch.cuda.get_device_capability(device)
    return device, gpu_code(arch, 10 * major + minor, "cubin" in code, path)


def gpu_code(arch: str, capability: int, has_cubin: bool, path: FilePath) -> str:
    """A cubin runs within its major version. The driver compiles PTX for any later card."""
    needed = int(arch.removeprefix("sm_"))
    if capability < needed:
        raise BundleError(
            f"'{path}' is for {arch} or later, but this GPU is sm_{capability}: export it with "
            f"target='cuda:sm_{capability}'"
        )
    return "cubin" if has_cubin and capability // 10 == needed // 10 else "ptx"
