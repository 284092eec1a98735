"""`remelt.export`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import __version__
from ...codegen import targets
from ...codegen.emission import ptx
from ...dialects.target import Target
from ...runtime import files, floats
from ...runtime.bundles import bundle, packing, storage
from ...runtime.bundles.variants import section_name
from ...runtime.plans.program import Program
from ..options import Options
from . import variants
from .subject import subject_of


@floats.default_mode()
def export(
    fn: Any,
    args: Sequence[Any] | Mapping[str, Any] | None,
    path: files.FilePath,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str = "cpu",
    training: bool = False,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compile a module, function or `ExportedProgram` into a file for `remelt.runtime.load`.

    The examples `args` and `kwargs` give dtypes, shapes and strides, and `dynamic_shapes` frees
    sizes as it does for `torch.export`. A mapping in the place of `args` counts as `kwargs`. With
    `training` the bundle has a backward too, for the parameters and the examples that require a
    gradient. Nothing is run, so `target` need not be this machine.
    """
    given = dict(options or {})
    orders = _orders(given.pop("stride_order", {}))
    if given.setdefault("target", target) != target and target != "cpu":
        raise ValueError(f"the target is given as both {target!r} and {given['target']!r}")
    parsed = Options.parse(given, also=["stride_order"])
    if parsed.check:
        raise ValueError("the option 'check' needs the compiler at run time, so no bundle has it")
    machine = targets.resolve(given["target"])
    files.destination(path)
    subject = subject_of(fn, args, kwargs, dynamic_shapes)
    general, *others = found = variants.compile_all(subject, training, orders, parsed, machine)
    tensors = {name: tensor for each in found for name, tensor in each.tensors.items()}
    on_host = [name for name, tensor in tensors.items() if tensor.device != general.device]
    for value in general.data["signature"]["inputs"]:
        if "packing" in value:
            tensors[value["name"]] = packing.pack(tensors[value["name"]], value["packing"])
    table, weights = storage.store(tensors)
    manifest = general.data | {
        "producer": {"remelt": __version__, "torch": str(torch.__version__)},
        "target": general.program.target,
        "machine": None if machine.is_gpu else targets.architecture(machine),
        "features": targets.features(machine),
        "variants": [each.data for each in others],
        "fallbacks": sorted({op for each in found for op in each.fallbacks}),
        "weights": table,
        "on_host": on_host,
    }
    sections: dict[str, bundle.Section] = {
        section_name(kind, number): code
        for number, each in enumerate(found)
        for kind, code in _code(each.program, machine).items()
    }
    bundle.write(path, bundle.Bundle(manifest, sections | {"weights": weights}))


def _orders(given: Any) -> dict[int, tuple[int, ...]]:
    def is_entry(index: Any, order: Any) -> bool:
        is_list = isinstance(order, list | tuple) and all(type(rank) is int for rank in order)
        return is_list and type(index) is int and index >= 0

    if not isinstance(given, Mapping) or not all(is_entry(*entry) for entry in given.items()):
        raise ValueError(f"stride_order is {given!r}, not of the form {{0: [3, 0, 2, 1]}}")
    return {index: tuple(order) for index, order in given.items()}


def _code(program: Program, target: Target) -> dict[str, bytes]:
    if not target.is_gpu:
        return {"object": program.code}
    if ptx.find_ptxas() is None:
        return {"ptx": program.code}
    cubin = ptx.assemble(program.code.decode(), target.arch)[0] if program.code else b""
    return {"ptx": program.code, "cubin": cubin}
