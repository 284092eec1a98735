"""Finds the user's line behind a node of a traced graph."""

import functools
import os
import re
from collections.abc import Sequence

import torch
from torch import fx

from ..runtime import files

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_paths: dict[str, str] = {}  # by their printable names


def line_of(node: fx.Node) -> tuple[str, int] | None:
    return _line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _line(trace: str) -> tuple[str, int] | None:
    return innermost([(path, int(line)) for path, line in _FRAME.findall(trace)])


def innermost(frames: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """The last file and line outside torch itself, or else the last of all, made printable."""
    if not frames:
        return None
    outside = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)]
    path, line = (outside or frames)[-1]
    name = files.printable(path)
    _paths[name] = path
    return name, line


def path_of(name: str) -> str:
    """The file to open for a name that `innermost` gave."""
    return _paths.get(name, name)
