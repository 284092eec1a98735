"""The pass manager, pipeline text and `remelt-opt`."""

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_mlir import ir

from remelt.dialects import melt
from remelt.dialects.diagnostics import Diagnostic
from remelt.pipelines import manager, pipeline_text, registry
from remelt.tools.opt import inputs, main
from remelt.transforms.base import GraphPass, Pass

ROUND_TRIP = Path(__file__).parents[2] / "lit_tests/dialects/round-trip.mlir"
PROGRAM = """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "melt.elementwise"(%x) {fn = "exp"} : (tensor<4xf32>) -> tensor<4xf32> // größe
  return %0 : tensor<4xf32>
}
"""


@dataclass(frozen=True)
class Rename(GraphPass):
    """Gives every elementwise operation another function."""

    name = "rename"
    new_fn: str = "log"
    count: int = 1
    share: float | None = None
    loud: bool = False
    mode: Literal["plain", "refuse", "crash"] = "plain"

    def transform(self, graph):
        for node in graph.nodes:
            if self.mode != "plain":
                raise Diagnostic("no thanks", node.loc) if self.mode == "refuse" else KeyError("x")
            node.attrs["fn"] = self.new_fn
        return graph


@pytest.fixture(scope="module", autouse=True)
def own_passes():
    registry.register(Rename)
    registry.PIPELINES["tidy"] = ["rename{count=7}", "func.func(cse)"]
    yield
    del registry.PASSES["rename"], registry.PIPELINES["tidy"]


@pytest.fixture
def run_opt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, content=PROGRAM):
        Path("in.mlir").write_bytes(content if isinstance(content, bytes) else content.encode())
        return main.run(["in.mlir", *flags]), *capsys.readouterr()

    return run


def run_tool(*flags, stdin=b"", python=()):
    command = [sys.executable, "-P", *python, "-m", "remelt.tools.opt.main", *flags]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=120)


def test_steps_run_in_order_and_are_reported():
    seen, timings = [], {}
    with melt.new_context():
        module = ir.Module.parse(PROGRAM)
    steps = [Rename("sin"), "func.func(cse,sccp)", Rename("cos")]
    manager.run(
        module, steps, after=lambda n, m: seen.append((n, "sin" in str(m))), timings=timings
    )
    assert seen == [("rename", True), ("cse+sccp", True), ("rename", False)]
    assert timings.keys() == {"rename", "cse+sccp", "verifier"}


@pytest.mark.parametrize(("verify", "calls"), [(False, 0), (True, 2)])
def test_verifiers_run_only_when_asked(monkeypatch, verify, calls):
    seen = []
    with melt.new_context():
        module = ir.Module.parse(PROGRAM)
        monkeypatch.setattr(melt, "verify", seen.append)
        manager.run(module, [Rename(), "func.func(cse,canonicalize)"], verify=verify)
    assert len(seen) == calls


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (Rename(mode="refuse"), Diagnostic, "no thanks"),
        (Rename(mode="crash"), manager.PassError, "pass 'rename' failed: KeyError"),
        (Rename("frob"), manager.PassError, "(?s)'rename' left invalid IR.*not 'frob'"),
    ],
)
def test_failures_name_the_pass(step, error, message):
    with melt.new_context(), pytest.raises(error, match=message):
        manager.run(ir.Module.parse(PROGRAM), [step])


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="'simplify' already names"):
        registry.register(type("Other", (Pass,), {"name": "simplify"}))


def test_pipeline_hands_options_to_its_passes():
    steps = pipeline_text.parse("builtin.module(\n  tidy{share=0.5 loud}, cse )")
    assert steps == [Rename(count=7, share=0.5, loud=True), "func.func(cse)", "cse"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.integers(), st.none() | st.floats(allow_nan=False), st.booleans())
