"""Carries out a command line of `remelt-opt`."""

import argparse
import io
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from torch_mlir import ir

from ...dialects import melt
from ...dialects.diagnostics import Diagnostic
from ...pipelines import manager, pipeline_text, reproducers
from ...pipelines.pipeline_text import Step
from ...runtime import files
from . import command_line, diagnostics, inputs


class _Run:
    """One command line, applied to each part of the input."""

    def __init__(self, flags: argparse.Namespace, steps: Sequence[Step]) -> None:
        self.flags, self.steps = flags, steps
        self.timings: dict[str, float] = {}
        self.failed = False

    def process(self, part: inputs.Source) -> bytes:
        """What to print for `part`, which is nothing if it has errors."""
        reported: list[diagnostics.Message] = []

        def collect(diagnostic: ir.Diagnostic) -> bool:
            reported.extend(diagnostics.from_mlir(diagnostic, part))
            return True

        output = b""
        with melt.new_context() as context, context.attach_diagnostic_handler(collect):
            context.emit_error_diagnostics = True
            context.allow_unregistered_dialects = self.flags.allow_unregistered_dialect
            try:
                output = self.transform(part)
            except Diagnostic as error:
                reported.append(diagnostics.located("error", error.message, error.loc, part))
            except (manager.PassError, ir.MLIRError) as error:
                is_explained = any(message.severity == "error" for message in reported)
                is_ours = isinstance(error, manager.PassError) and not isinstance(error.step, str)
                if is_ours or not is_explained:
                    reported.append(diagnostics.Message("error", str(error), part.name))
        if self.flags.verify_diagnostics:
            reported = diagnostics.mismatches(reported, part)
        for message in reported:
            print(message.render(part), file=sys.stderr)
        self.failed |= any(message.severity == "error" for message in reported)
        return output

    def transform(self, part: inputs.Source) -> bytes:
        start = time.perf_counter()
        module = part.parse()
        self.timings["parser"] = self.timings.get("parser", 0.0) + time.perf_counter() - start
        if self.flags.emit_code:
            from . import code

            code.assign_target(module, self.flags.emit_code)
        for step in self.steps:
            self.dump("before", step, module)
            manager.run(module, [step], verify=self.flags.verify_each, timings=self.timings)
            self.dump("after", step, module)
        if self.flags.emit_code:
            return code.emit(module, self.flags.emit_code).encode()
        if not self.flags.emit_bytecode:
            return self.text(module)
        buffer = io.BytesIO()
        module.operation.write_bytecode(buffer)
        return buffer.getvalue()

    def text(self, module: ir.Module) -> bytes:
        printed: bytes = module.operation.get_asm(
            binary=True,
            enable_debug_info=self.flags.mlir_print_debuginfo,
            print_generic_op_form=self.flags.mlir_print_op_generic,
            use_local_scope=self.flags.mlir_print_local_scope,
            assume_verified=self.flags.verify_each,
        )
        return printed.rstrip(b"\n") + b"\n"

    def dump(self, when: str, step: Step, module: ir.Module) -> None:
        name, flag = pipeline_text.name_of(step), f"mlir_print_ir_{when}"
        if getattr(self.flags, f"{flag}_all") or name in getattr(self.flags, flag).split(","):
            text = self.text(module).decode(errors="replace")
            print(f"// -----// IR Dump {when.title()} {name} //----- //\n{text}", file=sys.stderr)


def _timing_report(timings: dict[str, float]) -> str:
    total = sum(timings.values())
    rule = f"==={'-' * 73}==="
    lines = [rule, "... Execution time report ...".center(79).rstrip(), rule]
    lines.append(f"  Total Execution Time: {total:.4f} seconds\n")
    lines.append("  ----Wall Time----  ----Name----")
    for name, seconds in (*timings.items(), ("Total", total)):
        lines.append(f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}")
    return "\n".join(lines)


def _write(path: str, data: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    elif Path(path).exists() and not Path(path).is_file():  # a device or a pipe cannot be replaced
        Path(path).write_bytes(data)
    else:
        files.write(path, [data])


def run(argv: Sequence[str]) -> int:
    """Carry out a command line in this process, and return the exit status."""
    try:
        flags, steps = command_line.parse(argv)
        whole = inputs.read(flags.input)
        if flags.run_reproducer:
            reproducer = reproducers.read(whole.name, whole.content)
            whole = inputs.Source(whole.name, reproducer.module)
            steps = [*reproducer.steps, *steps]
            flags.emit_code = flags.emit_code or reproducer.emit_code
        command_line.check_printed(flags, steps)
        if flags.dump_pass_pipeline:
            print(pipeline_text.text_of(steps), file=sys.stderr)
        parts = whole.split() if flags.split_input_file else [whole]
        if flags.emit_bytecode and len(parts) > 1:
            raise ValueError("the parts of a split input cannot be written as one bytecode file")
        job = _Run(flags, steps)
        output = f"\n{inputs.SPLIT_MARKER}\n".encode().join(map(job.process, parts))
        if flags.mlir_timing:
            print(_timing_report(job.timings), file=sys.stderr)
        if flags.output == "-" or not job.failed:
            _write(flags.output, output)
        return int(job.failed)
    except SystemExit:  # after --help or --version
        return 0
    except BrokenPipeError:
        return 1
    except OSError as error:
        named = f"'{error.filename or '-'}': {error.strerror}"
        return _complain(named if error.strerror else str(error))
    except ValueError as error:
        return _complain(str(error))
    except Exception as error:
        return _complain(f"{type(error).__name__}: {error}")


def _complain(problem: str) -> int:
    print(f"remelt-opt: error: {problem}", file=sys.stderr)
    return 1


def main() -> int:
    """Run in a child process, since damaged bytecode or an upstream pass can crash MLIR."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.setrecursionlimit(4 * inputs.MAX_NESTING)
    child = os.fork()
    if child == 0:
        return run(sys.argv[1:])
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for stop in stops:
        signal.signal(stop, lambda number, _: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    if -status in (*stops, signal.SIGPIPE):
        return 128 - status
    return _complain(f"MLIR could not process this input ({signal.strsignal(-status)})")


if __name__ == "__main__":
    sys.exit(main())
