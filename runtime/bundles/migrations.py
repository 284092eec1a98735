"""Brings the manifest of a bundle in an older format to the present one."""

from ..plans.plan import Data


def from_format_1(manifest: Data) -> None:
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
