"""Runs PyTorch's operator database against eager: values, gradients, dtypes, strides and aliasing.

    python benchmarks/op_db.py [--target cpu|emulate:sm_90|reference] [--log FILE] [name ...]

`reference` stops after conversion and interprets the `melt` function; any other target goes
through torch.compile, with guards around every buffer. Each operator runs in a process of its own.
With `--log`, a second run continues where the first stopped. The exit status is 1 if anything was
wrong or crashed.
"""

import argparse
import contextlib
import fnmatch
import json
import logging
import multiprocessing
import random
import sys
import textwrap
import traceback
import warnings
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

from remelt.frontend import options

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))
from support import conversion, guards
from support.compiled import Compiled, duplicate
from support.tensors import with_gradients

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "int64": torch.int64}
DTYPES |= {"f64": torch.float64, "f16": torch.float16, "uint8": torch.uint8, "bool": torch.bool}
TOLERANCES = {  # relative to the element, and to the largest finite element of its tensor
    torch.float64: (1e-9, 1e-12),
    torch.float32: (2e-5, 2e-6),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 8e-3),
}

EXCLUDED = {
    "jiterator_* torch._scaled_mm* torch.ops.aten._*_attention_forward bmm.triton_optimized": (
        "exists on GPUs only"
    ),
    "nn.functional.batch_norm.without_cudnn": "exists on GPUs only",
    "linalg.eig": "eager's backward rejects this loss by a test that tracing leaves out",
    "sparse.* to_sparse": "Dynamo gives no backend a sparse tensor",
    "imag view_as_real istft nn.functional.silu.complex": "takes complex tensors only",
}
# Everything but the values is compared for these, and for a GPU graph that draws random numbers.
UNDEFINED = {
    "empty* new_empty* resize_ resize_as_": "its result is uninitialised",
    "nn.functional.max_unpool?d": "the samples repeat indices, and either write may win",
}
FAMILIES = {
    "reduction": """aminmax max.reduction* min.reduction* var_mean* std_mean* logsumexp norm
        norm.fro norm.inf dist sum_to_size trace median nanmedian""",
    "normalisation": """*_norm *batch_norm_* *softmax *softmax.with_dtype *softmin*
        *_safe_softmax* _softmax_backward_data *normalize renorm""",
    "view": """as_strided* broadcast_t* *chunk *split split* expand* diagonal* linalg.diagonal
        alias_copy narrow* view* permute* select* slice* ravel reshape* atleast_* *flatten unbind*
        unfold* movedim *squeeze* transpose* t t_copy T H mT mH meshgrid* resolve_*""",
    "pointwise": """addcmul addcdiv clamp lerp where masked_fill logaddexp2 clone contiguous to
        nn.functional.gelu nn.functional.hardswish nn.functional.leaky_relu""",
}


def lookup(table, name):
    """What `table`, whose keys are lists of patterns, says of `name`."""
    return next((text for patterns, text in table.items() if matches(name, patterns.split())), None)


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def family(op):
    if isinstance(op, core.UnaryUfuncInfo | core.BinaryUfuncInfo):
        return "pointwise"
    if isinstance(op, core.ReductionOpInfo):
        return "reduction"
    found = lookup({patterns: name for name, patterns in FAMILIES.items()}, op.full_name)
    return found if found and op.full_name != "linalg.matrix_norm" else "other"


@dataclass(frozen=True)
class Settings:
    target: str = "reference"
    dtypes: tuple[str, ...] = ("f32", "bf16", "int64")
    samples: int = 2
    dynamic: bool = False
    seed: int = 0


@dataclass
class Outcome:
    """What became of one operator. `skipped` counts samples by the reason for leaving them out."""

    name: str
    family: str
    passed: int = 0
    calls: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)


class Skip(Exception):
    """The sample says nothing about the compiler, for the reason given."""


@dataclass
class Case:
    """A sample as a function of its tensors. `wanted` says which of them get gradients."""

    label: str
    fn: object
    tensors: list[torch.Tensor]
    wanted: list[bool]

    def arguments(self, widen=False):
        copies = map(duplicate, self.tensors)
        return [x.double() if widen and x.is_floating_point() else x for x in copies]

    def step(self, fn=None):
        fn = fn or self.fn
        if not any(self.wanted):
            return fn
        return with_gradients(fn, self.wanted)


