"""Reasons about the conditions on sizes that a bundle's signature lists."""

from collections.abc import Mapping

from ...dialects import sizes
from ...runtime.bundles.signature import condition_text, symbol_place
from ...runtime.plans.plan import Data
from ..report import log


def excludes_one(signature: Data, symbol: Data) -> bool:
    """Whether the program may refuse a call because this size is 1."""
    name = symbol["name"]
    own = (x for x in signature["conditions"] if name in _symbols(x))
    return symbol["min"] > 1 or not all(_holds(x, {name: 1}) for x in own)


def warn(signature: Data) -> None:
    """Of those that do more than keep out the sizes for which there are variants."""
    places = {(variant["input"], variant["axis"]) for variant in signature["variants"]}
    covered = {x["name"] for x in signature["symbols"] if (x["input"], x["axis"]) in places}
    from_two = {name: sizes.symbol(name) + 1 for name in covered}
    left = [x for x in signature["conditions"] if not (covered and _holds(x, from_two))]
    if text := " and ".join(f"({condition_text(condition)})" for condition in left):
        origins = (
            f"{x['name']} is from {symbol_place(x, signature['inputs'][x['input']]['name'])}"
            for x in signature["symbols"]
        )
        log.warning("remelt: the bundle needs %s; %s", text, ", ".join(origins))


def _holds(condition: Data, values: Mapping[str, sizes.Size]) -> bool:
    """True if that can be proved, with the values put in and every size at least 1."""
    op, operands = condition["op"], condition["operands"]
    if op in ("and", "or"):
        return (all if op == "and" else any)(_holds(each, values) for each in operands)
    left, right = (sizes.substitute(sizes.parse(str(x)), values) for x in operands)
    gap = left - right
    if op == "==":
        return gap == 0
    margins = {
        ">=": [gap],
        ">": [gap - 1],
        "<=": [-gap],
        "<": [-gap - 1],
        "!=": [gap - 1, -gap - 1],
    }
    return any(map(sizes.is_nonnegative, margins[op]))


def _symbols(condition: Data) -> frozenset[str]:
    if condition["op"] in ("and", "or"):
        return frozenset[str]().union(*map(_symbols, condition["operands"]))
    return sizes.symbols(*(sizes.parse(str(x)) for x in condition["operands"]))
