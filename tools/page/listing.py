"""The user's source, each line with what the compiler made of it."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...frontend import sources

CONTEXT = 1  # lines on either side


class Mark(NamedTuple):
    kind: str  # a class of the style sheet
    text: str
    target: str  # the id of what it links to


@dataclass
class Line:
    number: int
    text: str
    anchor: str
    follows_gap: bool
    marks: list[Mark] = field(default_factory=list)


class Listing:
    def __init__(self, marked: Iterable[tuple[str, Mark]]) -> None:
        """Each mark comes with its `file:line`, which may be empty."""
        places: dict[str, dict[int, list[Mark]]] = {}
        for source, mark in dict.fromkeys(marked):
            if source:
                path, _, number = source.rpartition(":")
                places.setdefault(path, {}).setdefault(int(number), []).append(mark)
        self.files: dict[str, list[Line]] = {}
        self.anchors: dict[str, str] = {}
        for index, (path, marks) in enumerate(places.items()):
            near = {n + step for n in marks for step in range(-CONTEXT, CONTEXT + 1)}
            texts = {n: linecache.getline(sources.path_of(path), n).rstrip() for n in near}
            shown = {n for n in near if n in marks or texts[n] or {n - 1, n + 1} <= marks.keys()}
            self.files[path] = [
                Line(n, texts[n], f"line-{index}-{n}", n - 1 not in shown, marks.get(n, []))
                for n in sorted(shown)
            ]
            self.anchors.update((f"{path}:{x.number}", x.anchor) for x in self.files[path])
