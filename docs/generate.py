"""Writes the pages that come from the definitions: `make docs`. A test fails if one is stale."""

import dataclasses
import inspect
import itertools
import json
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from remelt.codegen.cpu import schedule as cpu
from remelt.codegen.cpu.convolutions.schedule import Loading
from remelt.codegen.cpu.kernel_schedule import CpuSchedule
from remelt.codegen.cpu.products.schedule import Packing
from remelt.codegen.gpu import schedule as gpu
from remelt.codegen.gpu.attention.schedule import Pass
from remelt.codegen.gpu.kernel_schedule import GpuSchedule
from remelt.codegen.schedules import KernelSchedule, NestSchedule
from remelt.dialects import (
    encoding,
    function_attributes,
    graph,
    ops,
    schema,
    sizes,
    table,
    torch_ir,
)
from remelt.pipelines import pass_options, registry

ROLES = typing.get_args(graph.Role)

# Code, which stays as it is; and the star of a product or the start of a tag, which is escaped.
_MARKUP = re.compile(r"(`[^`]*`)|\b\*\b|<\b")


def prose(owner: Any, first: int = 0, stop: int | None = None) -> Iterator[str]:
    """Paragraphs of a docstring as Markdown. What is indented is IR or a table, and stays so."""
    for paragraph in inspect.cleandoc(owner.__doc__).split("\n\n")[first:stop]:
        runs = itertools.groupby(paragraph.splitlines(), lambda line: line.startswith(" "))
        for is_indented, lines in runs:
            text = textwrap.dedent("\n".join(lines))
            if is_indented or re.search(r"\S {3}", text):
                yield f"```text\n{text}\n```"
            else:
                yield _MARKUP.sub(lambda found: found[1] or f"\\{found[0]}", text)


def grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def link(name: str) -> str:
    return f"[`{name}`](#{name.replace('.', '')})"


def yes(flag: object) -> str:
    return "yes" if flag else ""


def signature(op: type[graph.Node]) -> str:
    """`%results... = "melt.reduce"(%input) {kind, axes}`, with the attributes that it needs."""
    results = {0: "", 1: "%result = ", None: "%results... = "}[op.traits.results]
    operands = (
        f"%{x.name}..." if isinstance(x, schema.Operands) else f"%{x.name}" for x in op.operands
    )
    text = f'{results}"melt.{op.op}"({", ".join(operands)})'
    if op is ops.Fusion:
        text += " ({ ... })"
    if needed := [key for key, a in op.attributes.items() if a.default is dataclasses.MISSING]:
        text += f" {{{', '.join(needed)}}}"
    return text


def attributes(owner: type[schema.Declared], inherited: Iterable[str] = ()) -> Iterator[str]:
    def row(a: schema.Attribute) -> list[str]:
        name = f"`{a.key}`" if a.key == a.name else f"`{a.key}` (in Python, `{a.name}`)"
        return [name, a.type.description, a.doc]

    if rows := [row(a) for key, a in owner.attributes.items() if key not in inherited]:
        yield grid(["attribute", "holds", "meaning"], rows)


def dialect() -> Iterator[str]:
    yield "# The `melt` dialect"
    yield "This is the reference for Remelt's own IR."
    yield from prose(ops, 1)
    yield "## Types and sizes"
    yield from prose(encoding, 1)
    yield from prose(sizes, 1)
    yield f"`!melt.object`: {next(prose(encoding.ObjectType))}"
    yield "## Attributes of a function"
    yield "In the IR, each has the prefix `melt.`."
    yield from prose(function_attributes, 1)
    yield from attributes(graph.Graph)
    yield "## Operations"
    yield "Passes treat an operation by its role:"
    yield from prose(graph.Traits, 1)
    yield from prose(table, 1)
    operations = sorted(graph.OPERATIONS.items(), key=lambda item: ROLES.index(item[1].traits.role))
    yield grid(
        ["operation", "class", "role", "cost", "has effects"],
        (
            (link(f"melt.{name}"), f"`ops.{op.__name__}`", t.role, t.cost or "", yes(t.has_effects))
            for name, op in operations
            for t in [op.traits]
        ),
    )
    yield (
        "An attribute that an operation does not declare is an error, unless its name has the "
        "prefix of another dialect, as `mine.note` has. Any operation may have these:"
    )
    yield from attributes(graph.Node)
    for name, op in operations:
        yield f"### `melt.{name}`"
        yield f"```text\n{signature(op)}\n```"
        yield from prose(op)
        yield from attributes(op, graph.Node.attributes)
    yield "### `melt.yield`"
    yield "Ends the block of a fusion. Its operands are the fusion's results."
    yield "## Elementwise functions"
    yield from prose(table.Function)
    alike: dict[table.Function, list[str]] = {}
    for name, function in table.FUNCTIONS.items():
        alike.setdefault(function, []).append(name)
    yield grid(
        ["fn", "operands", "of the kinds", "cost", "predicate", "approximate"],
        (
            (
                *(code(names), f.arity, ", ".join(sorted(f.kinds)), f.cost),
                *(yes(f.predicate), yes(f.is_approximate)),
            )
            for f, names in alike.items()
        ),
    )
    yield "## Reductions"
    yield grid(
        ["kind", "results", "of the kinds", "cost"],
        (
            (f"`{name}`", code(row.results), ", ".join(sorted(row.kinds)), row.cost)
            for name, row in table.REDUCTIONS.items()
        ),
    )
    yield "## Collectives"
    yield grid(
        ["kind", "needs", "works in place"],
        (
            (f"`{name}`", code(row.attributes), yes(row.is_in_place))
            for name, row in table.COLLECTIVES.items()
        ),
    )
    yield "## Before `melt`: the `torch` dialect"
    yield from prose(torch_ir, 1)
    yield from attributes(torch_ir.Op)


