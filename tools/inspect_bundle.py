"""`remelt inspect`: what a bundle holds, as text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..runtime.bundles import bundle, signature, structure, variants
from ..runtime.files import FilePath
from ..runtime.plans.plan import Data


def describe(path: FilePath) -> str:
    """Raises `BundleError` unless the file is whole."""
    contents = bundle.read(path)
    with bundle.interpreting(path):
        return "\n".join(_lines(contents.manifest))


def _lines(manifest: Data) -> Iterator[str]:
    interface, producer = manifest["signature"], manifest["producer"]
    inputs = interface["inputs"]
    yield f"Made by: Remelt {producer['remelt']} on torch {producer['torch']}"
    yield f"Target: {manifest['target']}"
    if manifest["features"]:
        yield f"  needs {' '.join(manifest['features'])}"
    yield f"Mode: {'training' if 'backward' in interface else 'inference'}"
    yield "Arguments:"
    written = manifest["plans"]["forward"]["overwritten"]
    for argument in interface["arguments"]:
        for name, tree in _leaves(argument["tree"], argument["name"]):
            if tree["kind"] == "constant":
                yield f"  {name} = {structure.decode_constant(tree['value'])!r}"
            else:
                yield f"  {name}: {_type(inputs[tree['index']], tree['index'] in written)}"
    for symbol in interface["symbols"]:
        place = signature.symbol_place(symbol, inputs[symbol["input"]]["name"])
        yield f"  {symbol['name']} is from {place}, which may be {signature.symbol_range(symbol)}"
    yield from (f"  only if {signature.condition_text(c)}" for c in interface["conditions"])
    yield f"Results: {', '.join(name for name, _ in _leaves(interface['result'], 'result'))}"
    yield "State:"
    for i, value in enumerate(inputs):
        if "paths" in value:
            yield f"  {value['role']} {' = '.join(value['paths'])}: {_type(value, i in written)}"
    ones: dict[int, list[str]] = {0: []}  # the sizes that each variant has fixed
    for number, program in enumerate(variants.programs(manifest)):
        for variant in program["signature"]["variants"]:
            name = program["signature"]["inputs"][variant["input"]]["name"]
            ones[variant["number"]] = [*ones[number], f"{name}.shape[{variant['axis']}] is 1"]
        yield from _plans(program["plans"], f" if {' and '.join(ones[number])}" if number else "")
    yield f"Fallbacks to ATen: {', '.join(manifest['fallbacks']) or 'none'}"
    yield "Sections, all with the right checksums:"
    yield from (f"  {entry['name']}: {entry['bytes']:,} bytes" for entry in manifest["sections"])


def _plans(plans: Data, case: str) -> Iterator[str]:
    for name in sorted(plans, reverse=True):
        steps = plans[name]["steps"]
        kernels = [step["kernel"] for step in steps if step["op"] == "launch"]
        calls = Counter(step["target"] for step in steps if step["op"] == "call")
        yield f"{name.capitalize()}{case}: {len(kernels)} launches of {len(set(kernels))} kernels"
        yield from (f"  {count} x {target}" for target, count in calls.items())


def _leaves(tree: Data, name: str) -> Iterator[tuple[str, Data]]:
    if "items" not in tree:
        yield name, tree
        return
    for key, item in zip(structure.keys(tree), tree["items"], strict=True):
        yield from _leaves(item, structure.child_name(tree, name, key))


def _type(value: Data, is_written: bool) -> str:
    def listed(sizes: Any) -> str:
        return f"[{', '.join(map(str, sizes))}]"

    if "dtype" not in value:
        return f"the int {value['size']}"
    notes = ", differentiable" if value["requires_grad"] else ""
    if is_written:
        notes += ", overwritten"
    if value.get("is_frozen"):
        notes += ", packed" if "packing" in value else ", prepared"
    return f"{value['dtype']}{listed(value['shape'])}, strides {listed(value['strides'])}{notes}"
