"""The command line of `remelt-opt`. As in LLVM's tools, a flag takes one dash or two."""

import argparse
import dataclasses
import inspect
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from ... import __version__
from ...dialects.schema import suggestion
from ...pipelines import pass_options, pipeline_text, registry
from . import plugins

_SWITCHES = {
    "split-input-file": "treat the parts between '// -----' lines as separate inputs",
    "verify-diagnostics": "check diagnostics against 'expected-error' comments",
    "allow-unregistered-dialect": "accept operations of unknown dialects",
    "emit-bytecode": "write bytecode instead of text",
    "run-reproducer": "first run the pipeline that the input, a reproducer, holds",
    "dump-pass-pipeline": "print the pipeline that will run",
    "mlir-print-debuginfo": "print source locations",
    "mlir-print-op-generic": "print every operation in the generic form",
    "mlir-print-local-scope": "print locations and attributes inline, without aliases",
    "mlir-print-ir-before-all": "print the IR before each pass",
    "mlir-print-ir-after-all": "print the IR after each pass",
    "mlir-timing": "report the time that each pass takes",
    "mlir-disable-threading": "accepted for compatibility: passes always run on one thread",
}
_VALUES = {
    "pass-pipeline": ("TEXT", "run a pipeline, as in 'builtin.module(simplify,func.func(cse))'"),
    "load-pass-plugin": ("FILE", "run a Python file that registers passes; may be repeated"),
    "emit-code": ("TARGET", "write assembly or PTX for a target, such as 'cpu:znver3'"),
    "mlir-print-ir-before": ("PASSES", "print the IR before these passes, separated by commas"),
    "mlir-print-ir-after": ("PASSES", "print the IR after these passes"),
    "verify-each": ("false", "do not verify the IR between passes"),
}
_FLAGS = ("help", "version", *_SWITCHES, *_VALUES)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def format_help(self) -> str:
        return super().format_help() + _listing()


def _parser() -> _Parser:
    parser = _Parser(
        prog="remelt-opt",
        usage="%(prog)s [input] [-o FILE] [--PASS[=OPTIONS]]... [flags]",
        description="Run Remelt's passes and MLIR's, in the order given, on text or bytecode.",
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="a file; standard input by default")
    parser.add_argument("-o", dest="output", metavar="FILE", default="-", help="the output file")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    for name, text in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    for name, (metavar, text) in _VALUES.items():
        parser.add_argument(f"--{name}", metavar=metavar, default="", help=text)
    return parser


def _listing() -> str:
    lines = ["", "passes:"]
    for name in registry.PASSES:
        cls = registry.pass_class(name)
        lines.append(_entry(f"--{name}", inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0]))
        for key, option in pass_options.options(cls).items():
            kind = "|".join(map(str, option.choices)) or option.kind.__name__
            has_default = option.default not in (None, dataclasses.MISSING)
            default = f" (default {pass_options.spell(option.default)})" if has_default else ""
            lines.append(f"      {key}=<{kind}>{default}")
    lines += ["", "pipelines, which take the options of their passes:"]
    lines += [_entry(f"--{name}", ", ".join(steps)) for name, steps in registry.PIPELINES.items()]
    upstream = ", ".join(f"--{name}" for name in pipeline_text.COMMON_UPSTREAM)
    closing = textwrap.fill(f"Every pass of MLIR and torch-mlir is a flag too: {upstream}, ...")
    return "\n".join([*lines, "", closing, ""])


def _entry(flag: str, text: str) -> str:
    text = " ".join(text.split())
    return textwrap.fill(f"  {flag:24} {text}", 100, subsequent_indent=" " * 27)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[pipeline_text.Step]]:
    """The settings, and the steps in the order of their flags. Raises ValueError."""
    passes: list[tuple[str, str, str]] = []  # each word, its name and its value
    rest: list[str] = []
    words = iter(argv)
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if word == "--":
            rest += [word, *words]
        elif not word.startswith("-") or word in ("-", "-h"):
            rest.append(word)
        elif name == "verify-each":
            is_on = pass_options.Option(name, bool, True).read(name, value if equals else None)
            rest.append(f"--{name}={'' if is_on else 'false'}")
        elif name == "o" or name in _VALUES:
            given = value if equals else next(words, None)
            if given is None:
                raise ValueError(f"'{word}' needs a value")
            if name == "pass-pipeline":
                passes.append((word, name, given))
            elif name == "load-pass-plugin":
                plugins.load(given)
            else:
                rest.append(f"{'-' if name == 'o' else '--'}{name}={given}")
        elif name in _FLAGS:
            rest.append(f"--{name}{equals}{value}")
        else:
            passes.append((word, name, value))
    # A pass may stand before the plugin that defines it.
    steps = [step for word, name, value in passes for step in _steps(word, name, value)]
    settings = _parser().parse_args(rest)
    settings.verify_each = settings.verify_each != "false"
    if settings.emit_code and settings.emit_bytecode:
        raise ValueError("'--emit-code' and '--emit-bytecode' exclude each other")
    return settings, steps


def _steps(word: str, name: str, value: str) -> list[pipeline_text.Step]:
    if name == "pass-pipeline":
        return pipeline_text.parse(value)
    if pipeline_text.is_known(name):
        return pipeline_text.named(name, value)
    known = (f"--{flag}" for flag in (*_FLAGS, *pipeline_text.known_names()))
    raise ValueError(f"unknown flag '{word}'{suggestion(f'--{name}', known)}")


def check_printed(settings: argparse.Namespace, steps: Sequence[pipeline_text.Step]) -> None:
    names = [pipeline_text.name_of(step) for step in steps]
    for listed in (settings.mlir_print_ir_before, settings.mlir_print_ir_after):
        for name in filter(None, listed.split(",")):
            if name not in names:
                hint = suggestion(name, names)
                raise ValueError(f"cannot print around '{name}', which is not run{hint}")
