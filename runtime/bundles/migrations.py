"""Brings a bundle in an older format to the present one."""

from typing import Any

import torch

from .. import snapshots
from ..plans.plan import Data
from . import storage


def upgrade(version: int, manifest: Data, sections: dict[str, Any]) -> None:
    if version == 1:
        _from_format_1(manifest)
    if version <= 3:
        _from_format_3(manifest, sections)


def _from_format_3(manifest: Data, sections: dict[str, Any]) -> None:
    """Its weights are a safetensors file, with their strides in the manifest.

    It does not say whether the program depends on its arguments' strides, so we assume so.
    """
    import safetensors.torch

    try:
        dense = safetensors.torch.load(bytes(sections["weights"]))
    except safetensors.SafetensorError as error:
        raise ValueError(f"its weights are malformed ({error})") from error
    tensors = {}
    for key, layout in manifest["weights"].items():
        try:
            tensor = (
                torch.view_as_complex(dense.pop(key)) if layout["is_complex"] else dense.pop(key)
            )
            tensors[key] = snapshots.copy(tensor, layout["strides"])
        except RuntimeError as error:
            raise ValueError(f"weight {key!r} cannot have the layout {layout}") from error
    manifest["weights"], sections["weights"] = storage.store(tensors)
    manifest["variants"] = []
    manifest["signature"] |= {"variants": [], "sources": [], "derived": [], "reads_strides": True}


def _from_format_1(manifest: Data) -> None:
    """Format 1 does not say which saved tensors the caller may change, so protect all it has."""
    if "backward" not in manifest["signature"]:
        return
    layout, plan = manifest["signature"]["backward"], manifest["plans"]["forward"]
    values = {value["id"]: value for value in plan["inputs"]}
    memory = {number: number for number in values}
    for step in plan["steps"]:
        for value in [step["out"]] if "out" in step else step.get("outs", ()):
            values[value["id"]] = value
            memory[value["id"]] = memory[step["of"]] if "of" in step else value["id"]
    outputs, count = plan["outputs"], layout["results"]
    callers = {memory[i] for i in (*outputs[:count], *(value["id"] for value in plan["inputs"]))}
    for position in range(count, count + layout["tensors"]):
        if memory[outputs[position]] in callers:
            snapshot = values[outputs[position]] | {"id": max(values) + 1}
            values[snapshot["id"]] = snapshot
            plan["steps"].append(_call("remelt.snapshot", outputs[position], snapshot))
            outputs[position] = snapshot["id"]


def _call(target: str, operand: int, result: Data) -> Data:
    call = {"op": "call", "target": target, "is_library": False, "writes": []}
    given = {"operands": [operand], "args": [{"operand": 0}], "kwargs": {}}
    return call | given | {"outs": [result], "results": [0]}
