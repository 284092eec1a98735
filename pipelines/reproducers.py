"""A reproducer is IR with the steps that failed on it, in the resource that `mlir-opt` uses."""

import re
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torch_mlir import ir

from . import pipeline_text
from .pipeline_text import Step

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_RESOURCE = re.compile(
    r"\{-#\s*external_resources\s*:\s*\{\s*mlir_reproducer\s*:\s*\{"
    rf'(?P<entries>(?:{_STRING}|[^"{{}}])*+)\}}\s*\}}\s*#-\}}'
)
_ENTRY = re.compile(rf"\b(\w++)\s*:\s*({_STRING})")


@dataclass(frozen=True)
class Reproducer:
    module: str
    steps: list[Step]
    emit_code: str  # the target, if machine code is to be emitted after the steps


def write(module: ir.Operation, steps: Iterable[Step], emit_code: str = "") -> str:
    entries = {"pipeline": pipeline_text.text_of(steps), "emit_code": emit_code}
    spelled = ((key, ir.StringAttr.get(text, module.context)) for key, text in entries.items())
    lines = ",\n".join(f"      {key}: {string}" for key, string in spelled if string.value)
    resource = f"  external_resources: {{\n    mlir_reproducer: {{\n{lines}\n    }}\n  }}"
    return f"{module.get_asm(enable_debug_info=True)}\n{{-#\n{resource}\n#-}}\n"


def read(name: str, content: str | bytes) -> Reproducer:
    """Raises ValueError if the file of that name and content is anything else."""
    text = content if isinstance(content, str) else ""
    found = _RESOURCE.match(text, text.rfind("\n{-#") + 1)
    if found is None:
        raise ValueError(f"'{name}' has no resource 'mlir_reproducer'")
    context = ir.Context(load_on_create_dialects=[])
    try:
        pairs = _ENTRY.findall(found["entries"])
        entries = {key: ir.Attribute.parse(string, context).value for key, string in pairs}
    except (ir.MLIRError, RuntimeError):  # the bindings cannot return what is not UTF-8
        raise ValueError("the reproducer has an invalid string") from None
    if "pipeline" not in entries:
        raise ValueError("the reproducer has no 'pipeline'")
    module = text[: found.start()] + "\n" * found[0].count("\n") + text[found.end() :]
    steps = pipeline_text.parse(entries["pipeline"])
    return Reproducer(module, steps, entries.get("emit_code", ""))


class InternalError(RuntimeError):
    """A crash of the compiler, which leaves a file that reproduces it.

    `__cause__` is what went wrong. `path` is None if the file could not be written.
    """

    def __init__(self, problem: str, evidence: str, suffix: str, folder: Path | None) -> None:
        self.path: Path | None = None
        try:
            self.path = _save(evidence, suffix, folder)
            where = shlex.quote(str(self.path))
            advice = f"The graph is in {where}"
            if suffix == ".mlir":
                advice = f"To replay it: remelt-opt --run-reproducer {where}"
        except OSError as error:
            advice = f"A reproducer could not be written: {error}"
        super().__init__(f"{problem}\nThis is a fault in the compiler. {advice}")


def _save(text: str, suffix: str, folder: Path | None) -> Path:
    descriptor, name = tempfile.mkstemp(suffix, "remelt-reproducer-", folder)
    try:
        with open(descriptor, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