def passes() -> Iterator[str]:
    def step(text: str) -> str:
        return link(text) if text in registry.PASSES else f"`{text.replace(',', ', ')}`"

    yield "# Passes"
    yield (
        "Each pass and each pipeline is a flag of [`remelt-opt`](remelt-opt.md). The operations "
        "are those of [the `melt` dialect](dialect.md)."
    )
    pipelines = registry.PIPELINES.items()
    yield grid(["pipeline", "runs"], ((f"`{n}`", ", ".join(map(step, s))) for n, s in pipelines))
    for name in registry.PASSES:
        cls = registry.pass_class(name)
        yield f"## `{name}`"
        yield from prose(cls)
        if options := pass_options.options(cls):
            yield grid(["option", "type", "default"], itertools.starmap(_option, options.items()))
        source = Path(inspect.getfile(cls)).relative_to(Path(registry.__file__).parents[1])
        yield f"Defined in [`{source}`](../{source})."


def _option(name: str, option: pass_options.Option) -> list[str]:
    has_default = option.default not in (None, dataclasses.MISSING)
    default = f"`{pass_options.spell(option.default)}`" if has_default else "none"
    return [f"`{name}`", code(option.choices) or option.kind.__name__, default]


def schedule_fields(cls: type, shown: Iterable[type] = ()) -> str:
    """Those that it does not inherit from a class in `shown`. A field's comment is its meaning."""
    source = "".join(map(inspect.getsource, cls.__mro__[:-1]))
    known = {f.name for base in shown if issubclass(cls, base) for f in dataclasses.fields(base)}

    def row(field: dataclasses.Field) -> list[str]:
        meaning = re.search(rf"^    {field.name}: .*?  # (.*)", source, re.MULTILINE)[1]
        default = "" if field.default is dataclasses.MISSING else f"`{json.dumps(field.default)}`"
        is_nested = dataclasses.is_dataclass(next(iter(typing.get_args(field.type)), None))
        holds = "a list of dictionaries" if is_nested else schema.type_of(field.type).description
        return [f"`{field.name}`", holds, default, meaning]

    rows = (row(field) for field in dataclasses.fields(cls) if field.name not in known)
    return grid(["field", "holds", "default", "meaning"], rows)


def schedules() -> Iterator[str]:
    """The page starts with text that is written by hand, up to its last comment."""
    text = Path(__file__).with_name("schedules.md").read_text(encoding="utf-8")
    yield text[: text.rindex("-->") + 3]
    yield "## Fields for any target"
    yield "A field is left out when it has its default. The schedule itself has:"
    yield schedule_fields(KernelSchedule)
    yield "Each nest has the following, and those that its target gives its `kind`."
    yield schedule_fields(NestSchedule)
    yield "## Fields on a CPU"
    yield "The schedule itself also has:"
    yield schedule_fields(CpuSchedule, [KernelSchedule])
    yield from _kinds(CpuSchedule.kinds, cpu.Vectorised)
    for title, cls in (("sweeps", cpu.SweepSchedule), ("prefetch", cpu.Prefetch)):
        yield f"Each entry of `{title}` has:"
        yield schedule_fields(cls)
    yield "Each entry of `packing` has:"
    yield schedule_fields(Packing)
    yield from prose(Packing, 1)
    yield "Each entry of `loading` has:"
    yield schedule_fields(Loading)
    yield "## Fields on a GPU"
    yield from _kinds(GpuSchedule.kinds, gpu.Blockwise)
    yield "Each entry of `passes` has:"
    yield schedule_fields(Pass)


def _kinds(kinds: dict[str, type], base: type) -> Iterator[str]:
    yield "Every nest has:"
    yield schedule_fields(base, [NestSchedule])
    for cls in dict.fromkeys(kinds.values()):
        if cls is not base:
            names = " or ".join(f"`{name}`" for name in kinds if kinds[name] is cls)
            if issubclass(cls, base):
                yield f"A nest of the kind {names} also has:"
            else:
                yield f"A nest of the kind {names} has these instead:"
            yield schedule_fields(cls, [base if issubclass(cls, base) else NestSchedule])


def pages() -> dict[str, str]:
    notice = "<!-- Written by `make docs` from the definitions' docstrings. Edit those. -->"
    written = {f"{page.__name__}.md": [notice, *page()] for page in (dialect, passes)}
    written["schedules.md"] = list(schedules())
    return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in written.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
