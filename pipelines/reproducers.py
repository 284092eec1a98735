"""A reproducer is IR with the steps that failed on it, in the resource that `mlir-opt` uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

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