def test_options_round_trip_through_text(text, count, share, loud):
    steps = [Rename(text, count, share, loud)]
    assert pipeline_text.parse(pipeline_text.text_of(steps)) == steps


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--simplfy", "unknown flag '--simplfy'; did you mean '--simplify'?"),
        ("-split-input", "did you mean '--split-input-file'?"),
        ("--rename=cont=1", "'rename' has no option 'cont'; did you mean 'count'?"),
        ("--tidy=zzz=1", "'tidy' has no option 'zzz'; it has count, loud"),
        ("--rename=count=x", "option 'count' must be an integer, not 'x'"),
        ("--rename=count", "option 'count' needs a value"),
        ("--rename=mode=x", "must be one of plain, refuse, crash"),
        ("--rename=loud loud", "option 'loud' is given twice"),
        ('--rename=new-fn="a\\q"', "option 'new-fn' has an invalid escape"),
        ("--pass-pipeline=builtin.module{cse}", "'builtin.module' is not a pass"),
        ("--cse=a=1", "no such option a"),
        (
            "--pass-pipeline=builtin.module(renam)",
            "not a pass or a pipeline; did you mean 'rename'",
        ),
        ("--pass-pipeline=func.func(rename)", "'rename' runs on the module"),
        (
            "--pass-pipeline=builtin.module(cse",
            "expected ',' or ')' in the pipeline, found the end",
        ),
        ("--pass-pipeline=rename{count=1", "lack their closing '}'"),
        ("--pass-pipeline=" + "a(" * 40, "nests more than 32 levels"),
        ("--mlir-print-ir-after=cse", "cannot print around 'cse', which is not run"),
        ("-o", "'-o' needs a value"),
        ("--run-reproducer", "'in.mlir' has no resource 'mlir_reproducer'"),
        ("--emit-code=cpu:x86-64", "expected only kernels for 'cpu:x86-64'"),
        ("-o=missing/out.mlir", "cannot write 'missing/out.mlir': there is no folder"),
        ("--rename=mode=refuse", "in.mlir:2:8: error: no thanks\n  %0 = "),
        ("--rename=mode=crash", "in.mlir: error: pass 'rename' failed: KeyError: 'x'"),
        ("--rename=new-fn=frob", "error: pass 'rename' left invalid IR"),
    ],
)
def test_errors_name_their_cause(run_opt, flag, message):
    status, out, err = run_opt(flag)
    assert (status, out) == (1, "")
    assert message in err


def test_flags_and_pipelines_run_in_the_order_given(run_opt):
    _, out, err = run_opt("--pass-pipeline", "tidy", "--rename=new-fn=sin", "--dump-pass-pipeline")
    assert err == "builtin.module(rename{count=7},func.func(cse),rename{new-fn=sin})\n"
    assert 'fn = "sin"' in out


def test_a_dump_with_locations_reports_at_the_users_line(run_opt):
    located = PROGRAM.replace("// größe", 'loc("forward"("model.py":12:5))')
    dump = run_opt("--mlir-print-debuginfo", content=located)[1]
    assert run_opt("--rename", content=dump)[1] == run_opt("--rename")[1]
    assert run_opt("--rename=mode=refuse", content=dump)[2] == "model.py:12:5: error: no thanks\n"


def test_output_is_left_alone_on_failure(run_opt):
    Path("out.mlir").write_text("old")
    assert run_opt("-o", "out.mlir", "--rename=mode=crash")[0] == 1
    assert Path("out.mlir").read_text() == "old"
    Path("out.mlir").chmod(0o600)
    assert run_opt("-o", "out.mlir")[0] == 0
    assert Path("out.mlir").stat().st_mode & 0o777 == 0o600
    assert Path("out.mlir").read_text() == run_opt()[1]
    assert sorted(path.name for path in Path().iterdir()) == ["in.mlir", "out.mlir"]


@pytest.mark.parametrize(
    ("comment", "complaints"),
    [
        ("expected-error {{no thanks}}", []),
        ("", ["unexpected error: no thanks"]),
        ("expected-error {{yes}}", ["unexpected error", 'expected error "yes" was not produced']),
        ("expected-error @+1 {{no thanks}}", ["unexpected error", "was not produced"]),
        ("expected-warning {{no thanks}}", ["unexpected error", "expected warning"]),
    ],
)
def test_expected_diagnostics_must_match(run_opt, comment, complaints):
    content = PROGRAM.replace("größe", comment).replace("\n", "\r\n")
    status, _, err = run_opt("--rename=mode=refuse", "--verify-diagnostics", content=content)
    assert status == bool(complaints)
    assert err.count(": error: ") == len(complaints)
    assert all(complaint in err for complaint in complaints)


@pytest.mark.parametrize(
    "content", ["\ufeff" + PROGRAM, PROGRAM.replace("\n", "\r\n"), PROGRAM.rstrip()]
)
def test_reads_files_as_people_save_them(run_opt, content):
    assert run_opt(content=content) == run_opt()


def test_empty_input_is_an_empty_module(run_opt):
    assert run_opt(content="") == (0, "module {\n}\n", "")


