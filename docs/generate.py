"""Writes the pages that come from the definitions: `make docs`. A test fails if one is stale."""

import dataclasses
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch_mlir import ir

from remelt.dialects import encoding, graph, melt, sizes, table
from remelt.pipelines import pass_options, registry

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


def signature(op: Any) -> str:
    """`%outs... = "melt.reduce"(%input) {kind, axes}`, from the fields that its class declares."""
    fields: dict[Any, list[str]] = {ir.OpResult: [], ir.Value: [], ir.Region: []}
    attributes = []
    for name, hint in inspect.get_annotations(op).items():
        is_variadic = typing.get_origin(hint) is Sequence
        hint = typing.get_args(hint)[0] if is_variadic else hint
        fields.get(typing.get_origin(hint) or hint, attributes).append(name + "..." * is_variadic)
    results, operands = (
        ", ".join(f"%{name}" for name in fields[kind]) for kind in (ir.OpResult, ir.Value)
    )
    parts = [f"{results} ="] if results else []
    parts.append(f'"{op.OPERATION_NAME}"({operands})')
    parts += [f"({', '.join(fields[ir.Region])})"] if fields[ir.Region] else []
    parts += [f"{{{', '.join(attributes)}}}"] if attributes else []
    return " ".join(parts)


def dialect() -> Iterator[str]:
    yield "# The `melt` dialect"
    yield from prose(melt, 1, -1)
    yield "## Types and sizes"
    yield from prose(encoding, 1)
    yield from prose(sizes, 1)
    yield f"`!melt.object`: {next(prose(encoding.ObjectType))}"
    yield "## Attributes of a function"
    yield "Each is written with the prefix `melt.`."
    yield from prose(graph.Graph, 2)
    yield "## Operations"
    yield "Passes treat an operation by its role:"
    yield from prose(table.Operation, 1)
    yield from prose(table, 1)
    rows = ((link(f"melt.{name}"), row) for name, row in table.OPERATIONS.items())
    yield grid(
        ["operation", "role", "cost", "may be recomputed"],
        ((name, row.role, row.cost or "", "yes" * row.recomputable or "no") for name, row in rows),
    )
    for op in melt.Melt.operations:
        yield f"### `{op.OPERATION_NAME}`"
        yield f"```text\n{signature(op)}\n```"
        yield from prose(op)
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
                *("yes" * f.predicate, "yes" * f.is_approximate),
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


def pages() -> dict[str, str]:
    notice = "<!-- Written by `make docs` from the definitions' docstrings. Edit those. -->"
    return {
        f"{page.__name__}.md": "\n\n".join([notice, *page()]) + "\n" for page in (dialect, passes)
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
