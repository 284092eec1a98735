"""The input of `remelt-opt`: reading it, splitting it, and refusing what MLIR cannot survive."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from ...dialects.diagnostics import Diagnostic
from ...runtime import files

MAX_BYTES = 256 << 20
MAX_NESTING = 1000  # brackets of any kind, counted through aliases; MLIR recurses on them
MAX_EXPANSION = 1_000_000  # uses of aliases in one alias, once it is written out

SPLIT_MARKER = "// -----"
_BYTECODE = b"ML\xefR"
_TOKEN = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|[<>]='
    r"|(?P<open>[(\[{<])|(?P<close>[)\]}>])|(?P<newline>\n\s*+)"
    r"|(?P<alias>[#!][\w$.-]++)(?P<defines>\s*=)?"
)


@dataclass(frozen=True)
class Source:
    """Text, or bytecode. A part of a split file is padded so that it keeps its line numbers."""

    name: str
    content: str | bytes
    is_file: bool = False  # the file `name` holds exactly `content`

    @property
    def lines(self) -> list[str]:
        return self.content.split("\n") if isinstance(self.content, str) else []

    def split(self) -> list["Source"]:
        if isinstance(self.content, bytes):
            return [self]
        parts, line = [], 0
        for text in re.split(rf"(?m)^[ \t]*{SPLIT_MARKER}[ \t\r]*$", self.content):
            parts.append(Source(self.name, "\n" * line + text))
            line += text.count("\n")
        return parts

    def parse(self) -> ir.Module:
        """Parse and verify in the current context. Raises Diagnostic or MLIRError."""
        if isinstance(self.content, str):
            _check_nesting(self.content, self.name)
        # Only a parse from disk puts the file's name, and not "-", into locations.
        return ir.Module.parseFile(self.name) if self.is_file else ir.Module.parse(self.content)


def read(path: str) -> Source:
    """Read a file, or standard input for "-". Raises OSError or ValueError."""
    with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    name = "<stdin>" if path == "-" else files.printable(path)
    if len(data) > MAX_BYTES:
        raise ValueError(f"'{name}' is larger than the limit of {MAX_BYTES >> 20} MiB")
    if data.startswith(_BYTECODE):
        return Source(name, data)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"'{name}' is neither UTF-8 text nor bytecode (line {line})") from None
    if "\0" in text:  # UTF-16 without its mark, as a rule
        raise ValueError(f"'{name}' is neither UTF-8 text nor bytecode: it has a zero byte")
    return Source(name, text, name == path and Path(path).is_file() and text.encode() == data)


def _check_nesting(text: str, name: str) -> None:
    depths: dict[str, int] = {}  # for each alias, how deep it nests
    uses: dict[str, int] = {}  # and how many aliases it expands to
    depth, defining, body_start = 0, "", 0
    for token in _TOKEN.finditer(text):
        reached = 0
        if token.lastgroup == "open":
            reached = depth = depth + 1
        elif token.lastgroup == "close":
            depth = max(depth - 1, 0)
        elif token.lastgroup == "newline":
            if defining and not depth and text[body_start : token.start()].strip():
                defining = ""
        elif token.lastgroup == "defines" and not depth:
            defining, body_start = token["alias"], token.end()
            depths[defining], uses[defining] = 0, 1
        elif token["alias"] in depths:
            reached = depth + depths[token["alias"]]
            if defining:
                uses[defining] += uses[token["alias"]]
        if defining:
            depths[defining] = max(depths[defining], reached)
        if reached > MAX_NESTING:
            problem = f"input nests deeper than the limit of {MAX_NESTING} levels"
        elif defining and uses[defining] > MAX_EXPANSION:
            problem = f"'{defining}' expands to more than the limit of {MAX_EXPANSION} aliases"
        else:
            continue
        line = text.count("\n", 0, token.start()) + 1
        column = token.start() - text.rfind("\n", 0, token.start())
        raise Diagnostic(problem, ir.Location.file(name, line, column))
