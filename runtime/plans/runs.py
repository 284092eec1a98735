"""Finds the stretches of a plan that one native call can run.

Between their launches, such steps only name memory. So an operand is the address of a tensor from
before the run plus an offset, and a name that nothing after the run uses needs no tensor at all.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import calls
from .expressions import Expression, python

Data = dict[str, Any]
_MOST_ARGUMENTS = 254  # with the threads and the workspace, they fill the runner's stack


class Place(NamedTuple):
    base: int  # the `id` of a tensor
    known: int = 0  # bytes after its start ...
    varying: str = ""  # ... and Python for further terms


class Run:
    def __init__(self) -> None:
        self.steps: list[Data] = []
        self.launches: list[Data] = []
        self.places: dict[int, Place] = {}  # of the values that it names

    def place(self, number: int) -> Place:
        return self.places.get(number, Place(number))

    def take(self, step: Data) -> bool:
        """Add the step, if it can be part of the run."""
        match step["op"]:
            case "launch" if _fits(step):
                self.launches.append(step)
            case "alias":
                size = calls.named("dtype", step["out"]["dtype"]).itemsize
                self._name(step["out"], step["of"], step["offset"], size)
            case "empty" if "arena" in step:
                self._name(step["out"], step["arena"], step["offset"], 1)
            case "free" if all(number in self.places for number in step["values"]):
                pass
            case "global" | "size":
                pass
            case _:
                return False
        self.steps.append(step)
        return True

    def _name(self, out: Data, of: int, offset: Expression, size: int) -> None:
        base, known, varying = self.place(of)
        if type(offset) is int:
            self.places[out["id"]] = Place(base, known + offset * size, varying)
        else:
            self.places[out["id"]] = Place(base, known, f"{varying} + {python(offset)} * {size}")

    def steps_for(self, needed: set[int]) -> list[Data]:
        """Those that make tensors of these names."""
        found, needed = [], needed.copy()
        for step in reversed(self.steps):
            if step["op"] in ("alias", "empty") and step["out"]["id"] in needed:
                found.append(step)
                needed.add(step["of"] if step["op"] == "alias" else step["arena"])
        return found[::-1]


def _fits(step: Data) -> bool:
    return "effects" not in step and len(step["operands"]) + len(step["sizes"]) <= _MOST_ARGUMENTS


def grouped(steps: Iterable[Data]) -> Iterator[Data | Run]:
    """The steps, with a `Run` for each stretch that has several launches."""
    run = Run()
    for step in steps:
        if not run.take(step):
            yield from [run] if len(run.launches) > 1 else run.steps
            yield step
            run = Run()
    yield from [run] if len(run.launches) > 1 else run.steps


def needed_after(items: Sequence[Data | Run], outputs: Iterable[int]) -> dict[Run, set[int]]:
    """For each run, those of its names that a later step uses, other than to forget them."""
    needed, found = set(outputs), {}
    for item in reversed(items):
        if isinstance(item, Run):
            found[item] = needed & item.places.keys()
        for step in item.steps if isinstance(item, Run) else [item]:
            needed.update(step.get("operands", ()))
            needed.update(step[key] for key in ("of", "base") if key in step)
    return found