def case_of(label, function, sample):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    leaves = [... if isinstance(leaf, torch.Tensor) else (leaf,) for leaf in leaves]

    def fn(*given):
        rest = iter(given)
        filled = [next(rest) if leaf is ... else leaf[0] for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        return function(first, *args, **kwargs)

    wanted = [x.requires_grad for x in tensors]
    return Case(f"{label} {sample.summary()}", fn, [x.detach() for x in tensors], wanted)


def with_out(case, op, sample):
    """The same call with `out=`, if eager gives it tensors that can be imitated."""
    try:
        out = pytree.tree_map(torch.zeros_like, case.fn(*case.arguments()))
    except Exception:
        return
    out = tuple(out) if isinstance(out, tuple) else out
    named = core.SampleInput(sample.input, args=sample.args, kwargs=sample.kwargs | {"out": out})
    yield replace(case_of("", op.op, named), label=case.label, wanted=[])


def cases(op, settings):
    """Seeded samples, of which every second is non-contiguous. One runs again in place."""
    for name in settings.dtypes:
        dtype = DTYPES[name]
        if dtype not in op.supported_dtypes("cpu"):
            continue
        grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        torch.manual_seed(settings.seed)
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=grad))
        random.Random(f"{settings.seed} {op.full_name} {name}").shuffle(samples)
        for i, sample in enumerate(samples[: settings.samples]):
            is_spread = i % 2 and not op.name.startswith(("as_strided", "resize"))  # read storage
            with contextlib.suppress(RuntimeError):  # a sparse tensor has no such form
                sample = sample.noncontiguous() if is_spread else sample
            label = f"{name} sample {i}{', non-contiguous' * bool(is_spread)}"
            yield case_of(label, op.op, sample)
            if op.supports_out and (name, i) == (settings.dtypes[0], 0):
                yield from with_out(case_of(f"{label}, out=", op.op, sample), op, sample)
            # AOTAutograd, not the graph, changes the shape of an argument.
            is_view = family(op) == "view" or op.name.startswith("resize")
            is_reshaping = settings.target == "reference" and is_view
            if (
                op.inplace_variant
                and not is_reshaping
                and i == min(1, len(samples) - 1, settings.samples - 1)
            ):
                yield replace(case_of(f"{label}, in place", op.inplace_variant, sample), wanted=[])


def eager(case, fn=None, widen=False):
    """The arguments after the call, then the results, then the gradients."""
    args = case.arguments(widen)
    torch.manual_seed(0)
    return [*args, *pytree.tree_leaves(case.step(fn)(*args))]


def interpret(case, settings):
    args = case.arguments()
    torch.manual_seed(0)
    results, graph = conversion.run(case.step(), args, dynamic=settings.dynamic)
    return [*args, *results], conversion.fallbacks(graph)


def compile_(case, settings):
    torch._dynamo.reset()
    counters.clear()
    compiled = Compiled(case.fn, settings.target, settings.dynamic)
    with guards.guarded("after" if settings.target.startswith("cpu") else None):
        results = eager(case, compiled)
    if not compiled.graphs:
        raise Skip("Dynamo gives the backend no graph")
    calls = [fallback.op for fallback in compiled.report.fallbacks]
    return results, calls + ["a graph break"] * bool(counters["graph_break"])


def without_remelt(case, settings):
    """The same tracing with ATen behind it, laid out as that tracing predicts."""

    def run(gm, *args):
        predicted = pytree.tree_leaves(gm.graph.output_node().args[0])
        pairs = zip(pytree.tree_leaves(gm(*args)), predicted, strict=True)
        return [as_predicted(x, node.meta.get("val") if node else None) for x, node in pairs]

    if settings.target == "reference":
        gm = conversion.trace(case.step(), case.tensors, settings.dynamic, decompose=False)
        args = case.arguments()
        torch.manual_seed(0)
        return [*args, *run(gm, *args)]
    torch._dynamo.reset()
    tracer = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda gm, _: lambda *args: run(gm, *args)
    )
    return eager(case, torch.compile(case.fn, backend=tracer, dynamic=settings.dynamic))


