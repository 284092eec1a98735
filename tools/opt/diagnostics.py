"""Diagnostics as plain data: printing them, and checking them against `expected-error` comments."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from .inputs import Source

_MAX_SHOWN = 400  # characters of a source line
_CONTROL = re.compile(r"[\0-\x08\x0a-\x1f\x7f-\x9f]")
_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}$"
)


@dataclass(frozen=True)
class Message:
    severity: str
    text: str
    file: str
    line: int = 0  # 0 if unknown
    column: int = 0

    def render(self, source: Source) -> str:
        """As MLIR prints it: the place and the text, then the source line and a caret."""
        place = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        heading = f"{place}: {self.severity}: {self.text}"
        lines = source.lines if self.file == source.name else []
        if not 0 < self.line <= len(lines) or len(lines[self.line - 1]) > _MAX_SHOWN:
            return heading
        shown = lines[self.line - 1].rstrip()
        before = shown.encode()[: max(self.column - 1, 0)].decode(errors="ignore")
        indent = re.sub(r"[^\t]", " ", before)
        if self.text == "unexpected character":  # which is often one that cannot be seen
            culprit = lines[self.line - 1][len(before) :][:1] or " "
            heading += f" U+{ord(culprit):04X} {unicodedata.name(culprit, '')}".rstrip()
        return f"{heading}\n{_CONTROL.sub('?', shown)}\n{indent}^"


def located(severity: str, text: str, location: ir.Location | None, source: Source) -> Message:
    """A message at the first file position inside `location`."""
    pending = [location]
    while pending:
        match pending.pop():
            case ir.FileLineColLoc() as found:
                file = source.name if found.filename == "-" else found.filename
                return Message(severity, text, file, found.start_line, found.start_col)
            case ir.NameLoc() as named:
                pending.append(named.child_loc)
            case ir.CallSiteLoc() as call:
                pending += [call.caller, call.callee]
            case ir.FusedLoc() as fused:
                pending += reversed(fused.locations)
    return Message(severity, text, source.name)


def from_mlir(diagnostic: ir.Diagnostic, source: Source) -> Iterator[Message]:
    """The diagnostic, and then its notes."""
    for item in (diagnostic, *diagnostic.notes):
        severity = item.severity.name.lower()
        try:
            yield located(severity, item.message, item.location, source)
        except (UnicodeError, RuntimeError):  # the bindings cannot return such a string
            yield Message(severity, "a message about text that is not UTF-8", source.name)


def mismatches(messages: Sequence[Message], source: Source) -> list[Message]:
    """An error for each message that `source` does not expect, and each that it expects in vain."""
    expected = list(_expectations(source))
    errors = []
    for message in messages:
        if message.text.startswith("see current operation"):
            continue
        line = message.line if message.file == source.name else 0
        for entry in expected:
            severity, at, pattern, _ = entry
            if (severity, at) == (message.severity, line) and pattern.search(message.text):
                expected.remove(entry)
                break
        else:
            text = f"unexpected {message.severity}: {message.text}"
            errors.append(Message("error", text, message.file, message.line, message.column))
    return errors + [complaint for *_, complaint in expected]


def _expectations(source: Source) -> Iterator[tuple[str, int, re.Pattern[str], Message]]:
    """(severity, line, pattern, what to say if it never comes) for each `expected-` comment."""
    lines = (
        (n, text) for n, text in enumerate(map(str.rstrip, source.lines), 1) if text[-2:] == "}}"
    )
    found = {n: match for n, text in lines if (match := _EXPECTATION.search(text))}
    for number, match in found.items():
        where, line = match["where"] or "+0", number
        if where in ("above", "below"):
            while line in found:
                line += 1 if where == "below" else -1
        else:
            line = 0 if where == "unknown" else line + int(where)
        # With `-re`, the odd pieces are the regular expressions between inner {{ and }}.
        pieces = re.split(r"\{\{(.*?)\}\}", match["text"]) if match["regex"] else [match["text"]]
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(pieces))
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise ValueError(f"line {number} has an invalid regular expression: {error}") from None
        text = f'expected {match["severity"]} "{match["text"]}" was not produced'
        complaint = Message("error", text, source.name, number, match.start() + 1)
        yield match["severity"], line, compiled, complaint
