"""An edited schedule changes the code and not the results. The lit tests have the refusals."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from remelt.codegen import choose_schedules, targets
from remelt.codegen.cpu.kernel_schedule import CpuSchedule
from remelt.codegen.gpu.kernel_schedule import GpuSchedule
from remelt.codegen.schedules import NestSchedule, apply_all, fields
from remelt.pipelines import compiler

from support import convolutions, guards, lanewise, products
from support.compiled import check, leaf

CPU, GPU = "cpu:x86-64-v3", "emulate:sm_90"
DROPPED = object()


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w, w * 2)


def scatter(base, rows, index):
    return base.index_add(0, index, rows)


def softmax_of_sine(x):
    return x.sin().softmax(-1)


def in_place(x, y):
    return x.sub_((x * y).mean(-1, keepdim=True))


def plain(*shapes):
    return [torch.randn(shape) for shape in shapes]


PROGRAMS = {
    "pointwise": lambda: (
        lambda x, a, b: (x * a + b).tanh(),
        plain((3, 5, 300), (3, 1, 1), (5, 1)),
    ),
    "transpose": lambda: (lambda x, y, z: x + y.T * z.T, plain((72, 136), (136, 72), (136, 72))),
    "rows": lambda: (lambda x: x.sum(1), plain((5, 1030))),
    "softmax": lambda: (softmax_of_sine, plain((9, 252))),
    "norm": lambda: (layer_norm, [leaf(70, 72), leaf(72)]),
    "columns": lambda: (lambda x: torch.var_mean(x, 0), plain((300, 44))),
    "middle": lambda: (lambda x: x.log_softmax(1), [leaf(3, 13, 36)]),
    "bands": lambda: (lambda x: x - x.amax((0, 2), keepdim=True), plain((6, 5, 20))),
    "total": lambda: (lambda x: (x.sum(), x.logsumexp(0)), plain((70001,))),
    "scatter": lambda: (scatter, [*plain((9, 40), (30, 40)), torch.randint(9, (30,))]),
    "loss": lambda: (F.cross_entropy, [leaf(7, 5001), torch.randint(5001, (7,))]),
    "mask": lambda: (lambda x, w: (x @ w).relu().sum(1), [leaf(64, 8), leaf(8, 72)]),
    "pad": lambda: (lambda x: F.pad(x.half(), (3, 9)).float().softmax(-1), plain((5, 2, 52))),
    "join": lambda: (lambda x, y: torch.cat([x.exp(), y], 1), plain((6, 21), (6, 40))),
    "in_place": lambda: (in_place, plain((11, 68), (68,))),
    "product": lambda: (lambda x, w, y: x @ w + y, plain((29, 300), (300, 40), (29, 40))),
    "attention": lambda: (F.scaled_dot_product_attention, plain(*[(2, 70, 16)] * 3)),
    "convolution": lambda: (
        F.conv2d,
        [torch.randn(2, 9, 10, 40).movedim(3, 1), *plain((40, 40, 2, 3))],
    ),
    "window": lambda: (lambda x: F.avg_pool2d(x, 3, 1, 1), plain((2, 9, 61))),
    "one": lambda: (lambda x: x.exp(), plain(())),
}


@pytest.fixture
def compiled_with(monkeypatch):
    """Checks a program whose schedules `edit(data, kernel)` has changed, and returns its code."""
    choose, compile_module = choose_schedules.choose, compiler.compile_module

    def run(name, target, edit, dynamic=False):
        code = []

        def choosing(kernel, *rest):
            data = thawed(fields.to_data(choose(kernel, *rest)))
            edit(data, kernel)
            return frozen(data)

        def compiling(*args, **kwargs):
            compiled = compile_module(*args, **kwargs)
            code.append(compiled.program.code)
            return compiled

        if target == CPU:
            lanewise.require("x86-64-v3")
        monkeypatch.setattr(choose_schedules, "choose", choosing)
        monkeypatch.setattr(compiler, "compile_module", compiling)
        torch._dynamo.reset()
        fn, args = PROGRAMS[name]()
        with torch.compiler.config.patch(force_disable_caches=True), guards.guarded():
            check(fn, *args, target=target, dynamic=dynamic)
        assert code
        return code

    return run


def thawed(data, sequence=list):
    if isinstance(data, dict):
        return {key: thawed(item, sequence) for key, item in data.items()}
    if isinstance(data, tuple | list):
        return sequence(thawed(item, sequence) for item in data)
    return data


def frozen(data):
    return thawed(data, tuple)


def setting(changes):
    """Keys are paths, like "nests.0.width". With several kernels, the inner-outer one is meant."""

    def edit(data, kernel):
        if "nests.0.merged_bytes" in changes and kernel.nests[0].kind != "inner-outer":
            return
        for path, value in changes.items():
            *steps, last = (int(step) if step.isdigit() else step for step in path.split("."))
            holder = data
            for step in steps:
                holder = holder[step]
            if value is DROPPED:
                del holder[last]
            else:
                holder[last] = copy.deepcopy(value)

    return edit


def nest(**changes):
    return {f"nests.0.{name}": value for name, value in changes.items()}


def sweep(number, **changes):
    return {f"nests.0.sweeps.{number}.{name}": value for name, value in changes.items()}


def prefetch(ahead):
    return sweep(0, prefetch=[{"load": "in0", "ahead": ahead}])


SWAPPED = ["v1: parallel 5", "v0: parallel 3", "v2: parallel 300"]
STREAMING = nest(streaming=["out0"])
PEELED = STREAMING | sweep(2, peel="out0", unroll=1)
UNTILED = nest(kind="pointwise", across=DROPPED, tiled=DROPPED)
BY_LINES = nest(by_lines=True)
LOOPING = nest(resident=DROPPED, threads=32, team=32, unroll=1)
BLOCKED = nest(
    tile=[4, 16], depth=112, columns=32, rows=16, packed_rows=8, stolen_rows=4, prefetch_results=[]
) | nest(swapped=False, steps_ahead=0, packing=[{"placement": "rows"}, {"placement": "panels"}])
PANELS = BLOCKED | {"nests.0.packing.0.placement": "panels"}
ATTENDING = nest(queries=24, keys=48, item_queries=48, score_tile=[4, 24], sum_tile=[4, 16])
CONVOLVING = nest(tile=[4, 16], steps_ahead=0, box=[1, 4, 8], depth=40, columns=16) | nest(
    loading=[{"along": "width"}, {"along": "tap"}]
)

# The field, its target and program, the edits that it is compared with, and its own.
EDITS = [
    ("shares", CPU, "pointwise", {}, {"shares": 3}),
    ("parallel_work", CPU, "pointwise", {}, {"parallel_work": 7}),
    ("kind", CPU, "transpose", {}, UNTILED | nest(rows=DROPPED, square=DROPPED)),
    ("index_width", CPU, "pointwise", {}, nest(index_width=64)),
    ("loops", CPU, "pointwise", {}, nest(loops=SWAPPED)),
    ("width", CPU, "softmax", {}, nest(width=2)),
    ("block", CPU, "pointwise", {}, nest(block=64)),
    ("block of a sum", CPU, "rows", {}, nest(block=128)),
    ("unroll", CPU, "rows", {}, sweep(0, unroll=8)),
    ("prefetch", CPU, "rows", {}, prefetch(100)),
    ("ahead", CPU, "rows", prefetch(100), prefetch(200)),
    ("prefetch_level", CPU, "rows", prefetch(100), nest(prefetch_level=1)),
    ("keep", CPU, "softmax", {}, nest(keep=["in0"])),
    ("scratch", CPU, "softmax", {}, nest(scratch="heap")),
    ("streaming", CPU, "softmax", {}, STREAMING),
    ("peel", CPU, "softmax", STREAMING, PEELED),
    ("peel_ahead", CPU, "softmax", PEELED, sweep(2, peel_ahead=2)),
    ("margins", CPU, "window", nest(block=0), nest(margins=[0, 0, 1, 2, 9, 0])),
    ("tiled", CPU, "transpose", {}, nest(tiled=["in1"])),
    ("rows", CPU, "transpose", {}, nest(rows=16)),
    ("square", CPU, "transpose", {}, nest(square=4)),
    ("prefetch_tiles", CPU, "transpose", {}, nest(prefetch_tiles=["in1"])),
    ("swapped", CPU, "product", PANELS, nest(swapped=True)),
    ("tile of a product", CPU, "product", BLOCKED, nest(tile=[2, 32])),
    ("steps_ahead", CPU, "product", BLOCKED, nest(steps_ahead=3)),
    ("depth", CPU, "product", BLOCKED, nest(depth=336)),
    ("columns", CPU, "product", BLOCKED, nest(columns=16)),
    ("rows of a product", CPU, "product", BLOCKED, nest(rows=8)),
    ("stolen_rows", CPU, "product", BLOCKED | nest(depth=336), nest(stolen_rows=12)),
    ("packed_rows", CPU, "product", BLOCKED, nest(packed_rows=4)),
    ("placement", CPU, "product", BLOCKED, {"nests.0.packing.1.placement": "transposed"}),
    ("ahead of a factor", CPU, "product", BLOCKED, {"nests.0.packing.1.ahead": 4}),
    ("prefetch_results", CPU, "product", BLOCKED, nest(prefetch_results=["out0"])),
    ("queries", CPU, "attention", ATTENDING, nest(queries=8)),
    ("keys", CPU, "attention", ATTENDING, nest(keys=24)),
    ("item_queries", CPU, "attention", ATTENDING, nest(item_queries=24)),
    ("score_tile", CPU, "attention", ATTENDING, nest(score_tile=[2, 16])),
    ("sum_tile", CPU, "attention", ATTENDING, nest(sum_tile=[2, 8])),
    ("tile of a convolution", CPU, "convolution", CONVOLVING, nest(tile=[3, 8])),
    ("steps_ahead of a convolution", CPU, "convolution", CONVOLVING, nest(steps_ahead=2)),
    ("box", CPU, "convolution", CONVOLVING, nest(box=[2, 3, 5])),
    ("depth of a convolution", CPU, "convolution", CONVOLVING, nest(depth=32)),
    ("columns of a convolution", CPU, "convolution", CONVOLVING, nest(columns=32)),
    ("along", CPU, "convolution", CONVOLVING, {"nests.0.loading.0.along": "channel"}),
    ("ahead of an image", CPU, "convolution", CONVOLVING, {"nests.0.loading.0.ahead": 2}),
    ("planar", CPU, "convolution", CONVOLVING, nest(planar=True)),
    ("kind", GPU, "transpose", {}, UNTILED | nest(tile=DROPPED, width=1, unroll=2)),
    ("index_width", GPU, "pointwise", {}, nest(index_width=64)),
    ("loops", GPU, "pointwise", {}, nest(loops=SWAPPED)),
    ("threads", GPU, "pointwise", {}, nest(threads=64)),
    ("width", GPU, "pointwise", {}, nest(width=2)),
    ("unroll", GPU, "pointwise", {}, nest(unroll=3)),
    ("by_lines", GPU, "pointwise", {}, BY_LINES),
    ("skew", GPU, "pointwise", BY_LINES, nest(skew=True)),
    ("general", GPU, "pointwise", {}, {"general.0.unroll": 2}),
    ("tile", GPU, "transpose", {}, nest(tile=32)),
    ("tiled", GPU, "transpose", nest(width=1), nest(tiled=["in1"])),
    ("team", GPU, "rows", nest(resident=False), nest(team=4)),
    ("resident", GPU, "softmax", {}, nest(resident=DROPPED)),
    ("keep", GPU, "softmax", LOOPING | nest(skew=False), nest(keep=["sin"])),
    ("skew of a team", GPU, "softmax", LOOPING | nest(skew=False), nest(skew=True)),
    ("merged_bytes", GPU, "norm", {}, nest(merged_bytes=1)),
]


@pytest.mark.parametrize(
    ("target", "program", "before", "edits"),
    [pytest.param(*row, id=f"{row[0][:3]}-{field}") for field, *row in EDITS],
)
@pytest.mark.sampled
def test_each_field_is_obeyed(compiled_with, target, program, before, edits):
    edited = compiled_with(program, target, setting(before | edits))
    assert edited != compiled_with(program, target, setting(before))


SCRAMBLERS = {"product": products.scrambled, "convolution": convolutions.scrambled}


def scramble(rng, data, kernel):
    """Try many random edits, and keep those that verify."""
    cls = CpuSchedule if "shares" in data else GpuSchedule
    if kernel.nests[0].kind in SCRAMBLERS:
        chosen, machine = fields.from_data(cls, frozen(data), cls.kinds), targets.host().machine
        scrambled = SCRAMBLERS[kernel.nests[0].kind](rng, chosen, kernel.nests[0], machine)
        data.update(fields.to_data(scrambled))
        return
    if kernel.nests[0].attention:
        lanes = targets.host().machine.lanes
        queries, columns = lanes * rng.randint(1, 3), lanes * rng.randint(1, 3)
        data["nests"][0].update(
            queries=queries,
            keys=columns * rng.randint(1, 2),
            item_queries=queries * rng.randint(1, 3),
            score_tile=[rng.choice([1, 2, 4]), columns],
            sum_tile=[rng.choice([1, 2, 4]), lanes * rng.randint(1, 2)],
        )
        return
    for _ in range(150):
        trial = copy.deepcopy(data)
        variant = rng.choice(["nests", "general"] if "general" in data else ["nests"])
        number = rng.randrange(len(kernel.nests))
        for _ in range(rng.randint(1, 3)):
            _edit_one_field(rng, trial[variant][number], kernel.nests[number])
        try:
            schedule = fields.from_data(cls, frozen(trial), cls.kinds)
            apply_all(variant, getattr(schedule, variant), kernel.nests)
        except fields.FieldError:
            continue
        if cls is CpuSchedule or _suits_the_launch(schedule, kernel):
            data.update(trial)
    if cls is CpuSchedule:
        data.update(shares=rng.randint(1, 3), parallel_work=0)


def _suits_the_launch(schedule, kernel):
    assuming = schedule.general or schedule.nests
    agree = all(len({own.threads for own in v}) < 2 for v in (schedule.nests, schedule.general))
    return agree and not any(map(lambda own, n: own.assuming_field(n), assuming, kernel.nests))


def _edit_one_field(rng, own, nest):
    def some(names):
        return rng.sample(list(names), min(rng.randint(0, 2), len(names)))

    def power(most):
        return 1 << rng.randint(0, most)

    options = {"index_width": rng.choice([32, 64]), "width": power(5)}
    options["loops"] = rng.sample(own["loops"], len(own["loops"]))
    options["keep"] = [*own.get("keep", [])[:2], *some(nest.named_scalars)[:1]]
    if "sweeps" in own:
        sweeps, stores = copy.deepcopy(own["sweeps"]), [store.name for store in nest.stores]
        rng.choice(sweeps).update(
            unroll=rng.choice([0, 1, 1, 2, 4]),
            peel=rng.choice(["", *stores]),
            prefetch=[{"load": name, "ahead": 99} for name in some(nest.named_scalars)[:1]],
        )
        options |= {"sweeps": sweeps, "block": power(9) & ~1, "streaming": some(stores)}
        options["margins"] = [rng.choice([0, 1, 1, 3]) for _ in range(2 * len(own["loops"]))]
        options |= {"scratch": rng.choice(["stack", "heap"]), "rows": power(6), "square": power(4)}
    else:
        options |= {"threads": power(9), "team": power(9), "unroll": rng.randint(1, 5)}
        options |= {name: rng.random() < 0.5 for name in ("by_lines", "skew", "resident")}
        options |= {"tile": power(6), "merged_bytes": rng.choice([0, 4096])}
    name = rng.choice(list(options))
    own[name] = options[name]


@pytest.mark.sampled
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_schedule_that_verifies_is_right(compiled_with, target, name):
    rng = random.Random(name)
    is_dynamic = rng.random() < 0.3
    compiled_with(name, target, lambda *given: scramble(rng, *given), is_dynamic)


def test_a_load_that_is_contiguous_along_both_sides_of_a_tile(target):
    """Only one of its rows in four starts at a whole vector."""

    def fn(x, line):
        return x.T.contiguous() + line.as_strided((64, 64), (1, 1))

    compiled = check(fn, *plain((64, 64), (128,)), target=target)
    assert compiled.schedules() == ["transpose"]


def test_a_further_kind_suits_only_the_nests_that_it_serves():
    class Backwards(NestSchedule):
        serves = "pointwise"

    schedule = Backwards(kind="backwards", index_width=64, loops=())
    schedule.verify(SimpleNamespace(kind="pointwise"))
    with pytest.raises(fields.FieldError, match="the nest is of kind 'reduction'"):
        schedule.verify(SimpleNamespace(kind="reduction"))