def as_predicted(x, fake):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    if has_free_unbacked_symbols(fake):  # tracing takes a result of unknown size to be contiguous
        return x.contiguous()
    if (x.shape, x.stride(), x.dtype) == (fake.shape, fake.stride(), fake.dtype):
        return x
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype).copy_(x)


def excess(got, want):
    """How many tolerances each element is away from `want`."""
    relative, absolute = TOLERANCES[got.dtype.to_real()]
    got, want = (torch.view_as_real(x.cdouble().resolve_conj()) for x in (got, want))
    scale = want.nan_to_num(0, 0, 0).abs().max().clamp(min=1)
    same = (got == want) | (got.isnan() & want.isnan())
    distance = (got - want).abs() / (relative * want.abs() + absolute * scale)
    return distance.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def agrees(got, want, exact):
    """Close to eager, or else at least as close as eager is to `exact()`, its result in f64."""
    if not isinstance(want, torch.Tensor):
        return got == want or (got != got and want != want)
    got, want = got.to_dense(), want.to_dense()
    if not want.numel() or not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    if (wrong := excess(got, want) > 1).any():
        truth = exact()
        if truth is None or truth.shape != want.shape:
            return False
        allowed = excess(want, truth).nan_to_num(posinf=0).max().clamp(min=1)
        wrong &= excess(got, truth) > allowed
    return not wrong.any()


def difference(case, got, want, values=True):
    """The first way in which `got` is not `want`, if any."""

    def exact(i):
        with contextlib.suppress(Exception):  # the operator has no f64 form
            return eager(case, widen=True)[i].to_dense()

    def types(results):
        return [(x.dtype, *x.shape) if isinstance(x, torch.Tensor) else None for x in results]

    if types(got) != types(want):
        return f"types {types(got)}, not {types(want)}"
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if values and not agrees(ours, theirs, lambda i=i: exact(i)):
            return f"value {i - len(case.tensors)} is {ours}, not {theirs}"
    count = len(want) - sum(case.wanted)  # autograd chooses the strides of a gradient
    ours, theirs = conversion.layouts(got[:count]), conversion.layouts(want[:count])
    return None if ours == theirs else f"layouts {ours}, not {theirs}"


def judge(case, settings, has_values):
    """What falls back, and what is wrong if anything."""
    attempt = interpret if settings.target == "reference" else compile_
    try:
        want = eager(case)
    except Exception as error:
        try:
            attempt(case, settings)
        except Exception:
            raise Skip("eager raises, and so does the compiled program") from None
        if "not implemented for" in str(error) or "X.is_contiguous" in str(error):
            raise Skip("eager has no kernel for this type or layout") from None
        return [], f"it returns, but eager raises: {error}"
    if settings.target.startswith(("emulate", "cuda")):
        has_values &= torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    try:
        got, calls = attempt(case, settings)
    except Skip:
        raise
    except Exception as error:
        try:
            without_remelt(case, settings)
        except Exception as other:
            if type(cause(other)) is type(cause(error)):
                raise Skip("torch cannot trace it") from None
        last = traceback.extract_tb(cause(error).__traceback__)[-1]
        return [], f"{cause(error)!r} at {Path(last.filename).name}:{last.lineno}"
    if fault := difference(case, got, want, has_values):
        try:
            baseline = without_remelt(case, settings)
        except Exception:
            return calls, fault
        if not difference(case, got, baseline, has_values):
            inherited, kind = difference(case, baseline, want, has_values), fault.split()[0]
            if inherited and inherited.startswith(kind):
                raise Skip(f"torch's tracing alone gives the same wrong {kind.removesuffix('s')}")
    return calls, fault


def cause(error):
    return getattr(error, "inner_exception", error)


def check(op, settings):
    outcome, skipped = Outcome(op.full_name, family(op)), Counter()
    if reason := lookup(EXCLUDED, op.full_name):
        skipped[reason] = 1
    for case in () if reason else cases(op, settings):
        try:
            calls, fault = judge(case, settings, not lookup(UNDEFINED, op.full_name))
        except Skip as skip:
            skipped[str(skip)] += 1
            continue
        outcome.calls = sorted({*outcome.calls, *calls})
        outcome.passed += not fault
        if fault:
            outcome.failures.append(" ".join(f"{case.label[:300]}: {fault}".split())[:900])
    outcome.skipped = dict(skipped)
    return outcome


