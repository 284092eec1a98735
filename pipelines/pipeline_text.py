"""MLIR's textual pipelines, with our passes and named pipelines among upstream's.

    builtin.module(torch-to-melt, func.func(cse), partition{memory-budget=0.5})

Every function here raises ValueError for text that it cannot accept.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from ..dialects.schema import suggestion
from ..transforms.base import Pass
from . import pass_options, registry

MAX_NESTING = 32

Step = Pass | str  # a pass of ours, or pipeline text for upstream's pass manager

# The bindings cannot list upstream's passes; these are the ones that a typo is compared with.
COMMON_UPSTREAM = ("canonicalize", "cse", "inline", "sccp", "strip-debuginfo", "symbol-dce")

_NAME = re.compile(r"\s*([\w.-]+)\s*", re.ASCII)
_BRACE = re.compile(rf"{pass_options.QUOTED}|[{{}}]")
_PUNCTUATION = re.compile(r"\s*([(),]|\Z)")


@dataclass(frozen=True)
class _Element:
    name: str
    options: str = ""
    nested: "tuple[_Element, ...] | None" = None

    def __str__(self) -> str:
        if self.nested is not None:
            return f"{self.name}({','.join(map(str, self.nested))})"
        return f"{self.name}{{{self.options}}}" if self.options else self.name


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def error(self, wanted: str) -> ValueError:
        rest = self.text[self.position :].strip()
        found = repr(rest[:40]) if rest else "the end"
        return ValueError(f"expected {wanted} in the pipeline, found {found}")

    def accept(self, token: str) -> bool:
        """Step over `token` if it comes next. The empty token is the end of the text."""
        match = _PUNCTUATION.match(self.text, self.position)
        if match is None or match[1] != token:
            return False
        self.position = match.end()
        return True

    def elements(self, depth: int = 0) -> tuple[_Element, ...]:
        if depth > MAX_NESTING:
            raise ValueError(f"the pipeline nests more than {MAX_NESTING} levels deep")
        closer = ")" if depth else ""
        found: list[_Element] = []
        while not self.accept(closer):
            if found and not self.accept(","):
                raise self.error("',' or ')'" if depth else "','")
            found.append(self.element(depth))
        return tuple(found)

    def element(self, depth: int) -> _Element:
        match = _NAME.match(self.text, self.position)
        if not match:
            raise self.error("a pass name")
        self.position = match.end()
        if self.accept("("):
            return _Element(match[1], nested=self.elements(depth + 1))
        if not self.text.startswith("{", self.position):
            return _Element(match[1])
        open_braces = 0
        for brace in _BRACE.finditer(self.text, self.position):
            open_braces += {"{": 1, "}": -1}.get(brace[0], 0)  # or it is a quoted string
            if not open_braces:
                self.position = brace.end()
                return _Element(match[1], self.text[match.end() + 1 : brace.start()].strip())
        raise ValueError(f"the options of '{match[1]}' lack their closing '}}'")


def parse(text: str) -> list[Step]:
    """The steps that `text` names. The `builtin.module(...)` around them is optional."""
    elements = _Parser(text).elements()
    match elements:
        case [_Element("builtin.module", nested=tuple(inner))]:
            elements = inner
    return [step for element in elements for step in _resolve(element)]


def named(name: str, options: str = "") -> list[Step]:
    """The steps of one pass or pipeline. A pipeline hands options on to its passes."""
    return _resolve(_Element(name, options))


def is_known(name: str) -> bool:
    if _is_ours(name):
        return True
    return bool(_NAME.fullmatch(name)) and "does not refer to" not in _upstream_error(name)


def known_names() -> list[str]:
    return [*registry.PASSES, *registry.PIPELINES, *COMMON_UPSTREAM]


def text_of(steps: Iterable[Step]) -> str:
    """Text that `parse` turns back into `steps`."""
    each = (s if isinstance(s, str) else _Element(s.name, pass_options.text_of(s)) for s in steps)
    return f"builtin.module({','.join(map(str, each))})"


def name_of(step: Step) -> str:
    """A short name that is safe in a file name: `func.func(cse,sccp)` gives `cse+sccp`."""
    if isinstance(step, Pass):
        return step.name
    return "+".join(leaf.name for leaf in _leaves(_Parser(step).elements())) or "empty"


def _is_ours(name: str) -> bool:
    return name in registry.PASSES or name in registry.PIPELINES


def _leaves(elements: Iterable[_Element]) -> list[_Element]:
    return [leaf for e in elements for leaf in ([e] if e.nested is None else _leaves(e.nested))]


def _resolve(element: _Element) -> list[Step]:
    if not _is_ours(element.name):
        return [_upstream(element)]
    if element.nested is not None:
        raise ValueError(f"'{element.name}' takes options in braces, not passes in parentheses")
    settings = pass_options.split(element.options)
    if element.name in registry.PASSES:
        return [pass_options.create(registry.pass_class(element.name), settings)]
    steps = parse(",".join(registry.PIPELINES[element.name]))
    known = {name for s in steps if isinstance(s, Pass) for name in pass_options.options(type(s))}
    pass_options.check_known(element.name, settings, known)
    return [_configured(step, settings) if isinstance(step, Pass) else step for step in steps]


def _configured(pass_: Pass, settings: pass_options.Settings) -> Pass:
    known = pass_options.options(type(pass_))
    own = {name: text for name, text in settings.items() if name in known}
    preset = pass_options.split(pass_options.text_of(pass_))
    return pass_options.create(type(pass_), {**preset, **own})


def _upstream(element: _Element) -> str:
    for leaf in _leaves([element]):
        if _is_ours(leaf.name):
            raise ValueError(f"'{leaf.name}' runs on the module: move it out of '{element.name}'")
        if not is_known(leaf.name):
            hint = suggestion(leaf.name, known_names())
            raise ValueError(f"'{leaf.name}' is not a pass or a pipeline{hint}")
    text = str(element)
    error = _upstream_error(text)
    if element.nested is None and (anchor := re.search(r"restricted to '([\w.]+)'", error)):
        text = f"{anchor[1]}({text})"  # as mlir-opt nests the pass of a flag
        error = _upstream_error(text)
    if error:
        raise ValueError(f"cannot add '{element}': {error.removeprefix('<Pass-Options-Parser>: ')}")
    return text


def _upstream_error(text: str) -> str:
    """The first line of what upstream has against `text`; empty if it has nothing."""
    context = ir.Context(load_on_create_dialects=[])
    try:
        PassManager("builtin.module", context).add(text)
    except (ValueError, TypeError) as error:
        return str(error).partition("\n")[0] or "invalid pipeline"
    return ""