def test_bytecode_and_names_in_any_script_go_through_the_passes(run_opt):
    Path("größe.mlir").write_text(PROGRAM.replace("@f", '@"大きさ"'), encoding="utf-8")
    assert main.run(["größe.mlir", "--emit-bytecode", "-o", "größe.bc"]) == 0
    status, out, _ = run_opt("--remelt-pipeline", content=Path("größe.bc").read_bytes())
    assert status == 0 and '"melt.launch"' in out and "\\E5\\A4\\A7" in out


def test_what_llvm_cannot_translate_is_named(run_opt):
    content = "llvm.func @f(%x: f32) -> f32 { %y = arith.negf %x : f32 llvm.return %y : f32 }"
    assert "'arith.negf' is not lowered to LLVM" in run_opt("--emit-code=cpu", content=content)[2]


def alias_chain(length, body):
    steps = (f"#a{n + 1} = {body.format(f'#a{n}')}\n" for n in range(length))
    return f"#a0 = 1\n{''.join(steps)}module attributes {{test.a = #a{length}}} {{}}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PROGRAM.encode("utf-16"), "is neither UTF-8 text nor bytecode"),
        ("module {" * 100_000, "in.mlir:1:8008: error: input nests deeper than the limit of 1000"),
        (alias_chain(2000, "[{}]"), "nests deeper than the limit"),
        (alias_chain(60, "[{0}, {0}]"), "expands to more than the limit"),
        (b"ML\xefR\x0d", "error"),
        ("module {}".encode("utf-16-le"), "it has a zero byte"),
        ("module\u00a0{}", "1:7: error: unexpected character U+00A0 NO-BREAK SPACE"),
        ("\x1b[1mmodule {}", "unexpected character U+001B\n?[1mmodule"),
        ('"' + '\\"' * 500_000, "in string literal"),
        ("#a =" + "\n" * 1_000_000, "expected attribute value"),
    ],
    ids=[
        "utf-16",
        "regions",
        "deep-aliases",
        "doubling-aliases",
        "cut-bytecode",
        "utf-16-unmarked",
        "no-break-space",
        "colours",
        "open-string",
        "blank-lines",
    ],
)
def test_refuses_unreadable_input(run_opt, content, message):
    status, _, err = run_opt(content=content)
    assert status == 1
    assert message in err


def test_refuses_oversized_input(run_opt, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 1 << 20)
    assert "larger than the limit of 1 MiB" in run_opt(content=" " * (2 << 20))[2]


def test_nesting_up_to_the_limit_is_accepted():
    depth = inputs.MAX_NESTING - 1
    constant = '"melt.call"() {target = "t", args = %s} : () -> ()' % ("[" * depth + "]" * depth)
    done = run_tool("--cse", stdin=("module {" * depth + "}" * depth + constant).encode())
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_crash_inside_mlir_is_an_error():
    done = run_tool(stdin=b"#map = affine_map<(d0) -> (" + b"- " * 1_000_000 + b"d0)>")
    assert done.returncode == 1
    assert b"MLIR could not process this input" in done.stderr


def test_help_lists_every_pass_without_importing_torch():
    done = run_tool("--help", python=["-X", "importtime"])
    assert done.returncode == 0, done.stderr.splitlines()[-1]
    for name in {*registry.PASSES, *registry.PIPELINES} - {"rename", "tidy"}:
        assert f"  --{name} ".encode() in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "torch_mlir.ir" in imported
    assert "torch" not in imported


def test_damaged_ir_gets_a_verifiers_own_message(run_opt):
    """Swap the words of valid IR at random: no verifier may trip over what it is given."""
    lines = [line for line in ROUND_TRIP.read_text().splitlines() if "// " not in line]
    words = " \n ".join(lines).split(" ")
    kinds = [
        lambda word: '"melt.' in word,
        lambda word: word.startswith(("!", "tensor<")),
        lambda word: word.startswith(('"', "[", "0", "2")),
    ]
    rng, parts = random.Random(0), []
    for _ in range(150):
        is_chosen = rng.choice(kinds)
        a, b = rng.sample([i for i, word in enumerate(words) if is_chosen(word)], 2)
        damaged = list(words)
        if is_chosen is kinds[0]:
            damaged[a] = words[b].partition("(")[0] + "(" + words[a].partition("(")[2]
        else:
            damaged[a] = words[b].rstrip(",}):") + words[a][len(words[a].rstrip(",}):")) :]
        parts.append(" ".join(damaged))
    status, _, err = run_opt("--split-input-file", content="\n// -----\n".join(parts))
    assert status == 1
    assert err.count("' op ") > 10
    assert "is malformed" not in err
    assert "remelt-opt: error" not in err