def check_apart(op, settings, seconds):
    """`check`, in a forked process, so that a crash or a hang costs this operator alone."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=lambda: theirs.send(check(op, settings)))
    process.start()
    theirs.close()
    try:
        if ours.poll(seconds):
            return ours.recv()
        failure = f"no answer within {seconds} s"
    except EOFError:
        process.join()
        failure = f"the process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
    return Outcome(op.full_name, family(op), failures=[failure])


@contextlib.contextmanager
def quiet():
    """Samples seed the generator in a way that cannot be traced, and warn a great deal.

    Dynamo is to hand over the operators whose results' sizes or values depend on data.
    """
    seeding = database.wrapper_set_seed
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch._dynamo.config.patch(
                capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
            ),
        ):
            yield
    finally:
        database.wrapper_set_seed = seeding
        logging.disable(logging.NOTSET)


def summary(outcomes):
    lines = [
        "| family | operators | generated | through ATen | failing | not run |",
        "|---" * 6 + "|",
    ]
    for name in (*sorted(FAMILIES), "other", "all"):
        chosen = [o for o in outcomes if name in (o.family, "all")]
        kinds = Counter(
            "failing" if o.failures else "none" if not o.passed else "aten" if o.calls else "ours"
            for o in chosen
        )
        counts = (len(chosen), *(kinds[kind] for kind in ("ours", "aten", "failing", "none")))
        lines.append(f"| {name} | {' | '.join(map(str, counts))} |")
    failed = sum(len(o.failures) for o in outcomes)
    lines.append(f"\n{sum(o.passed for o in outcomes)} samples passed, {failed} failed. Left out:")
    reasons = sum((Counter(o.skipped) for o in outcomes), Counter())
    for reason, count in reasons.most_common():
        names = " ".join(sorted(o.name for o in outcomes if reason in o.skipped))
        lines += [f"{count:6}  {reason}", textwrap.indent(textwrap.fill(names, 90), " " * 10)]
    return "\n".join(lines)


def read_log(path, settings):
    """The outcomes that an earlier run with these settings left. A torn last line is ignored."""
    found = {}
    for line in path.read_text().splitlines() if path and path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            entry = json.loads(line)
            if entry.pop("settings") == repr(settings):
                found[entry["name"]] = Outcome(**entry)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"], help="operators or families; globs work")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=Settings.dtypes)
    parser.add_argument("--samples", type=int, default=Settings.samples, help="for each dtype")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="a file of outcomes to continue from and add to")
    parser.add_argument("--retry", action="store_true", help="run again what failed in the log")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each operator")
    cli = parser.parse_args()
    settings = Settings(cli.target, tuple(cli.dtypes), cli.samples, cli.dynamic, cli.seed)
    ops = [
        op for op in database.op_db if matches(op.full_name, cli.names) or family(op) in cli.names
    ]
    if not ops:
        parser.error(f"no operator matches {' '.join(cli.names)}")
    if cli.target != "reference":
        try:
            options.Options.parse({"target": cli.target})
        except ValueError as error:
            parser.error(str(error))
    random.Random(cli.seed).shuffle(ops)  # so that a run that is cut short is a fair sample
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    done = read_log(cli.log, settings)
    with quiet():
        # What is imported on first use is then imported once, not in every process.
        check(next(op for op in database.op_db if op.name == "mul"), settings)
        for op in ops:
            if op.full_name in done and not (cli.retry and done[op.full_name].failures):
                continue
            outcome = done[op.full_name] = check_apart(op, settings, cli.timeout)
            for failure in outcome.failures:
                print(f"FAIL {op.full_name}: {failure}", flush=True)
            if cli.log:
                with cli.log.open("a") as log:
                    log.write("\n" + json.dumps(asdict(outcome) | {"settings": repr(settings)}))
    outcomes = [done[op.full_name] for op in ops]
    print(summary(outcomes))
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
