"""The kernels of matrix products. `sweeps.random_products` tries many more shapes and schedules."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from remelt.dialects import ops

from support import arm
from support.compiled import Compiled
from support.products import Generated, assert_same, can_run, exact_product, in_parallel, whole

F32, F64, BF16, F16, I8 = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8
SSE2, AVX2, AVX512, NEON = "cpu:x86-64", "cpu:znver3", "cpu:znver4", "cpu:neoverse-n1"


def operands(shape, layouts="nn", dtype=F32, make=whole):
    """For a `shape` of a batch, M, K and N. Each is row-major ("n") or transposed ("t")."""
    *batch, m, k, n = shape
    matrices = make(*batch, m, k, dtype=dtype), make(*batch, k, n, dtype=dtype)
    pairs = zip(matrices, layouts, strict=True)
    return [x if layout == "n" else x.mT.contiguous().mT for x, layout in pairs]


def multiply(lhs, rhs):
    return torch._int_mm(lhs, rhs) if lhs.dtype is I8 else lhs @ rhs


def generated(fn, target, **settings):
    if not arm.is_arm(target) and not can_run(target):
        pytest.skip(f"this processor cannot run code for {target}")
    return Generated(fn, target, edit=settings.pop("edit", in_parallel), **settings)


def described(compiled):
    """The placements of the two operands, and whatever else is special."""
    (schedule,), ((product,), *_) = compiled.blocked, compiled.kernels()
    parts = product.output.shape[0] if product.partial else 1
    flags = {"swapped": schedule.swapped, "dot": product.dot, "partial": product.partial}
    flags["deep"] = product.extents[1] > schedule.depth * parts
    lhs, rhs = (packing.placement for packing in schedule.packing)
    return {f"lhs {lhs}", f"rhs {rhs}", *(name for name, is_set in flags.items() if is_set)}


def on_arm(*row):
    return pytest.param(NEON, *row, marks=arm.needs_qemu)


# The target, the problem, and what is to be chosen for it.
KINDS = [
    (AVX2, (67, 301, 131), "nn", F32, "lhs direct, rhs panels"),
    (AVX2, (131, 67, 67), "tt", F64, "lhs panels, rhs transposed"),
    (AVX2, (37, 3, 29, 19), "nn", F32, "rhs direct"),
    (AVX2, (13, 301, 131), "nt", F32, "swapped, rhs direct"),
    (AVX2, (2, 301, 131), "nt", F32, "dot, rhs direct"),
    (AVX2, (19, 9001, 67), "tn", F32, "partial"),
    (AVX2, (67, 301, 131), "nt", F16, "lhs rows, rhs transposed"),
    (SSE2, (37, 301, 67), "nt", BF16, "lhs rows, rhs transposed"),
    (SSE2, (1, 301, 67), "nt", I8, "dot"),
    (AVX512, (67, 301, 131), "tn", BF16, "lhs panels, rhs panels"),
    (AVX512, (1, 301, 67), "nt", BF16, "dot, rhs inline"),
    (AVX512, (131, 300, 67), "nt", I8, "lhs direct, rhs transposed"),
    (AVX512, (301, 2003, 401), "nt", F32, "deep"),
    on_arm((37, 131, 67), "nt", F32, "lhs direct, rhs transposed"),
    on_arm((37, 131, 67), "tn", F16, "lhs panels, rhs panels"),
    on_arm((2, 131, 67), "nt", F64, "dot"),
]


@pytest.mark.parametrize(("cpu", "shape", "layouts", "dtype", "chosen"), KINDS, ids=str)
def test_each_kind_is_exact_and_the_same_on_any_threads(cpu, shape, layouts, dtype, chosen):
    compiled, args = generated(multiply, cpu), operands(shape, layouts, dtype)
    assert_same(compiled(*args), exact_product(*args))
    assert set(chosen.split(", ")) <= described(compiled)
    args = operands(shape, layouts, dtype, whole if dtype is I8 else torch.randn)
    expected = compiled(*args)
    for compiled.threads in (2, 3, 7):
        assert_same(compiled(*args), expected)


def test_sums_of_rows_and_columns_are_the_same_on_any_threads():
    def fn(a, b):
        y = (a @ b).relu()
        return y.sum(0), y.sum(1)

    compiled, args = generated(fn, "cpu"), operands((701, 9, 67), make=torch.randn)
    expected = compiled(*args)
    torch.testing.assert_close(expected, fn(*args))
    assert len(compiled.nodes(ops.Fusion)[0].body.all(ops.Reduce)) == 2
    for compiled.threads in (2, 3, 7):
        assert_same(compiled(*args), expected)


def test_one_kernel_serves_quite_other_sizes():
    compiled = generated(torch.bmm, "cpu", dynamic=True)
    compiled.threads = 3
    for shape in (
        (3, 40, 50, 60),
        (2, 2, 2, 2),
        (2, 5, 3001, 7),
        (2, 1601, 3, 1709),
        (67, 9, 8, 17),
    ):
        args = operands(shape, "nt")
        assert_same(compiled(*args), exact_product(*args))
    assert compiled.graphs == 1 and compiled.counts() == [1]


def test_sizes_that_data_decides_may_be_0_or_1():
    def fn(x, w, keep):
        rows = x[keep]
        return (rows @ w).sum(0), rows.T @ rows, w.T @ rows.T

    compiled, x, w = generated(fn, "cpu"), whole(300, 9), whole(9, 20)
    compiled.threads = 2
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for count in (5, 0, 1, 300):
            keep = torch.arange(300) < count
            assert_same(compiled(x, w, keep), fn(x, w, keep))
    assert compiled.graphs == 1 and sum(compiled.counts()) == 3


def test_an_epilogue_that_streams_reads_a_repeated_bias():
    """Peeling would start its vectors where the pattern of the repeats does not."""

    def fn(a, b, bias):
        return a @ b + bias.repeat_interleave(4)[:1003]

    compiled, args = generated(fn, SSE2), (*operands((6500, 2, 1003)), whole(251))
    assert torch.equal(compiled(*args), fn(*args))
    assert compiled.counts() == [1]


def test_a_packed_block_is_reused_only_for_its_own_matrix():
    """One operand is shared along each axis of the batch."""

    def packed(schedule, *_):
        (own,) = schedule.nests
        packing = tuple(replace(each, placement="panels") for each in own.packing)
        return replace(schedule, nests=(replace(own, packing=packing, rows=240, packed_rows=240),))

    compiled = generated(torch.matmul, SSE2, edit=packed)
    a, b = whole(3, 1, 4, 9), whole(1, 5, 9, 8)
    assert_same(compiled(a, b), a @ b)
    assert compiled.counts() == [1]


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_narrow_floats_are_summed_in_f32_across_all_blocks_and_parts(dtype):
    """A sum that was rounded on its way would lose the ones, once it has passed 2048."""
    a, b = operands((19, 20_011, 35), dtype=dtype, make=torch.ones)
    a[:, 10_007:] = -1
    compiled = generated(multiply, "cpu")
    assert (compiled(a, b) == 3).all()
    assert "partial" in described(compiled)


@pytest.mark.parametrize("shape", [(64, 4096, 64), (256, 1024, 256), (2, 65536, 16)], ids=str)
def test_errors_are_those_of_short_chains(shape):
    """One chain of n random terms errs by about 0.3 sqrt(n) of f32's rounding, 2^-24.

    A library's error depends on the processor. Its chains have 256 terms or more, unless it uses
    the lanes of vectors, so this is the bound for such chains and their sum.
    """
    compiled, (a, b) = generated(multiply, "cpu"), operands(shape, "nt", make=torch.randn)
    exact = a.double() @ b.double()
    error = (compiled(a, b) - exact).norm() / exact.norm()
    assert error < 0.3 * 256**0.5 * 2**-24
    assert any(compiled.counts())


def test_each_routine_is_emitted_once_for_a_module():
    def fn(x, a, b, c):
        return ((x @ a.T).relu() @ b.T).tanh() @ c.T + x

    compiled = generated(fn, SSE2)
    compiled(*(whole(96, 96) for _ in range(4)))
    (module,) = compiled.modules
    routines = re.findall(rb"(tile|transpose)\.[\w.]+\0", module.program.code)
    assert len(module.program.kernel_names) == 3 and sorted(routines) == [b"tile", b"transpose"]


def test_python_threads_have_workspaces_of_their_own():
    compiled = Compiled(lambda a, b: a @ b.T)
    problems = [(whole(200, 300), whole(250, 300)) for _ in range(4)]
    compiled(*problems[0])

    def is_always_right(problem):
        expected = problem[0] @ problem[1].T
        return all(torch.equal(compiled(*problem), expected) for _ in range(30))

    with ThreadPoolExecutor(len(problems)) as pool:
        assert all(pool.map(is_always_right, problems))
    assert compiled.schedules() == ["product"]
