"""Shows whether a change alters machine code or launch plans, for a corpus of programs.

    python -m sweeps.same_code against REVISION     records both trees, and compares them
    python -m sweeps.same_code record NEW           records the Remelt that Python imports
    python -m sweeps.same_code record NEW --graphs-of OLD     skips tracing, to check passes alone
    python -m sweeps.same_code compare OLD NEW

A recording holds each graph as it was imported, and for each of the `VARIANTS` a text file with
its plans and a hash of its code. Kernels are numbered there, so their names do not count.
This file runs against old revisions too, so it uses little of Remelt.
"""

import argparse
import contextlib
import difflib
import hashlib
import json
import logging
import os
import random
import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]
SUITES = ("BLOCKS", "LAYERS", "HALVES", "MODELS", "TINY", "DEEP", "SERVED")
BUCKETS = "number-collectives{bucket},partition{bucket},lower-collectives{bucket}"
# The target, the width of its vectors, and the passes whose options are not the default.
VARIANTS = {
    "avx512": ("cpu:znver5", 512, ""),
    "avx2": ("cpu:znver3", 256, "partition{memory-budget=0.5}"),
    "gpu": ("cuda:sm_90", 128, BUCKETS),
}


def corpus(files, seeds):
    """Each name, with what builds `(function, arguments)` or `(function, arguments, options)`."""
    from support import collective_programs, programs, tensors

    def drawn(seed):
        program = programs.generate(seed)
        pairs = zip(map(tensors.duplicate, program.calls[0]), program.wanted, strict=True)
        args = [x.requires_grad_(is_wanted) for x, is_wanted in pairs]
        args = [x.clone() if x.requires_grad else x for x in args]  # a leaf cannot be overwritten
        return program.fn, args, {"dynamic": seed % 4 == 3}

    for path in files:
        names = runpy.run_path(str(path))
        found = {name: build for name, build in names.items() if name.startswith("case_")}
        for suite in SUITES:
            found |= names.get(suite, {})
        yield from ((f"{path.parent.name}-{path.stem}-{name}", f) for name, f in found.items())
    for seed in range(seeds):
        yield f"random-{seed}", partial(drawn, seed)
    for seed in range(seeds // 4):
        yield (
            f"collectives-{seed}",
            partial(collective_programs.generate, seed, random.Random(seed)),
        )


def trace(name, build, folder):
    """Call a program once, and keep each module that reaches the pipeline."""
    import torch

    from remelt.pipelines import compiler

    texts, compile_module = [], compiler.compile_module

    def keeping(module, *args, **kwargs):
        texts.append(module.operation.get_asm(enable_debug_info=True))
        return compile_module(module, *args, **kwargs)

    torch.compiler.reset()
    torch.manual_seed(0)
    function, args, options, *_ = *build(), {}
    compiled = torch.compile(function, backend="remelt", dynamic=options.get("dynamic"))
    expected = [Exception] if options.get("raises") else []
    with mock.patch.object(compiler, "compile_module", keeping), contextlib.suppress(*expected):
        compiled(*args)
    for number, text in enumerate(texts):
        (folder / f"{name}.{number}.mlir").write_text(text)


def result(text, variant):
    """What a module compiles to, without the names of its kernels."""
    import llvmlite.binding as llvm
    from torch_mlir import ir

    from remelt.dialects import melt
    from remelt.dialects.diagnostics import Diagnostic
    from remelt.dialects.target import Target
    from remelt.pipelines import compiler, pipeline_text

    name, bits, settings = VARIANTS[variant]
    target = Target.of({"target": name, "vector_bits": bits})
    text = re.sub(r'melt\.target = "[^"]*"', f'melt.target = "{name}"', text)
    text = re.sub(r"melt\.vector_bits = \d+", f"melt.vector_bits = {bits}", text)
    with melt.new_context():
        module, steps = ir.Module.parse(text), pipeline_text.parse(settings)
        try:
            program = compiler.compile_module(module, target, steps).program
        except (Diagnostic, NotImplementedError) as refusal:
            return f"refused: {refusal}\n"
    numbers = {kernel: f"kernel{i}" for i, kernel in enumerate(program.kernel_names)}

    def anonymous(text):
        return re.sub(r"[A-Za-z]\w*?_\d+(?!\d)", lambda m: numbers.get(m[0], m[0]), text)

    if target.is_gpu or not program.code:
        # LLVM numbers the calls in its comments by a counter of the whole process.
        code = re.sub(r"// callseq \d+", "", anonymous(program.code.decode())).encode()
    else:
        sections = llvm.ObjectFileRef.from_data(program.code).sections()
        kept = (b".text", b".ltext", b".rodata", b".lrodata")
        code = b"".join(bytes(s.data()) for s in sections if (s.name() or b"").startswith(kept))
    lines = [f"code: {len(code)} bytes, {hashlib.sha256(code).hexdigest()}"]
    for function, plan in program.plans.items():
        facts = {key: value for key, value in plan.items() if key != "steps"}
        lines += [json.dumps(each, sort_keys=True) for each in (function, facts, *plan["steps"])]
    return anonymous(re.sub(r'"/[^"]*/', '"', "\n".join(lines))) + "\n"  # files without folders


def record(flags):
    import torch
    from torch.testing._internal.distributed import fake_pg

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    flags.folder.mkdir(parents=True)
    if not flags.graphs_of:
        torch.compiler.config.force_disable_caches = True
        torch.distributed.init_process_group("fake", fake_pg.FakeStore(), rank=0, world_size=2)
        for name, build in corpus(flags.programs, flags.seeds):
            if re.search(flags.k, name):
                trace(name, build, flags.folder)
    for path in sorted((flags.graphs_of or flags.folder).glob("*.mlir")):
        for variant in flags.variants if re.search(flags.k, path.name) else ():
            text = result(path.read_text(), variant)
            (flags.folder / f"{path.stem}.{variant}.txt").write_text(text)


def compare(old, new, pattern):
    """Print the start of each difference, and return how many there are."""
    paths = (path for folder in (old, new) for path in folder.glob("*.txt"))
    names = sorted({path.name for path in paths if re.search(pattern, path.name)})
    changed = 0
    for name in names:
        texts = [(f / name).read_text() if (f / name).exists() else "absent" for f in (old, new)]
        if texts[0] != texts[1]:
            changed += 1
            lines = list(difflib.unified_diff(*map(str.splitlines, texts), n=0, lineterm=""))
            print(name, *(f"    {line[:200]}" for line in lines[2:10]), sep="\n")
    print(f"{changed} of {len(names)} results differ")
    return changed if names else "nothing was recorded"


def against(flags):
    options = ["-k", flags.k, "--seeds", str(flags.seeds), "--variants", *flags.variants]
    options += ["--programs", *flags.programs]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tree = scratch / "tree" / "remelt"
        subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, tree], check=True)
        revision = subprocess.check_output(
            ["git", "rev-parse", flags.revision], cwd=ROOT, text=True
        )
        subprocess.run(["git", "checkout", "-q", revision.strip()], cwd=tree, check=True)
        command = [sys.executable, "-m", "sweeps.same_code", "record"]
        start = partial(subprocess.Popen, cwd=ROOT / "test")
        old = start(
            [*command, scratch / "old", *options], env=os.environ | {"PYTHONPATH": tree.parent}
        )
        new = start([*command, scratch / "new", *options])
        if any([old.wait(), new.wait()]):
            return "a recording failed"
        return compare(scratch / "old", scratch / "new", flags.k)


def main():
    def absolute(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    both, one, two = map(commands.add_parser, ("against", "record", "compare"))
    both.add_argument("revision")
    one.add_argument("folder", type=Path)
    one.add_argument("--graphs-of", type=Path)
    two.add_argument("old", type=Path)
    two.add_argument("new", type=Path)
    for command in (both, one, two):
        command.add_argument("-k", default="", help="only the names that match this pattern")
    for command in (both, one):
        own = [ROOT / "benchmarks" / "workloads.py"]
        command.add_argument("--programs", type=absolute, nargs="*", default=own)
        command.add_argument("--seeds", type=int, default=100)
        command.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    flags = parser.parse_args()
    if flags.command == "record":
        return record(flags)
    found = against(flags) if flags.command == "against" else compare(flags.old, flags.new, flags.k)
    return found if isinstance(found, str) else bool(found)


if __name__ == "__main__":
    sys.exit(main())
